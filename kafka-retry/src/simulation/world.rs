//! A group of real consumers on the Kafka in memory, with the oracle looking on.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use rdkafka::Timestamp;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep};

use super::oracle::{Oracle, Partition, Seen};
use crate::block::{Fetched, Source};
use crate::client::{FetchSize, Rebalance, TopicPartition};
use crate::memory::{Broker, Log, MemberId};
use crate::shared::Shared;
use crate::{BatchResult, Builder, Consumer, Failure, Handle, Handler, Ordering, Record, testing};

pub(super) const TOPIC: &str = "orders";

/// How long a call with these records takes, and its answer.
pub(super) type Service = Box<dyn FnMut(&[Record]) -> (Duration, BatchResult)>;

pub(super) struct RunningMember {
    pub(super) handle: Handle,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

pub(super) struct World {
    pub(super) broker: Broker<Oracle>,
    pub(super) builder: Builder,
    /// The largest size and the longest wait, for a batch handler.
    pub(super) batches: Option<(usize, Duration)>,
    pub(super) members: HashMap<MemberId, RunningMember>,
    pub(super) leader_epoch: i32,
    service: Rc<RefCell<Service>>,
}

pub(super) fn builder() -> Builder {
    Consumer::builder(testing::config(), [TOPIC])
        .dead_letter_topic("orders-dlt")
        .progress_topic("progress")
}

pub(super) fn key_of(partition: usize) -> TopicPartition {
    (TOPIC.to_owned(), partition as i32)
}

/// Runs on a paused clock, and fails if a task panics.
pub(super) fn simulate<T>(history: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, history)
}

/// A service that answers for each record by itself.
pub(super) fn service(
    latency: Duration,
    mut answer: impl FnMut(&Record) -> Result<(), Failure> + 'static,
) -> Service {
    Box::new(move |records| (latency, Ok(records.iter().map(&mut answer).collect())))
}

impl World {
    pub(super) fn new(builder: Builder, partitions: usize, seed: u64, service: Service) -> Self {
        // The engines take their seeds from this.
        fastrand::seed(seed);
        let policy = &builder.settings.policy;
        let broker = Broker::new(Oracle {
            ordering: policy.ordering,
            partitions: (0..partitions).map(|_| Partition::default()).collect(),
            lost: HashSet::new(),
            failing_requests_percent: 0,
            has_room_for_progress: true,
            fetched_bytes: 0,
            repeats: 0,
            was_away_at: None,
            broken: None,
            seen: HashSet::new(),
            random: Rng::with_seed(seed),
        });
        {
            let cluster = &mut broker.lock().0;
            cluster.logs = (0..partitions)
                .map(|it| (key_of(it), Log::default()))
                .collect();
            cluster.fetch_bytes = FetchSize::least(policy.buffer).bytes;
        }
        Self {
            broker,
            builder,
            batches: None,
            members: HashMap::new(),
            leader_epoch: 0,
            service: Rc::new(RefCell::new(service)),
        }
    }

    pub(super) fn oracle<T>(&self, look: impl FnOnce(&mut Oracle) -> T) -> T {
        look(&mut self.broker.lock().1)
    }

    pub(super) fn log<T>(&self, partition: usize, change: impl FnOnce(&mut Log) -> T) -> T {
        change(
            self.broker
                .lock()
                .0
                .logs
                .get_mut(&key_of(partition))
                .unwrap(),
        )
    }

    pub(super) fn produce(&self, partition: usize, key: Option<&str>, value_bytes: usize) {
        let (cluster, oracle) = &mut *self.broker.lock();
        let timestamp = Timestamp::CreateTime(cluster.unix_time().as_millis() as i64);
        let log = cluster.logs.get_mut(&key_of(partition)).unwrap();
        let fetched = Fetched {
            offset: log.end,
            timestamp,
            leader_epoch: self.leader_epoch,
            key: key.map(str::as_bytes),
            value: Some(&vec![0; value_bytes]),
        };
        let record = Record::alone(&Source::new(TOPIC, partition as i32), fetched, []);
        oracle.partitions[partition].append(record.clone(), oracle.ordering);
        log.records.push(record);
        log.end += 1;
    }

    /// Retention.
    pub(super) fn delete_before(&self, partition: usize, start: i64) {
        self.log(partition, |log| {
            log.records.retain(|record| record.offset() >= start);
            log.start = start;
        });
        self.oracle(|oracle| oracle.partitions[partition].log_start = start);
    }

