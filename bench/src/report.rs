//! Medians and ratios, as Markdown and as JSON.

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
    /// For `records`: those that were handled while the run was timed.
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
        Some(Row {
            workload,
            subject,
            records_per_second: of(Measurement::rate)?,
            cpu_seconds: of(|round| round.cpu_seconds)?,
            peak_rss_mb: of(|round| round.peak_rss_mb)?,
            records: of(|round| round.records as f64)? as u64,
            seconds: of(|round| round.seconds)?,
            records_per_cpu_second: of(|round| round.records as f64 / round.cpu_seconds)?,
            p99_ms: median(rounds.iter().filter_map(|round| round.p99_ms)),
            records_per_second_by_round: rounds.iter().map(Measurement::rate).collect(),
        })
    };
    results.iter().filter_map(row).collect()
}

pub(crate) fn markdown(rows: &[Row]) -> String {
    let mut lines = vec![
        "| workload | subject | records/s | of limit | records/CPU s | peak MB | p99 ms | rounds |"
            .to_owned(),
        "|---|---|--:|--:|--:|--:|--:|--:|".to_owned(),
    ];
    lines.extend(rows.iter().map(|row| {
        let limit = rivals(rows, row).find(|other| other.subject == Subject::Limit);
        format!(
            "| {} | {} | {:.0} | {} | {:.0} | {:.0} | {} | {} |",
            name(&row.workload),
            name(&row.subject),
            row.records_per_second,
            limit.map_or_else(String::new, |limit| ratio(row, limit)),
            row.records_per_cpu_second,
            row.peak_rss_mb,
            row.p99_ms
                .map_or_else(String::new, |p99| format!("{p99:.1}")),
            row.records_per_second_by_round.len(),
        )
    }));
    let ratios: Vec<String> = comparisons(rows)
        .map(|(row, other)| {
            format!(
                "| {} | {} | {} | {} |",
                name(&row.workload),
                name(&row.subject),
                name(&other.subject),
                ratio(row, other)
            )
        })
        .collect();
    if !ratios.is_empty() {
        lines.push("\n| workload | subject | against | ratio |\n|---|---|---|--:|".to_owned());
        lines.extend(ratios);
    }
    lines.join("\n") + "\n"
}

/// The other subjects of a row's workload.
fn rivals<'a>(rows: &'a [Row], row: &'a Row) -> impl Iterator<Item = &'a Row> {
    rows.iter()
        .filter(|other| other.workload == row.workload && other.subject != row.subject)
}

/// The library against the best peer, against Spring's batches, against itself on one core, and
/// against a bare loop that prefetches as little.
fn comparisons(rows: &[Row]) -> impl Iterator<Item = (&Row, &Row)> {
    // On bad-keys the producer sets the rate.
    let ours = rows.iter().filter(|row| {
        !row.subject.is_peer()
            && !matches!(row.subject, Subject::Limit | Subject::LimitSmallPrefetch)
            && row.workload != Workload::BadKeys
    });
    ours.flat_map(|row| {
        let best_peer = rivals(rows, row)
            .filter(|other| other.subject.is_peer() && other.records > 0)
            .max_by(|one, other| one.records_per_second.total_cmp(&other.records_per_second))
            .map(|peer| peer.subject);
        let counterpart = match row.subject {
            Subject::KafkaRetry => Some(Subject::KafkaRetryOneCore),
            Subject::KafkaRetryBatch => Some(Subject::SpringKafkaBatch),
            _ => None,
        };
        let against = [best_peer, counterpart, Some(Subject::LimitSmallPrefetch)];
        rivals(rows, row)
            .filter(move |other| against.contains(&Some(other.subject)))
            .map(move |other| (row, other))
    })
}

fn ratio(row: &Row, other: &Row) -> String {
    ratio_with_spread(
        &row.records_per_second_by_round,
        &other.records_per_second_by_round,
    )
}

/// Rates of the same round are divided, since they saw the machine in the same state. A single
/// rate in `others` stands for every round.
fn ratio_with_spread(rates: &[f64], others: &[f64]) -> String {
    let ratios = || {
        let pairs = rates.iter().zip(others.iter().cycle());
        pairs.map(|(rate, other)| rate / other)
    };
    let middle = median(ratios()).unwrap_or(f64::NAN);
    let digits = if middle < 0.1 { 3 } else { 2 };
    if rates.len() == 1 {
        return format!("{middle:.digits$}");
    }
    let lowest = ratios().fold(middle, f64::min);
    let highest = ratios().fold(middle, f64::max);
    format!("{middle:.digits$} ({lowest:.digits$} to {highest:.digits$})")
}

#[test]
fn a_ratio_is_taken_within_each_round() {
    let rates = [10.0, 40.0, 18.0];
    assert_eq!(
        ratio_with_spread(&rates, &[20.0, 50.0, 20.0]),
        "0.80 (0.50 to 0.90)"
    );
    assert_eq!(ratio_with_spread(&rates, &[10.0]), "1.80 (1.00 to 4.00)");
    assert_eq!(ratio_with_spread(&[1.0], &[250.0, 9.0]), "0.004");
}

#[test]
fn the_median_is_the_middle_or_between_the_two_there() {
    assert_eq!(median([9.0, 1.0, 2.0].into_iter()), Some(2.0));
    assert_eq!(median([9.0, 1.0, 2.0, 4.0].into_iter()), Some(3.0));
    assert_eq!(median([].into_iter()), None);
}
