//! What the player knows of the demo's services. It starts them as processes, and links none.

use std::collections::BTreeMap;
use std::fmt::Debug;

use rdkafka::ClientConfig;
use settings::{BadSetting, Env};

pub const PRODUCER: &str = "producer";
pub const MOCK: &str = "mock-service";

/// A service's variables by name.
pub type Variables = BTreeMap<String, String>;

pub fn variables<const N: usize>(pairs: [(&str, &str); N]) -> Variables {
    Variables::from(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())))
}

/// The service of that name, or else an error with the nearest name.
pub type FindService = fn(&str) -> Result<&'static dyn Runnable, String>;

pub struct Stack {
    pub producer: &'static dyn Runnable,
    pub mock: &'static dyn Runnable,
    /// Whether any service has that variable.
    pub declares: fn(&str) -> bool,
    /// The topic that the relay makes for a group, once it has met thousands of failing records.
    pub progress_topic: fn(&str) -> String,
}

/// A service that `retry-lab service NAME` runs.
pub trait Runnable: Debug + Sync {
    fn name(&self) -> &'static str;

    /// Its section of docs/lessons.md.
    fn lesson(&self) -> String;

    fn declares(&self, variable: &str) -> bool;

    fn is_consumer(&self) -> bool {
        self.declares("KAFKA_GROUP_ID")
    }

    /// An error that names the nearest variable, if it does not take `variable`.
    fn check_takes(&self, variable: &str) -> Result<(), String>;

    /// What Compose, `up` and a scenario give it, where that is not its default.
    fn demo_variables(&self) -> Variables;

    /// `variables` over its defaults.
    fn env(&self, variables: &Variables) -> Env;

    /// The topics that it moves failed records to, and reads again.
    fn retry_topics(&self, variables: &Variables) -> Result<Vec<String>, BadSetting>;

    /// Why it cannot be played on the embedded broker.
    fn needs_real_kafka(&self) -> Option<&'static str>;

    /// Removes what it has set on the broker for `group`, which outlasts the group. This blocks.
    fn remove_group_settings(&self, config: &ClientConfig, group: &str) -> Result<(), String>;
}
