//! Each mode is a preset of two real properties, which the user may also set directly.

use common::kafka::{ConsumerSettings, set_default};
use common::settings::{BadSetting, Choice, Count, Env, Name};
use serde::Deserialize;
use tracing::info;

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Mode {
    Auto,
    StoreAfter,
    CommitEach,
    OffByOne,
    File,
}

impl Mode {
    /// The default group, `enable.auto.offset.store` and `enable.auto.commit`.
    fn preset(self) -> (&'static str, bool, bool) {
        match self {
            Self::Auto => ("offsets-auto-group", true, true),
            Self::StoreAfter => ("offsets-store-after-group", false, true),
            Self::CommitEach => ("offsets-commit-each-group", false, false),
            Self::OffByOne => ("offsets-off-by-one-group", false, false),
            Self::File => ("offsets-file-group", false, true),
        }
    }
}

#[derive(Deserialize)]
struct Variables {
    offset_mode: Choice<Mode>,
    crash_after_records: Option<Count>,
    kafka_offset_store_path: Name,
}

/// Each mode has a group of its own, so that one experiment does not start at another's commits.
pub fn default_group(env: &Env) -> Result<&'static str, BadSetting> {
    Ok(env.read::<Variables>()?.offset_mode.0.preset().0)
}

pub(crate) struct Lesson {
    /// With the mode's group, unless the user named one.
    pub(crate) env: Env,
    pub(crate) settings: ConsumerSettings,
    pub(crate) mode: Mode,
    pub(crate) auto_store: bool,
    pub(crate) auto_commit: bool,
    pub(crate) crash_after_records: Option<u64>,
    pub(crate) store_path: String,
}

impl Lesson {
    pub(crate) fn read(env: &Env) -> Result<Self, BadSetting> {
        let variables: Variables = env.read()?;
        let mode = variables.offset_mode.0;
        let (group, auto_store, auto_commit) = mode.preset();
        let env = env.or("KAFKA_GROUP_ID", group);
        let mut settings = ConsumerSettings::read_with_any_offset_handling(&env)?;
        let config = &mut settings.config;
        set_default(config, "enable.auto.offset.store", auto_store);
        set_default(config, "enable.auto.commit", auto_commit);
        // To librdkafka 0 means never, and to the other lessons as often as can be.
        set_default(
            config,
            "auto.commit.interval.ms",
            settings.commit_interval.as_millis().max(10),
        );
        let interval_ms = config
            .get("auto.commit.interval.ms")
            .and_then(|value| value.parse().ok())
            .unwrap_or_default();
        settings.commit_interval = std::time::Duration::from_millis(interval_ms);
        let auto_store = config.get("enable.auto.offset.store") == Some("true");
        let auto_commit = config.get("enable.auto.commit") == Some("true");

        if mode == Mode::File && !auto_commit {
            return Err(env.refuse(
                "KAFKA_ENABLE_AUTO_COMMIT",
                "expected true: only librdkafka's timer writes the offset files",
            ));
        }
        if mode != Mode::File
            && config
                .get("offset.store.method")
                .is_some_and(|method| !method.eq_ignore_ascii_case("broker"))
        {
            return Err(env.refuse(
                "KAFKA_OFFSET_STORE_METHOD",
                "a member of a group cannot use offset files: set OFFSET_MODE=file",
            ));
        }
        if mode != Mode::File {
            // Or librdkafka warns that it is deprecated.
            config.remove("offset.store.sync.interval.ms");
        }
        info!(
            event = "offset_properties",
            "enable.auto.offset.store={auto_store} enable.auto.commit={auto_commit} auto.commit.interval.ms={interval_ms}"
        );
        let crash_after_records = variables
            .crash_after_records
            .map(|count| count.0)
            .filter(|&count| count > 0);
        Ok(Self {
            env,
            settings,
            mode,
            auto_store,
            auto_commit,
            crash_after_records,
            store_path: variables.kafka_offset_store_path.0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_property_set_directly_wins_over_the_preset() {
        let read = |variables: &[(&str, &str)]| {
            let lesson =
                Lesson::read(&Env::new(crate::DEFAULTS, variables.iter().copied())).unwrap();
            (lesson.auto_store, lesson.auto_commit)
        };
        assert_eq!(read(&[]), (true, true));
        assert_eq!(
            read(&[("KAFKA_ENABLE_AUTO_OFFSET_STORE", "False")]),
            (false, true)
        );
        assert_eq!(
            read(&[
                ("OFFSET_MODE", "commit-each"),
                ("KAFKA_ENABLE_AUTO_COMMIT", "true")
            ]),
            (false, true)
        );
    }
}
