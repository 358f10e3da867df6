use std::cell::RefCell;
use std::ops::Range;

use kafka_retry::{Builder, Consumer};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer as _};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::message::OwnedMessage;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList, bindings};

use super::child::leading_number;
use super::{TIMEOUT, ms, wait_until};

const BROKER_DEFAULT: i32 = -1;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Protocol {
    Eager,
    Cooperative,
    Consumer,
}

impl Protocol {
    pub(crate) const ALL: [Self; 3] = [Self::Eager, Self::Cooperative, Self::Consumer];
}

/// A broker with a topic and a group that belong to one test.
pub(crate) struct Cluster {
    pub(crate) topic: String,
    pub(crate) dead_letter_topic: String,
    pub(crate) group: String,
    pub(crate) partitions: i32,
    servers: String,
    created: RefCell<Vec<String>>,
    observer: BaseConsumer,
    /// The client that owns the mock.
    mock: Option<BaseProducer>,
}

impl Cluster {
    pub(crate) fn any(partitions: i32) -> Self {
        match std::env::var("TEST_BOOTSTRAP_SERVER") {
            Ok(servers) => Self::at(&servers, partitions),
            Err(_) => Self::mock(partitions),
        }
    }

    pub(crate) fn real(partitions: i32) -> Self {
        let servers =
            std::env::var("TEST_BOOTSTRAP_SERVER").expect("TEST_BOOTSTRAP_SERVER is not set");
        Self::at(&servers, partitions)
    }

    /// For faults that only the mock can inject.
    #[allow(unsafe_code)]
    pub(crate) fn mock(partitions: i32) -> Self {
        let mut config = ClientConfig::new();
        let owner: BaseProducer = config.set("test.mock.num.brokers", "1").create().unwrap();
        let servers = owner.client().mock_cluster().unwrap().bootstrap_servers();
        // With no controller, no question about a topic would be answered.
        // SAFETY: the client is alive, and owns a mock.
        unsafe {
            let mock = bindings::rd_kafka_handle_mock_cluster(owner.client().native_ptr());
            bindings::rd_kafka_mock_set_controller_id(mock, 1);
        }
        Self::new(servers, Some(owner), partitions)
    }

    pub(crate) fn at(servers: &str, partitions: i32) -> Self {
        Self::new(servers.to_owned(), None, partitions)
    }

    fn new(servers: String, mock: Option<BaseProducer>, partitions: i32) -> Self {
        let name = format!("kafka-retry-{:x}", fastrand::u64(..));
        let mut config = ClientConfig::new();
        config
            .set("bootstrap.servers", &servers)
            .set("group.id", &name)
            .set("enable.auto.commit", "false");
        let cluster = Self {
            topic: name.clone(),
            dead_letter_topic: format!("{name}-dlt"),
            group: name,
            partitions,
            servers,
            created: RefCell::default(),
            observer: config.set("fetch.wait.max.ms", "20").create().unwrap(),
            mock,
        };
        cluster.create_topic(&cluster.topic, partitions, &[]);
        cluster
    }

    pub(crate) fn with_dead_letter_topic(self) -> Self {
        self.create_topic(&self.dead_letter_topic, 1, &[]);
        self
    }

