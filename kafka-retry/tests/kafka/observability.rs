use kafka_retry::Failure;

use crate::support::{Cluster, Member, number, wait_until};

#[test]
fn metrics_spans_and_events_tell_what_happened() {
    let cluster = Cluster::any(1);
    cluster.produce(0..100, 100);
    let builder = cluster
        .builder()
        .discard_failed()
        .circuit_breaker(false)
        .drain_timeout(std::time::Duration::ZERO);
    let mut member = Member::start(builder, async |record| {
        match (number(&record), record.attempt()) {
            (_, 1) => Err(Failure::retry("unavailable")),
            (10, _) => Err(Failure::permanent("malformed")),
            (12, _) => Err(Failure::filtered()),
            (11, _) => {
                tracing::info!(event = "from_the_handler");
                std::future::pending().await
            }
            _ => Ok(()),
        }
    });
    let expected = [
        ("attempts_total:success", 97.0),
        ("attempts_total:retry", 100.0),
        ("attempts_total:permanent", 1.0),
        ("records_total:handled", 97.0),
        ("records_total:discarded", 1.0),
        ("rebalances_total:assigned", 1.0),
        ("records_total:filtered", 1.0),
        ("in_flight", 1.0),
        ("buffered_records", 1.0),
        ("buffered_bytes", 4.0),
    ];
    for (name, value) in expected {
        wait_until(&format!("{name} is {value}"), || {
            member.metric(name) == value
        });
    }
    wait_until("the hanging record has aged", || {
        member.metric("oldest_unfinished_seconds") > 0.5
    });
    member.stop();

    assert_eq!(member.metric("rebalances_total:revoked"), 1.0);
    assert_eq!(
        (
            member.metric("buffered_records"),
            member.metric("in_flight")
        ),
        (0.0, 0.0)
    );
    assert!(
        member
            .wait_for_event("from_the_handler")
            .contains("partition=0 offset=11 attempt=2}")
    );
    for event in ["assigned", "revoked"] {
        assert!(
            member
                .wait_for_event(event)
                .contains(&format!("partitions=\"{}-0\"", cluster.topic))
        );
    }
    let failures = member.events("attempt_failed");
    assert_eq!(failures.len(), 100);
    assert!((1..5).contains(&failures.iter().filter(|line| line.contains("WARN")).count()));
}
