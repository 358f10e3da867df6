//! The processes of one run: the mock service, the producer and the group's members.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use audit::Interruption;
use broker::{Broker, elapsed_ms};
use cluster::is_about_connecting;
use nix::sys::signal::Signal;
use process::{Process, describe_exit, service_command};
use tempfile::TempDir;
use tokio::process::Command;

use crate::event::ProcessState;
use crate::harness::Harness;
use crate::journal::Journal;
use crate::plan::{Plan, Program};
use crate::recorder::{LOG_CALLS, Recorder};
use crate::scenario::{BURST, Target};
use crate::stack::{MOCK, PRODUCER, Runnable, Variables, variables};

/// How far the sight of a departure can be from its cause: samples take time, and so does an exit.
const SLACK_MS: i64 = 3000;
/// A killed member is gone when its session runs out. This is Kafka's default, which also holds
/// for a program that ignores ours, and under `group.protocol=consumer`.
const USUAL_SESSION: Duration = Duration::from_secs(45);

struct Actor {
    process: Process,
    /// When the timeline asked it to end, in milliseconds as the next.
    stopped_at: Option<i64>,
    frozen_at: Option<i64>,
}

pub(crate) struct Stage<'a> {
    pub(crate) journal: Journal,
    pub(crate) recorder: Recorder,
    pub(crate) crashes: u64,
    /// The plan's, with what the timeline has changed.
    pub(crate) producer: Variables,
    pub(crate) member_logs: BTreeMap<Target, PathBuf>,
    pub(crate) all_members_crashed: bool,
    /// How often a member was started.
    pub(crate) starts: usize,
    /// What stands around the user's program.
    pub(crate) harness: Option<Arc<Harness>>,
    plan: &'a Plan,
    broker: &'a Broker<'a>,
    mock_address: String,
    logs: PathBuf,
    /// The mock's ledger, and a folder for each member: its own disk.
    scratch: TempDir,
    actors: BTreeMap<Target, Actor>,
    past_interruptions: Vec<Interruption>,
}

impl<'a> Stage<'a> {
    pub(crate) fn new(plan: &'a Plan, broker: &'a Broker<'a>, logs: &Path) -> Result<Self> {
        fs::create_dir_all(logs)
            .with_context(|| format!("cannot make the folder {}", logs.display()))?;
        Ok(Self {
            journal: Journal::new(&plan.topic),
            recorder: Recorder::new(),
            crashes: 0,
            producer: plan.producer.clone(),
            plan,
            broker,
            mock_address: "127.0.0.1:0".to_owned(),
            logs: logs.to_owned(),
            scratch: tempfile::tempdir().context("cannot make a scratch folder")?,
            actors: BTreeMap::new(),
            member_logs: BTreeMap::new(),
            all_members_crashed: false,
            starts: 0,
            harness: None,
            past_interruptions: Vec::new(),
        })
    }

    pub(crate) fn note_step(&self, text: &str) {
        self.journal.step(text);
        self.recorder.step(text);
    }

