//! `retry-lab up`: the Compose stack as plain processes.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use broker::Broker;
use common::Shutdown;
use common::kafka::{Topic, dead_letter_topic};
use common::logging::printable;
use common::settings::{Address, Env, Millis, clean, without_secret};
use mock_service::api::MockClient;
use nix::sys::signal::Signal;
use player::{MOCK, PRODUCER, Runnable, Variables, variables};
use process::{Process, STOP_GRACE, describe_exit, service_command};
use report::style::{BOLD, RED, YELLOW, paint};
use serde::Deserialize;
use textwrap::WordSplitter::NoHyphenation;

use crate::broker_args::BrokerArgs;
use crate::command_line::{self, quoted};
use crate::output::say;
use crate::overrides::{self, Override};
use crate::real_calls;
use crate::services::{self, LAG_UI, SERVICES, Service};

const EXAMPLES: &str = "\
Examples:
  retry-lab up
  retry-lab up --set mock-service.PERCENT_OF_ERROR=100 no-retry-consumer infinite-retries-consumer
  retry-lab up --set offsets-consumer.CRASH_AFTER_RECORDS=10 offsets-consumer
  retry-lab up --broker kafka
  retry-lab up --bootstrap-server 127.0.0.1:29092";

const COLOURS: [u8; 8] = [36, 32, 35, 34, 96, 92, 95, 94];
/// Of a text that is folded here. With a service's name before it, it is about as wide as a log line.
const TEXT_WIDTH: usize = 110;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// Run only these. A consumer brings the producer and the mock service with it
    #[arg(value_name = "SERVICE", value_parser = services::find)]
    services: Vec<&'static Service>,
    /// Bring no service that is not named
    #[arg(long)]
    no_deps: bool,
    /// Set a variable: of one service, or of each that has it
    #[arg(long = "set", value_name = "[SERVICE.]VARIABLE=VALUE")]
    overrides: Vec<Override>,
    #[command(flatten)]
    broker: BrokerArgs,
}

struct Container {
    service: &'static Service,
    variables: Variables,
    /// Those that were chosen for it, as they may be shown.
    chosen: String,
    prefix: String,
    process: Option<Process>,
}

pub(crate) async fn up(args: Args, shutdown: &Shutdown) -> Result<ExitCode> {
    let chosen = choose(&args);
    let running = Vec::from_iter(chosen.iter().map(|&it| it as &dyn Runnable));
    overrides::check_all_apply(&args.overrides, &running)?;
    let width = chosen.iter().map(|it| it.name.len()).max().unwrap_or(0);
    let prefix = |name: &str, style| paint(&format!("{name:width$} |"), style);
    let (inherited, mut stack) = (Env::from_process(&[]), Vec::new());
    for (service, colour) in chosen.into_iter().zip(COLOURS.into_iter().cycle()) {
        let pairs = inherited.effective().into_iter();
        let own = pairs.filter(|(name, _)| service.takes(name));
        let mut variables = service.demo_variables();
        variables.extend(own.map(|(name, value)| (name.into(), value.into())));
        overrides::apply(&args.overrides, service, &mut variables);
        stack.push(Container {
            service,
            chosen: shown(&variables),
            variables,
            prefix: prefix(service.name, colour),
            process: None,
        });
    }

    let Some(cluster) = shutdown
        .run_until_cancelled(args.broker.connect_for_the_stack())
        .await
    else {
        return Ok(ExitCode::SUCCESS);
    };
    let cluster = cluster?;
    for service in running.iter().filter(|_| cluster.is_none()) {
        if let (Some(reason), name) = (service.needs_real_kafka(), service.name()) {
            bail!("{reason} Run {name} with --broker kafka, or with --bootstrap-server HOST:PORT.");
        }
    }
    let mut broker = Broker::new(cluster.as_ref())?;
    let scratch = tempfile::tempdir().context("cannot make a scratch folder")?;
    let outlives_us = cluster.is_some() && !args.broker.starts_one();
    tell_the_page_how_to_start_again(&mut stack, &inherited, outlives_us);
    let addresses = wire_up(&mut stack, &mut broker, scratch.path()).await?;
    let kind = cluster.as_ref().map_or("embedded broker", |_| "broker");
    let (kafka, address) = (prefix("kafka", BOLD), broker.address());
    say(&format!(
        "{kafka} {kind} on {address}{addresses}; Ctrl-C stops"
    ));

    // The mock service goes first: its ledger cannot speak for records that are older than it.
    stack.sort_by_key(|container| container.service.name != MOCK);
    for container in &mut stack {
        container.start(shutdown)?;
        if container.service.name == MOCK {
            let waited = shutdown.run_until_cancelled(container.wait_for_ledger());
            waited.await.transpose()?;
        }
    }
    let result = supervise(&mut stack, shutdown).await;
    stop(&mut stack).await;
    result
}

