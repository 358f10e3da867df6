//! What a run needs, with the user's numbers put in and its names made unique.

use std::ffi::OsString;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use broker::{Cluster, shortest_session};
use cluster::dead_letter_topic;
use serde::Deserialize;
use settings::Short;
use settings::{Count, Env, Flag, Millis, Retries};

use crate::scenario::{Scenario, Step, Timing};
use crate::speed::{DAY, divide, speed_up_step, speed_up_variables};
use crate::stack::{PRODUCER, Runnable, Stack, Variables, variables};
use crate::subject::{Sink, Subject, fill_in};

/// Short, because a group waits that long for a member that was killed or frozen.
const SESSION: Duration = Duration::from_secs(3);
pub(crate) const TOPIC_PREFIX: &str = "retry-lab-";

/// What the members run.
pub(crate) enum Program {
    Service(&'static dyn Runnable),
    Command(Arc<Subject>),
}

impl Program {
    pub(crate) fn subject(&self) -> Option<&Arc<Subject>> {
        match self {
            Self::Service(_) => None,
            Self::Command(subject) => Some(subject),
        }
    }
}

pub struct Plan {
    pub(crate) stack: &'static Stack,
    pub(crate) name: String,
    pub(crate) program: Program,
    /// Unless it is empty, the members run this with the lesson's variables.
    pub(crate) stand_in: Vec<OsString>,
    pub timeline: Vec<Step>,
    /// How long one step may wait.
    pub step_timeout: Duration,
    pub member: Variables,
    pub producer: Variables,
    pub mock: Variables,
    /// What the user should know about how it differs from what was asked for.
    pub remarks: Vec<String>,
    pub(crate) topic: String,
    pub(crate) dead_letter_topic: String,
    pub(crate) output_topic: Option<String>,
    pub(crate) retry_topics: Vec<String>,
    pub(crate) group: String,
    /// Otherwise the group begins with a commit at the start of each partition.
    pub(crate) is_new_group: bool,
    pub(crate) session: Duration,
    /// False if the members simulate their calls.
    pub(crate) is_auditable: bool,
}

#[derive(Deserialize)]
struct Pace {
    kafka_max_poll_interval_ms: Millis<1>,
    kafka_session_timeout_ms: Option<Millis<1>>,
    kafka_number_retry: Option<Retries>,
    kafka_max_poll_records: Option<Count<1, 100_000>>,
    kafka_simulate_external: Option<Flag>,
    duration_sleep_service_fail: Option<Millis>,
    retry_backoff_ms: Option<Millis>,
}

impl Plan {
    fn new(scenario: &Scenario, stack: &'static Stack, program: Program) -> Self {
        let plain =
            (scenario.name).replace(|it: char| !it.is_ascii_alphanumeric() && it != '-', "");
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
            stack,
            name: scenario.name.clone(),
            program,
            stand_in: scenario.command.clone(),
            timeline: scenario.timeline.clone(),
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
    fn set_session(&mut self, session: Duration) {
        self.session = session;
        let [session, heartbeat] = [session, session / 10].map(|it| it.as_millis().to_string());
        (self.member).insert("KAFKA_SESSION_TIMEOUT_MS".to_owned(), session);
        (self.member.entry("KAFKA_HEARTBEAT_INTERVAL_MS".to_owned())).or_insert(heartbeat);
    }

    /// For playing `scenario` against the user's program.
    pub fn for_subject(
        scenario: &Scenario,
        stack: &'static Stack,
        subject: &Arc<Subject>,
        timing: Timing,
    ) -> Self {
        let mut plan = Self::new(scenario, stack, Program::Command(Arc::clone(subject)));
        plan.is_new_group = scenario.new_group;
        let millis = |time: Duration| time.as_millis().to_string();
        plan.member.extend(variables([
            ("KAFKA_MAX_POLL_INTERVAL_MS", &millis(timing.poll_interval)),
            ("KAFKA_COMMIT_INTERVAL_MS", "1000"),
            ("KAFKA_RESET_STRATEGY", "earliest"),
            ("SERVICE_TIMEOUT_MS", &millis(timing.call_timeout)),
        ]));
        plan.set_session(timing.session);
        plan.mock = match &scenario.services {
            Some(services) => services.mock.clone(),
            None => variables([("PERCENT_OF_ERROR", "0")]),
        };
        plan.step_timeout = scenario.step_timeout.map_or(plan.step_timeout, |it| it.0);
        plan
    }

    /// For playing `scenario` against the consumer that it names.
    pub fn for_service(
        scenario: &Scenario,
        stack: &'static Stack,
        speed: f64,
        cluster: Option<&Cluster>,
    ) -> Result<Self> {
        let given = scenario.services()?.clone();
        let mut plan = Self::new(scenario, stack, Program::Service(given.consumer));
        plan.member.extend(given.consumer.demo_variables());
        plan.member.extend(given.consumer_variables);
        // The plan's unique group wins over a pasted one.
        (plan.member).extend(variables([("KAFKA_GROUP_ID", &plan.group)]));
        (plan.producer, plan.mock) = (given.producer, given.mock);
        let env = given.consumer.env(&plan.member);
        let pace: Pace = env.read()?;
        plan.is_auditable = !pace.kafka_simulate_external.is_some_and(|it| it.0);

        // The poll interval cannot be shorter than a session, so the broker limits the speed.
        let (poll_interval, shortest) =
            (pace.kafka_max_poll_interval_ms.0, shortest_session(cluster));
        let fastest = poll_interval.div_duration_f64(shortest);
        if speed > fastest {
            plan.remarks.push(format!(
                "runs at speed {fastest:.2}: this broker needs a poll interval of {} or more",
                Short(shortest)
            ));
        }
        let speed = speed.min(fastest);
        let rounds = longest_round(&env, &pace, &plan.mock) * 4;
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
        plan.size_bursts(pace.kafka_max_poll_records.map_or(1, |records| records.0))?;

        let given_session =
            (pace.kafka_session_timeout_ms).filter(|_| env.is_given("KAFKA_SESSION_TIMEOUT_MS"));
        let session = given_session.map_or(SESSION, |session| divide(session.0, speed));
        let possible = session.min(divide(poll_interval, speed)).max(shortest);
        if given_session.is_some() && possible != session {
            plan.remarks.push(format!("the session timeout is {}, to lie between the broker's minimum and the poll interval", Short(possible)));
        }
        plan.set_session(possible);
        Ok(plan)
    }

    fn services(
        &mut self,
        consumer: &'static dyn Runnable,
    ) -> [(&dyn Runnable, &mut Variables); 3] {
        [
            (consumer, &mut self.member),
            (self.stack.producer, &mut self.producer),
            (self.stack.mock, &mut self.mock),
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
        let backlog: Backlog = self.stack.producer.env(&self.producer).read()?;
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
fn longest_round(env: &Env, pace: &Pace, mock: &Variables) -> Duration {
    let time = |time: Option<Millis>| time.map_or(Duration::ZERO, |time| time.0);
    let latency = |name: &str| time(mock.get(name).and_then(|value| value.parse().ok()));
    let call = latency("LATENCY_MS").max(latency("FAILURE_LATENCY_MS"))
        + time(pace.duration_sleep_service_fail)
        + time(pace.retry_backoff_ms);
    let calls = pace.kafka_number_retry.and_then(Retries::calls);
    let records = pace.kafka_max_poll_records.map_or(1, |it| it.0 as u32);
    let round = (call.saturating_mul(calls.unwrap_or(1))).saturating_mul(records);
    match env.is_given("KAFKA_MAX_POLL_INTERVAL_MS") {
        true => round.max(pace.kafka_max_poll_interval_ms.0).min(DAY),
        false => round.min(DAY),
    }
}
