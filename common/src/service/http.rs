//! The call over HTTP.

use std::error::Error;
use std::str::FromStr;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::Response;
use hyper::body::Bytes;
use reqwest::header::{CONTENT_LENGTH, HeaderMap, HeaderValue, USER_AGENT};
use reqwest::{Client, RequestBuilder, Url};
use serde::Deserialize;
use tracing::warn;

use super::error::{Answer, CallError};
use super::tls::{self, Trust};
use crate::settings::{Env, Millis, Name, clean};
use crate::time::{Short, Timer};

/// Some firewalls refuse a request that has none.
const OUR_NAME: &str = concat!("retriable-consumer/", env!("CARGO_PKG_VERSION"));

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
    pub url: Url,
    /// Those that every call has.
    pub headers: HeaderMap,
    pub timeout: Duration,
    pub trust: Trust,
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
        let mut headers = HeaderMap::new();
        headers.insert(USER_AGENT, HeaderValue::from_static(OUR_NAME));
        let group = HeaderValue::from_bytes(variables.kafka_group_id.0.as_bytes())
            .map_err(|_| env.refuse("KAFKA_GROUP_ID", "it has a control character"))?;
        headers.insert("x-consumer-group", group);
        Ok(Self {
            trust: Trust::read(is_https, ca_file, env)?,
            url,
            headers,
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

    /// Before the call's own, so that a host that is gone is not taken for a slow call.
    pub fn connect_timeout(&self) -> Duration {
        self.timeout.mul_f64(0.9)
    }

    pub(super) fn new_client(&self) -> reqwest::Result<Client> {
        (self.trust.client())
            // Following a redirect would turn the POST into a GET, and its 200 into a false success.
            // It would also take our secret headers to wherever it leads.
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(self.connect_timeout())
            .default_headers(self.headers.clone())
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

    /// A request for one record, with no body yet.
    pub(super) fn post(&self, client: &Client, idempotency_key: &str) -> RequestBuilder {
        let request = (client.post(self.url.clone())).header("Idempotency-Key", idempotency_key);
        match &self.poll_budget {
            Some(budget) => request.header("X-Poll-Budget", budget),
            None => request,
        }
    }

    /// One call, with a record's key and value.
    pub(super) async fn send(
        &self,
        mut request: RequestBuilder,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
    ) -> Result<(), CallError> {
        if let Some(key) = key.and_then(plain_key) {
            request = request.header("X-Record-Key", key);
        }
        let body = value.unwrap_or_default().to_vec();
        // The client leaves out a length of 0, and some servers answer that with 411.
        let request = request.header(CONTENT_LENGTH, body.len()).body(body);
        match request.timeout(self.timeout).send().await {
            Ok(response) => read_answer(Response::from(response)).await,
            Err(error) if error.is_timeout() => Err(self.timed_out(!error.is_connect())),
            // The URL may hold a secret.
            Err(error) => Err(explain(!error.is_connect(), &error.without_url())),
        }
    }

    pub fn timed_out(&self, was_connected: bool) -> CallError {
        match was_connected {
            true => CallError::TimedOut(self.timeout),
            false => CallError::Unreachable(format!(
                "no connection within SERVICE_TIMEOUT_MS ({})",
                Short(self.timeout)
            )),
        }
    }
}

/// A call that got no answer, by its root cause.
pub fn explain(was_connected: bool, error: &(dyn Error + 'static)) -> CallError {
    let causes = || std::iter::successors(Some(error), |&cause| cause.source());
    if let Some(cause) = causes().find(|&cause| tls::is_refusal(cause)) {
        return CallError::Tls(cause.to_string());
    }
    let root = causes().last().unwrap_or(error).to_string();
    match was_connected {
        true => CallError::Disconnected(root),
        false => CallError::Unreachable(root),
    }
}

/// The status alone decides, whatever becomes of the body.
pub async fn read_answer(
    response: Response<impl BodyExt<Data = Bytes> + Unpin>,
) -> Result<(), CallError> {
    let ((head, mut frames), mut body) = (response.into_parts(), Vec::new());
    let to_its_end = async {
        while body.len() <= MAX_ANSWER_BYTES
            && let Some(Ok(frame)) = frames.frame().await
        {
            body.extend_from_slice(&frame.into_data().unwrap_or_default());
        }
    };
    _ = tokio::time::timeout(ANSWER_BODY_TIMEOUT, to_its_end).await;
    match head.status {
        status if status.is_success() => Ok(()),
        status => Err(CallError::Refused(Box::new(Answer {
            status,
            headers: head.headers,
            body,
        }))),
    }
}

/// For `X-Record-Key`. A key may be any bytes of any length, and must never be the reason that a
/// call is refused.
pub fn plain_key(key: &[u8]) -> Option<HeaderValue> {
    let fits = (1..=256).contains(&key.len()) && key.iter().all(u8::is_ascii_graphic);
    fits.then(|| HeaderValue::from_bytes(key).ok())?
}
