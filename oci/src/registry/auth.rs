//! Answers a registry's challenges. Nothing is looked up or sent until the registry asks.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use base64::prelude::*;
use reqwest::header::{HeaderMap, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Method, StatusCode};
use serde_json::Value;
use tokio::sync::{Mutex, OnceCell};
use url::Url;

use super::Remote;
use super::credentials::{self, Credential, Login};
use super::request::{Payload, Request};
use crate::error::Error;
use crate::reference::Repository;

const TOKEN_REPLY_LIMIT: u64 = 1 << 20;

#[derive(Clone)]
enum Challenge {
    Basic,
    Bearer { realm: String, service: Option<String> },
}

#[derive(Default)]
struct State {
    challenge: Option<Challenge>,
    /// By the repository that a mount reads, with the time at which each is renewed.
    tokens: HashMap<Option<String>, (HeaderValue, Instant)>,
}

pub(super) struct Session {
    pub repository: Repository,
    pub pushes: bool,
    /// The registry's root, once its scheme is known.
    pub root: OnceLock<Url>,
    login: OnceCell<Login>,
    state: Mutex<State>,
}

impl Session {
    pub(super) fn new(repository: &Repository, pushes: bool) -> Self {
        Self {
            repository: repository.clone(),
            pushes,
            root: OnceLock::new(),
            login: OnceCell::new(),
            state: Mutex::default(),
        }
    }

    /// Notes the challenge of a 401 to a request that carried `sent`.
    pub(super) async fn challenged(&self, headers: &HeaderMap, sent: Option<&HeaderValue>) {
        let texts = headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        let mut challenges: Vec<Challenge> = Vec::new();
        for challenge in texts.flat_map(|text| http_auth::ChallengeParser::new(text).map_while(Result::ok)) {
            let param = |name: &str| {
                challenge
                    .params
                    .iter()
                    .find(|(key, _)| key.eq_ignore_ascii_case(name))
                    .map(|(_, value)| value.to_unescaped())
            };
            match (challenge.scheme.to_lowercase().as_str(), param("realm")) {
                ("bearer", Some(realm)) => challenges.insert(0, Challenge::Bearer { realm, service: param("service") }),
                ("basic", _) => challenges.push(Challenge::Basic),
                _ => {}
            }
        }
        let mut state = self.state.lock().await;
        state.challenge = challenges.into_iter().next().or(state.challenge.take());
        state.tokens.retain(|_, (token, _)| Some(&*token) != sent);
    }

    /// Removes what a registry may have echoed from a request.
    pub(super) fn redact(&self, text: &str, sent: Option<&HeaderValue>) -> String {
        let secret = self.login.get().and_then(|login| login.credential.as_ref()).map(Credential::secret);
        let token = sent.and_then(|sent| sent.to_str().ok()?.split(' ').next_back());
        let secrets = [token, secret].into_iter().flatten().filter(|secret| !secret.is_empty());
        secrets.fold(text.to_owned(), |text, secret| text.replace(secret, "[hidden]"))
    }

    pub(super) fn refusal(&self, detail: &str) -> Error {
        let Repository { host, path } = &self.repository;
        let action = if self.pushes { "pushing to" } else { "pulling" };
        let login = match self.login.get() {
            Some(Login { credential: Some(_), origin: Some(origin) }) => format!("with the login from {origin}"),
            Some(Login { origin: Some(trouble), .. }) => format!("without a login ({trouble})"),
            _ => "without a login".to_owned(),
        };
        let variables =
            if self.pushes { "; in CI, set PODWRIGHT_REGISTRY_USERNAME and PODWRIGHT_REGISTRY_PASSWORD" } else { "" };
        let hint = format!("check the name, and log in with `docker login {host}` or `podman login {host}`{variables}");
        Error::new(format!("{host} refused {action} {path} {login}: {detail}"), hint)
    }
}

