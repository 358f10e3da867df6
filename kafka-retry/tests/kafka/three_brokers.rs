//! Three brokers, while brokers and members are killed and frozen.

use std::net::TcpStream;
use std::process::Command;
use std::sync::Mutex;
use std::time::Instant;

use rdkafka::producer::{BaseProducer, Producer};

use crate::support::{
    Broker, Cluster, Deliveries, Member, Process, Protocol, child, for_each, ms, wait_until,
};

const RECORDS: usize = 1_000_000;
const KEYS: usize = 10_000;
/// Until the last round. Their records outgrow the buffers, and so wait in the log.
const STUCK_KEYS: usize = 100;
const ROUNDS: usize = 6;
/// Longer than the sessions of members and of brokers, so that each is replaced while it is frozen.
const FAULT_MS: u64 = 9000;

/// Three JVMs are enough for a small machine.
static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());

fn start_brokers() -> [Broker; 3] {
    let brokers = [(); 3].map(|()| Broker::new());
    let voter = |id: usize| format!("{id}@127.0.0.1:{}", brokers[id].port + 1);
    let voters = [0, 1, 2].map(voter).join(",");
    // Each waits for the quorum, so they must start together.
    for_each(brokers.iter().enumerate(), |(id, broker)| {
        broker.set_properties(&format!(
            "node.id={id}
             controller.quorum.voters={voters}
             default.replication.factor=3
             offsets.topic.replication.factor=3
             min.insync.replicas=2
             broker.heartbeat.interval.ms=1000
             broker.session.timeout.ms=5000\n"
        ));
        broker.run("start");
    });
    brokers
}

fn kill(broker: &Broker) {
    broker.signal("KILL");
    wait_until("the broker is gone", || {
        TcpStream::connect(broker.address()).is_err()
    });
}

/// A second fault before this would lose records by Kafka's own rules.
fn wait_for_three_in_sync_replicas(cluster: &Cluster) {
    let client: BaseProducer = cluster.client_config().create().unwrap();
    wait_until("all replicas are in sync", || {
        client
            .client()
            .fetch_metadata(None, ms(2000))
            .is_ok_and(|metadata| {
                let mut partitions = metadata
                    .topics()
                    .iter()
                    .flat_map(|topic| topic.partitions());
                partitions.all(|partition| partition.isr().len() == 3)
            })
    });
}

fn consume() {
    child::consume(
        |builder| builder.max_buffered_records(4000),
        async || {
            tokio::time::sleep(ms(10)).await;
            match fastrand::u8(..100) {
                0 => Err("flaky".into()),
                _ => Ok(()),
            }
        },
    );
}

fn survive(protocol: Protocol, member: impl Fn() -> Command) {
    let _turn = ONE_AT_A_TIME.lock();
    let brokers = start_brokers();
    let servers = brokers.each_ref().map(Broker::address).join(",");
    let (cluster, deliveries) = (Cluster::at(&servers, 12), Deliveries::new());
    let join = |stuck_keys| Process::start(member(), &cluster, protocol, stuck_keys, &deliveries);
    let mut members = vec![join(STUCK_KEYS), join(STUCK_KEYS), join(STUCK_KEYS)];

    // Each broker is killed once and frozen once, so the group's coordinator is too.
    for round in 0..ROUNDS {
        wait_for_three_in_sync_replicas(&cluster);
        let before = deliveries.len();
        cluster.produce(
            RECORDS * round / ROUNDS..RECORDS * (round + 1) / ROUNDS,
            KEYS,
        );
        wait_until("the members are at work", || {
            deliveries.len() >= before + 20_000
        });
        let (broker, kills_broker) = (&brokers[round % 3], round < 3);
        let (victim, freezes_member) = (members.remove(0), round % 2 == 1);
        println!(
            "{protocol:?}, round {round}: {} deliveries",
            deliveries.len()
        );

        match kills_broker {
            true => kill(broker),
            false => broker.signal("STOP"),
        }
        if freezes_member {
            victim.signal("STOP");
            std::thread::sleep(ms(FAULT_MS));
            victim.signal("CONT");
            members.push(victim);
        } else {
            victim.crash();
            members.push(join(STUCK_KEYS));
            std::thread::sleep(ms(FAULT_MS));
        }
        match kills_broker {
            true => broker.run("start"),
            false => broker.signal("CONT"),
        }
    }

    // The cure is rolled out one member at a time.
    for _ in 0..3 {
        members.remove(0).stop();
        members.push(join(0));
    }
    for tenth in 1..=10 {
        deliveries.wait_for_distinct(RECORDS / 10 * tenth);
    }
    cluster.wait_for_no_lag();
    members.into_iter().for_each(Process::stop);
    let repeats = deliveries.assert_complete_in_key_order(0..RECORDS);
    println!("{protocol:?}: 0 lost, 0 reordered, {repeats} repeated");
    assert!(repeats < RECORDS / 50, "{protocol:?}");
    drop(cluster);
    // The last of them could not stop cleanly without a quorum.
    brokers.iter().for_each(kill);
}

