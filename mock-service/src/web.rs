//! What the HTTP servers share: serving, refusing, and keeping other sites out.

use std::net::IpAddr;

use axum::extract::rejection::{BytesRejection, JsonRejection, QueryRejection};
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use common::settings::clean;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde::Deserialize;
use serve::refuse_declared_over;
use tokio::net::TcpListener;

use crate::api::ErrorBody;
use crate::limits::{MAX_RECORD_BYTES, OverLimit};

/// The largest body of a control request.
pub const MAX_CONTROL_BYTES: usize = 64 * 1024;
/// A little more than the most calls that `resilient-consumer` makes at once.
const MAX_CONNECTIONS: u64 = 10_240;
/// For the ledger's files and the Kafka clients' sockets.
const SPARE_FILES: u64 = 128;

/// A variable that lists names, separated by commas.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(from = "String")]
pub struct Names(pub Vec<String>);

impl From<String> for Names {
    fn from(text: String) -> Self {
        let names = text
            .split(',')
            .map(|name| clean(name).trim_matches(['"', '\'']));
        let names = names.filter(|name| !name.is_empty());
        Self(names.map(str::to_owned).collect())
    }
}

/// An error status with a JSON body that says why.
#[derive(Debug)]
pub struct Refusal(pub StatusCode, pub String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(ErrorBody { error: self.1 })).into_response()
    }
}

impl Refusal {
    /// For a body that could not be read within `limit` bytes.
    pub fn of_body(rejection: &BytesRejection, limit: usize) -> Self {
        match rejection.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => Self(
                status,
                format!("the body is over the limit of {limit} bytes"),
            ),
            status => Self(status, rejection.body_text()),
        }
    }
}

impl From<JsonRejection> for Refusal {
    fn from(rejection: JsonRejection) -> Self {
        match rejection {
            JsonRejection::BytesRejection(body) => Self::of_body(&body, MAX_CONTROL_BYTES),
            other => Self(other.status(), other.body_text()),
        }
    }
}

impl From<OverLimit> for Refusal {
    fn from(limit: OverLimit) -> Self {
        let status = match limit {
            // Not a 4xx, which a consumer may take for a bad record and dead-letter.
            OverLimit::LedgerGroups => StatusCode::INSUFFICIENT_STORAGE,
            OverLimit::GroupName => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            _ => StatusCode::UNPROCESSABLE_ENTITY,
        };
        Refusal(status, limit.to_string())
    }
}

impl From<QueryRejection> for Refusal {
    fn from(rejection: QueryRejection) -> Self {
        Self(rejection.status(), rejection.body_text())
    }
}

/// Serves `routes` and `GET /health` until `shutdown` completes, with deadlines for slow clients.
pub async fn serve(
    listener: TcpListener,
    routes: Router,
    shutdown: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let routes = routes.route("/health", get("ok\n"));
    let routes = routes.layer(middleware::map_request_with_state(
        MAX_RECORD_BYTES,
        refuse_declared_over,
    ));
    serve::serve(listener, routes, connection_limit()?, shutdown).await;
    Ok(())
}

/// As many as the limit on open files allows, once that is raised as far as needed.
fn connection_limit() -> anyhow::Result<u32> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let wanted = (MAX_CONNECTIONS + SPARE_FILES).min(hard);
    let is_allowed = soft >= wanted || setrlimit(Resource::RLIMIT_NOFILE, wanted, hard).is_ok();
    let files = if is_allowed { wanted } else { soft };
    Ok(files.saturating_sub(SPARE_FILES).max(files / 2) as u32)
}

/// Keeps other sites' pages away from `routes`, and bounds their bodies.
pub fn guard(routes: Router, allowed_hosts: Names) -> Router {
    async fn check(State(allowed): State<Names>, request: Request, next: Next) -> Response {
        match objection(request.headers(), request.method().is_safe(), &allowed) {
            Some(why) => Refusal(StatusCode::FORBIDDEN, why).into_response(),
            None => next.run(request).await,
        }
    }
    let checked = routes.layer(middleware::from_fn_with_state(allowed_hosts, check));
    let declared = middleware::map_request_with_state(MAX_CONTROL_BYTES, refuse_declared_over);
    (checked.layer(declared)).layer(DefaultBodyLimit::max(MAX_CONTROL_BYTES))
}

/// Why a request may come from another site's page, if it may.
pub fn objection(headers: &HeaderMap, only_reads: bool, allowed_hosts: &Names) -> Option<String> {
    let host = text_of(headers, "host");
    if let Some(host) = host.filter(|host| !is_ours(host, allowed_hosts)) {
        return Some(format!(
            "the host {host:?} is not this server's: add its name to ALLOWED_HOSTS"
        ));
    }
    (!only_reads && is_cross_site(headers))
        .then(|| "another site's page may not change anything here".to_owned())
}

/// Whether a browser sent this request for a page of another origin.
pub fn is_cross_site(headers: &HeaderMap) -> bool {
    match (
        text_of(headers, "sec-fetch-site"),
        text_of(headers, "origin"),
    ) {
        (Some(site), _) if !matches!(site, "same-origin" | "none") => true,
        (_, Some(origin)) => origin
            .split_once("://")
            .is_none_or(|(_, host)| Some(host) != text_of(headers, "host")),
        _ => false,
    }
}

fn text_of<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().unwrap_or_default())
}

/// A site can point a name of its own at 127.0.0.1 and so become this server's origin. It cannot
/// own an address, a name without a dot (`localhost`, a Compose service) or a reserved suffix.
fn is_ours(host: &str, allowed_hosts: &Names) -> bool {
    let name_of = |host: &str| Some(host.trim().parse::<Authority>().ok()?.host().to_lowercase());
    let Some(name) = name_of(host) else {
        return false;
    };
    !name.contains('.')
        || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || [".localhost", ".local", ".internal"]
            .iter()
            .any(|suffix| name.ends_with(suffix))
        || (allowed_hosts.0.iter()).any(|host| name_of(host).as_ref() == Some(&name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn may_change(headers: &[(&'static str, &str)]) -> bool {
        let headers = headers
            .iter()
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
        objection(
            &headers.collect(),
            false,
            &Names::from("'lag.example.org, Other.example.org:80'\r".to_owned()),
        )
        .is_none()
    }

    #[test]
    fn our_own_names_pass() {
        for host in [
            "localhost:8082",
            "127.0.0.1:8082",
            "[::1]:80",
            "mock-service:8090",
            "host.docker.internal",
            "other.example.org",
        ] {
            assert!(may_change(&[("host", host)]), "{host}");
            assert!(
                may_change(&[("host", host), ("origin", &format!("http://{host}"))]),
                "{host}"
            );
        }
    }

    #[test]
    fn other_sites_do_not() {
        let host = ("host", "localhost:8082");
        assert!(!may_change(&[host, ("origin", "http://other.test")]));
        assert!(!may_change(&[host, ("origin", "http://localhost:3000")]));
        assert!(!may_change(&[host, ("origin", "null")]));
        assert!(!may_change(&[host, ("sec-fetch-site", "same-site")]));
        assert!(!may_change(&[
            ("host", "other.test:8082"),
            ("origin", "http://other.test:8082")
        ]));
    }
}
