//! Makes a timeline of overlapping faults from a seed, and writes it as a trial. Pure.
//!
//! A fault undoes itself, and no two of a timeline are about the same thing. So any selection of
//! them is a trial that a careful program passes, which is what lets a timeline be shrunk.

use std::fmt::Write;

use rand::rngs::StdRng;
use rand::seq::{IndexedMutRandom, IndexedRandom};
use rand::{RngExt, SeedableRng};

/// Which faults can be brought about.
#[derive(Clone, Copy)]
pub(super) struct Means {
    pub(super) has_calls: bool,
    pub(super) has_statuses: bool,
    pub(super) has_output_topic: bool,
    pub(super) can_restart_broker: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Fault {
    /// For the trial's question.
    words: &'static str,
    from_ms: u32,
    until_ms: u32,
    /// Steps, without their braces.
    begin: Vec<String>,
    end: Vec<String>,
}

fn fault(words: &'static str, begin: &[&str], end: &[&str]) -> Fault {
    let steps = |steps: &[&str]| steps.iter().map(|it| it.to_string()).collect();
    Fault {
        words,
        from_ms: 0,
        until_ms: 0,
        begin: steps(begin),
        end: steps(end),
    }
}

/// One of the service's faults, at `value` and then back at `usual`.
fn setting(words: &'static str, name: &str, value: &str, usual: &str) -> Fault {
    let [begin, end] = [value, usual].map(|it| format!("faults = {{ {name} = {it} }}"));
    fault(words, &[&begin], &[&end])
}

/// What makes work fail or wait, each with its weight.
fn faults_of_calls(random: &mut StdRng, means: Means) -> Vec<(Fault, u8)> {
    let mut outage = fault("an outage", &[r#"outage = "1h""#], &[r#"outage = "0s""#]);
    if means.has_output_topic {
        outage.begin.push(r#"refuse_writes = "output""#.to_owned());
        outage.end.push(r#"accept_writes = "output""#.to_owned());
    }
    let mut all = vec![(outage, 4)];
    if means.has_calls {
        let percent = random.random_range(20..=80).to_string();
        let partition = random.random_range(0..4);
        let records = format!("[{{ partition = {partition}, offset = 0, count = 1000 }}]");
        all.extend([
            (setting("flaky calls", "percent_of_error", &percent, "0"), 2),
            (
                setting("slow calls", "latency_ms", r#""${slow_call}""#, "20"),
                2,
            ),
            (setting("a failing partition", "failing", &records, "[]"), 1),
        ]);
    }
    if means.has_statuses {
        let poison = "faults = { poison_next = 1 }";
        let [refuse, accept] =
            ["refuse", "accept"].map(|it| format!(r#"{it}_writes = "dead-letters""#));
        let poison = match random.random() {
            true => fault("a poison record", &[poison], &[]),
            false => fault(
                "a refused dead-letter record",
                &[&refuse, poison],
                &[&accept],
            ),
        };
        all.extend([
            (setting("throttling", "percent_throttled", "100", "0"), 1),
            (poison, 1),
        ]);
    }
    all
}

/// What moves partitions or ends a process.
fn faults_of_the_group(random: &mut StdRng, means: Means) -> Vec<(Fault, u8)> {
    let (stop, kill, start) = (r#"stop = "a""#, r#"kill = "a""#, r#"start = "a""#);
    let outlast_a_commit = r#"wait = "${0.75 * call_timeout}ms""#;
    let first = match random.random_range(0..4) {
        0 => fault("SIGTERM", &[stop], &[start]),
        1 => fault("SIGKILL", &[kill], &[start]),
        2 => {
            let begin = ["hold = {}", outlast_a_commit, kill, "release = true"];
            fault("SIGKILL in a call", &begin, &[start])
        }
        _ => fault("a freeze", &[r#"freeze = "a""#], &[r#"thaw = "a""#]),
    };
    let has_joined = r#"wait = "members >= 2 or 20s""#;
    let mut joins = vec![r#"start = "b""#, has_joined];
    // Mostly the other faults outlast the rebalance, however long the members take to hear of it.
    if random.random_bool(0.75) {
        joins.push(r#"wait = "stable or ${session}ms""#);
    }
    let second = match random.random_range(0..4) {
        0 => fault("a second instance that stops", &joins, &[r#"stop = "b""#]),
        1 => fault(
            "a second instance that is killed",
            &joins,
            &[r#"kill = "b""#],
        ),
        _ => fault("a second instance", &joins, &[]),
    };
    let mut all = vec![(first, 4), (second, 4)];
    if means.can_restart_broker {
        let restart = fault(
            "a restart of the broker",
            &[r#"restart_broker = "3s""#],
            &[],
        );
        all.push((restart, 1));
    }
    all
}

fn faults_of_records(random: &mut StdRng) -> Vec<(Fault, u8)> {
    let burst = format!("produce = {}", random.random_range(8..=40));
    let odd = ["tombstone", "null-key", "unparsable"].choose(random);
    let odd = format!("produce_odd = {:?}", odd.unwrap_or(&"tombstone"));
    vec![
        (fault("a burst", &[&burst], &[]), 4),
        (fault("an odd record", &[&odd], &[]), 1),
    ]
}

/// At least one fault of the calls and one of the group, since losses lie where those two meet.
pub(super) fn generate(seed: u64, means: Means) -> Vec<Fault> {
    let random = &mut StdRng::seed_from_u64(seed);
    let kinds = [
        (faults_of_calls(random, means), 1..=3),
        (faults_of_the_group(random, means), 1..=2),
        (faults_of_records(random), 0..=1),
    ];
    let mut faults = Vec::new();
    for (mut all, count) in kinds {
        for _ in 0..random.random_range(count) {
            if let Ok((chosen, weight)) = all.choose_weighted_mut(random, |it| it.1) {
                faults.push(chosen.clone());
                *weight = 0;
            }
        }
    }
    // In tenths of a second. The first lasts longer, and the others begin in it or just before.
    let (mut starts, mut lengths) = (10..11, 80..140);
    for (index, fault) in faults.iter_mut().enumerate() {
        let from: u32 = random.random_range(starts.clone());
        let until = from + random.random_range(lengths.clone());
        (fault.from_ms, fault.until_ms) = (100 * from, 100 * until);
        if index == 0 {
            (starts, lengths) = (0..until - 20, 30..100);
        }
    }
    faults.sort_by_key(|it| it.from_ms);
    faults
}

/// The text of a trial file.
pub(super) fn as_trial(faults: &[Fault]) -> String {
    let words = Vec::from_iter(faults.iter().map(|it| it.words)).join(", ");
    let words = if faults.is_empty() {
        "no fault"
    } else {
        &words
    };
    let moments = faults
        .iter()
        .flat_map(|it| [(it.from_ms, &it.begin), (it.until_ms, &it.end)]);
    let mut moments = Vec::from_iter(moments.filter(|(_, steps)| !steps.is_empty()));
    moments.sort_by_key(|(at_ms, _)| *at_ms);
    let mut steps = String::new();
    let mut now_ms = moments.first().map_or(0, |(at_ms, _)| *at_ms);
    for (at_ms, its_steps) in moments {
        let pause = (at_ms > now_ms).then(|| format!(r#"wait = "{}ms""#, at_ms - now_ms));
        for step in pause.iter().chain(its_steps) {
            _ = writeln!(steps, "  {{ {step} }},");
        }
        now_ms = at_ms;
    }
    format!(
        r#"question = "What if it meets {words}?"
step_timeout = "60s"
timeline = [
  {{ start = "producer" }},
  {{ start = "a" }},
  {{ wait = "calls >= 1" }},
  {{ wait = "2s" }},
  # The faults.
{steps}  # What it has read past counts as lost only when a later record is committed.
  {{ wait = "stable or 60s" }},
  {{ wait = "4s" }},
  {{ stop = "producer" }},
  {{ produce = 8 }},
  {{ wait = "done" }},
]
"#
    )
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::time::Duration;

    use player::scenario::{Reader, Timing};

    use super::*;

    #[test]
    fn every_selection_of_a_seeds_faults_is_a_trial_and_all_faults_occur() {
        let means = Means {
            has_calls: true,
            has_statuses: true,
            has_output_topic: true,
            can_restart_broker: true,
        };
        let reader = Reader {
            find_service: |name| Err(name.to_owned()),
            timing: Some(Timing::new(Duration::from_secs(10), None)),
        };
        let mut seen = BTreeSet::new();
        for seed in 0..200 {
            let faults = generate(seed, means);
            assert!(faults.len() >= 2 && faults == generate(seed, means));
            seen.extend(faults.iter().map(|it| it.words));
            for chosen in 0..1 << faults.len() {
                let some = (0..faults.len()).filter(|index| chosen >> index & 1 == 1);
                let text = as_trial(&Vec::from_iter(some.map(|index| faults[index].clone())));
                reader.parse("t", &text, &text).unwrap();
            }
        }
        assert_eq!(seen.len(), 17, "{seen:?}");
    }
}
