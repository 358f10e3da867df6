//! The real Kafka, through librdkafka, and the thread on which the poller uses it.

mod config;
mod context;
mod log_ends;
mod member;
mod native;
#[cfg(feature = "tls")]
mod openssl;
mod producer;
mod progress;
mod reader;
mod topic_check;
mod unassigned;

use std::mem::ManuallyDrop;

use futures_util::FutureExt;
use rdkafka::ClientConfig;
use rdkafka::consumer::{BaseConsumer, Consumer};

pub(crate) use self::config::{Login, config_error, read_group};
use self::context::Context;
use self::member::KafkaMember;
pub(crate) use self::producer::DeadLetterProducer;
use crate::Error;
use crate::poller::{Poller, PollerSignals};
use crate::shared::Run;

/// Joins the group, and polls on a thread of its own, which no handler can hold up.
pub(crate) fn spawn_poller(
    config: &ClientConfig,
    login: &Login,
    run: Run,
    signals: PollerSignals,
) -> Result<(), Error> {
    let config = config::for_member(config, run.settings.policy.buffer);
    let consumer = config.create_with_context(Context::new(login));
    let consumer: BaseConsumer<Context> = consumer.map_err(config_error)?;
    let topics: Vec<&str> = run.settings.topics.iter().map(String::as_str).collect();
    consumer.subscribe(&topics).map_err(config_error)?;

    let login = login.clone();
    let subscriber = tracing::dispatcher::get_default(Clone::clone);
    let span = tracing::Span::current();
    let poll = move || {
        let _subscriber = tracing::dispatcher::set_default(&subscriber);
        let _span = span.enter();
        let PollerSignals { committed, closed } = signals;
        let watch = unassigned::watch(&config, &login, &run);
        // Dropping the client in a panic could hang before the runner hears of it.
        let member = ManuallyDrop::new(KafkaMember::new(consumer, config, login, &run.group));
        // This client blocks where it waits, so the future is ready at its first poll.
        if let Some(()) = Poller::new(&*member, &run).run().now_or_never() {
            drop(watch);
            let _ = committed.send(());
            ManuallyDrop::into_inner(member).close();
            drop(closed);
        }
    };
    // Not Tokio's blocking pool, for which a runtime waits at exit however long a close takes.
    let thread = std::thread::Builder::new().name("kafka-retry".into());
    let thread = thread.spawn(poll);
    thread
        .map(drop)
        .map_err(|error| Error::thread(error.to_string()))
}
