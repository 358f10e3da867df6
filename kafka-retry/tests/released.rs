//! A program written against commit 78e2d7b that uses every public item. A change that breaks the
//! API stops it from compiling. Add to it after a release, and change nothing that is here.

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

implements!(Builder: Clone + Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static);
implements!(Consumer<Handler>: Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static);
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
