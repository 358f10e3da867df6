//! The answers that the front gives itself, and the one of the mock that it reads.

use audit::wire::Fields;
use rdkafka::error::RDKafkaErrorCode as Code;

use super::rebalance::Generation;
use super::requests::{Header, Partitions};
use super::versions::{API_VERSIONS, SERVED};

/// A frame, without the size before it.
struct Response {
    bytes: Vec<u8>,
    is_flexible: bool,
}

impl Response {
    /// `throttled_from` is the first version that begins with a throttle time.
    fn to(request: &Header, throttled_from: i16) -> Self {
        let mut response = Self {
            bytes: request.correlation_id.to_be_bytes().into(),
            is_flexible: request.is_flexible,
        };
        // A client must be able to read this header before it knows the broker's versions.
        if request.key != API_VERSIONS {
            response.end_struct();
        }
        if request.version >= throttled_from {
            response.int(0);
        }
        response
    }

    fn short(&mut self, number: i16) -> &mut Self {
        self.bytes.extend(number.to_be_bytes());
        self
    }

    fn int(&mut self, number: i32) -> &mut Self {
        self.bytes.extend(number.to_be_bytes());
        self
    }

    fn error(&mut self, error: Option<Code>) -> &mut Self {
        self.short(error.map_or(0, |code| code as i16))
    }

    fn length(&mut self, length: usize) -> &mut Self {
        match self.is_flexible {
            true => self.bytes.extend(audit::wire::compact_length(length)),
            false => _ = self.int(length as i32),
        }
        self
    }

    fn string(&mut self, text: &str) -> &mut Self {
        match self.is_flexible {
            true => self.length(text.len()),
            false => self.short(text.len() as i16),
        };
        self.bytes.extend(text.as_bytes());
        self
    }

    fn data(&mut self, bytes: &[u8]) -> &mut Self {
        self.length(bytes.len()).bytes.extend(bytes);
        self
    }

    fn end_struct(&mut self) -> &mut Self {
        self.bytes.extend(self.is_flexible.then_some(0));
        self
    }

    fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.end_struct().bytes)
    }
}

/// A version that is too new is refused in version 0, and the client asks again.
pub(super) fn api_versions(request: &Header, error: Option<Code>) -> Vec<u8> {
    let mut it = Response::to(request, i16::MAX);
    it.error(error).length(SERVED.len());
    for (key, versions, _) in SERVED {
        let (oldest, newest) = versions.into_inner();
        it.short(key).short(oldest).short(newest).end_struct();
    }
    if request.version >= 1 && error.is_none() {
        let _throttle_time = it.int(0);
    }
    it.finish()
}

pub(super) fn join(request: &Header, member: &str, result: Result<Generation, Code>) -> Vec<u8> {
    let mut it = Response::to(request, 2);
    it.error(result.as_ref().err().copied());
    let generation = result.unwrap_or(Generation {
        id: -1,
        ..Generation::default()
    });
    it.int(generation.id).string(&generation.protocol);
    it.string(&generation.leader).string(member);
    it.length(generation.members.len());
    for (member, subscription) in &generation.members {
        it.string(member);
        if request.version >= 5 {
            let _no_instance = it.short(-1);
        }
        it.data(subscription);
    }
    it.finish()
}

pub(super) fn sync(request: &Header, assignment: Result<Vec<u8>, Code>) -> Vec<u8> {
    let mut it = Response::to(request, 1);
    it.error(assignment.as_ref().err().copied());
    it.data(&assignment.unwrap_or_default()).finish()
}

/// To a heartbeat, or to a member that leaves.
pub(super) fn plain(request: &Header, result: Result<(), Code>) -> Vec<u8> {
    Response::to(request, 1).error(result.err()).finish()
}

pub(super) fn refused_commit(request: &Header, topics: &Partitions, error: Code) -> Vec<u8> {
    let mut it = Response::to(request, 3);
    it.length(topics.len());
    for (topic, partitions) in topics {
        it.string(topic).length(partitions.len());
        for &partition in partitions {
            it.int(partition).error(Some(error)).end_struct();
        }
        it.end_struct();
    }
    it.finish()
}

/// What the mock has told a member under `group.protocol=consumer`.
pub(super) struct Standing {
    pub(super) is_member: bool,
    /// `None` if they have not changed.
    pub(super) partitions: Option<Vec<i32>>,
}

pub(super) fn read_standing(frame: &[u8]) -> Option<Standing> {
    let mut it = Fields::new(frame, true);
    let (_correlation_id, (), _throttle_time) = (it.int()?, it.skip_tags()?, it.int()?);
    let (error, _message_and_member) = (it.short()?, it.skip_strings(2)?);
    let (epoch, _interval, [has_assignment]) = (it.int()?, it.int()?, it.take()?);
    let topic = |it: &mut Fields<'_>| it.take::<16>().and_then(|_id| it.array(Fields::int));
    Some(Standing {
        is_member: error == 0 && epoch >= 0,
        partitions: match has_assignment {
            1 => Some(it.structs(topic)?.concat()),
            _ => None,
        },
    })
}
