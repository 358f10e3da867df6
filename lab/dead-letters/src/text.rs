//! Other people's bytes as text that cannot steer a terminal, and times as people read them.

use std::fmt::Write;
use std::time::{Duration, UNIX_EPOCH};

use cluster::now_ms;

/// Escapes what is not UTF-8, control characters, and invisible ones such as bidi controls.
pub fn visible(bytes: &[u8]) -> String {
    let mut shown = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if is_visible(character) {
                shown.push(character);
            } else if character.is_ascii() {
                _ = write!(shown, "{}", (character as u8).escape_ascii());
            } else {
                shown.extend(character.escape_unicode());
            }
        }
        _ = write!(shown, "{}", chunk.invalid().escape_ascii());
    }
    shown
}

fn is_visible(character: char) -> bool {
    if character.is_ascii() {
        return !character.is_ascii_control();
    }
    // The standard library has the table. It lets a combining mark pass only after a letter.
    format!("a{character}").escape_debug().count() == 2
}

/// The same JSON value, with `\u` escapes for what serde leaves in and a terminal would obey.
pub(crate) fn visible_json(json: String) -> String {
    if json.chars().all(is_visible) {
        return json;
    }
    let mut shown = String::with_capacity(json.len());
    for character in json.chars() {
        if is_visible(character) {
            shown.push(character);
        } else {
            for unit in character.encode_utf16(&mut [0; 2]) {
                _ = write!(shown, "\\u{unit:04x}");
            }
        }
    }
    shown
}

/// Cuts out the middle: a wrapped exception has its cause at the end.
pub(crate) fn shortened(text: &str, bytes: usize) -> String {
    if text.len() <= bytes {
        return text.to_owned();
    }
    let start = &text[..text.floor_char_boundary(bytes / 3)];
    let end = &text[text.ceil_char_boundary(text.len() - bytes / 3 * 2)..];
    format!("{start}…{end}")
}

pub fn records(count: u64) -> String {
    format!("{count} record{}", if count == 1 { "" } else { "s" })
}

/// In its largest unit, rounded down.
pub(crate) fn duration(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

pub fn age(timestamp_ms: i64) -> String {
    let millis = u64::try_from(now_ms().saturating_sub(timestamp_ms));
    millis.map_or("future".to_owned(), |millis| duration(millis / 1000))
}

pub(crate) fn time_and_age(timestamp_ms: i64) -> String {
    match u64::try_from(timestamp_ms) {
        Ok(millis) if timestamp_ms <= now_ms() => {
            let time = humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(millis));
            format!("{time} ({} ago)", age(timestamp_ms))
        }
        _ => format!("{timestamp_ms} ms after 1970, which is in the future"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "\x1b[2J\u{9b}\x7f\r\n\u{202e}\u{2066}\u{200b}\u{2028}\u{e0041}";

    #[test]
    fn only_what_cannot_be_seen_is_escaped() {
        assert_eq!(
            visible(HOSTILE.as_bytes()),
            r"\x1b[2J\u{9b}\x7f\r\n\u{202e}\u{2066}\u{200b}\u{2028}\u{e0041}"
        );
        assert_eq!(visible(b"\0a\xff\xc3"), r"\x00a\xff\xc3");
        let plain = r#"{"it's": "Zoë 注文 हिन्दी שלום 🙂 \""}"#;
        assert_eq!(visible(plain.as_bytes()), plain);
    }

    #[test]
    fn json_keeps_its_value() {
        let json = visible_json(serde_json::to_string(HOSTILE).unwrap());
        assert!(json.bytes().all(|byte| byte.is_ascii_graphic()), "{json}");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), HOSTILE);
    }

    #[test]
    fn a_cut_falls_between_characters() {
        assert_eq!(shortened("注文注文注文", 13), "注…注文");
    }

    #[test]
    fn any_timestamp_can_be_shown() {
        assert!(time_and_age(1500).starts_with("1970-01-01T00:00:01.500Z ("));
        assert!(time_and_age(i64::MAX).ends_with("in the future"));
    }
}