fn shown(variables: &Variables) -> String {
    let pairs =
        (variables.iter()).map(|(name, value)| format!("{name}={}", without_secret(name, value)));
    match variables.is_empty() {
        true => "its defaults".to_owned(),
        false => printable(&Vec::from_iter(pairs).join(" ")),
    }
}

fn tell_the_page_how_to_start_again(stack: &mut [Container], shell: &Env, keeps_topics: bool) {
    let mut inherited = shell.effective();
    inherited.retain(|name, _| stack.iter().any(|it| it.service.takes(name)));
    // The next ledger could not speak for this topic's records.
    let new_topic = (keeps_topics && stack.iter().any(|it| it.service.name == PRODUCER))
        .then(|| format!("sample-retry-{:04x}", rand::random::<u16>()));
    let arguments = std::env::args_os().map(|it| it.to_string_lossy().into_owned());
    let command = command_line::again(arguments, &inherited, new_topic.as_deref());
    if let Some(page) = stack.iter_mut().find(|it| it.service.name == LAG_UI) {
        page.set("UP_COMMAND", command);
    }
}

fn choose(args: &Args) -> Vec<&'static Service> {
    let brings_dependencies =
        !args.no_deps && args.services.iter().any(|service| service.is_consumer());
    let is_chosen = |service: &&Service| match args.services.as_slice() {
        [] => service.profile.is_none(),
        named => {
            named.iter().any(|named| named.name == service.name)
                || (brings_dependencies && [PRODUCER, MOCK].contains(&service.name))
        }
    };
    SERVICES.iter().filter(is_chosen).collect()
}

/// Tells the services of each other, and returns the servers' addresses for the first line.
async fn wire_up(
    stack: &mut [Container],
    broker: &mut Broker<'_>,
    scratch: &Path,
) -> Result<String> {
    let mut shared = variables([
        ("KAFKA_OFFSET_STORE_PATH", &scratch.to_string_lossy()),
        ("LEDGER_DIR", &scratch.join("ledger").to_string_lossy()),
    ]);
    if stack.iter().any(|it| it.service.name == MOCK) {
        shared.insert("RELIABLE_GROUPS".to_owned(), make_calls_real(stack)?);
    }
    let (mut addresses, mut groups) = (String::new(), Vec::new());
    // Held until all are chosen, so that two servers cannot pick the same port.
    let mut ports = Vec::new();
    for container in stack.iter_mut() {
        let service = container.service;
        if service.declares("LISTEN_ADDR") {
            let listener = container.reserve_port()?;
            let mut address = listener.local_addr()?;
            ports.push(listener);
            container.set("LISTEN_ADDR", address);
            if address.ip().is_unspecified() {
                address.set_ip(Ipv4Addr::LOCALHOST.into());
            }
            let url = format!("http://{address}");
            addresses += &format!(", {} on {url}", service.name);
            if service.name == MOCK {
                shared.extend(variables([
                    ("MOCK_SERVICE_URL", &url),
                    ("KAFKA_EXTERNAL_SERVICE_URL", &format!("{url}/service")),
                ]));
            }
        }
        if service.name != MOCK {
            container.set("KAFKA_BOOTSTRAP_SERVER", broker.address());
        }
        if service.is_consumer() && broker.is_embedded() {
            groups.push(service.group(&container.variables)?);
        }
    }
    if let Broker::Embedded(embedded) = broker {
        let members = scratch.join("members.json");
        shared.insert("MEMBERS_FILE".to_owned(), members.display().to_string());
        embedded.write_members_to(members)?;
        shared.insert("KAFKA_GROUP_IDS".to_owned(), groups.join(","));
        prepare_embedded(stack, broker).await?;
    }
    for container in stack {
        for (name, value) in &shared {
            if container.service.declares(name) && !container.variables.contains_key(name) {
                container.set(name, value);
            }
        }
    }
    Ok(addresses)
}

