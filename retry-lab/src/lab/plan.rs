//! What a run needs, with the user's numbers put in and its names made unique.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::Result;
use common::kafka::dead_letter_topic;
use common::settings::{Count, Env, Flag, Millis, Rate, Retries};
use common::time::Short;
use serde::Deserialize;

use crate::broker::{Cluster, SHORTEST_SESSION};
use crate::overrides::{self, Override};
use crate::scenario::{Scenario, Step, Test};
use crate::services::{MOCK_SERVICE, PRODUCER, PRODUCER_SERVICE, Service, Variables};

/// Short, because the embedded broker takes a session timeout for each rebalance.
const SESSION: Duration = Duration::from_secs(3);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// What the members run.
pub(crate) enum Program {
    Service(&'static Service),
    Command(OsString, Vec<OsString>),
}

pub(crate) struct Plan {
    pub(crate) program: Program,
    pub(crate) timeline: Vec<Step>,
    /// How long one step may wait.
    pub(crate) patience: Duration,
    pub(crate) member: Variables,
    pub(crate) producer: Variables,
    pub(crate) mock: Variables,
    /// What the user should know about how it differs from what was asked for.
    pub(crate) remarks: Vec<String>,
    pub(super) topic: String,
    pub(super) dead_letter_topic: String,
    pub(super) group: String,
    pub(super) session: Duration,
    pub(super) is_on_cluster: bool,
    /// False if the members simulate their calls.
    pub(super) is_auditable: bool,
}

#[derive(Deserialize)]
struct Timing {
    kafka_max_poll_interval_ms: Millis<1>,
    kafka_session_timeout_ms: Option<Millis<1>>,
    kafka_number_retry: Option<Retries>,
    kafka_max_poll_records: Option<Count<1, 100_000>>,
    kafka_simulate_external: Flag,
    duration_sleep_service_fail: Millis,
    retry_backoff_ms: Option<Millis>,
}

impl Plan {
    pub(crate) fn new(
        name: &str,
        program: Program,
        timeline: Vec<Step>,
        cluster: Option<&Cluster>,
    ) -> Self {
        let name: String = name
            .chars()
            .filter(|character| character.is_ascii_alphanumeric() || *character == '-')
            .take(60)
            .collect();
        let topic = format!("retry-lab-{name}-{:012x}", rand::random::<u64>() >> 16);
        let (group, dead_letter_topic) = (format!("{topic}-group"), dead_letter_topic(&topic));
        Self {
            program,
            timeline,
            patience: Duration::from_secs(45),
            member: Variables::from([
                ("KAFKA_GROUP_ID".to_owned(), group.clone()),
                ("DEAD_LETTER_TOPIC".to_owned(), dead_letter_topic.clone()),
            ]),
            producer: Variables::new(),
            mock: Variables::new(),
            remarks: Vec::new(),
            topic,
            dead_letter_topic,
            group,
            session: SESSION,
            is_on_cluster: cluster.is_some(),
            is_auditable: true,
        }
    }

    /// Sets the members' session timeout, and a heartbeat that learns of a rebalance in time.
    pub(crate) fn set_session(&mut self, session: Duration) {
        self.member.insert(
            "KAFKA_SESSION_TIMEOUT_MS".to_owned(),
            session.as_millis().to_string(),
        );
        self.member
            .entry("KAFKA_HEARTBEAT_INTERVAL_MS".to_owned())
            .or_insert_with(|| (session / 10).as_millis().to_string());
        self.session = session;
    }

