//! One token, and how long it lasts.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

/// For a token of which nothing tells.
const USUAL_LIFETIME: Duration = Duration::from_secs(60);
const LONGEST_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// It has no `Debug`, so that no log can get it.
#[derive(Clone, PartialEq)]
pub struct Token {
    text: Arc<str>,
    issued_at: SystemTime,
    lifetime: Duration,
}

impl Token {
    /// Without a `lifetime`, a JWT lasts until its claim `exp`.
    pub fn new(
        text: &str,
        issued_at: SystemTime,
        lifetime: Option<Duration>,
    ) -> Result<Self, String> {
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err("expected a token of visible ASCII characters, with no blanks".to_owned());
        }
        let by_claim = || {
            Some(
                expiry_of_jwt(text)?
                    .duration_since(issued_at)
                    .unwrap_or_default(),
            )
        };
        Ok(Self {
            text: text.into(),
            issued_at,
            lifetime: (lifetime.or_else(by_claim).unwrap_or(USUAL_LIFETIME)).min(LONGEST_LIFETIME),
        })
    }

    pub fn secret(&self) -> &str {
        &self.text
    }

    pub fn expires_at(&self) -> SystemTime {
        self.issued_at + self.lifetime
    }

    pub fn is_valid(&self) -> bool {
        SystemTime::now() < self.expires_at()
    }

    /// Before librdkafka asks for the next, which it does after four fifths.
    pub(crate) fn is_due(&self) -> bool {
        SystemTime::now() >= self.issued_at + self.lifetime * 3 / 4
    }
}

/// The signature is for the receiver to check.
fn expiry_of_jwt(text: &str) -> Option<SystemTime> {
    let claims = BASE64_URL_SAFE_NO_PAD
        .decode(text.split('.').nth(1)?)
        .ok()?;
    let seconds = serde_json::from_slice::<serde_json::Value>(&claims).ok()?["exp"].as_f64()?;
    UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds).ok()?)
}
