//! One real broker with logins, an authorizer and the defaults that trip a first start up.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use rdkafka::ClientConfig;
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, ResourceSpecifier, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::producer::{FutureProducer, FutureRecord};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::rig::WAIT;
use crate::support::{PrivateKafka, free_port, lab, text, wait_until};

pub(super) const PASSWORD: &str = "right-hunter2";
pub(super) const CONNECTION_STRING: &str = "Endpoint=sb://localhost/;SharedAccessKey=hunter2";
const USERS: [&str; 7] = [
    "producer", "lesson", "relay", "page", "lab", "letters", "guest",
];
const CREATE_TOPICS: i16 = 19;
const DESCRIBE_ACLS: i16 = 29;
const CREATE_ACLS: i16 = 30;

/// The numbers are the protocol's.
#[derive(Clone, Copy)]
pub(super) enum Resource {
    Topic = 2,
    Group = 3,
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Read = 3,
    Write = 4,
    Create = 5,
    Delete = 6,
    Describe = 8,
    DescribeConfigs = 10,
    AlterConfigs = 11,
}

pub(super) struct Broker {
    /// Its plaintext port needs no login, and allows everything.
    kafka: PrivateKafka,
    pub(super) sasl: String,
    pub(super) sasl_ssl: String,
    /// It asks for a client certificate.
    pub(super) ssl: String,
    /// It advertises a port that nothing listens on.
    pub(super) misadvertised: String,
    /// It never answers its first CreateTopics.
    pub(super) forgetful: String,
    pub(super) has_forgotten: Arc<AtomicBool>,
    /// Has `cert.pem` and `key.pem`, which serve the broker and a client alike.
    pub(super) folder: TempDir,
    runtime: Runtime,
}

impl Broker {
    pub(super) fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let script = "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test \
            -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem && cat key.pem cert.pem >both.pem \
            && openssl pkcs12 -export -in both.pem -out both.p12 -passout pass:secret";
        let mut openssl = Command::new("sh");
        let made = openssl.args(["-c", script]).current_dir(&folder).output();
        let made = made.unwrap();
        assert!(made.status.success(), "{}", text(&made));

