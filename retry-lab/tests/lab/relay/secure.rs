//! From SASL_SSL to HTTPS, with the service of `examples/relay`.

use std::path::Path;
use std::process::Command;

use rdkafka::producer::BaseRecord;

use super::{
    get, offsets, relay, rig_on, wait_for_dead_letters, wait_for_page, wait_until_all_are_delivered,
};
use crate::rig::WAIT;
use crate::support::{PrivateKafka, Running, free_port, lab, wait_until};

/// Makes `NAME.crt`, which signs itself, and `NAME.pem`, which has its key too.
pub(super) fn make_certificate(folder: &Path, name: &str) {
    let arguments = format!(
        "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={name} \
         -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
    );
    let mut openssl = Command::new("openssl");
    let output = openssl
        .args(arguments.split(' '))
        .current_dir(folder)
        .output();
    assert!(output.as_ref().unwrap().status.success(), "{output:?}");
    let parts =
        ["key", "crt"].map(|part| std::fs::read(folder.join(format!("{name}.{part}"))).unwrap());
    std::fs::write(folder.join(format!("{name}.pem")), parts.concat()).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java, Maven, Python and openssl: make test-tls"]
async fn tls_records_pass_from_sasl_ssl_to_https_and_a_bad_certificate_dead_letters_none() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name).display().to_string();
    make_certificate(folder.path(), "broker");
    make_certificate(folder.path(), "service");
    let secure = format!("127.0.0.1:{}", free_port());
    let user = "SCRAM-SHA-256=[name=relay,password=kafka-secret]";
    let kafka = PrivateKafka::start_with(user, |port| {
        let listeners = format!("PLAINTEXT://127.0.0.1:{port},SASL_SSL://{secure}");
        format!(
            "listeners={listeners},CONTROLLER://127.0.0.1:{}
             advertised.listeners={listeners}
             ssl.keystore.type=PEM
             ssl.keystore.location={}
             sasl.enabled.mechanisms=SCRAM-SHA-256
             listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config=\
             org.apache.kafka.common.security.scram.ScramLoginModule required;\n",
            port + 1,
            path("broker.pem")
        )
    });
    let rig = rig_on(Some(kafka.address())).await;
    let send = |key| rig.send((0..3).map(|_| BaseRecord::to(&rig.topic).key(key).payload("1")));
    send("é");

    std::fs::write(path("token"), "service-secret\n").unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/relay/service.py");
    let service = Running::start(Command::new("python3").args([
        script,
        "--port=0",
        "--token-file",
        &path("token"),
        "--certificate",
        &path("service.pem"),
    ]));
    let url = (service.url_after("listening on 127.0.0.1:")).replace("http:", "https:");
    let start = |url: &str, group: &str, trust: &[(&str, &str)]| {
        let mut command = relay(&rig, url);
        command.envs([
            ("KAFKA_BOOTSTRAP_SERVER", &*secure),
            ("KAFKA_GROUP_ID", group),
            ("KAFKA_SECURITY_PROTOCOL", "SASL_SSL"),
            ("KAFKA_SSL_CA_LOCATION", &path("broker.crt")),
            ("KAFKA_SASL_MECHANISM", "SCRAM-SHA-256"),
            ("KAFKA_SASL_USERNAME", "relay"),
            ("KAFKA_SASL_PASSWORD", "kafka-secret"),
            ("SERVICE_HEADER_AUTHORIZATION", "Bearer {file}"),
            ("SERVICE_HEADER_AUTHORIZATION_FILE", &path("token")),
            ("UNAVAILABLE_ON", "none"),
        ]);
        Running::start(command.envs(trust.iter().copied()))
    };

    // As a Windows editor saves a bundle.
    let bundle =
        ["broker.crt", "service.crt"].map(|name| std::fs::read_to_string(path(name)).unwrap());
    let bundle = format!("\u{feff}{}\n{}", bundle[1], bundle[0]).replace('\n', "\r\n");
    std::fs::write(path("bundle.crt"), bundle).unwrap();
    let given = ("SERVICE_CA_FILE", &*path("bundle.crt"));
    let systems = ("SSL_CERT_FILE", &*path("service.crt"));
    let other = ("SERVICE_CA_FILE", &*path("broker.crt"));
    let misnamed = url.replace("127.0.0.1", "localhost");
    for (relay, cause) in [
        (start(&url, "unknown-ca", &[]), "signed certificate"),
        (
            start(&url, "other-ca", &[other, systems]),
            "signed certificate",
        ),
        (start(&misnamed, "other-name", &[given]), "mismatch"),
    ] {
        relay.wait_for(&["attempt_failed", "SERVICE_CA_FILE", cause]);
        wait_until("it has tried again and again", WAIT, || {
            let page = get(&rig, &relay, "/metrics");
            let count = |line: &str| {
                line.strip_prefix(r#"relay_failed_calls_total{cause="tls"} "#)?
                    .parse()
                    .ok()
            };
            page.lines().find_map(count) > Some(3)
        });
        assert_eq!(offsets(&relay, "dead_lettered"), [].into());
    }
    assert_eq!(service.lines_with("accepted"), [""; 0]);

    wait_until_all_are_delivered(&start(&url, "systems-ca", &[systems]), 3);
    let relay = start(&url, "given-ca", &[given]);
    wait_until_all_are_delivered(&relay, 3);
    service.wait_for(&["accepted", &format!("{}-0-2", rig.topic), "key='é'"]);
    // The service refuses this key for good.
    send("user-13");
    wait_for_dead_letters(&rig, &rig.topic, 3);

    assert_eq!(get(&rig, &relay, "/ready"), "200 ready\n");
    kafka.run("stop");
    wait_for_page(&rig, &relay, "/ready", "503 no broker in reach");
    assert_eq!(relay.lines_with("-secret"), [""; 0]);
}

#[test]
fn a_ca_file_that_cannot_be_used_ends_the_start() {
    let no_certificate = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
    for (file, cause) in [
        ("missing.crt", "cannot read it"),
        (no_certificate, "expected a PEM file"),
    ] {
        let mut command = lab(["service", "resilient-consumer"]);
        command.envs([
            (
                "KAFKA_BOOTSTRAP_SERVER",
                &*format!("127.0.0.1:{}", free_port()),
            ),
            (
                "KAFKA_EXTERNAL_SERVICE_URL",
                &format!("https://127.0.0.1:{}", free_port()),
            ),
            ("SERVICE_CA_FILE", file),
        ]);
        let mut relay = Running::start(&mut command);
        assert_eq!(relay.exit_code_within(WAIT), Some(2));
        relay.wait_for(&[if cfg!(feature = "tls") {
            cause
        } else {
            "this build has no TLS"
        }]);
    }
}
