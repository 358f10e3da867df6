//! Says why a consumer has no partitions. librdkafka retries a join without a word.

use std::convert::Infallible;
use std::sync::mpsc::{self, RecvTimeoutError::Timeout, Sender};
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::{ClientConfig, TopicPartitionList};
use tracing::subscriber::{NoSubscriber, with_default};
use tracing::{info, warn};

use super::config::{self, Login};
use super::context::Context;
use crate::shared::Run;

const FIRST_AFTER: Duration = Duration::from_secs(12);
const THEN_EVERY: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_secs(1);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const ERRORS_TIMEOUT: Duration = Duration::from_millis(100);
/// Any name will do to ask for a commit.
const ANY_TOPIC: &str = "__consumer_offsets";

/// Watches until the result is dropped, on a thread of its own, since its questions block.
pub(super) fn watch(member: &ClientConfig, login: &Login, run: &Run) -> Sender<Infallible> {
    let (running, ended) = mpsc::channel();
    let (config, login, run) = (
        config::for_reader_behind(member),
        login.clone(),
        run.clone(),
    );
    let subscriber = tracing::dispatcher::get_default(Clone::clone);
    let span = tracing::Span::current();
    let watch = move || {
        let _subscriber = tracing::dispatcher::set_default(&subscriber);
        let _span = span.enter();
        let is_waiting =
            || run.shared.membership().assignment.is_empty() && run.shared.stopped_at().is_none();
        let mut due = Instant::now() + FIRST_AFTER;
        while ended.recv_timeout(TICK) == Err(Timeout) {
            if !is_waiting() {
                due = Instant::now() + FIRST_AFTER;
            } else if Instant::now() >= due {
                due = Instant::now() + THEN_EVERY;
                // The member logs the same errors.
                let trouble = with_default(NoSubscriber::new(), || trouble(&config, &login, &run));
                if is_waiting() {
                    log(trouble, &run);
                }
            }
        }
    };
    // Without the thread, only the explanation is missing.
    let _ = (std::thread::Builder::new().name("kafka-retry-watch".into())).spawn(watch);
    running
}

fn log(trouble: Option<String>, run: &Run) {
    let (event, is_member) = ("no_partitions", run.shared.membership().is_member);
    let is_group_full = run.shared.membership().is_group_full;
    match trouble {
        Some(cause) => warn!(event, "no partitions, as {cause}"),
        None if is_group_full => warn!(
            event,
            "no partitions, as the group is full: see the broker's group.max.size"
        ),
        None if is_member => info!(
            event,
            "no partitions: the group has more members than partitions, or is rebalancing"
        ),
        None => info!(
            event,
            "no partitions: the group waits for a member that is busy or was killed, until that \
             one's max.poll.interval.ms or session ends"
        ),
    }
}

/// The client is a new one, as a member's requests wait behind its JoinGroup.
fn trouble(config: &ClientConfig, login: &Login, run: &Run) -> Option<String> {
    let client: BaseConsumer<Context> = config.create_with_context(Context::new(login)).ok()?;
    let connection_error = || {
        let errors = std::iter::from_fn(|| client.poll(ERRORS_TIMEOUT)?.err());
        let mut codes = errors.take(100).map(|error| error.rdkafka_error_code());
        let found = codes.find(|code| *code != Some(RDKafkaErrorCode::AllBrokersDown));
        found.map(|_| client.context().last_error())
    };
    // This poll also gives the client its OAUTHBEARER token.
    let early_error = connection_error();
    let named = Vec::from_iter(run.settings.named_topics());
    let metadata = match client.fetch_metadata(Some(ANY_TOPIC), REQUEST_TIMEOUT) {
        Ok(metadata) => metadata,
        Err(error) => {
            let error = (early_error.or_else(connection_error)).unwrap_or(error.to_string());
            return Some(format!(
                "no broker answers; check bootstrap.servers, security.protocol and the broker's \
                 advertised.listeners: {error}"
            ));
        }
    };
    let mut partitions = TopicPartitionList::new();
    partitions.add_partition(named.first().unwrap_or(&ANY_TOPIC), 0);
    if let Err(error) = client.committed_offsets(partitions, REQUEST_TIMEOUT) {
        let brokers = metadata.brokers().len();
        return Some(match early_error.or_else(connection_error) {
            Some(error) => format!(
                "the group's coordinator is out of reach, at the address in its advertised.listeners: {error}"
            ),
            None => format!(
                "the group has no coordinator. Usually the broker cannot create __consumer_offsets, \
                 as its offsets.topic.replication.factor (3 by default) is more than the number of \
                 brokers ({brokers}): {error}"
            ),
        });
    }
    let is_missing = |topic: &&str| {
        let metadata = client.fetch_metadata(Some(topic), REQUEST_TIMEOUT);
        metadata.is_ok_and(|it| it.topics().iter().any(|topic| topic.error().is_some()))
    };
    let may_match_nothing = named.is_empty();
    named.iter().all(is_missing).then(|| match may_match_nothing {
        true => "no topic that the user may describe matches its pattern, or the other members have them all".to_owned(),
        false => format!("none of its topics exists: {}", named.join(", ")),
    })
}
