//! The command line of `check`, and the program that it describes.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use axum::http::{HeaderName, HeaderValue, StatusCode};
use check::Concern;
use common::kafka::TopicName;
use common::settings::{Millis, nearest, text};
use player::scenario::Time;
use player::subject::{Answers, PLACEHOLDERS, Pattern, Record, Sample, Sink, Subject, fill_in};

use crate::broker_args::BrokerArgs;
use crate::catalog;

/// With its key and headers, a record must stay under Kafka's default limit of 1 MB.
pub(super) const MOST_FILE_BYTES: u64 = 900_000;

const TRIALS_HELP: &str =
    "Run only these: trials, trial files, or the scenarios of `retry-lab list`";

const EXAMPLES: &str = "\
Placeholders, for --env and your program's arguments:
  {broker} {topic} {group} {dead_letters} {output_topic} {service} {service_host} {service_port}
  {port} {poll_interval_ms} {session_timeout_ms}
It also gets these variables:
  KAFKA_BOOTSTRAP_SERVERS  KAFKA_TOPIC  KAFKA_GROUP_ID  KAFKA_MAX_POLL_INTERVAL_MS  KAFKA_SESSION_TIMEOUT_MS
  KAFKA_EXTERNAL_SERVICE_URL  SERVICE_TIMEOUT_MS  DEAD_LETTER_TOPIC
A record is delivered when a request succeeds that carries its id, or the header
Idempotency-Key: <topic>-<partition>-<offset>.

Examples:
  retry-lab check --record order.json --id 7f3c2a10-5b1e-4c8d-9a77-0e2d6c41b9f3 \\
    --env BROKERS={broker} --env ORDERS_TOPIC={topic} --env GROUP={group} --env API={service} -- ./billing
  retry-lab check --trial outage,poison --fail-on duplicated -- python consumer.py
  retry-lab check --broker kafka -- java -jar consumer.jar
  retry-lab check --explore 10m -- ./billing
  retry-lab check --all --junit report.xml    with the rest in retry-lab.toml

Exit codes: 0 no trial failed, 1 one did, 2 bad use.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// Your consumer and its arguments, after `--`
    #[arg(value_name = "COMMAND", last = true)]
    pub(super) command: Vec<OsString>,
    /// Take options from this file [default: retry-lab.toml, if there is one]
    #[arg(long, value_name = "FILE")]
    pub(super) config: Option<PathBuf>,
    #[arg(
        long = "trial",
        value_name = "NAME|FILE,…",
        value_delimiter = ',',
        value_parser = catalog::trial_name,
        help = TRIALS_HELP,
        long_help = trials_help()
    )]
    pub(super) trials: Vec<String>,
    /// Run every trial, not only the first eleven
    #[arg(long)]
    pub(super) all: bool,
    /// Play random timelines of several faults for so long, after `steady` or the trials that are named
    #[arg(long, value_name = "TIME")]
    pub(super) explore: Option<Time>,
    /// With --explore: the seed of the first timeline [default: a random one]
    #[arg(long, value_name = "N")]
    pub(super) seed: Option<u32>,
    /// Fail for these too. Otherwise they are only reported
    #[arg(
        long,
        value_name = "FINDING,…",
        value_delimiter = ',',
        ignore_case = true
    )]
    pub(super) fail_on: Vec<Concern>,
    /// Fail for every finding, and for a trial that did not exercise its fault
    #[arg(long)]
    pub(super) strict: bool,
    /// The max.poll.interval.ms that your program runs with. The outage outlasts it [default: 10s]
    #[arg(long, value_name = "TIME")]
    pub(super) poll_interval: Option<Millis<3000>>,
    /// Wait so much longer for a slow start, a long backoff or a retry topic
    #[arg(long, value_name = "TIME")]
    extra_time: Option<Millis>,
    /// Run so many trials at once
    #[arg(long, short, value_name = "N", default_value = "4", value_parser = clap::value_parser!(u8).range(1..=catalog::TRIALS.len() as i64))]
    pub(super) jobs: u8,
    /// One JSON object a line
    #[arg(long)]
    pub(super) json: bool,
    /// Also write a JUnit report
    #[arg(long, value_name = "FILE")]
    pub(super) junit: Option<PathBuf>,
    /// Also write a page on which each run can be stepped through
    #[arg(long, value_name = "FILE")]
    pub(super) html: Option<PathBuf>,
    /// Keep the logs in a new folder inside this one, not among the temporary files
    #[arg(long, value_name = "FOLDER")]
    pub(super) logs: Option<PathBuf>,
    #[command(flatten)]
    pub(super) broker: BrokerArgs,
    #[command(flatten, next_help_heading = "Your program")]
    wiring: Box<Wiring>,
}

