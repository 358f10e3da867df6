//! `/service`: the call that consumers make.

use std::io;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::extract::rejection::QueryRejection;
use axum::extract::{FromRequest, Query, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use serve::Refusal;

use crate::api::{CallOutcome, HeldCall, now_ms};
use crate::caller::Caller;
use crate::decision;
use crate::ledger::Ticket;
use crate::state::Mock;

/// How long a withheld answer keeps a caller with no timeout waiting.
const LONGEST_SILENCE: Duration = Duration::from_secs(600);

/// Writes the outcome to the ledger when dropped. The server drops a handler whose caller has
/// hung up, so such a call ends as abandoned and never stays in flight.
struct OpenCall<'a> {
    mock: &'a Mock,
    caller: &'a Caller,
    /// Who calls, as `?member=NAME` says.
    member: &'a str,
    began_ms: i64,
    ticket: Ticket,
    outcome: CallOutcome,
}

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        let (caller, ticket, outcome) = (self.caller, self.ticket, self.outcome);
        let ended_ms = now_ms();
        (self.mock.lock().ledger).finish(caller, ticket, outcome, ended_ms);
        // A scenario's recording is made of these lines: the ledger keeps only a record's last calls.
        tracing::debug!(
            event = "call",
            group = caller.group,
            member = self.member,
            partition = caller.record.map(|it| it.partition),
            offset = caller.record.map(|it| it.offset),
            key = caller.record_key,
            attempt = ticket.attempt,
            outcome = %serde_json::json!(outcome),
            took_ms = ended_ms - self.began_ms,
            ended_ms,
            "call"
        );
    }
}

fn finish(mut batch: Vec<OpenCall<'_>>, outcome: CallOutcome) {
    for call in &mut batch {
        call.outcome = outcome;
    }
}

pub(crate) async fn call(State(mock): State<Mock>, request: Request) -> Result<Response, Refusal> {
    if serve::is_cross_site(request.headers()) {
        return Err(Refusal(
            StatusCode::FORBIDDEN,
            "another site's page may not call this service".to_owned(),
        ));
    }
    let batch = Caller::from_headers(request.headers(), &mock.default_group)?;
    let caller = &batch[0];
    // Consumers may know us by any name. A page's POST has an origin, but its GET need not.
    let may_be_a_page = request.headers().contains_key(header::ORIGIN)
        || (request.method().is_safe() && (caller.named_group || caller.record.is_some()));
    if may_be_a_page
        && let Some(why) = serve::objection(request.headers(), false, &mock.allowed_hosts)
    {
        return Err(Refusal(StatusCode::FORBIDDEN, why));
    }

    let member = request
        .uri()
        .query()
        .and_then(|it| it.strip_prefix("member="));
    let member = member.unwrap_or_default().to_owned();
    let (mut open, mut held) = (Vec::new(), None);
    for caller in &batch {
        let state = &mut *mock.lock();
        let ticket = state.ledger.begin(caller, now_ms())?;
        if let (1, Some(record)) = (ticket.attempt, caller.record) {
            let new_to_all = || state.ledger.groups_that_called(&caller.topic, record) == 1;
            state.faults.first_call(&caller.group, record, new_to_all);
        }
        let (group, record) = (caller.group.clone(), caller.record);
        held = held.or_else(|| state.holds.catch(HeldCall { group, record }));
        open.push(OpenCall {
            mock: &mock,
            caller,
            member: &member,
            began_ms: now_ms(),
            ticket,
            outcome: CallOutcome::Abandoned,
        });
    }
    // No work is done for half a record, and the server notices a hang-up only after the body.
    if let Err(rejection) = Bytes::from_request(request, &()).await {
        if rejection.status() == StatusCode::PAYLOAD_TOO_LARGE {
            finish(open, CallOutcome::Failed(rejection.status().as_u16()));
        }
        return Err(Refusal(rejection.status(), rejection.body_text()));
    }
    if let Some(released) = held {
        // The release is the sender's drop, so the error is the signal.
        let _ = released.await;
    }

    let faults = mock.lock().faults.of(&caller.group, Instant::now());
    let is_over_the_rate = faults.calls_per_second.is_some_and(|limit| {
        limit > 0
            && !mock
                .lock()
                .throttle
                .admits(&caller.group, limit, Instant::now())
    });
    let seed = mock.seed.unwrap_or_else(rand::random);
    // A batch has one throw of the dice, and fails whole for any of its records.
    let mut outcomes = open.iter().map(|call| {
        let dice = &mut decision::seeded_dice(seed, caller.record, open[0].ticket.attempt);
        decision::decide(
            &faults,
            call.caller,
            call.ticket.attempt,
            is_over_the_rate,
            dice,
        )
    });
    let outcome = (outcomes.clone().find(|outcome| !outcome.is_accepted()))
        .or(outcomes.next())
        .unwrap_or(CallOutcome::Accepted);
    let latency = decision::latency(&faults, outcome);
    if !latency.is_zero() {
        tokio::time::sleep(latency).await;
    }
    // Before the answer: no commit can then be ahead of the ledger.
    finish(open, outcome);
    if mock.lock().ledger.is_closed() {
        return Ok(disconnect());
    }
    Ok(answer(outcome, faults.retry_after_seconds.unwrap_or(1)).await)
}

async fn answer(outcome: CallOutcome, retry_after_seconds: u32) -> Response {
    match outcome {
        CallOutcome::Accepted => "accepted\n".into_response(),
        CallOutcome::Failed(code) => {
            let status = StatusCode::from_u16(code).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
            let retry_after = [(header::RETRY_AFTER, retry_after_seconds)];
            match code {
                decision::THROTTLED => (status, retry_after, "slow down\n").into_response(),
                decision::POISON => (status, "this record is poison\n").into_response(),
                _ => (status, "failed on purpose\n").into_response(),
            }
        }
        CallOutcome::Unanswered => {
            tokio::time::sleep(LONGEST_SILENCE).await;
            disconnect()
        }
        CallOutcome::Disconnected | CallOutcome::Abandoned => disconnect(),
    }
}

/// A body that fails at once makes the server close the connection with nothing sent.
fn disconnect() -> Response {
    let aborted = io::Error::from(io::ErrorKind::ConnectionAborted);
    let body = Body::from_stream(futures_util::stream::iter([Err::<Bytes, _>(aborted)]));
    (StatusCode::BAD_GATEWAY, body).into_response()
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SimulatedCall {
    accepted: bool,
    #[serde(default)]
    member: String,
}

/// A call that a lesson has decided by itself. It has the headers of a real one.
pub(crate) async fn enter_simulated_call(
    State(mock): State<Mock>,
    headers: HeaderMap,
    call: Result<Query<SimulatedCall>, QueryRejection>,
) -> Result<StatusCode, Refusal> {
    let Query(call) = call?;
    for mut caller in Caller::from_headers(&headers, &mock.default_group)? {
        caller.is_simulating = true;
        let ticket = mock.lock().ledger.begin(&caller, now_ms())?;
        drop(OpenCall {
            mock: &mock,
            caller: &caller,
            member: &call.member,
            began_ms: now_ms(),
            ticket,
            outcome: match call.accepted {
                true => CallOutcome::Accepted,
                false => CallOutcome::Failed(500),
            },
        });
    }
    Ok(match mock.lock().ledger.is_closed() {
        true => StatusCode::SERVICE_UNAVAILABLE,
        false => StatusCode::NO_CONTENT,
    })
}
