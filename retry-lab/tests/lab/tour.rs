//! The tour quotes the programs as they are, and those end their scenarios as the Rust lessons do.

use std::path::Path;

use report::html::tour::{Loop, Tour};
use serde_json::Value;

use crate::support::{json_lines, lab_on_broker};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn read(file: &str) -> String {
    std::fs::read_to_string(Path::new(ROOT).join(file)).unwrap()
}

fn tour() -> Tour {
    toml::from_str(&read("tour/tour.toml")).unwrap()
}

#[test]
fn the_committed_tour_is_small_and_quotes_the_sources_as_they_are() {
    let page = read("tour/index.html");
    assert!(page.len() < 1_000_000, "{} bytes", page.len());
    let headings = page.split(r#"<h1 tabindex="-1">"#).skip(1);
    let headings = Vec::from_iter(headings.map(|it| it.split('<').next().unwrap()));
    let slides = tour().slides;
    assert_eq!(headings, Vec::from_iter(slides.iter().map(|it| &it.title)));
    let renderer = ["js", "css"].map(|it| read(&format!("lab/report/assets/replay.{it}")));
    for text in tour().texts(ROOT.as_ref()).unwrap().iter().chain(&renderer) {
        assert!(page.contains(text), "run `make tour`, which lacks:\n{text}");
    }
}

/// Plays each loop's scenarios with a program in place of the lesson, and returns their reports.
/// The scenario `surprising` must end otherwise than it does with the lesson.
fn play(command: fn(&Loop) -> Vec<String>, surprising: &str) -> Vec<Value> {
    let loops = Vec::from_iter(tour().loops.into_values());
    let play = |quoted: &Loop| {
        let mut run = lab_on_broker(["run", "--json", "--jobs", "2"]);
        run.args(&quoted.scenarios).arg("--").args(command(quoted));
        let code = quoted.scenarios.iter().any(|it| it == surprising).into();
        let reports = json_lines(run.current_dir(ROOT), code);
        assert_eq!(reports.len(), quoted.scenarios.len());
        reports
    };
    std::thread::scope(|threads| {
        let halves = loops.chunks(loops.len().div_ceil(2));
        let halves = halves.map(|it| threads.spawn(|| Vec::from_iter(it.iter().flat_map(play))));
        let halves = Vec::from_iter(halves).into_iter();
        halves.flat_map(|it| it.join().unwrap()).collect()
    })
}

#[test]
#[ignore = "needs Python's packages: make test-loops"]
fn tour_loops_end_as_the_lessons_do_in_python() {
    let python = |it: &Loop| vec!["target/venv/bin/python".into(), it.python.file.clone()];
    for report in play(python, "") {
        assert_eq!(report["as_expected"], true, "{report}");
    }
}

#[test]
#[ignore = "needs Java and Maven: make test-loops"]
fn tour_loops_end_as_the_lessons_do_but_auto_commit_loses_nothing_in_java() {
    const CLASSES: &str =
        "examples/java/client/target/classes:examples/java/client/target/dependency/*";
    let java = |it: &Loop| {
        let class = Path::new(&it.java.file).file_stem().unwrap().display();
        let command = format!("java -XX:TieredStopAtLevel=1 -cp {CLASSES} lessons.{class}");
        command.split(' ').map(String::from).collect()
    };
    let reports = play(java, "offsets-auto");
    let surprising = Vec::from_iter(reports.iter().filter(|it| it["as_expected"] != true));
    let [report] = surprising[..] else {
        panic!("{surprising:?}");
    };
    let counts = ["crashes", "delivered", "lost"].map(|it| report[it].as_u64());
    assert_eq!(counts, [1, 20, 0].map(Some), "{report}");
}
