//! The consumer and its dead-letter producer over SASL_SSL.

use std::process::Command;

use kafka_retry::{Error, Failure};
use rdkafka::error::RDKafkaErrorCode;

use crate::support::{Broker, Cluster, Ledger, Member, Protocol, all, number};

/// Starts a broker with a SASL_SSL listener on its spare port. Returns its certificate's path.
fn start_secured(broker: &mut Broker) -> String {
    let keytool = |arguments: &str| {
        let mut keytool = Command::new("keytool");
        keytool.args(arguments.split(' ')).args([
            "-keystore",
            "broker.p12",
            "-storepass",
            "for-a-test",
        ]);
        let output = keytool
            .current_dir(broker.folder.path())
            .output()
            .expect("keytool comes with Java");
        assert!(output.status.success(), "{output:?}");
    };
    keytool("-genkeypair -keyalg EC -dname CN=broker -ext san=ip:127.0.0.1 -validity 2");
    keytool("-exportcert -rfc -file broker.pem");

    let (plain, controller, secure) = (broker.port, broker.port + 1, broker.port + 2);
    let folder = broker.folder.path().display().to_string();
    let listeners = format!("PLAINTEXT://127.0.0.1:{plain},SASL_SSL://127.0.0.1:{secure}");
    broker.set_properties(&format!(
        "listeners={listeners},CONTROLLER://127.0.0.1:{controller}
         advertised.listeners={listeners}
         ssl.keystore.type=PKCS12
         ssl.keystore.location={folder}/broker.p12
         ssl.keystore.password=for-a-test
         sasl.enabled.mechanisms=SCRAM-SHA-256
         listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config=\
         org.apache.kafka.common.security.scram.ScramLoginModule required;\n"
    ));
    broker.scram_user = "SCRAM-SHA-256=[name=billing,password=right-password]".into();
    broker.run("start");
    format!("{folder}/broker.pem")
}

#[test]
#[ignore = "needs Java and Maven, for a broker of its own: make test-tls"]
fn tls_records_and_dead_letters_pass_over_sasl_ssl_and_a_wrong_password_ends_the_run() {
    let mut broker = Broker::new();
    let certificate = start_secured(&mut broker);
    let cluster = Cluster::at(&broker.address(), 1);
    cluster.create_topic(&cluster.dead_letter_topic, 1, &[]);
    cluster.produce(0..10, 10);
    let builder = |password: &str| {
        let mut config = cluster.config(Protocol::Cooperative);
        config
            .set(
                "bootstrap.servers",
                format!("127.0.0.1:{}", broker.port + 2),
            )
            .set("security.protocol", "SASL_SSL")
            .set("ssl.ca.location", &certificate)
            .set("sasl.mechanism", "SCRAM-SHA-256")
            .set("sasl.username", "billing")
            .set("sasl.password", password);
        cluster
            .builder_with(config)
            .dead_letter_topic(&cluster.dead_letter_topic)
    };

    let ledger = Ledger::default();
    let mut refused = Member::noting(builder("wrong-password"), &ledger);
    let error = refused.result().unwrap_err();
    assert!(
        matches!(
            error,
            Error::Kafka {
                code: RDKafkaErrorCode::Authentication,
                ..
            }
        ),
        "{error}"
    );
    assert!(!(refused.log().concat() + &error.to_string()).contains("wrong-password"));

    let done = ledger.clone();
    let _member = Member::start(builder("right-password"), async move |record| {
        if number(&record) == 9 {
            return Err(Failure::permanent("malformed"));
        }
        done.note(&record);
        Ok(())
    });
    cluster.wait_for_no_lag();
    assert_eq!(ledger.numbers(), all(0..9));
    assert_eq!(cluster.read(&cluster.dead_letter_topic).len(), 1);
}
