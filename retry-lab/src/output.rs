//! Writing for a terminal or a pipe. A closed pipe is no panic.

use std::io::{IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use broker::{Progress, Status};
use clap::error::{ContextKind, ErrorKind};
use common::settings::line_without_secret;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tempfile::TempDir;

/// What a shell reports for a command that Ctrl-C ended.
pub(crate) const INTERRUPTED: u8 = 130;

/// Writes a line of the result. Returns false if nobody reads any more.
pub(crate) fn say(text: &str) -> bool {
    writeln!(std::io::stdout(), "{text}").is_ok()
}

/// Writes a line that is no part of the result.
pub(crate) fn note(text: &str) {
    _ = writeln!(std::io::stderr(), "{text}");
}

/// Clap's message, which repeats the argument that it refuses, without any secret in that.
pub(crate) fn usage_error(error: &clap::Error) -> String {
    let repeated = match error.kind() {
        ErrorKind::UnknownArgument => error.get(ContextKind::InvalidArg),
        _ => error.get(ContextKind::InvalidValue),
    };
    let argument = repeated.map(ToString::to_string).unwrap_or_default();
    (error.to_string()).replace(&argument, &line_without_secret(&argument))
}

/// A live line for each job on a terminal; elsewhere one line when a job starts.
#[derive(Default)]
pub(crate) struct Terminal(MultiProgress);

impl Progress for Terminal {
    fn start(&self, name: &str) -> Status {
        if !std::io::stderr().is_terminal() {
            note(&format!("running {name}"));
        }
        let style = ProgressStyle::with_template("{spinner} {prefix} {elapsed:>3}  {wide_msg}");
        let bar = ProgressBar::new_spinner()
            .with_prefix(name.to_owned())
            .with_finish(ProgressFinish::AndClear)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
        let bar = self.0.add(bar);
        bar.enable_steady_tick(Duration::from_millis(200));
        Box::new(move |text| bar.set_message(text.to_owned()))
    }

    fn note(&self, text: &str) {
        self.0.suspend(|| note(text));
    }
}

impl Terminal {
    /// [`say`], above the live lines.
    pub(crate) fn say(&self, text: &str) -> bool {
        self.0.suspend(|| say(text))
    }
}

/// Writes a report that an option has asked for, and makes its folder.
pub(crate) fn write_file(path: &Path, text: &str) -> anyhow::Result<()> {
    let folder = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    (folder.and_then(|()| std::fs::write(path, text)))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// The file of `--html`, if that was given.
pub(crate) struct HtmlFile<'a>(Option<&'a Path>);

impl<'a> HtmlFile<'a> {
    /// A bad path shows at once, and an earlier run's page cannot pass for this one's.
    pub(crate) fn create(path: Option<&'a Path>) -> anyhow::Result<Self> {
        path.map(|path| write_file(path, &report::html::unfinished()))
            .transpose()?;
        Ok(Self(path))
    }

    pub(crate) fn write(&self, page: impl FnOnce() -> String) -> anyhow::Result<()> {
        if let Some(path) = self.0 {
            write_file(path, &page())?;
            note(&format!("To step through it, open {}", path.display()));
        }
        Ok(())
    }
}

/// A new folder for a command's logs: inside `parent`, or among the temporary files.
pub(crate) fn log_folder(parent: Option<&Path>) -> anyhow::Result<TempDir> {
    let parent = parent.map_or_else(std::env::temp_dir, Path::to_owned);
    let made = std::fs::create_dir_all(&parent);
    let folder = made.and_then(|()| TempDir::with_prefix_in("retry-lab-", &parent));
    folder.with_context(|| format!("cannot make a folder for the logs in {}", parent.display()))
}
