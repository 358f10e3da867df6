//! One attempt at the service, logged in: with its headers, its token and its certificate.

use std::sync::Arc;
use std::time::Instant;

use common::Shutdown;
use common::service::{CallError, Endpoint, Service};
use common::settings::{BadSetting, Env};
use hyper::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use tokens::{Token, Tokens};
use tokio::sync::watch;

use crate::batch::Results;
use crate::connection::Target;
use crate::connections::Connections;
use crate::payload::Payload;
use crate::probes::CALL_TIMES;
use crate::service_headers::ServiceHeaders;
use crate::{client_certificate, failures};

pub(crate) struct Caller {
    pub(crate) service: Service,
    pub(crate) headers: ServiceHeaders,
    endpoint: watch::Receiver<Arc<Endpoint>>,
    tokens: Option<Tokens>,
    connections: Connections,
}

impl Caller {
    pub(crate) fn new(env: &Env, shutdown: &Shutdown) -> anyhow::Result<Self> {
        let (service, headers) = (Service::new(env, shutdown)?, ServiceHeaders::watch(env)?);
        let tokens = Tokens::read(env, "SERVICE_OAUTH_")?;
        anyhow::ensure!(
            tokens.is_none() || !headers.current().contains_key(AUTHORIZATION),
            BadSetting("SERVICE_HEADER_AUTHORIZATION and the SERVICE_OAUTH_ variables both set Authorization: unset one".into())
        );
        let target = Target::new(&service.endpoint)
            .map_err(|error| env.refuse("KAFKA_EXTERNAL_SERVICE_URL", error.to_string()))?;
        Ok(Self {
            endpoint: client_certificate::watch(env, &service.endpoint)?,
            service,
            headers,
            tokens,
            connections: Connections::new(target),
        })
    }

    /// If the service refuses the token, the call goes once more with a new one.
    pub(crate) async fn attempt(
        &self,
        headers: impl Fn() -> HeaderMap,
        payload: Payload<'_>,
    ) -> Result<Results, CallError> {
        let call = async {
            let Some(tokens) = &self.tokens else {
                return self.call(&headers, None, payload).await;
            };
            let token = tokens.get().await.map_err(CallError::NoToken)?;
            let result = self.call(&headers, Some(&token), payload).await;
            let is_refused = matches!(
                result.as_ref().map_err(CallError::status),
                Err(Some(401 | 403))
            );
            if is_refused
                && let Some(newer) = tokens
                    .instead_of(&token)
                    .await
                    .map_err(CallError::NoToken)?
            {
                return self.call(&headers, Some(&newer), payload).await;
            }
            result
        };
        self.service
            .attempt(call)
            .await
            .inspect_err(failures::count)
    }

    async fn call(
        &self,
        headers: impl Fn() -> HeaderMap,
        token: Option<&Token>,
        payload: Payload<'_>,
    ) -> Result<Results, CallError> {
        let bearer = token.map(|it| HeaderValue::try_from(format!("Bearer {}", it.secret())));
        let mut bearer = bearer
            .transpose()
            .map_err(|it| CallError::NoToken(it.to_string()))?;
        bearer.iter_mut().for_each(|it| it.set_sensitive(true));
        let (endpoint, started) = (Arc::clone(&self.endpoint.borrow()), Instant::now());
        let headers = || {
            let mut headers = headers();
            headers.extend(bearer.clone().map(|it| (AUTHORIZATION, it)));
            headers
        };
        let result = self.connections.call(&endpoint, headers, payload).await;
        metrics::histogram!(CALL_TIMES).record(started.elapsed());
        result
    }
}
