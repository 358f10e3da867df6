//! What librdkafka reports from inside a poll.

use std::collections::VecDeque;
use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rdkafka::client::OAuthToken;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, RebalanceProtocol};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr;
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use tracing::{debug, warn};

use super::config::Login;
use crate::client::{ClientError, Rebalance, TopicPartition};
use crate::shared::lock;
use crate::telemetry::ErrorLog;

/// So that a flood of log lines cannot keep the thread from its other work.
const MAX_EVENTS: usize = 100;

pub(super) struct Context {
    login: Login,
    rebalances: Mutex<VecDeque<Rebalance>>,
    last_error: Mutex<String>,
    log: Arc<Mutex<ErrorLog>>,
    was_called: AtomicBool,
    closing: AtomicBool,
}

impl Context {
    pub(super) fn new(login: &Login) -> Self {
        Self {
            login: login.clone(),
            rebalances: Mutex::default(),
            last_error: Mutex::default(),
            log: Arc::default(),
            was_called: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        }
    }

    /// For another client of the same consumer, so that trouble which hits both is logged once.
    pub(super) fn sibling(&self) -> Self {
        Self {
            log: Arc::clone(&self.log),
            ..Self::new(&self.login)
        }
    }

    pub(super) fn next_rebalance(&self) -> Option<Rebalance> {
        lock(&self.rebalances).pop_front()
    }

    /// The explanation of the error that the poll has just returned.
    pub(super) fn last_error(&self) -> String {
        lock(&self.last_error).clone()
    }

    /// Tells a poll that served an event from one that found none: both return nothing.
    pub(super) fn take_was_called(&self) -> bool {
        self.was_called.swap(false, Relaxed)
    }

    pub(super) fn log_error(&self, code: RDKafkaErrorCode, reason: &str) {
        lock(&self.log).client_error(code, reason);
    }

    /// From now on nothing is left to commit, and every rebalance is acknowledged at once.
    pub(super) fn begin_closing(&self, consumer: &BaseConsumer<Self>) {
        self.closing.store(true, Relaxed);
        lock(&self.log).silence();
        while let Some(rebalance) = self.next_rebalance() {
            let _ = acknowledge(consumer, &rebalance);
        }
    }
}

pub(super) fn code_of(error: KafkaError) -> RDKafkaErrorCode {
    (error.rdkafka_error_code()).unwrap_or(RDKafkaErrorCode::Unknown)
}

/// Serves the client's own queue, and delivers what comes out of it.
pub(super) fn serve_events(
    consumer: &BaseConsumer<Context>,
    mut deliver: impl FnMut(Result<BorrowedMessage<'_>, ClientError>),
) {
    let context = consumer.context();
    for _ in 0..MAX_EVENTS {
        match consumer.poll(Duration::ZERO) {
            // It names no topic. The reader learns of the end from the queue that it forwards to.
            Some(Err(KafkaError::PartitionEOF(_))) => {}
            Some(polled) => {
                deliver(polled.map_err(|it| explain(code_of(it), context.last_error())))
            }
            None if context.take_was_called() => {}
            None => break,
        }
    }
}

/// librdkafka has one code for a refused login and for a connection that broke during one.
fn explain(mut code: RDKafkaErrorCode, mut reason: String) -> ClientError {
    if code == RDKafkaErrorCode::Authentication {
        if reason.contains("handshake failed: Local:") || reason.contains("Disconnected") {
            code = RDKafkaErrorCode::BrokerTransportFailure;
        } else if reason.contains("handshake failed") {
            reason += "; check security.protocol and sasl.mechanism";
        } else if reason.contains("SASL authentication error") {
            reason += "; check sasl.username and sasl.password, or the token";
        }
    }
    ClientError {
        code,
        reason,
        is_about_records: false,
    }
}

/// The member's own partitions stay paused, at an offset that cannot be out of range.
pub(super) fn acknowledge(consumer: &BaseConsumer<Context>, change: &Rebalance) -> KafkaResult<()> {
    let mut list = list_of(&change.partitions);
    list.set_all_offsets(Offset::End)?;
    match (consumer.rebalance_protocol(), change.is_assign) {
        (RebalanceProtocol::Cooperative, true) => consumer.incremental_assign(&list)?,
        (RebalanceProtocol::Cooperative, false) => return consumer.incremental_unassign(&list),
        (_, true) => consumer.assign(&list)?,
        (_, false) => return consumer.unassign(),
    }
    consumer.pause(&list)
}

/// A list that has been through the client holds on to its partitions, and makes closing hang for
/// as long as it lives. So lists are made for one call, and never kept.
pub(super) fn list_of<'a>(
    partitions: impl IntoIterator<Item = &'a TopicPartition>,
) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for (topic, partition) in partitions {
        list.add_partition(topic, *partition);
    }
    list
}

impl ClientContext for Context {
    const ENABLE_REFRESH_OAUTH_TOKEN: bool = true;

    fn generate_oauth_token(&self, _: Option<&str>) -> Result<OAuthToken, Box<dyn Error>> {
        self.was_called.store(true, Relaxed);
        self.login.token()
    }

    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.was_called.store(true, Relaxed);
        // A failed connection is reported as an error too.
        let matters = level as i32 <= RDKafkaLogLevel::Warning as i32 && facility != "FAIL";
        match matters.then(|| lock(&self.log).admit(facility)).flatten() {
            Some(unlogged) => warn!(event = "client_log", facility, unlogged, "{message}"),
            None => debug!(event = "client_log", facility, "{message}"),
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        reason.clone_into(&mut lock(&self.last_error));
        self.log_error(
            error
                .rdkafka_error_code()
                .unwrap_or(RDKafkaErrorCode::Unknown),
            reason,
        );
    }

    fn stats_raw(&self, json: &[u8]) {
        self.was_called.store(true, Relaxed);
        debug!(
            event = "client_stats",
            json = %String::from_utf8_lossy(json),
            "the client's statistics"
        );
    }
}

impl ConsumerContext for Context {
    /// Only takes note, so that the drain runs outside the callback and can keep polling.
    fn rebalance(
        &self,
        consumer: &BaseConsumer<Self>,
        code: RDKafkaRespErr,
        list: &mut TopicPartitionList,
    ) {
        let rebalance = Rebalance {
            is_assign: code == RDKafkaRespErr::RD_KAFKA_RESP_ERR__ASSIGN_PARTITIONS,
            partitions: list
                .elements()
                .iter()
                .map(|element| (element.topic().to_owned(), element.partition()))
                .collect(),
        };
        lock(&self.rebalances).push_back(rebalance);
        if self.closing.load(Relaxed) {
            self.begin_closing(consumer);
        }
    }
}
