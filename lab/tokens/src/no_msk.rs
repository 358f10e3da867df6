//! Stands in for `msk.rs` in a build without AWS's SDK.

use crate::token::Token;

pub(crate) enum Signer {}

impl Signer {
    pub(crate) fn new(_: &str) -> Result<Self, &'static str> {
        Err("this build cannot sign for MSK: build with the cargo feature `msk-iam`")
    }

    pub(crate) async fn sign(&self) -> Result<Token, String> {
        match *self {}
    }
}
