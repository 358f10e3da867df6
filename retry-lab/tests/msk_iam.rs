//! The login for Amazon MSK's IAM, before a broker that checks the signature and then refuses.
#![cfg(feature = "msk-iam")]
#![allow(clippy::unwrap_used)]

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::mpsc::{Sender, channel};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

const LIST: &str = "dead-letters list orders-dlt";
const SECRET: &str = "hunter2-secret";
const SESSION_TOKEN: &str = "hunter2/session+token=";

/// Sends on the token of each login, and denies it access.
fn converse(mut client: TcpStream, tokens: &Sender<String>) -> std::io::Result<()> {
    loop {
        let mut size = [0; 4];
        client.read_exact(&mut size)?;
        let mut request = vec![0; u32::from_be_bytes(size) as usize];
        client.read_exact(&mut request)?;
        let answer: &[u8] = match request[..4] {
            // ApiVersions: only its version 0, SaslHandshake and SaslAuthenticate.
            [0, 18, 0, 0] => b"\0\0\0\0\0\x03\0\x11\0\0\0\x01\0\x12\0\0\0\0\0\x24\0\0\0\0",
            [0, 18, ..] => b"\0\x23\0\0\0\x01\0\x12\0\0\0\0",
            [0, 17, ..] => b"\0\0\0\0\0\x01\0\x0bOAUTHBEARER",
            _ => {
                let text = String::from_utf8_lossy(&request);
                let (_, rest) = text.split_once("auth=Bearer ").unwrap();
                _ = tokens.send(rest.trim_end_matches('\x01').to_owned());
                b"\0\x3a\0\x12[1]: Access denied\0\0\0\0"
            }
        };
        let size = (4 + answer.len() as u32).to_be_bytes();
        client.write_all(&[&size, &request[4..8], answer].concat())?;
    }
}

/// What the command prints, and the tokens that the broker got.
fn log_in(command: &str, region: &str) -> (String, Vec<String>) {
    let (broker, (sender, tokens)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let address = broker.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for client in broker.incoming() {
            let sender = sender.clone();
            std::thread::spawn(move || converse(client?, &sender));
        }
    });
    let home = tempfile::tempdir().unwrap();
    let mut lab = Command::new(env!("CARGO_BIN_EXE_retry-lab"));
    lab.args(command.split(' '));
    lab.env_clear().env("HOME", home.path()).envs([
        ("KAFKA_EXTERNAL_SERVICE_URL", &*format!("http://{address}/")),
        ("KAFKA_BOOTSTRAP_SERVER", &*address),
        ("KAFKA_SECURITY_PROTOCOL", "SASL_PLAINTEXT"),
        ("KAFKA_SASL_MECHANISM", "OAUTHBEARER"),
        ("KAFKA_SASL_OAUTHBEARER_MSK_REGION", region),
        ("AWS_ACCESS_KEY_ID", "AKIDTEST"),
        ("AWS_SECRET_ACCESS_KEY", SECRET),
        ("AWS_SESSION_TOKEN", SESSION_TOKEN),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("RUST_LOG", "trace"),
    ]);
    let output = lab.output().unwrap();
    assert!(!output.status.success());
    let printed = String::from_utf8([output.stdout, output.stderr].concat());
    (printed.unwrap(), tokens.try_iter().collect())
}

/// In hex. With a key, its HMAC.
fn sha256(key: Option<&str>, text: &str) -> String {
    let mut openssl = Command::new("openssl");
    openssl.args(["dgst", "-sha256", "-r"]);
    if let Some(key) = key {
        openssl.args(["-mac", "HMAC", "-macopt", key]);
    }
    let mut openssl = (openssl.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()).unwrap();
    (openssl.stdin.take().unwrap().write_all(text.as_bytes())).unwrap();
    String::from_utf8_lossy(&openssl.wait_with_output().unwrap().stdout[..64]).into_owned()
}

#[test]
fn the_broker_gets_a_connect_request_with_a_valid_signature_and_no_log_gets_a_secret() {
    for command in [LIST, "service resilient-consumer"] {
        let (printed, tokens) = log_in(command, " EU-West-1\r");
        assert!(printed.contains("the IAM policy"), "{printed}");
        assert!(!printed.contains("hunter2") && !printed.contains(&tokens[0]));
        assert_is_signed(&tokens[0]);
    }
}

fn assert_is_signed(token: &str) {
    let url = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(token).unwrap()).unwrap();
    let host = "kafka.eu-west-1.amazonaws.com";
    let query = url.strip_prefix(&format!("https://{host}/?")).unwrap();
    let mut query = BTreeMap::from_iter(query.split('&').map(|it| it.split_once('=').unwrap()));
    let signature = query.remove("X-Amz-Signature").unwrap();
    query.remove("User-Agent").unwrap();
    let time = query["X-Amz-Date"];
    let scope = format!("{}/eu-west-1/kafka-cluster/aws4_request", &time[..8]);
    assert_eq!(query["Action"], "kafka-cluster%3AConnect");
    assert_eq!(
        query["X-Amz-Security-Token"],
        "hunter2%2Fsession%2Btoken%3D"
    );
    assert_eq!(
        query["X-Amz-Credential"].replace("%2F", "/"),
        format!("AKIDTEST/{scope}")
    );

    // Signature Version 4, without the SDK.
    let query = Vec::from_iter(query.iter().map(|(name, it)| format!("{name}={it}"))).join("&");
    let request = format!("GET\n/\n{query}\nhost:{host}\n\nhost\n{}", sha256(None, ""));
    let signed = format!(
        "AWS4-HMAC-SHA256\n{time}\n{scope}\n{}",
        sha256(None, &request)
    );
    let key = scope
        .split('/')
        .fold(format!("key:AWS4{SECRET}"), |key, part| {
            format!("hexkey:{}", sha256(Some(&key), part))
        });
    assert_eq!(signature, sha256(Some(&key), &signed));
}

#[test]
fn what_is_no_region_is_refused_at_the_start() {
    for region in ["Ireland", "eu west 1", "eu-west-1/", "eu-west-"] {
        let (printed, tokens) = log_in(LIST, region);
        assert!(
            printed.contains("such as eu-west-1") && tokens.is_empty(),
            "{printed}"
        );
    }
}
