//! Plays a timeline with real processes on a topic of its own, and audits what the group did.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use broker::{Broker, Cluster, Joined, Progress, Status};
use common::kafka::Topic;
use mock_service::api::now_ms;
use nix::sys::signal::Signal;
use rdkafka::error::RDKafkaErrorCode;
use tokio_util::sync::CancellationToken;

use crate::harness::Harness;
use crate::observer::Observer;
use crate::plan::{Plan, Program};
use crate::player::Player;
use crate::recording::Recording;
use crate::scenario::Target;
use crate::stack::MOCK;
use crate::stage::Stage;

/// Runs `plan`, with each process's log in `logs`. `None` if the shutdown came first.
/// An error cancels `shutdown`, which ends the runs beside this one. They still clean up.
pub async fn play(
    plan: &Plan,
    cluster: Option<&Cluster>,
    logs: &Path,
    progress: &dyn Progress,
    shutdown: &CancellationToken,
) -> Result<Option<Recording>> {
    if shutdown.is_cancelled() {
        return Ok(None);
    }
    let status = &progress.start(&plan.name);
    let mut broker = Broker::new(cluster).inspect_err(|_| shutdown.cancel())?;
    let result = async {
        let partitions = Topic::read(&plan.stack.producer.env(&plan.producer))?.partitions;
        let created = create_topics(plan, &mut broker, partitions).await?;
        let checked = shutdown.run_until_cancelled(broker.check_group(&plan.group, &plan.topic));
        checked.await.transpose()?;
        // Dropping the run kills its processes.
        let played = shutdown.run_until_cancelled(record(plan, &broker, &created, logs, status));
        played.await.transpose()
    }
    .await;
    status("cleaning up");
    let joined = result
        .iter()
        .flatten()
        .find_map(|it| it.seen.joined.as_ref());
    for leftover in clean_up(plan, &broker, joined).await {
        progress.note(&leftover);
    }
    result.inspect_err(|_| shutdown.cancel())
}

/// Returns a sentence for each thing that is left on the broker.
async fn clean_up(plan: &Plan, broker: &Broker<'_>, joined: Option<&Joined>) -> Vec<String> {
    let progress_topic = (plan.stack.progress_topic)(&plan.group);
    let mut left = broker.clean_up(&plan.group, &progress_topic, joined).await;
    if let Program::Service(service) = plan.program
        && broker.is_the_users()
    {
        let (config, group) = (broker.config().clone(), plan.group.clone());
        let remove = move || service.remove_group_settings(&config, &group);
        if let Ok(Err(why)) = tokio::task::spawn_blocking(remove).await {
            let group = &plan.group;
            left.push(format!(
                "could not remove the settings of the group {group}: {why}"
            ));
        }
    }
    left
}

/// Returns their names. On the user's cluster the program must get no topic that others use.
async fn create_topics(
    plan: &Plan,
    broker: &mut Broker<'_>,
    partitions: i32,
) -> Result<Vec<String>> {
    let mut created = Vec::new();
    let outlets = plan.retry_topics.iter().chain(&plan.output_topic);
    for topic in [&plan.topic, &plan.dead_letter_topic]
        .into_iter()
        .chain(outlets)
    {
        match broker.create_topic(topic, partitions).await {
            Ok(()) => created.push(topic.clone()),
            Err(error) if error.downcast_ref() == Some(&RDKafkaErrorCode::TopicAlreadyExists) => {
                anyhow::ensure!(
                    *topic != plan.topic && !broker.is_the_users(),
                    "the topic {topic} exists, and a check writes only to one that it has made: use --broker kafka, or a cluster without it"
                );
            }
            Err(error) => return Err(error),
        }
    }
    Ok(created)
}

async fn record(
    plan: &Plan,
    broker: &Broker<'_>,
    created: &[String],
    logs: &Path,
    status: &Status,
) -> Result<Recording> {
    let started = Instant::now();
    let mut stage = Stage::new(plan, broker, logs)?;
    let mock_url = stage.start_mock().await?;
    if let Some(subject) = plan.program.subject() {
        let harness = Harness::start(plan, subject, broker, created, &mock_url).await?;
        stage.harness = Some(Arc::new(harness));
    }
    let observer = Observer::new(plan, broker, &mock_url)?;
    let mut player = Player {
        plan,
        stage,
        observer,
        broker,
        status,
        ignored_sigterm: false,
        missed_fault: false,
        first_fault_ms: None,
        disturbed_at_ms: None,
    };

    let mut stalled = None;
    for step in &plan.timeline {
        if let Err(reason) = player.play(step).await? {
            player.stage.note_step(&format!("gave up: {reason}"));
            stalled = Some((step.clone(), reason));
            break;
        }
    }
    let (timeline, ended_at_ms) = (player.stage.journal.entries(), now_ms());
    let harness = player.stage.harness.clone();
    if let Some(harness) = &harness {
        harness.feed.stop().await;
    }
    player.stage.recorder.step("stop all that still runs");
    // A last commit that skips something shows only after the stop.
    let (mock, mut running) = (Target(MOCK.to_owned()), player.stage.running());
    running.retain(|target| *target != mock);
    player.stop(&running).await?;
    player.stage.signal(&mock, Signal::SIGCONT);
    if !player.stage.is_running(&mock) {
        player.stage.start_mock().await?;
    }
    let (counts, audit) = player.observer.conclude(&player.stage).await?;
    let (mut calls, mut seen) = Default::default();
    if let Some(harness) = &harness {
        (calls, seen) = (
            player.observer.calls().await?,
            harness.sightings(&audit).await,
        );
    }
    let poison = player.observer.mock.faults().await?.all.poison;
    player.stage.kill_all().await;
    let began_ms = player
        .first_fault_ms
        .map(|it| it.max(player.observer.first_call_ms.unwrap_or(it)));
    let evicted_after = (player.observer.evictions_ms.first().zip(began_ms))
        .and_then(|(evicted, began)| u64::try_from(evicted - began).ok());
    Ok(Recording {
        counts,
        audit,
        calls,
        seen,
        missed_fault: player.missed_fault,
        evicted_after: evicted_after.map(Duration::from_millis),
        disturbed_at_ms: player.disturbed_at_ms,
        ended_at_ms,
        poison: poison.into_iter().flatten().collect(),
        incompatibility: broker.incompatibility(),
        timeline,
        events: player.stage.recorder.finish(&player.observer.evictions_ms),
        stalled,
        ignored_sigterm: player.ignored_sigterm,
        member_logs: player.stage.member_logs,
        seconds: (started.elapsed().as_secs_f64() * 10.0).round() / 10.0,
    })
}
