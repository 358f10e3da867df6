//! The HTTP service that the user's program sees. It finds the records that a request carries, and
//! lets the mock service decide and remember how the call ends.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use cluster::lock;
use mock_service::api::{RecordId, parse_key};
use tokio::net::TcpListener;

use super::feed::Catalog;
use super::requests::Requests;
use crate::scenario::Target;
use crate::subject::ids::MOST_BODY_BYTES;
use crate::subject::{Pattern, Subject};

/// Their numbers are never an id.
const TRANSPORT_HEADERS: [&str; 4] = ["host", "content-length", "user-agent", "date"];
const ROUTES_KEPT: usize = 8;

/// Asks the mock service how a call ends.
#[derive(Clone)]
pub(super) struct Referee {
    http: reqwest::Client,
    url: String,
    topic: String,
    catalog: Arc<Catalog>,
}

impl Referee {
    pub(super) fn new(mock_url: &str, topic: &str, catalog: &Arc<Catalog>) -> Result<Self> {
        Ok(Self {
            http: reqwest::Client::builder().no_proxy().build()?,
            url: format!("{mock_url}/service"),
            topic: topic.to_owned(),
            catalog: Arc::clone(catalog),
        })
    }

    /// `None` if the connection is to be dropped. Dropping the future abandons the call.
    pub(super) async fn call(
        &self,
        member: &Target,
        records: &BTreeSet<RecordId>,
    ) -> Option<reqwest::Response> {
        let key = |it: &RecordId| format!("{}-{}-{}", self.topic, it.partition, it.offset);
        let keys = Vec::from_iter(records.iter().map(key)).join(",");
        let mut request = self
            .http
            .post(format!("{}?member={member}", self.url))
            .header("idempotency-key", keys);
        // For the fault `failing_keys`, which knows one key of a call.
        let key = records.first().and_then(|&it| self.catalog.key_at(it));
        if let Some(key) =
            key.filter(|key| key.len() <= 200 && key.iter().all(u8::is_ascii_graphic))
        {
            request = request.header("x-record-key", key);
        }
        request.send().await.ok()
    }

    /// The record that an `Idempotency-Key` names.
    fn named_by(&self, key: &str) -> Option<RecordId> {
        let (topic, record) = parse_key(key)?;
        (topic == self.topic && u32::try_from(record.offset).is_ok()).then_some(record)
    }
}

pub(super) struct Gateway {
    pub(super) subject: Arc<Subject>,
    pub(super) catalog: Arc<Catalog>,
    pub(super) referee: Referee,
    pub(super) requests: Mutex<Requests>,
}

impl Gateway {
    pub(super) async fn serve(self: Arc<Self>, member: Target, listener: TcpListener) {
        let routes = Router::new()
            .fallback(answer)
            .with_state((Arc::clone(&self), member));
        let listener = listener.tap_io(move |stream| {
            lock(&self.requests).connections += 1;
            _ = stream.set_nodelay(true);
        });
        // It never ends: the server waits out an error.
        _ = axum::serve(listener, routes).await;
    }

    /// This trial's ids in a request.
    fn ids_in(&self, head: &Parts, body: &[u8]) -> Vec<u64> {
        let target = head.uri.path_and_query().map_or("", |it| it.as_str());
        let headers = (head.headers.iter())
            .filter(|(name, _)| !TRANSPORT_HEADERS.contains(&name.as_str()))
            .map(|(_, value)| value.as_bytes());
        let texts = headers.chain([target.as_bytes(), body]);
        let ids = texts.flat_map(|text| self.subject.sample.ids.find(text));
        ids.filter(|&id| self.catalog.has(id)).collect()
    }

    fn success(&self, id: Option<u64>) -> Response {
        let (answers, ids) = (&self.subject.answers, &self.subject.sample.ids);
        let body = match (id, str::from_utf8(&answers.body)) {
            (Some(id), Ok(text)) => {
                (text.replace("{id}", &String::from_utf8_lossy(&ids.text(id)))).into()
            }
            _ => answers.body.clone(),
        };
        (answers.status, answers.headers.clone(), typed(body)).into_response()
    }
}