/// Under KRaft each answer names a broker at random as the controller, a dead one too until its
/// session ends. So of many members some will ask that one about their topics.
#[test]
#[ignore = "needs Java and Maven, for brokers of its own: make test-kafka"]
fn real_kafka_members_stay_ready_while_one_of_three_brokers_is_gone() {
    let _turn = ONE_AT_A_TIME.lock();
    let brokers = start_brokers();
    let servers = brokers.each_ref().map(Broker::address).join(",");
    let cluster = Cluster::at(&servers, 12).with_dead_letter_topic();
    let members = [(); 12].map(|()| {
        let mut config = cluster.config(Protocol::Cooperative);
        // The default, which outlasts a move of the group's coordinator.
        config.set("session.timeout.ms", "45000");
        let consumer = cluster.builder_with(config).build(async |_| Ok(()));
        let consumer = consumer.unwrap();
        let handle = consumer.handle();
        (handle, Member::run(async |stop| consumer.run(stop).await))
    });
    let states = || members.iter().map(|(handle, _)| handle.state());
    let stay_ready = |fault: &str| {
        let began = Instant::now();
        while began.elapsed() < ms(FAULT_MS + 3000) {
            for state in states() {
                assert!(state.is_broker_in_reach, "{fault}: {state:?}");
                assert!(state.is_member, "{fault}: {state:?}");
            }
            std::thread::sleep(ms(50));
        }
    };
    wait_until("each member has its partition", || {
        states().all(|it| it.is_member && it.is_broker_in_reach && it.assignment.len() == 1)
    });
    brokers[0].signal("STOP");
    stay_ready("frozen");
    brokers[0].signal("CONT");
    wait_for_three_in_sync_replicas(&cluster);
    kill(&brokers[1]);
    stay_ready("killed");

    [&brokers[0], &brokers[2]].into_iter().for_each(kill);
    wait_until("no broker is in reach", || {
        states().all(|it| !it.is_broker_in_reach)
    });
}

#[test]
#[ignore = "needs Java and Maven, for brokers of its own: make test-long"]
fn long_the_range_assignor_loses_and_reorders_nothing() {
    if child::is_child() {
        return consume();
    }
    survive(Protocol::Eager, || {
        Process::rerun(long_the_range_assignor_loses_and_reorders_nothing)
    });
}

#[test]
#[ignore = "needs Java and Maven, for brokers of its own: make test-long"]
fn long_the_cooperative_assignor_loses_and_reorders_nothing() {
    if child::is_child() {
        return consume();
    }
    survive(Protocol::Cooperative, || {
        Process::rerun(long_the_cooperative_assignor_loses_and_reorders_nothing)
    });
}

#[test]
#[ignore = "needs Java and Maven, for brokers of its own: make test-long"]
fn long_the_consumer_protocol_loses_and_reorders_nothing() {
    if child::is_child() {
        return consume();
    }
    survive(Protocol::Consumer, || {
        Process::rerun(long_the_consumer_protocol_loses_and_reorders_nothing)
    });
}
