//! What each step of a timeline does.

use anyhow::{Context, Result, bail};
use broker::elapsed_ms;
use mock_service::api::{Faults, now_ms};
use nix::sys::signal::Signal;
use process::STOP_GRACE;
use settings::Short;

use crate::event::ProcessState;
use crate::player::{Played, Player};
use crate::scenario::{Outlet, Step, Target};
use crate::stack::{PRODUCER, variables};

impl Player<'_> {
    pub(crate) async fn play(&mut self, step: &Step) -> Played {
        if !matches!(step, Step::Wait(_) | Step::Require(_)) {
            self.stage.note_step(&step.to_string());
        }
        match step {
            Step::Faults(_) | Step::Outage(_) => {
                _ = self.first_fault_ms.get_or_insert(elapsed_ms())
            }
            Step::Start(_) if self.stage.starts == 0 => {}
            Step::Start(it)
            | Step::Stop(it)
            | Step::Kill(it)
            | Step::Restart(it)
            | Step::Freeze(it)
                if !it.is_member() => {}
            Step::Start(_)
            | Step::Stop(_)
            | Step::Kill(_)
            | Step::Restart(_)
            | Step::Freeze(_)
            | Step::RestartBroker(_) => {
                self.disturbed_at_ms.get_or_insert(now_ms());
            }
            _ => {}
        }
        // The user's program has a harness, which writes the records in place of the producer.
        let (harness, mock) = (self.stage.harness.clone(), &self.observer.mock);
        let failed = || format!("cannot {step}");
        match (step, harness.as_deref()) {
            (Step::Wait(condition), _) => return self.wait_for(condition).await,
            (Step::Require(condition), _) => {
                self.missed_fault |= !self.holds_now(condition).await?
            }

            (Step::Produce(count), None) => {
                let producer = self.stage.start_burst(count.0)?;
                let has_ended = |player: &Player<'_>| !player.stage.is_running(&producer);
                return self.wait_until(|it| it.plan.step_timeout, has_ended).await;
            }
            (Step::Produce(count), Some(harness)) => {
                (0..count.0).try_for_each(|_| harness.feed.write(None))?;
                harness.feed.flush().await?;
            }
            (Step::ProduceOdd(odd), Some(harness)) => {
                harness.feed.write(Some(*odd))?;
                harness.feed.flush().await?;
            }
            (Step::Start(target), Some(harness)) if target.0 == PRODUCER => harness.feed.start(),
            (Step::Stop(target), Some(harness)) if target.0 == PRODUCER => {
                harness.feed.stop().await;
                harness.feed.flush().await?;
            }
            (Step::KeyPrefix(prefix), _) => {
                let variable = variables([("KEY_PREFIX", &prefix.0)]);
                self.stage.producer.extend(variable);
            }

            (Step::Start(target), _) if self.stage.is_running(target) => {
                return Ok(Err(format!("{target} runs already")));
            }
            (Step::Start(target), _) => self.stage.start(target).await?,
            (Step::Stop(target), _) => self.stop(std::slice::from_ref(target)).await?,
            (Step::Restart(target), _) => {
                self.stop(std::slice::from_ref(target)).await?;
                self.stage.start(target).await?;
            }
            (Step::Kill(target), _) => self.stage.kill(target).await,
            (Step::Freeze(target), _) => self.stage.signal(target, Signal::SIGSTOP),
            (Step::Thaw(target), _) => self.stage.signal(target, Signal::SIGCONT),

            (Step::Outage(length), _) => {
                let outage = Faults {
                    outage_ms: Some(length.0.as_millis() as u64),
                    ..Faults::default()
                };
                let state = mock.set_faults(None, &outage).await.with_context(failed)?;
                self.stage.recorder.faults(&state.all);
            }
            (Step::Faults(faults), _) => {
                let state = mock.set_faults(None, faults).await.with_context(failed)?;
                self.stage.recorder.faults(&state.all);
            }
            (Step::Hold(hold), harness) => {
                harness.inspect(|it| it.note_hold(true));
                mock.hold(None, hold).await.with_context(failed)?;
            }
            (Step::Release(_), harness) => {
                harness.inspect(|it| it.note_hold(false));
                mock.release(None).await.with_context(failed)?;
            }

            (Step::RefuseWrites(outlet), Some(harness)) => {
                let refuses = harness.refuse_writes(*outlet, true).await?;
                match outlet {
                    Outlet::Output => self.observer.has_refused_output |= refuses,
                    Outlet::DeadLetters => self.missed_fault |= !refuses,
                }
            }
            (Step::AcceptWrites(outlet), Some(harness)) => {
                harness.refuse_writes(*outlet, false).await?;
            }
            (Step::RestartBroker(away), Some(harness)) => {
                let since_ms = elapsed_ms();
                self.broker.stop().await?;
                tokio::time::sleep(away.0).await;
                self.broker.start().await?;
                self.stage.excuse_departures(since_ms);
                harness.feed.flush().await?;
            }
            (
                Step::ProduceOdd(_)
                | Step::RefuseWrites(_)
                | Step::AcceptWrites(_)
                | Step::RestartBroker(_),
                None,
            ) => bail!("only a trial can {step}"),
        }
        Ok(Ok(()))
    }

    /// SIGTERM, and SIGKILL for those that outlive the grace.
    pub(crate) async fn stop(&mut self, targets: &[Target]) -> Result<()> {
        // One that has exited already has crashed, and must not pass for stopped.
        self.stage.reap().await?;
        for target in targets {
            self.stage.signal(target, Signal::SIGCONT);
            self.stage.signal(target, Signal::SIGTERM);
        }
        let have_ended =
            |player: &Player<'_>| !targets.iter().any(|it| player.stage.is_running(it));
        if self.wait_until(|_| STOP_GRACE, have_ended).await?.is_err() {
            self.ignored_sigterm = true;
            let step = format!("no exit within {} of SIGTERM: killed", Short(STOP_GRACE));
            self.stage.note_step(&step);
            for target in targets {
                if self.stage.is_running(target) {
                    (self.stage.recorder).process(target, ProcessState::IgnoredSigterm);
                }
                self.stage.kill(target).await;
            }
        }
        Ok(())
    }
}
