//! Kafka's encoding of fields, for the few answers and records that librdkafka does not read.
//! Each method gives `None` for what is cut short.

pub struct Fields<'a> {
    rest: &'a [u8],
    /// Whether lengths are varints, and structures end with tagged fields.
    pub is_flexible: bool,
}

impl<'a> Fields<'a> {
    pub fn new(rest: &'a [u8], is_flexible: bool) -> Self {
        Self { rest, is_flexible }
    }

    /// How many bytes are not read yet.
    pub fn remaining(&self) -> usize {
        self.rest.len()
    }

    pub fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.rest.split_off(..N)?.try_into().ok()
    }

    pub fn short(&mut self) -> Option<i16> {
        self.take().map(i16::from_be_bytes)
    }

    pub fn int(&mut self) -> Option<i32> {
        self.take().map(i32::from_be_bytes)
    }

    pub fn long(&mut self) -> Option<i64> {
        self.take().map(i64::from_be_bytes)
    }

    fn varint(&mut self) -> Option<usize> {
        let length = self.rest.iter().take(5).position(|byte| byte & 0x80 == 0)? + 1;
        let bytes = self.rest.split_off(..length)?.iter().rev();
        Some(bytes.fold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7f)))
    }

    /// Of an array or of bytes; 0 for null.
    pub fn length(&mut self) -> Option<usize> {
        Some(match self.is_flexible {
            true => self.varint()?.saturating_sub(1),
            false => self.int()?.max(0) as usize,
        })
    }

    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.length()?;
        self.rest.split_off(..length)
    }

    pub fn string(&mut self) -> Option<String> {
        let length = match self.is_flexible {
            true => self.length()?,
            false => self.short()?.max(0) as usize,
        };
        Some(String::from_utf8_lossy(self.rest.split_off(..length)?).into())
    }

    pub fn array<T>(&mut self, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.length()?).map(|_| item(self)).collect()
    }

    /// An array of structures. `fields` reads all of one but its tags.
    pub fn structs<T>(&mut self, mut fields: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        self.array(|it| fields(it).filter(|_| it.skip_tags().is_some()))
    }

    pub fn skip_strings(&mut self, count: usize) -> Option<()> {
        (0..count).try_for_each(|_| self.string().map(drop))
    }

    pub fn skip_tags(&mut self) -> Option<()> {
        for _ in 0..if self.is_flexible { self.varint()? } else { 0 } {
            let (_tag, size) = (self.varint()?, self.varint()?);
            self.rest.split_off(..size)?;
        }
        Some(())
    }
}

/// The length of a flexible version's array, string or bytes.
pub fn compact_length(length: usize) -> Vec<u8> {
    let (mut rest, mut bytes) = (length + 1, Vec::new());
    while rest >= 0x80 {
        bytes.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    bytes.push(rest as u8);
    bytes
}

pub(crate) fn compact(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&compact_length(bytes.as_ref().len()), bytes.as_ref()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_written_is_read_back_and_never_when_cut_short() {
        for length in [0, 126, 127, 20_000] {
            let (text, written) = ("g".repeat(length), compact("g".repeat(length)));
            assert_eq!(Fields::new(&written, true).string(), Some(text));
            assert_eq!(
                Fields::new(&written[..written.len() - 1], true).string(),
                None
            );
        }
        assert_eq!(
            Fields::new(&[0x7f, 0xff, 0xff, 0xff], false).array(Fields::int),
            None
        );
    }
}
