//! What a share group needs on the broker.

use std::time::Duration;

use anyhow::{Result, bail};
use common::kafka::{BrokerProbe, ConsumerSettings, set_default, with_advice};
use common::settings::{BadSetting, Env};
use common::time::{Short, Timer};
use rdkafka::error::RDKafkaErrorCode as Code;
use tokio::runtime::Handle;
use tracing::{info, warn};

use crate::native::set_group_config;

/// These are the group's, and kept by the broker. A consumer group has such things on its clients.
pub const GROUP_SETTINGS: [&str; 3] = [
    "share.auto.offset.reset",
    "share.isolation.level",
    "share.record.lock.duration.ms",
];

const UNSUPPORTED: &str = "this broker has no share groups: they need a real Kafka, 4.2 or later, as retry-lab's --broker kafka starts";

/// Each with the settings that keep a single broker from creating it.
const STATE_TOPICS: [(&str, &str); 2] = [
    ("__consumer_offsets", "offsets.topic.replication.factor"),
    (
        "__share_group_state",
        "share.coordinator.state.topic.replication.factor and .min.isr",
    ),
];

/// Without this a new group starts at the end of the log, and reads aborted transactions.
pub(crate) fn configure(env: &Env, settings: &ConsumerSettings, lock: Duration) -> Result<()> {
    let get = |property| settings.config.get(property).unwrap_or_default();
    let (reset, lock_ms) = (get("auto.offset.reset"), lock.as_millis().to_string());
    if reset == "error" {
        let why = "expected earliest or latest: a share group has no other";
        bail!(env.refuse("KAFKA_RESET_STRATEGY", why));
    }
    let probe = BrokerProbe::new(&settings.config)?;
    let answer = Handle::current().block_on(probe.metadata(Some(&settings.topic.name)))?;
    if answer.is_ok() && probe.is_embedded() {
        bail!(BadSetting(UNSUPPORTED.to_owned()));
    }
    let values = [reset, "read_committed", &lock_ms].map(Some);
    let values = Vec::from_iter(GROUP_SETTINGS.into_iter().zip(values));
    let mut config = settings.config.clone();
    // It bounds the wait for a broker that is out of reach, which would be a silent minute.
    set_default(&mut config, "socket.timeout.ms", 20_000);
    match set_group_config(&config, get("group.id"), &values) {
        Ok(()) => info!(
            event = "subscribed",
            "the share group starts at {reset}, and locks a record for {}",
            Short(lock)
        ),
        Err((Code::InvalidConfig, why)) => bail!(env.refuse("RECORD_LOCK_MS", why)),
        Err((Code::UnsupportedFeature | Code::InvalidRequest, _)) => {
            bail!(BadSetting(UNSUPPORTED.to_owned()))
        }
        Err((Code::GroupAuthorizationFailed, error)) => warn!(
            event = "group_not_configured",
            error,
            "KAFKA_RESET_STRATEGY and RECORD_LOCK_MS are not applied: that takes the ACL AlterConfigs on the group"
        ),
        Err((_, error)) => bail!(
            "cannot set where the share group starts, and its lock: {}",
            with_advice(error)
        ),
    }
    Ok(())
}

/// A broker that lacks the topic, or cannot keep the group's state, gives no record and no error.
pub(crate) async fn explain_silence(settings: ConsumerSettings) -> Result<()> {
    let probe = BrokerProbe::new(&settings.config)?;
    let own = &*settings.topic.name;
    let mut causes = vec![(own, format!("topic {own} does not exist"))];
    causes.extend(STATE_TOPICS.map(|(topic, settings)| {
        let cause =
            format!("the broker has not created {topic}: a single one needs 1 for {settings}");
        (topic, cause)
    }));
    let mut reminder = Timer::now_and_every(Duration::from_secs(60));
    loop {
        tokio::time::sleep(Duration::from_secs(12)).await;
        for (topic, cause) in &causes {
            let metadata = probe.metadata(Some(topic)).await?.ok();
            let error = metadata.and_then(|it| it.topics().first()?.error());
            if error.map(Code::from) == Some(Code::UnknownTopicOrPartition) && reminder.is_due() {
                warn!(event = "no_partitions", "no partitions, as {cause}");
            }
        }
    }
}
