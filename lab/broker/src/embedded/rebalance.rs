//! A classic group's rebalances, by Kafka's rules. Pure: the time is passed in.
//!
//! The mock's own take a whole session timeout, refuse every commit meanwhile, do not wait for a
//! busy member, and refuse one that asks for its assignment after the leader has sent it. Each of
//! these would be taken for a fault of the consumer.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::sync::oneshot;

/// Who a request says that it is from.
pub(super) struct Sender {
    pub(super) generation: i32,
    pub(super) member: String,
}

pub(super) struct Join {
    pub(super) member: String,
    /// Its `group.instance.id`, or empty.
    pub(super) instance: String,
    pub(super) client_id: String,
    pub(super) session: Duration,
    pub(super) rebalance_timeout: Duration,
    /// Each assignor that it knows, the best first, with its subscription.
    pub(super) protocols: Vec<(String, Vec<u8>)>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(super) struct Generation {
    pub(super) id: i32,
    pub(super) protocol: String,
    pub(super) leader: String,
    /// Each with its subscription. Only the leader is told.
    pub(super) members: Vec<(String, Vec<u8>)>,
}

/// An answer that may have to wait for the other members.
pub(super) type Pending<T> = oneshot::Receiver<Result<T, Code>>;
type Waiting<T> = Option<oneshot::Sender<Result<T, Code>>>;

fn answer<T>(waiting: &mut Waiting<T>, result: Result<T, Code>) {
    // Its connection may have closed.
    _ = waiting.take().map(|waiting| waiting.send(result));
}

fn wait<T>(waiting: &mut Waiting<T>) -> Pending<T> {
    answer(waiting, Err(Code::RebalanceInProgress));
    let (sender, pending) = oneshot::channel();
    *waiting = Some(sender);
    pending
}

pub(super) struct ClassicMember {
    pub(super) join: Join,
    pub(super) assignment: Vec<u8>,
    seen_at: Instant,
    joining: Waiting<Generation>,
    syncing: Waiting<Vec<u8>>,
}

impl ClassicMember {
    fn subscription(&self, protocol: &str) -> Option<&Vec<u8>> {
        let mut protocols = self.join.protocols.iter();
        protocols.find_map(|(name, subscription)| (name == protocol).then_some(subscription))
    }
}

impl Drop for ClassicMember {
    fn drop(&mut self) {
        answer(&mut self.joining, Err(Code::UnknownMemberId));
        answer(&mut self.syncing, Err(Code::UnknownMemberId));
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Stable,
    /// Since then it waits for every member to join again.
    Preparing(Instant),
    /// It waits for the leader's assignment.
    Completing,
}

#[derive(Default)]
pub(super) struct ClassicGroup {
    pub(super) members: BTreeMap<String, ClassicMember>,
    state: State,
    generation: Generation,
    /// The ids that were given out, and have not joined yet.
    issued: BTreeSet<String>,
}

impl ClassicGroup {
    pub(super) fn is_rebalancing(&self) -> bool {
        self.state != State::Stable
    }

    pub(super) fn issue_id(&mut self, client_id: &str) -> String {
        let id = format!("{client_id:.200}-{:08x}", rand::random::<u32>());
        self.issued.insert(id.clone());
        id
    }

    pub(super) fn join(&mut self, join: Join, now: Instant) -> Result<Pending<Generation>, Code> {
        let id = join.member.clone();
        let others = self.members.values().filter(|it| it.join.member != id);
        let all_know = |name| others.clone().all(|it| it.subscription(name).is_some());
        if !join.protocols.iter().any(|(name, _)| all_know(name)) {
            return Err(Code::InconsistentGroupProtocol);
        } else if !self.members.contains_key(&id) && !self.issued.remove(&id) {
            return Err(Code::UnknownMemberId);
        }
        // A static member that has started again takes its own place, with no session to wait out.
        self.members.retain(|other, it| {
            *other == id || join.instance.is_empty() || it.join.instance != join.instance
        });
        let mut earlier = self.members.remove(&id);
        let is_unchanged = (earlier.as_ref()).is_some_and(|it| it.join.protocols == join.protocols);
        let mut member = ClassicMember {
            join,
            assignment: Vec::new(),
            seen_at: now,
            joining: None,
            syncing: None,
        };
        if let Some(earlier) = &mut earlier {
            member.assignment = std::mem::take(&mut earlier.assignment);
            answer(&mut earlier.joining, Err(Code::RebalanceInProgress));
            answer(&mut earlier.syncing, Err(Code::RebalanceInProgress));
        }
        let pending = wait(&mut member.joining);
        let has_only_missed_the_answer = match self.state {
            State::Stable => is_unchanged && id != self.generation.leader,
            State::Completing => is_unchanged,
            State::Preparing(_) => false,
        };
        if has_only_missed_the_answer {
            answer(&mut member.joining, Ok(self.generation.as_told_to(&id)));
        }
        self.members.insert(id, member);
        if !has_only_missed_the_answer {
            self.rebalance(now);
        }
        Ok(pending)
    }

