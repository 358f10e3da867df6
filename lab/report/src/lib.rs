//! A recording as text, JSON, JUnit XML or HTML. It returns the text, and prints nothing.

pub mod card;
pub mod comparison;
pub mod html;
pub mod junit;
pub mod scenario;
pub mod style;
