//! Reads as much of a request as the front acts on. `None` for one that is cut short.

use std::time::Duration;

use audit::wire::Fields;

use super::rebalance::{Join, Sender};
use super::versions::{
    API_VERSIONS, CONSUMER_GROUP_HEARTBEAT, FETCH, HEARTBEAT, JOIN_GROUP, LEAVE_GROUP, METADATA,
    OFFSET_COMMIT, PRODUCE, SYNC_GROUP, TXN_OFFSET_COMMIT, is_flexible,
};
use crate::joined::millis;

/// Each topic with its partitions.
pub(super) type Partitions = Vec<(String, Vec<i32>)>;

pub(super) struct Header {
    pub(super) key: i16,
    pub(super) version: i16,
    pub(super) correlation_id: i32,
    pub(super) client_id: String,
    pub(super) is_flexible: bool,
}

pub(super) enum Request {
    Unserved,
    /// With the name of the client's library, if it tells that.
    ApiVersions(String),
    /// With the topics that it names.
    Metadata(Vec<String>),
    Produce {
        wants_response: bool,
        partitions: Partitions,
    },
    /// With the place of its `max_wait_ms` in the frame.
    Fetch(usize),
    Join(String, Join),
    /// With the leader's assignment for each member.
    Sync(String, Sender, Vec<(String, Vec<u8>)>),
    Heartbeat(String, Sender),
    Leave(String, String),
    Commit(String, Sender, Partitions),
    CommitInTransaction,
    /// The rebalance timeout stands only in a member's first.
    ConsumerHeartbeat(String, Sender, Option<Duration>),
    Other,
}

/// `frame` is without the size before it.
pub(super) fn read(frame: &[u8]) -> Option<(Header, Request)> {
    let mut it = Fields::new(frame, false);
    let (key, version) = (it.short()?, it.short()?);
    let served = is_flexible(key, version);
    let header = Header {
        key,
        version,
        correlation_id: it.int()?,
        client_id: it.string()?,
        is_flexible: served.unwrap_or_default(),
    };
    it.is_flexible = header.is_flexible;
    it.skip_tags()?;
    let it = &mut it;
    let request = match key {
        _ if served.is_none() => Request::Unserved,
        API_VERSIONS => Request::ApiVersions(string_from(3, it, version)?),
        METADATA => Request::Metadata(it.structs(|it| {
            if version >= 10 {
                let _topic_id = it.take::<16>()?;
            }
            it.string()
        })?),
        PRODUCE => {
            let _transaction = string_from(3, it, version)?;
            let (acks, _timeout) = (it.short()?, it.int()?);
            Request::Produce {
                wants_response: acks != 0,
                partitions: partitions(it, |it| it.bytes().map(drop))?,
            }
        }
        FETCH => {
            if version <= 14 {
                let _replica = it.int()?;
            }
            Request::Fetch(frame.len() - it.remaining())
        }
        JOIN_GROUP => Request::Join(it.string()?, join(it, &header)?),
        SYNC_GROUP => {
            let (group, sender) = (it.string()?, sender(it)?);
            let _instance = string_from(3, it, version)?;
            Request::Sync(group, sender, named_bytes(it)?)
        }
        HEARTBEAT => Request::Heartbeat(it.string()?, sender(it)?),
        LEAVE_GROUP => Request::Leave(it.string()?, it.string()?),
        OFFSET_COMMIT if version >= 1 => commit(it, version)?,
        TXN_OFFSET_COMMIT => Request::CommitInTransaction,
        CONSUMER_GROUP_HEARTBEAT => {
            let (group, member, generation) = (it.string()?, it.string()?, it.int()?);
            it.skip_strings(2)?; // Its instance and rack.
            Request::ConsumerHeartbeat(group, Sender { generation, member }, millis(it))
        }
        _ => Request::Other,
    };
    Some((header, request))
}

/// A field that came with the version `first`, and is empty before.
fn string_from(first: i16, it: &mut Fields<'_>, version: i16) -> Option<String> {
    match version >= first {
        true => it.string(),
        false => Some(String::new()),
    }
}

fn sender(it: &mut Fields<'_>) -> Option<Sender> {
    Some(Sender {
        generation: it.int()?,
        member: it.string()?,
    })
}

fn named_bytes(it: &mut Fields<'_>) -> Option<Vec<(String, Vec<u8>)>> {
    it.structs(|it| Some((it.string()?, it.bytes()?.to_vec())))
}

/// `skip` reads what follows a partition's number.
fn partitions(
    it: &mut Fields<'_>,
    skip: impl Fn(&mut Fields<'_>) -> Option<()>,
) -> Option<Partitions> {
    let partition = |it: &mut Fields<'_>| it.int().filter(|_| skip(it).is_some());
    it.structs(|it| Some((it.string()?, it.structs(partition)?)))
}

fn join(it: &mut Fields<'_>, header: &Header) -> Option<Join> {
    let session = millis(it)?;
    Some(Join {
        client_id: header.client_id.clone(),
        session,
        rebalance_timeout: match header.version {
            0 => session,
            _ => millis(it)?,
        },
        member: it.string()?,
        instance: string_from(5, it, header.version)?,
        protocols: it.string().and_then(|_protocol_type| named_bytes(it))?,
    })
}

fn commit(it: &mut Fields<'_>, version: i16) -> Option<Request> {
    let (group, sender) = (it.string()?, sender(it)?);
    let _instance = string_from(7, it, version)?;
    if (2..=4).contains(&version) {
        let _retention = it.long()?;
    }
    let partitions = partitions(it, |it| {
        let _offset = it.long()?;
        match version {
            1 => _ = it.long()?,
            6.. => _ = it.int()?,
            _ => {}
        }
        it.skip_strings(1)
    })?;
    Some(Request::Commit(group, sender, partitions))
}

/// The partitions of all topics in a classic member's assignment.
pub(super) fn assigned(assignment: &[u8]) -> Option<Vec<i32>> {
    let mut it = Fields::new(assignment, false);
    let _version = it.short()?;
    let topics = it.array(|it| it.string().and_then(|_| it.array(Fields::int)))?;
    Some(topics.concat())
}
