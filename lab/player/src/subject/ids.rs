//! Unique ids with the length and shape of the user's own, and finding them again in what a
//! program sends. An id is known by its number among all ids of that shape.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::Read;
use std::sync::Mutex;

use anyhow::{Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use cluster::lock;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use serde_json::Value;

pub(crate) const MOST_BODY_BYTES: usize = 64 << 20;
/// All trials together write a few thousand records.
const FEWEST_IDS: u64 = 5000;
/// With so many, some other number in a request is hardly ever one of a trial's ids.
const PLENTY_OF_IDS: u64 = 900_000;
/// Only so many characters at the end change, which spares a prefix and a UUID's version.
const VARIED_TAIL: usize = 12;
/// A shorter id counts only where it stands apart from other letters and digits.
const UNMISTAKABLE_LENGTH: usize = 12;

#[derive(Clone, Copy)]
enum Slot {
    Fixed(u8),
    Varied(&'static [u8]),
}

pub(crate) struct Ids {
    slots: Vec<Slot>,
    is_uuid: bool,
    /// The bytes before and after the id in the user's record. In Avro or Protobuf they may be letters.
    neighbours: [BTreeSet<u8>; 2],
    /// The next number to try, and those that are used or could be mistaken.
    supply: Mutex<(u64, BTreeSet<u64>)>,
}

fn count(slots: &[Slot]) -> u64 {
    let choices = slots.iter().map(|slot| match slot {
        Slot::Fixed(_) => 1,
        Slot::Varied(alphabet) => alphabet.len() as u64,
    });
    choices.product()
}

fn slots_of(id: &[u8]) -> Vec<Slot> {
    let mut slots = Vec::from_iter(id.iter().copied().map(Slot::Fixed));
    let tail = (id.len().saturating_sub(VARIED_TAIL)..id.len()).rev();
    let digits = tail.clone().filter(|&at| id[at].is_ascii_digit());
    let digits = Vec::from_iter(digits.take(6));
    for &at in &digits {
        // A leading zero is no JSON number, and a program that parses the id would drop it.
        let leads = at == 0 || !digits.contains(&(at - 1));
        slots[at] = Slot::Varied(if leads { b"123456789" } else { b"0123456789" });
    }
    let has_enough = count(&slots) >= FEWEST_IDS && id.len() < 2 * VARIED_TAIL;
    for at in tail.filter(|&at| id[at].is_ascii_alphabetic() && !has_enough) {
        if count(&slots) < PLENTY_OF_IDS {
            // These are valid in hexadecimal and in every larger alphabet.
            let is_upper = id[at].is_ascii_uppercase();
            slots[at] = Slot::Varied(if is_upper { b"ABCDEF" } else { b"abcdef" });
        }
    }
    slots
}

impl Ids {
    /// Ids like `id`, which stands in some of `texts`: a record's value, key and headers.
    pub(crate) fn like(id: &str, texts: &[&[u8]]) -> Result<Self> {
        let slots = slots_of(id.as_bytes());
        let total = count(&slots);
        ensure!(
            total >= FEWEST_IDS,
            "--id {id:?} is too short to give each record one of its own. Make it longer, in the record too: 4 digits or more, and 6 are better"
        );
        let is_hex = |part: &str| part.bytes().all(|byte| byte.is_ascii_hexdigit());
        let mut ids = Self {
            slots,
            is_uuid: id.split('-').map(str::len).eq([8, 4, 4, 4, 12]) && id.split('-').all(is_hex),
            neighbours: Default::default(),
            supply: Mutex::new((rand::random_range(0..total), BTreeSet::new())),
        };
        for text in texts {
            for at in places(text, id.as_bytes()) {
                ids.neighbours[0].extend(text[..at].last());
                ids.neighbours[1].extend(text.get(at + id.len()));
            }
        }
        let years = String::from_iter((1970..2100).map(|year| format!("{year} ")));
        for text in texts.iter().chain([&years.as_bytes()]) {
            ids.avoid(text);
        }
        Ok(ids)
    }

    /// No record will get an id that stands in `text`.
    pub(crate) fn avoid(&self, text: &[u8]) {
        let found = self.find(text);
        lock(&self.supply).1.extend(found);
    }

    /// Like [`Self::avoid`], and says whether no record has an id that stands in `text` already.
    pub(crate) fn reserve(&self, text: &[u8]) -> bool {
        let (found, used) = (self.find(text), &mut lock(&self.supply).1);
        found.into_iter().all(|number| used.insert(number))
    }

    pub(crate) fn next(&self) -> Result<u64> {
        let (total, (next, used)) = (count(&self.slots), &mut *lock(&self.supply));
        while (used.len() as u64) < total {
            *next = (*next + 1) % total;
            if used.insert(*next) {
                return Ok(*next);
            }
        }
        bail!("all {total} ids of this shape are used up: make --id longer, in the record too")
    }

    pub(crate) fn text(&self, mut number: u64) -> Vec<u8> {
        let mut text = Vec::from_iter(self.slots.iter().rev().map(|slot| match *slot {
            Slot::Fixed(byte) => byte,
            Slot::Varied(alphabet) => {
                let index = number % alphabet.len() as u64;
                number /= alphabet.len() as u64;
                alphabet[index as usize]
            }
        }));
        text.reverse();
        text
    }

    /// Every id of this shape in `bytes`, in any letter case, however programs commonly encode it.
    pub(crate) fn find(&self, bytes: &[u8]) -> BTreeSet<u64> {
        let bytes = &*inflate(bytes);
        let spaced = Vec::from_iter(bytes.iter().map(|&it| if it == b'+' { b' ' } else { it }));
        let mut views = vec![bytes.to_vec()];
        if bytes.iter().any(|byte| b"%+".contains(byte)) {
            views.extend([bytes, &spaced].map(|it| percent_encoding::percent_decode(it).collect()));
        }
        if bytes.contains(&b'\\') {
            let documents = serde_json::Deserializer::from_slice(bytes).into_iter();
            for document in documents.map_while(Result::ok) {
                add_strings(&document, &mut views);
            }
        }
        let decoded = Vec::from_iter(views.iter().flat_map(|view| base64_runs(view)));
        let mut found = BTreeSet::new();
        for view in views.iter().chain(&decoded) {
            found.extend(self.matches(&self.slots, view));
        }
        if self.is_uuid {
            let mut bare = self.slots.clone();
            bare.retain(|slot| !matches!(slot, Slot::Fixed(b'-')));
            // Without its dashes, or as its 16 bytes.
            let nibbles = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
            let hex = Vec::from_iter(nibbles.map(|it| b"0123456789abcdef"[usize::from(it)]));
            found.extend(self.matches(&bare, bytes).chain(self.matches(&bare, &hex)));
        }
        found
    }

    fn matches<'a>(&'a self, slots: &'a [Slot], text: &'a [u8]) -> impl Iterator<Item = u64> {
        let windows = text.windows(slots.len()).enumerate();
        windows.filter_map(move |(at, window)| {
            let mut number = 0;
            for (slot, byte) in slots.iter().zip(window) {
                let is_it = |it: &u8| it.eq_ignore_ascii_case(byte);
                number = match slot {
                    Slot::Fixed(fixed) => is_it(fixed).then_some(number)?,
                    Slot::Varied(all) => {
                        number * all.len() as u64 + all.iter().position(is_it)? as u64
                    }
                };
            }
            let is_glued = slots.len() < UNMISTAKABLE_LENGTH
                && (self.is_glued(0, text[..at].iter().rev())
                    || self.is_glued(1, text[at + slots.len()..].iter()));
            (!is_glued).then_some(number)
        })
    }

    /// Whether the bytes on one side make a short id part of a longer word, number, time or UUID.
    fn is_glued<'a>(&self, side: usize, mut outwards: impl Iterator<Item = &'a u8>) -> bool {
        match (outwards.next(), outwards.next()) {
            (Some(byte), _) if self.neighbours[side].contains(byte) => false,
            (Some(b'.'), Some(next)) => next.is_ascii_digit(),
            (Some(b'-'), Some(next)) => self.slots.len() == 4 && next.is_ascii_hexdigit(),
            (byte, _) => byte.is_some_and(u8::is_ascii_alphanumeric),
        }
    }
}

