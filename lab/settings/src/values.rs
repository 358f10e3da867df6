//! Values as people write them. What is unclear is refused, never guessed.
//!
//! Each type reads a variable's text, and also a number or boolean from TOML or JSON.

use std::fmt;
use std::marker::PhantomData;
use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::time::Duration;

use serde::de::value::StrDeserializer;
use serde::de::{self, Deserialize, DeserializeOwned, Deserializer};

/// Strips a byte order mark, blanks, a trailing CR, a trailing ` # comment` and surrounding quotes.
pub fn clean(text: &str) -> &str {
    let text = text.trim_start_matches('\u{feff}').trim();
    for (open, close) in [('"', '"'), ('\'', '\''), ('“', '”')] {
        if let Some((inner, rest)) = text
            .strip_prefix(open)
            .and_then(|text| text.split_once(close))
            && (rest.is_empty() || rest.trim_start().starts_with('#'))
        {
            return inner.trim();
        }
    }
    text.split_once(" #")
        .map_or(text, |(value, _)| value.trim_end())
}

/// A whole number within bounds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Count<const MIN: u64 = 0, const MAX: u64 = { u64::MAX }>(pub u64);

impl<const MIN: u64, const MAX: u64> FromStr for Count<MIN, MAX> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let count = clean(text).replace('_', "").parse().ok();
        count
            .filter(|count| (MIN..=MAX).contains(count))
            .map(Self)
            .ok_or_else(|| match MAX {
                u64::MAX => format!("expected a whole number, {MIN} or more"),
                _ => format!("expected a whole number from {MIN} to {MAX}"),
            })
    }
}

/// A duration of at least `MIN` ms and at most a day: `60000`, `60s` or `1 min`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Millis<const MIN: u64 = 0>(pub Duration);

impl<const MIN: u64> FromStr for Millis<MIN> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = clean(text).to_lowercase().replace('_', "");
        let duration = text
            .parse()
            .map(Duration::from_millis)
            .or_else(|_| humantime::parse_duration(&text));
        let allowed = Duration::from_millis(MIN)..=Duration::from_secs(24 * 60 * 60);
        (duration.ok().filter(|duration| allowed.contains(duration)).map(Self))
            .ok_or_else(|| format!("expected whole milliseconds or a time with its unit (60000, 60s), from {MIN}ms to 24h"))
    }
}

/// Up to ten durations with commas between, each longer than the one before.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Delays(pub Vec<Duration>);

impl FromStr for Delays {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let delays = clean(text).split(',').map(str::parse::<Millis<1>>);
        let delays: Result<Vec<_>, _> = delays.map(|delay| delay.map(|it| it.0)).collect();
        (delays.ok().filter(|it| it.len() <= 10 && it.is_sorted_by(|a, b| a < b)).map(Self))
            .ok_or("expected up to 10 times with commas between, each longer than the last (1000,2s,1 min)".into())
    }
}

/// A percentage from 0 to 100: `75` or `75%`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Percent(pub f64);

impl FromStr for Percent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = clean(text);
        match text.strip_suffix('%').unwrap_or(text).trim().parse::<f64>() {
            Ok(value) if value > 0.0 && value < 1.0 && !text.ends_with('%') => Err(format!(
                "unclear: write {}% or {value}%",
                (value * 1e6).round() / 1e4
            )),
            Ok(value) if (0.0..=100.0).contains(&value) => Ok(Self(value)),
            _ => Err("expected a percentage from 0 to 100, such as 75 or 75%".to_owned()),
        }
    }
}

/// How many a second, from one an hour to a million.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rate(pub f64);

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = clean(text).replace('_', "");
        match text
            .strip_suffix("/s")
            .unwrap_or(&text)
            .trim()
            .parse::<f64>()
        {
            // 1.000 is a thousand in much of the world.
            Ok(rate)
                if rate >= 1.0
                    && text
                        .split_once('.')
                        .is_some_and(|(_, decimals)| decimals.len() == 3) =>
            {
                Err(format!(
                    "unclear: write {rate} or {}",
                    text.replace('.', "")
                ))
            }
            Ok(rate) if (0.0002..=1e6).contains(&rate) => Ok(Self(rate)),
            _ => Err("expected a number from 0.0002 to 1000000, such as 0.5 or 100".to_owned()),
        }
    }
}

