//! Medians, as a table and as JSON.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::plan::{Measurement, Subject, Workload, name};

pub(crate) type Results = BTreeMap<(Workload, Subject), Vec<Measurement>>;

/// Each figure is the median of its own kind over the rounds.
#[derive(Serialize)]
pub(crate) struct Row {
    workload: Workload,
    subject: Subject,
    records_per_second: f64,
    /// For `records`, which are fewer than the topic's for a peer that ran out of time.
    cpu_seconds: f64,
    peak_rss_mb: f64,
    records: u64,
    seconds: f64,
    records_per_cpu_second: f64,
    p99_ms: Option<f64>,
    records_per_second_by_round: Vec<f64>,
}

fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    Some(
        values
            .get(values.len() / 2)?
            .midpoint(values[(values.len() - 1) / 2]),
    )
}

pub(crate) fn rows(results: &Results) -> Vec<Row> {
    let row = |(&(workload, subject), rounds): (&(Workload, Subject), &Vec<Measurement>)| {
        let of = |figure: fn(&Measurement) -> f64| median(rounds.iter().map(figure));
        let rate = |round: &Measurement| round.records as f64 / round.seconds;
        Some(Row {
            workload,
            subject,
            records_per_second: of(rate)?,
            cpu_seconds: of(|round| round.cpu_seconds)?,
            peak_rss_mb: of(|round| round.peak_rss_mb)?,
            records: of(|round| round.records as f64)? as u64,
            seconds: of(|round| round.seconds)?,
            records_per_cpu_second: of(|round| round.records as f64 / round.cpu_seconds)?,
            p99_ms: median(rounds.iter().filter_map(|round| round.p99_ms)),
            records_per_second_by_round: rounds.iter().map(rate).collect(),
        })
    };
    results.iter().filter_map(row).collect()
}

pub(crate) fn print(rows: &[Row]) {
    println!(
        "| workload  | subject            | records/s | of limit | records/CPU s |  records | seconds | CPU s | peak MB | p99 ms |"
    );
    println!(
        "|-----------|--------------------|----------:|---------:|--------------:|---------:|--------:|------:|--------:|-------:|"
    );
    for row in rows {
        let limit = rows
            .iter()
            .find(|other| (other.workload, other.subject) == (row.workload, Subject::Limit));
        let share =
            limit.map(|limit| format!("{:.3}", row.records_per_second / limit.records_per_second));
        println!(
            "| {:9} | {:18} | {:9.0} | {:>8} | {:13.0} | {:8} | {:7.1} | {:5.1} | {:7.0} | {:>6} |",
            name(&row.workload),
            name(&row.subject),
            row.records_per_second,
            share.unwrap_or_default(),
            row.records_per_cpu_second,
            row.records,
            row.seconds,
            row.cpu_seconds,
            row.peak_rss_mb,
            row.p99_ms
                .map(|p99| format!("{p99:.1}"))
                .unwrap_or_default(),
        );
    }
}

#[test]
fn the_median_is_the_middle_or_between_the_two_there() {
    assert_eq!(median([9.0, 1.0, 2.0].into_iter()), Some(2.0));
    assert_eq!(median([9.0, 1.0, 2.0, 4.0].into_iter()), Some(3.0));
    assert_eq!(median([].into_iter()), None);
}
