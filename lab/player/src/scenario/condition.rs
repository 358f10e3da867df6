//! What a step waits for, and what a count is expected to be.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use settings::Short;
use settings::{Count, Millis, clean};

use super::counts::Measure;
use super::target::Target;

/// A range of counts: `0`, `>= 1`, `1 to 5`, `any`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bound {
    least: u64,
    most: u64,
}

impl Bound {
    pub const ZERO: Self = Self { least: 0, most: 0 };

    /// A count that was not observed meets no bound but `any`.
    pub fn admits(self, count: Option<u64>) -> bool {
        let range = self.least..=self.most;
        count.map_or(range == (0..=u64::MAX), |count| range.contains(&count))
    }
}

impl FromStr for Bound {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = clean(text).to_lowercase();
        let number = |text: &str| text.parse::<Count>().ok().map(|count| count.0);
        let rest = text.trim_start_matches(['<', '>', '=']);
        let operator = &text[..text.len() - rest.len()];
        let range = || match (operator, rest.split_once(" to ")) {
            ("", None) if rest == "any" => Some((0, u64::MAX)),
            ("", Some((least, most))) => Some((number(least)?, number(most)?)),
            ("" | "=" | "==", None) => Some((number(rest)?, number(rest)?)),
            (">=", None) => Some((number(rest)?, u64::MAX)),
            (">", None) => Some((number(rest)?.checked_add(1)?, u64::MAX)),
            ("<=", None) => Some((0, number(rest)?)),
            ("<", None) => Some((0, number(rest)?.checked_sub(1)?)),
            _ => None,
        };
        match range() {
            Some((least, most)) if least <= most => Ok(Self { least, most }),
            _ => Err(format!(
                "{text:?} is no count: expected one like 0, \">= 1\", \"1 to 5\" or \"any\""
            )),
        }
    }
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.least, self.most) {
            (0, u64::MAX) => write!(f, "any"),
            (least, u64::MAX) => write!(f, ">= {least}"),
            (least, most) if least == most => write!(f, "{least}"),
            (0, most) => write!(f, "<= {most}"),
            (least, most) => write!(f, "{least} to {most}"),
        }
    }
}

/// A duration that must have its unit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Time(pub Duration);

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match clean(text).replace('_', "").parse::<f64>() {
            // In a timeline a bare 5 reads like seconds, and in a variable like milliseconds.
            Ok(number) if number != 0.0 => {
                Err(format!("unclear: write \"{number}s\" or \"{number}ms\""))
            }
            _ => text.parse::<Millis>().map(|time| Self(time.0)),
        }
    }
}

/// Holds when any of its tests does: `evictions >= 2 or done`.
#[derive(Debug, Clone, PartialEq)]
pub struct Condition(pub Vec<Test>);

#[derive(Debug, Clone, PartialEq)]
pub enum Test {
    /// The step has waited this long.
    Elapsed(Duration),
    /// The producer has ended, and the group has committed every record.
    Done,
    Count(Measure, Bound),
    /// The count is higher than at the step's first sample.
    Rises(Measure),
    /// The process has logged this event since the last step that was no wait.
    Logs(Target, String),
    Exits(Target),
    /// The step has waited this long, and the broker does not show the group's members.
    Unobserved(Duration),
    /// The group is not in a rebalance, as far as the broker shows.
    Stable,
    /// For this long of the step, no more records have been finished.
    Idle(Duration),
}

impl Condition {
    pub(super) fn targets(&self) -> impl Iterator<Item = &Target> {
        self.0.iter().filter_map(|test| match test {
            Test::Logs(target, _) | Test::Exits(target) => Some(target),
            _ => None,
        })
    }

    /// The time after which it holds whatever happens.
    pub fn time_limit(&self) -> Option<Duration> {
        let times = self.0.iter().filter_map(|test| match test {
            Test::Elapsed(time) => Some(*time),
            _ => None,
        });
        times.min()
    }
}

