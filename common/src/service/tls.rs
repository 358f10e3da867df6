//! HTTPS, in a build with the feature `tls`.

use std::error::Error;

use reqwest::ClientBuilder;

use crate::settings::Env;

/// The CAs to trust. They are read once, since that takes far longer than making a client.
#[derive(Clone)]
pub(super) struct Trust(#[cfg(feature = "tls")] native_tls::TlsConnector);

#[cfg(feature = "tls")]
impl Trust {
    /// Those in `ca_file` alone, or else the system's.
    pub(super) fn read(is_https: bool, ca_file: Option<&str>, env: &Env) -> anyhow::Result<Self> {
        let mut connector = native_tls::TlsConnector::builder();
        connector.request_alpns(&["http/1.1"]);
        if let Some(path) = ca_file.filter(|_| is_https) {
            let refuse = |reason: &str| env.refuse("SERVICE_CA_FILE", reason);
            let pem =
                std::fs::read(path).map_err(|error| refuse(&format!("cannot read it: {error}")))?;
            let certificates = native_tls::Certificate::stack_from_pem(&pem).unwrap_or_default();
            anyhow::ensure!(
                !certificates.is_empty(),
                refuse(
                    "expected a PEM file, with one or more blocks that begin -----BEGIN CERTIFICATE-----"
                )
            );
            connector.disable_built_in_roots(true);
            for certificate in certificates {
                connector.add_root_certificate(certificate);
            }
        }
        Ok(Self(connector.build()?))
    }

    pub(super) fn client(&self) -> ClientBuilder {
        ClientBuilder::new().tls_backend_preconfigured(self.0.clone())
    }
}

#[cfg(not(feature = "tls"))]
impl Trust {
    pub(super) fn read(is_https: bool, _: Option<&str>, env: &Env) -> anyhow::Result<Self> {
        let advice =
            "this build has no TLS: build with the cargo feature `tls`, or use an http:// URL";
        anyhow::ensure!(!is_https, env.refuse("KAFKA_EXTERNAL_SERVICE_URL", advice));
        Ok(Self())
    }

    pub(super) fn client(&self) -> ClientBuilder {
        ClientBuilder::new()
    }
}

/// Whether this is a failed handshake.
pub(super) fn is_refusal(cause: &(dyn Error + 'static)) -> bool {
    #[cfg(feature = "tls")]
    if cause.is::<native_tls::Error>() {
        return true;
    }
    // Under TLS 1.3, a server that wants a client's certificate says so after the handshake.
    cause.to_string().contains("alert certificate required")
}
