//! What was replayed: one bit for each offset of a dead-letter topic, kept in a compacted topic.
//!
//! A group's commit would not do. It cannot say that a filter took every third record, and it
//! expires after a week.
//!
//! Later releases must read this format. `ID` is the topic's id as 32 hexadecimal digits, which
//! are zeros on the embedded broker and before Kafka 2.8.
//!
//! - The key `krp1 TOPIC ID PARTITION@OFFSET` has a bitmap of the 4,096 offsets from `OFFSET`, a
//!   multiple of 4,096. Bit `n % 8` of byte `n / 8`, counted from the lowest, marks `OFFSET + n`.
//!   Trailing zero bytes are left out. A reader ORs a key's values, and a tombstone clears them.
//! - The key `krp1 TOPIC ID running NAME` is empty when the replay of that random name begins,
//!   and a tombstone when it has ended.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cluster::RecordId;
use cluster::{ClientLog, TopicCreator, admin};
use rdkafka::Message;
use rdkafka::admin::{AdminClient, AdminOptions, ResourceSpecifier};

use crate::connection::{Cluster, POLL};
use crate::scan::{CONTINUE, PartitionReader};
use crate::source::Source;
use crate::writer::{Outgoing, Writer};

pub const DEFAULT_PROGRESS_TOPIC: &str = "retry-lab-replayed";
const FORMAT: &str = "krp1";
const BLOCK_OFFSETS: i64 = 4096;
/// The only one in use, so that all readers see one order.
const PARTITION: i32 = 0;
/// Short, since each catching up queues behind the last one's idle fetch. A compacted topic is
/// never in tiered storage.
const FETCH_WAIT: Duration = Duration::from_millis(10);
/// A running replay gives way within about a second. One that has not after this was killed.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// What the progress topic says of one dead-letter topic.
#[derive(Debug, Clone, Default)]
pub struct Marks {
    /// The topic's name and id. A topic that was recreated has the old offsets, but a new id.
    subject: String,
    /// By their first records.
    blocks: BTreeMap<RecordId, Vec<u8>>,
    /// The replays that have begun and not ended, the latest last.
    running: Vec<String>,
}

impl Marks {
    /// A record's block, its byte in that, and its bit in that.
    fn locate(id: RecordId) -> (RecordId, usize, u8) {
        let index = id.offset % BLOCK_OFFSETS;
        let block = RecordId::new(id.partition, id.offset - index);
        (block, index as usize / 8, 1 << (index % 8))
    }

    pub fn contains(&self, id: RecordId) -> bool {
        let (block, byte, bit) = Self::locate(id);
        let byte = self.blocks.get(&block).and_then(|bits| bits.get(byte));
        byte.is_some_and(|byte| byte & bit != 0)
    }

    /// Returns the block that has changed.
    fn insert(&mut self, id: RecordId) -> RecordId {
        let (block, byte, bit) = Self::locate(id);
        let bits = self.blocks.entry(block).or_default();
        bits.resize(bits.len().max(byte + 1), 0);
        bits[byte] |= bit;
        block
    }

    fn key(&self, last_word: impl std::fmt::Display) -> String {
        format!("{FORMAT} {} {last_word}", self.subject)
    }

    fn apply(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        let words = str::from_utf8(key).ok().and_then(|key| key.split_once(' '));
        let Some((format, rest)) = words.filter(|(format, _)| format.starts_with("krp")) else {
            bail!("it is no record of a replay: give --progress-topic a topic of its own");
        };
        let Some(what) = rest.strip_prefix(&self.subject) else {
            return Ok(());
        };
        ensure!(format == FORMAT, "a later release of retry-lab wrote it");
        if let Some(name) = what.strip_prefix(" running ") {
            self.running.retain(|known| known != name);
            self.running.extend(value.map(|_| name.to_owned()));
            return Ok(());
        }
        let block = crate::filter::parse_record(what).ok();
        let block = block.context("its key names no block of offsets")?;
        let Some(value) = value else {
            self.blocks.remove(&block);
            return Ok(());
        };
        let bits = self.blocks.entry(block).or_default();
        bits.resize(bits.len().max(value.len()), 0);
        (bits.iter_mut().zip(value)).for_each(|(known, new)| *known |= new);
        Ok(())
    }
}

pub struct Progress {
    dead_letter_topic: String,
    topic: String,
    reader: PartitionReader,
    next_offset: i64,
    marks: Marks,
    /// Of this replay.
    name: String,
    has_begun: bool,
}

impl Progress {
    /// Changes nothing. If the progress topic does not exist, nothing was replayed.
    pub fn read(cluster: &Cluster, dead_letter_topic: &str, topic: &str) -> Result<Self> {
        let mut progress = Self {
            dead_letter_topic: dead_letter_topic.to_owned(),
            topic: topic.to_owned(),
            reader: PartitionReader::new(cluster, topic, FETCH_WAIT)?,
            next_offset: 0,
            marks: Marks::default(),
            name: format!("{:016x}", rand::random::<u64>()),
            has_begun: false,
        };
        progress.refresh(cluster)?;
        Ok(progress)
    }

