//! `WRITERS_FILE`: keeps who has written dead-letter records across the page's restarts.

use std::path::PathBuf;
use std::{fs, io};

use audit::Writers;
use common::settings::{BadSetting, Env};

pub(crate) struct WritersFile {
    path: PathBuf,
    pub(crate) saved: Writers,
}

impl WritersFile {
    pub(crate) fn open(path: PathBuf, env: &Env) -> Result<Self, BadSetting> {
        let refuse = |why| {
            env.refuse(
                "WRITERS_FILE",
                format!("cannot keep the writers there: {why}"),
            )
        };
        let saved = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Writers::default()),
            Ok(json) if json.is_empty() => Ok(Writers::default()),
            read => read.and_then(|json| Ok(serde_json::from_slice(&json)?)),
        };
        let file = Self {
            path,
            saved: saved.map_err(refuse)?,
        };
        file.write().map_err(refuse)?;
        Ok(file)
    }

    pub(crate) fn save(&mut self, writers: &Writers) {
        if self.saved != *writers {
            self.saved = writers.clone();
            if let Err(error) = self.write() {
                tracing::warn!(event = "writers_not_saved", %error, "cannot write to WRITERS_FILE: after a restart, more records may be unknown");
            }
        }
    }

    /// In one step, so that no stop leaves half a file.
    fn write(&self) -> io::Result<()> {
        let draft = self.path.with_added_extension("draft");
        fs::write(&draft, serde_json::to_vec(&self.saved)?)?;
        fs::File::open(&draft)?.sync_all()?;
        fs::rename(draft, &self.path)
    }
}
