//! Keeps other sites' pages away from a server that has no login.

use std::net::IpAddr;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use settings::Names;

use crate::refusal::{Refusal, limit_bodies};

/// The largest body of a control request.
const MAX_CONTROL_BYTES: usize = 64 * 1024;

/// Keeps other sites' pages away from `routes`, and bounds their bodies.
pub fn guard(routes: Router, allowed_hosts: Names) -> Router {
    async fn check(State(allowed): State<Names>, request: Request, next: Next) -> Response {
        match objection(request.headers(), request.method().is_safe(), &allowed) {
            Some(why) => Refusal(StatusCode::FORBIDDEN, why).into_response(),
            None => next.run(request).await,
        }
    }
    let checked = routes.layer(middleware::from_fn_with_state(allowed_hosts, check));
    limit_bodies(checked, MAX_CONTROL_BYTES)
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
