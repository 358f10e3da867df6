//! Partitions change owners without a duplicate, and bad metadata costs no record.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};

use crate::support::{
    Cluster, Fault, Ledger, Member, Protocol, TIMEOUT, all, ms, number, wait_until,
};

/// Members join and leave while calls run and every partition has a stuck key, so that each
/// revoke has finished records beyond its commit. Only revokes commit.
fn members_come_and_go(protocol: Protocol) {
    let cluster = Cluster::real(4);
    let (ledger, fault) = (Ledger::default(), Fault::default());
    let join = || {
        let (done, stuck) = (ledger.clone(), fault.clone());
        let builder = cluster
            .builder_with(cluster.config(protocol))
            .concurrency(16)
            .commit_interval(TIMEOUT * 10);
        let member = Member::start(builder, async move |record| {
            if fastrand::u8(0..5) == 0 || (number(&record) % 100 < 4 && stuck.lasts()) {
                return Err("unavailable".into());
            }
            // The service has done the work some time before the consumer hears of it.
            done.note(&record);
            tokio::time::sleep(ms(if fastrand::u8(..20) == 0 { 400 } else { 20 })).await;
            Ok(())
        });
        member.wait_for_event("assigned");
        member
    };
    let mut produced = 0;
    let mut keep_busy = || {
        cluster.produce(produced..produced + 600, 100);
        produced += 600;
        ledger.wait_for(ledger.len() + 50);
    };

    let mut first = join();
    keep_busy();
    let mut second = join();
    keep_busy();
    let mut third = join();
    keep_busy();
    first.stop();
    keep_busy();
    second.stop();
    fault.cure();
    wait_until("all records are handled", || {
        let mut numbers = ledger.numbers();
        numbers.dedup();
        numbers.len() == 2400
    });
    third.stop();

    assert_eq!(ledger.numbers(), all(0..2400));
    ledger.assert_in_key_order();
    assert!(third.metric("records_total:skipped") > 0.0);
    cluster.wait_for_no_lag();
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_eager_rebalances_repeat_nothing() {
    members_come_and_go(Protocol::Eager);
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_cooperative_rebalances_repeat_nothing() {
    members_come_and_go(Protocol::Cooperative);
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_consumer_protocol_rebalances_repeat_nothing() {
    members_come_and_go(Protocol::Consumer);
}

/// Runs a member over 100 records until it has finished all but number 10, then stops it.
fn leave_one_unfinished(cluster: &Cluster, before_stop: impl FnOnce()) -> Member {
    cluster.produce(0..100, 100);
    let ledger = Ledger::default();
    let builder = cluster
        .builder()
        .commit_interval(TIMEOUT * 10)
        .drain_timeout(ms(1000));
    let mut member = Member::failing(builder, &ledger, |record| number(record) == 10);
    ledger.wait_for(99);
    before_stop();
    member.stop();
    member
}

fn handled_by_the_next_owner(cluster: &Cluster) -> Vec<usize> {
    let ledger = Ledger::default();
    let _member = Member::noting(cluster.builder(), &ledger);
    cluster.wait_for_no_lag();
    ledger.numbers()
}

#[test]
fn the_next_owner_skips_what_was_finished_beyond_the_commit() {
    let cluster = Cluster::any(1);
    leave_one_unfinished(&cluster, || ());
    assert_eq!(handled_by_the_next_owner(&cluster), [10]);
    assert_eq!(cluster.committed(0), Some((100, String::new())));
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_metadata_is_ignored_with_another_offset_or_from_another_program() {
    let cluster = Cluster::real(1);
    leave_one_unfinished(&cluster, || ());
    let (_, metadata) = cluster.committed(0).unwrap();
    for metadata in [metadata.as_str(), "kr9:5:0:0:gA", "someone else's"] {
        cluster.commit(5, metadata);
        assert_eq!(handled_by_the_next_owner(&cluster), all(5..100));
    }
}

#[test]
fn a_refused_commit_at_shutdown_is_tried_again() {
    let cluster = Cluster::mock(1);
    let errors = [RDKafkaRespErr::RD_KAFKA_RESP_ERR_STALE_MEMBER_EPOCH; 3];
    let member = leave_one_unfinished(&cluster, || {
        cluster
            .faults()
            .request_errors(RDKafkaApiKey::OffsetCommit, &errors)
    });
    assert_eq!(member.metric("commits_total:refused"), 3.0);
    assert_eq!(handled_by_the_next_owner(&cluster), [10]);
}

#[test]
fn a_last_commit_that_stays_refused_is_logged_and_costs_only_duplicates() {
    let cluster = Cluster::mock(1);
    let errors = [RDKafkaRespErr::RD_KAFKA_RESP_ERR_STALE_MEMBER_EPOCH; 200];
    let member = leave_one_unfinished(&cluster, || {
        cluster
            .faults()
            .request_errors(RDKafkaApiKey::OffsetCommit, &errors)
    });
    assert!(
        member
            .wait_for_event("commit_refused")
            .contains("StaleMemberEpoch")
    );
    cluster
        .faults()
        .clear_request_errors(RDKafkaApiKey::OffsetCommit);
    assert_eq!(handled_by_the_next_owner(&cluster), all(0..100));
}

#[test]
fn metadata_that_the_broker_finds_too_large_is_left_out() {
    let cluster = Cluster::mock(1);
    let errors = [RDKafkaRespErr::RD_KAFKA_RESP_ERR_OFFSET_METADATA_TOO_LARGE];
    let member = leave_one_unfinished(&cluster, || {
        cluster
            .faults()
            .request_errors(RDKafkaApiKey::OffsetCommit, &errors)
    });
    member.wait_for_event("metadata_truncated");
    assert_eq!(handled_by_the_next_owner(&cluster), all(10..100));
}

#[test]
fn a_lost_assignment_commits_nothing_and_the_member_joins_again() {
    let cluster = Cluster::mock(1);
    cluster.produce(0..10, 10);
    let ledger = Ledger::default();
    let builder = cluster.builder_with(cluster.config(Protocol::Eager));
    let member = Member::noting(builder.commit_interval(TIMEOUT * 10), &ledger);
    ledger.wait_for(10);
    let fenced = [RDKafkaRespErr::RD_KAFKA_RESP_ERR_ILLEGAL_GENERATION];
    cluster
        .faults()
        .request_errors(RDKafkaApiKey::Heartbeat, &fenced);
    member.wait_for_event("assignment_lost");
    cluster.produce(10..20, 10);
    ledger.wait_for(20);
    // It still knows what it had finished.
    assert_eq!(ledger.numbers(), all(0..20));
    assert_eq!(cluster.committed(0), None);
    assert_eq!(member.metric("commits_total:refused"), 0.0);
    assert_eq!(member.metric("rebalances_total:lost"), 1.0);
}

#[test]
fn a_shutdown_finishes_running_calls_starts_none_and_drops_one_that_hangs() {
    let cluster = Cluster::any(1);
    cluster.produce(0..100, 100);
    let (started, is_stopping) = (Ledger::default(), Arc::new(AtomicBool::new(false)));
    let (calls, stopping) = (started.clone(), Arc::clone(&is_stopping));
    let builder = cluster.builder().concurrency(5).drain_timeout(ms(2000));
    let mut member = Member::start(builder, async move |record| {
        calls.note(&record);
        while !stopping.load(SeqCst) || number(&record) == 2 {
            tokio::time::sleep(ms(10)).await;
        }
        tokio::time::sleep(ms(100)).await;
        Ok(())
    });
    started.wait_for(5);
    member.begin_stop();
    is_stopping.store(true, SeqCst);
    member.stop();
    assert_eq!(started.numbers(), all(0..5));
    assert!(
        member
            .wait_for_event("drain_timed_out")
            .contains("unfinished=1")
    );
    assert_eq!(
        handled_by_the_next_owner(&cluster),
        all([2].into_iter().chain(5..100))
    );
}

#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_a_revoke_drops_a_hanging_call_within_half_the_poll_interval() {
    let cluster = Cluster::real(2);
    cluster.produce(0..2, 2);
    let mut config = cluster.config(Protocol::Eager);
    config.set("max.poll.interval.ms", "6000");
    let builder = cluster.builder_with(config).drain_timeout(TIMEOUT * 10);
    let (calls, done) = (Ledger::default(), Ledger::default());
    let (started, finished) = (calls.clone(), done.clone());
    let first = Member::start(builder.clone(), async move |record| {
        started.note(&record);
        if started.len() <= 2 {
            std::future::pending::<()>().await;
        }
        finished.note(&record);
        Ok(())
    });
    calls.wait_for(2);
    let _second = Member::noting(builder, &done);
    cluster.wait_for_no_lag();
    assert_eq!(done.numbers(), [0, 1]);
    assert_eq!(first.metric("attempts_total:cancelled"), 2.0);
    assert_eq!(first.metric("rebalances_total:lost"), 0.0);
}

/// Partitions that stay are paused and resumed by the client in the middle of a fast read.
#[test]
#[ignore = "needs a real broker: make test-kafka"]
fn real_kafka_rebalances_at_full_speed_repeat_nothing() {
    let cluster = Cluster::real(4);
    let ledger = Ledger::default();
    let join = || {
        Member::run({
            let (ledger, builder) = (
                ledger.clone(),
                cluster.builder_with(cluster.config(Protocol::Cooperative)),
            );
            async move |stopped| {
                let _quiet =
                    tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
                let handler = async |record| {
                    ledger.note(&record);
                    Ok(())
                };
                builder
                    .max_buffered_records(2000)
                    .build(handler)?
                    .run(stopped)
                    .await
            }
        })
    };
    let mut member = join();
    for round in 0..4 {
        let next = join();
        cluster.produce(round * 50_000..(round + 1) * 50_000, 1000);
        wait_until("the new member has partitions", || {
            next.metric("rebalances_total:assigned") > 0.0
        });
        member = next;
    }
    cluster.wait_for_no_lag();
    member.stop();
    assert!(ledger.numbers() == all(0..200_000));
    ledger.assert_in_key_order();
}
