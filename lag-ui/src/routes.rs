//! The page's routes. None of them talks to the broker.

use std::sync::Arc;

use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::{HeaderName, StatusCode, header};
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, patch};
use axum::{Json, Router};
use maud::Markup;
use mock_service::api::{FaultState, Faults, MockError, now_ms};
use mock_service::web::{self, Names, Refusal};
use serde::Deserialize;

use crate::mock::Mock;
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
}

impl Page {
    fn snapshot(&self) -> Arc<Snapshot> {
        Arc::clone(&self.snapshots.borrow())
    }

    fn live(&self, choices: &Choices) -> Markup {
        let mock = self.mock.as_ref().map(Mock::state);
        view::live(&Scene {
            snapshot: &self.snapshot(),
            mock: mock.as_ref(),
            choices,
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

pub(crate) fn all(snapshots: Snapshots, mock: Option<Mock>, allowed_hosts: Names) -> Router {
    let page = Page { snapshots, mock };
    let asset =
        |kind: &'static str, text: &'static str| get(([(header::CONTENT_TYPE, kind)], text));
    let guarded = Router::new()
        .route("/", get(whole_page))
        .route("/parts/live", get(live))
        .route("/parts/record", get(record))
        .route("/docs/{name}", get(doc))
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
        .with_state(page.clone());
    // Prometheus reaches a target under any name.
    Router::new()
        .route("/metrics", get(prometheus))
        .with_state(page)
        .merge(web::guard(guarded, allowed_hosts))
        .layer(map_response(async |response: Response| (HEADERS, response)))
}

async fn whole_page(State(page): State<Page>, Query(choices): Query<Choices>) -> Markup {
    view::whole_page(&page.snapshot().topic, page.live(&choices))
}

async fn live(State(page): State<Page>, Query(choices): Query<Choices>) -> Markup {
    page.live(&choices)
}

#[derive(Deserialize)]
struct Selection {
    group: String,
    partition: i32,
    offset: i64,
}

async fn record(
    State(page): State<Page>,
    Query(selection): Query<Selection>,
) -> Result<Markup, StatusCode> {
    let snapshot = page.snapshot();
    let found = || {
        let group = snapshot.group(&selection.group)?;
        let partition = group
            .partitions
            .iter()
            .find(|partition| partition.offsets.partition == selection.partition)?;
        let cell = partition
            .cells
            .iter()
            .find(|cell| cell.record.offset == selection.offset)?;
        Some(view::record(group, selection.partition, cell))
    };
    found().ok_or(StatusCode::NOT_FOUND)
}

async fn doc(Path(name): Path<String>) -> Result<Markup, Refusal> {
    let body = docs::render(&name).ok_or_else(|| {
        Refusal(
            StatusCode::NOT_FOUND,
            "the manual has no such page".to_owned(),
        )
    })?;
    Ok(view::doc_page(&name, body))
}

async fn groups(State(page): State<Page>) -> Response {
    Json(&page.snapshot().groups).into_response()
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
