//! Gathers records by size or time, and runs each batch as a task. It knows nothing of rebalances.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use common::kafka::ConsumerSettings;
use common::service::Service;
use common::settings::Retries;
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

/// The records that a batch got through: all of them, unless the shutdown cut it short.
struct Done {
    places: Vec<Place>,
    is_whole: bool,
}

pub(crate) struct Batches {
    limits: Limits,
    worker: Worker,
    gathered: Vec<(OwnedMessage, Place)>,
    gathering_since: Instant,
    running: VecDeque<JoinHandle<Done>>,
    /// Nothing that follows a batch that was cut short may be stored.
    has_gap: bool,
}

impl Batches {
    pub(crate) fn new(
        env: &Env,
        settings: &ConsumerSettings,
        service: &Service,
    ) -> Result<Self, BadSetting> {
        Ok(Self {
            limits: env.read()?,
            worker: Worker {
                service: service.clone(),
                retries: settings.retries,
                backoff: settings.retry_backoff,
            },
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
        self.gathered.push((
            record.detach(),
            Place {
                partition: record.partition(),
                offset: record.offset(),
                epoch,
            },
        ));
    }

    pub(crate) fn are_full(&self) -> bool {
        self.has_whole_batch() && !self.has_free_worker()
    }

    pub(crate) fn start_if_ready(&mut self) {
        let has_waited = !self.gathered.is_empty()
            && self.gathering_since.elapsed() >= self.limits.batch_timeout_ms.0;
        if (self.has_whole_batch() || has_waited) && self.has_free_worker() {
            let size = self.gathered.len().min(self.limits.batch_size.0 as usize);
            let batch = self.gathered.drain(..size).collect();
            self.running
                .push_back(tokio::spawn(self.worker.clone().work(batch)));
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

    /// After the shutdown: what was finished, up to the first record that was not.
    pub(crate) fn finish_calls_in_flight(mut self) -> impl Iterator<Item = Vec<Place>> {
        std::iter::from_fn(move || self.wait_for_oldest())
    }

    fn wait_for_oldest(&mut self) -> Option<Vec<Place>> {
        if self.has_gap {
            return None;
        }
        let done = Handle::current().block_on(self.running.pop_front()?);
        self.has_gap = !done.as_ref().is_ok_and(|done| done.is_whole);
        done.ok().map(|done| done.places)
    }

    fn has_whole_batch(&self) -> bool {
        self.gathered.len() as u64 >= self.limits.batch_size.0
    }

    fn has_free_worker(&self) -> bool {
        (self.running.len() as u64) < self.limits.concurrency.0
    }
}

#[derive(Clone)]
struct Worker {
    service: Service,
    retries: Retries,
    backoff: Duration,
}

impl Worker {
    async fn work(self, batch: Vec<(OwnedMessage, Place)>) -> Done {
        let mut places = Vec::new();
        for (record, place) in batch {
            if !self
                .service
                .call_with_retries(&record, self.retries, self.backoff)
                .await
            {
                return Done {
                    places,
                    is_whole: false,
                };
            }
            places.push(place);
        }
        Done {
            places,
            is_whole: true,
        }
    }
}
