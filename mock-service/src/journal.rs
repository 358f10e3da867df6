//! The ledger's scratch files: JSON lines, each the latest state of something.
//!
//! There are two at most. When the current one has grown enough it becomes the previous one, and
//! is deleted once the ledger has written again whatever in it still counts.

use std::borrow::Cow;
use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::api::{Dropped, RecordCalls};

const CURRENT: &str = "ledger.jsonl";
const PREVIOUS: &str = "ledger.previous.jsonl";
const LOCK: &str = "ledger.lock";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Line<'a> {
    Started {
        at_ms: i64,
        downtimes_ms: Vec<(i64, i64)>,
    },
    StoppedAtMs(i64),
    Book {
        group: Cow<'a, str>,
        topic: Cow<'a, str>,
        calls: u64,
        #[serde(skip_serializing_if = "Option::is_none")]
        entry: Option<Cow<'a, RecordCalls>>,
        #[serde(skip_serializing_if = "Option::is_none")]
        dropped: Option<Cow<'a, Dropped>>,
    },
}

#[derive(Debug)]
pub(crate) struct Journal {
    folder: PathBuf,
    file: File,
    /// How many lines the current file has.
    pub(crate) lines: usize,
    _lock: File,
}

impl Journal {
    pub(crate) fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let lock = File::create(folder.join(LOCK))?;
        // A file system without locks is no reason to refuse.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(io::Error::other("another mock service is using it"));
        }
        Ok(Self {
            folder: folder.to_owned(),
            file: open_current(folder)?,
            lines: 0,
            _lock: lock,
        })
    }

    /// Feeds every line to `restore`, oldest first.
    pub(crate) fn replay(&mut self, mut restore: impl FnMut(Line<'static>)) -> io::Result<()> {
        let mut whole_bytes = 0;
        for name in [PREVIOUS, CURRENT] {
            (self.lines, whole_bytes) = (0, 0);
            let mut reader = match File::open(self.folder.join(name)) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                file => BufReader::new(file?),
            };
            let mut line = Vec::new();
            while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                restore(serde_json::from_slice(&line)?);
                self.lines += 1;
                whole_bytes += line.len() as u64;
                line.clear();
            }
        }
        // Half a line is a call that was never answered.
        self.file.set_len(whole_bytes)
    }

    /// One unbuffered write: what a caller was told survives even SIGKILL.
    pub(crate) fn append(&mut self, line: &Line<'_>) -> io::Result<()> {
        let mut bytes = serde_json::to_vec(line)?;
        bytes.push(b'\n');
        self.lines += 1;
        self.file.write_all(&bytes)
    }

    pub(crate) fn has_previous(&self) -> bool {
        self.folder.join(PREVIOUS).exists()
    }

    pub(crate) fn rotate(&mut self) -> io::Result<()> {
        fs::rename(self.folder.join(CURRENT), self.folder.join(PREVIOUS))?;
        self.file = open_current(&self.folder)?;
        self.lines = 0;
        Ok(())
    }

    pub(crate) fn delete_previous(&self) -> io::Result<()> {
        match fs::remove_file(self.folder.join(PREVIOUS)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    pub(crate) fn clear(&mut self) -> io::Result<()> {
        self.lines = 0;
        self.delete_previous()?;
        self.file.set_len(0)
    }
}

fn open_current(folder: &Path) -> io::Result<File> {
    File::options()
        .create(true)
        .append(true)
        .open(folder.join(CURRENT))
}