fn header(scheme: &str, secret: &str) -> Result<HeaderValue, Error> {
    let mut value = HeaderValue::from_str(&format!("{scheme} {secret}"))
        .map_err(|_| Error::new("the registry's token holds characters that a header cannot", "log in again"))?;
    value.set_sensitive(true);
    Ok(value)
}

fn basic(credential: Option<&Credential>) -> Result<Option<HeaderValue>, Error> {
    let Some(Credential::Password { user, password }) = credential else { return Ok(None) };
    header("Basic", &BASE64_STANDARD.encode(format!("{user}:{password}"))).map(Some)
}

impl Remote {
    /// A token that `is_private` is new, and no other request gets it.
    pub(super) async fn authorization(
        &self,
        also_read: Option<&str>,
        is_private: bool,
    ) -> Result<Option<HeaderValue>, Error> {
        // Held while a token is fetched, so that requests side by side share one.
        let mut state = self.session.state.lock().await;
        let Some(challenge) = state.challenge.clone() else { return Ok(None) };
        let login =
            self.session.login.get_or_init(|| credentials::find(&self.client.settings, self.repository())).await;
        let (realm, service) = match (challenge, &login.credential) {
            (_, Some(Credential::Token(token))) => return header("Bearer", token).map(Some),
            (Challenge::Basic, credential) => return basic(credential.as_ref()),
            (Challenge::Bearer { realm, service }, _) => (realm, service),
        };
        let key = also_read.map(str::to_owned);
        if let Some((token, _)) = state.tokens.get(&key).filter(|(_, renew)| !is_private && Instant::now() < *renew) {
            return Ok(Some(token.clone()));
        }
        let (token, life) = self.fetch_token(&realm, service, also_read, login.credential.as_ref()).await?;
        if !is_private {
            state.tokens.insert(key, (token.clone(), Instant::now() + life * 3 / 4));
        }
        Ok(Some(token))
    }

    async fn fetch_token(
        &self,
        realm: &str,
        service: Option<String>,
        also_read: Option<&str>,
        credential: Option<&Credential>,
    ) -> Result<(HeaderValue, Duration), Error> {
        // The target comes first, since some registries read only the first scope.
        let own =
            format!("repository:{}:{}", self.repository().path, if self.session.pushes { "pull,push" } else { "pull" });
        let scopes: Vec<String> =
            std::iter::once(own).chain(also_read.map(|path| format!("repository:{path}:pull"))).collect();
        let mut url = self.follow(&self.root()?, realm)?;
        let service = service.map(|service| ("service", service));
        let mut request = if let Some(Credential::Identity(token)) = credential {
            let mut form = url::form_urlencoded::Serializer::new(String::new());
            form.extend_pairs([("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "podwright")]);
            form.extend_pairs(service).append_pair("scope", &scopes.join(" "));
            Request::new(Method::POST).with(Payload::Bytes(form.finish().into()), "application/x-www-form-urlencoded")
        } else {
            url.query_pairs_mut().extend_pairs(service).extend_pairs(scopes.iter().map(|scope| ("scope", scope)));
            Request::new(Method::GET)
        };
        request.is_secret = true;
        let reply = self.exchange(&request, url, basic(credential)?).await?;
        match reply.status() {
            StatusCode::OK => {}
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::BAD_REQUEST => {
                return Err(self.session.refusal(&format!("its token service answered {}", reply.status())));
            }
            _ => return Err(reply.into_error().await),
        }
        let json: Value = serde_json::from_slice(&reply.bytes(TOKEN_REPLY_LIMIT).await?).unwrap_or_default();
        let token =
            ["token", "access_token"].into_iter().find_map(|key| json[key].as_str().filter(|token| !token.is_empty()));
        let token = token.ok_or_else(|| self.session.refusal("its token service sent no token"))?;
        Ok((header("Bearer", token)?, Duration::from_secs(json["expires_in"].as_u64().unwrap_or(60).clamp(1, 86_400))))
    }
}
