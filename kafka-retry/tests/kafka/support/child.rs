//! A member in a process of its own, which a `Process` starts. It uses only the first release's
//! API and nothing else of these tests, so that it can be built against that release too.

use std::fs::File;
use std::io::Write;
use std::time::Duration;

use kafka_retry::rdkafka::ClientConfig;
use kafka_retry::{Builder, Consumer, Failure, Record};

/// Whether this process is the member, and not the test.
pub(crate) fn is_child() -> bool {
    std::env::var_os("MEMBER_TOPIC").is_some()
}

/// Consumes until the standard input closes, which it also does if the test dies. Stuck keys
/// fail, the others go through `call`, and each success is appended to the file of deliveries.
pub(crate) fn consume(
    configure: impl FnOnce(Builder) -> Builder,
    call: impl AsyncFn() -> Result<(), Failure>,
) {
    let variable = |name: &str| std::env::var(name).unwrap();
    let properties = variable("MEMBER_CONFIG");
    let config: ClientConfig = properties
        .lines()
        .map(|line| line.split_once('=').unwrap())
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect();
    let stuck_keys: u32 = variable("MEMBER_STUCK_KEYS").parse().unwrap();
    let deliveries = File::options()
        .append(true)
        .open(variable("MEMBER_DELIVERIES"))
        .unwrap();
    let handler = async |record: Record| {
        let (key, number) = (leading_number(record.key()), leading_number(record.value()));
        if key < stuck_keys {
            return Err(Failure::retry("the key is stuck"));
        }
        call().await?;
        // One write to a file in append mode: all members' deliveries get one order, and outlive a kill.
        let entry = [key.to_be_bytes(), number.to_be_bytes()].concat();
        (&deliveries).write_all(&entry).unwrap();
        Ok(())
    };

    tracing_subscriber::fmt()
        .with_ansi(false)
        .with_writer(std::io::stderr)
        .init();
    let builder = Consumer::builder(config, [variable("MEMBER_TOPIC")])
        .backoff(Duration::from_millis(20), Duration::from_millis(500));
    let consumer = configure(builder).build(handler).unwrap();
    let (stop, stopped) = tokio::sync::oneshot::channel();
    std::thread::spawn(|| stop.send(std::io::stdin().lines().count()));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build();
    runtime.unwrap().block_on(consumer.run(stopped)).unwrap();
}

pub(crate) fn leading_number(bytes: Option<&[u8]>) -> u32 {
    let digits = bytes.unwrap().split(|byte| *byte == b' ').next();
    str::from_utf8(digits.unwrap()).unwrap().parse().unwrap()
}
