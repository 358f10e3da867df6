//! How a request is refused.

use axum::extract::DefaultBodyLimit;
use axum::extract::rejection::{JsonRejection, QueryRejection};
use axum::http::StatusCode;
use axum::http::header::CONNECTION;
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use serde::{Deserialize, Serialize};
use tower_http::limit::RequestBodyLimitLayer;

/// The body of every refusal.
#[derive(Debug, Serialize, Deserialize)]
pub struct ErrorBody {
    pub error: String,
}

/// An error status with a JSON body that says why.
#[derive(Debug)]
pub struct Refusal(pub StatusCode, pub String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(ErrorBody { error: self.1 })).into_response()
    }
}

impl From<QueryRejection> for Refusal {
    fn from(rejection: QueryRejection) -> Self {
        Self(rejection.status(), rejection.body_text())
    }
}

impl From<JsonRejection> for Refusal {
    fn from(rejection: JsonRejection) -> Self {
        Self(rejection.status(), rejection.body_text())
    }
}

/// Refuses a longer body, and does so at once if its length is declared.
pub fn limit_bodies(routes: Router, bytes: usize) -> Router {
    let explain = move |response: Response| {
        std::future::ready(match response.status() {
            status @ StatusCode::PAYLOAD_TOO_LARGE => {
                let why = format!("the body is over the limit of {bytes} bytes");
                ([(CONNECTION, "close")], Refusal(status, why)).into_response()
            }
            _ => response,
        })
    };
    (routes.layer(DefaultBodyLimit::disable()))
        .layer(RequestBodyLimitLayer::new(bytes))
        .layer(map_response(explain))
}
