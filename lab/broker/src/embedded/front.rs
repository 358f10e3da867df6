//! Takes the clients' connections, and passes their requests on to the mock or answers them.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use audit::wire::Fields;
use cluster::lock;
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::groups::{Group, Groups};
use super::mock::Mock;
use super::rebalance::{Join, Pending};
use super::requests::{self, Header, Request};
use super::responses;
use super::versions::API_VERSIONS;
use crate::joined::Joined;

/// Kafka's own `socket.request.max.bytes`.
const MOST_FRAME_BYTES: u32 = 100 << 20;
/// The mock lets an empty fetch wait its whole time, even if a record comes. kafka-go asks for 10 s.
const LONGEST_FETCH_WAIT_MS: i32 = 250;
const EXPIRY_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Front {
    pub(super) mock: Mock,
    pub(super) groups: Mutex<Groups>,
    pub(super) asked_topics: Mutex<BTreeSet<String>>,
    /// The topics that take no writes.
    pub(super) refusing: Mutex<BTreeSet<String>>,
    /// The key and the version of the latest request that only Kafka serves.
    unserved: Mutex<Option<(i16, i16)>>,
    has_commits_in_transactions: AtomicBool,
}

impl Front {
    pub(super) fn new(mock: Mock) -> Self {
        Self {
            mock,
            groups: Mutex::default(),
            asked_topics: Mutex::default(),
            refusing: Mutex::default(),
            unserved: Mutex::default(),
            has_commits_in_transactions: AtomicBool::default(),
        }
    }

    /// What a client needs, and only Kafka has.
    pub(super) fn lack(&self) -> Option<String> {
        if self.has_commits_in_transactions.load(Relaxed) {
            return Some("commits inside a transaction".to_owned());
        }
        let (key, version) = (*lock(&self.unserved))?;
        // Once it is a member, the client has done without.
        (lock(&self.groups).names().is_empty())
            .then(|| format!("its request with the API key {key}, in version {version}"))
    }

    pub(super) async fn serve(self: Arc<Self>, listener: TcpListener) {
        let (mut connections, mut expiry) =
            (JoinSet::new(), tokio::time::interval(EXPIRY_INTERVAL));
        loop {
            tokio::select! {
                Ok((client, _)) = listener.accept() => {
                    connections.spawn(Arc::clone(&self).converse(client));
                }
                _ = expiry.tick() => lock(&self.groups).expire(Instant::now()),
            }
            while connections.try_join_next().is_some() {}
        }
    }

    /// One request at a time, as Kafka does. It ends with the first error, or at the close.
    async fn converse(self: Arc<Self>, client: TcpStream) -> io::Result<()> {
        let mut client = Frames::new(client)?;
        let mut connection = Connection {
            mock: Frames::new(TcpStream::connect(&self.mock.address).await?)?,
            front: &self,
            library: String::new(),
        };
        loop {
            if let Some(response) = connection.answer(client.read().await?).await? {
                client.write(&response).await?;
            }
        }
    }
}

struct Frames(BufReader<TcpStream>);

impl Frames {
    fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream)))
    }

    async fn read(&mut self) -> io::Result<Vec<u8>> {
        let size @ ..=MOST_FRAME_BYTES = self.0.read_u32().await? else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let mut frame = vec![0; size as usize];
        self.0.read_exact(&mut frame).await?;
        Ok(frame)
    }

    async fn write(&mut self, frame: &[u8]) -> io::Result<()> {
        let size = (frame.len() as u32).to_be_bytes();
        self.0.write_all(&[&size, frame].concat()).await
    }

    async fn ask(&mut self, request: &[u8]) -> io::Result<Vec<u8>> {
        self.write(request).await?;
        self.read().await
    }
}

struct Connection<'a> {
    front: &'a Front,
    mock: Frames,
    /// What the client's library calls itself, or empty.
    library: String,
}

