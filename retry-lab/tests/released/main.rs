//! What the manual of each release promises, checked from outside the binary.
//!
//! Each test lists facts about the binary, one a line. A release's folder holds the facts that it
//! added. A later binary must keep them all, unless `CHANGELOG.md` tells users what to do instead.

#![allow(clippy::unwrap_used, reason = "helpers of tests")]

mod commands;
mod dead_letters;
mod events;
mod facts;
mod http;
mod relay;
mod scenarios;
mod stack;
mod stored;
mod variables;
