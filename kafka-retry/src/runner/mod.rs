//! The asynchronous half: takes tasks from the engine, runs them and reports their outcomes.

mod reporter;
mod workers;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::task::coop::has_budget_remaining;
use tokio::time::{Sleep, sleep, timeout_at};
use tracing::warn;

use self::reporter::{Reporter, Written};
use self::workers::Workers;
use crate::dead_letter::DeadLetters;
use crate::engine::{Outcome, Task, Ticket, Verdict};
use crate::failure::FailureKind;
use crate::poller::{COMMIT_GRACE, PollerHandle};
use crate::settings::Settings;
use crate::shared::Shared;
use crate::{Error, Failure, Record};

/// How long the runner keeps its thread before it lets the runtime's other tasks have it.
const TIME_SLICE: Duration = Duration::from_millis(1);
/// How long a shutdown waits for the group to hear that we leave.
const LEAVE_GRACE: Duration = Duration::from_secs(1);

pub(crate) struct Runner<'a, H, F> {
    shared: &'a Shared,
    settings: &'a Settings,
    workers: Workers<H, F>,
    dead_letters: Option<&'a DeadLetters>,
    writes: FuturesUnordered<BoxFuture<'a, Written>>,
    outcomes: Vec<(Ticket, Outcome)>,
    tasks: Vec<Task>,
    timer: Pin<Box<Sleep>>,
    reporter: Reporter<'a>,
}

/// Lets the polling thread commit and leave, also when the future of `run` is dropped.
impl<H, F> Drop for Runner<'_, H, F> {
    fn drop(&mut self) {
        let mut engine = self.shared.engine();
        for (ticket, _) in self
            .workers
            .finished
            .iter()
            .filter(|(_, result)| result.is_ok())
        {
            engine.report(*ticket, Outcome::Done, Instant::now());
        }
        let unfinished = engine.abandon_all();
        drop(engine);
        self.shared.stop();
        self.shared.metrics.breaker_open.set(0);
        if unfinished > 0 {
            warn!(
                event = "drain_timed_out",
                unfinished,
                "the run ended while calls were running: the next owner will repeat them"
            );
        }
    }
}

