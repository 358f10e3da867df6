//! Settings from the environment.
//!
//! A service declares its variables in [`Defaults`], and reads them into a struct whose fields are
//! the variables' names in lower case, with the forgiving types of this crate.

pub mod pasted;
mod secrets;
mod shown;
pub mod text;
mod values;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;

use serde::de::DeserializeOwned;

pub use secrets::{is_secret, line_without_secret, without_secret};
pub use shown::{Short, printable};
#[doc(hidden)]
pub use values::Parsed;
pub use values::{
    Address, Choice, Count, Delays, Flag, HttpUrl, Millis, Name, Names, Percent, Rate, Retries,
    Scalar, clean,
};

/// Every variable that a service takes, with its default (`""` for none). A later list wins.
pub type Defaults = &'static [&'static [(&'static str, &'static str)]];

/// A setting that ends the start. It names the variable, the value and what is allowed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadSetting(pub String);

/// The variables of a process over the defaults of its service.
#[derive(Clone)]
pub struct Env {
    declared: BTreeMap<&'static str, &'static str>,
    given: BTreeMap<String, String>,
}

impl Env {
    pub fn new<K: Into<String>, V: Into<String>>(
        defaults: Defaults,
        variables: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        let mut given: BTreeMap<String, String> = variables
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .filter(|(name, value)| {
                !value.is_empty() && (is_secret(name) || !clean(value).is_empty())
            })
            .collect();
        if let Some(servers) = given.remove("KAFKA_BOOTSTRAP_SERVERS") {
            given
                .entry("KAFKA_BOOTSTRAP_SERVER".to_owned())
                .or_insert(servers);
        }
        Self {
            declared: defaults.iter().copied().flatten().copied().collect(),
            given,
        }
    }

    /// Bytes that are not UTF-8 become U+FFFD, which is refused only where it is read.
    pub fn from_process(defaults: Defaults) -> Self {
        let text = |os: std::ffi::OsString| os.to_string_lossy().into_owned();
        Self::new(
            defaults,
            std::env::vars_os().map(|(name, value)| (text(name), text(value))),
        )
    }

    /// Reads the variables that `T` has fields for.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T, BadSetting> {
        // envy's errors do not all name their variable, but it stops at the one that it cannot read.
        let last_read = Cell::new("");
        let pairs = self
            .effective()
            .into_iter()
            // envy ignores case, and would take a shell's `concurrency` for ours.
            .filter(|(name, _)| !name.contains(char::is_lowercase))
            .inspect(|(name, _)| last_read.set(name))
            .map(|(name, value)| (name.to_owned(), value.to_owned()));
        envy::from_iter(pairs).map_err(|error| match error {
            envy::Error::MissingValue(field) => {
                BadSetting(format!("{} must be set", field.to_uppercase()))
            }
            envy::Error::Custom(reason) => self.refuse(last_read.get(), reason),
        })
    }

    /// The error for a variable whose value cannot be used.
    pub fn refuse(&self, name: &str, reason: impl fmt::Display) -> BadSetting {
        let value = self.effective().get(name).copied().unwrap_or_default();
        BadSetting(format!(
            "{name}={:?}: {reason}",
            without_secret(name, value)
        ))
    }

    /// Whether the user set `name`, rather than leaving it to its default.
    pub fn is_given(&self, name: &str) -> bool {
        self.given.contains_key(name)
    }

    /// The same variables with one more default, for a default that depends on another setting.
    pub fn or(&self, name: &str, value: impl Into<String>) -> Self {
        let mut env = self.clone();
        env.given
            .entry(name.to_owned())
            .or_insert_with(|| value.into());
        env
    }

    /// Whether `name` is one of the service's own variables.
    pub fn declares(&self, name: &str) -> bool {
        self.declared.contains_key(name)
    }

    /// Every variable that has a value, given or by default.
    pub fn effective(&self) -> BTreeMap<&str, &str> {
        let defaults = self.declared.iter().filter(|(_, value)| !value.is_empty());
        let given = self
            .given
            .iter()
            .map(|(name, value)| (name.as_str(), value.as_str()));
        defaults
            .map(|(name, value)| (*name, *value))
            .chain(given)
            .collect()
    }

    /// The effective settings: the declared variables, and those that `is_also_used` picks.
    pub fn show(&self, is_also_used: impl Fn(&str) -> bool) -> String {
        let shown: Vec<String> = (self.effective().into_iter())
            .filter(|(name, _)| self.declares(name) || is_also_used(name))
            .map(|(name, value)| format!("{name}={}", clean(&without_secret(name, value))))
            .collect();
        shown.join(" ")
    }
}

/// The known name that `name` is most likely a misspelling of.
pub fn nearest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    let likeness =
        |candidate: &str| strsim::normalized_damerau_levenshtein(&name, &candidate.to_lowercase());
    known
        .into_iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, serde::Deserialize)]
    struct Sample {
        batch_size: Count<1, 100>,
        wait_ms: Option<Millis>,
    }

    const DEFAULTS: Defaults = &[
        &[("BATCH_SIZE", "1"), ("WAIT_MS", "")],
        &[("BATCH_SIZE", "5")],
    ];

    #[test]
    fn empty_means_unset_and_the_later_default_wins() {
        let env = Env::new(
            DEFAULTS,
            [
                ("BATCH_SIZE", " \r"),
                ("WAIT_MS", "\"\""),
                ("batch_size", "9"),
            ],
        );
        let sample: Sample = env.read().unwrap();
        assert_eq!((sample.batch_size.0, sample.wait_ms.is_none()), (5, true));
    }

    #[test]
    fn an_error_names_the_variable_the_value_and_what_is_allowed() {
        let env = Env::new(
            DEFAULTS,
            [("A", "x"), ("BATCH_SIZE", "0"), ("WAIT_MS", "1")],
        );
        let error = env.read::<Sample>().unwrap_err().to_string();
        assert_eq!(
            error,
            "BATCH_SIZE=\"0\": expected a whole number from 1 to 100"
        );
    }

    #[test]
    fn the_singular_bootstrap_spelling_wins() {
        let plural = ("KAFKA_BOOTSTRAP_SERVERS", "plural:1");
        let both = Env::new(&[], [("KAFKA_BOOTSTRAP_SERVER", "singular:1"), plural]);
        assert_eq!(both.effective()["KAFKA_BOOTSTRAP_SERVER"], "singular:1");
        assert_eq!(
            Env::new(&[], [plural]).effective()["KAFKA_BOOTSTRAP_SERVER"],
            "plural:1"
        );
    }

    #[test]
    fn secrets_are_not_shown() {
        let env = Env::new(
            &[&[("A_URL", ""), ("KAFKA_SASL_PASSWORD", "")]],
            [
                ("A_URL", "http://me:pw@host/x?key=pw"),
                ("KAFKA_SASL_PASSWORD", "pw"),
            ],
        );
        assert_eq!(
            env.show(|_| false),
            "A_URL=http://***@host/*** KAFKA_SASL_PASSWORD=***"
        );
        assert_eq!(
            env.refuse("KAFKA_SASL_PASSWORD", "no").to_string(),
            "KAFKA_SASL_PASSWORD=\"***\": no"
        );
    }
}