    pub(super) fn sync(
        &mut self,
        sender: &Sender,
        assignments: Vec<(String, Vec<u8>)>,
        now: Instant,
    ) -> Result<Pending<Vec<u8>>, Code> {
        self.heartbeat(sender, now)?;
        let pending = wait(&mut self.recognise(sender, now)?.syncing);
        if self.state == State::Completing && sender.member == self.generation.leader {
            let mut assignments = BTreeMap::from_iter(assignments);
            for (id, member) in &mut self.members {
                member.assignment = assignments.remove(id).unwrap_or_default();
            }
            self.state = State::Stable;
        }
        if self.state == State::Stable {
            for member in self.members.values_mut().filter(|it| it.syncing.is_some()) {
                member.seen_at = now;
                answer(&mut member.syncing, Ok(member.assignment.clone()));
            }
        }
        Ok(pending)
    }

    pub(super) fn heartbeat(&mut self, sender: &Sender, now: Instant) -> Result<(), Code> {
        self.recognise(sender, now)?;
        match self.state {
            State::Preparing(_) => Err(Code::RebalanceInProgress),
            State::Stable | State::Completing => Ok(()),
        }
    }

    /// A member may still commit while it revokes. Someone outside may only if there is none.
    pub(super) fn check_commit(&mut self, sender: &Sender, now: Instant) -> Result<(), Code> {
        if sender.generation < 0 && self.members.is_empty() {
            return Ok(());
        }
        self.recognise(sender, now)?;
        match self.state {
            State::Completing => Err(Code::RebalanceInProgress),
            State::Stable | State::Preparing(_) => Ok(()),
        }
    }

    pub(super) fn leave(&mut self, member: &str, now: Instant) -> Result<(), Code> {
        self.members.remove(member).ok_or(Code::UnknownMemberId)?;
        self.rebalance(now);
        Ok(())
    }

    /// Removes those whose session has run out, or who have not joined within the rebalance timeout.
    pub(super) fn expire(&mut self, now: Instant) {
        let timeouts = self.members.values().map(|it| it.join.rebalance_timeout);
        let timeout = timeouts.max().unwrap_or_default();
        let is_overdue = matches!(self.state, State::Preparing(since) if now >= since + timeout);
        let before = self.members.len();
        self.members.retain(|_, it| {
            let is_waiting = it.joining.is_some() || it.syncing.is_some();
            is_waiting || (!is_overdue && now < it.seen_at + it.join.session)
        });
        if self.members.len() < before {
            self.rebalance(now);
        }
    }

    pub(super) fn renew_sessions(&mut self, now: Instant) {
        self.members.values_mut().for_each(|it| it.seen_at = now);
        if let State::Preparing(since) = &mut self.state {
            *since = now;
        }
    }

    fn recognise(&mut self, sender: &Sender, now: Instant) -> Result<&mut ClassicMember, Code> {
        let member = (self.members.get_mut(&sender.member)).ok_or(Code::UnknownMemberId)?;
        if sender.generation != self.generation.id {
            return Err(Code::IllegalGeneration);
        }
        member.seen_at = now;
        Ok(member)
    }

    /// Begins one, unless one has begun, and goes on to the next generation once all have joined.
    fn rebalance(&mut self, now: Instant) {
        if !matches!(self.state, State::Preparing(_)) {
            self.state = State::Preparing(now);
            for member in self.members.values_mut().filter(|it| it.syncing.is_some()) {
                member.seen_at = now;
                answer(&mut member.syncing, Err(Code::RebalanceInProgress));
            }
        }
        if self.members.values().any(|it| it.joining.is_none()) {
            return;
        }
        let Some(generation) = self.next_generation() else {
            self.state = State::Stable;
            return;
        };
        for (id, member) in &mut self.members {
            member.seen_at = now;
            answer(&mut member.joining, Ok(generation.as_told_to(id)));
        }
        (self.generation, self.state) = (generation, State::Completing);
    }

    /// `None` for a group with no members.
    fn next_generation(&self) -> Option<Generation> {
        let leader = self.members.get(&self.generation.leader);
        let leader = &leader.or(self.members.values().next())?.join;
        leader.protocols.iter().find_map(|(protocol, _)| {
            let members = (self.members.iter())
                .map(|(id, it)| Some((id.clone(), it.subscription(protocol)?.clone())));
            Some(Generation {
                id: self.generation.id + 1,
                protocol: protocol.clone(),
                leader: leader.member.clone(),
                members: members.collect::<Option<_>>()?,
            })
        })
    }
}

impl Generation {
    fn as_told_to(&self, member: &str) -> Self {
        let mut told = self.clone();
        told.members.retain(|_| member == self.leader);
        told
    }
}
