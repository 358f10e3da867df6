//! Just enough of Kafka's formats to learn the timeouts that a member joined with, which no admin
//! request tells. `None` for anything that is cut short or of another kind.

use std::time::Duration;

use audit::wire::Fields;

const PRODUCE: i16 = 0;
const METADATA: i16 = 3;
const JOIN_GROUP: i16 = 11;
const SYNC_GROUP: i16 = 14;
const CONSUMER_GROUP_HEARTBEAT: i16 = 68;
/// The types of record in `__consumer_offsets`.
const GROUP_METADATA: i16 = 2;
const CONSUMER_GROUP_MEMBER: i16 = 5;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Timeouts {
    /// Under `group.protocol=consumer` it is the broker's.
    pub session: Option<Duration>,
    /// The rebalance timeout, which is `max.poll.interval.ms` in a client that has that.
    pub poll_interval: Duration,
}

#[derive(Debug, PartialEq)]
pub(super) enum Request {
    Join {
        group: String,
        timeouts: Timeouts,
    },
    Sync {
        group: String,
    },
    /// The topics that it asks about.
    Metadata(Vec<String>),
    /// Each topic and partition that it writes to.
    Produce(Vec<(String, i32)>),
}

fn millis(it: &mut Fields<'_>) -> Option<Duration> {
    Some(Duration::from_millis(it.int()?.try_into().ok()?))
}

fn fields(bytes: &[u8]) -> Fields<'_> {
    Fields::new(bytes, false)
}

/// Reads a request, without the size before it.
pub(super) fn request(frame: &[u8]) -> Option<Request> {
    let mut it = fields(frame);
    let (kind, version, _correlation, _client) =
        (it.short()?, it.short()?, it.int()?, it.string()?);
    it.is_flexible = version
        >= match kind {
            PRODUCE | METADATA => 9,
            JOIN_GROUP => 6,
            SYNC_GROUP => 4,
            CONSUMER_GROUP_HEARTBEAT => 0,
            _ => return None,
        };
    it.skip_tags()?;
    if kind == PRODUCE {
        return produced_to(&mut it, version).map(Request::Produce);
    } else if kind == METADATA {
        let topics = it.structs(|it| {
            if version >= 10 {
                let _id = it.take::<16>()?;
            }
            it.string()
        });
        return topics.map(Request::Metadata);
    }
    let group = it.string()?;
    let (session, poll_interval) = match kind {
        SYNC_GROUP => return Some(Request::Sync { group }),
        JOIN_GROUP => {
            let session = millis(&mut it)?;
            (
                Some(session),
                if version > 0 {
                    millis(&mut it)?
                } else {
                    session
                },
            )
        }
        _ => {
            let (_member, _epoch, _instance_and_rack) =
                (it.string()?, it.int()?, it.skip_strings(2)?);
            // It is -1 in every heartbeat but the first.
            (None, millis(&mut it)?)
        }
    };
    let timeouts = Timeouts {
        session,
        poll_interval,
    };
    Some(Request::Join { group, timeouts })
}

fn produced_to(it: &mut Fields<'_>, version: i16) -> Option<Vec<(String, i32)>> {
    let (_transaction, _acks, _timeout) = (
        it.skip_strings((version >= 3).into())?,
        it.short()?,
        it.int()?,
    );
    let mut partitions = Vec::new();
    for _ in 0..it.length()? {
        let topic = it.string()?;
        for _ in 0..it.length()? {
            partitions.push((topic.clone(), it.int()?));
            let _records = it.bytes()?;
            it.skip_tags()?;
        }
        it.skip_tags()?;
    }
    Some(partitions)
}

/// Reads a record of `__consumer_offsets`, if it describes a member of `group`.
pub(super) fn stored_member(group: &str, key: &[u8], value: &[u8]) -> Option<Timeouts> {
    let (mut key, mut it) = (fields(key), fields(value));
    let (kind, version) = (key.short()?, it.short()?);
    key.string().filter(|name| name == group)?;
    let (poll_interval, session) = match kind {
        GROUP_METADATA if version >= 3 => {
            it.is_flexible = version >= 4;
            let (_type, _generation, _protocol_and_leader) =
                (it.string()?, it.int()?, it.skip_strings(2)?);
            let (_time, _members) = (it.take::<8>()?, it.length().filter(|&count| count > 0)?);
            // The first member's id, instance id, client id and host.
            it.skip_strings(4)?;
            (millis(&mut it)?, Some(millis(&mut it)?))
        }
        CONSUMER_GROUP_MEMBER => {
            it.is_flexible = true;
            // Its instance id, rack, client id and host; its topics, and their pattern.
            it.skip_strings(4)?;
            let topics = it.length()?;
            it.skip_strings(topics + 1)?;
            (millis(&mut it)?, None)
        }
        _ => return None,
    };
    Some(Timeouts {
        session,
        poll_interval,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_join_is_read_in_both_encodings_and_never_when_cut_short() {
        let times = [45_000_i32, 300_000].map(i32::to_be_bytes).concat();
        for head in [
            &b"\0\x0b\0\x05\0\0\0\x01\0\x01c\0\x02gr"[..],
            &b"\0\x0b\0\x09\0\0\0\x01\xff\xff\x01\x07\x01x\x03gr"[..],
        ] {
            let frame = [head, &times].concat();
            let timeouts = Timeouts {
                session: Some(Duration::from_secs(45)),
                poll_interval: Duration::from_secs(300),
            };
            let group = "gr".to_owned();
            assert_eq!(request(&frame), Some(Request::Join { group, timeouts }));
            assert!((0..frame.len()).all(|end| request(&frame[..end]).is_none()));
        }
    }
}
