//! Two lessons simulate their calls when they run alone, and the ledger cannot see a crash cut such
//! a call off. In a stack, under Compose and `retry-lab up` alike, they call the mock service, which
//! then treats them as their simulation does.

use player::Variables;

use crate::services::Service;

pub(crate) struct RealCalls {
    service: &'static str,
    /// What differs from the binary's defaults.
    pub(crate) variables: &'static [(&'static str, &'static str)],
    /// What follows its group's name in the mock service's `RELIABLE_GROUPS`.
    pub(crate) latency: &'static str,
}

const LESSONS: [RealCalls; 2] = [
    RealCalls {
        service: "rebalance-consumer",
        variables: &[
            ("KAFKA_SIMULATE_EXTERNAL", "false"),
            ("SERVICE_TIMEOUT_MS", "600000"),
        ],
        latency: "=3s",
    },
    RealCalls {
        service: "offsets-consumer",
        variables: &[("KAFKA_SIMULATE_EXTERNAL", "false")],
        latency: "",
    },
];

const SIMULATION: [&str; 3] = [
    "KAFKA_SIMULATE_EXTERNAL",
    "KAFKA_EXTERNAL_PERCENTAGE_FAILURES",
    "DURATION_SLEEP_SERVICE_FAIL",
];

/// `None` for other services, and if the user has `given` a variable of the simulation.
pub(crate) fn of(service: &Service, given: &Variables) -> Option<&'static RealCalls> {
    let is_left_to_us = SIMULATION.iter().all(|name| !given.contains_key(*name));
    (LESSONS.iter()).find(|lesson| is_left_to_us && lesson.service == service.name)
}
