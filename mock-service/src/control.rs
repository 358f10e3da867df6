//! The JSON routes that change faults and read the ledger.

use std::time::Instant;

use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::extract::{FromRequestParts, Query, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;

use crate::api::{
    FaultChange, FaultState, Faults, Hold, LedgerPage, LedgerQuery, LedgerSummary, now_ms,
};
use crate::limits::{OverLimit, check_group};
use crate::service;
use crate::state::Mock;
use serve::Refusal;

type Answer<T> = Result<Json<T>, Refusal>;

pub(crate) fn routes() -> Router<Mock> {
    Router::new()
        .route(
            "/faults",
            get(faults).patch(set_faults).delete(reset_faults),
        )
        .route("/holds", post(hold).delete(release))
        .route("/ledger", get(ledger).delete(clear_ledger))
        .route("/ledger/records", get(ledger_page))
        .route("/ledger/simulated", post(service::enter_simulated_call))
}

/// `?group=NAME`, or all groups without it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Scope {
    group: Option<String>,
}

impl<S: Sync> FromRequestParts<S> for Scope {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, Refusal> {
        let Query(scope) = Query::<Scope>::try_from_uri(&parts.uri)?;
        check_group(scope.group.as_deref())?;
        Ok(scope)
    }
}

async fn faults(State(mock): State<Mock>) -> Json<FaultState> {
    let state = mock.lock();
    Json(
        state
            .faults
            .state(state.holds.held(), mock.started_at_ms, Instant::now()),
    )
}

async fn set_faults(
    mock: State<Mock>,
    Scope { group }: Scope,
    body: Result<Json<Faults>, JsonRejection>,
) -> Answer<FaultState> {
    let Json(change) = body?;
    let text = serde_json::to_string(&change).unwrap_or_default();
    change_faults(&mock, group.clone(), Some(change))?;
    tracing::info!(event = "faults_changed", group, faults = %text, "faults changed");
    Ok(faults(mock).await)
}

async fn reset_faults(mock: State<Mock>, scope: Scope) -> Answer<FaultState> {
    change_faults(&mock, scope.group.clone(), None)?;
    tracing::info!(event = "faults_reset", group = scope.group, "faults reset");
    Ok(release(mock, scope).await)
}

fn change_faults(
    mock: &Mock,
    group: Option<String>,
    faults: Option<Faults>,
) -> Result<(), OverLimit> {
    let at_ms = now_ms();
    mock.lock().faults.change(
        FaultChange {
            at_ms,
            group,
            faults,
        },
        Instant::now(),
    )
}

async fn hold(
    mock: State<Mock>,
    Scope { group }: Scope,
    body: Result<Json<Hold>, JsonRejection>,
) -> Answer<FaultState> {
    let Json(hold) = body?;
    mock.lock().holds.add(group.clone(), hold)?;
    tracing::info!(
        event = "holding",
        group,
        "holding calls until they are released"
    );
    Ok(faults(mock).await)
}

async fn release(mock: State<Mock>, Scope { group }: Scope) -> Json<FaultState> {
    mock.lock().holds.release(group.as_deref());
    faults(mock).await
}

async fn ledger(State(mock): State<Mock>) -> Json<LedgerSummary> {
    Json(mock.lock().ledger.summary())
}

async fn clear_ledger(mock: State<Mock>, uri: axum::http::Uri) -> Answer<LedgerSummary> {
    if uri.query().is_some_and(|query| !query.is_empty()) {
        let why = "the ledger is cleared for all groups at once: leave the query out";
        return Err(Refusal(StatusCode::BAD_REQUEST, why.to_owned()));
    }
    mock.lock().ledger.clear(now_ms());
    tracing::info!(event = "ledger_cleared", "ledger cleared");
    Ok(ledger(mock).await)
}

async fn ledger_page(
    State(mock): State<Mock>,
    query: Result<Query<LedgerQuery>, QueryRejection>,
) -> Answer<LedgerPage> {
    let Query(query) = query?;
    Ok(Json(mock.lock().ledger.page(query)))
}
