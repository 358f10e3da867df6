#![doc = include_str!("../README.md")]
#![warn(missing_docs)]

mod consumer;
mod dead_letter;
mod engine;
mod error;
mod failure;
mod native;
mod poller;
mod record;
mod runner;
mod settings;
mod shared;
mod telemetry;

/// The client that this crate is built on, for its `ClientConfig`.
pub use rdkafka;

pub use crate::consumer::{Builder, Consumer};
pub use crate::error::Error;
pub use crate::failure::Failure;
pub use crate::record::{Header, Record};
pub use crate::settings::Ordering;
