//! What a lesson needs and does not teach: settings, logging, shutdown, hardening and the service call.
//!
//! Nothing here polls, stores, commits, pauses, seeks or retries. That is each lesson's own loop.

pub mod kafka;
pub mod logging;
mod process;
pub mod service;
pub mod time;

pub use cluster::impl_client_context;
pub use process::{Shutdown, run, run_blocking, shutdown_on_signal};
pub use settings::{self, deserialize_from_str};
