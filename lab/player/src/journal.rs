//! The compact timeline of a run: the steps, and the members' log lines that tell the story.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cluster::lock;
use serde_json::{Map, Value};
use settings::printable;

use crate::scenario::Target;

/// Warnings and errors are told, except these; and of the other lines only these.
const ROUTINE_WARNINGS: [&str; 4] = ["advice", "waiting", "poll_budget", "ignored_variable"];
const TELLING_NOTES: [&str; 3] = ["assigned", "breaker_closed", "dead_lettered"];
const TELLING_FIELDS: &str =
    "partitions partition offset attempt delivery from to round key older newer error";
const MOST_ENTRIES: usize = 500;

#[derive(Debug, Clone)]
pub struct Entry {
    at: Duration,
    /// `None` for a step.
    pub member: Option<Target>,
    pub text: String,
    /// How often the member logged this event before the next step.
    times: u64,
    event: String,
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let member = String::from_iter(self.member.iter().map(|it| format!("  {it}: ")));
        write!(f, "{:7.1}s  {member}{}", self.at.as_secs_f64(), self.text)?;
        match self.times {
            1 => Ok(()),
            times => write!(f, " (×{times})"),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Journal(Arc<Mutex<Pages>>);

struct Pages {
    started: Instant,
    /// The library names a partition with its topic, and the topic's unique name says nothing.
    topic_prefix: String,
    entries: Vec<Entry>,
    logged_since_step: BTreeSet<(Target, String)>,
    listening_on: Option<String>,
    last_error: Option<String>,
}

impl Journal {
    pub(crate) fn new(topic: &str) -> Self {
        let pages = Pages {
            started: Instant::now(),
            topic_prefix: format!("{topic}-"),
            entries: Vec::new(),
            logged_since_step: BTreeSet::new(),
            listening_on: None,
            last_error: None,
        };
        Self(Arc::new(Mutex::new(pages)))
    }

    pub(crate) fn step(&self, text: &str) {
        let mut pages = lock(&self.0);
        pages.logged_since_step.clear();
        pages.add(None, "", text);
    }

    pub(crate) fn exited(&self, target: &Target, how: &str) {
        lock(&self.0).add(Some(target), "exit", how);
    }

    /// Takes a line of one of the stack's own services.
    pub(crate) fn read(&self, target: &Target, line: &str) {
        let Ok(fields) = serde_json::from_str::<Map<String, Value>>(line) else {
            return;
        };
        let text = |name: &str| fields.get(name).and_then(Value::as_str).unwrap_or_default();
        let (event, message) = (text("event"), text("message"));
        let mut pages = lock(&self.0);
        let logged = (target.clone(), event.to_owned());
        pages.logged_since_step.insert(logged);
        match event {
            "listening" if !target.is_member() => {
                pages.listening_on = Some(text("address").to_owned())
            }
            "bad_setting" | "fatal" => pages.last_error = Some(message.to_owned()),
            _ => {}
        }
        let is_telling = if matches!(text("level"), "WARN" | "ERROR") {
            !ROUTINE_WARNINGS.contains(&event)
        } else {
            TELLING_NOTES.contains(&event)
        };
        if target.is_member() && is_telling {
            let shown = |name| Some(format!(" {name}={}", fields.get(name)?).replace('"', ""));
            let shown: String = TELLING_FIELDS.split(' ').filter_map(shown).collect();
            pages.add(Some(target), event, format!("{message} {shown}").trim_end());
        }
    }

    pub(crate) fn has_logged(&self, target: &Target, event: &str) -> bool {
        let wanted = (target.clone(), event.to_owned());
        lock(&self.0).logged_since_step.contains(&wanted)
    }

    pub(crate) fn nearest_event(&self, target: &Target, event: &str) -> Option<String> {
        let logged = &lock(&self.0).logged_since_step;
        let own = logged.iter().filter(|(by, _)| by == target);
        settings::nearest(event, own.map(|(_, event)| event.as_str())).map(String::from)
    }

    pub(crate) fn take_listening_address(&self) -> Option<String> {
        lock(&self.0).listening_on.take()
    }

    /// Why a service last gave up.
    pub(crate) fn last_error(&self) -> Option<String> {
        lock(&self.0).last_error.clone()
    }

    pub(crate) fn last(&self) -> String {
        let last = lock(&self.0).entries.last().map(|it| it.text.clone());
        last.unwrap_or_default()
    }

    pub(crate) fn entries(&self) -> Vec<Entry> {
        lock(&self.0).entries.clone()
    }
}

impl Pages {
    fn add(&mut self, member: Option<&Target>, event: &str, text: &str) {
        let text = &text.replace(&self.topic_prefix, "");
        let is_full = self.entries.len() >= MOST_ENTRIES;
        let mut since_step = (self.entries.iter_mut().rev()).take_while(|it| it.member.is_some());
        // Another assignment is news; anything else that repeats is only counted.
        match since_step.find(|entry| {
            entry.member.as_ref() == member
                && entry.event == event
                && (event != "assigned" || entry.text == *text)
        }) {
            Some(entry) => entry.times += 1,
            None if is_full => {}
            None => self.entries.push(Entry {
                at: self.started.elapsed(),
                member: member.cloned(),
                text: printable(text),
                times: 1,
                event: event.to_owned(),
            }),
        }
    }
}
