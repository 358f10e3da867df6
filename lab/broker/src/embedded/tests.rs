//! The rules of a rebalance, and the front as a client meets it.

use std::time::{Duration, Instant};

use audit::wire::Fields;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::rebalance::{ClassicGroup, Generation, Join, Pending, Sender};
use super::versions::{API_VERSIONS, METADATA, SERVED};
use super::{Embedded, requests};

const SESSION: Duration = Duration::from_secs(45);
const REBALANCE_TIMEOUT: Duration = Duration::from_secs(300);

fn join(group: &mut ClassicGroup, member: &str, now: Instant) -> Result<Pending<Generation>, Code> {
    let join = Join {
        member: member.to_owned(),
        instance: String::new(),
        client_id: String::new(),
        session: SESSION,
        rebalance_timeout: REBALANCE_TIMEOUT,
        protocols: vec![("range".to_owned(), Vec::new())],
    };
    group.join(join, now)
}

fn sender(member: &str, generation: i32) -> Sender {
    let member = member.to_owned();
    Sender { generation, member }
}

/// `a` leads the first generation, and `b` has asked to join.
fn rebalancing(now: Instant) -> (ClassicGroup, Sender, String, Pending<Generation>) {
    let mut group = ClassicGroup::default();
    let (a, b) = (sender(&group.issue_id("a"), 1), group.issue_id("b"));
    join(&mut group, &a.member, now).unwrap();
    group.sync(&a, Vec::new(), now).unwrap();
    let joining = join(&mut group, &b, now).unwrap();
    (group, a, b, joining)
}

#[test]
fn a_rebalance_takes_commits_and_ends_as_soon_as_all_have_joined() {
    let now = Instant::now();
    let (mut group, a, b, mut joining) = rebalancing(now);
    assert_eq!(group.heartbeat(&a, now), Err(Code::RebalanceInProgress));
    assert_eq!(group.check_commit(&a, now), Ok(()));
    assert!(joining.try_recv().is_err());
    join(&mut group, &a.member, now).unwrap();
    assert_eq!(joining.try_recv().unwrap().unwrap().leader, a.member);
    assert_eq!(group.check_commit(&a, now), Err(Code::IllegalGeneration));

    // The leader is first, and the other still gets its share.
    let assignments = vec![(b.clone(), vec![7])];
    (group.sync(&sender(&a.member, 2), assignments, now)).unwrap();
    let mut share = group.sync(&sender(&b, 2), Vec::new(), now).unwrap();
    assert_eq!(share.try_recv().unwrap(), Ok(vec![7]));
    let outsider = group.check_commit(&sender("", -1), now);
    assert_eq!(outsider, Err(Code::UnknownMemberId));
}

#[test]
fn a_silent_member_has_its_session_and_a_busy_one_the_rebalance_timeout() {
    for (sends_heartbeats, limit) in [(false, SESSION), (true, REBALANCE_TIMEOUT)] {
        let start = Instant::now();
        let (mut group, a, b, mut joining) = rebalancing(start);
        let mut times = (1..1000).map(Duration::from_secs);
        let ended = times.find(|&time| {
            _ = sends_heartbeats.then(|| group.heartbeat(&a, start + time));
            group.expire(start + time);
            joining.try_recv().is_ok_and(|it| it.unwrap().leader == b)
        });
        assert_eq!(ended, Some(limit));
        assert_eq!(group.check_commit(&a, start), Err(Code::UnknownMemberId));
    }
}

