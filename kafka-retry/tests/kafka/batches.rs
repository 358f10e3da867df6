//! The batch handler, and the handler that runs on all cores.

use std::collections::HashSet;
use std::sync::{Arc, Barrier, Mutex};

use kafka_retry::{Failure, Record};

use crate::support::{Cluster, Ledger, Member, all, ms, number};

fn start_batches(
    cluster: &Cluster,
    handler: impl Fn(&[Record]) -> Result<Vec<Result<(), Failure>>, Failure> + Send + 'static,
) -> Member {
    let builder = cluster
        .builder()
        .max_attempts(3)
        .dead_letter_topic(&cluster.dead_letter_topic);
    Member::run(async move |stopped| {
        let handler = async |records: Vec<Record>| handler(&records);
        builder
            .build_batch(100, ms(200), handler)?
            .run(stopped)
            .await
    })
}

#[test]
fn a_batch_holds_many_records_of_a_key_and_what_follows_a_failure_comes_again() {
    let cluster = Cluster::any(1).with_dead_letter_topic();
    cluster.produce(0..1005, 10);
    let (ledger, sizes) = (Ledger::default(), Arc::new(Mutex::new(Vec::new())));
    let (done, seen) = (ledger.clone(), Arc::clone(&sizes));
    let _member = start_batches(&cluster, move |records| {
        seen.lock().unwrap().push(records.len());
        // A success after a failure of the same key is answered, and must not count.
        let mut failed_keys = HashSet::new();
        let results = records.iter().map(|record| {
            if number(record) % 97 == 13 && record.attempt() == 1 {
                failed_keys.insert(record.key());
                return Err(Failure::retry("deadlock"));
            }
            if !failed_keys.contains(&record.key()) {
                done.note(record);
            }
            Ok(())
        });
        Ok(results.collect())
    });
    cluster.wait_for_no_lag();
    assert_eq!(ledger.numbers(), all(0..1005));
    ledger.assert_in_key_order();
    assert_eq!(sizes.lock().unwrap().iter().max(), Some(&100));
}

#[test]
fn one_bad_record_that_fails_whole_batches_is_given_up_alone() {
    for fail in [Failure::retry, Failure::permanent] {
        let cluster = Cluster::any(1).with_dead_letter_topic();
        cluster.produce(0..300, 10);
        let ledger = Ledger::default();
        let done = ledger.clone();
        let _member = start_batches(&cluster, move |records| {
            if records.iter().any(|record| number(record) == 142) {
                return Err(fail("a constraint is violated"));
            }
            records.iter().for_each(|record| done.note(record));
            Ok(records.iter().map(|_| Ok(())).collect())
        });
        cluster.wait_for_no_lag();
        assert_eq!(cluster.dead_letter_numbers(), [142]);
        assert_eq!(ledger.numbers(), all((0..142).chain(143..300)));
        ledger.assert_in_key_order();
    }
}

/// The first two records each block their thread until the other has begun.
#[test]
fn a_parallel_handler_runs_on_two_threads_at_once_and_in_key_order() {
    let cluster = Cluster::any(1);
    cluster.produce(0..2000, 20);
    let (ledger, builder) = (Ledger::default(), cluster.builder());
    let (done, both) = (ledger.clone(), Arc::new(Barrier::new(2)));
    let handler = move |record: Record| {
        let (done, both) = (done.clone(), Arc::clone(&both));
        async move {
            match number(&record) {
                0 | 1 => _ = both.wait(),
                _ if fastrand::u8(..10) == 0 => return Err(Failure::retry("flaky")),
                _ => {}
            }
            done.note(&record);
            Ok(())
        }
    };
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(2);
    let _member = Member::run_on(runtime, async |stopped| {
        builder.build_parallel(handler)?.run(stopped).await
    });
    cluster.wait_for_no_lag();
    assert_eq!(ledger.numbers(), all(0..2000));
    ledger.assert_in_key_order();
}
