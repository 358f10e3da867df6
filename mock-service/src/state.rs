//! What all requests share.

use std::sync::{Arc, Mutex, MutexGuard};

use common::settings::Names;

use crate::faults::FaultBoard;
use crate::holds::Holds;
use crate::ledger::Ledger;
use crate::throttle::Throttle;

#[derive(Clone)]
pub(crate) struct Mock {
    pub(crate) state: Arc<Mutex<State>>,
    pub(crate) started_at_ms: i64,
    pub(crate) seed: Option<u64>,
    /// The group of a call that names none.
    pub(crate) default_group: Arc<str>,
    pub(crate) allowed_hosts: Arc<Names>,
}

pub(crate) struct State {
    pub(crate) faults: FaultBoard,
    pub(crate) holds: Holds,
    pub(crate) throttle: Throttle,
    pub(crate) ledger: Ledger,
}

impl Mock {
    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        cluster::lock(&self.state)
    }
}
