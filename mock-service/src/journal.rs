//! The ledger's scratch file: JSON lines, each the latest state of something.
//!
//! When it has grown enough, a thread writes a snapshot beside it, so that no caller waits for
//! that. The lines that came meanwhile are added, and the snapshot takes the file's place.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use serde::{Deserialize, Serialize};

use crate::api::{Dropped, GroupCalls, RecordCalls};

const CURRENT: &str = "ledger.jsonl";
/// Release 0.1.0 may have left the older half of its history here.
const PREVIOUS: &str = "ledger.previous.jsonl";
const SNAPSHOT: &str = "ledger.snapshot.jsonl";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Line {
    Started {
        at_ms: i64,
        downtimes_ms: Vec<(i64, i64)>,
    },
    StoppedAtMs(i64),
    /// A book's totals, with one entry or else with what the book has dropped.
    Book {
        #[serde(flatten)]
        totals: GroupCalls,
        entry: Option<RecordCalls>,
        dropped: Option<Dropped>,
    },
}

#[derive(Debug)]
pub(crate) struct Journal {
    folder: PathBuf,
    file: File,
    /// How many lines were appended since the latest snapshot began.
    pub(crate) appended: usize,
    /// The thread that writes a snapshot, and the lines that came meanwhile.
    snapshot: Option<(JoinHandle<io::Result<File>>, Vec<u8>)>,
    _lock: File,
}

impl Journal {
    pub(crate) fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let lock = File::create(folder.join("ledger.lock"))?;
        // A file system without locks is no reason to refuse.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(io::Error::other("another mock service is using it"));
        }
        let path = folder.join(CURRENT);
        Ok(Self {
            folder: folder.to_owned(),
            file: File::options().create(true).append(true).open(path)?,
            appended: 0,
            snapshot: None,
            _lock: lock,
        })
    }

    /// Feeds every line to `restore`, oldest first.
    pub(crate) fn replay(&self, mut restore: impl FnMut(Line)) -> io::Result<()> {
        let paths = [PREVIOUS, CURRENT].map(|name| self.folder.join(name));
        for path in paths.iter().filter(|path| path.exists()) {
            let (mut reader, mut line) = (BufReader::new(File::open(path)?), Vec::new());
            // Half a line is a call that was never answered.
            while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
                restore(serde_json::from_slice(&line)?);
                line.clear();
            }
        }
        Ok(())
    }

    /// One unbuffered write: what a caller was told survives even SIGKILL.
    pub(crate) fn append(&mut self, line: &Line) -> io::Result<()> {
        let bytes = encode(line)?;
        self.file.write_all(&bytes)?;
        self.appended += 1;
        if let Some((writer, meanwhile)) = &mut self.snapshot {
            meanwhile.extend(bytes);
            if writer.is_finished() {
                self.finish_snapshot()?;
            }
        }
        Ok(())
    }

    /// Begins to replace the file with `lines`.
    pub(crate) fn start_snapshot(&mut self, lines: Vec<Line>) -> io::Result<()> {
        self.finish_snapshot()?;
        // Not truncated: the writer of a journal that was just closed may still have it open.
        _ = fs::remove_file(self.folder.join(SNAPSHOT));
        let mut file = BufWriter::new(File::create_new(self.folder.join(SNAPSHOT))?);
        let writer = thread::spawn(move || {
            lines
                .iter()
                .try_for_each(|line| file.write_all(&encode(line)?))?;
            Ok(file.into_inner()?)
        });
        (self.snapshot, self.appended) = (Some((writer, Vec::new())), 0);
        Ok(())
    }

    /// Waits for the snapshot that is being written, if any, and puts it in the file's place.
    pub(crate) fn finish_snapshot(&mut self) -> io::Result<()> {
        let Some((writer, meanwhile)) = self.snapshot.take() else {
            return Ok(());
        };
        let mut file = writer.join().map_err(|_| ErrorKind::Other)??;
        file.write_all(&meanwhile)?;
        fs::rename(self.folder.join(SNAPSHOT), self.folder.join(CURRENT))?;
        self.file = file;
        match fs::remove_file(self.folder.join(PREVIOUS)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }

    /// For a journal that cannot be written any more: a history with holes is worse than none.
    pub(crate) fn erase(self) -> io::Result<()> {
        self.file.set_len(0)
    }
}

fn encode(line: &Line) -> io::Result<Vec<u8>> {
    Ok((serde_json::to_string(line)? + "\n").into_bytes())
}
