//! HTTPS, in a build with the feature `tls`.

use std::error::Error;

use hyper_util::client::legacy::connect::HttpConnector;
use reqwest::ClientBuilder;

use crate::settings::Env;

#[cfg(feature = "tls")]
const EXPECTED_PEM: &str =
    "expected a PEM file, with one or more blocks that begin -----BEGIN CERTIFICATE-----";

/// The CAs to trust. They are read once, since that takes far longer than making a client.
#[derive(Clone)]
pub struct Trust {
    #[cfg(feature = "tls")]
    connector: native_tls::TlsConnector,
    /// Empty for the system's.
    #[cfg(feature = "tls")]
    own_cas: Vec<native_tls::Certificate>,
}

#[cfg(feature = "tls")]
impl Trust {
    /// Those in `ca_file` alone, or else the system's.
    pub(super) fn read(is_https: bool, ca_file: Option<&str>, env: &Env) -> anyhow::Result<Self> {
        let Some(path) = ca_file.filter(|_| is_https) else {
            return Self::new(Vec::new(), None);
        };
        let refuse = |reason: &str| env.refuse("SERVICE_CA_FILE", reason);
        let pem =
            std::fs::read(path).map_err(|error| refuse(&format!("cannot read it: {error}")))?;
        let certificates = native_tls::Certificate::stack_from_pem(&pem).unwrap_or_default();
        anyhow::ensure!(!certificates.is_empty(), refuse(EXPECTED_PEM));
        Self::new(certificates, None)
    }

    fn new(
        own_cas: Vec<native_tls::Certificate>,
        identity: Option<native_tls::Identity>,
    ) -> anyhow::Result<Self> {
        let mut connector = native_tls::TlsConnector::builder();
        connector
            .request_alpns(&["http/1.1"])
            .disable_built_in_roots(!own_cas.is_empty());
        for certificate in &own_cas {
            connector.add_root_certificate(certificate.clone());
        }
        if let Some(identity) = identity {
            connector.identity(identity);
        }
        let connector = connector.build()?;
        Ok(Self { connector, own_cas })
    }

    pub(super) fn with_certificate(&self, chain: &[u8], key: &[u8]) -> anyhow::Result<Self> {
        use anyhow::Context;
        use openssl::{pkey::PKey, x509::X509};

        let own = X509::from_pem(chain).ok().context(EXPECTED_PEM)?;
        // With no passphrase given, OpenSSL would ask the terminal for one.
        let key = PKey::private_key_from_pem_passphrase(key, b"").ok();
        let key = key.context("expected a private key in PEM, with no passphrase")?;
        anyhow::ensure!(
            own.public_key()?.public_eq(&key),
            "the key is not that of the first certificate"
        );
        // native-tls takes only PKCS#8, and cert-manager writes PKCS#1.
        let identity = native_tls::Identity::from_pkcs8(chain, &key.private_key_to_pem_pkcs8()?)?;
        Self::new(self.own_cas.clone(), Some(identity))
    }

    pub(super) fn client(&self) -> ClientBuilder {
        ClientBuilder::new().tls_backend_preconfigured(self.connector.clone())
    }

    /// Adds TLS to the connections for an https:// URL.
    pub fn secure(&self, mut plain: HttpConnector) -> hyper_tls::HttpsConnector<HttpConnector> {
        plain.enforce_http(false);
        (plain, self.connector.clone().into()).into()
    }
}

#[cfg(not(feature = "tls"))]
impl Trust {
    pub(super) fn read(is_https: bool, _: Option<&str>, env: &Env) -> anyhow::Result<Self> {
        let advice =
            "this build has no TLS: build with the cargo feature `tls`, or use an http:// URL";
        anyhow::ensure!(!is_https, env.refuse("KAFKA_EXTERNAL_SERVICE_URL", advice));
        Ok(Self {})
    }

    pub(super) fn with_certificate(&self, _: &[u8], _: &[u8]) -> anyhow::Result<Self> {
        anyhow::bail!("this build has no TLS: build with the cargo feature `tls`")
    }

    pub(super) fn client(&self) -> ClientBuilder {
        ClientBuilder::new()
    }

    /// A plain connector refuses an https:// URL.
    pub fn secure(&self, plain: HttpConnector) -> HttpConnector {
        plain
    }
}

/// Whether this is a failed handshake.
pub(super) fn is_refusal(cause: &(dyn Error + 'static)) -> bool {
    #[cfg(feature = "tls")]
    if cause.is::<native_tls::Error>() {
        return true;
    }
    // Under TLS 1.3, a server that misses or refuses a client's certificate says so after the handshake.
    cause.to_string().contains(" alert ")
}
