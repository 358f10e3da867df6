//! The one format of scenarios and trials: a timeline, and what to judge its end by.
//! `docs/scenarios.md` is the reference.

mod as_trial;
mod condition;
mod counts;
mod format;
mod reader;
mod services;
mod step;
mod target;
mod timing;

pub use condition::{Bound, Condition, Test, Time};
pub use counts::{Counts, Measure};
pub use format::{Cause, Need, Scenario};
pub use reader::Reader;
pub use services::{Services, check_not_managed};
pub use step::{Odd, Outlet, Step};
pub(crate) use target::BURST;
pub use target::Target;
pub use timing::Timing;
