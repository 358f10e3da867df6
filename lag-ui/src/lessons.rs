//! Which lesson a group belongs to, by the name that the lesson gives it.

#[derive(Debug)]
pub(crate) struct Lesson {
    library: &'static str,
    pub(crate) title: &'static str,
    group_prefix: &'static str,
}

macro_rules! lessons {
    ($($library:ident: $service:literal, $title:literal, $prefix:literal $(, $profile:ident)?;)+) => {
        &[$(Lesson { library: stringify!($library), title: $title, group_prefix: $prefix }),+]
    };
}

pub(crate) const LESSONS: &[Lesson] = include!("../../lessons.rs");

impl Lesson {
    /// In `docs/lessons.md`.
    pub(crate) fn anchor(&self) -> String {
        self.library.replace("consumer_", "").replace('_', "-")
    }
}

/// Other groups come after all lessons.
pub(crate) fn rank(group: &str) -> usize {
    let is_its =
        |lesson: &Lesson| group.starts_with(lesson.group_prefix) && group.ends_with("-group");
    LESSONS.iter().position(is_its).unwrap_or(LESSONS.len())
}

pub(crate) fn of(group: &str) -> Option<&'static Lesson> {
    LESSONS.get(rank(group))
}
