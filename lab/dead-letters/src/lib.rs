//! Dead-letter records.

mod headers;

pub use headers::{DeadLetterHeaders, Origin, ReportedFailure};
