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
    delay: Option<Duration>,
    cause: Cause,
    pub(crate) detail: Unlogged,
}

/// Text for the dead-letter record alone.
#[derive(Clone, Default)]
pub(crate) struct Unlogged(pub(crate) String);

impl fmt::Debug for Unlogged {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({} bytes)", self.0.len())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureKind {
    Retry,
    Unavailable,
    Throttled,
    Permanent,
    Filtered,
    Timeout,
    Panic,
    /// The partition went away during the attempt.
    Cancelled,
}

impl FailureKind {
    pub(crate) fn made_no_call(self) -> bool {
        matches!(self, Self::Filtered | Self::Cancelled)
    }
}

impl Failure {
    /// Try again after the backoff.
    pub fn retry(cause: impl Into<Cause>) -> Self {
        Self::new(FailureKind::Retry, cause)
    }

    /// Try again after `delay`, as a `Retry-After` header asks, even if that is longer than the
    /// longest backoff. A delay shorter than the backoff does not shorten it.
    pub fn retry_after(delay: Duration, cause: impl Into<Cause>) -> Self {
        Self::retry(cause).with_delay(delay)
    }

    /// The service is away, as after a refused connection or HTTP 502, 503 or 504.
    ///
    /// This spends no attempt, unless other calls succeed just then. So an outage gives up nothing,
    /// and a record that alone gets this answer is still given up.
    pub fn unavailable(cause: impl Into<Cause>) -> Self {
        Self::new(FailureKind::Unavailable, cause)
    }

    /// The service asks for fewer calls, as with HTTP 429.
    ///
    /// This spends no attempt. If a lower rate cures it, the whole consumer slows down to the rate
    /// that the service takes.
    pub fn throttled(cause: impl Into<Cause>) -> Self {
        Self::new(FailureKind::Throttled, cause)
    }

    /// Lets the record wait at least so long for its retry, as a `Retry-After` header asks.
    /// When healthy records get such failures, the consumer slows down as for throttling.
    #[must_use]
    pub fn with_delay(mut self, delay: impl Into<Option<Duration>>) -> Self {
        self.delay = delay.into();
        self
    }

    /// Adds text to the dead-letter record's message, and to no log: the start of a response's
    /// body, for example, which may hold a secret.
    #[must_use]
    pub fn with_detail(mut self, detail: &str) -> Self {
        self.detail = Unlogged(detail[..detail.floor_char_boundary(MAX_MESSAGE_BYTES)].into());
        self
    }

    /// Give this record up: no further attempt can succeed.
    ///
    /// If every record gets this answer, the service may be at fault. Beyond the first three, a
    /// record then waits until some call succeeds, and is tried again before it is given up.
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

    /// Whether this was made by [`unavailable`](Self::unavailable).
    pub fn is_unavailable(&self) -> bool {
        self.kind == FailureKind::Unavailable
    }

    /// Whether this was made by [`throttled`](Self::throttled).
    pub fn is_throttled(&self) -> bool {
        self.kind == FailureKind::Throttled
    }

    /// The delay from [`retry_after`](Self::retry_after) or [`with_delay`](Self::with_delay).
    pub fn delay(&self) -> Option<Duration> {
        self.delay
    }

    pub(crate) fn new(kind: FailureKind, cause: impl Into<Cause>) -> Self {
        Self {
            kind,
            delay: None,
            cause: cause.into(),
            detail: Unlogged::default(),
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
    pub(crate) because: GaveUpBecause,
    pub(crate) message: String,
    pub(crate) detail: Unlogged,
}

impl Reason {
    pub(crate) fn bytes(&self) -> usize {
        self.message.len() + self.detail.0.len()
    }

    pub(crate) fn message_with_detail(&self) -> String {
        let mut text = self.message.clone();
        if !self.detail.0.is_empty() {
            text.extend([": ", &self.detail.0]);
            text.truncate(text.floor_char_boundary(MAX_MESSAGE_BYTES));
        }
        text
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum GaveUpBecause {
    Permanent,
    AttemptsExhausted,
    TooOld,
}
