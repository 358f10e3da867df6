//! `--broker` and `--bootstrap-server`

use anyhow::Result;
use broker::Cluster;
use cluster::is_about_connecting;
use common::kafka;
use common::settings::{Env, clean};

use crate::output::{Terminal, note};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Kind {
    /// librdkafka's mock cluster, in this process
    Embedded,
    /// A real Kafka: in Docker if there is an engine, else from Maven's jars with Java
    Kafka,
    /// A real Kafka from Maven's jars, even where there is Docker
    KafkaJava,
}

#[derive(clap::Args)]
#[group(id = "broker")]
pub(crate) struct BrokerArgs {
    /// The broker to start, and to remove at the end [default: embedded]
    #[arg(
        long = "broker",
        ignore_case = true,
        conflicts_with = "bootstrap_server"
    )]
    kind: Option<Kind>,
    /// Use this cluster instead; so does KAFKA_BOOTSTRAP_SERVER. Logins are read from KAFKA_SASL_USERNAME and the like
    #[arg(long, value_name = "HOST:PORT")]
    bootstrap_server: Option<String>,
}

impl BrokerArgs {
    /// The real broker, once it has answered. `None` for the embedded broker.
    /// One that is started here creates a topic on first use, as Kafka does by default: the user's
    /// program may count on that for its dead-letter topic.
    pub(crate) async fn connect(&self) -> Result<Option<Cluster>> {
        self.connect_with("auto.create.topics.enable=true").await
    }

    /// The stack's services create their topics, with as many partitions as they are told.
    pub(crate) async fn connect_for_the_stack(&self) -> Result<Option<Cluster>> {
        self.connect_with("").await
    }

    /// Whether a cluster is started for this command alone.
    pub(crate) fn starts_one(&self) -> bool {
        self.kind.is_some()
    }

    async fn connect_with(&self, more_properties: &str) -> Result<Option<Cluster>> {
        match self.kind.filter(|_| self.bootstrap_server.is_none()) {
            Some(Kind::Embedded) => return Ok(None),
            Some(kind) => {
                let terminal = Terminal::default();
                let launched = Cluster::launch(kind == Kind::Kafka, more_properties, &terminal);
                return launched.await.map(Some);
            }
            None => {}
        }
        let [singular, plural] =
            ["KAFKA_BOOTSTRAP_SERVER", "KAFKA_BOOTSTRAP_SERVERS"].map(|it| std::env::var(it).ok());
        let mut given = self
            .bootstrap_server
            .as_ref()
            .or(singular.as_ref())
            .into_iter()
            .chain(&plural);
        let Some(servers) = given.find(|servers| !clean(servers).is_empty()) else {
            return Ok(None);
        };
        let process = Env::from_process(&[]);
        let mut variables = process.effective();
        variables.retain(|name, _| is_about_connecting(name));
        variables.insert("KAFKA_BOOTSTRAP_SERVER", servers);
        let config = kafka::client_config(&Env::new(&[kafka::DEFAULTS], variables))?;
        // It may have come from a variable that the user has forgotten.
        note(&format!("Using the Kafka cluster at {}", clean(servers)));
        Cluster::connect(config).await.map(Some)
    }
}
