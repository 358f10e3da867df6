//! Stands in for `endpoint.rs` in a build without TLS.

use settings::{BadSetting, Env};

use crate::token::Token;

pub(crate) enum Endpoint {}

impl Endpoint {
    pub(crate) fn read(_: &Env, prefix: &str) -> Result<Self, BadSetting> {
        Err(BadSetting(format!(
            "the {prefix} variables need TLS, and this build has none: build with the cargo feature `tls`"
        )))
    }

    pub(crate) async fn fetch(&self) -> Result<Token, String> {
        match *self {}
    }
}
