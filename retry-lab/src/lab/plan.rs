//! What a run needs, with the user's numbers put in and its names made unique.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use common::kafka::dead_letter_topic;
use common::settings::{Count, Delays, Env, Flag, Millis, Rate, Retries};
use common::time::Short;
use serde::Deserialize;

use super::harness::{Sink, Subject, fill_in};
use crate::broker::{Cluster, shortest_session};
use crate::overrides::{self, Override};
use crate::scenario::{Scenario, Step, Test};
use crate::services::{MOCK_SERVICE, PRODUCER, PRODUCER_SERVICE, Service, Variables, variables};

/// Short, because the embedded broker takes a session timeout for each rebalance.
const SESSION: Duration = Duration::from_secs(3);
pub(super) const TOPIC_PREFIX: &str = "retry-lab-";
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// What the members run.
pub(crate) enum Program {
    Service(&'static Service),
    Command(Arc<Subject>),
}

impl Program {
    pub(super) fn subject(&self) -> Option<&Arc<Subject>> {
        match self {
            Self::Service(_) => None,
            Self::Command(subject) => Some(subject),
        }
    }
}

pub(crate) struct Plan {
    pub(super) name: String,
    pub(crate) program: Program,
    pub(crate) timeline: Vec<Step>,
    /// How long one step may wait.
    pub(crate) step_timeout: Duration,
    pub(crate) member: Variables,
    pub(crate) producer: Variables,
    pub(crate) mock: Variables,
    /// What the user should know about how it differs from what was asked for.
    pub(crate) remarks: Vec<String>,
    pub(super) topic: String,
    pub(super) dead_letter_topic: String,
    pub(super) output_topic: Option<String>,
    pub(super) retry_topics: Vec<String>,
    pub(super) group: String,
    /// Otherwise the group begins with a commit at the start of each partition.
    pub(crate) is_new_group: bool,
    pub(super) session: Duration,
    /// False if the members simulate their calls.
    pub(super) is_auditable: bool,
}

#[derive(Deserialize)]
struct Timing {
    kafka_max_poll_interval_ms: Millis<1>,
    kafka_session_timeout_ms: Option<Millis<1>>,
    kafka_number_retry: Option<Retries>,
    kafka_max_poll_records: Option<Count<1, 100_000>>,
    kafka_simulate_external: Option<Flag>,
    duration_sleep_service_fail: Option<Millis>,
    retry_backoff_ms: Option<Millis>,
}

impl Plan {
    pub(crate) fn new(name: &str, program: Program, timeline: Vec<Step>) -> Self {
        let plain = name.replace(|it: char| !it.is_ascii_alphanumeric() && it != '-', "");
        let subject = program.subject();
        let unique = format!(
            "{TOPIC_PREFIX}{plain:.60}-{:012x}",
            rand::random::<u64>() >> 16
        );
        let group = (subject.and_then(|it| it.group.clone())).unwrap_or(format!("{unique}-group"));
        let topic = subject.and_then(|it| it.topic.clone()).unwrap_or(unique);
        let named = |name: &String| fill_in(name, &[("topic", &topic)]);
        let dead_letter_topic = (subject.and_then(|it| it.dead_letter_topic.as_ref()))
            .map_or_else(|| dead_letter_topic(&topic), named);
        let retry_topics = subject
            .iter()
            .flat_map(|it| &it.retry_topics)
            .map(named)
            .collect();
        let output_topic = match subject.map(|it| &it.sink) {
            Some(Sink::Topic(name)) => Some(named(name)),
            _ => None,
        };
        Self {
            name: name.to_owned(),
            program,
            timeline,
            step_timeout: Duration::from_secs(45),
            member: variables([
                ("KAFKA_GROUP_ID", &group),
                ("DEAD_LETTER_TOPIC", &dead_letter_topic),
                // Only calls that reach the mock service can be audited.
                ("KAFKA_SIMULATE_EXTERNAL", "false"),
                ("DURATION_SLEEP_SERVICE_FAIL", "0"),
            ]),
            producer: Variables::new(),
            mock: Variables::new(),
            remarks: Vec::new(),
            topic,
            dead_letter_topic,
            output_topic,
            retry_topics,
            group,
            is_new_group: true,
            session: SESSION,
            is_auditable: true,
        }
    }

