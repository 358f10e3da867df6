//! Reads a file that a user has saved, whatever their editor has added to it.
//! No error names the path, which may be a secret in the wrong variable.

use std::fs::File;
use std::io::{Error, Read, Result};
use std::path::Path;

/// The bytes of a file, which may be an endless device.
pub fn read_bytes(path: &Path, most_bytes: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let length = (File::open(path)?.take(most_bytes + 1)).read_to_end(&mut bytes)?;
    if length as u64 > most_bytes {
        let why = format!("it is too big, with over {most_bytes} bytes");
        return Err(Error::other(why));
    }
    Ok(bytes)
}

/// The text of a file, with `\n` for each line ending.
pub fn read(path: &Path, most_bytes: u64) -> Result<String> {
    let text = decode(&read_bytes(path, most_bytes)?);
    let text = text.ok_or_else(|| Error::other("it is not UTF-8 text: save it as that"))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// `None` for bytes that are no text.
pub fn decode(bytes: &[u8]) -> Option<String> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (!is_malformed).then(|| text.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn saved(bytes: &[u8]) -> std::result::Result<String, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read(file.path(), 16).map_err(|error| error.to_string())
    }

    #[test]
    fn what_an_editor_adds_is_left_out() {
        for text in ["a\né\n", "\u{feff}a\r\né\r\n", "a\ré\r"] {
            assert_eq!(saved(text.as_bytes()).unwrap(), "a\né\n");
        }
        // As PowerShell's `>` writes it.
        assert_eq!(saved(b"\xff\xfea\0\r\0\n\0").unwrap(), "a\n");
    }

    #[test]
    fn another_encoding_and_a_file_over_the_limit_are_refused() {
        for (bytes, message) in [
            (&b"a\ncaf\xe9"[..], "it is not UTF-8"),
            (&[b'a'; 17], "it is too big, with over 16 bytes"),
        ] {
            let error = saved(bytes).unwrap_err();
            assert!(error.starts_with(message), "{error}");
        }
        assert!(saved(&[b'a'; 16]).is_ok());
    }
}
