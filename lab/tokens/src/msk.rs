//! Tokens for Amazon MSK's IAM, signed with the credentials that AWS's SDK finds.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_msk_iam_sasl_signer::generate_auth_token;
use aws_types::region::Region;
use tracing::instrument::WithSubscriber;
use tracing::subscriber::NoSubscriber;

use crate::token::Token;

const TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Signer(Region);

impl Signer {
    pub(crate) fn new(region: &str) -> Result<Self, &'static str> {
        let is_part = |it: &str| !it.is_empty() && it.bytes().all(|it| it.is_ascii_alphanumeric());
        match region.contains('-') && region.split('-').all(is_part) {
            true => Ok(Self(Region::new(region.to_ascii_lowercase()))),
            false => Err("expected an AWS region, such as eu-west-1"),
        }
    }

    /// The credentials are looked up each time, since a role's expire.
    pub(crate) async fn sign(&self) -> Result<Token, String> {
        // The SDK's own log has the session token.
        let signing = generate_auth_token(self.0.clone()).with_subscriber(NoSubscriber::new());
        let asked_at = SystemTime::now();
        let (text, expires_at_ms) = (tokio::time::timeout(TIMEOUT, signing).await)
            .map_err(|_| "AWS's credentials did not come in time")?
            .map_err(|error| format!("cannot sign for MSK: {:#}", anyhow::Error::new(error)))?;
        let expires_at = UNIX_EPOCH + Duration::from_millis(expires_at_ms.unsigned_abs());
        Token::new(&text, asked_at, expires_at.duration_since(asked_at).ok())
    }
}
