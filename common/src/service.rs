//! The call to the flaky service: over HTTP, or simulated in the process.

mod tls;

use std::error::Error as _;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use rdkafka::Message;
use reqwest::header::{CONTENT_LENGTH, HeaderMap, RETRY_AFTER};
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use tokio::runtime::Handle;
use tracing::warn;

use self::tls::Trust;
use crate::Shutdown;
use crate::settings::{Env, Flag, Millis, Name, Percent, clean};
use crate::time::{Short, Timer};

pub const DEFAULTS: &[(&str, &str)] = &[
    (
        "KAFKA_EXTERNAL_SERVICE_URL",
        "http://127.0.0.1:8090/service",
    ),
    ("KAFKA_SIMULATE_EXTERNAL", "false"),
    ("KAFKA_EXTERNAL_PERCENTAGE_FAILURES", "0"),
    ("DURATION_SLEEP_SERVICE_FAIL", "0"),
    ("SERVICE_TIMEOUT_MS", "5000"),
    ("SERVICE_CA_FILE", ""),
];

/// Some firewalls refuse a request that has none.
const USER_AGENT: &str = concat!("retriable-consumer/", env!("CARGO_PKG_VERSION"));

/// After SIGTERM a call may still finish for this long, which saves its record a repeat.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

/// An answer's body is read only to free its connection, which is not worth more than this.
const MAX_ANSWER_BYTES: usize = 256 * 1024;
const ANSWER_BODY_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Clone, Deserialize)]
struct Settings {
    kafka_group_id: Name,
    kafka_external_service_url: ServiceUrl,
    kafka_simulate_external: Option<Flag>,
    kafka_external_percentage_failures: Option<Percent>,
    duration_sleep_service_fail: Option<Millis>,
    service_timeout_ms: Millis<1>,
    service_ca_file: Option<Name>,
}

#[derive(Clone)]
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

/// Why a call did not succeed.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("HTTP {}", status.as_u16())]
    Refused {
        status: StatusCode,
        retry_after: Option<Duration>,
    },
    #[error("no answer within SERVICE_TIMEOUT_MS ({}): the service may still have done the work", Short(*.0))]
    TimedOut(Duration),
    /// No connection could be made, so the service never saw the record.
    #[error("{0}")]
    Unreachable(String),
    /// The connection broke before the answer, so the service may have done the work.
    #[error("{0}")]
    Disconnected(String),
    /// One side refused the other's certificate or protocol, so the service never saw the record.
    #[error(
        "no TLS connection to the service (check KAFKA_EXTERNAL_SERVICE_URL and SERVICE_CA_FILE): {0}"
    )]
    Tls(String),
    #[error("simulated failure")]
    Simulated,
    #[error("cut short by the shutdown")]
    Stopped,
}

#[derive(Clone)]
pub struct Service {
    settings: Settings,
    trust: Trust,
    http: Client,
    shutdown: Shutdown,
}

impl Service {
    pub fn new(env: &Env, shutdown: &Shutdown) -> anyhow::Result<Self> {
        let settings: Settings = env.read()?;
        let ca_file = settings.service_ca_file.as_ref().map(|name| &*name.0);
        let is_https = settings.kafka_external_service_url.0.scheme() == "https";
        let trust = Trust::read(is_https, ca_file, env)?;
        if !is_https && ca_file.is_some() {
            warn!(
                event = "ignored_variable",
                "SERVICE_CA_FILE is ignored: KAFKA_EXTERNAL_SERVICE_URL is not https://, so calls are not encrypted"
            );
        }
        Ok(Self {
            http: new_client(&settings, &trust)?,
            settings,
            trust,
            shutdown: shutdown.clone(),
        })
    }

    /// The same service with no connection yet. Those that it opens are closed when it is dropped.
    pub fn with_own_connections(&self) -> Result<Self, CallError> {
        let http = new_client(&self.settings, &self.trust);
        Ok(Self {
            http: http.map_err(|error| CallError::Unreachable(error.to_string()))?,
            ..self.clone()
        })
    }

    /// Waits for the service to listen, so that a slow start does not count as an outage.
    pub async fn wait_until_up(&self) {
        let url = &self.settings.kafka_external_service_url.0;
        let host = url.host_str().unwrap_or_default();
        let port = url.port_or_known_default().unwrap_or_default();
        let address = format!("{host}:{port}");
        let mut reminder = Timer::for_waiting();
        let until_up = async {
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
        };
        if !self.is_simulated() {
            self.shutdown.run_until_cancelled(until_up).await;
        }
    }

    pub fn is_simulated(&self) -> bool {
        (self.settings.kafka_simulate_external).is_some_and(|flag| flag.0)
    }

    /// The longest that one call can take.
    pub fn longest_call(&self) -> Duration {
        if self.is_simulated() {
            self.simulated_wait()
        } else {
            self.settings.service_timeout_ms.0
        }
    }

    /// The wait that a failed HTTP call adds.
    pub fn wait_after_failure(&self) -> Duration {
        if self.is_simulated() {
            Duration::ZERO
        } else {
            self.simulated_wait()
        }
    }

