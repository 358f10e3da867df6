//! What a member tells the broker as it joins, and no admin request tells of it.

use std::time::Duration;

use audit::wire::Fields;

/// The types of record in `__consumer_offsets`.
const GROUP_METADATA: i16 = 2;
const CONSUMER_GROUP_MEMBER: i16 = 5;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Joined {
    pub group: String,
    /// Under `group.protocol=consumer` it is the broker's.
    pub session: Option<Duration>,
    /// Some clients send their `max.poll.interval.ms` for it.
    pub rebalance_timeout: Duration,
    pub client_id: String,
    /// What the client's library calls itself. Kafka does not store that, and not all tell it.
    pub library: String,
    pub assignor: String,
    /// Of the classic protocol's subscription.
    pub subscription_version: Option<i16>,
}

/// `None` for -1 too.
pub(crate) fn millis(it: &mut Fields<'_>) -> Option<Duration> {
    Some(Duration::from_millis(it.int()?.try_into().ok()?))
}

impl Joined {
    /// Reads a record of `__consumer_offsets`, if it describes a member of `group`.
    pub fn stored(group: &str, key: &[u8], value: &[u8]) -> Option<Self> {
        let (mut key, mut it) = (Fields::new(key, false), Fields::new(value, false));
        let (kind, version, mut joined) = (key.short()?, it.short()?, Self::default());
        joined.group = key.string().filter(|name| name == group)?;
        match kind {
            GROUP_METADATA if version >= 3 => {
                it.is_flexible = version >= 4;
                let (_type, _generation) = (it.string()?, it.int()?);
                joined.assignor = it.string()?;
                let (_leader, _time) = (it.string()?, it.long()?);
                let _members = it.length().filter(|&count| count > 0)?;
                it.skip_strings(2)?; // Its first id and instance.
                joined.client_id = it.string()?;
                let _host = it.string()?;
                joined.rebalance_timeout = millis(&mut it)?;
                joined.session = Some(millis(&mut it)?);
                joined.subscription_version = Fields::new(it.bytes()?, false).short();
            }
            CONSUMER_GROUP_MEMBER => {
                it.is_flexible = true;
                it.skip_strings(2)?; // Its instance and rack.
                joined.client_id = it.string()?;
                let (_host, topics) = (it.string()?, it.length()?);
                it.skip_strings(topics + 1)?; // Its topics and pattern.
                joined.rebalance_timeout = millis(&mut it)?;
            }
            _ => return None,
        }
        Some(joined)
    }
}
