//! Which lesson a group belongs to, by the name that the lesson gives it.

#[derive(Debug)]
pub(crate) struct Lesson {
    group_prefix: &'static str,
    pub(crate) title: &'static str,
    /// In `docs/lessons.md`.
    pub(crate) anchor: &'static str,
}

const fn lesson(group_prefix: &'static str, title: &'static str, anchor: &'static str) -> Lesson {
    Lesson {
        group_prefix,
        title,
        anchor,
    }
}

/// In the order that they are taught.
pub(crate) const LESSONS: [Lesson; 7] = [
    lesson("no-retriable-consumer-group", "No retry", "no-retry"),
    lesson(
        "limited-retriable-consumer-group",
        "Limited retries",
        "limited",
    ),
    lesson(
        "infinite-retriable-consumer-group",
        "Infinite retries",
        "infinite",
    ),
    lesson(
        "max-poll-internal-raising-consumer-group",
        "Poll violation",
        "poll-violation",
    ),
    lesson("rebalance-", "Rebalance", "rebalance"),
    lesson("offsets-", "Offsets", "offsets"),
    lesson("resilient-consumer-group", "Resilient", "resilient"),
];

/// Other groups come after all lessons.
pub(crate) fn rank(group: &str) -> usize {
    LESSONS
        .iter()
        .take_while(|lesson| !(group.starts_with(lesson.group_prefix) && group.ends_with("-group")))
        .count()
}

pub(crate) fn of(group: &str) -> Option<&'static Lesson> {
    LESSONS.get(rank(group))
}