#[derive(clap::Args)]
struct Wiring {
    /// The value of a real record. Each record is a copy of it with an id of its own
    #[arg(long, value_name = "FILE")]
    record: Option<PathBuf>,
    /// The text in that record, its key or its headers that identifies it. A second one only varies too
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    id: Vec<String>,
    /// The record's key [default: user-0 to user-7]
    #[arg(long, value_name = "TEXT|@FILE")]
    key: Option<String>,
    /// A header of the record
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    header: Vec<(String, String)>,
    /// A variable for your program, with placeholders
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    env: Vec<(String, String)>,
    /// The topic that it reads, if that is fixed
    #[arg(long, value_name = "NAME")]
    topic: Option<TopicName>,
    /// Its group, if that is fixed
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    group: Option<String>,
    /// Its dead-letter topic, if it names that itself: billing.dlq, or {topic}.DLT
    #[arg(long, value_name = "NAME", value_parser = topic_pattern)]
    dead_letter_topic: Option<String>,
    /// A retry topic that it needs to exist, or whose name does not say what it is
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', value_parser = topic_pattern)]
    retry_topic: Vec<String>,
    /// The body of a success, in which {id} is the record's [default: {}]
    #[arg(long, value_name = "TEXT|@FILE")]
    response: Option<String>,
    /// The status of a success
    #[arg(long, value_name = "CODE", default_value = "200", value_parser = clap::value_parser!(u16).range(200..300))]
    response_status: u16,
    /// A header of a success
    #[arg(long, value_name = "NAME=VALUE", value_parser = response_header)]
    response_header: Vec<(HeaderName, HeaderValue)>,
    /// Requests with a fixed answer: /oauth/token=BODY, or "GET /charges/*=404"
    #[arg(long, value_name = "REQUEST=ANSWER", value_parser = stub)]
    stub: Vec<(Pattern, StatusCode, String)>,
    /// Only such requests deliver a record: "POST", "/charges" or "POST /charges"
    #[arg(long, value_name = "REQUEST")]
    delivery: Option<Pattern>,
    /// A record is delivered when its id is in this topic
    #[arg(long, value_name = "NAME", value_parser = topic_pattern, conflicts_with = "proxy")]
    output_topic: Option<String>,
    /// Put a proxy with the faults before this database or other TCP service, at {service_host}:{service_port}
    #[arg(long, value_name = "HOST:PORT")]
    proxy: Option<String>,
    /// With --proxy: a shell command that prints the id of each stored record, one a line
    #[arg(long, value_name = "COMMAND")]
    stored: Option<String>,
}

fn trials_help() -> String {
    let trials = catalog::trial_questions().map(|(name, it)| format!("\n  {name}: {it}"));
    format!("{TRIALS_HELP}{}", String::from_iter(trials))
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let parts = (text.split_once('=')).filter(|(name, _)| !name.trim().is_empty());
    let (name, value) = parts.ok_or("expected NAME=VALUE")?;
    Ok((name.trim().to_owned(), value.to_owned()))
}

fn variable(text: &str) -> Result<(String, String), String> {
    let (name, value) = pair(text)?;
    // Other braces are the program's own, as in a URL template.
    let openings = value
        .match_indices('{')
        .filter(|(at, _)| !value[..*at].ends_with(['$', '{']));
    for (word, _) in openings.filter_map(|(at, _)| value[at + 1..].split_once('}')) {
        let known = nearest(word, PLACEHOLDERS).unwrap_or_default();
        let plain = word.trim().to_lowercase().replace('-', "_");
        // Too many words are one letter from `port`.
        let leeway = usize::from(known.len() > 4);
        let is_escaped = word.starts_with('{');
        if word != known && !is_escaped && strsim::damerau_levenshtein(&plain, known) <= leeway {
            return Err(format!(
                "there is no placeholder {{{word}}}; the nearest is {{{known}}}"
            ));
        }
    }
    Ok((name, value))
}

fn topic_pattern(text: &str) -> Result<String, &'static str> {
    let TopicName(_) = fill_in(text, &[("topic", "t")]).parse()?;
    Ok(common::settings::clean(text).to_owned())
}

fn response_header(text: &str) -> Result<(HeaderName, HeaderValue)> {
    let (name, value) = pair(text).map_err(anyhow::Error::msg)?;
    Ok((name.parse()?, value.trim().parse()?))
}

/// The answer is a body, an error status, or such a status and then a body.
fn stub(text: &str) -> Result<(Pattern, StatusCode, String), String> {
    let (request, answer) = text.split_once('=').ok_or("expected REQUEST=ANSWER")?;
    let (first, rest) = answer.split_once(' ').unwrap_or((answer, ""));
    let (status, body) = match first.parse::<StatusCode>() {
        Ok(status) if (400..600).contains(&status.as_u16()) => (status, rest),
        _ => (StatusCode::OK, answer),
    };
    Ok((request.parse()?, status, body.to_owned()))
}