/// Where `id` stands in `text`. In a text, a short one that is part of a longer number is not it.
pub(crate) fn places(text: &[u8], id: &[u8]) -> Vec<usize> {
    let mut all: Vec<usize> = Vec::new();
    for at in (0..text.len()).filter(|&at| text[at..].starts_with(id)) {
        if all.last().is_none_or(|last| last + id.len() <= at) {
            all.push(at);
        }
    }
    let is_in_a_number = |&at: &usize| {
        let sides = [text[..at].last(), text.get(at + id.len())];
        sides.into_iter().flatten().any(u8::is_ascii_digit)
    };
    if id.len() < UNMISTAKABLE_LENGTH && !all.iter().all(is_in_a_number) {
        all.retain(|at| !is_in_a_number(at));
    }
    all
}

fn inflate(bytes: &[u8]) -> Cow<'_, [u8]> {
    let decoder: Box<dyn Read> = match bytes {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(bytes)),
        [0x78, ..] => Box::new(ZlibDecoder::new(bytes)),
        _ => return bytes.into(),
    };
    let mut inflated = Vec::new();
    match (decoder.take(MOST_BODY_BYTES as u64)).read_to_end(&mut inflated) {
        Ok(1..) => inflated.into(),
        _ => bytes.into(),
    }
}

/// The parser refuses more than 128 levels, which bounds the recursion.
fn add_strings(json: &Value, strings: &mut Vec<Vec<u8>>) {
    match json {
        Value::String(text) => strings.push(text.clone().into()),
        Value::Array(items) => items.iter().for_each(|it| add_strings(it, strings)),
        Value::Object(fields) => {
            strings.extend(fields.keys().map(|name| name.clone().into()));
            fields.values().for_each(|it| add_strings(it, strings));
        }
        _ => {}
    }
}

