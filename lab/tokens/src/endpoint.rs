//! The request to the token endpoint. No error has its URL, the secret, or an answer's own words.

use std::error::Error;
use std::time::{Duration, SystemTime};

use oauth2::basic::BasicClient;
use oauth2::{
    AuthType, ClientId, ClientSecret, HttpRequest, HttpResponse, RequestTokenError, Scope,
    TokenResponse, TokenUrl,
};
use reqwest::{Certificate, Client};
use settings::{BadSetting, Env, clean, printable, text};

use crate::token::Token;

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BYTES: usize = 1 << 20;

pub(crate) struct Endpoint {
    url: TokenUrl,
    client_id: ClientId,
    secret: Secret,
    auth_type: AuthType,
    scope: Option<Scope>,
    audience: Option<String>,
    http: Client,
}

enum Secret {
    Given(String),
    /// It is read for each request, since it may be rotated.
    InFile(String),
}

impl Secret {
    fn get(&self) -> Result<ClientSecret, String> {
        Ok(ClientSecret::new(match self {
            Self::Given(secret) => secret.clone(),
            Self::InFile(path) => {
                let text = text::read(path.as_ref(), MAX_BYTES as u64);
                let text =
                    text.map_err(|error| format!("cannot read the secret's file: {error}"))?;
                text.trim().to_owned()
            }
        }))
    }
}

impl Endpoint {
    pub(crate) fn read(env: &Env, prefix: &str) -> Result<Self, BadSetting> {
        let variables = env.effective();
        let exact = |name: &str| variables.get(&*format!("{prefix}{name}")).copied();
        let value = |name: &str| exact(name).map(|it| clean(it).to_owned());
        let needed =
            |name: &str| value(name).ok_or(BadSetting(format!("{prefix}{name} must be set")));
        let refuse = |name: &str, reason: &str| env.refuse(&format!("{prefix}{name}"), reason);

        let url = TokenUrl::new(needed("TOKEN_ENDPOINT_URL")?).ok();
        let url = url.filter(|it| matches!(it.url().scheme(), "http" | "https"));
        let url =
            url.ok_or_else(|| refuse("TOKEN_ENDPOINT_URL", "expected an https:// or http:// URL"))?;
        let secret = match (exact("CLIENT_SECRET"), value("CLIENT_SECRET_FILE")) {
            // RFC 6749 allows no line end in a secret.
            (Some(secret), None) => Secret::Given(secret.trim_end_matches(['\r', '\n']).to_owned()),
            (None, Some(path)) => Secret::InFile(path),
            _ => {
                return Err(BadSetting(format!(
                    "set one of {prefix}CLIENT_SECRET and {prefix}CLIENT_SECRET_FILE"
                )));
            }
        };
        secret
            .get()
            .map_err(|why| refuse("CLIENT_SECRET_FILE", &why))?;
        let auth_type = match value("CLIENT_AUTH").map(|it| it.to_lowercase()).as_deref() {
            None | Some("basic") => AuthType::BasicAuth,
            Some("body") => AuthType::RequestBody,
            Some(_) => return Err(refuse("CLIENT_AUTH", "expected basic or body")),
        };
        // A redirect would take the secret elsewhere, and a kept connection may be another runtime's.
        let mut http = (Client::builder().redirect(reqwest::redirect::Policy::none()))
            .pool_max_idle_per_host(0)
            .timeout(TIMEOUT)
            .no_proxy();
        if let Some(path) = value("CA_FILE") {
            let pem = text::read_bytes(path.as_ref(), MAX_BYTES as u64);
            let pem =
                pem.map_err(|error| refuse("CA_FILE", &format!("cannot read it: {error}")))?;
            let certificates = Certificate::from_pem_bundle(&pem)
                .ok()
                .filter(|it| !it.is_empty());
            http = http.tls_certs_only(
                certificates
                    .ok_or_else(|| refuse("CA_FILE", "expected a PEM file of certificates"))?,
            );
        }
        Ok(Self {
            url,
            client_id: ClientId::new(needed("CLIENT_ID")?),
            secret,
            auth_type,
            scope: value("SCOPE").map(Scope::new),
            audience: value("AUDIENCE"),
            http: http
                .build()
                .map_err(|error| BadSetting(error.to_string()))?,
        })
    }

    pub(crate) async fn fetch(&self) -> Result<Token, String> {
        let client = (BasicClient::new(self.client_id.clone()))
            .set_client_secret(self.secret.get()?)
            .set_auth_type(self.auth_type.clone())
            .set_token_uri(self.url.clone());
        let mut request = client
            .exchange_client_credentials()
            .add_scopes(self.scope.clone());
        if let Some(audience) = &self.audience {
            request = request.add_extra_param("audience", audience);
        }
        let (asked_at, send) = (SystemTime::now(), |request| {
            send(self.http.clone(), request)
        });
        let answer = request
            .request_async(&send)
            .await
            .map_err(|error| match error {
                RequestTokenError::ServerResponse(refusal) => {
                    format!(
                        "the token endpoint answers {:.40}",
                        printable(refusal.error().as_ref())
                    )
                }
                RequestTokenError::Request(error) => error.to_string(),
                _ => {
                    "the token endpoint's answer is neither a token nor an error, in OAuth2's JSON"
                        .to_owned()
                }
            })?;
        Token::new(
            answer.access_token().secret(),
            asked_at,
            answer.expires_in(),
        )
    }
}

async fn send(http: Client, request: HttpRequest) -> std::io::Result<HttpResponse> {
    let unreachable = |error: reqwest::Error| {
        let error = error.without_url();
        let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
        std::io::Error::other(format!(
            "no answer from the token endpoint: {}",
            root.unwrap_or(&error)
        ))
    };
    let request = request.try_into().map_err(unreachable)?;
    let mut answer = http.execute(request).await.map_err(unreachable)?;
    let mut response = HttpResponse::new(Vec::new());
    *response.status_mut() = answer.status();
    // OAuth2's own errors come with the last two.
    if !matches!(answer.status().as_u16(), 200 | 400 | 401) {
        let status = answer.status().as_u16();
        return Err(std::io::Error::other(format!(
            "the token endpoint answers HTTP {status}"
        )));
    }
    while response.body().len() <= MAX_BYTES
        && let Some(chunk) = answer.chunk().await.map_err(unreachable)?
    {
        response.body_mut().extend(chunk);
    }
    Ok(response.map(|body| with_numeric_lifetime(&body).unwrap_or(body)))
}

/// Entra ID's first version and Apigee write `expires_in` as a string, which `oauth2` refuses.
fn with_numeric_lifetime(body: &[u8]) -> Option<Vec<u8>> {
    let mut answer: serde_json::Value = serde_json::from_slice(body).ok()?;
    let lifetime = answer.get_mut("expires_in")?;
    *lifetime = lifetime.as_str()?.parse::<u64>().ok()?.into();
    Some(answer.to_string().into_bytes())
}
