//! The list of the lessons, which the command, the page and the tests go by.

mod experiments;

pub use experiments::Experiment;

/// Gives the macro `$then` the lessons, in the order that they are taught. It is a macro so that
/// `retry-lab` can link each crate, while the page links none.
///
/// A line is `crate: its Compose service, its title on the page, the names of its groups`.
/// A lesson under a Compose profile ends with its function that names each mode's group.
#[macro_export]
macro_rules! with_lessons {
    ($then:ident) => {
        $then! {
            consumer_no_retry: "no-retry-consumer", "No retry", "no-retriable-consumer-group";
            consumer_limited: "limited-retries-consumer", "Limited retries", "limited-retriable-consumer-group";
            consumer_infinite: "infinite-retries-consumer", "Infinite retries", "infinite-retriable-consumer-group";
            consumer_poll_violation: "max-poll-internal-raising-consumer", "Poll violation", "max-poll-internal-raising-consumer-group";
            consumer_rebalance: "rebalance-consumer", "Rebalance", "rebalance-none-group rebalance-owned-partitions-group rebalance-epoch-group", default_group;
            consumer_offsets: "offsets-consumer", "Offsets", "offsets-auto-group offsets-store-after-group offsets-commit-each-group offsets-off-by-one-group offsets-file-group", default_group;
            consumer_retry_topics: "retry-topics-consumer", "Retry topics", "retry-topics-group", default_group;
            consumer_share: "share-consumer", "Share group", "share-group", default_group;
            consumer_resilient: "resilient-consumer", "Resilient", "resilient-consumer-group";
        }
    };
}

#[derive(Debug)]
pub struct Lesson {
    library: &'static str,
    /// Its name under Compose.
    pub service: &'static str,
    pub title: &'static str,
    /// Separated by blanks.
    groups: &'static str,
    /// Whether Compose starts it only under a profile, which is named as its anchor.
    pub has_profile: bool,
}

macro_rules! as_data {
    ($($library:ident: $service:literal, $title:literal, $groups:literal $(, $profile:ident)?;)+) => {
        &[$(Lesson { library: stringify!($library), service: $service, title: $title, groups: $groups, has_profile: !stringify!($($profile)?).is_empty() }),+]
    };
}

pub const LESSONS: &[Lesson] = with_lessons!(as_data);

impl Lesson {
    pub fn groups(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.groups.split(' ')
    }

    /// Its section of `docs/lessons.md`.
    pub fn anchor(&self) -> String {
        self.library.replace("consumer_", "").replace('_', "-")
    }
}

/// The place of a group's lesson in [`LESSONS`]. Other groups come after all lessons.
pub fn rank(group: &str) -> usize {
    let is_its = |lesson: &Lesson| lesson.groups().any(|name| name == group);
    LESSONS.iter().position(is_its).unwrap_or(LESSONS.len())
}

/// The lesson that gives its group this name.
pub fn of(group: &str) -> Option<&'static Lesson> {
    LESSONS.get(rank(group))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_lessons_own_group_has_its_title() {
        let groups = [
            "offsets-file-group",
            "offsets-backup-group",
            "resilient-consumer-group-2-group",
        ];
        let titles = groups.map(|group| super::of(group).map(|lesson| lesson.title));
        assert_eq!(titles, [Some("Offsets"), None, None]);
    }
}