fn base64_runs(text: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    let runs = text.split(|byte| !byte.is_ascii_alphanumeric() && !b"+/-_".contains(byte));
    runs.filter(|run| run.len() >= 6).filter_map(|run| {
        let standard = run.iter().map(|&byte| match byte {
            b'-' => b'+',
            b'_' => b'/',
            other => other,
        });
        STANDARD_NO_PAD.decode(Vec::from_iter(standard)).ok()
    })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use base64::engine::general_purpose::STANDARD;

    use super::*;

    const UUID: &str = "7f3c2a10-5b1e-4c8d-9a77-0e2d6c41b9f3";

    fn one_like(id: &str) -> (Ids, u64, String) {
        let ids = Ids::like(id, &[format!("{{\"id\":\"{id}\"}}").as_bytes()]).unwrap();
        let number = ids.next().unwrap();
        let text = String::from_utf8(ids.text(number)).unwrap();
        (ids, number, text)
    }

    #[test]
    fn ids_keep_their_shape_and_are_unique() {
        let shape = |id: &str| {
            let classes = id.chars().map(|it| match it {
                '0'..='9' => '9',
                'a'..='z' => 'a',
                'A'..='Z' => 'A',
                other => other,
            });
            String::from_iter(classes)
        };
        for (id, kept) in [
            (UUID, "7f3c2a10-5b1e-4c8d-9a77-"),
            ("4711", ""),
            ("9007199254740", "9007199"),
            ("ORD-00000042", "ORD-00"),
            ("01ARZ3NDEKTSV4RRFFQ69G5FAV", "01ARZ3NDEKTSV4"),
            ("zoë/bestellung", "zoë/"),
        ] {
            let (ids, ..) = one_like(id);
            let mut all = BTreeSet::from([id.to_owned()]);
            for _ in 0..3000 {
                let number = ids.next().unwrap();
                let text = String::from_utf8(ids.text(number)).unwrap();
                assert_eq!(shape(&text), shape(id));
                assert!(text.starts_with(kept) && !text[kept.len()..].starts_with("00"));
                assert!(ids.find(text.as_bytes()).contains(&number), "{text}");
                assert!(all.insert(text));
            }
        }
    }

    #[test]
    fn an_id_is_found_however_it_was_encoded() {
        let (ids, number, id) = one_like(UUID);
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(format!("[\"{id}\"]").as_bytes()).unwrap();
        let bare = id.replace('-', "");
        for sent in [
            format!("/orders/{}?x", id.to_uppercase()).into_bytes(),
            id.replace('-', "%2D").into_bytes(),
            format!("{{\"data\":\"{}\"}}", STANDARD.encode(format!("H{id}7"))).into_bytes(),
            gzip.finish().unwrap(),
            u128::from_str_radix(&bare, 16)
                .unwrap()
                .to_be_bytes()
                .into(),
            bare.into_bytes(),
        ] {
            assert_eq!(ids.find(&sent), [number].into(), "{sent:?}");
        }
        let (ids, number, id) = one_like("é/a b+123456");
        let tail = &id[id.len() - 6..];
        for sent in [
            format!("id=%C3%A9%2Fa+b%2B{tail}"),
            format!("/%c3%a9/a%20b+{tail}"),
            format!("{{}}\n{{\"id\":\"\\u00e9\\/a b+{tail}\"}}"),
        ] {
            assert_eq!(ids.find(sent.as_bytes()), [number].into(), "{sent}");
        }
    }

    #[test]
    fn a_short_id_is_not_found_inside_something_else() {
        let (ids, number, id) = one_like("4711");
        for other in ["1#", "#0", "12:00:01.#Z", "#.50", "ab#f", "7f3c2a10-#-4c8d"] {
            let other = other.replace('#', &id);
            assert!(!ids.find(other.as_bytes()).contains(&number), "{other}");
        }
        for own in ["#", "/orders/#.json", "{\"id\":#}", "order-#", "%22#%22"] {
            let own = own.replace('#', &id);
            assert!(ids.find(own.as_bytes()).contains(&number), "{own}");
        }
    }

    #[test]
    fn other_numbers_of_the_record_are_no_ids_and_the_supply_ends() {
        let ids = Ids::like("4711", &[b"{\"id\":4711,\"cents\":4999}"]).unwrap();
        let all = std::iter::from_fn(|| Some(ids.text(ids.next().ok()?)));
        let all = BTreeSet::from_iter(all);
        assert_eq!(all.len(), 9000 - 130 - 2);
        assert!(!all.contains(&b"4999"[..]) && !all.contains(&b"2026"[..]));
        assert!(Ids::like("42", &[]).is_err() && Ids::like("", &[]).is_err());
    }
}
