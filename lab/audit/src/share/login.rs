//! Opens a connection of our own, and logs in by the properties that librdkafka goes by.

use std::net::{TcpStream, ToSocketAddrs};

use anyhow::{Result, anyhow, bail};
use rdkafka::ClientConfig;

use super::connection::{Api, Connection, Stream, check};
use crate::broker::{Address, TIMEOUT};
use crate::wire::compact;

const API_VERSIONS: Api = Api::plain(18, 0);
const HANDSHAKE: Api = Api::plain(17, 1);
const AUTHENTICATE: Api = Api::flexible(36, 2);

/// Logs in as librdkafka would with this `config`. `None` if the broker lacks the `needed` request.
pub(super) fn open(
    broker: &Address,
    config: &ClientConfig,
    needed: Api,
) -> Result<Option<Connection>> {
    let mut socket = Err(anyhow!("the host has no address"));
    for address in broker.to_socket_addrs()? {
        socket = socket.or_else(|_| Ok(TcpStream::connect_timeout(&address, TIMEOUT)?));
    }
    let socket = socket?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    socket.set_nodelay(true)?;
    let mut connection = Connection::over(encrypt(socket, &broker.0, config)?);
    let apis = connection.ask(API_VERSIONS, &[], |it| {
        let _error = it.short()?;
        it.array(|it| Some((it.short()?, it.short()?..=it.short()?)))
    })?;
    if !(apis.iter()).any(|(key, range)| *key == needed.key && range.contains(&needed.version)) {
        return Ok(None);
    }
    authenticate(&mut connection, config)?;
    Ok(Some(connection))
}

fn protocol(config: &ClientConfig) -> String {
    (config.get("security.protocol").unwrap_or_default()).to_uppercase()
}

fn encrypt(socket: TcpStream, host: &str, config: &ClientConfig) -> Result<Box<dyn Stream>> {
    match protocol(config).ends_with("SSL") {
        false => Ok(Box::new(socket)),
        #[cfg(feature = "tls")]
        true => Ok(Box::new(super::tls::connect(socket, host, config)?)),
        #[cfg(not(feature = "tls"))]
        true => bail!("{host} needs TLS: build with the cargo feature `tls`"),
    }
}

fn authenticate(connection: &mut Connection, config: &ClientConfig) -> Result<()> {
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
        "OAUTHBEARER" => {
            let token = cluster::oauth_token()
                .map_err(|error| anyhow!(error))?
                .token;
            // RFC 7628: any answer but an empty one is a refusal.
            let answer = exchange(&format!("n,,\x01auth=Bearer {token}\x01\x01"))?;
            anyhow::ensure!(answer.is_empty(), "the broker refuses the token: {answer}");
            Ok(())
        }
        #[cfg(feature = "tls")]
        "SCRAM-SHA-256" | "SCRAM-SHA-512" => scram(&mechanism, user, password, exchange),
        _ => bail!(
            "they can be asked for with PLAIN, SCRAM or OAUTHBEARER, and not with {mechanism}"
        ),
    }
}

/// `exchange` sends a message, and returns the broker's.
#[cfg(feature = "tls")]
fn scram(
    mechanism: &str,
    user: &str,
    password: &str,
    mut exchange: impl FnMut(&str) -> Result<String>,
) -> Result<()> {
    use rsasl::prelude::{Mechname, SASLClient, SASLConfig};

    let credentials = SASLConfig::with_credentials(None, user.into(), password.into())?;
    let mut session =
        SASLClient::new(credentials).start_suggested(&[Mechname::parse(mechanism.as_bytes())?])?;
    let (mut ours, mut theirs) = (Vec::new(), None);
    while (session.step(theirs.as_deref(), &mut ours)?).is_running() {
        theirs = Some(exchange(str::from_utf8(&ours)?)?.into_bytes());
        ours.clear();
    }
    Ok(())
}
