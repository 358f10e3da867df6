//! Steers the reader at the frontier. It is outside the group, so a rebalance does not disturb
//! it, and it can be replaced by one with another fetch size.

use rdkafka::error::RDKafkaErrorCode;
use tracing::debug;

use super::{Flow, Poller};
use crate::client::{Client, ClientResult, Position, Reader, Role, TopicPartition};

impl<C: Client> Poller<'_, C> {
    pub(super) fn open_frontier(&mut self) {
        match self.client.open_reader(Role::Frontier(self.sizing.size)) {
            Ok(reader) => self.frontier = Some(reader),
            Err(reason) => return self.fail(RDKafkaErrorCode::Fail, reason),
        }
        self.round.is_held = false;
        for it in self.assigned.values_mut() {
            it.is_in_reader = false;
            if it.flow == Flow::Fetching {
                it.flow = Flow::Seeking;
            }
        }
    }

    /// Says whether it could.
    pub(super) fn resize_fetch(&mut self, bytes: usize) -> bool {
        let (group, mut engine) = (&self.run.group, self.shared.engine());
        // A new reader would look for the log's end again, and skip what was written meanwhile.
        let seeks_end = (self.assigned.values()).any(|it| {
            group.resets_to_latest && it.is_in_reader && engine.position(it.id).is_none()
        });
        if seeks_end || group.has_own_fetch_size {
            return false;
        }
        // A new reader would take half a second to look for the log's start again.
        for (key, it) in self.assigned.iter_mut().filter(|(_, it)| it.is_in_reader) {
            if engine.position(it.id).is_none()
                && let Some(start) = self.frontier.as_ref().and_then(|it| it.log_start(key))
            {
                engine.advance(it.id, *it.began_at.insert(start));
            }
        }
        drop(engine);
        debug!(event = "fetch_resized", bytes, "fetching with a new reader");
        self.sizing.resize(bytes, self.assigned.len());
        self.open_frontier();
        true
    }

    /// Has the reader fetch the partitions that are not paused, each from the engine's position.
    pub(super) fn steer_frontier(&mut self) {
        let (mut stopping, mut starting) = (Vec::new(), Vec::new());
        for (key, it) in &mut self.assigned {
            if it.flow != Flow::Fetching && std::mem::take(&mut it.is_in_reader) {
                stopping.push(key.clone());
            }
            if it.flow == Flow::Seeking && it.awaited.is_none() {
                let position = || self.shared.engine().position(it.id);
                let offset = it.skip.target().or_else(position);
                let last = it.last_fetched.filter(|(last, _)| offset == Some(last + 1));
                starting.push(Position {
                    partition: key.clone(),
                    offset,
                    leader_epoch: last.map(|(_, epoch)| epoch),
                });
                (it.flow, it.is_in_reader) = (Flow::Fetching, true);
            }
        }
        if !stopping.is_empty() {
            self.tell_frontier(|reader| reader.stop(&stopping));
        }
        if !starting.is_empty() {
            self.tell_frontier(|reader| reader.start(&starting));
        }
    }

    /// After a failure, its records could be taken for those from another position.
    pub(super) fn tell_frontier(&mut self, change: impl FnOnce(&C::Reader) -> ClientResult<()>) {
        if let Some(Err(code)) = self.frontier.as_ref().map(change) {
            self.fail(code, "could not change what is being fetched".into());
        }
    }

    /// The offset after the partition's last record, as last heard.
    pub(super) fn log_end(&self, key: &TopicPartition) -> Option<i64> {
        let is_fetched = |_: &&C::Reader| self.assigned[key].is_in_reader;
        let fetched = self.frontier.as_ref().filter(is_fetched);
        (self.client.log_end(key)).max(fetched.and_then(|reader| reader.log_end(key)))
    }

    pub(super) fn is_behind(&self, key: &TopicPartition) -> bool {
        let it = &self.assigned[key];
        let position = self.shared.engine().position(it.id);
        self.log_end(key) > position.max(it.reached_end).or(Some(0))
    }
}