impl Connection<'_> {
    /// `None` if the client expects no response.
    async fn answer(&mut self, mut frame: Vec<u8>) -> io::Result<Option<Vec<u8>>> {
        let (header, request) = requests::read(&frame).ok_or(io::ErrorKind::InvalidData)?;
        let (front, header, now) = (self.front, &header, Instant::now());
        Ok(Some(match request {
            Request::Unserved if header.key == API_VERSIONS => {
                responses::api_versions(header, Some(Code::UnsupportedVersion))
            }
            Request::Unserved => {
                *lock(&front.unserved) = Some((header.key, header.version));
                return Err(io::ErrorKind::Unsupported.into());
            }
            Request::ApiVersions(library) => {
                self.library = library;
                responses::api_versions(header, None)
            }
            Request::Metadata(mut topics) => {
                // A request by id has no name, and Kafka's own topics are nobody's input.
                topics.retain(|name| !name.is_empty() && !name.starts_with("__"));
                lock(&front.asked_topics).extend(topics);
                let mut response = self.mock.ask(&frame).await?;
                // The mock writes its tagged fields twice.
                response.pop_if(|_| header.is_flexible);
                response
            }
            Request::Produce {
                wants_response,
                mut partitions,
            } => {
                partitions.retain(|(topic, _)| lock(&front.refusing).contains(topic));
                for (topic, partitions) in partitions {
                    for partition in partitions {
                        front.mock.refuse_next_write(&topic, partition);
                    }
                }
                // The mock answers acks=0 too.
                return Ok(wants_response.then_some(self.mock.ask(&frame).await?));
            }
            Request::Fetch(wait_at) => {
                if let Some(wait) = frame[wait_at..].first_chunk_mut() {
                    *wait = (i32::from_be_bytes(*wait).min(LONGEST_FETCH_WAIT_MS)).to_be_bytes();
                }
                self.mock.ask(&frame).await?
            }
            Request::Join(group, join) => self.join(header, &group, join).await,
            Request::Sync(group, sender, assignments) => {
                let pending = self.with(&group, |it| it.classic.sync(&sender, assignments, now));
                responses::sync(header, settled(pending).await)
            }
            Request::Heartbeat(group, sender) => {
                let result = self.with(&group, |it| it.classic.heartbeat(&sender, now));
                responses::plain(header, result)
            }
            Request::Leave(group, member) => {
                let result = self.with(&group, |it| it.classic.leave(&member, now));
                responses::plain(header, result)
            }
            Request::Commit(group, sender, partitions) => {
                let check = |it: &mut Group| match it.is_classic() {
                    true => it.classic.check_commit(&sender, now),
                    false => Ok(()),
                };
                match self.with(&group, check) {
                    Ok(()) => self.mock.ask(&frame).await?,
                    Err(error) => responses::refused_commit(header, &partitions, error),
                }
            }
            Request::CommitInTransaction => {
                // The mock says yes, and forgets it.
                front.has_commits_in_transactions.store(true, Relaxed);
                self.mock.ask(&frame).await?
            }
            Request::ConsumerHeartbeat(group, sender, rebalance_timeout) => {
                let response = self.mock.ask(&frame).await?;
                if let Some(timeout) = rebalance_timeout {
                    let joined = self.joined(header, &group, timeout);
                    self.with(&group, |it| it.joined = Some(joined));
                }
                if let Some(standing) = responses::read_standing(&response) {
                    let client_id = &header.client_id;
                    self.with(&group, |it| {
                        it.watch(&sender.member, client_id, standing, now)
                    });
                }
                response
            }
            Request::Other => self.mock.ask(&frame).await?,
        }))
    }

    fn with<T>(&self, group: &str, change: impl FnOnce(&mut Group) -> T) -> T {
        lock(&self.front.groups).change(group, change)
    }

    /// What a member tells under either protocol.
    fn joined(&self, header: &Header, group: &str, rebalance_timeout: Duration) -> Joined {
        Joined {
            group: group.to_owned(),
            rebalance_timeout,
            client_id: header.client_id.clone(),
            library: self.library.clone(),
            ..Joined::default()
        }
    }

    async fn join(&self, header: &Header, group: &str, mut join: Join) -> Vec<u8> {
        let (assignor, subscription) = join.protocols.first().cloned().unwrap_or_default();
        let joined = Joined {
            session: Some(join.session),
            assignor,
            subscription_version: Fields::new(&subscription, false).short(),
            ..self.joined(header, group, join.rebalance_timeout)
        };
        self.with(group, |it| it.joined = Some(joined));
        if join.member.is_empty() {
            join.member = self.with(group, |it| it.classic.issue_id(&header.client_id));
            // It learns its id first, so that it can leave even if this join is never answered.
            if header.version >= 4 && join.instance.is_empty() {
                return responses::join(header, &join.member, Err(Code::MemberIdRequired));
            }
        }
        let member = join.member.clone();
        let pending = self.with(group, |it| it.classic.join(join, Instant::now()));
        responses::join(header, &member, settled(pending).await)
    }
}

async fn settled<T>(pending: Result<Pending<T>, Code>) -> Result<T, Code> {
    pending?.await.unwrap_or(Err(Code::UnknownMemberId))
}
