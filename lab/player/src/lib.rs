//! Plays a scenario's timeline against a program, and records what happened.
//!
//! A [`scenario::Reader`] reads the file. A [`Plan`] fits it to a program, which is a consumer of
//! the [`Stack`] or the user's own [`subject::Subject`]. [`play()`] returns the [`Recording`].

pub mod event;
mod harness;
mod journal;
mod observer;
mod plan;
mod play;
mod player;
mod recorder;
mod recording;
pub mod scenario;
mod side_by_side;
mod speed;
mod stack;
mod stage;
mod steps;
pub mod subject;
mod waiting;

pub use harness::{Account, Requests, Sightings};
pub use journal::Entry;
pub use plan::Plan;
pub use play::play;
pub use recorder::MOST_EVENTS;
pub use recording::Recording;
pub use side_by_side::side_by_side;
pub use stack::{FindService, MOCK, PRODUCER, Runnable, Stack, Variables, variables};
