//! A service that asks for the relay's certificate.

use std::process::Command;

use super::secure::make_certificate;
use super::{get, offsets, produce, relay, rig_on, wait_for_page, wait_until_all_are_delivered};
use crate::rig::WAIT;
use crate::support::{Running, wait_until};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Python and openssl: make test-tls"]
async fn tls_a_refused_certificate_gives_up_no_record_and_its_successor_needs_no_restart() {
    let (rig, folder) = (rig_on(None).await, tempfile::tempdir().unwrap());
    let path = |name: &str| folder.path().join(name).display().to_string();
    let copy = |from: &str, to: &str| _ = std::fs::copy(path(from), path(to)).unwrap();
    for name in ["service", "trusted", "in-use"] {
        make_certificate(folder.path(), name);
    }
    std::fs::write(path("token"), "token").unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/relay/service.py");
    let mut python = Command::new("python3");
    python.args([script, "--port=0", "--token-file", &path("token")]);
    python.args([
        "--certificate",
        &path("service.pem"),
        "--client-ca",
        &path("trusted.crt"),
    ]);
    let service = Running::start(&mut python);
    let url = (service.url_after("listening on 127.0.0.1:")).replace("http:", "https:");
    let start = |key: &str| {
        Running::start(relay(&rig, &url).envs([
            ("SERVICE_HEADER_AUTHORIZATION", "Bearer token"),
            ("SERVICE_CA_FILE", &path("service.crt")),
            ("SERVICE_CERT_FILE", &path("in-use.crt")),
            ("SERVICE_KEY_FILE", &path(key)),
        ]))
    };
    let mut mismatched = start("trusted.key");
    assert_eq!(mismatched.exit_code_within(WAIT), Some(2));
    mismatched.wait_for(&["SERVICE_CERT_FILE", "the key is not that of"]);

    produce(&rig, 5);
    let relay = start("in-use.key");
    // The refusal counts as throttling, but the service's reset may overtake it and open the breaker.
    wait_until("only probes are sent", WAIT, || {
        let events = [r#""event":"throttled""#, r#""event":"breaker_opened""#];
        events.iter().any(|it| !relay.lines_with(it).is_empty())
    });
    assert_eq!(offsets(&relay, "dead_lettered"), [].into());
    assert_eq!(offsets(&relay, "delivered"), [].into());

    copy("trusted.crt", "in-use.crt");
    wait_for_page(&rig, &relay, "/metrics", "relay_certificate_unusable 1");
    // In PKCS#1, as cert-manager writes it.
    let convert = [
        "rsa",
        "-traditional",
        "-in",
        &path("trusted.key"),
        "-out",
        &path("in-use.key"),
    ];
    assert!(
        Command::new("openssl")
            .args(convert)
            .output()
            .unwrap()
            .status
            .success()
    );
    wait_until_all_are_delivered(&relay, 5);
    relay.wait_for(&["certificate_rotated"]);
    assert!(get(&rig, &relay, "/metrics").contains("relay_certificate_unusable 0"));
}
