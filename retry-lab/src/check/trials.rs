//! The nine trials, as timelines. Their lengths follow the poll interval.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use common::settings::{Count, Flag};
use mock_service::api::{Faults, Hold, RecordId};

use crate::broker::{Cluster, SHORTEST_SESSION};
use crate::lab::{Plan, Program};
use crate::scenario::{Bound, Condition, Measure, Step, Target, Test, Time};
use crate::services::PRODUCER;

/// Late enough in its partition for the first calls to succeed.
pub(super) const POISON: RecordId = RecordId {
    partition: 0,
    offset: 5,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub(crate) enum Trial {
    /// Every call succeeds
    Steady,
    /// 30% of the calls fail
    Flaky,
    /// A backlog of slow calls, each within the time-out
    Slow,
    /// Every call fails, for longer than the poll interval
    Outage,
    /// One record always gets 422
    Poison,
    /// A second instance joins, then the first stops
    Scale,
    /// SIGTERM in the middle of a call, then a new start
    Sigterm,
    /// SIGKILL in a call that has outlasted a commit, then a new start
    Sigkill,
    /// One of two instances freezes past its session, then wakes
    Freeze,
}

#[derive(Clone, Copy)]
pub(super) struct Timing {
    pub(super) poll_interval: Duration,
    pub(super) session: Duration,
    timeout: Duration,
    slow_call: Duration,
}

impl Timing {
    pub(super) fn new(poll_interval: Duration, cluster: Option<&Cluster>) -> Self {
        let shortest_session = cluster.map_or(SHORTEST_SESSION, |cluster| cluster.shortest_session);
        // One call always fits between two polls. It can also outlast the usual 5 s auto-commit.
        let timeout = poll_interval.mul_f64(0.7).min(Duration::from_secs(7));
        let session = poll_interval
            .min(Duration::from_secs(6))
            .max(shortest_session);
        Self {
            poll_interval,
            session,
            timeout,
            slow_call: (timeout / 2).min(Duration::from_secs(1)),
        }
    }

    /// Enough to overrun the poll interval if one poll takes even half of them.
    fn slow_records(self) -> u32 {
        (2.0 * self.poll_interval.div_duration_f64(self.slow_call)) as u32 + 4
    }

    fn outage(self) -> Duration {
        self.poll_interval.mul_f64(1.5)
    }
}

impl Trial {
    pub(super) const ALL: [Self; 9] = [
        Self::Steady,
        Self::Flaky,
        Self::Slow,
        Self::Outage,
        Self::Poison,
        Self::Scale,
        Self::Sigterm,
        Self::Sigkill,
        Self::Freeze,
    ];

    pub(super) fn description(self) -> String {
        self.to_possible_value()
            .and_then(|value| value.get_help().map(ToString::to_string))
            .unwrap_or_default()
    }

    pub(super) fn plan(self, program: Program, timing: Timing, cluster: Option<&Cluster>) -> Plan {
        let mut plan = Plan::new(&self.to_string(), program, self.timeline(timing), cluster);
        let millis = |time: Duration| time.as_millis().to_string();
        let member = [
            ("KAFKA_MAX_POLL_INTERVAL_MS", millis(timing.poll_interval)),
            ("KAFKA_COMMIT_INTERVAL_MS", "1000".to_owned()),
            ("KAFKA_RESET_STRATEGY", "earliest".to_owned()),
            ("SERVICE_TIMEOUT_MS", millis(timing.timeout)),
            ("KAFKA_SIMULATE_EXTERNAL", "false".to_owned()),
            ("DURATION_SLEEP_SERVICE_FAIL", "0".to_owned()),
        ];
        plan.member
            .extend(member.map(|(name, value)| (name.to_owned(), value)));
        plan.set_session(timing.session);
        // Few keys, so that a consumer which reorders has the chance to.
        plan.producer.extend(
            [("RECORDS_PER_SECOND", "4"), ("KEY_COUNT", "8")]
                .map(|(name, value)| (name.to_owned(), value.to_owned())),
        );
        plan.mock
            .insert("PERCENT_OF_ERROR".to_owned(), "0".to_owned());
        plan.patience = Duration::from_secs(30)
            + match self {
                Self::Slow => timing.slow_call * timing.slow_records(),
                // A backoff that has doubled all through the outage can be as long again.
                Self::Outage => timing.outage(),
                // Waits of a second or two for each failure are slow, but no fault.
                Self::Flaky => Duration::from_secs(30),
                // A program may keep Kafka's 45 s session, and the group waits that long for the dead.
                Self::Scale | Self::Sigterm | Self::Sigkill | Self::Freeze => {
                    Duration::from_secs(30)
                }
                Self::Steady | Self::Poison => Duration::ZERO,
            };
        plan
    }

    fn timeline(self, timing: Timing) -> Vec<Step> {
        use Step::{Freeze, Kill, Produce, Release, Start, Stop, Thaw, Wait};
        let [a, b, producer] = ["a", "b", PRODUCER].map(|name| move || Target(name.to_owned()));
        let seconds = Duration::from_secs;
        let pause = |time| Wait(Condition(vec![Test::Elapsed(time)]));
        let at_least = |measure, count| Test::Count(measure, Bound::at_least(count));
        let millis = |time: Duration| Some(time.as_millis() as u64);
        let latency = |time| {
            Step::Faults(Faults {
                latency_ms: millis(time),
                ..Faults::default()
            })
        };
        let quick = || latency(Duration::from_millis(20));
        let done = || Wait(Condition(vec![Test::Done]));
        // With calls in flight. A broker that does not show its members gets the time of a slow start.
        let scale_out = || {
            let joined = Condition(vec![
                at_least(Measure::Members, 2),
                Test::Blind(seconds(30)),
            ]);
            vec![
                latency(Duration::from_millis(200)),
                Start(b()),
                Wait(joined),
                pause(timing.session + seconds(1)),
            ]
        };

        let before = match self {
            Self::Steady => vec![Produce(Count(8)), Start(producer())],
            // No producer runs: behind the backlog of a slow start, a few retries would look endless.
            Self::Poison => vec![
                Step::Faults(Faults {
                    poison: Some(vec![POISON]),
                    ..Faults::default()
                }),
                Produce(Count(8)),
            ],
            _ => vec![Start(producer())],
        };
        let start = vec![
            Start(a()),
            Wait(Condition(vec![at_least(Measure::Calls, 1)])),
        ];
        let trial = match self {
            Self::Steady => vec![pause(seconds(3)), Stop(producer()), done()],
            Self::Flaky => vec![
                Step::Faults(Faults {
                    percent_of_error: Some(30.0),
                    ..Faults::default()
                }),
                Produce(Count(32)),
                Stop(producer()),
                done(),
            ],
            Self::Slow => vec![
                Stop(producer()),
                done(),
                latency(timing.slow_call),
                Produce(Count(timing.slow_records().into())),
                done(),
            ],
            Self::Outage => {
                // Failures that take their time, as time-outs do, are what gets a consumer evicted.
                let failure_latency_ms =
                    millis((timing.poll_interval / 10).min(timing.timeout / 2));
                let slow_failures = Step::Faults(Faults {
                    failure_latency_ms,
                    ..Faults::default()
                });
                vec![
                    slow_failures,
                    Step::Outage(Time(timing.outage())),
                    Produce(Count(16)),
                    Stop(producer()),
                    pause(timing.outage()),
                    done(),
                ]
            }
            Self::Poison => {
                let done_or_blocked = Condition(vec![
                    Test::Done,
                    Test::Elapsed(timing.poll_interval + seconds(8)),
                ]);
                vec![Produce(Count(40)), Wait(done_or_blocked)]
            }
            Self::Scale => [
                scale_out(),
                vec![
                    Stop(a()),
                    quick(),
                    pause(seconds(1)),
                    Stop(producer()),
                    done(),
                ],
            ]
            .concat(),
            Self::Sigterm => vec![
                latency(timing.slow_call),
                pause(timing.slow_call * 5 / 2),
                Stop(a()),
                quick(),
                Stop(producer()),
                Start(a()),
                done(),
            ],
            Self::Sigkill => vec![
                // All of them, so that a retry cannot deliver the record in hand before the kill.
                Step::Hold(Hold::default()),
                // A program with a short time-out of its own may hang up between two samples.
                Wait(Condition(vec![
                    at_least(Measure::Held, 1),
                    Test::Elapsed(seconds(10)),
                ])),
                pause(timing.timeout.mul_f64(0.75)),
                Kill(a()),
                Stop(producer()),
                Release(Flag(true)),
                Start(a()),
                done(),
            ],
            Self::Freeze => {
                let freeze = vec![
                    Freeze(a()),
                    quick(),
                    Wait(Condition(vec![
                        Test::Count(Measure::Members, Bound::at_most(1)),
                        Test::Blind(timing.session * 2),
                    ])),
                    pause(timing.session + seconds(1)),
                    Thaw(a()),
                    pause(seconds(3)),
                    Stop(producer()),
                    done(),
                ];
                [scale_out(), freeze].concat()
            }
        };
        [before, start, trial].concat()
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
