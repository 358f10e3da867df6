//! The report of a check as JUnit XML, which most CI servers show.

use std::time::Duration;

use anyhow::Result;
use check::{Grade, TrialResult};
use player::scenario::Scenario;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};
use settings::printable;

use crate::card::headline;

const SUITE: &str = "retry-lab check";

pub fn xml(grades: &[Grade], not_run: &[&Scenario]) -> Result<String> {
    let mut suite = TestSuite::new(SUITE);
    suite.add_test_cases(grades.iter().map(graded));
    suite.add_test_cases(not_run.iter().map(|trial| {
        let mut case = case(trial, TestCaseStatus::skipped(), 0.0);
        case.status.set_message("not run");
        case
    }));
    // The crate counts them as `disabled`, which few CI servers read.
    let skipped = suite.disabled.to_string();
    suite.extra.insert("skipped".into(), skipped.into());
    Ok(Report::new(SUITE).add_test_suite(suite).to_string()?)
}

fn case(trial: &Scenario, status: TestCaseStatus, seconds: f64) -> TestCase {
    let mut case = TestCase::new(&trial.name, status);
    case.set_classname(SUITE)
        .set_time(Duration::from_secs_f64(seconds));
    case
}

fn graded(grade: &Grade) -> TestCase {
    let lines = grade.findings.iter().map(|it| {
        let line = format!("{}: {} See {}", headline(it), it.cause, it.lesson);
        // XML has no way to write these, and the crate lets them through.
        printable(&line).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
    });
    let details = Vec::from_iter(lines).join("\n");
    let mut case = case(&grade.trial, TestCaseStatus::success(), grade.run.seconds);
    match grade.result() {
        TrialResult::Passed => {}
        TrialResult::Warned => _ = case.set_system_out(details),
        TrialResult::Inconclusive => {
            case.status = TestCaseStatus::skipped();
            case.status
                .set_message("inconclusive")
                .set_description(details);
        }
        TrialResult::Failed => {
            let failing = grade.findings.iter().filter(|it| it.fails);
            let failing = Vec::from_iter(failing.map(|it| it.finding)).join(", ");
            case.status = TestCaseStatus::non_success(NonSuccessKind::Failure);
            case.status.set_message(failing).set_description(details);
        }
    }
    case
}

#[cfg(test)]
mod tests {
    use check::Finding;
    use player::Recording;
    use player::scenario::Reader;

    use super::*;

    #[test]
    fn each_result_has_its_element_and_a_programs_words_stay_text() {
        let reader = Reader {
            find_service: |name| Err(name.to_owned()),
            timing: None,
        };
        let trial = reader.parse("t", "t", "question = '?'\ntimeline = [{ start = 'a' }]");
        let trial = trial.unwrap();
        let grade = |finding, fails| Grade {
            trial: trial.clone(),
            run: Recording::default(),
            findings: vec![Finding {
                finding,
                fails,
                records: [].into(),
                cause: "</a>&\u{ffff}".to_owned(),
                lesson: "it".to_owned(),
                untested: None,
            }],
        };
        let grades = [
            grade("lost", true),
            grade("waiting", false),
            grade("reordered", false),
        ];
        let xml = xml(&grades, &[&trial]).unwrap();
        for part in [
            "<failure message=\"lost\">lost: &lt;/a&gt;&amp;\u{fffd} See it</failure>",
            r#"<skipped message="inconclusive">waiting: "#,
            "<system-out>reordered: ",
            r#"<skipped message="not run"/>"#,
            r#"tests="4""#,
            r#"failures="1""#,
            r#"skipped="2""#,
        ] {
            assert!(xml.contains(part), "{part}: {xml}");
        }
    }
}
