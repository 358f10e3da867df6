//! `retry-lab.toml`: each key is an option of `check`. The file is turned into arguments, so both
//! are read by the same parser.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::parser::ValueSource;
use clap::{Arg, Args as _, Command, FromArgMatches};
use common::settings::{nearest, pasted, text};
use toml::{Spanned, Value};

use super::args::{Args, MOST_FILE_BYTES};
use crate::output::usage_error;

const USUAL_FILE: &str = "retry-lab.toml";
/// These add to the command line's. Any other key gives way to it.
const ADDED: [&str; 4] = ["env", "header", "response-header", "stub"];
/// One of these on the command line replaces them all.
const RIVALS: [[&str; 2]; 2] = [["broker", "bootstrap-server"], ["trial", "all"]];
const PATHS: [&str; 4] = ["record", "junit", "html", "logs"];
const TEXTS_OR_FILES: [&str; 3] = ["key", "response", "stub"];

fn parser() -> Command {
    Args::augment_args(Command::new("check").no_binary_name(true))
}

/// The options with the file's under them, and the folder in which the program runs.
pub(super) fn complete(args: Args) -> Result<(Args, PathBuf)> {
    let usual = Some(PathBuf::from(USUAL_FILE)).filter(|path| path.exists());
    let Some(path) = args.config.clone().or(usual) else {
        return Ok((args, ".".into()));
    };
    let text = text::read(&path, MOST_FILE_BYTES);
    let text = text.with_context(|| format!("cannot read {}", path.display()))?;
    // After `retry-lab check`.
    merge(&path, &text, std::env::args_os().skip(2).collect())
}

fn merge(path: &Path, text: &str, typed: Vec<OsString>) -> Result<(Args, PathBuf)> {
    let place = |at: usize| format!("{}:{}", path.display(), pasted::line_at(text, at).0);
    let table: std::collections::BTreeMap<Spanned<String>, Value> =
        toml::from_str(text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let (place, hint) = (place(span.start), pasted::hint(text, span));
            anyhow!("{place}: {}{}", error.message(), hint.unwrap_or_default())
        })?;
    let folder = Path::new(".").join(path.parent().unwrap_or(path));
    let (parser, given) = (parser(), parser().try_get_matches_from(&typed)?);
    let option = |name: &str| {
        let mut options = parser.get_arguments();
        options.find(|it| it.get_long().unwrap_or("command") == name && name != "config")
    };
    let is_typed = |name: &str| {
        option(name).and_then(|it| given.value_source(it.get_id().as_str()))
            == Some(ValueSource::CommandLine)
    };
    let (mut words, mut command, mut names) = (Vec::new(), Vec::new(), Vec::new());
    for (key, value) in &table {
        let spelled = key.get_ref().trim().to_lowercase().replace('_', "-");
        // A list reads better under a plural.
        let name =
            (spelled.strip_suffix('s').filter(|it| option(it).is_some())).unwrap_or(&spelled);
        let mut read = || {
            let Some(option) = option(name) else {
                let known = parser
                    .get_arguments()
                    .map(|it| it.get_long().unwrap_or("command"));
                let nearest = nearest(name, known).unwrap_or_default();
                bail!("there is no key {spelled}; the nearest is {nearest}");
            };
            anyhow::ensure!(!names.contains(&name.to_owned()), "{name} stands twice");
            names.push(name.to_owned());
            arguments(option, name, value, &folder)
        };
        let own = read().with_context(|| place(key.span().start))?;
        let rivals = RIVALS.iter().filter(|it| it.contains(&name)).flatten();
        if !ADDED.contains(&name) && rivals.chain([&name]).any(|it| is_typed(it)) {
            continue;
        }
        if name == "command" {
            &mut command
        } else {
            &mut words
        }
        .extend(own);
    }
    let runs_in = if command.is_empty() {
        ".".into()
    } else {
        folder
    };
    let all = parser.try_get_matches_from(words.into_iter().chain(typed));
    let all = all.map_err(|error| anyhow!("{}: {}", path.display(), first_words(&error)))?;
    let mut args = Args::from_arg_matches(&all)?;
    args.command.extend(command);
    Ok((args, runs_in))
}

