//! What a lesson needs and does not teach: settings, logging, shutdown, client set-up and the service call.
//!
//! Nothing here polls, stores, commits, pauses, seeks or retries. That is each lesson's own loop.

pub mod kafka;
pub mod logging;
#[cfg(feature = "tls")]
mod openssl;
mod process;
#[cfg(feature = "server")]
pub mod server;
pub mod service;
pub mod settings;
pub mod time;

pub use process::{Shutdown, run, run_blocking, shutdown_on_signal};
