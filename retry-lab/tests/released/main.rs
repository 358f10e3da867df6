//! What users of commit 78e2d7b rely on, checked from outside the binary.
//!
//! Each test lists facts about the binary, one a line. The files in `78e2d7b/` hold the facts of
//! that commit's binary. A later one may add facts, and must keep all of these.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod commands;
mod events;
mod facts;
mod http;
mod scenarios;
mod stack;
mod stored;
mod variables;
