//! Access tokens by OAuth2's client credentials, or for Amazon MSK. One is kept, and renewed before it expires.

#[cfg_attr(not(feature = "tls"), path = "no_endpoint.rs")]
mod endpoint;
#[cfg_attr(not(feature = "msk-iam"), path = "no_msk.rs")]
mod msk;
mod token;

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use settings::{BadSetting, Env};
use tracing::{info, warn};

use crate::endpoint::Endpoint;
use crate::msk::Signer;
pub use crate::token::Token;

/// What follows a prefix in the variables' names.
pub const VARIABLES: [&str; 8] = [
    "TOKEN_ENDPOINT_URL",
    "CLIENT_ID",
    "CLIENT_SECRET",
    "CLIENT_SECRET_FILE",
    "CLIENT_AUTH",
    "SCOPE",
    "AUDIENCE",
    "CA_FILE",
];

const REST_AFTER_FAILURE: Duration = Duration::from_secs(1);
const WARN_EVERY: Duration = Duration::from_secs(30);
/// A service may refuse some calls whatever their token. So the pause between the renewals that
/// refusals cause doubles from the first of these to the second, while they keep coming.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct Tokens {
    issuer: Issuer,
    latest: Mutex<Option<Token>>,
    /// Held while a token is fetched.
    requests: tokio::sync::Mutex<Requests>,
}

enum Issuer {
    /// With the prefix of its variables.
    Endpoint(Box<Endpoint>, &'static str),
    Msk(Signer),
}

impl Issuer {
    async fn issue(&self) -> Result<Token, String> {
        match self {
            Self::Endpoint(endpoint, prefix) => (endpoint.fetch().await)
                .map_err(|error| format!("{error} (check the {prefix} variables)")),
            Self::Msk(signer) => signer.sign().await,
        }
    }

    fn name(&self) -> String {
        match self {
            Self::Endpoint(_, prefix) => format!("{prefix}TOKEN_ENDPOINT_URL"),
            Self::Msk(_) => "the signer for MSK".to_owned(),
        }
    }
}

#[derive(Default)]
struct Requests {
    failure: Option<(Instant, String)>,
    warned_at: Option<Instant>,
    /// When a refusal last caused one, and the pause after that.
    forced: Option<(Instant, Duration)>,
}

impl Tokens {
    /// `None` if no variable with this prefix is set. Nothing is fetched yet.
    pub fn read(env: &Env, prefix: &'static str) -> Result<Option<Self>, BadSetting> {
        if !VARIABLES
            .iter()
            .any(|name| env.is_given(&format!("{prefix}{name}")))
        {
            return Ok(None);
        }
        let endpoint = Box::new(Endpoint::read(env, prefix)?);
        Ok(Some(Self::new(Issuer::Endpoint(endpoint, prefix))))
    }

    /// For MSK's IAM in this region. Nothing is signed yet.
    pub fn for_msk(region: &str) -> Result<Self, &'static str> {
        Ok(Self::new(Issuer::Msk(Signer::new(region)?)))
    }

    fn new(issuer: Issuer) -> Self {
        Self {
            issuer,
            latest: Mutex::default(),
            requests: tokio::sync::Mutex::default(),
        }
    }

    /// While the latest is valid, only one caller waits for the next, and none fails.
    pub async fn get(&self) -> Result<Token, String> {
        let mut requests = match (self.valid(), self.requests.try_lock()) {
            (_, Ok(requests)) => requests,
            (Some(token), Err(_)) => return Ok(token),
            (None, Err(_)) => self.requests.lock().await,
        };
        match self.valid().filter(|token| !token.is_due()) {
            Some(token) => Ok(token),
            None => (self.fetch(&mut requests).await).or_else(|error| self.valid().ok_or(error)),
        }
    }

    /// [`Self::get`] on any thread, in a runtime or not.
    pub fn get_blocking(&self) -> Result<Token, String> {
        let get = || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build();
            (runtime.map_err(|error| error.to_string())?).block_on(self.get())
        };
        let token = std::thread::scope(|threads| threads.spawn(get).join());
        token.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// A newer token to try instead. `None` if this one has only just replaced one that was refused too.
    pub async fn instead_of(&self, refused: &Token) -> Result<Option<Token>, String> {
        let mut requests = self.requests.lock().await;
        if let Some(newer) = self.valid().filter(|latest| latest != refused) {
            return Ok(Some(newer));
        }
        let pause = match requests.forced {
            Some((at, pause)) if at.elapsed() < pause && self.valid().is_some() => return Ok(None),
            Some((at, pause)) if at.elapsed() < 2 * LONGEST_PAUSE => LONGEST_PAUSE.min(2 * pause),
            _ => SHORTEST_PAUSE,
        };
        let token = self.fetch(&mut requests).await?;
        requests.forced = Some((Instant::now(), pause));
        Ok(Some(token))
    }

    fn valid(&self) -> Option<Token> {
        let latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        latest.clone().filter(Token::is_valid)
    }

    async fn fetch(&self, requests: &mut Requests) -> Result<Token, String> {
        if let Some((_, error)) =
            (requests.failure.as_ref()).filter(|it| it.0.elapsed() < REST_AFTER_FAILURE)
        {
            return Err(error.clone());
        }
        match self.issuer.issue().await {
            Ok(token) => {
                let issuer = self.issuer.name();
                info!(event = "token_renewed", "{issuer} has given a new token");
                *self.latest.lock().unwrap_or_else(PoisonError::into_inner) = Some(token.clone());
                Ok(token)
            }
            Err(error) => {
                if requests
                    .warned_at
                    .is_none_or(|at| at.elapsed() >= WARN_EVERY)
                {
                    requests.warned_at = Some(Instant::now());
                    warn!(
                        event = "token_failed",
                        error, "cannot get a token, trying again"
                    );
                }
                requests.failure = Some((Instant::now(), error.clone()));
                Err(error)
            }
        }
    }
}
