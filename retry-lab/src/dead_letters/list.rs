//! `list` and `show`, which only read.

use std::io::{BufWriter, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use cluster::RecordId;
use dead_letters::text::{age, records};
use dead_letters::{
    CONTINUE, Cluster, DeadLetter, Digest, Next, Progress, STOP, Snapshot, Source, Summary, Table,
    parse_record,
};
use report::style::table;

use crate::output::note;

#[derive(clap::Args)]
pub(super) struct ListArgs {
    /// Print each record as one JSON object on a line, by partition and offset
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: Source,
}

#[derive(clap::Args)]
#[command(next_help_heading = None)]
pub(super) struct ShowArgs {
    /// Print it as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: Source,
    /// Its place in the dead-letter topic [default: the first that passes the filters]
    #[arg(value_name = "PARTITION@OFFSET", value_parser = parse_record, conflicts_with = "records", help_heading = None)]
    place: Option<RecordId>,
}

pub(super) fn list(args: &ListArgs) -> Result<ExitCode> {
    let (source, mut out) = (&args.source, BufWriter::new(std::io::stdout().lock()));
    let written = if args.json {
        read(source, |record, replayed| {
            writeln!(out, "{}", record.to_json(replayed)?)?;
            CONTINUE
        })
    } else {
        let summary = summarize(source)?;
        writeln!(out, "{summary}").map_err(Into::into)
    };
    unless_pipe_closed(written.and_then(|()| Ok(out.flush()?)))
}

fn summarize(source: &Source) -> Result<String> {
    let (mut summary, mut knows_replayed) = (Summary::default(), false);
    read(source, |record, replayed| {
        knows_replayed = replayed.is_some();
        summary.add(&Digest::of(record), replayed == Some(true));
        CONTINUE
    })?;
    let (topic, count) = (&source.topic.0, records(summary.records()));
    let filtered = source.filter.is_set().then_some(" within the filters");
    let mut text = format!("{topic} has {count}{}.", filtered.unwrap_or_default());
    if summary.records() > 0 {
        text += &format!("\n\n{}", as_text(summary.into_table(), knows_replayed));
    }
    Ok(text)
}

fn as_text(summary: Table, knows_replayed: bool) -> String {
    let cells = Vec::from_iter(summary.rows.into_iter().map(|row| {
        [
            Some(row.records.to_string()),
            knows_replayed.then(|| row.replayed.to_string()),
            row.oldest_and_newest_ms.map(|(oldest, _)| age(oldest)),
            row.oldest_and_newest_ms.map(|(_, newest)| age(newest)),
            Some(row.first.to_string()),
            row.topic,
            row.group,
            row.error,
        ]
    }));
    let header = [
        "records", "replayed", "oldest", "newest", "first", "from", "group", "error",
    ];
    let rows = cells.iter().map(|row| {
        let texts = row.iter().map(|cell| cell.as_deref().unwrap_or("?"));
        (texts.collect(), None)
    });
    let mut text = table(&header, &[], rows);
    if summary.other_records > 0 {
        text += &format!("\nAnd {} of other kinds.", records(summary.other_records));
    }
    if summary.has_merged_rows {
        text += "\nToo many errors differ to count each: a row whose message is * may hold \
                 records of the other rows too. --error counts one exactly.";
    }
    text
}

pub(super) fn show(mut args: ShowArgs) -> Result<ExitCode> {
    args.source.filter.records.extend(args.place);
    let mut shown = None;
    read(&args.source, |record, replayed| {
        shown = Some(if args.json {
            record.to_json(replayed)?
        } else {
            record.in_full(replayed)
        });
        STOP
    })?;
    let Some(shown) = shown else {
        let which = match args.place {
            Some(place) => format!("no record {place}"),
            None if args.source.filter.is_set() => "no record within the filters".to_owned(),
            None => "no records".to_owned(),
        };
        note(&format!("{} has {which}.", args.source.topic.0));
        return Ok(ExitCode::FAILURE);
    };
    unless_pipe_closed(writeln!(std::io::stdout(), "{shown}").map_err(Into::into))
}

/// Visits each record with whether it was replayed, which a login may not be allowed to know.
fn read(
    source: &Source,
    mut visit: impl FnMut(&DeadLetter<'_>, Option<bool>) -> Next,
) -> Result<()> {
    let cluster = Cluster::connect(&source.cluster, note)?;
    let snapshot = Snapshot::take(&cluster, &source.topic.0)?;
    let progress = Progress::read_if_possible(&cluster, source);
    snapshot.read(&source.filter, |record| {
        visit(record, progress.as_ref().map(|it| it.contains(record.id)))
    })
}

/// `| head` is no fault. A full disk is.
fn unless_pipe_closed(result: Result<()>) -> Result<ExitCode> {
    match result.map_err(anyhow::Error::downcast::<std::io::Error>) {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(Ok(error)) if error.kind() == ErrorKind::BrokenPipe => Ok(ExitCode::SUCCESS),
        Err(Ok(error)) => Err(error).context("cannot write the output"),
        Err(Err(error)) => Err(error),
    }
}