impl FromStr for Condition {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = clean(text).to_lowercase();
        let text = Vec::from_iter(text.split_whitespace()).join(" ");
        let tests: Result<_, _> = text.split(" or ").map(str::parse).collect();
        tests.map(Self)
    }
}

impl FromStr for Test {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let words: Vec<&str> = text.split(' ').collect();
        match (words.as_slice(), text.find(['<', '>', '='])) {
            (["done"], _) => Ok(Self::Done),
            (["stable"], _) => Ok(Self::Stable),
            ([time @ .., "idle"], _) => Ok(Self::Idle(time.join(" ").parse::<Time>()?.0)),
            ([target, "exits"], _) => Ok(Self::Exits(target.parse()?)),
            ([target, "logs", event], _) => Ok(Self::Logs(target.parse()?, (*event).to_owned())),
            ([measure, "rises"], _) => Ok(Self::Rises(measure.parse()?)),
            ([time @ .., "unobserved"], _) => {
                Ok(Self::Unobserved(time.join(" ").parse::<Time>()?.0))
            }
            (_, Some(at)) => Ok(Self::Count(text[..at].parse()?, text[at..].parse()?)),
            _ if text.starts_with(|first: char| first.is_ascii_digit()) => {
                Ok(Self::Elapsed(text.parse::<Time>()?.0))
            }
            _ => Err(format!(
                "cannot wait for {text:?}: expected one like \"2s\", \"done\", \"delivered >= 10\", \"a logs assigned\" or \"a exits\""
            )),
        }
    }
}

impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tests = self.0.iter().map(|test| match test {
            Test::Elapsed(time) => Short(*time).to_string(),
            Test::Done => "done".to_owned(),
            Test::Stable => "stable".to_owned(),
            Test::Idle(time) => format!("{} idle", Short(*time)),
            Test::Unobserved(time) => format!("{} unobserved", Short(*time)),
            Test::Count(measure, bound) if bound.least == bound.most => {
                format!("{measure} = {bound}")
            }
            Test::Count(measure, bound) => format!("{measure} {bound}"),
            Test::Rises(measure) => format!("{measure} rises"),
            Test::Logs(target, event) => format!("{target} logs {event}"),
            Test::Exits(target) => format!("{target} exits"),
        });
        write!(f, "\"{}\"", tests.collect::<Vec<_>>().join(" or "))
    }
}

settings::deserialize_from_str!([] Condition, [] Bound, [] Time);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_admits_its_counts_and_never_an_unobserved_one() {
        for (text, admitted) in [
            ("2", "2"),
            (">= 3", "34"),
            (">3", "4"),
            ("< 2", "01"),
            ("<=0", "0"),
            ("1 TO 3", "123"),
            ("Any", "01234"),
        ] {
            let bound: Bound = text.parse().unwrap();
            let counts: String = (0..5)
                .filter(|&count| bound.admits(Some(count)))
                .map(|count| count.to_string())
                .collect();
            assert_eq!(counts, admitted, "{text}");
            assert_eq!(bound.admits(None), text == "Any");
        }
        for text in ["", ">=", "< 0", "3 to 1", "=> 1", "1.5", "-1"] {
            assert!(text.parse::<Bound>().is_err(), "{text}");
        }
    }

    #[test]
    fn conditions_are_read_in_any_case_and_spacing() {
        let condition: Condition =
            "Dead-Lettered>=2  OR done or 1 min or B logs assigned or Calls Rises or 2 s unobserved"
                .parse()
                .unwrap();
        assert_eq!(
            condition.to_string(),
            "\"dead_lettered >= 2 or done or 60s or b logs assigned or calls rises or 2s unobserved\""
        );
        assert_eq!(
            "5".parse::<Condition>(),
            Err("unclear: write \"5s\" or \"5ms\"".to_owned())
        );
        assert!(
            "delivred > 1"
                .parse::<Condition>()
                .unwrap_err()
                .ends_with("the nearest is delivered")
        );
    }
}
