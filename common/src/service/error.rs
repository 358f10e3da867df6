//! How a call can fail.

use std::time::Duration;

use reqwest::StatusCode;
use reqwest::header::HeaderMap;

use crate::time::Short;

#[derive(Debug, Default)]
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// As much of it as came at once.
    pub body: Vec<u8>,
}

/// Why a call did not succeed.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("HTTP {}", .0.status.as_u16())]
    Refused(Box<Answer>),
    #[error("no answer within SERVICE_TIMEOUT_MS ({}): the service may still have done the work", Short(*.0))]
    TimedOut(Duration),
    /// No connection could be made, so the service never saw the record.
    #[error("{0}")]
    Unreachable(String),
    /// The connection broke before the answer, so the service may have done the work.
    #[error("{0}")]
    Disconnected(String),
    /// One side refused the other's certificate or protocol, so the service never saw the record.
    #[error(
        "no TLS connection to the service (check KAFKA_EXTERNAL_SERVICE_URL, SERVICE_CA_FILE and SERVICE_CERT_FILE): {0}"
    )]
    Tls(String),
    /// The call was not made, or not repeated after a refused login.
    #[error("no token for the service: {0}")]
    NoToken(String),
    /// It may have done the work, but has not said so in a way that can be read.
    #[error("the service's answer cannot be used: {0}")]
    BadAnswer(String),
    #[error("simulated failure")]
    Simulated,
    #[error("the mock service, which counts the simulated calls, has not taken this one")]
    NotInLedger,
    #[error("cut short by the shutdown")]
    Stopped,
}

impl CallError {
    /// The status that the service has refused the record with.
    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Refused(answer) => Some(answer.status.as_u16()),
            _ => None,
        }
    }
}
