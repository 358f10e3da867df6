//! Waiting for a step's condition, while the observer keeps sampling.

use std::cell::OnceCell;
use std::time::{Duration, Instant};

use anyhow::Result;
use settings::Short;

use crate::observer::SAMPLE_INTERVAL;
use crate::player::{Played, Player};
use crate::scenario::{Condition, Counts, Measure, Target, Test};
use crate::stack::PRODUCER;

/// A client may be refused one request, and go on with another.
const SECOND_THOUGHTS: Duration = Duration::from_secs(10);

/// What a team's whole service may need more than a small consumer, before its first call.
const SLOW_START: Duration = Duration::from_secs(30);

/// A program whose commit runs ahead of its work may still hold what looks lost, between two calls.
const LAST_CHANCE: Duration = Duration::from_secs(5);

impl Player<'_> {
    /// `first_counts` are those of the step's first sample.
    fn passes(&self, test: &Test, started: Instant, first_counts: &OnceCell<Counts>) -> bool {
        let (stage, observer) = (&self.stage, &self.observer);
        let counts = observer.counts_since(started);
        match *test {
            Test::Elapsed(time) => started.elapsed() >= time,
            Test::Done => {
                let may_still_come =
                    |since: Instant| since.max(started).elapsed() < LAST_CHANCE + self.extra_time();
                let lost_since = observer.lost_since.filter(|_| stage.harness.is_some());
                !stage.is_running(&Target(PRODUCER.to_owned()))
                    && !lost_since.is_some_and(may_still_come)
                    && observer.all_committed_since(started)
            }
            Test::Count(measure, bound) => counts.is_some_and(|it| bound.admits(it.get(measure))),
            Test::Rises(measure) => counts.is_some_and(|counts| {
                counts[measure] > first_counts.get_or_init(|| counts.clone())[measure]
            }),
            Test::Logs(ref target, ref event) => stage.journal.has_logged(target, event),
            Test::Exits(ref target) => !stage.is_running(target),
            Test::Unobserved(time) => {
                started.elapsed() >= time
                    && counts.is_some_and(|it| it.get(Measure::Members).is_none())
            }
            Test::Stable => counts.is_some() && !observer.is_rebalancing,
            Test::Idle(time) => {
                let since = self.idle_since(started);
                counts.is_some() && since.elapsed() >= time + self.extra_time()
            }
        }
    }

    /// Since when in this step the program could have finished a record, and has not. Nobody can
    /// during a rebalance, but one that never ends is no excuse.
    fn idle_since(&self, started: Instant) -> Instant {
        let progressed_at = self.observer.progressed_at.max(started);
        let rebalanced_at = self.observer.rebalanced_at.unwrap_or(started);
        rebalanced_at.clamp(progressed_at, progressed_at + 3 * self.stage.session())
    }

    fn extra_time(&self) -> Duration {
        (self.plan.program.subject()).map_or(Duration::ZERO, |it| it.extra_time)
    }

    /// How long a step that began at `started` may take.
    fn step_timeout(&self, condition: &Condition, started: Instant) -> Duration {
        let mut timeout = self.plan.step_timeout + self.extra_time();
        let Some(subject) = self.plan.program.subject() else {
            return timeout;
        };
        if subject.sample.is_the_users && self.observer.first_call_ms.is_none() {
            timeout += SLOW_START;
        }
        // The user's program is not late while it still finishes records, however slowly.
        if condition.0.contains(&Test::Done) {
            timeout += self.idle_since(started) - started;
        }
        // With a session of its own, the group waits that long for the dead, and as long again
        // for one that was joining.
        if self.disturbed_at_ms.is_some() || !self.observer.evictions_ms.is_empty() {
            timeout += 2 * self.stage.session().saturating_sub(self.plan.session);
        }
        timeout
    }

    pub(crate) async fn wait_for(&mut self, condition: &Condition) -> Played {
        let (started, first_counts) = (Instant::now(), OnceCell::new());
        let holds = |player: &Player<'_>| {
            (condition.0.iter()).any(|test| player.passes(test, started, &first_counts))
        };
        let limit = condition.time_limit();
        let hopeless = |player: &Player<'_>| {
            let is_shut_out =
                started.elapsed() >= SECOND_THOUGHTS && player.broker.incompatibility().is_some();
            match limit {
                // With every member crashed, only time can still pass.
                None if player.stage.all_members_crashed => Some("every member has exited"),
                None if is_shut_out => Some("the broker does not serve the client"),
                _ => None,
            }
        };
        let ends = |player: &Player<'_>| holds(player) || hopeless(player).is_some();
        let timeout =
            |player: &Player<'_>| limit.unwrap_or_else(|| player.step_timeout(condition, started));
        let mut reason = match self.wait_until(timeout, ends).await? {
            Ok(()) if holds(self) => return Ok(Ok(())),
            Ok(()) => return Ok(Err(hopeless(self).unwrap_or_default().to_owned())),
            Err(reason) => reason,
        };
        for test in &condition.0 {
            if let Test::Logs(target, event) = test
                && let Some(nearest) = self.stage.journal.nearest_event(target, event)
            {
                reason += &format!("; of what {target} logged, the nearest is {nearest}");
            }
        }
        Ok(Err(reason))
    }

    /// By the next sample.
    pub(crate) async fn holds_now(&mut self, condition: &Condition) -> Result<bool> {
        let started = Instant::now();
        let is_sampled = |player: &Player<'_>| player.observer.counts_since(started).is_some();
        _ = self
            .wait_until(|player| player.plan.step_timeout, is_sampled)
            .await?;
        Ok((condition.0.iter()).any(|test| self.passes(test, started, &OnceCell::new())))
    }

    /// A real poll interval makes waits of minutes, which must not keep a core busy. The first call
    /// and a departure after a signal are still seen at once, since their times matter.
    fn pause(&self, waited: Duration, timeout: Duration) -> Duration {
        let is_calm = self.stage.harness.is_some()
            && self.observer.first_call_ms.is_some()
            && self.disturbed_at_ms.is_none();
        let longest = Duration::from_secs(if is_calm { 2 } else { 0 });
        let pause = (waited / 20)
            .min(longest)
            .min(timeout.saturating_sub(waited));
        pause.max(SAMPLE_INTERVAL)
    }

    /// Keeps sampling meanwhile, so that no member comes and goes unseen.
    pub(crate) async fn wait_until(
        &mut self,
        timeout: impl Fn(&Player<'_>) -> Duration,
        holds: impl Fn(&Player<'_>) -> bool,
    ) -> Played {
        let started = Instant::now();
        loop {
            // In this order: a sample taken after an exit has all that the process did.
            self.stage.reap().await?;
            // A slow broker must not stretch a pause: the next step may have to meet a call in flight.
            let time_left = timeout(self).saturating_sub(started.elapsed());
            _ = tokio::time::timeout(time_left, self.observer.sample(&self.stage)).await;
            let (summary, last) = (self.observer.summary(), self.stage.journal.last());
            (self.status)(&format!("{summary}  {last}"));
            let timeout = timeout(self);
            let is_late = started.elapsed() >= timeout;
            if is_late {
                self.stage.reap().await?;
            }
            if holds(self) {
                return Ok(Ok(()));
            } else if is_late {
                return Ok(Err(format!("not within {} ({summary})", Short(timeout))));
            }
            tokio::time::sleep(self.pause(started.elapsed(), timeout)).await;
        }
    }
}