    /// Compaction: a record goes if a later one has its key.
    pub(super) fn compact(&self, partition: usize) {
        let (cluster, oracle) = &mut *self.broker.lock();
        let mut later = HashSet::new();
        let mut kept = Vec::new();
        for truth in oracle.partitions[partition].records.iter_mut().rev() {
            truth.is_compacted |= truth
                .record
                .key()
                .is_some_and(|key| !later.insert(key.to_vec()));
            kept.extend((!truth.is_compacted).then(|| truth.record.offset()));
        }
        let log = cluster.logs.get_mut(&key_of(partition)).unwrap();
        log.records
            .retain(|record| kept.binary_search_by(|it| record.offset().cmp(it)).is_ok());
    }

    /// The broker goes away, or comes back. Either way a commit may get no answer in time.
    pub(super) fn set_broker_away(&self, is_away: bool) {
        let (cluster, oracle) = &mut *self.broker.lock();
        cluster.is_away = is_away;
        (oracle.partitions.iter_mut()).for_each(|it| it.is_disturbed = true);
        oracle.was_away_at = Some(Instant::now());
    }

    /// An unclean election: what is written next takes the offsets from `end` on.
    pub(super) fn truncate(&mut self, partition: usize, end: i64) {
        self.leader_epoch += 1;
        self.log(partition, |log| {
            log.records.retain(|record| record.offset() < end);
            log.end = end;
        });
        self.oracle(|oracle| oracle.partitions[partition].truncate(end));
    }

    pub(super) fn join(&mut self, partitions: impl IntoIterator<Item = usize>) -> MemberId {
        let id = self
            .broker
            .join(partitions.into_iter().map(key_of).collect());
        let shared: Rc<RefCell<Option<Arc<Shared>>>> = Rc::default();
        let (broker, service) = (self.broker.clone(), Rc::clone(&self.service));
        let (own, limit) = (Rc::clone(&shared), self.builder.settings.policy.clone());
        let call = move |records: Vec<Record>| {
            let shared = own.borrow().clone().unwrap();
            let (load, calls, is_open) = {
                let engine = shared.engine();
                (engine.load(), engine.in_flight(), engine.is_breaker_open())
            };
            let mut call = Call::begin(&broker, id, records);
            call.check(|oracle| {
                let largest = oracle.partitions.len() * 2;
                assert!(calls <= limit.concurrency, "too many calls at once");
                assert!(
                    load.records <= limit.buffer.records + largest,
                    "too many records"
                );
                oracle
                    .seen
                    .extend(is_open.then_some(Seen::CallWhileBreakerOpen));
            });
            let (latency, result) = service.borrow_mut()(&call.records);
            async move {
                if !latency.is_zero() {
                    sleep(latency).await;
                }
                call.end(&result);
                result
            }
        };

        let builder = self.builder.clone();
        let member = match self.batches {
            Some((size, wait)) => self.start(id, builder.build_batch(size, wait, call).unwrap()),
            None => {
                let single = move |record| {
                    let call = call(vec![record]);
                    async move { call.await?.remove(0) }
                };
                self.start(id, builder.build(single).unwrap())
            }
        };
        shared.replace(Some(Arc::clone(&member.handle.0)));
        self.members.insert(id, member);
        id
    }

    fn start(&self, id: MemberId, consumer: Consumer<impl Handler + 'static>) -> RunningMember {
        let (broker, (stop, stopped)) = (self.broker.clone(), oneshot::channel());
        RunningMember {
            handle: consumer.handle(),
            stop,
            task: spawn_local(async move {
                let run = broker.run(id, consumer.new_run(), consumer.handler, stopped);
                run.await.unwrap();
            }),
        }
    }

    pub(super) fn owned_by(&self, id: MemberId) -> Vec<usize> {
        self.oracle(|oracle| {
            let owned = oracle.partitions.iter().enumerate();
            let owned = owned.filter(|(_, partition)| partition.owner == Some(id));
            owned.map(|(index, _)| index).collect()
        })
    }

    /// Tells a member of a change, and waits until it has acknowledged all.
    pub(super) async fn rebalance(&mut self, id: MemberId, is_assign: bool, partitions: &[usize]) {
        self.forget_excuses();
        let partitions = partitions.iter().copied().map(key_of).collect();
        let change = Rebalance {
            is_assign,
            partitions,
        };
        self.broker.lock().0.members[id]
            .rebalances
            .push_back(change);
        self.settle(id).await;
    }

    pub(super) async fn settle(&mut self, id: MemberId) {
        let is_settled = |world: &Self| world.broker.lock().0.members[id].rebalances.is_empty();
        self.expect("the rebalance ends", Duration::from_secs(10), is_settled)
            .await;
    }

