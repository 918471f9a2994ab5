//! Sends requests with a credential, and gets a new one when it has expired or the server refuses it.
//!
//! A run has many watches and log streams, and each retries. They share one login, whose tries come further and further
//! apart, since a plugin may call a cloud's API or open a browser.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use http::{Request, Response, StatusCode};
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use kube::client::Body;
use kube::config::AuthInfo;
use tokio::sync::Mutex;
use tower::BoxError;

use super::credential::Credential;
use super::kubeconfig::Context;
use super::{LoginError, transport};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Login {
    context: Context,
    state: Mutex<State>,
}

struct State {
    client: Arc<LoggedInClient>,
    /// Why the last try failed, if it did.
    failure: Option<LoginError>,
    next_try: Instant,
    pause: Duration,
}

struct LoggedInClient {
    client: Client,
    credential: Credential,
    created: Instant,
    was_accepted: AtomicBool,
}

impl Login {
    pub(super) async fn new(context: Context) -> Result<Self, LoginError> {
        let client = Arc::new(LoggedInClient::new(&context, context.config.auth_info.clone(), None).await?);
        let state = State { client, failure: None, next_try: Instant::now(), pause: SHORTEST_PAUSE };
        Ok(Self { context, state: Mutex::new(state) })
    }

    pub(super) async fn send(self: Arc<Self>, request: Request<Body>) -> Result<Response<Body>, BoxError> {
        let mut client = Arc::clone(&self.state.lock().await.client);
        if client.credential.expires.is_some_and(|time| time <= Timestamp::now()) {
            // If that fails, the server may still take the old credential.
            client = self.renew(&client).await.unwrap_or(client);
        }
        let (head, body) = request.into_parts();
        let spare_body = body.try_clone();
        let response = client.send(Request::from_parts(head.clone(), body)).await?;
        if response.status() != StatusCode::UNAUTHORIZED {
            return Ok(response);
        }
        let renewed = self.renew(&client).await?;
        match spare_body {
            // The server has not acted on a request that it answers with 401.
            Some(body) if !Arc::ptr_eq(&renewed, &client) => Ok(renewed.send(Request::from_parts(head, body)).await?),
            _ => Ok(response),
        }
    }

    /// In a task of its own, so that a request that times out does not end a login that waits for the user.
    async fn renew(self: &Arc<Self>, stale: &Arc<LoggedInClient>) -> Result<Arc<LoggedInClient>, LoginError> {
        let (login, stale) = (Arc::clone(self), Arc::clone(stale));
        let task = tokio::spawn(async move {
            let mut state = login.state.lock().await;
            if Arc::ptr_eq(&state.client, &stale) && state.next_try <= Instant::now() {
                state.log_in_again(&login.context).await;
            }
            match &state.failure {
                Some(failure) => Err(failure.clone()),
                None => Ok(Arc::clone(&state.client)),
            }
        });
        task.await.map_err(|_| LoginError("the login was interrupted".to_owned()))?
    }
}

impl State {
    async fn log_in_again(&mut self, context: &Context) {
        let stale = &self.client;
        if self.failure.is_none()
            && stale.was_accepted.load(Ordering::Relaxed)
            && stale.created.elapsed() > LONGEST_PAUSE
        {
            self.pause = SHORTEST_PAUSE;
        }
        let result = match context.current_user() {
            Ok(user) => LoggedInClient::new(context, user, stale.credential.token.as_deref()).await,
            Err(error) => Err(error),
        };
        match result {
            Ok(client) => (self.client, self.failure) = (Arc::new(client), None),
            Err(error) => self.failure = Some(error),
        }
        self.next_try = Instant::now() + self.pause;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
    }
}

impl LoggedInClient {
    async fn new(context: &Context, user: AuthInfo, stale_token: Option<&str>) -> Result<Self, LoginError> {
        let created = Instant::now();
        let credential = Credential::obtain(&user, stale_token).await?;
        let client = transport::client(&context.config, context.proxy.as_ref(), user, &credential)?;
        Ok(Self { client, credential, created, was_accepted: AtomicBool::new(false) })
    }

    async fn send(&self, request: Request<Body>) -> kube::Result<Response<Body>> {
        let response = self.client.send(request).await?;
        if response.status() != StatusCode::UNAUTHORIZED {
            self.was_accepted.store(true, Ordering::Relaxed);
        }
        Ok(response)
    }
}