/// Whatever the members do, none waits for longer than the timeouts, and an empty group is stable.
#[test]
fn no_history_leaves_a_member_waiting() {
    for seed in 0..300 {
        let (mut random, mut now) = (StdRng::seed_from_u64(seed), Instant::now());
        let mut group = ClassicGroup::default();
        let mut ids = ["a", "b", "c"].map(|name| group.issue_id(name));
        let (mut joins, mut syncs) = (Vec::new(), Vec::new());
        for _ in 0..40 {
            let id = &mut ids[random.random_range(0..3)];
            let from = sender(id, random.random_range(1..6));
            match random.random_range(0..6) {
                0 | 1 => match join(&mut group, id, now) {
                    Ok(pending) => joins.push(pending),
                    Err(_) => *id = group.issue_id("again"),
                },
                2 => syncs.extend(group.sync(&from, Vec::new(), now)),
                3 => _ = group.heartbeat(&from, now),
                4 => _ = group.leave(id, now),
                _ => now += SESSION / 2,
            }
            group.expire(now);
        }
        for _ in 0..=ids.len() {
            now += SESSION;
            group.expire(now);
        }
        assert!(joins.iter_mut().all(|it| it.try_recv().is_ok()), "{seed}");
        assert!(syncs.iter_mut().all(|it| it.try_recv().is_ok()), "{seed}");
        let is_at_rest = group.members.is_empty() && !group.is_rebalancing();
        assert!(is_at_rest, "{seed}");
    }
}

/// With an empty client id.
fn frame(key: i16, version: i16, rest: &[u8]) -> Vec<u8> {
    let header = [
        key.to_be_bytes(),
        version.to_be_bytes(),
        [0; 2],
        [0; 2],
        [0; 2],
    ];
    [header.as_flattened(), rest].concat()
}

fn join_frame() -> Vec<u8> {
    let body = b"\0\x01g\0\0\0\x01\0\0\0\x02\0\0\xff\xff\0\x01c\0\0\0\x01\0\x01r\0\0\0\x01x";
    frame(11, 5, body)
}

#[test]
fn a_join_is_never_read_when_cut_short() {
    let frame = join_frame();
    assert!(requests::read(&frame).is_some());
    assert!((0..frame.len()).all(|end| requests::read(&frame[..end]).is_none()));
}

/// `None` if the broker hangs up.
async fn ask(broker: &Embedded, frame: &[u8]) -> Option<Vec<u8>> {
    let mut stream = TcpStream::connect(broker.address).await.unwrap();
    stream.write_u32(frame.len() as u32).await.unwrap();
    stream.write_all(frame).await.unwrap();
    let mut response = vec![0; stream.read_u32().await.ok()? as usize];
    stream.read_exact(&mut response).await.unwrap();
    Some(response.split_off(4))
}

#[tokio::test]
async fn the_answers_that_strict_clients_refused_are_read_to_their_last_byte() {
    let broker = Embedded::start().unwrap();
    for (version, error, is_flexible) in [(3, 0, true), (99, 35, false)] {
        let response = ask(&broker, &frame(API_VERSIONS, version, b"\0\x02k\x021\0")).await;
        let response = response.unwrap();
        let mut it = Fields::new(&response, is_flexible);
        assert_eq!(it.short(), Some(error));
        assert_eq!(it.structs(Fields::take::<6>).unwrap().len(), SERVED.len());
        assert_eq!(it.remaining(), if is_flexible { 4 + 1 } else { 0 });
    }

    let response = ask(&broker, &frame(METADATA, 12, b"\0\x01\0\0\0")).await;
    let response = response.unwrap();
    let mut it = Fields::new(&response, true);
    let _tags_and_throttle_time = it.take::<5>();
    let ports = it.structs(|it| Some((it.int()?, it.string()?, it.int()?, it.string()?).2));
    assert_eq!(ports.unwrap(), [i32::from(broker.address.port())]);
    let _cluster_controller_and_topics = (it.string(), it.int(), it.length());
    assert_eq!((it.skip_tags(), it.remaining()), (Some(()), 0));
}

#[tokio::test]
async fn a_request_that_only_kafka_serves_is_named_unless_the_client_joins_without_it() {
    let broker = Embedded::start().unwrap();
    assert_eq!(broker.incompatibility(), None);
    assert_eq!(ask(&broker, &frame(19, 2, &[])).await, None);
    let why = broker.incompatibility().unwrap();
    assert!(why.contains("API key 19") && why.ends_with("--broker kafka"));
    ask(&broker, &join_frame()).await.unwrap();
    assert_eq!(broker.incompatibility(), None);
}
