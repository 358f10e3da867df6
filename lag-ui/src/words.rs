//! Numbers and times in plain words.

use audit::Excerpt;

/// `1,234,567`.
pub(crate) fn number(value: impl ToString) -> String {
    let mut text = value.to_string();
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

/// `1 record`, `2 records`.
pub(crate) fn counted(count: impl ToString, noun: &str) -> String {
    let count = number(count);
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

pub(crate) fn duration(millis: i64) -> String {
    match (millis.max(0) + 500) / 1000 {
        seconds @ ..100 => format!("{seconds} s"),
        seconds @ ..3600 => format!("{}m {:02}s", seconds / 60, seconds % 60),
        seconds @ ..172_800 => format!("{}h {:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{} days", seconds / 86_400),
    }
}

/// For a setting, which is not rounded: `250 ms`, `4 s`, `9.66 s`.
pub(crate) fn exact_duration(millis: u64) -> String {
    match millis {
        ..1000 => format!("{millis} ms"),
        _ => format!("{} s", millis as f64 / 1000.0),
    }
}

/// A number in at most seven characters: `123,456`, then `1.23 M`.
pub(crate) fn short(value: i64) -> String {
    let units = ["M", "G", "T", "P", "E"];
    let Some(thousands) = value
        .checked_ilog10()
        .and_then(|log| (log / 3).checked_sub(2))
    else {
        return number(value);
    };
    let hundredths = value / 10_i64.pow(3 * thousands + 4);
    let digits = format!("{}.{:02}", hundredths / 100, hundredths % 100);
    format!(
        "{} {}",
        digits[..4].trim_end_matches('.'),
        units[thousands as usize]
    )
}

/// A key or a value: as text if it is text, and else in hexadecimal. Says whether it is text.
pub(crate) fn bytes(Excerpt { start, len }: &Excerpt) -> (String, bool) {
    let is_cut = start.len() < *len;
    let text = match str::from_utf8(start) {
        // The cut may fall inside a character.
        Err(error) if is_cut && error.error_len().is_none() => {
            str::from_utf8(&start[..error.valid_up_to()]).ok()
        }
        text => text.ok(),
    };
    let text =
        text.filter(|text| !text.contains(|it: char| it.is_control() && !"\t\n\r".contains(it)));
    let hex = || {
        start
            .iter()
            .fold("0x".to_owned(), |hex, byte| hex + &format!("{byte:02x}"))
    };
    (
        text.map_or_else(hex, str::to_owned) + if is_cut { "…" } else { "" },
        text.is_some(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_and_times_read_easily() {
        assert_eq!(
            [0, 999, 1000, 123_456, 1_234_567].map(number),
            ["0", "999", "1,000", "123,456", "1,234,567"]
        );
        assert_eq!(
            [-5, 59_600, 125_000, 7_260_000, 300_000_000].map(duration),
            ["0 s", "60 s", "2m 05s", "2h 01m", "3 days"]
        );
        assert_eq!(
            [0, 999_999, 1_000_000, 12_345_678, 999_999_999, i64::MAX].map(short),
            ["0", "999,999", "1.00 M", "12.3 M", "999 M", "9.22 E"]
        );
    }

    #[test]
    fn only_text_is_shown_as_text() {
        let shown = |start: &[u8], len| {
            bytes(&Excerpt {
                start: start.into(),
                len,
            })
            .0
        };
        assert_eq!(shown("grüße\n".as_bytes(), 8), "grüße\n");
        assert_eq!(shown(b"gr\xc3", 7), "gr…");
        assert_eq!(shown(b"gr\xc3", 3), "0x6772c3");
        assert_eq!(shown(&42_i32.to_be_bytes(), 4), "0x0000002a");
    }
}
