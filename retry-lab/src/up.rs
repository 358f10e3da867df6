//! `retry-lab up`: the Compose stack as plain processes.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use common::Shutdown;
use common::kafka::{Topic, dead_letter_topic};
use common::settings::{Address, Env, Millis, clean};
use mock_service::api::MockClient;
use nix::sys::signal::Signal;
use serde::Deserialize;

use crate::broker::{self, Broker};
use crate::output::{RED, YELLOW, paint, say};
use crate::overrides::{self, Override};
use crate::process::{Process, STOP_GRACE, describe_exit, service_command};
use crate::services::{self, LAG_UI, MOCK, PRODUCER, SERVICES, Service, Variables};

const EXAMPLES: &str = "\
Examples:
  retry-lab up
  retry-lab up --set mock-service.PERCENT_OF_ERROR=100 no-retry-consumer infinite-retries-consumer
  retry-lab up --set offsets-consumer.CRASH_AFTER_RECORDS=10 offsets-consumer
  retry-lab up --bootstrap-server 127.0.0.1:29092";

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
    broker: broker::Args,
}

struct Container {
    service: &'static Service,
    variables: Variables,
    prefix: String,
    process: Option<Process>,
}

pub(crate) async fn up(args: Args, shutdown: &Shutdown) -> Result<ExitCode> {
    let chosen = choose(&args);
    overrides::check_all_apply(&args.overrides, &chosen)?;
    let width = chosen
        .iter()
        .map(|service| service.name.len())
        .max()
        .unwrap_or_default();
    let inherited = Env::from_process(&[]);
    let mut stack: Vec<Container> = (chosen
        .into_iter()
        .zip([36, 32, 35, 34, 96, 92, 95, 94].into_iter().cycle()))
    .map(|(service, colour)| {
        let own = inherited
            .effective()
            .into_iter()
            .filter(|(name, _)| service.takes(name));
        let mut variables = own
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        overrides::apply(&args.overrides, service, &mut variables);
        Container {
            service,
            variables,
            prefix: paint(&format!("{:width$} |", service.name), colour),
            process: None,
        }
    })
    .collect();

    let Some(cluster) = shutdown
        .run_until_cancelled(args.broker.connect())
        .await
        .transpose()?
    else {
        return Ok(ExitCode::SUCCESS);
    };
    let mut broker = Broker::new(cluster.as_ref(), false)?;
    let scratch = tempfile::tempdir().context("cannot make a scratch folder")?;
    let addresses = wire_up(&mut stack, &mut broker, scratch.path()).await?;
    let kind = if cluster.is_some() {
        "broker"
    } else {
        "embedded broker"
    };
    say(&format!(
        "{} {kind} on {}{addresses}; Ctrl-C stops",
        paint(&format!("{:width$} |", "kafka"), 1),
        broker.address()
    ));

    // The mock service goes first: its ledger cannot speak for records that are older than it.
    stack.sort_by_key(|container| container.service.name != MOCK);
    for container in &mut stack {
        container.start(shutdown)?;
        if container.service.name == MOCK {
            shutdown
                .run_until_cancelled(container.wait_for_ledger())
                .await
                .transpose()?;
        }
    }
    let result = supervise(&mut stack, shutdown).await;
    stop(&mut stack).await;
    result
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
    let mut shared = Variables::from([(
        "KAFKA_OFFSET_STORE_PATH".to_owned(),
        scratch.display().to_string(),
    )]);
    let mut addresses = String::new();
    // Held until all are chosen, so that two servers cannot pick the same port.
    let mut ports = Vec::new();
    for container in stack
        .iter_mut()
        .filter(|container| container.service.declares("LISTEN_ADDR"))
    {
        let listener = container.reserve_port()?;
        let mut address = listener.local_addr()?;
        container
            .variables
            .insert("LISTEN_ADDR".to_owned(), address.to_string());
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        addresses += &format!(", {} on http://{address}", container.service.name);
        if container.service.name == MOCK {
            shared.insert("MOCK_SERVICE_URL".to_owned(), format!("http://{address}"));
            shared.insert(
                "KAFKA_EXTERNAL_SERVICE_URL".to_owned(),
                format!("http://{address}/service"),
            );
        }
        ports.push(listener);
    }
    if matches!(broker, Broker::Embedded(_)) {
        let consumers = stack
            .iter()
            .filter(|container| container.service.is_consumer());
        let groups: Vec<String> = consumers
            .map(|container| container.service.group(&container.variables))
            .collect::<Result<_, _>>()?;
        shared.insert("KAFKA_GROUP_IDS".to_owned(), groups.join(","));
        prepare_embedded(stack, broker).await?;
    }
    for container in stack {
        for (name, value) in shared
            .iter()
            .filter(|(name, _)| container.service.declares(name))
        {
            container
                .variables
                .entry(name.clone())
                .or_insert_with(|| value.clone());
        }
        if container.service.name != MOCK {
            container
                .variables
                .insert("KAFKA_BOOTSTRAP_SERVER".to_owned(), broker.address());
        }
    }
    Ok(addresses)
}