/// `KAFKA_NUMBER_RETRY`: how often a failed call is repeated.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Retries {
    /// So many retries after the first call.
    AtMost(u32),
    /// Written `-1`.
    Endless,
}

impl Retries {
    /// The most calls that one record gets.
    pub fn calls(self) -> Option<u32> {
        match self {
            Self::AtMost(retries) => Some(retries + 1),
            Self::Endless => None,
        }
    }

    /// Whether another call may follow this one. The first is attempt 1.
    pub fn are_left_after(self, attempt: u64) -> bool {
        self.calls().is_none_or(|calls| attempt < calls.into())
    }
}

impl FromStr for Retries {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const MOST: u64 = i32::MAX as u64;
        match text.parse::<Count<0, MOST>>() {
            Ok(retries) => Ok(Self::AtMost(retries.0 as u32)),
            Err(_) if clean(text) == "-1" => Ok(Self::Endless),
            Err(_) => Err(
                "expected 0 (no retry), -1 (without end) or a number of retries up to 2147483647",
            ),
        }
    }
}

/// Yes or no.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Flag(pub bool);

impl FromStr for Flag {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match clean(text).to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Ok(Self(true)),
            "false" | "no" | "off" | "0" => Ok(Self(false)),
            _ => Err("expected true or false".to_owned()),
        }
    }
}

/// One of the variants of an enum with `#[serde(rename_all = "kebab-case")]`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Choice<T>(pub T);

impl<T: DeserializeOwned> FromStr for Choice<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = clean(text).to_lowercase().replace(['_', ' '], "-");
        T::deserialize(StrDeserializer::<de::value::Error>::new(&word))
            .map(Self)
            .map_err(|error| {
                let error = error.to_string();
                error
                    .rfind("expected")
                    .map_or(error.clone(), |at| error[at..].replace('`', ""))
            })
    }
}

/// A name or a path. It keeps its case.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Name(pub String);

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = clean(text);
        if name.contains(|character: char| {
            character.is_control() || character == char::REPLACEMENT_CHARACTER
        }) {
            return Err("expected UTF-8 text without control characters".to_owned());
        }
        Ok(Self(name.to_owned()))
    }
}

/// Where a server listens: `127.0.0.1:8090` or `localhost:8090`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address(pub SocketAddr);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // IPv4 sorts first, which is where `localhost` is looked for under Compose too.
        (clean(text)
            .to_socket_addrs()
            .ok()
            .and_then(Iterator::min)
            .map(Self))
        .ok_or_else(|| "expected an address and a port, such as 127.0.0.1:8090".to_owned())
    }
}

/// An `http://` URL.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HttpUrl(pub url::Url);

impl FromStr for HttpUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        (url::Url::parse(clean(text))
            .ok()
            .filter(|url| url.scheme() == "http")
            .map(Self))
        .ok_or_else(|| "expected an http:// URL, such as http://127.0.0.1:8090/service".to_owned())
    }
}

/// Any scalar as its text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Scalar(pub String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Parsed(PhantomData)).map(Self)
    }
}

/// Parses inside the visitor, so that a format with positions can point at the value.
pub struct Parsed<T>(pub PhantomData<T>);

impl<T: FromStr<Err: fmt::Display>> de::Visitor<'_> for Parsed<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a text, a number or a boolean")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<T, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<T, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<T, E> {
        self.visit_str(&value.to_string())
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<T, E> {
        // Debug keeps the point: 60.000 must not pass for the whole number 60.
        self.visit_str(&format!("{value:?}"))
    }
}

/// Implements `Deserialize` through `FromStr`. The type's generics go in the brackets.
#[macro_export]
macro_rules! deserialize_from_str {
    ($([$($generics:tt)*] $type:ty),+ $(,)?) => {$(
        impl<'de, $($generics)*> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any($crate::Parsed(std::marker::PhantomData))
            }
        }
    )+};
}