/// What `name = value` would be on the command line.
fn arguments(option: &Arg, name: &str, value: &Value, folder: &Path) -> Result<Vec<OsString>> {
    let text = |value: &Value| {
        let text = match value {
            Value::String(text) => text.clone(),
            Value::Integer(number) => number.to_string(),
            Value::Boolean(flag) => flag.to_string(),
            _ => bail!("put the value of {name} in quotes"),
        };
        Ok(match text.strip_prefix('@') {
            Some(file) if TEXTS_OR_FILES.contains(&name) => {
                format!("@{}", folder.join(file).display())
            }
            _ if PATHS.contains(&name) || name == "trial" && text.contains('.') => {
                folder.join(text).display().to_string()
            }
            _ => text,
        })
    };
    let values: Result<Vec<String>> = match value {
        _ if !option.get_action().takes_values() => {
            let is_on = value
                .as_bool()
                .with_context(|| format!("{name} is true or false"))?;
            return Ok(Vec::from_iter(is_on.then(|| format!("--{name}").into())));
        }
        Value::Array(items) => items.iter().map(text).collect(),
        _ if name == "command" => bail!(r#"command is a list, as in ["python", "consumer.py"]"#),
        Value::Table(pairs) if ADDED.contains(&name) => (pairs
            .iter()
            .map(|(name, value)| Ok(format!("{name}={}", text(value)?))))
        .collect(),
        single => text(single).map(|it| vec![it]),
    };
    if name == "command" {
        return Ok(values?.into_iter().map(OsString::from).collect());
    }
    let words = Vec::from_iter(values?.iter().map(|it| format!("--{name}={it}").into()));
    (parser().try_get_matches_from(&words)).map_err(|error| anyhow!(first_words(&error)))?;
    Ok(words)
}

/// Clap's message, without its usage.
fn first_words(error: &clap::Error) -> String {
    let text = usage_error(error);
    let message = text.trim_start_matches("error: ").split("\n\n").next();
    Vec::from_iter(message.unwrap_or_default().split_whitespace()).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = r#"command = ["./billing", "--topic", "{topic}"]
trials = ["outage", "poison"]
strict = true
jobs = 2
junit = "report.xml"
[env]
Api = "{service}/v1"
PORT = 8080
"#;

    fn read(text: &str, typed: &str) -> Result<(Args, PathBuf), String> {
        let typed = typed.split_whitespace().map(OsString::from).collect();
        merge("ci/retry-lab.toml".as_ref(), text, typed).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn the_command_line_goes_over_the_file_and_paths_start_at_the_file() {
        let other_spelling = FILE.replace('\n', " \r\n\r\n").replace("trials", "Trial");
        for text in [FILE, &other_spelling] {
            let (args, folder) = read(text, "-j 3 --env PORT=1").unwrap();
            assert_eq!((args.jobs, args.strict), (3, true));
            assert_eq!(args.trials, ["outage", "poison"]);
            assert_eq!(args.junit, Some("./ci/report.xml".into()));
            let subject = args.subject(folder).unwrap();
            assert_eq!(subject.folder, Path::new("./ci"));
            assert_eq!(subject.command, ["./billing", "--topic", "{topic}"]);
            let env = subject.env.iter().map(|(name, it)| format!("{name}={it}"));
            assert!(env.eq(["Api={service}/v1", "PORT=8080", "PORT=1"]));
        }
        let (args, folder) = read(FILE, "--all -- other").unwrap();
        assert!(args.trials.is_empty() && args.command == ["other"] && folder == Path::new("."));
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (right, wrong, message) in [
            (
                "strict",
                "strcit",
                ":3: there is no key strcit; the nearest is strict",
            ),
            ("true", "\"no\"", ":3: strict is true or false"),
            ("\"outage\"", "\"outtage\"", ":2: invalid value 'outtage'"),
            ("jobs = 2", "jobs = 2\nJobs = 3", "jobs stands twice"),
            ("jobs = 2", "jobs = 2s", "retry-lab.toml:4: "),
            (
                "command",
                "```toml\ncommand",
                "This is a Markdown code fence",
            ),
            ("= 2", "=\u{a0}2", "U+00A0, a no-break space"),
            ("{service}", "{servce}", "the nearest is {service}"),
            (
                "[\"./billing\", \"--topic\", \"{topic}\"]",
                "'a b'",
                ":1: command is a list",
            ),
        ] {
            let error = read(&FILE.replace(right, wrong), "").err().unwrap();
            assert!(error.contains(message), "{error}");
        }
    }
}
