//! End-to-end tests: real processes, judged by the audit.
//!
//! They use the broker in `TEST_BOOTSTRAP_SERVER`, or else the embedded one. Those with
//! `either_broker` in their names depend on the broker's behaviour, and are worth running on both.
#![allow(clippy::unwrap_used)]

mod broker;
mod browser;
mod chaos;
mod check;
mod compare;
mod dead_letters;
mod own_cluster;
mod page;
mod relay;
mod retry_topics;
#[path = "../../../lab/audit/tests/broker/rig.rs"]
mod rig;
mod scenarios;
mod services;
mod share;
mod slow_clients;
mod start_log;
mod support;
mod tour;
mod up;
