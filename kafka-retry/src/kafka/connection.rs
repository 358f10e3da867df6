//! A librdkafka consumer, as a source of records.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::{Offset, TopicPartitionList};

use super::context::{Context, list_of};
use super::native::{self, Inbox, Message, Polled};
use crate::block::{MAX_BLOCK, RecordsBuilder};
use crate::client::{ClientResult, Fetch, Fetcher, Rereader, TopicPartition};
use crate::policy::Load;

/// So that a flood of log lines cannot keep the thread from its other work.
const MAX_EVENTS: usize = 100;

pub(crate) struct Connection {
    pub(super) inbox: Inbox<Context>,
    pub(super) consumer: Arc<BaseConsumer<Context>>,
    builder: RefCell<RecordsBuilder>,
}

pub(super) fn code_of(error: KafkaError) -> RDKafkaErrorCode {
    (error.rdkafka_error_code()).unwrap_or(RDKafkaErrorCode::Unknown)
}

/// librdkafka has one code for a refused login and for a connection that broke during one.
fn client_error(mut code: RDKafkaErrorCode, mut reason: String) -> Fetch {
    if code == RDKafkaErrorCode::Authentication {
        if reason.contains("handshake failed: Local:") || reason.contains("Disconnected") {
            code = RDKafkaErrorCode::BrokerTransportFailure;
        } else if reason.contains("handshake failed") {
            reason += "; check security.protocol and sasl.mechanism";
        } else if reason.contains("SASL authentication error") {
            reason += "; check sasl.username and sasl.password, or the token";
        }
    }
    Fetch::Error {
        code,
        reason,
        is_about_records: false,
    }
}

impl Connection {
    pub(super) fn new(consumer: BaseConsumer<Context>) -> Self {
        let consumer = Arc::new(consumer);
        Self {
            inbox: Inbox::new(&consumer),
            builder: RefCell::default(),
            consumer,
        }
    }

    pub(super) fn fetch_announced(&self, mut deliver: impl FnMut(Fetch)) {
        let messages = self.inbox.take(self.inbox.len(), Duration::ZERO);
        let records = messages.iter().filter_map(|polled| match polled {
            Polled::Record(record) => Some(record),
            _ => None,
        });
        let mut loads: BTreeMap<TopicPartition, Load> = BTreeMap::new();
        for run in Vec::from_iter(records).chunk_by(|last, next| next.follows(*last)) {
            *loads.entry(run[0].partition()).or_default() += Load {
                records: run.len(),
                bytes: run.iter().map(|record| record.size()).sum(),
            };
        }
        deliver(Fetch::Announcement(loads));
        self.copy_out(messages.iter(), &mut deliver);
        self.serve_events(&mut deliver);
    }

    pub(super) fn serve_events(&self, deliver: &mut impl FnMut(Fetch)) {
        let context = self.consumer.context();
        for _ in 0..MAX_EVENTS {
            match self.consumer.poll(Duration::ZERO) {
                Some(Ok(message)) => self.copy_out([Polled::from(&message)].into_iter(), deliver),
                Some(Err(error)) => deliver(client_error(code_of(error), context.last_error())),
                None if context.take_was_called() => {}
                None => break,
            }
        }
    }

    fn copy_out<'m>(
        &self,
        polled: impl Iterator<Item = Polled<'m>>,
        deliver: &mut impl FnMut(Fetch),
    ) {
        let (mut polled, mut builder) = (polled.peekable(), self.builder.borrow_mut());
        while let Some(next) = polled.next() {
            let mut last: Message<'m> = match next {
                Polled::Record(first) => first,
                Polled::EndOfLog(partition, end) => {
                    deliver(Fetch::EndOfLog(partition, end));
                    continue;
                }
                Polled::Error(code, reason) => {
                    self.consumer.context().log_error(code, &reason);
                    deliver(Fetch::Error {
                        code,
                        reason,
                        is_about_records: true,
                    });
                    continue;
                }
            };
            builder.push(last.record(), last.headers());
            while let Some(&Polled::Record(next)) = polled.peek()
                && next.follows(last)
                && builder.has_room_for(next.size())
            {
                builder.push(next.record(), next.headers());
                last = next;
                polled.next();
            }
            deliver(Fetch::Records(last.partition(), builder.seal()));
        }
    }
}

impl Fetcher for Connection {
    async fn fetch(&self, wait: Duration, mut deliver: impl FnMut(Fetch)) {
        // The call waits until its space is full, so the wait is for a space of one.
        let first = self.inbox.take(1, wait);
        // Not what arrives meanwhile, or this would never end while there is a backlog.
        let mut at_hand = self.inbox.len();
        self.copy_out(first.iter(), &mut deliver);
        while at_hand > 0 {
            let most = at_hand.min(MAX_BLOCK.records);
            let more = self.inbox.take(most, Duration::ZERO);
            at_hand = if more.len() < most { 0 } else { at_hand - most };
            self.copy_out(more.iter(), &mut deliver);
        }
        self.serve_events(&mut deliver);
    }

    fn log_start(&self, partition: &TopicPartition) -> Option<i64> {
        native::cached_watermarks(&self.consumer, partition).0
    }
}

impl Rereader for Connection {
    fn start(&self, partition: &TopicPartition, offset: i64) -> ClientResult<()> {
        self.inbox.forward(partition);
        let assign = || -> KafkaResult<()> {
            let mut list = TopicPartitionList::new();
            list.add_partition_offset(&partition.0, partition.1, Offset::Offset(offset))?;
            self.consumer.incremental_assign(&list)
        };
        assign().map_err(code_of)?;
        self.inbox.forward(partition);
        Ok(())
    }

    fn stop(&self, partition: &TopicPartition) -> ClientResult<()> {
        let list = list_of([partition]);
        self.consumer.incremental_unassign(&list).map_err(code_of)
    }
}
