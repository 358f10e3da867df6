//! What every service shares: settings, logging, shutdown, client set-up and the service call.
//!
//! Nothing here decides what happens to a failed record. That is each lesson's own loop.

pub mod attempts;
pub mod kafka;
pub mod logging;
mod process;
pub mod server;
pub mod service;
pub mod settings;
pub mod time;

pub use process::{Shutdown, run, run_blocking, shutdown_on_signal};