    /// Sets the members' session timeout, and a heartbeat that learns of a rebalance in time.
    pub(crate) fn set_session(&mut self, session: Duration) {
        self.session = session;
        let [session, heartbeat] = [session, session / 10].map(|it| it.as_millis().to_string());
        (self.member).insert("KAFKA_SESSION_TIMEOUT_MS".to_owned(), session);
        (self.member.entry("KAFKA_HEARTBEAT_INTERVAL_MS".to_owned())).or_insert(heartbeat);
    }

    pub(crate) fn of_scenario(
        scenario: &Scenario,
        overrides: &[Override],
        speed: f64,
        cluster: Option<&Cluster>,
    ) -> Result<Self> {
        let (given, timeline) = (scenario.services.clone(), scenario.timeline.clone());
        let mut plan = Self::new(&scenario.name, Program::Service(given.consumer), timeline);
        plan.member.extend(given.consumer.demo_variables());
        plan.member.extend(given.consumer_variables);
        // The plan's unique group wins over a pasted one.
        (plan.member).extend(variables([("KAFKA_GROUP_ID", &plan.group)]));
        (plan.producer, plan.mock) = (given.producer, given.mock);
        for (service, variables) in plan.services(given.consumer) {
            overrides::apply(overrides, service, variables);
        }
        let env = given.consumer.env(&plan.member);
        let timing: Timing = env.read()?;
        plan.is_auditable = !timing.kafka_simulate_external.is_some_and(|it| it.0);

        // The poll interval cannot be shorter than a session, so the broker limits the speed.
        let (poll_interval, shortest) = (
            timing.kafka_max_poll_interval_ms.0,
            shortest_session(cluster),
        );
        let fastest = poll_interval.div_duration_f64(shortest);
        if speed > fastest {
            plan.remarks.push(format!(
                "runs at speed {fastest:.2}: this broker needs a poll interval of {} or more",
                Short(shortest)
            ));
        }
        let speed = speed.min(fastest);
        let rounds = longest_round(&env, &timing, &plan.mock) * 4;
        plan.step_timeout = match scenario.step_timeout {
            Some(timeout) => timeout.0.div_f64(speed.min(1.0)),
            None => plan.step_timeout.div_f64(speed.min(1.0)) + rounds.div_f64(speed),
        };
        if speed != 1.0 {
            for step in &mut plan.timeline {
                speed_up_step(step, speed);
            }
            for (service, variables) in plan.services(given.consumer) {
                speed_up_variables(service, variables, speed);
            }
        }
        let mut placed = plan.member.clone();
        placed.insert("KAFKA_TOPIC".to_owned(), plan.topic.clone());
        plan.retry_topics = given.consumer.retry_topics(&placed)?;
        plan.size_bursts(timing.kafka_max_poll_records.map_or(1, |records| records.0))?;

        let given_session =
            (timing.kafka_session_timeout_ms).filter(|_| env.is_given("KAFKA_SESSION_TIMEOUT_MS"));
        let session = given_session.map_or(SESSION, |session| divide(session.0, speed));
        let possible = session.min(divide(poll_interval, speed)).max(shortest);
        if given_session.is_some() && possible != session {
            plan.remarks.push(format!("the session timeout is {}, to lie between the broker's minimum and the poll interval", Short(possible)));
        }
        plan.set_session(possible);
        Ok(plan)
    }

    fn services(&mut self, consumer: &'static Service) -> [(&Service, &mut Variables); 3] {
        [
            (consumer, &mut self.member),
            (&PRODUCER_SERVICE, &mut self.producer),
            (&MOCK_SERVICE, &mut self.mock),
        ]
    }