/// The embedded broker cannot create a topic on request, and takes a whole session timeout to rebalance.
async fn prepare_embedded(stack: &mut [Container], broker: &mut Broker<'_>) -> Result<()> {
    #[derive(Deserialize)]
    struct Consumer {
        kafka_max_poll_interval_ms: Millis<1>,
    }
    let mut created = Vec::new();
    for container in stack
        .iter_mut()
        .filter(|container| ![MOCK, LAG_UI].contains(&container.service.name))
    {
        let (name, env) = (
            container.service.name,
            container.service.env(&container.variables),
        );
        let topic = Topic::read(&env).context(name)?;
        let dead_letters = env.effective().get("DEAD_LETTER_TOPIC").map_or_else(
            || dead_letter_topic(&topic.name),
            |name| clean(name).to_owned(),
        );
        for name in [
            Some(topic.name),
            container
                .service
                .declares("DEAD_LETTER_TOPIC")
                .then_some(dead_letters),
        ]
        .into_iter()
        .flatten()
        {
            if !created.contains(&name) {
                broker.create_topic(&name, topic.partitions).await?;
                created.push(name);
            }
        }
        if container.service.is_consumer() && !env.is_given("KAFKA_GROUP_PROTOCOL") {
            let session = env
                .read::<Consumer>()
                .context(name)?
                .kafka_max_poll_interval_ms
                .0
                .min(Duration::from_secs(6));
            container
                .variables
                .entry("KAFKA_SESSION_TIMEOUT_MS".to_owned())
                .or_insert_with(|| session.as_millis().to_string());
        }
    }
    Ok(())
}

impl Container {
    fn reserve_port(&self) -> Result<TcpListener> {
        #[derive(Deserialize)]
        struct Server {
            listen_addr: Address,
        }
        let name = self.service.name;
        let address: SocketAddr = self
            .service
            .env(&self.variables)
            .read::<Server>()
            .context(name)?
            .listen_addr
            .0;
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
        let mut command = service_command(self.service)?;
        command.envs(&self.variables);
        let (prefix, shutdown) = (self.prefix.clone(), shutdown.clone());
        self.process = Some(Process::start(command, move |line| {
            let line = line
                .replacen(" WARN ", &paint(" WARN ", YELLOW), 1)
                .replacen(" ERROR ", &paint(" ERROR ", RED), 1);
            if !say(&format!("{prefix} {line}")) {
                shutdown.cancel();
            }
        })?);
        Ok(())
    }

    /// Also returns if the mock service exits, or is not to be reached from here.
    async fn wait_for_ledger(&mut self) -> Result<()> {
        let mock = MockClient::new(&format!("http://{}", self.variables["LISTEN_ADDR"]))?;
        let deadline = Instant::now() + Duration::from_secs(10);
        while mock.ledger().await.is_err()
            && Instant::now() < deadline
            && self
                .process
                .as_mut()
                .is_some_and(|process| process.exit_status().is_none())
        {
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

/// Returns at the shutdown, or when no service is left.
async fn supervise(stack: &mut [Container], shutdown: &Shutdown) -> Result<ExitCode> {
    let mut code = ExitCode::SUCCESS;
    while stack.iter().any(|container| container.process.is_some()) {
        if shutdown
            .run_until_cancelled(tokio::time::sleep(Duration::from_millis(200)))
            .await
            .is_none()
        {
            return Ok(ExitCode::SUCCESS);
        }
        for container in stack.iter_mut() {
            match container.reap().await {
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
    let (mock, clients): (Vec<_>, Vec<_>) = stack
        .iter_mut()
        .partition(|container| container.service.name == MOCK);
    for mut wave in [clients, mock] {
        wave.iter()
            .filter_map(|container| container.process.as_ref())
            .for_each(|process| process.signal(Signal::SIGTERM));
        while wave.iter().any(|container| container.process.is_some()) && Instant::now() < deadline
        {
            tokio::time::sleep(Duration::from_millis(50)).await;
            for container in &mut wave {
                container.reap().await;
            }
        }
    }
}
