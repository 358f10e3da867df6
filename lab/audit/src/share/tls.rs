//! TLS for a connection of our own, by the properties that librdkafka goes by.

use std::net::TcpStream;

use anyhow::{Context, Result, anyhow};
use openssl::pkcs12::Pkcs12;
use openssl::pkey::PKey;
use openssl::ssl::{SslConnector, SslMethod, SslStream, SslVerifyMode};
use openssl::x509::X509;
use openssl::x509::store::X509StoreBuilder;
use rdkafka::ClientConfig;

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