/// Returns the `RELIABLE_GROUPS` of the lessons that it changes.
fn make_calls_real(stack: &mut [Container]) -> Result<String> {
    let mut groups = Vec::new();
    for Container {
        service, variables, ..
    } in stack
    {
        if let Some(lesson) = real_calls::of(service, variables) {
            for &(name, value) in lesson.variables {
                variables.entry(name.into()).or_insert(value.into());
            }
            groups.push(service.group(variables)? + lesson.latency);
        }
    }
    Ok(groups.join(","))
}

/// The embedded broker cannot create a topic on request. A short session lets a lesson that has
/// crashed take its partitions back soon.
async fn prepare_embedded(stack: &mut [Container], broker: &mut Broker<'_>) -> Result<()> {
    #[derive(Deserialize)]
    struct Consumer {
        kafka_max_poll_interval_ms: Millis<1>,
    }
    let mut created = BTreeSet::new();
    let is_client = |it: &&mut Container| ![MOCK, LAG_UI].contains(&it.service.name);
    for container in stack.iter_mut().filter(is_client) {
        let service = container.service;
        let env = service.env(&container.variables);
        let topic = Topic::read(&env).context(service.name)?;
        let dead_letters = match env.effective().get("DEAD_LETTER_TOPIC") {
            Some(name) => Some(clean(name).to_owned()),
            None => (service.declares("DEAD_LETTER_TOPIC")).then(|| dead_letter_topic(&topic.name)),
        };
        let retry_topics = service
            .retry_topics(&container.variables)
            .context(service.name)?;
        for name in [topic.name]
            .into_iter()
            .chain(dead_letters)
            .chain(retry_topics)
        {
            if created.insert(name.clone()) {
                broker.create_topic(&name, topic.partitions).await?;
            }
        }
        const SESSION: &str = "KAFKA_SESSION_TIMEOUT_MS";
        let is_left_to_us =
            !env.is_given("KAFKA_GROUP_PROTOCOL") && !container.variables.contains_key(SESSION);
        if service.is_consumer() && is_left_to_us {
            let consumer: Consumer = env.read().context(service.name)?;
            let poll_interval_ms = consumer.kafka_max_poll_interval_ms.0.as_millis();
            container.set(SESSION, poll_interval_ms.min(6000));
        }
    }
    Ok(())
}

impl Container {
    fn set(&mut self, variable: &str, value: impl ToString) {
        (self.variables).insert(variable.to_owned(), value.to_string());
    }

