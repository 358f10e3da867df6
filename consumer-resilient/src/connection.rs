//! One connection to the service, and one call on it. No redirect is followed, and no proxy used.

use std::ops::Range;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use common::service::{CallError, Endpoint, explain};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_LENGTH, HOST, HeaderMap, HeaderValue};
use hyper::{Method, Request, Response, Uri};
use hyper_util::client::legacy::connect::HttpConnector;
use percent_encoding::percent_decode_str;
use tokio::task::JoinHandle;
use tokio::time::error::Elapsed;
use tokio::time::{Instant, timeout, timeout_at};
use tower_service::Service;
use url::Position::{AfterPort, AfterQuery, BeforeHost, BeforePath};

/// A TCP balancer or DNS can give a new replica only new connections. Each gets an age limit of its
/// own, so that they are not all opened again at once.
const AGE_LIMIT: Range<Duration> = Duration::from_secs(30)..Duration::from_secs(60);
/// With three probes, this finds a host that has vanished during a long call within a minute.
const TCP_KEEPALIVE: Duration = Duration::from_secs(15);
/// A server may answer before it has read the request, and then never read the rest.
const FREE_WITHIN: Duration = Duration::from_millis(250);

/// The service's URL, as the parts of a request.
pub(crate) struct Target {
    origin: Uri,
    path: Uri,
    headers: HeaderMap,
}

impl Target {
    pub(crate) fn new(endpoint: &Endpoint) -> hyper::http::Result<Self> {
        let (url, mut headers) = (&endpoint.url, endpoint.headers.clone());
        let host = &url[BeforeHost..AfterPort];
        headers.insert(HOST, host.try_into()?);
        headers.insert(ACCEPT, HeaderValue::from_static("*/*"));
        if !url.username().is_empty() || url.password().is_some() {
            let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            let login = BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&login)));
            headers.insert(AUTHORIZATION, format!("Basic {login}").try_into()?);
        }
        Ok(Self {
            origin: format!("{}://{host}", url.scheme()).try_into()?,
            path: url[BeforePath..AfterQuery].try_into()?,
            headers,
        })
    }

    /// `headers` take the place of the target's own.
    pub(crate) fn post(&self, mut headers: HeaderMap, body: Vec<u8>) -> Request<Full<Bytes>> {
        for (name, value) in &self.headers {
            headers.entry(name).or_insert_with(|| value.clone());
        }
        // hyper leaves out a length of 0, and some servers answer that with 411.
        headers.insert(CONTENT_LENGTH, body.len().into());
        let mut request = Request::new(Full::from(body));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.path.clone();
        *request.headers_mut() = headers;
        request
    }
}

pub(crate) struct Connection {
    sender: SendRequest<Full<Bytes>>,
    expires_at: Instant,
    task: JoinHandle<Result<hyper::Result<()>, Elapsed>>,
}

impl Connection {
    pub(crate) async fn open(target: &Target, endpoint: &Endpoint) -> Result<Self, CallError> {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_keepalive(Some(TCP_KEEPALIVE));
        connector.set_keepalive_interval(Some(TCP_KEEPALIVE));
        connector.set_keepalive_retries(Some(3));
        // It shares this among a host's addresses, so that one that is gone does not use it all.
        connector.set_connect_timeout(Some(endpoint.timeout));
        let mut connector = endpoint.trust.secure(connector);
        let stream = timeout(
            endpoint.connect_timeout(),
            connector.call(target.origin.clone()),
        );
        let stream = stream.await.map_err(|_| endpoint.timed_out(false))?;
        let stream = stream.map_err(|error| explain(false, &*BoxError::from(error)))?;
        let (sender, task) = handshake(stream).await.map_err(|it| explain(false, &it))?;
        let expires_at = Instant::now() + rand::random_range(AGE_LIMIT);
        // Its last call is over by then. Without this it would stay open while it is idle, and
        // even after it is dropped, if the server does not read the rest of a request.
        let closes_at = expires_at + endpoint.timeout * 2;
        Ok(Self {
            sender,
            expires_at,
            task: tokio::spawn(timeout_at(closes_at, task)),
        })
    }

    /// Returns once the answer has begun.
    pub(crate) async fn send(
        &mut self,
        request: Request<Full<Bytes>>,
    ) -> Result<Response<Incoming>, CallError> {
        let mut error = match self.sender.send_request(request).await {
            Ok(response) => return Ok(response),
            Err(error) => error,
        };
        // It ended before it took the request, as when the server refuses our certificate.
        if error.is_canceled()
            && let Ok(Ok(Err(cause))) = (&mut self.task).await
        {
            error = cause;
        }
        Err(explain(true, &error))
    }

    /// Whether it can take another call after the one that has just ended.
    pub(crate) async fn is_free(&mut self) -> bool {
        matches!(timeout(FREE_WITHIN, self.sender.ready()).await, Ok(Ok(())))
    }

    pub(crate) fn is_usable(&self) -> bool {
        Instant::now() < self.expires_at && !self.sender.is_closed()
    }
}

type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[cfg(test)]
mod tests {
    use common::Shutdown;
    use common::service::{DEFAULTS, Service};
    use common::settings::Env;

    use super::*;

    fn endpoint(url: &str) -> Endpoint {
        let variables = [("KAFKA_GROUP_ID", "g"), ("KAFKA_EXTERNAL_SERVICE_URL", url)];
        let service = Service::new(&Env::new(&[DEFAULTS], variables), &Shutdown::new()).unwrap();
        service.endpoint
    }

    fn target(url: &str) -> Target {
        Target::new(&endpoint(url)).unwrap()
    }

    #[tokio::test]
    async fn no_connection_stays_open_when_it_is_idle_or_its_request_is_never_read() {
        let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = endpoint(&format!("http://{}", server.local_addr().unwrap()));
        let target = Target::new(&endpoint).unwrap();
        let idle = Connection::open(&target, &endpoint).await.unwrap();
        let mut unread = Connection::open(&target, &endpoint).await.unwrap();
        tokio::time::pause();
        let call = unread.send(target.post(HeaderMap::new(), vec![0; 64 << 20]));
        timeout(endpoint.timeout, call).await.unwrap_err();
        drop(unread.sender);
        assert!(idle.is_usable());

        tokio::time::sleep(AGE_LIMIT.end + endpoint.timeout * 2).await;
        assert!(idle.task.is_finished() && unread.task.is_finished());
    }

    #[test]
    fn each_part_of_the_url_has_its_place_in_the_request() {
        let target = target("http://me:p%40ss@[::1]:8090/a b?c=d#e");
        let request = target.post(HeaderMap::new(), Vec::new());
        assert_eq!(target.origin, "http://[::1]:8090/");
        assert_eq!(request.uri(), "/a%20b?c=d");
        assert_eq!(request.headers()[HOST], "[::1]:8090");
        assert_eq!(request.headers()[AUTHORIZATION], "Basic bWU6cEBzcw==");
        assert_eq!(request.headers()[CONTENT_LENGTH], "0");
    }

    #[test]
    fn a_users_header_takes_the_place_of_ours() {
        let own = HeaderMap::from_iter([(HOST, HeaderValue::from_static("orders"))]);
        let request = target("http://localhost").post(own, Vec::new());
        assert_eq!(Vec::from_iter(request.headers().get_all(HOST)), ["orders"]);
        assert_eq!(request.uri(), "/");
        assert!(!request.headers().contains_key(AUTHORIZATION));
    }
}
