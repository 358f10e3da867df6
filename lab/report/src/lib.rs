//! A recording as text, JSON or JUnit XML. It returns the text, and prints nothing.

pub mod card;
pub mod comparison;
pub mod junit;
pub mod scenario;
pub mod style;
