//! Tokens for SASL's OAUTHBEARER: from a token endpoint, from a file, or signed for Amazon MSK.
//!
//! librdkafka's own OIDC needs libcurl. Its variables are read here instead, and not passed on.

use std::error::Error;
use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::time::{SystemTime, UNIX_EPOCH};

use rdkafka::bindings::rd_kafka_oauthbearer_set_token;
use rdkafka::client::{Client, OAuthToken};
use rdkafka::{ClientConfig, ClientContext};
use settings::{BadSetting, Env, clean, text};
use tokens::{Token, Tokens};

const PREFIX: &str = "KAFKA_SASL_OAUTHBEARER_";
const FILE: &str = "KAFKA_SASL_OAUTHBEARER_TOKEN_FILE";
pub(crate) const MSK_REGION: &str = "KAFKA_SASL_OAUTHBEARER_MSK_REGION";
const MAX_FILE_BYTES: u64 = 64 * 1024;

/// A process has one login, which all its clients share.
static SOURCE: OnceLock<Source> = OnceLock::new();

enum Source {
    Issued(Box<Tokens>),
    File(String),
}

pub(crate) fn is_own_variable(variable: &str) -> bool {
    let name = variable.strip_prefix(PREFIX).unwrap_or_default();
    [FILE, MSK_REGION].contains(&variable) || name == "METHOD" || tokens::VARIABLES.contains(&name)
}

pub(crate) fn set_up(env: &Env) -> Result<(), BadSetting> {
    let extensions = "KAFKA_SASL_OAUTHBEARER_EXTENSIONS";
    if env.is_given(extensions) {
        return Err(env.refuse(extensions, "this program cannot send SASL extensions"));
    }
    let given = env.effective();
    let source = match (
        Tokens::read(env, PREFIX)?,
        given.get(FILE),
        given.get(MSK_REGION),
    ) {
        (Some(tokens), None, None) => Source::Issued(Box::new(tokens)),
        (None, Some(path), None) => {
            read_file(clean(path)).map_err(|why| env.refuse(FILE, why))?;
            Source::File(clean(path).to_owned())
        }
        (None, None, Some(region)) => {
            let tokens = Tokens::for_msk(clean(region));
            Source::Issued(Box::new(tokens.map_err(|why| env.refuse(MSK_REGION, why))?))
        }
        _ => {
            return Err(BadSetting(format!(
                "KAFKA_SASL_MECHANISM=OAUTHBEARER needs one source of tokens: {PREFIX}TOKEN_ENDPOINT_URL, {FILE}, or {MSK_REGION}"
            )));
        }
    };
    _ = SOURCE.set(source);
    Ok(())
}

fn read_file(path: &str) -> Result<Token, String> {
    let text = text::read(path.as_ref(), MAX_FILE_BYTES);
    let text = text.map_err(|error| format!("cannot read the file: {error}"))?;
    Token::new(text.trim(), SystemTime::now(), None)
}

pub fn uses_tokens(config: &ClientConfig) -> bool {
    let is = |property, start| {
        (config.get(property)).is_some_and(|it| it.to_uppercase().starts_with(start))
    };
    is("security.protocol", "SASL")
        && (is("sasl.mechanism", "OAUTHBEARER") || is("sasl.mechanisms", "OAUTHBEARER"))
}

/// It may block for a request to the token endpoint, or for AWS's credentials.
pub fn oauth_token() -> Result<OAuthToken, Box<dyn Error + Send + Sync>> {
    let token = match SOURCE.get().ok_or("there is no source of tokens")? {
        Source::Issued(tokens) => tokens.get_blocking()?,
        Source::File(path) => read_file(path)
            .and_then(|it| {
                it.is_valid()
                    .then_some(it)
                    .ok_or("its token has expired".into())
            })
            .map_err(|why| format!("{FILE}: {why}"))?,
    };
    Ok(OAuthToken {
        token: token.secret().to_owned(),
        // The broker takes the name from the token. This one is only for the client's log.
        principal_name: "client".to_owned(),
        lifetime_ms: token.expires_at().duration_since(UNIX_EPOCH)?.as_millis() as i64,
    })
}

/// Gives a new client its first token. Otherwise it would get that only when it is polled, and one
/// that just asks is not. A failure shows at the next poll.
#[allow(unsafe_code)]
pub fn log_in<C: ClientContext>(client: &Client<C>) {
    if SOURCE.get().is_some()
        && let Ok(token) = oauth_token()
        && let (Ok(text), Ok(name)) = (
            CString::new(token.token),
            CString::new(token.principal_name),
        )
    {
        // SAFETY: the client is live, librdkafka copies both strings, and an empty error buffer is allowed.
        unsafe {
            rd_kafka_oauthbearer_set_token(
                client.native_ptr(),
                text.as_ptr(),
                token.lifetime_ms,
                name.as_ptr(),
                null_mut(),
                0,
                null_mut(),
                0,
            );
        }
    }
}
