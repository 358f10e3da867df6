//! Gathers records by size or time, and runs each batch as a task. It knows nothing of rebalances.

use std::collections::VecDeque;
use std::time::Instant;

use common::settings::{BadSetting, Count, Env, Millis};
use rdkafka::Message;
use rdkafka::message::{BorrowedMessage, OwnedMessage};
use serde::Deserialize;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tracing::info;

#[derive(Deserialize)]
struct Limits {
    batch_size: Count<1, 10_000>,
    batch_timeout_ms: Millis,
    concurrency: Count<1, 1000>,
}

/// Where a record stands, and under which assignment it was read.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) partition: i32,
    pub(crate) offset: i64,
    pub(crate) epoch: u64,
}

pub(crate) type Batch = Vec<(OwnedMessage, Place)>;

/// The records that a batch got through.
pub(crate) enum Done {
    Whole(Vec<Place>),
    /// By the shutdown.
    CutShort(Vec<Place>),
}

pub(crate) struct Batches {
    limits: Limits,
    gathered: Batch,
    gathering_since: Instant,
    running: VecDeque<JoinHandle<Done>>,
    /// Nothing that follows a batch that was cut short may be stored.
    has_gap: bool,
}

impl Batches {
    pub(crate) fn new(env: &Env) -> Result<Self, BadSetting> {
        Ok(Self {
            limits: env.read()?,
            gathered: Vec::new(),
            gathering_since: Instant::now(),
            running: VecDeque::new(),
            has_gap: false,
        })
    }

    pub(crate) fn add(&mut self, record: &BorrowedMessage<'_>, epoch: u64) {
        if self.gathered.is_empty() {
            self.gathering_since = Instant::now();
        }
        let place = Place {
            partition: record.partition(),
            offset: record.offset(),
            epoch,
        };
        self.gathered.push((record.detach(), place));
    }

    pub(crate) fn are_full(&self) -> bool {
        self.has_whole_batch() && !self.has_free_worker()
    }

    pub(crate) fn start_if_ready<F>(&mut self, work: impl FnOnce(Batch) -> F)
    where
        F: Future<Output = Done> + Send + 'static,
    {
        let has_waited = !self.gathered.is_empty()
            && self.gathering_since.elapsed() >= self.limits.batch_timeout_ms.0;
        if (self.has_whole_batch() || has_waited) && self.has_free_worker() {
            let size = self.gathered.len().min(self.limits.batch_size.0 as usize);
            let batch = self.gathered.drain(..size).collect();
            self.running.push_back(tokio::spawn(work(batch)));
            info!(
                event = "batch_started",
                records = size,
                in_flight = self.running.len(),
                "batch started"
            );
        }
    }

    pub(crate) fn take_oldest_if_done(&mut self) -> Option<Vec<Place>> {
        if self.running.front()?.is_finished() {
            self.wait_for_oldest()
        } else {
            None
        }
    }

    /// `None` if no batch runs, or an earlier one was cut short.
    pub(crate) fn wait_for_oldest(&mut self) -> Option<Vec<Place>> {
        if self.has_gap {
            return None;
        }
        let done = Handle::current().block_on(self.running.pop_front()?);
        self.has_gap = !matches!(done, Ok(Done::Whole(_)));
        let (Done::Whole(places) | Done::CutShort(places)) = done.ok()?;
        Some(places)
    }

    fn has_whole_batch(&self) -> bool {
        self.gathered.len() as u64 >= self.limits.batch_size.0
    }

    fn has_free_worker(&self) -> bool {
        (self.running.len() as u64) < self.limits.concurrency.0
    }
}
