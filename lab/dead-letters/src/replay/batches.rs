//! The writing. A record is marked as replayed only after the broker has acknowledged it, so a
//! replay that is killed loses nothing, and the next one repeats at most its last batch.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use cluster::{Header, describe};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use tokio_util::sync::CancellationToken;

use super::candidate::{Candidate, Content};
use super::first_place::FirstPlace;
use super::options::Options;
use super::plan::{LeftBehind, Plan};
use crate::connection::Cluster;
use crate::progress::Progress;
use crate::record::DeadLetter;
use crate::scan::{CONTINUE, STOP, Snapshot};
use crate::writer::{Outgoing, Receipt, Writer, is_too_large, owned_headers};

/// A batch is a second's worth of records, within these.
const MAX_BATCH_RECORDS: u32 = 1000;
const MAX_BATCH_BYTES: usize = 16 << 20;
const MAX_BATCH_TIME: Duration = Duration::from_secs(1);
/// How much lost time may be made up for. Without any, each sleep's overshoot would lower the rate.
const CATCH_UP: Duration = Duration::from_millis(10);

pub struct Batches<'a> {
    options: &'a Options,
    plan: &'a Plan<'a>,
    writer: Writer,
    progress: Progress,
    /// Written, and marked as such.
    replayed: u64,
    refused: LeftBehind,
    /// Is told that count after each batch.
    on_batch: &'a mut dyn FnMut(u64),
}

impl<'a> Batches<'a> {
    pub fn new(
        options: &'a Options,
        cluster: &Cluster,
        progress: Progress,
        plan: &'a Plan<'a>,
        on_batch: &'a mut dyn FnMut(u64),
    ) -> Result<Self> {
        let writer = Writer::new(cluster, options.rate.get())?;
        Ok(Self {
            options,
            plan,
            writer,
            progress,
            replayed: 0,
            refused: LeftBehind::default(),
            on_batch,
        })
    }

    pub async fn take_over(&mut self, cluster: &Cluster) -> Result<()> {
        let sources = Vec::from_iter(
            self.plan
                .destinations()
                .chain([&*self.options.source.topic.0]),
        );
        (self.progress.take_over(cluster, &sources, &mut self.writer)).await
    }

    pub fn write_all(
        &mut self,
        snapshot: &Snapshot<'_>,
        shutdown: &CancellationToken,
    ) -> Result<()> {
        let (options, rate) = (self.options, self.options.rate.get());
        let (interval, mut due) = (Duration::from_secs(1) / rate, Instant::now());
        let (mut batch_records, mut batch_bytes, mut batch_began) = (0, 0, Instant::now());
        let mut left = &self.plan.chosen[..];
        let read = snapshot.read(&options.source.filter, |record| {
            // Retention may have taken some since the plan, and another replay written some.
            left = &left[left.partition_point(|it| it.id < record.id)..];
            if let Some((candidate, rest)) = left.split_first().filter(|it| it.0.id == record.id) {
                left = rest;
                if options.again || !self.progress.contains(record.id) {
                    std::thread::sleep(due.saturating_duration_since(Instant::now()));
                    due = due.max(Instant::now() - CATCH_UP) + interval;
                    batch_bytes += self.send(record, candidate)?;
                    batch_records += 1;
                }
            }
            if left.is_empty() || shutdown.is_cancelled() {
                return STOP;
            }
            if batch_records >= rate.min(MAX_BATCH_RECORDS)
                || batch_bytes >= MAX_BATCH_BYTES
                || batch_began.elapsed() >= MAX_BATCH_TIME
                || self
                    .writer
                    .has_error(|error| refusal(error, false).is_none())
            {
                (batch_records, batch_bytes) = (0, 0);
                self.finish_batch()?;
                self.progress.check_is_latest()?;
                batch_began = Instant::now();
            }
            CONTINUE
        });
        // Also if the reading has failed: what was written should not be written again.
        let finished = (batch_records > 0).then(|| self.finish_batch());
        read.and(finished.unwrap_or(Ok(())))
    }

    /// Returns its size. It gets the present time: with its old one, retention could delete it at once.
    fn send(&mut self, record: &DeadLetter<'_>, candidate: &Candidate<'_>) -> Result<usize> {
        let (key, value, own): (_, _, Vec<Header<'_>>) = match &candidate.content {
            Content::Fetched(it) => {
                let headers = it
                    .headers
                    .iter()
                    .map(|(name, it)| (&name[..], it.as_deref()));
                (it.key.as_deref(), it.value.as_deref(), headers.collect())
            }
            _ => (record.key, record.value, record.headers.own().collect()),
        };
        // They come first, so that the relay has room for them.
        let added = (candidate.failed_at).map(|it| it.first.headers(it.topic, it.id.partition));
        let added =
            (added.iter().flatten()).map(|(name, it)| (name.as_bytes(), Some(it.as_bytes())));
        let own = own.into_iter().filter(|it| !FirstPlace::has_header(it.0));
        let (headers, destination) = (added.chain(own), &candidate.destination);
        let parts = headers
            .clone()
            .flat_map(|(name, value)| [Some(name), value]);
        let parts = parts.chain([key, value]);
        let bytes = parts.flatten().map(<[u8]>::len).sum();
        let outgoing = Outgoing {
            topic: destination.topic,
            partition: destination.partition,
            key,
            payload: value,
            timestamp: None,
            headers: Some(owned_headers(headers)),
            delivery_opaque: Box::new(Receipt {
                dead_letter: record.id,
                topic: destination.topic.to_owned(),
            }),
        };
        self.writer.send(outgoing, bytes)?;
        Ok(bytes)
    }

    fn finish_batch(&mut self) -> Result<()> {
        let (mut written, mut failure) = (Vec::new(), None);
        for (Receipt { dead_letter, topic }, result) in self.writer.answers()? {
            let Err(error) = result else {
                written.push(dead_letter);
                continue;
            };
            match refusal(&error, self.writer.shares_requests) {
                Some(reason) => self.refused.add(format!("{topic}: {reason}"), dead_letter),
                None => _ = failure.get_or_insert((topic, error)),
            }
        }
        let marked = self.progress.mark(&mut self.writer, &written);
        if marked.is_ok() {
            self.replayed += written.len() as u64;
        }
        if let Some((topic, error)) = failure {
            bail!("cannot write to {topic}: {}", self.writer.explain(&error));
        }
        (self.on_batch)(self.replayed);
        marked
    }

    pub fn end(mut self, has_failed: bool) -> Outcome {
        let was_displaced = self.progress.has_given_way();
        // After any other error Kafka may be away, and this would wait for it once more.
        if !has_failed || was_displaced {
            self.progress.end(&mut self.writer);
        }
        Outcome {
            replayed: self.replayed,
            refused: self.refused,
            was_displaced,
        }
    }
}

pub struct Outcome {
    /// Written, and marked as such.
    pub replayed: u64,
    pub refused: LeftBehind,
    /// Whether a later replay of the topic has stopped this one.
    pub was_displaced: bool,
}

/// Why the broker will not have this record. `None` for trouble that every other would meet too.
fn refusal(error: &KafkaError, shares_requests: bool) -> Option<String> {
    let advice = match error.rdkafka_error_code()? {
        _ if is_too_large(error) && shares_requests => {
            " (raise its max.message.bytes; --rate 100 sends each record alone)"
        }
        _ if is_too_large(error) => " (raise its max.message.bytes)",
        Code::InvalidRecord => " (a compacted topic needs a key)",
        Code::TopicAuthorizationFailed | Code::InvalidTopic => "",
        _ => return None,
    };
    Some(describe(error) + advice)
}
