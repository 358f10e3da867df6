//! Puts the user's own program through the trials, and says what each has shown of it.

mod clients;
mod examiner;
mod explore;
mod grade;
mod judge;
mod last_words;
mod leftovers;
mod losses;
mod poll_interval;
mod series;
mod surroundings;
mod suspicion;
mod wiring;

pub use explore::{EXPLORE, Exploration};
pub use grade::{Finding, Grade, TrialResult};
pub use judge::Concern;
pub use series::{Series, USUAL_POLL_INTERVAL};
pub use surroundings::check_surroundings;