    /// Where no steady producer runs, `RECORD_COUNT` is the size of each `produce` step.
    fn size_bursts(&mut self, records_per_poll: u64) -> Result<()> {
        #[derive(Deserialize)]
        struct Backlog {
            record_count: Option<Count<1, 1_000_000>>,
        }
        let starts_producer = |step: &Step| matches!(step, Step::Start(it) if it.0 == PRODUCER);
        if self.timeline.iter().any(starts_producer) {
            return Ok(());
        }
        let backlog: Backlog = PRODUCER_SERVICE.env(&self.producer).read()?;
        let mut largest = 1;
        for step in &mut self.timeline {
            if let Step::Produce(count) = step {
                *count = backlog.record_count.unwrap_or(*count);
                largest = largest.max(count.0);
            }
        }
        if records_per_poll > largest {
            self.remarks.push(format!(
                "no poll was full: for that, add --set RECORD_COUNT={records_per_poll}"
            ));
        }
        Ok(())
    }
}

/// About how long the members may take for one poll, or the group to evict one.
fn longest_round(env: &Env, timing: &Timing, mock: &Variables) -> Duration {
    let time = |time: Option<Millis>| time.map_or(Duration::ZERO, |time| time.0);
    let latency = |name: &str| time(mock.get(name).and_then(|value| value.parse().ok()));
    let call = latency("LATENCY_MS").max(latency("FAILURE_LATENCY_MS"))
        + time(timing.duration_sleep_service_fail)
        + time(timing.retry_backoff_ms);
    let calls = timing.kafka_number_retry.and_then(Retries::calls);
    let records = timing.kafka_max_poll_records.map_or(1, |it| it.0 as u32);
    let round = (call.saturating_mul(calls.unwrap_or(1))).saturating_mul(records);
    match env.is_given("KAFKA_MAX_POLL_INTERVAL_MS") {
        true => round.max(timing.kafka_max_poll_interval_ms.0).min(DAY),
        false => round.min(DAY),
    }
}

/// To whole milliseconds, and a wait stays a wait.
fn divide(time: Duration, speed: f64) -> Duration {
    let millis = (time.as_millis() as f64 / speed).round() as u64;
    Duration::from_millis(millis.max(u64::from(!time.is_zero()))).min(DAY)
}

/// To a whole rate, and a limit stays a limit.
fn multiply(per_second: u32, speed: f64) -> u32 {
    (f64::from(per_second) * speed).ceil() as u32
}

fn speed_up_step(step: &mut Step, speed: f64) {
    match step {
        Step::Outage(length) => length.0 = divide(length.0, speed),
        Step::Faults(faults) => {
            let faster = |millis| divide(Duration::from_millis(millis), speed).as_millis() as u64;
            faults.latency_ms = faults.latency_ms.map(faster);
            faults.failure_latency_ms = faults.failure_latency_ms.map(faster);
            faults.outage_ms = faults.outage_ms.map(faster);
            faults.calls_per_second = faults.calls_per_second.map(|it| multiply(it, speed));
        }
        Step::Wait(condition) => {
            for test in &mut condition.0 {
                if let Test::Elapsed(time) | Test::Unobserved(time) | Test::Idle(time) = test {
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
            ("CALLS_PER_SECOND", ..)
                if let Ok(Count::<0, { u32::MAX as u64 }>(limit)) = value.parse() =>
            {
                multiply(limit as u32, speed).to_string()
            }
            ("RETRY_DELAYS_MS", ..) if let Ok(Delays(delays)) = value.parse() => {
                let faster = delays
                    .iter()
                    .map(|&it| divide(it, speed).as_millis().to_string());
                Vec::from_iter(faster).join(",")
            }
            // No broker allows less.
            ("RECORD_LOCK_MS", Ok(time), _) => {
                divide(time.0, speed).as_millis().max(1000).to_string()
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
    fn a_scenario_gives_the_relay_the_demos_values_under_its_own() {
        let scenario = crate::scenario::load("resilient-poison".as_ref()).unwrap();
        let member = Plan::of_scenario(&scenario, &[], 1.0, None).unwrap().member;
        assert_eq!(member["RETRY_BACKOFF_MAX_MS"], "2000");
        assert_eq!(member["KAFKA_COMMIT_INTERVAL_MS"], "500");
    }

    #[test]
    fn speed_multiplies_the_services_limit() {
        assert_eq!(
            plan(&["CALLS_PER_SECOND=10"], 2.0).mock["CALLS_PER_SECOND"],
            "20"
        );
        let mut step = toml::from_str("faults.calls_per_second = 1").unwrap();
        speed_up_step(&mut step, 0.5);
        speed_up_step(&mut step, 3.0);
        assert_eq!(step.to_string(), "set faults calls_per_second=3");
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
