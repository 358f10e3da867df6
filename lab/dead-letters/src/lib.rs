//! Dead-letter records: their formats, reading and counting them, and replaying them.

mod connection;
mod digest;
mod filter;
mod formats;
mod headers;
mod progress;
mod record;
pub mod replay;
mod scan;
mod source;
mod summary;
pub mod text;
mod writer;

pub use connection::{Address, Cluster};
pub use digest::Digest;
pub use filter::{Filter, parse_record};
pub use headers::{DeadLetterHeaders, Origin, ReportedFailure};
pub use progress::{DEFAULT_PROGRESS_TOPIC, Marks, Progress};
pub use record::DeadLetter;
pub use scan::{CONTINUE, Next, STOP, Snapshot};
pub use source::Source;
pub use summary::{Row, Summary, Table};