    pub(crate) fn faults(&self) -> MockCluster<'_, DefaultProducerContext> {
        self.mock.as_ref().unwrap().client().mock_cluster().unwrap()
    }

    pub(crate) fn client_config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &self.servers);
        config
    }

    pub(crate) fn config(&self, protocol: Protocol) -> ClientConfig {
        let mut config = self.client_config();
        config.set("group.id", &self.group);
        let strategy = match protocol {
            Protocol::Consumer => return config.set("group.protocol", "consumer").clone(),
            Protocol::Eager => "range",
            Protocol::Cooperative => "cooperative-sticky",
        };
        config
            .set("partition.assignment.strategy", strategy)
            .set("session.timeout.ms", "6000")
            .set("heartbeat.interval.ms", "200");
        config
    }

    /// With the protocol that joins fastest on the mock.
    pub(crate) fn builder(&self) -> Builder {
        self.builder_with(self.config(Protocol::Consumer))
    }

    pub(crate) fn builder_with(&self, config: ClientConfig) -> Builder {
        Consumer::builder(config, [&self.topic])
            .backoff(ms(5), ms(50))
            .commit_interval(ms(50))
    }

    /// The settings of `resilient-consumer` with `KAFKA_NUMBER_RETRY=2`.
    pub(crate) fn builder_with_two_retries(&self) -> Builder {
        self.builder()
            .backoff(ms(100), ms(2000))
            .max_attempts(3)
            .dead_letter_topic(&self.dead_letter_topic)
    }

    pub(crate) fn admin<T>(
        &self,
        call: impl AsyncFnOnce(&AdminClient<DefaultClientContext>, &AdminOptions) -> T,
    ) -> T {
        let admin = self.client_config().create().unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        runtime.block_on(call(
            &admin,
            &AdminOptions::new().operation_timeout(Some(TIMEOUT)),
        ))
    }

    pub(crate) fn create_topic(&self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        if self.mock.is_some() {
            return self.faults().create_topic(name, partitions, 1).unwrap();
        }
        let mut topic = NewTopic::new(name, partitions, TopicReplication::Fixed(BROKER_DEFAULT));
        topic.config = settings.to_vec();
        self.admin(async |admin, options| admin.create_topics([&topic], options).await)
            .unwrap()
            .remove(0)
            .unwrap();
        self.created.borrow_mut().push(name.to_owned());
        // A producer that asks too early takes the topic for missing, or has its first batch refused.
        let client: BaseProducer = self.client_config().create().unwrap();
        wait_until("the topic has leaders", || {
            (0..partitions).all(|partition| {
                client
                    .client()
                    .fetch_watermarks(name, partition, ms(500))
                    .is_ok()
            })
        });
    }

    pub(crate) fn delete_topic(&self, name: &str) {
        self.admin(async |admin, options| admin.delete_topics(&[name], options).await)
            .unwrap()
            .remove(0)
            .unwrap();
        self.created.borrow_mut().retain(|topic| topic != name);
    }

    pub(crate) fn delete_records_before(&self, offset: i64) {
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(&self.topic, 0, Offset::Offset(offset))
            .unwrap();
        self.admin(async |admin, options| admin.delete_records(&list, options).await.map(drop))
            .unwrap();
    }

    /// Record `n` has the value `n` and the key `n % keys`, which also picks its partition.
    pub(crate) fn produce(&self, numbers: Range<usize>, keys: usize) {
        self.produce_padded(numbers, 0, |number| number % keys);
    }

    /// Likewise, with any keys, and with spaces that fill each value up to `size`.
    pub(crate) fn produce_padded(
        &self,
        numbers: Range<usize>,
        size: usize,
        key: impl Fn(usize) -> usize,
    ) {
        self.produce_with(&[], |producer| {
            numbers.for_each(|number| self.send(producer, number, key(number), size));
        });
    }

    pub(crate) fn send(&self, producer: &BaseProducer, number: usize, key: usize, size: usize) {
        let mut value = number.to_string();
        value += &" ".repeat(size.saturating_sub(value.len()));
        let (partition, key) = (key as i32 % self.partitions, key.to_string());
        let mut record = BaseRecord::to(&self.topic)
            .partition(partition)
            .key(&key)
            .payload(&value);
        while let Err((error, unsent)) = producer.send(record) {
            assert_eq!(
                error.rdkafka_error_code(),
                Some(RDKafkaErrorCode::QueueFull)
            );
            producer.poll(ms(5));
            record = unsent;
        }
    }

    pub(crate) fn produce_with(&self, settings: &[(&str, &str)], send: impl FnOnce(&BaseProducer)) {
        let mut config = self.client_config();
        config
            .set("delivery.report.only.error", "true")
            .set("enable.idempotence", "true")
            .set("queue.buffering.max.kbytes", "65536");
        for (name, value) in settings {
            config.set(*name, *value);
        }
        let producer: BaseProducer = config.create().unwrap();
        send(&producer);
        producer.flush(TIMEOUT).unwrap();
    }

    /// The partition's committed offset and its metadata.
    pub(crate) fn committed(&self, partition: i32) -> Option<(i64, String)> {
        let mut list = TopicPartitionList::new();
        list.add_partition(&self.topic, partition);
        let list = self.observer.committed_offsets(list, TIMEOUT).ok()?;
        let element = &list.elements()[0];
        match element.offset() {
            Offset::Offset(offset) => Some((offset, element.metadata().to_owned())),
            _ => None,
        }
    }

    pub(crate) fn committed_offset(&self, partition: i32) -> Option<i64> {
        Some(self.committed(partition)?.0)
    }

    /// Commits for partition 0 from outside the group, as an operator's tool does.
    pub(crate) fn commit(&self, offset: i64, metadata: &str) {
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(&self.topic, 0, Offset::Offset(offset))
            .unwrap();
        list.find_partition(&self.topic, 0)
            .unwrap()
            .set_metadata(metadata);
        wait_until("the commit is accepted", || {
            self.observer.commit(&list, CommitMode::Sync).is_ok()
        });
    }

    #[track_caller]
    pub(crate) fn wait_for_no_lag(&self) {
        let client: BaseProducer = self
            .client_config()
            .set("isolation.level", "read_uncommitted")
            .create()
            .unwrap();
        wait_until("the lag is 0", || {
            (0..self.partitions).all(|partition| {
                let watermarks = client
                    .client()
                    .fetch_watermarks(&self.topic, partition, ms(1000));
                watermarks
                    .is_ok_and(|(_, end)| self.committed_offset(partition).unwrap_or(0) == end)
            })
        });
    }

    /// Sorted, with any duplicates.
    pub(crate) fn dead_letter_numbers(&self) -> Vec<usize> {
        let number = |record: &OwnedMessage| leading_number(record.payload()) as usize;
        let mut numbers: Vec<usize> = self
            .read(&self.dead_letter_topic)
            .iter()
            .map(number)
            .collect();
        numbers.sort_unstable();
        numbers
    }

    /// All of a topic's partition 0.
    pub(crate) fn read(&self, topic: &str) -> Vec<OwnedMessage> {
        let (_, end) = self.observer.fetch_watermarks(topic, 0, TIMEOUT).unwrap();
        let mut list = TopicPartitionList::new();
        list.add_partition_offset(topic, 0, Offset::Beginning)
            .unwrap();
        self.observer.assign(&list).unwrap();
        let messages = (0..end)
            .map(|_| self.observer.poll(TIMEOUT).unwrap().unwrap().detach())
            .collect();
        self.observer.unassign().unwrap();
        messages
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let created = self.created.take();
        if !created.is_empty() {
            let topics: Vec<&str> = created.iter().map(String::as_str).collect();
            // A test may have stopped its broker.
            let options = AdminOptions::new().request_timeout(Some(ms(2000)));
            let _ = self.admin(async |admin, _| admin.delete_topics(&topics, &options).await);
        }
    }
}
