//! A replay reads the topic once for its [`Plan`], and again to write its [`Batches`].

mod batches;
mod candidate;
mod first_place;
mod options;
mod originals;
mod overtaking;
mod plan;
mod route;
mod selection;

pub use batches::{Batches, Outcome};
pub use options::Options;
pub use plan::{LeftBehind, Plan};
