//! A service that keeps its calls, and answers as a test tells it to.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::Router;
use axum::body::Bytes;
use axum::extract::ConnectInfo;
use axum::http::HeaderMap;
use axum::response::Response;
use tokio::net::TcpListener;

#[derive(Clone)]
pub(super) struct Call {
    from: SocketAddr,
    pub(super) at: Instant,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
}

impl Call {
    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub(super) fn offset(&self) -> i64 {
        self.header("kafka-offset").unwrap().parse().unwrap()
    }

    /// Tells its connection from the others.
    pub(super) fn port(&self) -> u16 {
        self.from.port()
    }
}

pub(super) struct Service {
    pub(super) url: String,
    calls: Arc<Mutex<Vec<Call>>>,
}

impl Service {
    pub(super) async fn start(
        answer: impl Fn(&Call) -> Response + Clone + Send + Sync + 'static,
    ) -> Self {
        Self::start_slow(move |call| std::future::ready(answer(&call))).await
    }

    pub(super) async fn start_slow<F: Future<Output = Response> + Send>(
        answer: impl Fn(Call) -> F + Clone + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", listener.local_addr().unwrap());
        let calls = Arc::new(Mutex::new(Vec::new()));
        let noted = Arc::clone(&calls);
        let handler = move |ConnectInfo(from): ConnectInfo<SocketAddr>,
                            headers: HeaderMap,
                            body: Bytes| async move {
            let call = Call {
                from,
                at: Instant::now(),
                headers,
                body,
            };
            noted.lock().unwrap().push(call.clone());
            answer(call).await
        };
        let routes = Router::new().fallback(handler);
        let routes = routes.into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(axum::serve(listener, routes).into_future());
        Self { url, calls }
    }

    pub(super) fn calls(&self) -> Vec<Call> {
        self.calls.lock().unwrap().clone()
    }
}
