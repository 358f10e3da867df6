//! librdkafka's own, deprecated offset files.
//!
//! librdkafka reads and writes them. They are read here too, for the log, and because it would
//! take a damaged file for no offset at all, or `12x4` for 12.

mod legacy;

use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use common::kafka::{ConsumerSettings, Member, NoHooks};
use rdkafka::consumer::Consumer;
use tracing::{info, warn};

use crate::mode::Lesson;

pub(crate) struct FileConsumer {
    /// Declared first, so that it stops before the consumer closes.
    _fetching: legacy::Fetching,
    pub(crate) consumer: Member,
    files: Vec<PathBuf>,
}

impl FileConsumer {
    /// Reads every partition, each from the offset in its file.
    pub(crate) fn start(lesson: &Lesson) -> Result<Self> {
        let mut settings: ConsumerSettings = lesson.settings.clone();
        let path = Path::new(&lesson.store_path);
        // The prefix picks the legacy consumer's properties over the group consumer's of the same name.
        (settings.config.remove("offset.store.method"))
            .set("topic.offset.store.method", "file")
            .set(
                "topic.auto.commit.interval.ms",
                settings.commit_interval.as_millis().max(10).to_string(),
            )
            .set("offset.store.path", &lesson.store_path)
            .set("enable.auto.commit", "false");
        let consumer = Member::unsubscribed(&settings, NoHooks)?;

        let topic = &settings.topic.name;
        let metadata = consumer.fetch_metadata(Some(topic), Duration::from_secs(5))?;
        let count = metadata
            .topics()
            .first()
            .map_or(0, |topic| topic.partitions().len());
        let files = files_for(
            path,
            topic,
            count,
            settings.config.get("group.id").unwrap_or_default(),
        )?;
        for (partition, file) in files.iter().enumerate() {
            // Fails now, and not at the first commit, if the file cannot be written.
            (std::fs::File::options()
                .append(true)
                .create(true)
                .open(file))
            .with_context(|| {
                format!(
                    "cannot write {}: check KAFKA_OFFSET_STORE_PATH",
                    file.display()
                )
            })?;
            match read_offset(file)? {
                Some(offset) => info!(
                    event = "start_position",
                    partition,
                    offset,
                    "starts at the offset in {}",
                    file.display()
                ),
                None => info!(
                    event = "start_position",
                    partition,
                    "no offset in {} yet: starts where KAFKA_RESET_STRATEGY says",
                    file.display()
                ),
            }
        }
        warn!(
            event = "advice",
            "offset files are deprecated: the broker knows nothing of this consumer, so no lag tool sees it, and a second instance reads every record too"
        );
        Ok(Self {
            _fetching: legacy::Fetching::start(&consumer, topic, count as i32)?,
            consumer,
            files,
        })
    }

    pub(crate) fn committed(&self, partition: i32) -> Result<Option<i64>> {
        self.files
            .get(partition as usize)
            .map_or(Ok(None), |file| read_offset(file))
    }
}

/// As librdkafka names them: in a folder one file for each partition, else the path itself.
fn files_for(path: &Path, topic: &str, partitions: usize, group: &str) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        ensure!(
            partitions == 1,
            "KAFKA_OFFSET_STORE_PATH={} is no folder, so all {partitions} partitions would share one file: create the folder",
            path.display()
        );
        return Ok(vec![path.to_owned()]);
    }
    let group = group
        .replace('/', "%2F")
        .replace(':', "%3A")
        .replace('\\', "%5C");
    Ok((0..partitions)
        .map(|partition| path.join(format!("{topic}-{partition}-{group}.offset")))
        .collect())
}

/// A file holds the next offset to read, in decimal, and a line feed. It is empty until the first commit.
fn read_offset(file: &Path) -> Result<Option<i64>> {
    let mut bytes = Vec::new();
    match std::fs::File::open(file).and_then(|file| file.take(64).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.with_context(|| format!("cannot read {}", file.display()))?,
    };
    let text = String::from_utf8_lossy(&bytes);
    match text.trim_ascii().parse() {
        // librdkafka looks at the first 21 bytes only.
        Ok(offset) if offset >= 0 && text.trim_ascii_end().len() <= 21 => Ok(Some(offset)),
        _ if bytes.is_empty() => Ok(None),
        _ => bail!(
            "the offset file {} is damaged: it holds {text:?}, not an offset. Write the next offset to read into it, \
             or delete it to start where KAFKA_RESET_STRATEGY says",
            file.display()
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(content: &[u8]) -> Result<Option<i64>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, content).unwrap();
        read_offset(file.path())
    }

    #[test]
    fn a_file_holds_one_offset_or_nothing_yet() {
        assert_eq!(
            [&b"42\n"[..], b"42\r\n", b"42", b""].map(|content| read(content).unwrap()),
            [Some(42), Some(42), Some(42), None]
        );
    }

    #[test]
    fn a_damaged_file_is_an_error_that_names_it() {
        for content in [
            &b"12x4\n"[..],
            b"-5\n",
            b"\0\0\0",
            b"\xef\xbb\xbf42\n",
            b"1\n2\n",
            b"\n",
        ] {
            assert!(
                read(content)
                    .unwrap_err()
                    .to_string()
                    .contains("is damaged"),
                "{content:?}"
            );
        }
    }

    #[test]
    fn files_have_librdkafkas_names_and_are_never_shared() {
        let folder = tempfile::tempdir().unwrap();
        assert_eq!(
            files_for(folder.path(), "t", 2, "a/b").unwrap()[1],
            folder.path().join("t-1-a%2Fb.offset")
        );
        assert!(files_for(&folder.path().join("one"), "t", 2, "g").is_err());
    }
}
