//! What the user's program expects of its HTTP service.

use std::str::FromStr;

use axum::http::{HeaderMap, Method, StatusCode};

const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

/// A method, a path, or both. A path that ends with `*` stands for all that begin like it.
#[derive(Debug, Clone, Default)]
pub struct Pattern {
    method: Option<String>,
    path: Option<String>,
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut pattern = Self::default();
        for word in text.split_whitespace() {
            let method = word.to_uppercase();
            if word.starts_with('/') && pattern.path.is_none() {
                pattern.path = Some(word.to_owned());
            } else if METHODS.contains(&method.as_str()) && pattern.method.is_none() {
                pattern.method = Some(method);
            } else {
                return Err("expected a method, a path or both, as in \"POST /charges\"".to_owned());
            }
        }
        Ok(pattern)
    }
}

impl Pattern {
    /// The same, with the paths under its own.
    pub fn and_below(mut self) -> Self {
        self.path.iter_mut().for_each(|path| path.push('*'));
        self
    }

    pub(crate) fn matches(&self, method: &Method, path: &str) -> bool {
        let is_path = |own: &String| match own.ends_with('*') {
            true => path.starts_with(own.trim_end_matches('*')),
            false => path == own,
        };
        self.method.iter().all(|own| own == method.as_str()) && self.path.iter().all(is_path)
    }
}

/// What the service answers when it does not fail.
#[derive(Default)]
pub struct Answers {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    /// Requests that have an answer of their own, never fail and deliver nothing.
    pub stubs: Vec<(Pattern, StatusCode, Vec<u8>)>,
    /// If only some requests deliver.
    pub delivery: Option<Pattern>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_is_a_method_a_path_or_both() {
        let matches = |text: &str| {
            let pattern: Pattern = text.parse().unwrap();
            pattern.matches(&Method::GET, "/a/7")
        };
        assert!(["get", "/a/7", "GET /a/*"].into_iter().all(matches));
        assert!(!["POST", "/a", "POST /a/*"].into_iter().any(matches));
        assert!("charges".parse::<Pattern>().is_err());
    }
}