async fn answer(
    State((gateway, member)): State<(Arc<Gateway>, Target)>,
    request: Request,
) -> Response {
    let (head, body) = request.into_parts();
    let (answers, route) = (&gateway.subject.answers, route_of(&head));
    let Ok(body) = axum::body::to_bytes(body, MOST_BODY_BYTES).await else {
        return StatusCode::PAYLOAD_TOO_LARGE.into_response();
    };
    let text = |name: &str| head.headers.get(name)?.to_str().ok();
    let is_it = |pattern: &Pattern| pattern.matches(&head.method, head.uri.path());
    let stub = (answers.stubs.iter()).find(|(pattern, ..)| is_it(pattern));
    let ids = gateway.ids_in(&head, &body);
    let mut records = BTreeSet::new();
    if stub.is_none() && answers.delivery.iter().all(is_it) {
        let keys = text("idempotency-key").unwrap_or_default().split(',');
        records.extend(keys.filter_map(|key| gateway.referee.named_by(key)));
        records.extend(gateway.catalog.places(&ids).await);
        let is_foreign = |name: &&str| {
            !["gzip", "x-gzip", "deflate", "identity"].contains(&name.to_lowercase().as_str())
        };
        if let Some(encoding) = text("content-encoding").filter(is_foreign)
            && records.is_empty()
        {
            lock(&gateway.requests).unreadable = Some(format!("Content-Encoding: {encoding:.40}"));
        }
    }
    // A health check or a login is no part of any trial.
    if records.is_empty() {
        let mut requests = lock(&gateway.requests);
        requests.has_set_aside |= !ids.is_empty();
        let routes = &mut requests.without_record;
        if routes.len() < ROUTES_KEPT || routes.contains_key(&route) {
            *routes.entry(route).or_default() += 1;
        }
        requests.last_idempotency_key = text("idempotency-key").map(|key| format!("{key:.300}"));
        return match stub {
            Some((_, status, body)) => (*status, typed(body.clone())).into_response(),
            None => gateway.success(ids.first().copied()),
        };
    }
    let ruling = gateway.referee.call(&member, &records).await;
    let alone = records.first().copied().filter(|_| records.len() == 1);
    if let Some(record) = alone
        && !ruling.as_ref().is_some_and(|it| it.status().is_success())
    {
        let failed = &mut lock(&gateway.requests).failed;
        failed.entry(record).or_default().insert(route.clone());
    }
    match ruling {
        Some(ruling) if ruling.status().is_success() => {
            // A record may come again in another batch, which is no other request for it.
            let hasher = BuildHasherDefault::<DefaultHasher>::new();
            let hash = alone.map_or(0, |_| hasher.hash_one((&head.uri, &body)));
            let accepted = &mut lock(&gateway.requests).accepted;
            for record in records {
                let routes = accepted.entry(record).or_default();
                *routes.entry((route.clone(), hash)).or_default() += 1;
            }
            gateway.success(ids.first().copied())
        }
        Some(ruling) => {
            let (status, mut headers) = (ruling.status(), HeaderMap::new());
            if let Some(seconds) = ruling.headers().get(header::RETRY_AFTER) {
                headers.insert(header::RETRY_AFTER, seconds.clone());
            }
            (status, headers, ruling.text().await.unwrap_or_default()).into_response()
        }
        None => {
            // A body that fails at once makes the server close the connection with nothing sent.
            let aborted = Err::<Bytes, _>(io::Error::from(io::ErrorKind::ConnectionAborted));
            let body = Body::from_stream(futures_util::stream::iter([aborted]));
            (StatusCode::BAD_GATEWAY, body).into_response()
        }
    }
}

/// Many clients parse a body only if its type says JSON.
fn typed(body: Vec<u8>) -> Response {
    let kind = match serde_json::from_slice::<serde::de::IgnoredAny>(&body) {
        Ok(_) => "application/json",
        Err(_) => "text/plain; charset=utf-8",
    };
    ([(header::CONTENT_TYPE, kind)], body).into_response()
}

/// The method and the path, with `*` for each part that may differ from record to record.
fn route_of(head: &Parts) -> String {
    let parts = head.uri.path().split('/').map(|part| {
        let is_version = part.len() <= 3 && part.starts_with('v');
        match part.contains(|it: char| it.is_ascii_digit()) && !is_version {
            true => "*",
            false => part,
        }
    });
    format!("{} {:.80}", head.method, Vec::from_iter(parts).join("/"))
}