/// JSON, or a text by its name, loses what an editor adds around it. Anything else is kept byte
/// for byte: Avro can look like a text that ends with a line feed.
fn read_record(path: &Path) -> Result<Vec<u8>> {
    let bytes = text::read_bytes(path, MOST_FILE_BYTES);
    let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let is_text = |text: &&str| {
        ["txt", "xml", "csv", "json", "toml"]
            .iter()
            .any(|it| extension == *it)
            || serde_json::from_str::<serde_json::Value>(text)
                .is_ok_and(|it| it.is_object() || it.is_array())
    };
    let text = text::decode(&bytes);
    let text = text.as_deref().map(|it| it.trim_end_matches(['\r', '\n']));
    Ok(text
        .filter(is_text)
        .map_or(&bytes[..], str::as_bytes)
        .to_vec())
}

fn text_or_file(text: &str) -> Result<Vec<u8>> {
    (text.strip_prefix('@')).map_or_else(|| Ok(text.into()), |path| read_record(path.as_ref()))
}

impl Args {
    /// The program, which runs in `folder`. It is taken to have the broker to itself.
    pub(super) fn subject(&self, folder: PathBuf) -> Result<Subject> {
        let wiring = &self.wiring;
        ensure!(
            !self.command.is_empty(),
            "name your program after `--`, or as `command` in retry-lab.toml (see `retry-lab check --help`)"
        );
        let sink = match (
            &wiring.output_topic,
            wiring.proxy.clone(),
            wiring.stored.clone(),
        ) {
            (None, None, None) => Sink::Http,
            (Some(topic), None, None) => Sink::Topic(topic.clone()),
            (None, Some(address), Some(stored)) => Sink::Tcp { address, stored },
            _ => bail!("--proxy and --stored go together, and not with --output-topic"),
        };
        let subject = Subject {
            command: self.command.clone(),
            folder,
            env: wiring.env.clone(),
            sample: wiring.sample()?,
            sink,
            answers: wiring.answers()?,
            topic: wiring.topic.clone().map(|TopicName(name)| name),
            group: wiring.group.clone(),
            dead_letter_topic: wiring.dead_letter_topic.clone(),
            retry_topics: wiring.retry_topic.clone(),
            extra_time: self.extra_time.map_or(Duration::ZERO, |time| time.0),
            shares_broker: false,
        };
        ensure!(
            wiring.output_topic.is_some() || !subject.uses("output_topic"),
            "{{output_topic}} needs --output-topic, as in --output-topic {{topic}}-out"
        );
        let others = (wiring.retry_topic.iter().chain(&wiring.dead_letter_topic))
            .chain(&wiring.output_topic);
        let mut names = vec![subject.topic.clone().unwrap_or("{topic}".to_owned())];
        for name in others {
            let name = fill_in(name, &[("topic", &names[0])]);
            ensure!(
                !names.contains(&name),
                "the topic {name} is named for two purposes"
            );
            names.push(name);
        }
        Ok(subject)
    }
}

impl Wiring {
    fn sample(&self) -> Result<Sample> {
        let header = |(name, value): &(String, String)| (name.clone(), value.clone().into());
        let record = Record {
            key: self.key.as_deref().map(text_or_file).transpose()?,
            value: self.record.as_deref().map(read_record).transpose()?,
            headers: self.header.iter().map(header).collect(),
        };
        match (&record.value, self.id.split_first()) {
            (Some(_), Some((id, others))) => Sample::new(record, id, others),
            (None, None) => Sample::stand_in(record),
            _ => bail!(
                "--record and --id go together: a real record, and the text in it that identifies it"
            ),
        }
    }

    fn answers(&self) -> Result<Answers> {
        let usual = if self.record.is_some() {
            "{}"
        } else {
            "accepted\n"
        };
        let stubs = (self.stub.iter())
            .map(|(pattern, status, body)| Ok((pattern.clone(), *status, text_or_file(body)?)));
        let status = StatusCode::from_u16(self.response_status)?;
        Ok(Answers {
            status,
            headers: self.response_header.iter().cloned().collect(),
            body: match status {
                StatusCode::NO_CONTENT => Vec::new(),
                _ => text_or_file(self.response.as_deref().unwrap_or(usual))?,
            },
            stubs: stubs.collect::<Result<_>>()?,
            delivery: self.delivery.clone().map(Pattern::and_below),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_escaped_placeholder_is_no_misspelt_one() {
        assert!(variable("A={{topic}} ${topic}").is_ok());
        assert!(variable("A={topik}").is_err());
    }

    #[test]
    fn only_a_text_loses_its_last_line_ending() {
        let folder = tempfile::tempdir().unwrap();
        for (name, saved, read) in [
            ("order.avro", "H7f3c2a10\n", "H7f3c2a10\n"),
            ("order", "\u{feff}{\"id\": 1}\r\n", "{\"id\": 1}"),
            ("ORDER.TXT", "7f3c2a10\n", "7f3c2a10"),
        ] {
            let path = folder.path().join(name);
            std::fs::write(&path, saved).unwrap();
            assert_eq!(read_record(&path).unwrap(), read.as_bytes());
        }
    }
}
