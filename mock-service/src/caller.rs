//! Who is calling, and for which record, as the headers say.

use axum::http::HeaderMap;

use crate::api::{PollBudget, RecordId};
use crate::limits::{MAX_PARTITIONS, MAX_TOPIC_BYTES, OverLimit, check_group};

const BAD_KEY_CHARS_KEPT: usize = 300;

#[derive(Debug, Clone, Default)]
pub(crate) struct Caller {
    pub(crate) group: String,
    pub(crate) named_group: bool,
    /// Empty without a usable key.
    pub(crate) topic: String,
    pub(crate) record: Option<RecordId>,
    /// The record's own key in Kafka.
    pub(crate) record_key: Option<String>,
    pub(crate) bad_key: Option<String>,
    pub(crate) poll_budget: Option<PollBudget>,
    pub(crate) is_simulating: bool,
}

impl Caller {
    /// One for each record of the call, and at least one. A batch lists its keys with commas between.
    pub(crate) fn from_headers(
        headers: &HeaderMap,
        default_group: &str,
    ) -> Result<Vec<Self>, OverLimit> {
        let text = |name| {
            let value = headers.get(name).filter(|value| !value.is_empty())?;
            Some(String::from_utf8_lossy(value.as_bytes()))
        };
        let (group, key) = (text("x-consumer-group"), text("idempotency-key"));
        check_group(group.as_deref())?;
        let nameless = Self {
            group: group.as_deref().unwrap_or(default_group).to_owned(),
            named_group: group.is_some(),
            record_key: text("x-record-key").map(String::from),
            poll_budget: text("x-poll-budget").and_then(|json| serde_json::from_str(&json).ok()),
            ..Self::default()
        };
        let named = |key: &str| {
            let (topic, record) = parse_key(key)?;
            Some(Self {
                topic: topic.to_owned(),
                record: Some(record),
                ..nameless.clone()
            })
        };
        let batch = (key.as_ref()).and_then(|keys| keys.split(',').map(named).collect());
        let bad_key = key.map(|key| key.chars().take(BAD_KEY_CHARS_KEPT).collect());
        Ok(batch.unwrap_or_else(|| {
            vec![Self {
                bad_key,
                ..nameless
            }]
        }))
    }
}

/// The topic and the place that an `Idempotency-Key` names: `TOPIC-PARTITION-OFFSET`, with or
/// without a dot and a hash after it.
pub fn parse_key(key: &str) -> Option<(&str, RecordId)> {
    // The IETF draft for this header puts the key in quotes.
    let key = key.trim().trim_matches('"');
    // From the right, since a topic's name may hold dashes, dots and digits.
    let (rest, last) = key.rsplit_once('-')?;
    let offset = last.split_once('.').map_or(last, |(offset, _hash)| offset);
    let (topic, partition) = rest.rsplit_once('-')?;
    let record = RecordId::new(partition.parse().ok()?, offset.parse().ok()?);
    ((1..=MAX_TOPIC_BYTES).contains(&topic.len()) && record.partition < MAX_PARTITIONS)
        .then_some((topic, record))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_is_a_list_of_keys_and_one_bad_key_spoils_it() {
        let records = |keys: &str| {
            let headers =
                HeaderMap::from_iter([("idempotency-key".parse().unwrap(), keys.parse().unwrap())]);
            let batch = Caller::from_headers(&headers, "g").unwrap();
            Vec::from_iter(batch.into_iter().map(|caller| caller.record))
        };
        let both = [RecordId::new(0, 1), RecordId::new(2, 3)];
        assert_eq!(records("t-0-1, t-2-3"), both.map(Some));
        assert_eq!(records("t-0-1,x"), [None]);
    }

    #[test]
    fn keys_are_read_from_the_right() {
        assert_eq!(
            parse_key("orders-2-v1-3-40"),
            Some(("orders-2-v1", RecordId::new(3, 40)))
        );
        assert_eq!(parse_key("\"t-0-0\""), Some(("t", RecordId::new(0, 0))));
        assert_eq!(
            parse_key("a.b-1-3-40.0123456789012345"),
            Some(("a.b-1", RecordId::new(3, 40)))
        );
        for bad in [
            "",
            "t-1",
            "-1-2",
            "t-x-2",
            "t-1-",
            "t:1:2",
            "t-100000-1",
            "t-1-99999999999999999999",
        ] {
            assert_eq!(parse_key(bad), None, "{bad}");
        }
    }
}
