//! TLS and SASL for a connection of our own, by the properties that librdkafka goes by.

use std::net::TcpStream;

use anyhow::{Result, bail};
use rdkafka::ClientConfig;

use super::connection::{Api, Connection, Stream, check};
use crate::wire::compact;

const HANDSHAKE: Api = Api::plain(17, 1);
const AUTHENTICATE: Api = Api::flexible(36, 2);

fn protocol(config: &ClientConfig) -> String {
    (config.get("security.protocol").unwrap_or_default()).to_uppercase()
}

pub(super) fn encrypt(
    socket: TcpStream,
    host: &str,
    config: &ClientConfig,
) -> Result<Box<dyn Stream>> {
    match protocol(config).ends_with("SSL") {
        false => Ok(Box::new(socket)),
        #[cfg(feature = "tls")]
        true => Ok(Box::new(super::openssl::connect(socket, host, config)?)),
        #[cfg(not(feature = "tls"))]
        true => bail!("{host} needs TLS: build with the cargo feature `tls`"),
    }
}

pub(super) fn authenticate(connection: &mut Connection, config: &ClientConfig) -> Result<()> {
    if !protocol(config).starts_with("SASL") {
        return Ok(());
    }
    let mechanism = (config.get("sasl.mechanism")).or(config.get("sasl.mechanisms"));
    let mechanism = mechanism.unwrap_or_default().to_uppercase();
    let [user, password] =
        ["sasl.username", "sasl.password"].map(|it| config.get(it).unwrap_or_default());
    let request = [
        &(mechanism.len() as i16).to_be_bytes(),
        mechanism.as_bytes(),
    ]
    .concat();
    check(connection.ask(HANDSHAKE, &request, |it| it.short())?, "")?;

    let mut exchange = |message: &str| -> Result<String> {
        let request = [compact(message), vec![0]].concat();
        connection.ask(AUTHENTICATE, &request, |it| {
            let (outcome, answer) = (check(it.short()?, &it.string()?), it.string()?);
            Some(outcome.map(|()| answer))
        })?
    };
    match mechanism.as_str() {
        "PLAIN" => exchange(&format!("\0{user}\0{password}")).map(drop),
        #[cfg(feature = "tls")]
        "SCRAM-SHA-256" | "SCRAM-SHA-512" => {
            super::openssl::scram(&mechanism, user, password, exchange)
        }
        _ => bail!("they can be asked for with PLAIN or SCRAM, and not with {mechanism}"),
    }
}
