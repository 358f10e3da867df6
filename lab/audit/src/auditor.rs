//! The audit in one call.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use mock_service::api::MockClient;
use rdkafka::ClientConfig;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::task::JoinError;

use crate::{
    Error, Evidence, GroupDescription, LedgerCopy, PartitionLag, Reader, Verdict, judge, lags,
};

/// The latest records that are judged, in all partitions together.
const MAX_RECORDS: usize = 10_000_000;
const READ_TIMEOUT: Duration = Duration::from_secs(20);

/// What to audit.
#[derive(Debug, Clone, Copy)]
pub struct Target<'a> {
    pub topic: &'a str,
    pub dead_letter_topic: Option<&'a str>,
    pub mock_url: &'a str,
    /// See [`Evidence::whole_history`]. Dead-letter records that name no group then count too,
    /// and one without headers counts for one undelivered record with its key and value.
    pub whole_history: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Audit {
    pub verdict: Verdict,
    /// The group's calls for this topic, whatever their outcome.
    pub calls: u64,
    pub partitions: Vec<PartitionLag>,
}

impl Audit {
    pub fn lag(&self) -> i64 {
        self.partitions.iter().map(|partition| partition.lag).sum()
    }
}

/// Keep one and ask it again and again: it reads only what is new. Clones share what was read.
#[derive(Clone)]
pub struct Auditor(Arc<Mutex<Inner>>);

type Locked = OwnedMutexGuard<Inner>;

struct Inner {
    reader: Reader,
    topic: String,
    mock: MockClient,
    ledgers: HashMap<String, LedgerCopy>,
    whole_history: bool,
}

impl Auditor {
    /// `config` needs the broker's address and any login. Nothing is connected yet.
    pub fn new(config: &ClientConfig, target: Target<'_>) -> Result<Self, Error> {
        Ok(Self(Arc::new(Mutex::new(Inner {
            reader: Reader::new(config, target.topic, target.dead_letter_topic, MAX_RECORDS),
            topic: target.topic.to_owned(),
            mock: MockClient::new(target.mock_url)?,
            ledgers: HashMap::new(),
            whole_history: target.whole_history,
        }))))
    }

    /// Judges every record in the topic now. An error passes: asking again reconnects.
    pub async fn audit(&self, group: &str) -> Result<Audit, Error> {
        let (mut inner, partitions) = self.sample(group).await?;
        let inner = &mut *inner;
        let ledger = inner.ledgers.entry(group.to_owned()).or_default();
        ledger.refresh(&inner.mock, group, &inner.topic).await?;
        let verdict = judge(&Evidence {
            partitions: &partitions,
            records: inner.reader.records(),
            dead_letters: &inner.reader.dead_letters(group, inner.whole_history),
            ledger,
            whole_history: inner.whole_history,
        });
        Ok(Audit {
            verdict,
            calls: ledger.facts.calls,
            partitions,
        })
    }

    /// The group's lag, which needs no mock service.
    pub async fn lags(&self, group: &str) -> Result<Vec<PartitionLag>, Error> {
        Ok(self.sample(group).await?.1)
    }

    async fn sample(&self, group: &str) -> Result<(Locked, Vec<PartitionLag>), Error> {
        let groups = [group.to_owned()];
        let read = move |reader: &mut Reader| reader.sample(&groups, READ_TIMEOUT);
        let (inner, sample) = self.read(read).await;
        let mut sample = sample?;
        let mut partitions = lags(&sample.spans, &sample.commits.remove(0)?);
        sample.share_lags.apply(group, &mut partitions);
        sample.incomplete.map_or(Ok((inner, partitions)), Err)
    }

    /// The group's state and members, under either protocol. `None` if the broker does not tell,
    /// as the embedded one never does.
    pub async fn describe(&self, group: &str) -> Result<Option<GroupDescription>, Error> {
        let groups = [group.to_owned()];
        let (_, descriptions) = self.read(move |reader| reader.describe(&groups)).await;
        Ok(descriptions?.remove(0))
    }

    /// Uses the reader on a thread that may block, and hands back the lock with the answer.
    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&mut Reader) -> T + Send + 'static,
    ) -> (Locked, T) {
        let mut inner = Arc::clone(&self.0).lock_owned().await;
        let task = tokio::task::spawn_blocking(move || {
            let answer = read(&mut inner.reader);
            (inner, answer)
        });
        match task.await.map_err(JoinError::try_into_panic) {
            Ok(answer) => answer,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The runtime is shutting down, and is about to drop this future too.
            Err(Err(_)) => std::future::pending().await,
        }
    }
}
