#![doc = include_str!("../README.md")]
#![warn(missing_docs)]

mod block;
mod builder;
mod client;
mod consumer;
mod dead_letter;
mod engine;
mod error;
mod failure;
mod handle;
mod handler;
mod kafka;
#[cfg(any(test, feature = "testing"))]
mod memory;
mod policy;
mod poller;
mod record;
mod runner;
mod settings;
mod shared;
#[cfg(test)]
mod simulation;
mod telemetry;
#[cfg(any(test, feature = "testing"))]
pub mod testing;

/// The client that this crate is built on, for its `ClientConfig`.
pub use rdkafka;

pub use crate::builder::Builder;
pub use crate::consumer::Consumer;
pub use crate::error::Error;
pub use crate::failure::Failure;
pub use crate::handle::{Handle, State, Unfinished};
pub use crate::handler::{BatchResult, Batches, Handler};
pub use crate::policy::Ordering;
pub use crate::record::{Header, Record};
