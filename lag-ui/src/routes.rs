//! The page's routes. None of them talks to the broker.

use std::sync::Arc;

use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{Query, State};
use axum::http::{HeaderName, StatusCode, Uri, header};
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, patch};
use axum::{Json, Router};
use common::settings::Names;
use maud::Markup;
use mock_service::api::{FaultState, Faults, MockError, RecordId, now_ms};
use serde::Deserialize;
use serve::Refusal;

use crate::commands::Commands;
use crate::docs::Document;
use crate::mock::Mock;
use crate::replays::Replays;
use crate::search::Search;
use crate::snapshot::{Snapshot, Snapshots};
use crate::view::{self, Choices, Scene};
use crate::{docs, metrics};

const HEADERS: [(HeaderName, &str); 3] = [
    // No frames: another site could lay the controls under a decoy and have them clicked.
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'self'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::CACHE_CONTROL, "no-store"),
];

#[derive(Clone)]
struct Page {
    snapshots: Snapshots,
    mock: Option<Mock>,
    replays: Arc<Replays>,
    commands: Arc<Commands>,
}

impl Page {
    fn snapshot(&self) -> Arc<Snapshot> {
        Arc::clone(&self.snapshots.borrow())
    }

    fn draw(&self, view: impl FnOnce(&Scene<'_>) -> Markup) -> Markup {
        let mock = self.mock.as_ref().map(Mock::state);
        view(&Scene {
            snapshot: &self.snapshot(),
            mock: mock.as_ref(),
            replays: &self.replays,
            commands: &self.commands,
            now_ms: now_ms(),
        })
    }

    fn mock(&self) -> Result<&Mock, Refusal> {
        let why = "there is no mock service to control: set MOCK_SERVICE_URL";
        self.mock
            .as_ref()
            .ok_or_else(|| Refusal(StatusCode::NOT_FOUND, why.to_owned()))
    }
}

pub(crate) fn all(
    snapshots: Snapshots,
    mock: Option<Mock>,
    replays: Arc<Replays>,
    commands: Commands,
    allowed_hosts: Names,
) -> Router {
    let page = Page {
        snapshots,
        mock,
        replays,
        commands: Arc::new(commands),
    };
    let asset =
        |kind: &'static str, text: &'static str| get(([(header::CONTENT_TYPE, kind)], text));
    let guarded = Router::new()
        .route("/", get(whole_page))
        .route("/records", get(whole_list))
        .route("/parts/live", get(live))
        .route("/parts/records", get(list))
        .route("/parts/record", get(record))
        .route("/docs", get(doc))
        .route("/docs/", get(doc))
        .route("/docs/{*path}", get(doc))
        .route("/source/{*path}", get(doc))
        .route("/api/groups", get(groups))
        .route("/api/faults", patch(set_faults).delete(reset_faults))
        .route(
            "/assets/page.css",
            asset(
                "text/css; charset=utf-8",
                include_str!("../assets/page.css"),
            ),
        )
        .route(
            "/assets/page.js",
            asset(
                "text/javascript; charset=utf-8",
                include_str!("../assets/page.js"),
            ),
        )
        .route(
            "/assets/icon.svg",
            asset("image/svg+xml", include_str!("../assets/icon.svg")),
        )
        .fallback(not_found)
        .with_state(page.clone());
    // Prometheus reaches a target under any name.
    Router::new()
        .route("/metrics", get(prometheus))
        .with_state(page)
        .merge(serve::guard(guarded, allowed_hosts))
        .layer(map_response(async |response: Response| (HEADERS, response)))
}

async fn whole_page(State(page): State<Page>, Query(choices): Query<Choices>) -> Markup {
    page.draw(|scene| view::whole_page(scene, "live", view::groups(scene, &choices)))
}

async fn live(State(page): State<Page>, Query(choices): Query<Choices>) -> Markup {
    page.draw(|scene| view::groups(scene, &choices))
}

async fn whole_list(State(page): State<Page>, Query(search): Query<Search>) -> Markup {
    page.draw(|scene| view::whole_page(scene, "records", view::list(scene, &search)))
}

async fn list(State(page): State<Page>, Query(search): Query<Search>) -> Markup {
    page.draw(|scene| view::list(scene, &search))
}

#[derive(Deserialize)]
struct Selection {
    group: String,
    partition: i32,
    offset: i64,
}

async fn record(State(page): State<Page>, Query(selection): Query<Selection>) -> Markup {
    let id = RecordId::new(selection.partition, selection.offset);
    page.draw(|scene| view::record(scene, &selection.group, id))
}

async fn doc(uri: Uri) -> Response {
    let path = uri.path();
    let path = path.strip_prefix("/source/").unwrap_or(&path[1..]);
    match docs::open(path) {
        Some(Document::Page(body)) => view::doc_page(path, body).into_response(),
        Some(Document::Picture(kind, bytes)) => {
            ([(header::CONTENT_TYPE, kind)], bytes).into_response()
        }
        None => not_found(uri).await,
    }
}

async fn not_found(uri: Uri) -> Response {
    let (status, path) = (StatusCode::NOT_FOUND, uri.path());
    match path.starts_with("/api/") {
        true => Refusal(status, format!("there is no route {path}")).into_response(),
        false => (status, view::doc_page("Not found", docs::not_found(path))).into_response(),
    }
}

async fn groups(State(page): State<Page>) -> Response {
    Json(Vec::from_iter(page.snapshot().groups())).into_response()
}

async fn prometheus(State(page): State<Page>) -> impl IntoResponse {
    (
        [(
            header::CONTENT_TYPE,
            "text/plain; version=0.0.4; charset=utf-8",
        )],
        metrics::render(&page.snapshot()),
    )
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Scope {
    group: Option<String>,
}

type ScopeQuery = Result<Query<Scope>, QueryRejection>;

async fn set_faults(
    State(page): State<Page>,
    scope: ScopeQuery,
    change: Result<Json<Faults>, JsonRejection>,
) -> Result<Json<FaultState>, Refusal> {
    let (mock, Query(scope), Json(change)) = (page.mock()?, scope?, change?);
    passed_on(
        mock.ask(mock.client.set_faults(scope.group.as_deref(), &change))
            .await,
    )
}

async fn reset_faults(
    State(page): State<Page>,
    scope: ScopeQuery,
) -> Result<Json<FaultState>, Refusal> {
    let (mock, Query(scope)) = (page.mock()?, scope?);
    passed_on(
        mock.ask(mock.client.reset_faults(scope.group.as_deref()))
            .await,
    )
}

fn passed_on(answer: Result<FaultState, MockError>) -> Result<Json<FaultState>, Refusal> {
    answer.map(Json).map_err(|error| match error {
        MockError::Refused(why) => Refusal(StatusCode::UNPROCESSABLE_ENTITY, why),
        error => Refusal(StatusCode::BAD_GATEWAY, error.to_string()),
    })
}