    /// Reads what is new. Either topic may have been created or deleted meanwhile.
    pub fn refresh(&mut self, cluster: &Cluster) -> Result<&Marks> {
        let (dead_letters, topic) = (&self.dead_letter_topic, &self.topic);
        let exists = cluster.has(topic)?.with_context(|| {
            format!("this login may not see {topic} (--progress-topic), which remembers what was replayed")
        })?;
        let id = if cluster.is_embedded {
            0
        } else {
            admin::topic_id(&cluster.uncommitted, cluster.timeout, dead_letters)
                .with_context(|| format!("cannot get the id of {dead_letters}"))?
        };
        let subject = format!("{dead_letters} {id:032x}");
        if subject != self.marks.subject || !exists {
            self.next_offset = 0;
            self.marks = Marks {
                subject,
                ..Marks::default()
            };
        }
        if exists {
            self.catch_up()?;
        }
        Ok(&self.marks)
    }

    /// For a command that only reads, which is of use without it.
    pub fn read_if_possible(cluster: &Cluster, source: &Source) -> Option<Self> {
        let tell = |error: &anyhow::Error| {
            (cluster.note)(&format!("What was replayed is unknown: {error:#}"))
        };
        let read = Self::read(cluster, &source.topic.0, &source.progress_topic.0);
        read.inspect_err(tell).ok()
    }

    pub fn contains(&self, id: RecordId) -> bool {
        self.marks.contains(id)
    }

    /// Becomes the topic's one replay, once an earlier one has marked its last batch and ended.
    /// A new progress topic is as durable as `sources`.
    pub(crate) async fn take_over(
        &mut self,
        cluster: &Cluster,
        sources: &[&str],
        writer: &mut Writer,
    ) -> Result<()> {
        if !cluster.is_embedded {
            self.ensure_topic(cluster, sources).await?;
        }
        self.set_running(writer, &self.name, true)?;
        self.catch_up()?;
        self.has_begun = true;
        if self.marks.running.len() > 1 {
            (cluster.note)(
                "Waiting for another replay of this topic to stop, or to turn out killed.",
            );
        }
        let started = Instant::now();
        while self.marks.running.len() > 1
            && !self.has_given_way()
            && started.elapsed() < LONGEST_WAIT
        {
            std::thread::sleep(POLL);
            self.catch_up()?;
        }
        self.check_is_latest()?;
        let mut killed = self.marks.running.iter().filter(|name| **name != self.name);
        killed.try_for_each(|name| self.set_running(writer, name, false))
    }

    /// Lets the next replay begin at once. If this fails, that one only waits longer.
    pub(crate) fn end(&self, writer: &mut Writer) {
        _ = self.set_running(writer, &self.name, false);
    }

    fn set_running(&self, writer: &mut Writer, name: &str, is_running: bool) -> Result<()> {
        let key = self.marks.key(format_args!("running {name}"));
        self.write(writer, &[(key, is_running.then(Vec::new))])
    }

    /// Whether a later replay had begun at the last [`Self::mark`].
    pub(crate) fn has_given_way(&self) -> bool {
        self.has_begun && self.marks.running.last() != Some(&self.name)
    }

    pub(crate) fn check_is_latest(&self) -> Result<()> {
        ensure!(
            !self.has_given_way(),
            "another replay of this topic has begun, so this one stops"
        );
        Ok(())
    }

    /// For records that the broker has acknowledged.
    pub(crate) fn mark(&mut self, writer: &mut Writer, replayed: &[RecordId]) -> Result<()> {
        let changed = BTreeSet::from_iter(replayed.iter().map(|&id| self.marks.insert(id)));
        let copy = |marks: &Marks| {
            let blocks = changed
                .iter()
                .filter_map(|it| marks.blocks.get_key_value(it));
            Vec::from_iter(blocks.map(|(block, bits)| (marks.key(block), Some(bits.clone()))))
        };
        // Compaction keeps only a key's last value, so that must have an overlapping replay's bits too.
        loop {
            let written = copy(&self.marks);
            self.write(writer, &written)?;
            self.catch_up()?;
            if copy(&self.marks) == written {
                return Ok(());
            }
        }
    }

    fn write(&self, writer: &mut Writer, records: &[(String, Option<Vec<u8>>)]) -> Result<()> {
        for (key, value) in records {
            let mut record = Outgoing::with_opaque_to(&self.topic, Box::default());
            record.payload = value.as_deref();
            let bytes = key.len() + value.as_ref().map_or(0, Vec::len);
            writer.send(record.partition(PARTITION).key(key.as_bytes()), bytes)?;
        }
        let failed = format!("cannot write to {} (--progress-topic)", self.topic);
        let answers = writer.answers().context(failed.clone())?;
        match answers.into_iter().find_map(|(_, result)| result.err()) {
            Some(error) => bail!("{failed}: {}", writer.explain(&error)),
            None => Ok(()),
        }
    }

