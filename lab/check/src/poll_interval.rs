//! Whether a fault that is made for our poll interval has outlasted the program's.

use std::time::Duration;

use broker::Joined;
use player::scenario::Timing;
use player::subject::Subject;
use settings::Short;

use crate::clients::{Client, PollInterval};
use crate::suspicion::Suspicion;

/// How the program came by our poll interval, if it did.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Told {
    /// By `{poll_interval_ms}`, or the user has named it with `--poll-interval`.
    Certainly,
    /// It was written for our variables, and may or may not read that one.
    ByVariable,
    No,
}

impl Told {
    pub(crate) fn new(subject: &Subject, is_given: bool) -> Self {
        if is_given || subject.uses("poll_interval_ms") {
            Self::Certainly
        } else if subject.sample.is_the_users {
            Self::No
        } else {
            Self::ByVariable
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Interval {
    Known(Duration),
    /// The client has none.
    Endless,
    Unknown,
}

impl Interval {
    pub(crate) fn of(
        joined: Option<&Joined>,
        client: Option<&Client>,
        told: Told,
        ours: Timing,
    ) -> Self {
        let sent = joined.map(|it| it.rebalance_timeout);
        // A client that sends its session in that place would not show two lengths of ours.
        let has_taken_ours = joined.is_some_and(|it| {
            it.rebalance_timeout == ours.poll_interval && it.session != Some(it.rebalance_timeout)
        });
        match (client.map(|it| it.poll_interval), sent) {
            (Some(PollInterval::None), _) => Self::Endless,
            (Some(PollInterval::Sent), Some(sent)) => Self::Known(sent),
            // What a strange client sends may be its interval, and then counts over the user's word.
            (None, Some(sent)) if told != Told::No && sent > ours.poll_interval => {
                Self::Known(sent)
            }
            (None, _) if told == Told::ByVariable && has_taken_ours => {
                Self::Known(ours.poll_interval)
            }
            _ if told == Told::Certainly => Self::Known(ours.poll_interval),
            _ => Self::Unknown,
        }
    }

    /// Why a trial that outlasts `ours` may not have outlasted this.
    pub(crate) fn doubt(self, ours: Duration) -> Option<Suspicion> {
        match self {
            Self::Known(own) if own > ours => {
                let (own, ours) = (Short(own), Short(ours));
                Some(Suspicion::new("not-exercised/poll-interval").with(format!(
                    "It joined with {own}, and the trial is made for {ours}. Give it {{poll_interval_ms}}, or add --poll-interval {own}."
                )))
            }
            Self::Known(_) | Self::Endless => None,
            Self::Unknown => Some(Suspicion::new("not-exercised/unseen-poll-interval")),
        }
    }
}
