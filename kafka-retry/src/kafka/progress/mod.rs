//! The compacted topic for progress that does not fit a commit's metadata.
//!
//! A text is cut into parts, which go to one partition. A part's key is `KEY:INDEX`, and its value
//! is the number of parts, a space, and its piece of the text. The text's place is the lowest offset
//! of its parts.
//!
//! The reader and the writer each have a thread, since their calls block. It starts with the first
//! job, and closes its client after the member has gone, so that nobody waits for that.

mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::cell::RefCell;
use std::sync::mpsc;
use std::time::Duration;

use rdkafka::client::Client;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::{ClientConfig, ClientContext};
use tokio::sync::oneshot;
use tracing::subscriber::{NoSubscriber, with_default};

use super::config::Login;
use super::context::code_of;
use crate::client::{ClientResult, Place, Unreadable};

const TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct ProgressTopic {
    config: ClientConfig,
    login: Login,
    reads: RefCell<Option<mpsc::Sender<reader::Job>>>,
    writes: RefCell<Option<mpsc::Sender<writer::Job>>>,
}

impl ProgressTopic {
    pub(super) fn new(member: &ClientConfig, login: &Login) -> Self {
        let mut config = member.clone();
        // The broker would make one that is not compacted.
        config.set("allow.auto.create.topics", "false");
        config.set("statistics.interval.ms", "0");
        Self {
            config,
            login: login.clone(),
            reads: RefCell::default(),
            writes: RefCell::default(),
        }
    }

    pub(super) fn write(
        &self,
        topic: &str,
        key: String,
        text: String,
    ) -> oneshot::Receiver<Result<Place, String>> {
        let ((answer, answered), topic) = (oneshot::channel(), topic.to_owned());
        self.submit(
            &self.writes,
            writer::serve,
            writer::Job {
                topic,
                key,
                text,
                answer,
            },
        );
        answered
    }

    pub(super) fn read(
        &self,
        place: Place,
        key: String,
    ) -> oneshot::Receiver<Result<String, Unreadable>> {
        let (answer, answered) = oneshot::channel();
        self.submit(
            &self.reads,
            reader::serve,
            reader::Job::new(place, key, answer),
        );
        answered
    }

    /// If there can be no thread, the job is dropped, which closes its answer's channel.
    fn submit<J: Send + 'static>(
        &self,
        thread: &RefCell<Option<mpsc::Sender<J>>>,
        serve: fn(&ClientConfig, &Login, &mpsc::Receiver<J>),
        job: J,
    ) {
        let start = || {
            let (sender, jobs) = mpsc::channel();
            let (config, login) = (self.config.clone(), self.login.clone());
            // The member logs the same connection trouble, and the poller logs a job that failed.
            let serve = move || with_default(NoSubscriber::new(), || serve(&config, &login, &jobs));
            let _ = (std::thread::Builder::new().name("kafka-retry-progress".into())).spawn(serve);
            sender
        };
        let sender = thread.take().unwrap_or_else(start);
        thread.replace(sender.send(job).is_ok().then_some(sender));
    }
}

fn part_key(key: &str, index: usize) -> String {
    format!("{key}:{index}")
}

fn partition_count<C: ClientContext>(client: &Client<C>, topic: &str) -> ClientResult<usize> {
    let metadata = (client.fetch_metadata(Some(topic), TIMEOUT)).map_err(code_of)?;
    // A broker that has only just started may know of no broker yet, and of no topic.
    let topic = (metadata.topics().first()).filter(|_| !metadata.brokers().is_empty());
    match topic.map(|it| (it.error(), it.partitions().len())) {
        Some((Some(error), _)) => Err(error.into()),
        None | Some((None, 0)) => Err(RDKafkaErrorCode::LeaderNotAvailable),
        Some((None, count)) => Ok(count),
    }
}
