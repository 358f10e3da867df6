//! The first release and today's code take turns in one group.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Cluster, Deliveries, Process, Protocol, child};

const RELEASE: &str = "78e2d7b";
const MAIN: &str = "fn main() { assert!(is_child()); consume(|builder| builder, async || Ok(())) }";

/// Builds `support/child.rs` against the release, which it takes from the repository's history.
fn build_released_member() -> PathBuf {
    let run = |command: &mut Command| assert!(command.status().unwrap().success(), "{command:?}");
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(RELEASE);
    let (archive, examples) = (
        folder.join("source.tar"),
        folder.join("kafka-retry/examples"),
    );
    std::fs::create_dir_all(&examples).unwrap();
    let repository = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
    run(Command::new("git")
        .args(["-C", repository, "archive", RELEASE, "--output"])
        .arg(&archive));
    run(Command::new("tar")
        .arg("-xf")
        .arg(&archive)
        .current_dir(&folder));
    let source = include_str!("support/child.rs").to_owned() + MAIN;
    std::fs::write(examples.join("member.rs"), source).unwrap();
    let build = "build --locked --quiet --package kafka-retry --example member --target-dir target";
    run(Command::new(env!("CARGO"))
        .args(build.split(' '))
        .current_dir(&folder));
    folder.join("target/debug/examples/member")
}

#[test]
#[ignore = "needs a real broker and the repository's history: make test-long"]
fn long_an_upgrade_repeats_nothing_and_a_downgrade_loses_nothing() {
    if child::is_child() {
        return child::consume(
            |builder| builder.max_buffered_records(1000),
            async || Ok(()),
        );
    }
    let released_member = build_released_member();
    let released = || Command::new(&released_member);
    let current = || Process::rerun(long_an_upgrade_repeats_nothing_and_a_downgrade_loses_nothing);
    let healthy = |end: usize| (0..end).filter(|number| number % 10 >= 2);
    let start = |member, cluster: &Cluster, stuck_keys, deliveries: &Deliveries| {
        Process::start(
            member,
            cluster,
            Protocol::Cooperative,
            stuck_keys,
            deliveries,
        )
    };
    let leave_two_keys_stuck = |member, version: &str| {
        let (cluster, deliveries) = (Cluster::real(1), Deliveries::new());
        cluster.produce(0..10_000, 10);
        let member = start(member, &cluster, 2, &deliveries);
        deliveries.wait_for_distinct(healthy(10_000).count());
        member.stop();
        let (_, metadata) = cluster.committed(0).unwrap();
        assert!(metadata.starts_with(version), "{metadata}");
        (cluster, deliveries)
    };
    let repeats_after_a_cure = |member, (cluster, deliveries): (Cluster, Deliveries)| {
        let member = start(member, &cluster, 0, &deliveries);
        cluster.wait_for_no_lag();
        member.stop();
        deliveries.assert_complete_in_key_order(0..10_000)
    };

    assert_eq!(
        repeats_after_a_cure(current(), leave_two_keys_stuck(released(), "kr1:")),
        0
    );
    let repeats = repeats_after_a_cure(released(), leave_two_keys_stuck(current(), "kr2:"));
    println!("the downgrade repeated {repeats} records");

    // An upgrade while the keys stay stuck turns the old metadata into the new.
    let (cluster, deliveries) = leave_two_keys_stuck(released(), "kr1:");
    let member = start(current(), &cluster, 2, &deliveries);
    cluster.produce(10_000..11_000, 10);
    deliveries.wait_for_distinct(healthy(11_000).count());
    member.stop();
    let member = start(current(), &cluster, 0, &deliveries);
    cluster.wait_for_no_lag();
    member.stop();
    assert_eq!(deliveries.assert_complete_in_key_order(0..11_000), 0);
}