    /// Returns its URL once it listens. A restart keeps the port and the ledger.
    pub(crate) async fn start_mock(&mut self) -> Result<String> {
        let target = Target(MOCK.to_owned());
        let mut command = self.own_service(&target, self.plan.stack.mock, &self.plan.mock)?;
        command
            .env("LISTEN_ADDR", &self.mock_address)
            .env("RUST_LOG", LOG_CALLS)
            .env("DEFAULT_GROUP", &self.plan.group);
        self.spawn(&target, command)?;
        let deadline = Instant::now() + Duration::from_secs(60);
        while Instant::now() < deadline {
            if let Some(address) = self.journal.take_listening_address() {
                self.mock_address = address;
                return Ok(format!("http://{}", self.mock_address));
            }
            self.reap().await?;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        bail!("the mock service did not start")
    }

    /// A second producer, which writes `count` records as fast as it can and exits.
    pub(crate) fn start_burst(&mut self, count: u64) -> Result<Target> {
        let target = Target(BURST.to_owned());
        let mut command = self.own_service(&target, self.plan.stack.producer, &self.producer)?;
        command
            .env("RECORD_COUNT", count.to_string())
            .env("RECORDS_PER_SECOND", "1000000");
        self.spawn(&target, command)?;
        Ok(target)
    }

    pub(crate) async fn start(&mut self, target: &Target) -> Result<()> {
        let mut command = match (target.0.as_str(), &self.plan.program) {
            (MOCK, _) => return self.start_mock().await.map(drop),
            (PRODUCER, _) => self.own_service(target, self.plan.stack.producer, &self.producer)?,
            (_, Program::Service(service)) => {
                // The broker then describes the member by its name, unless the scenario gives another.
                let mut named = variables([("KAFKA_CLIENT_ID", &target.0)]);
                named.extend(self.plan.member.clone());
                self.own_service(target, *service, &named)?
            }
            (_, Program::Command(_)) => {
                let harness = self.harness.as_ref().context("the trial is not set up")?;
                let variables = (self.plan.member.iter()).map(|(name, it)| (&**name, &**it));
                harness
                    .command(target, variables.chain(self.whereabouts()))
                    .await?
            }
        };
        if target.is_member() {
            if self.is_own(target) {
                let url = format!("http://{}/service?member={target}", self.mock_address);
                command.env("KAFKA_EXTERNAL_SERVICE_URL", url);
            }
            self.starts += 1;
            self.member_logs.insert(target.clone(), self.log_of(target));
            self.all_members_crashed = false;
        }
        self.spawn(target, command)
    }

    fn whereabouts(&self) -> [(&str, &str); 3] {
        [
            ("KAFKA_BOOTSTRAP_SERVER", self.broker.address()),
            ("KAFKA_BOOTSTRAP_SERVERS", self.broker.address()),
            ("KAFKA_TOPIC", &self.plan.topic),
        ]
    }

    /// Of the user's shell only the login reaches it, so that a run ends the same anywhere.
    fn own_service(
        &self,
        target: &Target,
        service: &dyn Runnable,
        variables: &Variables,
    ) -> Result<Command> {
        let mut command = match self.stand_in(target) {
            [] => service_command(service.name())?,
            [program, arguments @ ..] => {
                let mut command = Command::new(program);
                command.args(arguments);
                command
            }
        };
        for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
            let is_setting = name.starts_with("KAFKA_") || (self.plan.stack.declares)(&name);
            if is_setting && (!self.broker.is_the_users() || !is_about_connecting(&name)) {
                command.env_remove(name);
            }
        }
        if !self.stand_in(target).is_empty() {
            // It cannot know the lesson's defaults.
            command.envs(service.env(variables).effective());
        }
        let folder = self.scratch.path().join(&target.0);
        fs::create_dir_all(&folder)?;
        for disk in ["KAFKA_OFFSET_STORE_PATH", "LEDGER_DIR"] {
            command.envs(service.declares(disk).then_some((disk, &folder)));
        }
        command.envs(variables).envs(self.whereabouts());
        command.env("LOG_FORMAT", "json");
        Ok(command)
    }

    fn spawn(&mut self, target: &Target, command: Command) -> Result<()> {
        let path = self.log_of(target);
        let log = File::options().create(true).append(true).open(&path);
        let mut log = log.with_context(|| format!("cannot write {}", path.display()))?;
        let is_own = self.is_own(target);
        let (journal, name) = (self.journal.clone(), target.clone());
        let recorder = self.recorder.clone();
        let on_line = move |line: &str| {
            if name.0 == MOCK && recorder.call(line) {
                return;
            }
            // A full disk costs the log, not the run.
            _ = log.write_all(format!("{line}\n").as_bytes());
            if is_own {
                journal.read(&name, line);
            }
        };
        let process = match is_own && self.stand_in(target).is_empty() {
            true => Process::start(command, on_line)?,
            false => Process::start_guarded(command, on_line)?,
        };
        let actor = Actor {
            process,
            stopped_at: None,
            frozen_at: None,
        };
        self.actors.insert(target.clone(), actor);
        self.recorder.process(target, ProcessState::Running);
        Ok(())
    }

    fn stand_in(&self, target: &Target) -> &[OsString] {
        match target.is_member() {
            true => &self.plan.stand_in,
            false => &[],
        }
    }

    /// Whether it is one of the stack's services, not the user's program.
    fn is_own(&self, target: &Target) -> bool {
        !target.is_member() || matches!(self.plan.program, Program::Service(_))
    }