    fn simulated_wait(&self) -> Duration {
        (self.settings.duration_sleep_service_fail).map_or(Duration::ZERO, |wait| wait.0)
    }

    /// One call for `record`, blocking the thread as a poll loop does.
    pub fn call(&self, record: &impl Message) -> Result<(), CallError> {
        Handle::current().block_on(self.call_async(record))
    }

    pub async fn call_async(&self, record: &impl Message) -> Result<(), CallError> {
        let (topic, partition, offset) = (record.topic(), record.partition(), record.offset());
        (self.send(topic, partition, offset, record.key(), record.payload())).await
    }

    /// One call for the record with this place, key and value.
    pub async fn send(
        &self,
        topic: &str,
        partition: i32,
        offset: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
    ) -> Result<(), CallError> {
        let place = place(topic, partition, offset);
        self.send_with(HeaderMap::new(), &place, key, value).await
    }

    /// [`Self::send`] with further headers, and an `Idempotency-Key` of the caller's choice.
    pub async fn send_with(
        &self,
        headers: HeaderMap,
        idempotency_key: &str,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
    ) -> Result<(), CallError> {
        let call = async {
            if self.is_simulated() {
                return self.simulate().await;
            }
            let mut request = self.request(idempotency_key).headers(headers);
            if let Some(key) = key.filter(|key| fits_a_header(key)) {
                request = request.header("X-Record-Key", key);
            }
            let body = value.unwrap_or_default().to_vec();
            // The client leaves out a length of 0, and some servers answer that with 411.
            let request = request.header(CONTENT_LENGTH, body.len()).body(body);
            let result = match request.timeout(self.longest_call()).send().await {
                Ok(response) => read_answer(response).await,
                Err(error) => Err(self.explain(error)),
            };
            if result.is_err() {
                let wait = tokio::time::sleep(self.wait_after_failure());
                self.shutdown.run_until_cancelled(wait).await;
            }
            result
        };
        let grace = async {
            self.shutdown.cancelled().await;
            tokio::time::sleep(SHUTDOWN_GRACE).await;
        };
        tokio::select! {
            result = call => result,
            () = grace => Err(CallError::Stopped),
        }
    }

    /// Starts a call for `record` that announces a body and never sends it, so the service can never accept it.
    pub fn start_stalled_call(&self, record: &impl Message) {
        if !self.is_simulated() {
            let request = self.request(&place(record.topic(), record.partition(), record.offset()));
            tokio::spawn(request.header(CONTENT_LENGTH, 1).send());
        }
    }

    fn request(&self, idempotency_key: &str) -> RequestBuilder {
        let url = self.settings.kafka_external_service_url.0.clone();
        let group = self.settings.kafka_group_id.0.as_bytes();
        (self.http.post(url))
            .header("Idempotency-Key", idempotency_key)
            .header("X-Consumer-Group", group)
    }

