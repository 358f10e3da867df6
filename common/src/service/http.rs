//! The call over HTTP.

use std::error::Error as _;
use std::str::FromStr;
use std::time::Duration;

use reqwest::header::CONTENT_LENGTH;
use reqwest::{Client, RequestBuilder, Response, Url};
use serde::Deserialize;
use tracing::warn;

use super::error::{Answer, CallError};
use super::tls::{self, Trust};
use crate::settings::{Env, Millis, Name, clean};
use crate::time::{Short, Timer};

/// Some firewalls refuse a request that has none.
const USER_AGENT: &str = concat!("retriable-consumer/", env!("CARGO_PKG_VERSION"));

/// An answer's body is read to free its connection, which is not worth more than this.
const MAX_ANSWER_BYTES: usize = 256 * 1024;
const ANSWER_BODY_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Deserialize)]
struct Variables {
    kafka_group_id: Name,
    kafka_external_service_url: ServiceUrl,
    service_timeout_ms: Millis<1>,
    service_ca_file: Option<Name>,
}

struct ServiceUrl(Url);

impl FromStr for ServiceUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = Url::parse(clean(text)).ok();
        url.filter(|url| matches!(url.scheme(), "http" | "https"))
            .map(Self)
            .ok_or("expected an http:// URL, such as http://127.0.0.1:8090/service, or an https:// one")
    }
}

crate::deserialize_from_str!([] ServiceUrl);

/// Where the service is, and how it is called.
#[derive(Clone)]
pub struct Endpoint {
    pub(super) url: Url,
    group: String,
    pub timeout: Duration,
    trust: Trust,
    /// As JSON. Only a lesson that retries between two polls has one.
    pub(crate) poll_budget: Option<String>,
}

impl Endpoint {
    pub(super) fn read(env: &Env) -> anyhow::Result<Self> {
        let variables: Variables = env.read()?;
        let url = variables.kafka_external_service_url.0;
        let ca_file = variables.service_ca_file.as_ref().map(|name| &*name.0);
        let is_https = url.scheme() == "https";
        if !is_https && ca_file.is_some() {
            warn!(
                event = "ignored_variable",
                "SERVICE_CA_FILE is ignored: KAFKA_EXTERNAL_SERVICE_URL is not https://, so calls are not encrypted"
            );
        }
        Ok(Self {
            trust: Trust::read(is_https, ca_file, env)?,
            url,
            group: variables.kafka_group_id.0,
            timeout: variables.service_timeout_ms.0,
            poll_budget: None,
        })
    }

    /// Another path of the same server.
    pub(super) fn at(&self, path: &str) -> Self {
        let mut other = self.clone();
        other.url.set_path(path);
        other
            .url
            .set_query(self.url.query().filter(|it| it.starts_with("member=")));
        other
    }

    pub(super) async fn wait_until_listening(&self) {
        let host = self.url.host_str().unwrap_or_default();
        let port = self.url.port_or_known_default().unwrap_or_default();
        let address = format!("{host}:{port}");
        let mut reminder = Timer::for_waiting();
        while let Err(error) = tokio::net::TcpStream::connect(&address).await {
            if reminder.is_due() {
                warn!(
                    event = "waiting",
                    error = error.to_string(),
                    "waiting for the service at {address}: start mock-service, or check KAFKA_EXTERNAL_SERVICE_URL"
                );
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    /// The connections that it opens are closed when it is dropped.
    pub fn new_client(&self) -> reqwest::Result<Client> {
        (self.trust.client())
            // Following a redirect would turn the POST into a GET, and its 200 into a false success.
            // It would also take our secret headers to wherever it leads.
            .redirect(reqwest::redirect::Policy::none())
            // Before the call's own, so that a host that is gone is not taken for a slow call.
            .connect_timeout(self.timeout.mul_f64(0.9))
            .user_agent(USER_AGENT)
            .no_proxy()
            .build()
    }

    pub fn is_https(&self) -> bool {
        self.url.scheme() == "https"
    }

    /// The same, for a service that asks who calls. Both are PEM.
    pub fn with_certificate(&self, chain: &[u8], key: &[u8]) -> anyhow::Result<Self> {
        Ok(Self {
            trust: self.trust.with_certificate(chain, key)?,
            ..self.clone()
        })
    }

    /// A request with no body yet.
    pub fn request(&self, client: &Client) -> RequestBuilder {
        let request = client.post(self.url.clone());
        let request = request.header("X-Consumer-Group", self.group.as_bytes());
        match &self.poll_budget {
            Some(budget) => request.header("X-Poll-Budget", budget),
            None => request,
        }
    }

    /// The same for one record.
    pub fn post(&self, client: &Client, idempotency_key: &str) -> RequestBuilder {
        (self.request(client)).header("Idempotency-Key", idempotency_key)
    }

    /// One call, with a record's key and value.
    pub async fn send(
        &self,
        mut request: RequestBuilder,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
    ) -> Result<(), CallError> {
        if let Some(key) = key.filter(|key| fits_a_header(key)) {
            request = request.header("X-Record-Key", key);
        }
        read_answer(
            self.send_body(request, value.unwrap_or_default().to_vec())
                .await?,
        )
        .await
    }

    /// Returns once the answer has begun.
    pub async fn send_body(
        &self,
        request: RequestBuilder,
        body: Vec<u8>,
    ) -> Result<Response, CallError> {
        // The client leaves out a length of 0, and some servers answer that with 411.
        let request = request.header(CONTENT_LENGTH, body.len()).body(body);
        let response = request.timeout(self.timeout).send().await;
        response.map_err(|error| self.explain(error))
    }

    fn explain(&self, error: reqwest::Error) -> CallError {
        if error.is_timeout() && error.is_connect() {
            let within = Short(self.timeout);
            return CallError::Unreachable(format!(
                "no connection within SERVICE_TIMEOUT_MS ({within})"
            ));
        }
        if error.is_timeout() {
            return CallError::TimedOut(self.timeout);
        }
        // The causes are short, and do not repeat a URL that may hold a secret.
        let error = error.without_url();
        let causes = || std::iter::successors(error.source(), |&cause| cause.source());
        if let Some(cause) = causes().find(|&cause| tls::is_refusal(cause)) {
            return CallError::Tls(cause.to_string());
        }
        let root = causes().last().unwrap_or(&error).to_string();
        match error.is_connect() {
            true => CallError::Unreachable(root),
            false => CallError::Disconnected(root),
        }
    }
}

/// The status alone decides, whatever becomes of the body.
pub async fn read_answer(mut response: Response) -> Result<(), CallError> {
    let mut body = Vec::new();
    let to_its_end = async {
        while body.len() <= MAX_ANSWER_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            body.extend(chunk);
        }
    };
    _ = tokio::time::timeout(ANSWER_BODY_TIMEOUT, to_its_end).await;
    match response.status() {
        status if status.is_success() => Ok(()),
        status => Err(CallError::Refused(Box::new(Answer {
            status,
            headers: std::mem::take(response.headers_mut()),
            body,
        }))),
    }
}

/// A key may be any bytes of any length, and must never be the reason that a call is refused.
fn fits_a_header(key: &[u8]) -> bool {
    (1..=256).contains(&key.len()) && key.iter().all(u8::is_ascii_graphic)
}
