//! Durations and other people's text, as a log or an error shows them.

use std::fmt;
use std::time::Duration;

/// Shows a duration as `250ms`, `4s` or `60.1s`.
#[derive(Debug, Clone, Copy)]
pub struct Short(pub Duration);

impl fmt::Display for Short {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_millis() {
            millis @ ..1000 => write!(f, "{millis}ms"),
            millis => write!(f, "{}s", (millis as f64 / 100.0).round() / 10.0),
        }
    }
}

/// Escapes control characters, so that text from outside can neither break a line nor drive a terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_shown_not_obeyed() {
        assert_eq!(printable("a\nb\x1b[2Jé"), "a\\nb\\u{1b}[2Jé");
    }

    #[test]
    fn durations_read_as_people_say_them() {
        let shown = [0, 250, 4000, 60_149].map(|ms| Short(Duration::from_millis(ms)).to_string());
        assert_eq!(shown, ["0ms", "250ms", "4s", "60.1s"]);
    }
}