deserialize_from_str! {
    [const MIN: u64, const MAX: u64] Count<MIN, MAX>,
    [const MIN: u64] Millis<MIN>,
    [T: DeserializeOwned] Choice<T>,
    [] Delays, [] Percent, [] Rate, [] Retries, [] Flag, [] Name, [] Address, [] HttpUrl,
}

/// A variable that lists names, separated by commas.
#[derive(Debug, Clone, Default, PartialEq, serde::Deserialize)]
#[serde(from = "String")]
pub struct Names(pub Vec<String>);

impl From<String> for Names {
    fn from(text: String) -> Self {
        let names = text
            .split(',')
            .map(|name| clean(name).trim_matches(['"', '\'']));
        let names = names.filter(|name| !name.is_empty());
        Self(names.map(str::to_owned).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_minute_in_every_spelling() {
        for text in [
            "60000",
            " 60000\r",
            "\"60000\"",
            "'60s'",
            "60 S",
            "1min",
            "1M",
            "60_000",
            "60000 # 1 min",
            "\"1m\" # x",
            "\u{feff}60000",
        ] {
            assert_eq!(
                text.parse::<Millis>(),
                Ok(Millis(Duration::from_secs(60))),
                "{text:?}"
            );
        }
    }

    #[test]
    fn unclear_values_are_refused() {
        for text in [
            "60,000",
            "60.000",
            "-1",
            "1e3",
            "60 000",
            "25h",
            "99999999999999999999",
        ] {
            assert!(text.parse::<Millis>().is_err(), "{text:?}");
        }
        assert_eq!(
            "0.75".parse::<Percent>(),
            Err("unclear: write 75% or 0.75%".to_owned())
        );
        assert_eq!(
            "1.000".parse::<Rate>(),
            Err("unclear: write 1 or 1000".to_owned())
        );
        for text in ["NaN", "inf", "-1", "1,5"] {
            assert!(
                text.parse::<Percent>().is_err() && text.parse::<Rate>().is_err(),
                "{text:?}"
            );
        }
    }

    #[test]
    fn percentages_flags_and_names() {
        assert_eq!(
            ["75", "75%", "'75 %'"].map(|text| text.parse()),
            [const { Ok(Percent(75.0)) }; 3]
        );
        assert_eq!(
            ["\"True\"", "OFF\r"].map(|text| text.parse()),
            [Ok(Flag(true)), Ok(Flag(false))]
        );
        assert_eq!("\"My-Group\"\r".parse(), Ok(Name("My-Group".to_owned())));
    }

    #[test]
    fn n_retries_are_n_plus_one_calls() {
        let calls = ["0", "20", "'-1'"].map(|text| {
            let retries: Retries = text.parse().unwrap();
            (1..1000).find(|&attempt| !retries.are_left_after(attempt))
        });
        assert_eq!(calls, [Some(1), Some(21), None]);
        assert!("-2".parse::<Retries>().is_err());
    }

    #[test]
    fn a_choice_ignores_case_and_lists_what_is_allowed() {
        #[derive(Debug, PartialEq, serde::Deserialize)]
        #[serde(rename_all = "kebab-case")]
        enum Mode {
            Auto,
            StoreAfter,
        }
        assert_eq!("Store_After\r".parse(), Ok(Choice(Mode::StoreAfter)));
        assert_eq!(
            "later".parse::<Choice<Mode>>(),
            Err("expected auto or store-after".to_owned())
        );
    }

    proptest::proptest! {
        #[test]
        fn no_text_makes_a_parser_panic_or_leave_its_bounds(text in "[0-9a-z\"'“”#%._ \r-]{0,24}|\\PC*") {
            assert!(text.parse::<Millis<5>>().ok().is_none_or(|time| time.0.as_millis() >= 5));
            assert!(text.parse::<Percent>().ok().is_none_or(|percent| (0.0..=100.0).contains(&percent.0)));
            assert!(text.parse::<Rate>().ok().is_none_or(|rate| rate.0 > 0.0));
        }
    }
}