    pub(crate) fn of_scenario(
        scenario: &Scenario,
        overrides: &[Override],
        speed: f64,
        cluster: Option<&Cluster>,
    ) -> Result<Self> {
        let services = &scenario.services;
        let consumer = services.consumer;
        let (mut member, mut producer, mut mock) = (
            services.consumer_variables.clone(),
            services.producer.clone(),
            services.mock.clone(),
        );
        for (service, variables) in [
            (consumer, &mut member),
            (&PRODUCER_SERVICE, &mut producer),
            (&MOCK_SERVICE, &mut mock),
        ] {
            overrides::apply(overrides, service, variables);
        }
        // Only calls that reach the mock service can be audited.
        member
            .entry("KAFKA_SIMULATE_EXTERNAL".to_owned())
            .or_insert_with(|| "false".to_owned());
        member
            .entry("DURATION_SLEEP_SERVICE_FAIL".to_owned())
            .or_insert_with(|| "0".to_owned());
        let env = consumer.env(&member);
        let timing: Timing = env.read()?;

        let mut plan = Self::new(
            &scenario.name,
            Program::Service(consumer),
            scenario.timeline.clone(),
            cluster,
        );
        // The poll interval cannot be shorter than a session, so the broker limits the speed.
        let shortest_session = cluster.map_or(SHORTEST_SESSION, |cluster| cluster.shortest_session);
        let poll_interval = timing.kafka_max_poll_interval_ms.0;
        let fastest = poll_interval.div_duration_f64(shortest_session);
        if speed > fastest {
            plan.remarks.push(format!(
                "runs at speed {fastest:.2}: this broker needs a poll interval of {} or more",
                Short(shortest_session)
            ));
        }
        let speed = speed.min(fastest);
        let waits = plan.patience.div_f64(speed.min(1.0))
            + longest_round(&env, &timing, &mock)
                .saturating_mul(4)
                .div_f64(speed);
        plan.patience = scenario
            .patience
            .map_or(waits, |patience| patience.0.div_f64(speed.min(1.0)));
        let given_session = timing
            .kafka_session_timeout_ms
            .filter(|_| env.is_given("KAFKA_SESSION_TIMEOUT_MS"));
        let session = given_session.map_or(SESSION, |session| divide(session.0, speed));
        if speed != 1.0 {
            plan.timeline
                .iter_mut()
                .for_each(|step| speed_up_step(step, speed));
            for (service, variables) in [
                (consumer, &mut member),
                (&PRODUCER_SERVICE, &mut producer),
                (&MOCK_SERVICE, &mut mock),
            ] {
                speed_up_variables(service, variables, speed);
            }
        }
        plan.is_auditable = !timing.kafka_simulate_external.0;
        plan.size_bursts(
            &producer,
            timing.kafka_max_poll_records.map_or(1, |records| records.0),
        )?;
        // The plan's unique group wins over a pasted one.
        member.append(&mut plan.member);
        (plan.member, plan.producer, plan.mock) = (member, producer, mock);
        let possible = session
            .min(divide(poll_interval, speed))
            .max(shortest_session);
        if given_session.is_some() && possible != session {
            plan.remarks.push(format!("the session timeout is {}, to lie between the broker's minimum and the poll interval", Short(possible)));
        }
        plan.set_session(possible);
        Ok(plan)
    }

