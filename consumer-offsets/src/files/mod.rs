//! librdkafka's own, deprecated offset files.
//!
//! librdkafka reads and writes them. They are read here too, for the log, and because it would
//! take a damaged file for no offset at all, or `12x4` for 12.

mod legacy;

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use common::kafka::ConsumerSettings;
use common::settings::{BadSetting, Env};
use rdkafka::ClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use tracing::{info, warn};

/// Refuses properties that cannot work with offset files, or without them.
pub(crate) fn check_settings(
    env: &Env,
    config: &ClientConfig,
    uses_files: bool,
) -> Result<(), BadSetting> {
    if uses_files && config.get("enable.auto.commit") != Some("true") {
        let reason = "expected true: only librdkafka's timer writes the offset files";
        return Err(env.refuse("KAFKA_ENABLE_AUTO_COMMIT", reason));
    }
    let method = config.get("offset.store.method").unwrap_or("broker");
    if !uses_files && !method.eq_ignore_ascii_case("broker") {
        let reason = "a member of a group cannot use offset files: set OFFSET_MODE=file";
        return Err(env.refuse("KAFKA_OFFSET_STORE_METHOD", reason));
    }
    Ok(())
}

pub(crate) struct OffsetFiles<'consumer> {
    _fetching: legacy::Fetching<'consumer>,
    files: Vec<PathBuf>,
}

impl<'consumer> OffsetFiles<'consumer> {
    /// Has `consumer` read every partition, each from the offset in its file.
    pub(crate) fn start<C: ConsumerContext>(
        consumer: &'consumer BaseConsumer<C>,
        settings: &ConsumerSettings,
        path: &Path,
    ) -> Result<Self> {
        let topic = &settings.topic.name;
        let metadata = consumer.fetch_metadata(Some(topic), Duration::from_secs(5))?;
        let count = (metadata.topics().first()).map_or(0, |topic| topic.partitions().len());
        let group = settings.config.get("group.id").unwrap_or_default();
        let files = files_for(path, topic, count, group)?;
        let event = "start_position";
        let mut starts_at = Vec::new();
        for (partition, file) in files.iter().enumerate() {
            let name = file.display();
            // Fails now, and not at the first commit, if the file cannot be written.
            (File::options().append(true).create(true).open(file))
                .with_context(|| format!("cannot write {name}: check KAFKA_OFFSET_STORE_PATH"))?;
            let start = read_offset(file)?;
            match start {
                Some(offset) => info!(event, partition, offset, "starts at the offset in {name}"),
                None => info!(
                    event,
                    partition, "no offset in {name} yet: starts where KAFKA_RESET_STRATEGY says"
                ),
            }
            starts_at.push(start.map_or("none".to_owned(), |offset| offset.to_string()));
        }
        warn!(
            event = "advice",
            starts_at = %format!("[{}]", starts_at.join(", ")),
            "offset files are deprecated: the broker knows nothing of this consumer, so no lag tool sees it, and a second instance reads every record too"
        );
        Ok(Self {
            _fetching: legacy::Fetching::start(consumer, topic, count as i32)?,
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
    match File::open(file).and_then(|file| file.take(64).read_to_end(&mut bytes)) {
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
