//! The state of a run while its timeline plays. `steps` and `waiting` move it on.

use anyhow::Result;
use broker::{Broker, Status};

use crate::observer::Observer;
use crate::plan::Plan;
use crate::stage::Stage;

/// The outer error is one of set-up; the inner one says why a step could not be finished.
pub(crate) type Played = Result<Result<(), String>>;

pub(crate) struct Player<'a> {
    pub(crate) plan: &'a Plan,
    pub(crate) stage: Stage<'a>,
    pub(crate) observer: Observer<'a>,
    pub(crate) broker: &'a Broker<'a>,
    pub(crate) status: &'a Status,
    pub(crate) ignored_sigterm: bool,
    pub(crate) missed_fault: bool,
    /// On the clock of [`broker::elapsed_ms`].
    pub(crate) first_fault_ms: Option<i64>,
    pub(crate) disturbed_at_ms: Option<i64>,
}
