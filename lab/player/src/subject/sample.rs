//! The record that every record of a check is a copy of, with an id of its own.

use anyhow::{Result, ensure};

use super::ids::{Ids, places};
use crate::scenario::Odd;

/// Few, so that a consumer which reorders has the chance to.
const KEYS: u64 = 8;

#[derive(Debug, Default, PartialEq)]
pub struct Record {
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Vec<u8>)>,
}

pub struct Sample {
    pub(crate) ids: Ids,
    /// False for the stand-in of a check without `--record`.
    pub is_the_users: bool,
    record: Record,
    id: Vec<u8>,
    /// Further ids, which change too but are not followed.
    others: Vec<(Vec<u8>, Ids)>,
}

impl Sample {
    pub fn new(record: Record, id: &str, others: &[String]) -> Result<Self> {
        let headers = record.headers.iter().map(|(_, value)| value);
        let texts = record.value.iter().chain(&record.key).chain(headers);
        let texts = Vec::from_iter(texts.map(Vec::as_slice));
        let ids_like = |id: &str| -> Result<(Vec<u8>, Ids)> {
            let ids = Ids::like(id, &texts)?;
            ensure!(
                (texts.iter()).any(|text| !places(text, id.as_bytes()).is_empty()),
                "--id {id:?} is not in the record, its key or its headers. It must stand there as UTF-8 text, in the same letter case: UTF-16, a compressed value or a binary number will not do"
            );
            Ok((id.into(), ids))
        };
        let (id, ids) = ids_like(id.trim())?;
        let others = others.iter().map(|other| ids_like(other.trim()));
        let others = others.collect::<Result<_>>()?;
        Ok(Self {
            ids,
            is_the_users: true,
            record,
            id,
            others,
        })
    }

    /// For a program that takes any value.
    pub fn stand_in(record: Record) -> Result<Self> {
        let value = Some(b"record 70000000".into());
        Ok(Self {
            is_the_users: false,
            ..Self::new(Record { value, ..record }, "record 70000000", &[])?
        })
    }

    pub fn bytes(&self) -> usize {
        self.record.value.as_ref().map_or(0, Vec::len)
    }

    pub(crate) fn has_id_in_key(&self) -> bool {
        (self.record.key.iter()).any(|key| !places(key, &self.id).is_empty())
    }

    /// The copy with the id of that number, as the `nth` record of its topic.
    pub(crate) fn copy(&self, id: u64, nth: u64, odd: Option<Odd>) -> Record {
        let id = self.ids.text(id);
        let mut changes = Vec::from_iter(self.others.iter().filter_map(|(old, ids)| {
            // One of the same shape must not pass for another record's id.
            let mut fresh = std::iter::from_fn(|| Some(ids.text(ids.next().ok()?)));
            Some((old, fresh.find(|new| self.ids.reserve(new))?))
        }));
        changes.push((&self.id, id.clone()));
        let with_id = |text: &Vec<u8>| {
            let mut copy = text.clone();
            for (old, new) in &changes {
                for at in places(text, old) {
                    copy[at..at + new.len()].copy_from_slice(new);
                }
            }
            copy
        };
        let key = (self.record.key.as_ref())
            .map_or_else(|| format!("user-{}", nth % KEYS).into(), with_id);
        let headers = self.record.headers.iter();
        Record {
            key: (odd != Some(Odd::NullKey)).then_some(key),
            value: match odd {
                Some(Odd::Tombstone) => None,
                // No JSON, UTF-8, Protobuf or schema registry's framing begins like this.
                Some(Odd::Unparsable) => Some([&b"\xff\xff\xff\xff\xff\xff{ "[..], &id].concat()),
                _ => self.record.value.as_ref().map(with_id),
            },
            headers: Vec::from_iter(headers.map(|(name, it)| (name.clone(), with_id(it)))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(id: &str) -> Record {
        let value = format!("{{\"id\":{id},\"link\":\"/o/{id}\",\"account\":9471100}}");
        Record {
            key: Some(id.into()),
            value: Some(value.into()),
            headers: vec![("order".to_owned(), format!("o-{id}").into())],
        }
    }

    #[test]
    fn the_id_changes_wherever_it_stands_but_not_inside_another_number() {
        let sample = Sample::new(record("4711"), "4711", &[]).unwrap();
        let number = sample.ids.next().unwrap();
        let id = String::from_utf8(sample.ids.text(number)).unwrap();
        assert_eq!(sample.copy(number, 0, None), record(&id));
        assert!(Sample::new(record("4711"), "4712", &[]).is_err());
    }

    #[test]
    fn a_further_id_changes_too_and_is_never_taken_for_the_first() {
        let record = Record {
            value: Some(b"4711 5822".into()),
            ..Record::default()
        };
        let sample = Sample::new(record, "4711", &["5822".to_owned()]).unwrap();
        let mut seen = std::collections::BTreeSet::new();
        for nth in 0..2000 {
            let value = sample
                .copy(sample.ids.next().unwrap(), nth, None)
                .value
                .unwrap();
            assert!(seen.insert(value[..4].to_vec()) && seen.insert(value[5..].to_vec()));
        }
    }

    #[test]
    fn a_binary_record_keeps_its_other_bytes_and_its_id_is_found_between_letters() {
        let avro = |id: &[u8]| [b"\0\0\0\0\x07H", id, b"2\xff\n"].concat();
        let record = Record {
            value: Some(avro(b"123456")),
            ..Record::default()
        };
        let sample = Sample::new(record, "123456", &[]).unwrap();
        let number = sample.ids.next().unwrap();
        let value = sample.copy(number, 0, None).value.unwrap();
        assert_eq!(value, avro(&sample.ids.text(number)));
        assert!(sample.ids.find(&value).contains(&number));
    }
}
