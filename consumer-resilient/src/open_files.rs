//! Room for the connections under the process's limit on open files.

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tracing::warn;

/// For the brokers, the probes and the runtime.
const RESERVED: u64 = 128;
/// A client whose connection is not yet free again opens a second one, and keeps both.
const PER_CALL: u64 = 2;

/// Raises the limit as far as needed and allowed, and returns how many calls at once then fit.
///
/// Past the limit some calls would fail while others succeed, which looks like the records' fault.
pub(crate) fn make_room_for(concurrency: u64) -> usize {
    let needed = RESERVED + PER_CALL * concurrency;
    let limit = match getrlimit(Resource::RLIMIT_NOFILE) {
        Ok((soft, hard)) if soft < needed => {
            let raised = needed.min(hard);
            setrlimit(Resource::RLIMIT_NOFILE, raised, hard).map_or(soft, |()| raised)
        }
        _ => needed,
    };
    let fitting = (limit.saturating_sub(RESERVED) / PER_CALL).max(1);
    if fitting < concurrency {
        warn!(
            event = "concurrency_lowered",
            "CONCURRENCY is lowered to {fitting}: {concurrency} needs {needed} open files, and the limit (ulimit -n) is {limit}"
        );
    }
    fitting as usize
}