    fn explain(&self, error: reqwest::Error) -> CallError {
        if error.is_timeout() && error.is_connect() {
            let within = Short(self.longest_call());
            return CallError::Unreachable(format!(
                "no connection within SERVICE_TIMEOUT_MS ({within})"
            ));
        }
        if error.is_timeout() {
            return CallError::TimedOut(self.longest_call());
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

    async fn simulate(&self) -> Result<(), CallError> {
        tokio::time::sleep(self.simulated_wait()).await;
        let failures = self.settings.kafka_external_percentage_failures;
        match rand::random_bool(failures.map_or(0.0, |percent| percent.0 / 100.0)) {
            true => Err(CallError::Simulated),
            false => Ok(()),
        }
    }
}

/// What a lesson names a record by. The audit needs no more, but offsets can be used again.
fn place(topic: &str, partition: i32, offset: i64) -> String {
    format!("{topic}-{partition}-{offset}")
}

fn new_client(settings: &Settings, trust: &Trust) -> reqwest::Result<Client> {
    (trust.client())
        // Following a redirect would turn the POST into a GET, and its 200 into a false success.
        // It would also take our secret headers to wherever it leads.
        .redirect(reqwest::redirect::Policy::none())
        // Before the call's own, so that a host that is gone is not taken for a slow call.
        .connect_timeout(settings.service_timeout_ms.0.mul_f64(0.9))
        .user_agent(USER_AGENT)
        .no_proxy()
        .build()
}

/// The status alone decides, whatever becomes of the body.
async fn read_answer(mut response: Response) -> Result<(), CallError> {
    let to_its_end = async {
        let mut bytes = 0;
        while bytes <= MAX_ANSWER_BYTES
            && let Ok(Some(chunk)) = response.chunk().await
        {
            bytes += chunk.len();
        }
    };
    _ = tokio::time::timeout(ANSWER_BODY_TIMEOUT, to_its_end).await;
    match response.status() {
        status if status.is_success() => Ok(()),
        status => Err(CallError::Refused {
            status,
            retry_after: (response.headers().get(RETRY_AFTER))
                .and_then(|value| parse_retry_after(value.to_str().ok()?)),
        }),
    }
}

/// A key may be any bytes of any length, and must never be the reason that a call is refused.
fn fits_a_header(key: &[u8]) -> bool {
    (1..=256).contains(&key.len()) && key.iter().all(u8::is_ascii_graphic)
}

/// `Retry-After` holds seconds or a date.
fn parse_retry_after(value: &str) -> Option<Duration> {
    if let Ok(seconds) = value.trim().parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = httpdate::parse_http_date(value).ok()?;
    Some(date.duration_since(SystemTime::now()).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    /// Makes one call to a server that gives `answer`, and returns the result and the request.
    async fn call_answered_with(
        answer: &'static str,
        timeout: &str,
    ) -> (Result<(), CallError>, Vec<u8>) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/service", listener.local_addr().unwrap());
        let variables = [
            ("KAFKA_GROUP_ID", "grüppe"),
            ("KAFKA_EXTERNAL_SERVICE_URL", &url),
            ("SERVICE_TIMEOUT_MS", timeout),
        ];
        let service = Service::new(&Env::new(&[DEFAULTS], variables), &Shutdown::new()).unwrap();
        let server = async {
            let (mut socket, _) = listener.accept().await.unwrap();
            let mut request = Vec::new();
            while !request.ends_with(b"\xff\x00")
                && socket.read_buf(&mut request).await.unwrap() > 0
            {}
            socket.write_all(answer.as_bytes()).await.unwrap();
            (socket, request)
        };
        let (result, (_socket, request)) = tokio::join!(
            service.send("a-b", 2, 7, Some(b"user-1"), Some(b"\xff\x00")),
            server
        );
        (result, request)
    }

    #[tokio::test]
    async fn a_call_carries_the_records_place_the_group_and_the_bytes() {
        let (result, request) = call_answered_with("HTTP/1.1 204 No Content\r\n\r\n", "30s").await;
        result.unwrap();
        assert!(request.ends_with(b"\r\n\r\n\xff\x00"));
        let request = String::from_utf8_lossy(&request);
        for part in [
            "POST /service ",
            "x-record-key: user-1\r\n",
            "idempotency-key: a-b-2-7\r\n",
            "x-consumer-group: grüppe\r\n",
        ] {
            assert!(request.contains(part), "{part} is not in {request}");
        }
    }

    #[tokio::test]
    async fn silence_and_redirects_are_failures() {
        let (silence, _) = call_answered_with("", "500").await;
        assert!(
            silence
                .unwrap_err()
                .to_string()
                .contains("SERVICE_TIMEOUT_MS")
        );
        let (redirect, _) = call_answered_with(
            "HTTP/1.1 302 Found\r\nLocation: /\r\nContent-Length: 0\r\n\r\n",
            "30s",
        )
        .await;
        assert_eq!(redirect.unwrap_err().to_string(), "HTTP 302");
    }

    #[tokio::test]
    async fn the_status_decides_when_the_body_never_ends() {
        let endless = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n";
        let call = call_answered_with(endless, "24h");
        let (result, _) = tokio::time::timeout(Duration::from_secs(60), call)
            .await
            .unwrap();
        result.unwrap();
    }

    #[cfg(feature = "tls")]
    #[tokio::test]
    async fn a_connection_that_never_comes_about_is_no_slow_call() {
        let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}/", silent.local_addr().unwrap());
        let variables = [
            ("KAFKA_GROUP_ID", "g"),
            ("KAFKA_EXTERNAL_SERVICE_URL", &url),
        ];
        let service = Service::new(&Env::new(&[DEFAULTS], variables), &Shutdown::new()).unwrap();
        let result = service.send("t", 0, 0, None, None).await;
        assert!(
            matches!(result, Err(CallError::Unreachable(_))),
            "{result:?}"
        );
    }

    #[tokio::test]
    async fn a_stalled_call_stays_open_and_owes_its_body() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/service", listener.local_addr().unwrap());
        let variables = [
            ("KAFKA_GROUP_ID", "g"),
            ("KAFKA_EXTERNAL_SERVICE_URL", &url),
        ];
        let service = Service::new(&Env::new(&[DEFAULTS], variables), &Shutdown::new()).unwrap();
        let (value, time) = (Some(b"value".to_vec()), rdkafka::Timestamp::NotAvailable);
        let record = rdkafka::message::OwnedMessage::new(value, None, "t".into(), time, 0, 0, None);
        service.start_stalled_call(&record);
        let (mut socket, _) = listener.accept().await.unwrap();
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(socket.read_u8().await.unwrap());
        }
        let head = String::from_utf8(head).unwrap();
        assert!(head.contains("content-length: 1\r\n"), "{head}");
        let more = tokio::time::timeout(Duration::from_millis(200), socket.read_u8()).await;
        assert!(more.is_err(), "{more:?}");
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let waits = ["3", "Sun, 06 Nov 1994 08:49:37 GMT", "soon"].map(parse_retry_after);
        assert_eq!(
            waits,
            [Some(Duration::from_secs(3)), Some(Duration::ZERO), None]
        );
    }
}
