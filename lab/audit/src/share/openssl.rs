//! The parts of a login that need OpenSSL: TLS and SCRAM.

use std::net::TcpStream;

use anyhow::{Context, Result, anyhow, ensure};
use openssl::base64::{decode_block, encode_block};
use openssl::hash::{MessageDigest, hash};
use openssl::pkcs12::Pkcs12;
use openssl::pkey::PKey;
use openssl::sign::Signer;
use openssl::ssl::{SslConnector, SslMethod, SslStream, SslVerifyMode};
use openssl::x509::X509;
use openssl::x509::store::X509StoreBuilder;
use rdkafka::ClientConfig;

/// Kafka's own limit.
const MOST_ITERATIONS: usize = 16_384;

pub(super) fn connect(
    socket: TcpStream,
    host: &str,
    config: &ClientConfig,
) -> Result<SslStream<TcpStream>> {
    let pem = |name: &str| match config.get(&format!("ssl.{name}.location")) {
        Some(path) => std::fs::read(path).map(Some),
        None => Ok(config.get(&format!("ssl.{name}.pem")).map(Vec::from)),
    };
    let mut tls = SslConnector::builder(SslMethod::tls_client())?;
    let ca_location = config.get("ssl.ca.location").map(std::path::Path::new);
    if ca_location == Some("probe".as_ref()) {
        let system = openssl_probe::probe();
        let folder = system.cert_dir.first().map(AsRef::as_ref);
        tls.load_verify_locations(system.cert_file.as_deref(), folder)?;
    } else if ca_location.is_some_and(|path| path.is_dir()) {
        tls.set_cert_store(X509StoreBuilder::new()?.build());
        tls.load_verify_locations(None, ca_location)?;
    } else if let Some(cas) = pem("ca")? {
        let mut store = X509StoreBuilder::new()?;
        (X509::stack_from_pem(&cas)?.into_iter()).try_for_each(|ca| store.add_cert(ca))?;
        tls.set_cert_store(store.build());
    }
    if let Some((chain, key)) = pem("certificate")?.zip(pem("key")?) {
        let mut chain = X509::stack_from_pem(&chain)?.into_iter();
        tls.set_certificate(&*chain.next().context("no client certificate")?)?;
        chain.try_for_each(|issuer| tls.add_extra_chain_cert(issuer))?;
        let password = config.get("ssl.key.password").unwrap_or_default();
        tls.set_private_key(&*PKey::private_key_from_pem_passphrase(
            &key,
            password.as_bytes(),
        )?)?;
    }
    if let Some(path) = config.get("ssl.keystore.location") {
        let password = config.get("ssl.keystore.password").unwrap_or_default();
        let store = Pkcs12::from_der(&std::fs::read(path)?)?.parse2(password)?;
        tls.set_certificate(&*store.cert.context("no client certificate")?)?;
        (store.ca.into_iter().flatten()).try_for_each(|issuer| tls.add_extra_chain_cert(issuer))?;
        tls.set_private_key(&*store.pkey.context("no client key")?)?;
    }
    if config.get("enable.ssl.certificate.verification") == Some("false") {
        tls.set_verify(SslVerifyMode::NONE);
    }
    let checks_host = config.get("ssl.endpoint.identification.algorithm") != Some("none");
    let session = tls.build().configure()?.verify_hostname(checks_host);
    session
        .connect(host, socket)
        .map_err(|error| anyhow!("{error}"))
}

/// RFC 5802. `exchange` sends a message, and returns the broker's.
pub(super) fn scram(
    mechanism: &str,
    user: &str,
    password: &str,
    mut exchange: impl FnMut(&str) -> Result<String>,
) -> Result<()> {
    let digest = match mechanism {
        "SCRAM-SHA-256" => MessageDigest::sha256(),
        _ => MessageDigest::sha512(),
    };
    let hmac = |key: &[u8], text: &str| {
        Signer::new(digest, &*PKey::hmac(key)?)?.sign_oneshot_to_vec(text.as_bytes())
    };
    let mut nonce = [0; 24];
    openssl::rand::rand_bytes(&mut nonce)?;
    let (nonce, user) = (
        encode_block(&nonce),
        user.replace('=', "=3D").replace(',', "=2C"),
    );
    let first = format!("n={user},r={nonce}");
    let challenge = exchange(&format!("n,,{first}"))?;
    let field = |name: &str| {
        let found = challenge.split(',').find_map(|it| it.strip_prefix(name));
        found.context("a malformed SCRAM challenge")
    };
    let (nonces, salt, iterations) = (
        field("r=")?,
        decode_block(field("s=")?)?,
        field("i=")?.parse()?,
    );
    ensure!(
        nonces.starts_with(&nonce) && (1..=MOST_ITERATIONS).contains(&iterations),
        "a malformed SCRAM challenge"
    );

    let mut salted = vec![0; digest.size()];
    openssl::pkcs5::pbkdf2_hmac(password.as_bytes(), &salt, iterations, digest, &mut salted)?;
    let last = format!("c=biws,r={nonces}");
    let (signed, key) = (
        format!("{first},{challenge},{last}"),
        hmac(&salted, "Client Key")?,
    );
    let signature = hmac(&hash(digest, &key)?, &signed)?;
    let proof = Vec::from_iter(key.iter().zip(signature).map(|(key, it)| key ^ it));
    let answer = exchange(&format!("{last},p={}", encode_block(&proof)))?;
    let expected = encode_block(&hmac(&hmac(&salted, "Server Key")?, &signed)?);
    ensure!(
        answer == format!("v={expected}"),
        "the broker does not know the password"
    );
    Ok(())
}