    /// Where no steady producer runs, `RECORD_COUNT` is the size of each `produce` step.
    fn size_bursts(&mut self, producer: &Variables, records_per_poll: u64) -> Result<()> {
        #[derive(Deserialize)]
        struct Backlog {
            record_count: Option<Count<1, 1_000_000>>,
        }
        if self
            .timeline
            .iter()
            .any(|step| matches!(step, Step::Start(target) if target.0 == PRODUCER))
        {
            return Ok(());
        }
        let size = PRODUCER_SERVICE
            .env(producer)
            .read::<Backlog>()?
            .record_count;
        let mut largest = 0;
        for step in &mut self.timeline {
            if let Step::Produce(count) = step {
                *count = size.unwrap_or(*count);
                largest = largest.max(count.0);
            }
        }
        if records_per_poll > largest.max(1) {
            self.remarks.push(format!(
                "no poll was full: for that, add --set RECORD_COUNT={records_per_poll}"
            ));
        }
        Ok(())
    }
}

/// About how long the members may take for one poll, or the group to evict one.
fn longest_round(env: &Env, timing: &Timing, mock: &Variables) -> Duration {
    let latencies =
        ["LATENCY_MS", "FAILURE_LATENCY_MS"].map(|name| mock.get(name)?.parse::<Millis>().ok());
    let latency = latencies
        .into_iter()
        .flatten()
        .map(|latency| latency.0)
        .max()
        .unwrap_or_default();
    let call = latency
        + timing.duration_sleep_service_fail.0
        + timing
            .retry_backoff_ms
            .map_or(Duration::ZERO, |backoff| backoff.0);
    let calls = timing
        .kafka_number_retry
        .and_then(Retries::calls)
        .unwrap_or(1);
    let round = call.saturating_mul(calls).saturating_mul(
        timing
            .kafka_max_poll_records
            .map_or(1, |records| records.0 as u32),
    );
    let eviction = if env.is_given("KAFKA_MAX_POLL_INTERVAL_MS") {
        timing.kafka_max_poll_interval_ms.0
    } else {
        Duration::ZERO
    };
    round.max(eviction).min(DAY)
}

/// To whole milliseconds, and a wait stays a wait.
fn divide(time: Duration, speed: f64) -> Duration {
    let millis = (time.as_millis() as f64 / speed).round() as u64;
    Duration::from_millis(millis.max(u64::from(!time.is_zero()))).min(DAY)
}

fn speed_up_step(step: &mut Step, speed: f64) {
    match step {
        Step::Outage(length) => length.0 = divide(length.0, speed),
        Step::Faults(faults) => {
            for millis in [
                &mut faults.latency_ms,
                &mut faults.failure_latency_ms,
                &mut faults.outage_ms,
            ]
            .into_iter()
            .flatten()
            {
                *millis = divide(Duration::from_millis(*millis), speed).as_millis() as u64;
            }
        }
        Step::Wait(condition) => {
            for test in &mut condition.0 {
                if let Test::Elapsed(time) = test {
                    *time = divide(*time, speed);
                }
            }
        }
        _ => {}
    }
}

/// Defaults too. A value that cannot be read is left for its service to refuse.
fn speed_up_variables(service: &Service, variables: &mut Variables, speed: f64) {
    let env = service.env(variables);
    for (name, value) in env.effective() {
        let scaled = match (name, value.parse::<Millis>(), value.parse::<Rate>()) {
            ("RECORDS_PER_SECOND", _, Ok(rate)) => {
                format!("{:.4}", (rate.0 * speed).clamp(0.0002, 1e6))
            }
            // A real call takes its time at any speed, and must not time out by accident.
            ("SERVICE_TIMEOUT_MS", Ok(time), _) if !env.is_given(name) => {
                divide(time.0, speed.min(5.0)).as_millis().to_string()
            }
            (_, Ok(time), _) if name.ends_with("_MS") || name == "DURATION_SLEEP_SERVICE_FAIL" => {
                divide(time.0, speed).as_millis().to_string()
            }
            _ => continue,
        };
        variables.insert(name.to_owned(), scaled);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(overrides: &[&str], speed: f64) -> Plan {
        let scenario = crate::scenario::load("poll-violation".as_ref()).unwrap();
        let overrides: Vec<Override> = overrides.iter().map(|text| text.parse().unwrap()).collect();
        Plan::of_scenario(&scenario, &overrides, speed, None).unwrap()
    }

    fn timing(plan: &Plan) -> [&str; 3] {
        [
            "KAFKA_MAX_POLL_INTERVAL_MS",
            "DURATION_SLEEP_SERVICE_FAIL",
            "KAFKA_SESSION_TIMEOUT_MS",
        ]
        .map(|name| plan.member[name].as_str())
    }

    #[test]
    fn speed_divides_the_users_numbers_too() {
        let plan = plan(
            &[
                "KAFKA_MAX_POLL_INTERVAL_MS=5m",
                "DURATION_SLEEP_SERVICE_FAIL=30s",
            ],
            60.0,
        );
        assert_eq!(
            (timing(&plan), plan.remarks.len()),
            (["5000", "500", "3000"], 0)
        );
        assert_eq!(plan.producer["RECORDS_PER_SECOND"], "60.0000");
    }

    #[test]
    fn a_speed_that_the_broker_cannot_follow_is_lowered_for_everything_and_told() {
        let plan = plan(
            &[
                "KAFKA_MAX_POLL_INTERVAL_MS=60s",
                "DURATION_SLEEP_SERVICE_FAIL=6s",
            ],
            1000.0,
        );
        assert_eq!(timing(&plan), ["1000", "100", "1000"]);
        assert!(plan.remarks[0].starts_with("runs at speed 60.00"));
    }

    #[test]
    fn a_backlog_smaller_than_a_poll_is_told_and_can_be_raised() {
        assert!(
            plan(&["KAFKA_MAX_POLL_RECORDS=500"], 1.0).remarks[0]
                .ends_with("--set RECORD_COUNT=500")
        );
        let raised = plan(&["KAFKA_MAX_POLL_RECORDS=500", "RECORD_COUNT=500"], 1.0);
        assert_eq!(
            (
                raised.timeline[0].to_string().as_str(),
                raised.remarks.len()
            ),
            ("produce 500 records", 0)
        );
    }
}