impl<'a, H, F> Runner<'a, H, F>
where
    H: FnMut(Record) -> F,
    F: Future<Output = Result<(), Failure>>,
{
    pub(crate) fn new(
        shared: &'a Shared,
        settings: &'a Settings,
        handler: H,
        dead_letters: Option<&'a DeadLetters>,
    ) -> Self {
        Self {
            shared,
            settings,
            workers: Workers::new(handler, settings.policy.attempt_timeout),
            dead_letters,
            writes: FuturesUnordered::new(),
            outcomes: Vec::new(),
            tasks: Vec::new(),
            timer: Box::pin(sleep(Duration::ZERO)),
            reporter: Reporter::new(shared, &settings.policy.give_up),
        }
    }

    pub(crate) async fn run(
        mut self,
        mut poller: PollerHandle,
        shutdown: impl Future,
    ) -> Result<(), Error> {
        let mut shutdown = pin!(shutdown);
        poll_fn(|cx| {
            if shutdown.as_mut().poll(cx).is_ready() {
                return Poll::Ready(());
            }
            self.work(cx);

            match self.shared.stopped_at().is_some() || poller.has_died(cx) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await;

        // The polling thread keeps these deadlines too, but it may be stuck inside the client.
        let deadline =
            self.shared.stop() + self.settings.drain_timeout + COMMIT_GRACE + LEAVE_GRACE;
        let handed_over = poll_fn(|cx| {
            let result = poller.poll_handed_over(cx);
            self.work(cx);
            result
        });
        let result = timeout_at(deadline.into(), handed_over).await.unwrap_or_else(|_| {
            warn!(
                event = "commit_refused",
                "the last commit got no answer before the shutdown deadline: the next owner may \
                 repeat some records"
            );
            Ok(())
        });
        let error = self.shared.take_error();
        drop(self);
        let _ = timeout_at(
            deadline.min(Instant::now() + LEAVE_GRACE).into(),
            poller.closed(),
        )
        .await;
        error.map_or(result, Err)
    }

    /// Works until there is nothing to do or the time slice is over, and arranges to be woken.
    fn work(&mut self, cx: &mut Context<'_>) {
        self.shared.runner.register(cx.waker());
        let began = Instant::now();
        let mut now = began;
        loop {
            let more_woken = self.workers.poll_woken(cx);
            if !more_woken {
                self.workers.time_out(now);
            }
            self.collect_outcomes(cx);
            let next_wake = self.exchange();
            let started = self.start_tasks();
            if !more_woken && !started && self.workers.finished.is_empty() {
                return self.wake_at(next_wake, cx);
            }
            now = Instant::now();
            if now - began >= TIME_SLICE || !has_budget_remaining() {
                return cx.waker().wake_by_ref();
            }
        }
    }

    fn wake_at(&mut self, next_wake: Option<Instant>, cx: &mut Context<'_>) {
        let Some(due) = next_wake
            .into_iter()
            .chain(self.workers.next_timeout())
            .min()
        else {
            return;
        };
        if self.timer.deadline() != due.into() {
            self.timer.as_mut().reset(due.into());
        }
        if self.timer.as_mut().poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
    }

    fn collect_outcomes(&mut self, cx: &mut Context<'_>) {
        let metrics = &self.shared.metrics;
        let mut successes = 0;
        for (ticket, result) in self.workers.finished.drain(..) {
            let outcome = match result {
                Ok(()) => {
                    successes += 1;
                    Outcome::Done
                }
                Err(failure) => {
                    metrics.failed_attempts(failure.kind).increment(1);
                    metrics
                        .filtered
                        .increment(u64::from(failure.kind == FailureKind::Filtered));
                    Outcome::Failed(failure.kind, failure.message())
                }
            };
            self.outcomes.push((ticket, outcome));
        }
        metrics.successful_attempts.increment(successes);
        metrics.handled.increment(successes);

        while !self.writes.is_empty()
            && let Poll::Ready(Some(written)) = self.writes.poll_next_unpin(cx)
        {
            self.reporter.log_write(&written);
            let outcome = written
                .result
                .map_or(Outcome::DeadLetterFailed, |()| Outcome::Done);
            self.outcomes.push((written.ticket, outcome));
        }
    }

    /// Trades all outcomes for new tasks under one lock, and logs once that is released.
    fn exchange(&mut self) -> Option<Instant> {
        let now = Instant::now();
        let mut engine = self.shared.engine();
        let report = |(ticket, outcome)| engine.report(ticket, outcome, now);
        let verdicts: Vec<Verdict> = self.outcomes.drain(..).filter_map(report).collect();
        engine.start(now, &mut self.tasks);
        let next_wake = engine.next_wake(now);
        let stale = engine.take_stale();
        let is_breaker_open = engine.is_breaker_open();
        drop(engine);

        if !stale.is_empty() {
            self.workers.drop_stale(&stale.into_iter().collect());
        }
        for verdict in verdicts {
            self.reporter.announce(verdict, now);
        }
        self.reporter.log_breaker(is_breaker_open, now);
        next_wake
    }

    fn start_tasks(&mut self) -> bool {
        let any = !self.tasks.is_empty();
        for Task {
            ticket,
            record,
            dead_letter,
        } in self.tasks.drain(..)
        {
            // A handler that blocks can make these wait beyond the end of their assignment.
            if record.source().has_ended() {
                continue;
            }
            match dead_letter.zip(self.dead_letters) {
                None => self.workers.start(ticket, record),
                Some((reason, dead_letters)) => self.writes.push(Box::pin(async move {
                    let result = dead_letters.write(&record, &reason).await;
                    Written {
                        ticket,
                        record,
                        reason,
                        result,
                    }
                })),
            }
        }
        any
    }
}
