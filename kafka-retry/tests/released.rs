//! A program that uses every public item of the releases 78e2d7b and 6fd061e. A change that breaks
//! the API stops it from compiling. What is here changes only with an entry in `CHANGELOG.md`.

use std::cell::Cell;
use std::fmt::{Debug, Display};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::rc::Rc;
use std::time::Duration;

use kafka_retry::rdkafka::error::RDKafkaErrorCode;
use kafka_retry::rdkafka::{ClientConfig, Timestamp};
use kafka_retry::{Builder, Consumer, Error, Failure, Header, Ordering, Record};

macro_rules! implements {
    ($type:ty: $($bounds:tt)+) => {
        const _: fn() = || {
            fn check<T: $($bounds)+>() {}
            check::<$type>();
        };
    };
}

type Handler = fn(Record) -> std::future::Ready<Result<(), Failure>>;
type Cause = Box<dyn std::error::Error + Send + Sync>;

implements!(Builder: Clone + Debug + Send + Sync + Unpin + 'static);
implements!(Consumer<Handler>: Debug + Send + Sync + Unpin + 'static);
implements!(Error: std::error::Error + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static);
implements!(Failure: Debug + Display + Send + Sync + Unpin + 'static);
implements!(Failure: From<&'static str> + From<String> + From<std::io::Error> + From<Cause>);
implements!(Record: Clone + Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static);
implements!(Header<'static>: Copy + Debug + Eq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);
implements!(Ordering: Copy + Debug + Default + Eq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe);

const _: fn(Builder, Ordering) -> Builder = Builder::ordering;
const _: fn(Builder, usize) -> Builder = Builder::concurrency;
const _: fn(Builder, u32) -> Builder = Builder::max_attempts;
const _: fn(Builder, Option<u32>) -> Builder = Builder::max_attempts;
const _: fn(Builder, Duration, Duration) -> Builder = Builder::backoff;
const _: fn(Builder, Duration) -> Builder = Builder::attempt_timeout;
const _: fn(Builder, &'static str) -> Builder = Builder::dead_letter_topic;
const _: fn(Builder, String) -> Builder = Builder::dead_letter_topic;
const _: fn(Builder) -> Builder = Builder::discard_failed;
const _: fn(Builder, bool) -> Builder = Builder::circuit_breaker;
const _: fn(Builder, usize) -> Builder = Builder::max_buffered_records;
const _: fn(Builder, usize) -> Builder = Builder::max_buffered_bytes;
const _: fn(Builder, Duration) -> Builder = Builder::commit_interval;
const _: fn(Builder, Duration) -> Builder = Builder::drain_timeout;
const _: fn(Builder, Handler) -> Result<Consumer<Handler>, Error> = Builder::build::<Handler, _>;
const _: fn(ClientConfig, Vec<String>) -> Builder = Consumer::builder;
const _: fn(rdkafka::ClientConfig, [&'static str; 1]) -> Builder = Consumer::<()>::builder;

const _: fn(Cause) -> Failure = Failure::retry;
const _: fn(Duration, String) -> Failure = Failure::retry_after;
const _: fn(std::io::Error) -> Failure = Failure::permanent;
const _: fn() -> Failure = Failure::filtered;
const _: fn(&Failure) -> bool = Failure::is_permanent;
const _: fn(&Failure) -> Option<Duration> = Failure::delay;

type Bytes<'a> = Option<&'a [u8]>;
const _: fn(&str, i32, i64, Bytes<'_>, Bytes<'_>) -> Record = Record::new;
const _: fn(&Record) -> &str = Record::topic;
const _: fn(&Record) -> i32 = Record::partition;
const _: fn(&Record) -> i64 = Record::offset;
const _: fn(&Record) -> Timestamp = Record::timestamp;
const _: fn(&Record) -> Bytes<'_> = Record::key;
const _: fn(&Record) -> Bytes<'_> = Record::value;
const _: for<'a> fn(&'a Record, &str) -> Bytes<'a> = Record::header;
const _: fn(&Record) -> u32 = Record::attempt;
type Pair<'a> = (&'a [u8], Bytes<'a>);
const _: fn(&Record) -> Vec<Pair<'_>> = |record| {
    let headers = sendable(record.headers());
    headers
        .map(|Header { name, value, .. }| (name, value))
        .collect()
};

const _: fn(Error) -> Option<String> = |error| match error {
    Error::Config { reason, .. } | Error::Thread { reason, .. } => Some(reason),
    Error::Kafka { code, reason, .. } => {
        let _: RDKafkaErrorCode = code;
        Some(reason)
    }
    Error::GaveUp {
        topic,
        partition,
        offset,
        reason,
        ..
    } => {
        let _: (String, i32, i64) = (topic, partition, offset);
        Some(reason)
    }
    _ => None,
};

/// `run` can be spawned if its handler and its shutdown can.
const _: fn(Consumer<Handler>) -> tokio::task::JoinHandle<Result<(), Error>> =
    |consumer| tokio::spawn(consumer.run(async { "any output" }));

fn sendable<T: Send + Sync>(value: T) -> T {
    value
}

#[tokio::test]
async fn a_handler_may_borrow_change_its_state_and_stay_on_one_thread() -> Result<(), Error> {
    let cluster = rdkafka::mocking::MockCluster::new(1).unwrap();
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", cluster.bootstrap_servers());
    config.set("group.id", "billing");
    let (mut calls, finished) = (0, Rc::new(Cell::new(0)));
    let consumer = Consumer::builder(config, ["orders"]).build(|record| {
        calls += 1;
        let finished = &finished;
        async move {
            str::from_utf8(record.value().ok_or("a tombstone")?)?;
            finished.set(finished.get() + 1);
            Ok(())
        }
    })?;
    consumer.run(std::future::ready(Rc::new(()))).await?;
    assert_eq!((calls, finished.get()), (0, 0));
    Ok(())
}

#[test]
fn values_mean_what_they_meant() {
    let orderings = [Ordering::default(), Ordering::Partition, Ordering::None];
    assert_eq!(orderings.map(|ordering| ordering as u8), [0, 1, 2]);
    assert_eq!(Ordering::default(), Ordering::Key);

    let delay = Duration::from_secs(3);
    let failures = [
        Failure::from("why"),
        Failure::retry_after(delay, "why"),
        Failure::permanent("why"),
    ];
    assert_eq!(
        failures.map(|failure| (failure.is_permanent(), failure.delay())),
        [(false, None), (false, Some(delay)), (true, None)]
    );

    let record = Record::new("orders", 1, 2, Some(b"key"), None);
    assert_eq!(
        (record.topic(), record.partition(), record.offset()),
        ("orders", 1, 2)
    );
    assert_eq!((record.key(), record.value()), (Some(&b"key"[..]), None));
    assert_eq!(
        (record.attempt(), record.timestamp()),
        (1, Timestamp::NotAvailable)
    );

    let without_group = Consumer::builder(ClientConfig::new(), ["orders"]);
    let built = without_group.build(async |_| Ok(()));
    assert!(matches!(built, Err(Error::Config { .. })));
}

mod since_6fd061e {
    use kafka_retry::rdkafka::client::OAuthToken;
    use kafka_retry::testing::{self, Call, Commit, Report};
    use kafka_retry::{BatchResult, Batches, Handle, State, Unfinished};

    use super::*;

    type BatchHandler = fn(Vec<Record>) -> std::future::Ready<BatchResult>;
    type Built<H> = Result<Consumer<H>, Error>;
    type Results = Vec<Result<(), Failure>>;
    type Running = tokio::task::JoinHandle<Result<(), Error>>;
    type TopicNamer = fn(&str) -> String;
    type TokenSource = fn() -> Result<OAuthToken, Cause>;

    implements!(Handler: kafka_retry::Handler);
    implements!(Batches<BatchHandler>: kafka_retry::Handler + Send);
    implements!(Handle: Clone + Debug + Send + Sync + 'static);
    implements!(State: Clone + Debug + Eq + Send + Sync + 'static);
    implements!(Unfinished: Clone + Debug + Eq + Send + Sync + 'static);
    implements!(Report: Clone + Debug + Default + Send + Sync + 'static);
    implements!(Commit: Clone + Debug + Eq + Send + Sync + 'static);

    const _: fn(Builder, Duration) -> Builder = Builder::max_age;
    const _: fn(Builder, Option<Duration>) -> Builder = Builder::max_age;
    const _: fn(Builder, f64) -> Builder = Builder::max_calls_per_second;
    const _: fn(Builder, Option<f64>) -> Builder = Builder::max_calls_per_second;
    const _: fn(Builder, TopicNamer) -> Builder = Builder::dead_letter_topic_for;
    const _: fn(Builder, u32, usize) -> Builder = Builder::breaker_thresholds;
    const _: fn(Builder, TokenSource) -> Builder = Builder::oauth_token;
    const _: fn(Builder, usize, Duration, BatchHandler) -> Built<Batches<BatchHandler>> =
        Builder::build_batch;
    const _: fn(BatchResult) -> Result<Results, Failure> = |result| result;
    const _: fn(Builder, Handler) -> Result<Running, Error> =
        |builder, handler| Ok(tokio::spawn(builder.build_parallel(handler)?.run(async {})));

    const _: fn(Cause) -> Failure = Failure::unavailable;
    const _: fn(String) -> Failure = Failure::throttled;
    const _: fn(Failure, Duration) -> Failure = Failure::with_delay;
    const _: fn(Failure, Option<Duration>) -> Failure = Failure::with_delay;
    const _: [fn(&Failure) -> bool; 2] = [Failure::is_unavailable, Failure::is_throttled];

    const _: fn(Record, &str, Bytes<'_>) -> Record = Record::with_header;
    const _: fn(Record, Timestamp) -> Record = Record::with_timestamp;
    const _: fn(Record, u32) -> Record = Record::with_attempt;

    const _: fn(&Consumer<Handler>) -> Handle = Consumer::handle;
    const _: [fn(&Handle); 2] = [Handle::pause, Handle::resume];
    const _: fn(&Handle) -> State = Handle::state;
    const _: fn(State) -> [bool; 2] = |it| [it.is_member, it.is_broker_in_reach];
    const _: fn(State) -> [bool; 2] = |it| [it.is_paused, it.is_breaker_open];
    const _: fn(State) -> Vec<(String, i32)> = |it| it.assignment;
    const _: fn(State) -> Option<Unfinished> = |it| it.oldest_unfinished;
    const _: fn(Unfinished) -> (String, i32, i64, Duration) =
        |it| (it.topic, it.partition, it.offset, it.waited);

    const _: fn(Report) -> (Vec<Call>, Vec<Commit>) = |it| (it.calls, it.commits);
    const _: fn(Report) -> Vec<Record> = |it| it.dead_letters;
    const _: fn(Call) -> (Duration, Vec<Record>) = |it| (it.at, it.records);
    const _: fn(Commit) -> (Duration, String, i32, i64) =
        |it| (it.at, it.topic, it.partition, it.offset);

    #[tokio::test(start_paused = true)]
    async fn a_handler_is_tested_with_no_broker() -> Result<(), Error> {
        let builder = Consumer::builder(testing::config(), ["orders"]);
        let consumer = builder.build(async |_| Ok(()))?;
        let records = [Record::new("orders", 1, 2, None, None)];
        let report = testing::run(consumer, records, Duration::from_secs(60)).await?;
        assert_eq!(report.offsets_called(), [2]);
        assert_eq!(report.committed("orders", 1), Some(3));
        Ok(())
    }
}
