//! End-to-end tests: real processes, judged by the audit.
//!
//! They use the broker in `TEST_BOOTSTRAP_SERVER`, or else the embedded one.
#![allow(clippy::unwrap_used)]

mod chaos;
mod check;
mod scenarios;
mod services;
mod support;
mod up;
