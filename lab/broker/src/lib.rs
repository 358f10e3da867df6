//! The broker under a run: the embedded one, a real one that is started for it, or the user's cluster.

mod broker;
mod clock;
mod embedded;
mod joined;
mod local;
mod progress;
mod real;

pub use broker::{Broker, NO_SHARE_GROUPS, can_restart, shortest_session};
pub use clock::elapsed_ms;
pub use embedded::Embedded;
pub use joined::Joined;
pub use progress::{Progress, Status};
pub use real::Cluster;
