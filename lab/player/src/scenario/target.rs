//! The process that a step is about.

use std::fmt;
use std::str::FromStr;

use settings::clean;

use crate::stack::{MOCK, PRODUCER};

/// The producer of a `produce` step. No file can name it, for the dot.
pub(crate) const BURST: &str = "producer.burst";

/// `producer`, `mock-service`, or any other word for a member of the group.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target(pub String);

impl Target {
    pub fn is_member(&self) -> bool {
        ![PRODUCER, BURST, MOCK].contains(&self.0.as_str())
    }
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = clean(text).to_lowercase();
        // It names a log file and a folder.
        let is_plain = |it: char| it.is_ascii_alphanumeric() || it == '-';
        if !(1..=40).contains(&name.len()) || !name.chars().all(is_plain) {
            return Err("expected producer, mock-service, or a member's name of up to 40 letters, digits and dashes".to_owned());
        }
        let is_near = |it: &&str| (1..=2).contains(&strsim::damerau_levenshtein(it, &name));
        match [PRODUCER, MOCK].into_iter().find(is_near) {
            Some(service) => Err(format!(
                "{name} would be a member of the group; the nearest service is {service}"
            )),
            None => Ok(Self(name)),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

settings::deserialize_from_str!([] Target);
