//! The time of a run's events. A step of the wall clock could turn a clean stop into an eviction.

use std::sync::LazyLock;
use std::time::Instant;

/// Milliseconds since the first call.
pub fn elapsed_ms() -> i64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_millis() as i64
}
