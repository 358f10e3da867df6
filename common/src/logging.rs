//! One line per event: text for people, or JSON with a stable `event` field.

use std::fmt::{self, Write as _};
use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use serde::Deserialize;
pub use settings::printable;
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::settings::{BadSetting, Choice, Env, Name};

/// Notes from a service's start that the text log leaves out, unless it is at the debug level.
/// That leaves three lines before the first record: the settings, a lesson's warning, the partitions.
const START_DETAILS: [&str; 6] = [
    "advice",
    "group_settings",
    "properties",
    "start_position",
    "topic_created",
    "topic_ready",
];
/// librdkafka's warning for each offset file that has no commit yet, which is such a note too.
const EMPTY_OFFSET_FILE: &str = "non-readable offset file";

static IS_JSON: AtomicBool = AtomicBool::new(false);

/// Whether the log keeps a start short, for people. A program that reads JSON gets every event.
fn is_brief() -> bool {
    !IS_JSON.load(Relaxed) && LevelFilter::current() < Level::DEBUG
}

/// A brief log leaves out the short wait of a common start.
pub(crate) fn unsaid_wait() -> Duration {
    Duration::from_secs(if is_brief() { 5 } else { 0 })
}

#[derive(Deserialize)]
struct Settings {
    log_format: Option<Choice<Format>>,
    rust_log: Option<Name>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
enum Format {
    Text,
    Json,
}

/// Logging starts even if its own settings are bad, so that the error can be told.
pub(crate) fn init(env: &Env) -> anyhow::Result<()> {
    let chosen = read(env);
    let usual = (Targets::new().with_default(Level::INFO), false);
    let (filter, json) = chosen.as_ref().cloned().unwrap_or(usual);
    IS_JSON.store(json, Relaxed);
    let lines = tracing_subscriber::fmt::layer().log_internal_errors(false);
    let lines = if json {
        let lines = lines.json().flatten_event(true);
        lines.with_span_list(false).with_current_span(false).boxed()
    } else {
        lines.with_ansi(wants_colour()).event_format(Text).boxed()
    };
    (tracing_subscriber::registry().with(lines).with(filter)).init();
    Ok(chosen.map(drop)?)
}

fn read(env: &Env) -> Result<(Targets, bool), BadSetting> {
    let settings: Settings = env.read()?;
    let directives = settings
        .rust_log
        .map_or_else(|| "info".to_owned(), |name| name.0);
    // A bare word that is no level would be taken as a module's name, and silence everything.
    let is_misspelt_level =
        !directives.contains(['=', ',', '_', ':']) && directives.parse::<LevelFilter>().is_err();
    // `Targets` takes a space for part of a name, and an empty item for the level `error`.
    let list = directives.replace(char::is_whitespace, "");
    let items = list.split(',').filter(|it| !it.is_empty());
    let filter = Vec::from_iter(items).join(",").parse().ok().filter(|_| !is_misspelt_level).ok_or_else(|| {
        env.refuse("RUST_LOG", "expected error, warn, info, debug, trace or off, or a list like info,librdkafka=debug")
    })?;
    Ok((filter, settings.log_format == Some(Choice(Format::Json))))
}

/// Whether standard output is a terminal whose user has not set `NO_COLOR`.
pub fn wants_colour() -> bool {
    std::io::stdout().is_terminal()
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

struct Text;

impl<S, N> FormatEvent<S, N> for Text
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut line = Line::default();
        event.record(&mut line);
        let level = *event.metadata().level();
        let is_detail = (line.is_start_detail && level == Level::INFO)
            || line.message.contains(EMPTY_OFFSET_FILE);
        if is_detail && is_brief() {
            return Ok(());
        }
        let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        write!(writer, "{} ", now.get(11..19).unwrap_or_default())?;
        match (writer.has_ansi_escapes(), level) {
            (true, Level::ERROR) => write!(writer, "\x1b[31m{level:5}\x1b[0m ")?,
            (true, Level::WARN) => write!(writer, "\x1b[33m{level:5}\x1b[0m ")?,
            _ => write!(writer, "{level:5} ")?,
        }
        let text = format!("{:26} {}", line.message, line.fields);
        writeln!(writer, "{}", printable(text.trim_end()))
    }
}

#[derive(Default)]
struct Line {
    message: String,
    fields: String,
    is_start_detail: bool,
}

impl Visit for Line {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.is_start_detail |= field.name() == "event" && START_DETAILS.contains(&value);
        self.record_debug(field, &value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.message = format!("{value:?}"),
            name if name == "event" || name.starts_with("log.") => {}
            name => _ = write!(self.fields, " {name}={value:?}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_json_log_tells_of_a_wait_at_once() {
        let is_told_at_once = || unsaid_wait().is_zero();
        assert!(!is_told_at_once());
        init(&Env::new(
            &[],
            [("LOG_FORMAT", "json"), ("RUST_LOG", "off")],
        ))
        .unwrap();
        assert!(is_told_at_once());
    }

    #[test]
    fn a_list_of_levels_may_have_spaces_and_a_last_comma() {
        let (filter, _) = read(&Env::new(&[], [("RUST_LOG", "INFO, librdkafka= debug,")])).unwrap();
        assert!(filter.would_enable("librdkafka", &Level::DEBUG));
        assert_eq!(filter.default_level(), Some(LevelFilter::INFO));
    }

    #[test]
    fn a_misspelt_level_is_refused_rather_than_silencing_the_log() {
        let error = read(&Env::new(&[], [("RUST_LOG", "inf")])).unwrap_err();
        assert!(error.to_string().starts_with("RUST_LOG=\"inf\""), "{error}");
        assert!(read(&Env::new(&[], [("RUST_LOG", "WARN\r")])).is_ok());
    }
}