    pub(super) async fn lose_assignment(&mut self, id: MemberId) {
        let owned = self.owned_by(id);
        self.broker.lock().0.members[id].is_assignment_lost = true;
        self.oracle(|oracle| oracle.lost.insert(id));
        self.rebalance(id, false, &owned).await;
    }

    /// A request that is still under way may be a slow one.
    fn forget_excuses(&self) {
        self.oracle(|oracle| {
            let was_away = oracle
                .was_away_at
                .is_some_and(|at| at.elapsed() < Duration::from_secs(3));
            let may_be_slow = oracle.failing_requests_percent > 0 || was_away;
            (oracle.partitions.iter_mut()).for_each(|it| it.is_disturbed &= may_be_slow);
        });
    }

    pub(super) async fn stop(&mut self, id: MemberId) {
        self.forget_excuses();
        let member = self.members.remove(&id).unwrap();
        member.stop.send(()).unwrap();
        member.task.await.unwrap();
        let change = Rebalance {
            is_assign: false,
            partitions: self.owned_by(id).into_iter().map(key_of).collect(),
        };
        let (cluster, oracle) = &mut *self.broker.lock();
        crate::memory::Observer::rebalanced(oracle, id, &change, cluster);
    }

    pub(super) async fn crash(&mut self, id: MemberId) {
        let member = self.members.remove(&id).unwrap();
        member.task.abort();
        assert!(member.task.await.unwrap_err().is_cancelled());
        for partition in self.owned_by(id) {
            let (cluster, oracle) = &mut *self.broker.lock();
            let log = &cluster.logs[&key_of(partition)];
            if oracle.has_room_for_progress && !log.records.is_empty() {
                oracle.partitions[partition].assert_little_is_uncommitted(log);
            }
            oracle.partitions[partition].lose_owner(log);
        }
    }

    /// Liveness. Returns how long it took.
    pub(super) async fn expect(
        &self,
        what: &str,
        within: Duration,
        mut is_so: impl FnMut(&Self) -> bool,
    ) -> Duration {
        let began = Instant::now();
        while !is_so(self) {
            self.assert_is_sound();
            assert!(began.elapsed() < within, "not within {within:?}: {what}");
            sleep((began.elapsed() / 20).max(Duration::from_millis(20))).await;
        }
        self.assert_is_sound();
        began.elapsed()
    }

    fn assert_is_sound(&self) {
        assert!(
            self.members.values().all(|it| !it.task.is_finished()),
            "a member has ended"
        );
        assert_eq!(self.oracle(|oracle| oracle.broken.take()), None);
    }

    pub(super) async fn expect_no_lag(&self, within: Duration) -> Duration {
        let is_read = |log: &Log| {
            log.records.is_empty() || log.commit.as_ref().is_some_and(|it| it.offset == log.end)
        };
        let has_no_lag = |world: &Self| world.broker.lock().0.logs.values().all(is_read);
        self.expect("the lag is 0", within, has_no_lag).await
    }
}

/// A call that the oracle knows of.
struct Call {
    broker: Broker<Oracle>,
    records: Vec<Record>,
    has_ended: bool,
}

impl Call {
    fn begin(broker: &Broker<Oracle>, member: MemberId, records: Vec<Record>) -> Self {
        let call = Self {
            broker: broker.clone(),
            records,
            has_ended: false,
        };
        call.check(|oracle| oracle.begin_call(member, &call.records));
        call
    }

    /// The runner would take a panic in the handler for a failed attempt.
    fn check(&self, check: impl FnOnce(&mut Oracle)) {
        let oracle = &mut self.broker.lock().1;
        let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| check(oracle)));
        oracle.broken = oracle
            .broken
            .or(checked.is_err().then_some("see the panic above"));
    }

    fn end(&mut self, result: &BatchResult) {
        self.has_ended = true;
        let oracle = &mut self.broker.lock().1;
        let mut failed_lanes = HashSet::new();
        for (record, result) in self.records.iter().zip(result.iter().flatten()) {
            // Not by the record before it, which retention may have deleted.
            let lane = match oracle.ordering {
                Ordering::Key => record.key(),
                Ordering::Partition => Some(&[][..]),
                Ordering::None => None,
            };
            let lane = lane.map(|lane| (record.partition(), lane));
            if result.is_err() || lane.is_some_and(|lane| failed_lanes.contains(&lane)) {
                failed_lanes.extend(lane);
            } else if !record.source().has_ended() {
                oracle.finish(record);
            }
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let oracle = &mut self.broker.lock().1;
        for record in &self.records {
            oracle.truth(record).is_running = false;
        }
        oracle
            .seen
            .extend((!self.has_ended).then_some(Seen::CallCutShort));
    }
}