    pub(crate) fn signal(&mut self, target: &Target, signal: Signal) {
        let Some(actor) = self.actors.get_mut(target) else {
            return;
        };
        match signal {
            Signal::SIGSTOP => {
                actor.frozen_at.get_or_insert(elapsed_ms());
                self.recorder.process(target, ProcessState::Frozen);
            }
            Signal::SIGCONT => {
                let frozen_at = actor.frozen_at.take().filter(|_| target.is_member());
                if let Some(since_ms) = frozen_at {
                    self.past_interruptions.push(freeze(since_ms));
                    self.recorder.process(target, ProcessState::Running);
                }
            }
            _ => _ = actor.stopped_at.get_or_insert(elapsed_ms()),
        }
        actor.process.signal(signal);
    }

    pub(crate) async fn kill(&mut self, target: &Target) {
        self.signal(target, Signal::SIGKILL);
        self.remove(target).await;
    }

    pub(crate) async fn kill_all(&mut self) {
        for target in self.running() {
            self.kill(&target).await;
        }
    }

    /// Notes who has exited. A member's exit that nobody asked for is a crash, whatever its code.
    pub(crate) async fn reap(&mut self) -> Result<()> {
        for target in self.running() {
            let Some(actor) = self.actors.get_mut(&target) else {
                continue;
            };
            let Some(status) = actor.process.exit_status() else {
                continue;
            };
            if actor.stopped_at.is_some() {
                // A wrapper script dies at once, and its program still has the grace to finish.
                if !actor.process.has_survivors() {
                    self.remove(&target).await;
                }
                continue;
            }
            self.remove(&target).await;
            let is_bad_setting = status.code() == Some(2)
                && self.is_own(&target)
                && self.stand_in(&target).is_empty();
            if target.is_member() && !is_bad_setting {
                self.journal.exited(&target, &describe_exit(status));
                self.crashes += 1;
                self.all_members_crashed = !self.actors.keys().any(Target::is_member);
            } else if !status.success() {
                let exit = format!("{target} {}", describe_exit(status));
                bail!(self.journal.last_error().unwrap_or(exit));
            }
        }
        Ok(())
    }

    async fn remove(&mut self, target: &Target) {
        let Some(actor) = self.actors.remove(target) else {
            return;
        };
        let state = (actor.stopped_at).map_or(ProcessState::Crashed, |_| ProcessState::Ended);
        self.recorder.process(target, state);
        if target.is_member() {
            self.past_interruptions.extend(actor.frozen_at.map(freeze));
            // An exit that nobody asked for is noticed a little late.
            let since_ms = actor.stopped_at.unwrap_or(elapsed_ms() - SLACK_MS);
            self.past_interruptions.push(self.exit(since_ms));
        }
        actor.process.finish().await;
    }

    /// A member that ends leaves the group as it closes, or else when its session runs out. If
    /// it was joining, that session begins only when the rebalance is over.
    fn exit(&self, since_ms: i64) -> Interruption {
        let session_ms = self.session().max(USUAL_SESSION).as_millis() as i64;
        Interruption {
            during_ms: since_ms..=elapsed_ms() + 3 * session_ms + SLACK_MS,
            departures: 1,
        }
    }

    /// The members' session timeout. The user's program may have its own.
    pub(crate) fn session(&self) -> Duration {
        let own = (self.harness.as_ref()).and_then(|harness| harness.joined()?.session);
        own.unwrap_or(self.plan.session)
    }

    /// A broker that was away since then may have forgotten any member, once or twice.
    pub(crate) fn excuse_departures(&mut self, since_ms: i64) {
        self.past_interruptions.push(Interruption {
            departures: 2 * self.starts,
            ..self.exit(since_ms)
        });
    }

    pub(crate) fn interruptions(&self) -> Vec<Interruption> {
        let mut all = self.past_interruptions.clone();
        for (_, member) in self.actors.iter().filter(|(target, _)| target.is_member()) {
            all.extend(member.stopped_at.map(|since_ms| self.exit(since_ms)));
            all.extend(member.frozen_at.map(freeze));
        }
        all
    }

    pub(crate) fn running(&self) -> Vec<Target> {
        self.actors.keys().cloned().collect()
    }

    pub(crate) fn is_running(&self, target: &Target) -> bool {
        self.actors.contains_key(target)
    }

    fn log_of(&self, target: &Target) -> PathBuf {
        self.logs.join(format!("{target}.log"))
    }
}

/// The session runs out during the freeze, and on waking the client may leave again for its missed poll.
fn freeze(since_ms: i64) -> Interruption {
    Interruption {
        during_ms: since_ms..=elapsed_ms() + SLACK_MS,
        departures: 2,
    }
}
