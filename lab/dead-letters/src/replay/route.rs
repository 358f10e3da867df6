//! Where a record would be replayed to.

use anyhow::{Result, ensure};

use super::options::Options;
use crate::connection::Cluster;
use crate::record::DeadLetter;
use crate::text::{shortened, visible};

pub(crate) struct Destination<'a> {
    pub(crate) topic: &'a str,
    /// `None` leaves it to the key.
    pub(crate) partition: Option<i32>,
}

pub(crate) struct Router<'a> {
    cluster: &'a Cluster,
    options: &'a Options,
}

impl<'a> Router<'a> {
    pub(crate) fn new(cluster: &'a Cluster, options: &'a Options) -> Result<Self> {
        if let Some(to) = &options.to {
            ensure!(
                ![&options.source.topic, &options.source.progress_topic].contains(&to),
                "--to must be neither the dead-letter topic nor the progress topic"
            );
            cluster.partitions(&to.0)?;
        }
        Ok(Self { cluster, options })
    }

    /// Or why the record has nowhere to go.
    pub(crate) fn route(&self, record: &DeadLetter<'_>) -> Result<Destination<'a>, String> {
        let to = self.options.to.as_ref().map(|to| to.0.as_bytes());
        let wanted = to.or(record.origin.map(|origin| origin.topic));
        let wanted = wanted.ok_or("no header names an original topic")?;
        let Some((topic, partitions)) = self.cluster.find(wanted) else {
            let topic = shortened(&visible(wanted), 300);
            return Err(format!("the topic {topic} does not exist for this login"));
        };
        if topic == self.options.source.progress_topic.0 {
            return Err(format!("{topic} is the progress topic"));
        }
        let origin = record.origin.filter(|origin| origin.topic == wanted);
        let partition = match origin.and_then(|origin| origin.partition) {
            Some(gone) if gone >= partitions && to.is_none() => {
                return Err(format!("{topic} has no partition {gone}"));
            }
            partition => partition.filter(|&partition| partition < partitions),
        };
        Ok(Destination { topic, partition })
    }
}