    fn reserve_port(&self) -> Result<TcpListener> {
        #[derive(Deserialize)]
        struct Server {
            listen_addr: Address,
        }
        let (name, env) = (self.service.name, self.service.env(&self.variables));
        let address = env.read::<Server>().context(name)?.listen_addr.0;
        match TcpListener::bind(address) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => bail!(
                "port {} is taken, and {name} needs it. Is the stack running already, perhaps under Compose?\n\
                 Stop that, or take any free port with --set {name}.LISTEN_ADDR=127.0.0.1:0",
                address.port()
            ),
            bound => bound.with_context(|| format!("{name} cannot listen on {address}")),
        }
    }

    fn start(&mut self, shutdown: &Shutdown) -> Result<()> {
        let mut command = service_command(self.service.name)?;
        command.envs(&self.variables);
        let (prefix, shutdown) = (self.prefix.clone(), shutdown.clone());
        let (starts, chosen) = (
            format!(" INFO  {} starts with ", self.service.name),
            self.chosen.clone(),
        );
        self.process = Some(Process::start(command, move |line| {
            // A service lists all its settings, which is hundreds of characters.
            let line = match line.split_once(&starts) {
                Some((time, _)) => {
                    folded(&format!("{time}{starts}{chosen}")).join(&format!("\n{prefix} "))
                }
                None => line.to_owned(),
            };
            let line = line
                .replacen(" WARN ", &paint(" WARN ", YELLOW), 1)
                .replacen(" ERROR ", &paint(" ERROR ", RED), 1);
            if !say(&format!("{prefix} {line}")) {
                shutdown.cancel();
            }
        })?);
        Ok(())
    }

    /// For a mock service that was stopped on purpose: its ledger lasts as long as the stack.
    fn say_how_to_start(&self) {
        let assigned = |(name, value): (&String, &String)| format!("{name}={} ", quoted(value));
        let given = self.variables.iter().filter(|(_, value)| !value.is_empty());
        let (prefix, variables) = (&self.prefix, String::from_iter(given.map(assigned)));
        say(&format!(
            "{prefix} to start it again with its ledger: {variables}retry-lab service {MOCK}"
        ));
    }

    /// Also returns if the mock service exits, or is not to be reached from here.
    async fn wait_for_ledger(&mut self) -> Result<()> {
        let mock = MockClient::new(&format!("http://{}", self.variables["LISTEN_ADDR"]))?;
        let deadline = Instant::now() + Duration::from_secs(10);
        let mut runs = || (self.process.as_mut()).is_some_and(|it| it.exit_status().is_none());
        while mock.ledger().await.is_err() && Instant::now() < deadline && runs() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }

    /// If it has exited: says so, after its last lines, and returns the exit code.
    async fn reap(&mut self) -> Option<Option<i32>> {
        let status = self.process.as_mut()?.exit_status()?;
        self.process.take()?.finish().await;
        say(&format!("{} {}", self.prefix, describe_exit(status)));
        Some(status.code())
    }
}

fn folded(text: &str) -> Vec<Cow<'_, str>> {
    let options = textwrap::Options::new(TEXT_WIDTH).subsequent_indent("    ");
    textwrap::wrap(
        text,
        options.break_words(false).word_splitter(NoHyphenation),
    )
}

/// Returns at the shutdown, or when no service is left.
async fn supervise(stack: &mut [Container], shutdown: &Shutdown) -> Result<ExitCode> {
    let (mut code, is_alone) = (ExitCode::SUCCESS, stack.len() == 1);
    while stack.iter().any(|container| container.process.is_some()) {
        let pause = tokio::time::sleep(Duration::from_millis(200));
        if shutdown.run_until_cancelled(pause).await.is_none() {
            return Ok(ExitCode::SUCCESS);
        }
        for container in stack.iter_mut() {
            match container.reap().await {
                Some(None) if container.service.name == MOCK => {
                    say(&format!(
                        "{} starts again with its ledger, but its faults are back to those of its variables",
                        container.prefix
                    ));
                    container.start(shutdown)?;
                }
                Some(Some(0)) if container.service.name == MOCK && !is_alone => {
                    container.say_how_to_start()
                }
                None | Some(Some(0)) => {}
                Some(Some(2)) => bail!(
                    "{} refuses its settings: see its last line above",
                    container.service.name
                ),
                // As its restart policy does under Compose.
                Some(Some(consumer_offsets::CRASH_EXIT_CODE)) => container.start(shutdown)?,
                Some(_) => code = ExitCode::FAILURE,
            }
        }
    }
    Ok(code)
}

/// The consumers go first, so that their last calls still find the service.
async fn stop(stack: &mut [Container]) {
    let deadline = Instant::now() + STOP_GRACE;
    let (mock, clients): (Vec<_>, _) = stack.iter_mut().partition(|it| it.service.name == MOCK);
    for mut wave in [clients, mock] {
        for process in wave.iter().filter_map(|it| it.process.as_ref()) {
            process.signal(Signal::SIGTERM);
        }
        while wave.iter().any(|container| container.process.is_some()) && Instant::now() < deadline
        {
            tokio::time::sleep(Duration::from_millis(50)).await;
            for container in &mut wave {
                container.reap().await;
            }
        }
    }
}
