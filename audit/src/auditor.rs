//! The audit in one call.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use common::kafka::lock;
use common::wire::MockClient;
use rdkafka::ClientConfig;
use tokio::runtime::Handle;

use crate::{
    Error, Evidence, GroupDescription, LedgerCopy, PartitionLag, Reader, Verdict, judge, lags,
};

/// The latest records that are judged, shared evenly by the partitions.
const MAX_RECORDS: usize = 10_000_000;
const PATIENCE: Duration = Duration::from_secs(20);

/// What to audit.
#[derive(Debug, Clone, Copy)]
pub struct Target<'a> {
    pub topic: &'a str,
    pub dead_letter_topic: Option<&'a str>,
    pub mock_url: &'a str,
    /// See [`Evidence::whole_history`]. Dead letters that name no group then count too, and
    /// one without headers counts for one undelivered record with its key and value.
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
        let (group, runtime) = (group.to_owned(), Handle::current());
        self.blocking(move |inner| {
            let mut sample = inner
                .reader
                .sample(std::slice::from_ref(&group), PATIENCE)?;
            let commits = sample.commits.remove(0)?;
            if !sample.complete {
                return Err(Error::Behind(inner.topic.clone()));
            }
            let ledger = inner.ledgers.entry(group.clone()).or_default();
            runtime.block_on(ledger.refresh(&inner.mock, &group, &inner.topic))?;
            let partitions = lags(&sample.spans, &commits);
            let verdict = judge(&Evidence {
                partitions: &partitions,
                records: inner.reader.records(),
                dead_letters: &inner.reader.dead_letters(&group, inner.whole_history),
                ledger,
                whole_history: inner.whole_history,
            });
            Ok(Audit {
                verdict,
                calls: ledger.facts.calls,
                partitions,
            })
        })
        .await
    }

    /// The group's state and members, under either protocol. `None` if the broker does not tell,
    /// as the embedded one never does.
    pub async fn describe(&self, group: &str) -> Result<Option<GroupDescription>, Error> {
        let groups = [group.to_owned()];
        self.blocking(move |inner| Ok(inner.reader.describe(&groups)?.remove(0)))
            .await
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Inner) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let inner = Arc::clone(&self.0);
        match tokio::task::spawn_blocking(move || work(&mut lock(&inner))).await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            Err(cancelled) => Err(Error::Broker(cancelled.to_string())),
        }
    }
}
