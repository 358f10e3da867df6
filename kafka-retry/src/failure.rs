//! What a handler answers when it does not succeed.

use std::error::Error;
use std::fmt::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

type Cause = Box<dyn Error + Send + Sync>;

/// Bounds a failure's text in logs and dead-letter headers.
const MAX_MESSAGE_BYTES: usize = 1024;

/// Why an attempt failed, and whether to try again.
///
/// Any error or string converts into a failure to retry, so `?` in a handler means "try again".
#[derive(Debug)]
pub struct Failure {
    pub(crate) kind: FailureKind,
    cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureKind {
    Retry,
    RetryAfter(Duration),
    Permanent,
    Filtered,
    Timeout,
    Panic,
    /// The partition went away during the attempt.
    Cancelled,
}

impl Failure {
    /// Try again after the backoff.
    pub fn retry(cause: impl Into<Cause>) -> Self {
        Self::new(FailureKind::Retry, cause)
    }

    /// Try again after `delay`, as a `Retry-After` header asks, even if that is longer than the
    /// longest backoff. A delay shorter than the backoff does not shorten it.
    pub fn retry_after(delay: Duration, cause: impl Into<Cause>) -> Self {
        Self::new(FailureKind::RetryAfter(delay), cause)
    }

    /// Give this record up: no further attempt can succeed.
    pub fn permanent(cause: impl Into<Cause>) -> Self {
        Self::new(FailureKind::Permanent, cause)
    }

    /// Finish this record without having called the service, because it is of no interest.
    ///
    /// `Ok(())` would finish it too, but would tell the circuit breaker that the service is up.
    pub fn filtered() -> Self {
        Self::new(FailureKind::Filtered, "filtered")
    }

    /// Whether this was made by [`permanent`](Self::permanent).
    pub fn is_permanent(&self) -> bool {
        self.kind == FailureKind::Permanent
    }

    /// The delay, if this was made by [`retry_after`](Self::retry_after).
    pub fn delay(&self) -> Option<Duration> {
        match self.kind {
            FailureKind::RetryAfter(delay) => Some(delay),
            _ => None,
        }
    }

    pub(crate) fn new(kind: FailureKind, cause: impl Into<Cause>) -> Self {
        Self {
            kind,
            cause: cause.into(),
        }
    }

    /// The cause and its sources, cut to a bounded length.
    pub(crate) fn message(&self) -> String {
        let mut message = String::new();
        let first: &(dyn Error + 'static) = &*self.cause;
        for error in std::iter::successors(Some(first), |&error| error.source()).take(16) {
            let separator = if message.is_empty() { "" } else { ": " };
            // A `Display` that fails or panics leaves what it wrote so far.
            let _ = catch_unwind(AssertUnwindSafe(|| write!(message, "{separator}{error}")));
        }
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        message.shrink_to_fit();
        message
    }
}

impl<E: Into<Cause>> From<E> for Failure {
    fn from(cause: E) -> Self {
        Self::retry(cause)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message())
    }
}

/// Why a record was given up.
#[derive(Clone, Debug)]
pub(crate) struct Reason {
    pub(crate) permanent: bool,
    pub(crate) message: String,
}