    fn catch_up(&mut self) -> Result<()> {
        let mut offsets = self.reader.offsets(PARTITION)?;
        offsets.start = offsets.start.max(self.next_offset);
        self.next_offset = offsets.end;
        let (topic, marks) = (&self.topic, &mut self.marks);
        let read = self.reader.read(PARTITION, offsets, |message| {
            let applied = marks.apply(message.key().unwrap_or_default(), message.payload());
            applied.with_context(|| format!("{topic} {PARTITION}@{}", message.offset()))?;
            CONTINUE
        });
        read.map(drop)
    }

    async fn ensure_topic(&self, cluster: &Cluster, sources: &[&str]) -> Result<()> {
        let admin: AdminClient<_> = cluster.config.create_with_context(ClientLog::silent())?;
        cluster::log_in(admin.inner());
        let options = AdminOptions::new().request_timeout(Some(cluster.timeout));
        let (name, policy) = (&self.topic, "cleanup.policy");
        if cluster.find(name.as_bytes()).is_some() {
            let topic = ResourceSpecifier::Topic(name);
            // A login that may not read the settings can still replay.
            let described = admin.describe_configs([&topic], &options).await;
            let mut described = described.into_iter().flatten().flatten();
            let found = described.find_map(|it| it.get(policy)?.value.clone());
            ensure!(
                found.is_none_or(|found| found == "compact"),
                "{name} (--progress-topic) would forget what was replayed: it needs {policy}=compact"
            );
            return Ok(());
        }
        let (creator, compact) = (
            TopicCreator::new(&cluster.config, cluster.timeout)?,
            [(policy, "compact")],
        );
        let why = match creator
            .create_as_durable_as(name, 1, sources, &compact)
            .await
        {
            Ok(warning) => {
                warning.inspect(|it| (cluster.note)(it));
                return Ok(());
            }
            Err(code) => code.to_string(),
        };
        bail!(
            "cannot create {name}, which remembers what was replayed: {why}\n\
             Have it created with {policy}=compact, or name another with --progress-topic."
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SUBJECT: &str = "orders-dlt 000000000000000000000000000000ab";
    /// A stored format: never change these.
    const KEY: &str = "krp1 orders-dlt 000000000000000000000000000000ab 2@4096";
    const VALUE: &[u8] = &[0b1000_0001, 0, 0b10];
    const OFFSETS: [i64; 3] = [4096, 4103, 4113];

    fn empty() -> Marks {
        Marks {
            subject: SUBJECT.into(),
            ..Marks::default()
        }
    }

    fn marked(marks: &Marks) -> Vec<i64> {
        Vec::from_iter((0..10_000).filter(|&offset| marks.contains(RecordId::new(2, offset))))
    }

    #[test]
    fn krp1_is_written_and_read_as_documented() {
        let mut written = empty();
        let [block, ..] = OFFSETS.map(|offset| written.insert(RecordId::new(2, offset)));
        assert_eq!(
            (&*written.key(block), &*written.blocks[&block]),
            (KEY, VALUE)
        );

        let mut read = empty();
        read.apply(KEY.as_bytes(), Some(VALUE)).unwrap();
        assert_eq!(marked(&read), OFFSETS);
        read.apply(KEY.as_bytes(), Some(&[0b10])).unwrap();
        assert_eq!(marked(&read), [4096, 4097, 4103, 4113]);
        read.apply(KEY.as_bytes(), None).unwrap();
        assert_eq!(marked(&read), [0; 0]);
    }

    #[test]
    fn a_replay_runs_from_its_record_to_its_tombstone() {
        let mut marks = empty();
        let begun: Option<&[u8]> = Some(&[]);
        for (name, value) in [("a", begun), ("b", begun), ("c", begun), ("b", None)] {
            let key = format!("krp1 {SUBJECT} running {name}");
            marks.apply(key.as_bytes(), value).unwrap();
        }
        assert_eq!(marks.running, ["a", "c"]);
    }

    #[test]
    fn another_topics_record_is_passed_over_and_an_unknown_one_is_refused() {
        let mut marks = empty();
        let mut apply = |key: String| marks.apply(key.as_bytes(), Some(VALUE)).is_ok();
        assert!(apply(KEY.replace("0ab", "0ac")));
        assert!(apply(KEY.replace("krp1 orders", "krp2 other")));
        assert!(!apply(KEY.replace("krp1", "krp2")));
        assert!(!apply(KEY.replace("2@", "x@")));
        assert!(!apply("user-1".into()));
        assert_eq!(marked(&marks), [0; 0]);
    }
}
