//! What a list keeps of one dead-letter record: short texts that are safe to show.

use cluster::RecordId;

use crate::record::DeadLetter;
use crate::text::{shortened, visible};

const KEPT_BYTES: usize = 600;

#[derive(Debug)]
pub struct Digest {
    pub id: RecordId,
    pub timestamp_ms: Option<i64>,
    pub key: Option<String>,
    pub(crate) kind: Kind,
    pub(crate) message: Option<String>,
}

/// What the records of one row of a summary share.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct Kind {
    pub(crate) topic: Option<String>,
    pub(crate) group: Option<String>,
    /// Without its package.
    pub(crate) class: Option<String>,
    pub(crate) pattern: Option<String>,
}

fn kept(bytes: &[u8]) -> String {
    shortened(&visible(bytes), KEPT_BYTES)
}

impl Digest {
    pub fn of(record: &DeadLetter<'_>) -> Self {
        let class = record.error_class();
        let class = class.and_then(|class| class.rsplit(|&byte| byte == b'.').next());
        let message = record.failure.message.map(visible);
        Self {
            id: record.id,
            timestamp_ms: record.timestamp_ms,
            key: record.key.map(kept),
            kind: Kind {
                topic: record.origin.map(|origin| kept(origin.topic)),
                group: record.group().map(|group| shortened(&group, KEPT_BYTES)),
                class: class.map(kept),
                pattern: (message.as_ref()).map(|it| shortened(&without_ids(it), KEPT_BYTES)),
            },
            message: message.map(|message| shortened(&message, KEPT_BYTES)),
        }
    }

    pub fn group(&self) -> Option<&str> {
        self.kind.group.as_deref()
    }

    pub fn error(&self) -> Option<String> {
        let parts = [&self.kind.class, &self.message]
            .into_iter()
            .flatten()
            .cloned();
        parts.reduce(|class, message| format!("{class}: {message}"))
    }

    pub fn has_key(&self, key: &[u8]) -> bool {
        self.key == Some(kept(key))
    }

    /// Whether a summary has both in one row.
    pub fn is_like(&self, other: &Self) -> bool {
        self.kind == other.kind
    }
}

/// Puts `*` for each word with a digit or an `@` in it, unless it is an HTTP status.
fn without_ids(message: &str) -> String {
    let is_gap = |character: char| !character.is_alphanumeric() && !"-_.@".contains(character);
    let (mut pattern, mut previous) = (String::new(), "");
    for piece in message.split_inclusive(is_gap) {
        let word = piece.trim_end_matches(is_gap).trim_end_matches('.');
        let follows = |name: &&str| previous.eq_ignore_ascii_case(name);
        let is_status = word.len() == 3
            && matches!(word.parse(), Ok(100..600))
            && ["", "http", "status", "code"].iter().any(follows);
        let is_id = !is_status && word.contains(|it: char| it.is_ascii_digit() || it == '@');
        pattern += if is_id { "*" } else { word };
        pattern += &piece[word.len()..];
        if !word.is_empty() {
            previous = word;
        }
    }
    pattern
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_left_out_and_a_status_is_not() {
        for (message, pattern) in [
            (
                "order 422 of a@b.test: HTTP 422.",
                "order * of *: HTTP 422.",
            ),
            ("id=0f8e-aaaa-bbbb, status: 503", "id=*, status: 503"),
            (
                "404 on /users/u17/cart in 1.5s",
                "404 on /users/*/cart in *",
            ),
            ("注文 «7»", "注文 «*»"),
        ] {
            assert_eq!(without_ids(message), pattern);
        }
    }
}
