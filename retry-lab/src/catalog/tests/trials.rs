//! The built-in trials.

use std::time::Duration;

use player::scenario::{Scenario, Timing};

use crate::catalog::{scenarios, trial_questions, trials};

fn load(names: &[String], poll_interval_ms: u64) -> Vec<Scenario> {
    let timing = Timing::new(Duration::from_millis(poll_interval_ms), None);
    trials(names, names.is_empty(), timing).unwrap()
}

#[test]
fn every_trial_loads_and_stands_in_the_help_and_the_manual() {
    for poll_interval_ms in [3000, 3333, 10_000, 3_600_000] {
        let trials = load(&[], poll_interval_ms);
        assert_eq!(trials[0].name, "steady");
        let described = trials.iter().map(|it| (&*it.name, &*it.question));
        assert_eq!(Vec::from_iter(trial_questions()), Vec::from_iter(described));
        for trial in trials {
            let row = format!("\n| `{}` |", trial.name);
            assert!(
                include_str!("../../../../docs/check.md").contains(&row),
                "{row}"
            );
        }
    }
}

#[test]
fn lengths_follow_the_poll_interval() {
    let trials = load(&["Outage".to_owned(), "slow".to_owned()], 20_000);
    let timeouts = trials.iter().map(|it| it.step_timeout.unwrap().0.as_secs());
    assert!(timeouts.eq([30 + 44, 30 + 30]));
    assert_eq!(trials[0].timeline[6].to_string(), "produce 44 records");
    assert_eq!(trials[1].timeline[5].to_string(), "outage for 30s");
}

#[test]
fn every_scenario_becomes_a_trial_that_waits_for_no_log_and_ends_done() {
    for scenario in scenarios().unwrap() {
        let trial = load(&[scenario.name], 10_000).remove(0);
        let steps = Vec::from_iter(trial.timeline.iter().map(ToString::to_string));
        assert!(
            !steps
                .iter()
                .any(|it| it.contains(" logs ") || it.contains(" exits"))
        );
        assert_eq!(steps.last().unwrap(), r#"wait for "done""#);
    }
}

#[test]
fn a_trial_file_is_refused_for_what_would_be_ignored() {
    let folder = tempfile::tempdir().unwrap();
    for (name, rest, message) in [
        ("mine", "]\nexpect.lost = 1", "takes no expect"),
        ("mine", "{ wait = 'a logs assigned' }]", "wait for a count"),
        ("steady", "]", "two trials would be called steady"),
    ] {
        let file = folder.path().join(format!("{name}.toml"));
        let text = format!("question = '?'\ntimeline = [{{ start = 'a' }}, {rest}");
        std::fs::write(&file, text).unwrap();
        let timing = Timing::new(Duration::from_secs(10), None);
        let error = trials(&[file.display().to_string()], true, timing).unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}