        let [sasl, sasl_ssl, ssl, behind, misadvertised, closed] =
            [(); 6].map(|()| format!("127.0.0.1:{}", free_port()));
        let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
        let forgetful = proxy.local_addr().unwrap().to_string();
        let has_forgotten = forget_one_request(proxy, behind.clone());
        let users = USERS
            .map(|user| format!("user_{user}=\"{PASSWORD}\""))
            .join(" ");
        let plain = format!(
            "org.apache.kafka.common.security.plain.PlainLoginModule required {users} \
             user_$ConnectionString=\"{CONNECTION_STRING}\";"
        );
        let files = folder.path().display();
        let scram_user = format!("SCRAM-SHA-512=[name=scram,password={PASSWORD}]");
        let kafka = PrivateKafka::start_with(&scram_user, |port| {
            let shared = format!(
                "PLAINTEXT://127.0.0.1:{port},SASL_PLAINTEXT://{sasl},SASL_SSL://{sasl_ssl},SSL://{ssl}"
            );
            format!(
                "listeners={shared},PROXIED://{behind},FAR://{misadvertised},CONTROLLER://127.0.0.1:{controller}
                 advertised.listeners={shared},PROXIED://{forgetful},FAR://{closed}
                 listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,FAR:PLAINTEXT,\
                 PROXIED:PLAINTEXT,SSL:SSL,SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL
                 sasl.enabled.mechanisms=PLAIN
                 listener.name.sasl_plaintext.plain.sasl.jaas.config={plain}
                 listener.name.sasl_ssl.sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-512
                 listener.name.sasl_ssl.plain.sasl.jaas.config={plain}
                 listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config=\
                 org.apache.kafka.common.security.scram.ScramLoginModule required;
                 ssl.keystore.type=PEM
                 ssl.keystore.location={files}/both.pem
                 ssl.truststore.type=PEM
                 ssl.truststore.location={files}/cert.pem
                 listener.name.ssl.ssl.client.auth=required
                 authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
                 super.users=User:ANONYMOUS;User:CN=test;User:scram;User:$ConnectionString
                 auto.create.topics.enable=true
                 group.max.size=2
                 offsets.topic.num.partitions=1
                 offsets.topic.replication.factor=3\n",
                controller = port + 1
            )
        });
        Self {
            kafka,
            sasl,
            sasl_ssl,
            ssl,
            misadvertised,
            forgetful,
            has_forgotten,
            folder,
            runtime: Runtime::new().unwrap(),
        }
    }

    pub(super) fn plaintext(&self) -> String {
        self.kafka.address()
    }

    /// `retry-lab` with `arguments`, logged in as `user`, on `topic` and in a group of that name.
    pub(super) fn command(&self, user: &str, arguments: &[&str], topic: &str) -> Command {
        let mut command = lab(arguments.iter().copied());
        command.envs([
            ("KAFKA_BOOTSTRAP_SERVER", &*self.sasl),
            ("KAFKA_SECURITY_PROTOCOL", "SASL_PLAINTEXT"),
            ("KAFKA_SASL_MECHANISM", "PLAIN"),
            ("KAFKA_SASL_USERNAME", user),
            ("KAFKA_SASL_PASSWORD", PASSWORD),
            ("KAFKA_TOPIC", topic),
            ("KAFKA_GROUP_ID", topic),
            ("KAFKA_SIMULATE_EXTERNAL", "true"),
            ("LISTEN_ADDR", "127.0.0.1:0"),
        ]);
        command
    }

    fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", self.plaintext());
        config
    }

    fn admin(&self) -> AdminClient<DefaultClientContext> {
        self.config().create().unwrap()
    }

    pub(super) fn create_topic(&self, name: &str, settings: &[(&str, &str)]) {
        let (admin, mut topic) = (
            self.admin(),
            NewTopic::new(name, 1, TopicReplication::Fixed(1)),
        );
        topic.config = settings.to_vec();
        let created = admin.create_topics([&topic], &AdminOptions::new());
        self.runtime.block_on(created).unwrap().remove(0).unwrap();
    }

    pub(super) fn delete_topic(&self, name: &str) {
        let admin = self.admin();
        let deleted = admin.delete_topics(&[name], &AdminOptions::new());
        self.runtime.block_on(deleted).unwrap().remove(0).unwrap();
    }

    pub(super) fn setting(&self, topic: &str, name: &str) -> String {
        let (admin, topic) = (self.admin(), ResourceSpecifier::Topic(topic));
        let described = admin.describe_configs([&topic], &AdminOptions::new());
        let described = self.runtime.block_on(described).unwrap().remove(0).unwrap();
        described.get(name).unwrap().value.clone().unwrap()
    }

    pub(super) fn produce(&self, topic: &str, value: &[u8]) {
        let mut config = self.config();
        config.set("compression.type", "gzip");
        let producer: FutureProducer = config.set("message.max.bytes", "9000000").create().unwrap();
        let record = FutureRecord::to(topic).key("key").payload(value);
        self.runtime.block_on(producer.send(record, WAIT)).unwrap();
    }

    pub(super) fn get(&self, url: &str) -> String {
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let answer = async { http.get(url).send().await?.text().await };
        self.runtime.block_on(answer).unwrap()
    }

    /// A `name` that ends in `-` is a prefix. rdkafka has no calls for ACLs, so these are their version 1.
    pub(super) fn allow(&self, user: &str, operations: &[Operation], on: Resource, name: &str) {
        let string = |text: &str| [&(text.len() as i16).to_be_bytes(), text.as_bytes()].concat();
        let (pattern, allow) = (if name.ends_with('-') { 4 } else { 3 }, 3);
        let principal = string(&format!("User:{user}"));
        let mut stream = TcpStream::connect(self.plaintext()).unwrap();
        let mut ask = |api: i16, body: &[u8]| {
            let header = [api, 1, 0, 0, 0].map(i16::to_be_bytes).concat();
            write_frame(&mut stream, &[&header[..], body].concat()).unwrap();
            read_frame(&mut stream).unwrap()
        };
        for &operation in operations {
            let mut acl = [vec![on as u8], string(name), vec![pattern]].concat();
            acl.extend([principal.clone(), string("*"), vec![operation as u8, allow]].concat());
            ask(CREATE_ACLS, &[&1_i32.to_be_bytes()[..], &acl].concat());
            // The controller answers before the broker has heard of it.
            wait_until("the broker knows the ACL", WAIT, || {
                let listed = ask(DESCRIBE_ACLS, &acl);
                listed.windows(principal.len()).any(|it| it == principal)
            });
        }
    }
}

fn read_frame(stream: &mut TcpStream) -> std::io::Result<Vec<u8>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut frame).map(|()| frame)
}

fn write_frame(stream: &mut TcpStream, frame: &[u8]) -> std::io::Result<()> {
    stream.write_all(&[&(frame.len() as u32).to_be_bytes(), frame].concat())
}

/// Passes everything on to `broker` but the first CreateTopics, and says whether that has come.
fn forget_one_request(proxy: TcpListener, broker: String) -> Arc<AtomicBool> {
    let has_forgotten = Arc::<AtomicBool>::default();
    let flag = Arc::clone(&has_forgotten);
    thread::spawn(move || {
        for mut client in proxy.incoming().flatten() {
            let Ok(mut broker) = TcpStream::connect(&broker) else {
                return;
            };
            let (mut from, mut to) = (broker.try_clone().unwrap(), client.try_clone().unwrap());
            thread::spawn(move || std::io::copy(&mut from, &mut to));
            let flag = Arc::clone(&flag);
            thread::spawn(move || {
                while let Ok(frame) = read_frame(&mut client) {
                    if !frame.starts_with(&CREATE_TOPICS.to_be_bytes()) || flag.swap(true, SeqCst) {
                        _ = write_frame(&mut broker, &frame);
                    }
                }
                broker.shutdown(Shutdown::Both)
            });
        }
    });
    has_forgotten
}
