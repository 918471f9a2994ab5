//! What is known about logging in to one repository: the registry's challenge, the user's login, and the tokens.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use http_auth::{ChallengeParser, ChallengeRef};
use parking_lot::Mutex;
use reqwest::header::{HeaderMap, HeaderValue, WWW_AUTHENTICATE};
use url::Url;

use super::credentials::Login;
use crate::error::{Error, ErrorKind};
use crate::reference::Repository;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Access {
    Pull,
    Push,
}

#[derive(Clone)]
pub(super) enum Challenge {
    Basic,
    Bearer(TokenService),
}

#[derive(Clone)]
pub(super) struct TokenService {
    pub realm: String,
    pub service: Option<String>,
}

pub(super) struct Token {
    pub header: HeaderValue,
    pub renew_at: Instant,
}

#[derive(Default)]
pub(super) struct AuthState {
    pub challenge: Option<Challenge>,
    /// By the other repository that the token may read, for a mount.
    pub tokens: HashMap<Option<String>, Token>,
    pub login_checked_at: Option<Instant>,
    /// When a check last found another login than the one before.
    pub login_changed_at: Option<Instant>,
}

pub(super) struct Session {
    pub repository: Repository,
    pub access: Access,
    /// The registry's root, once its scheme is known.
    pub root: OnceLock<Url>,
    /// Held while a login or a token is fetched, so that concurrent requests share it.
    pub auth: tokio::sync::Mutex<AuthState>,
    /// The last is the current one. Earlier ones are kept so that they too are hidden in messages.
    logins: Mutex<Vec<Arc<Login>>>,
}

impl Session {
    pub(super) fn new(repository: &Repository, access: Access) -> Self {
        Self {
            repository: repository.clone(),
            access,
            root: OnceLock::new(),
            auth: tokio::sync::Mutex::default(),
            logins: Mutex::default(),
        }
    }

    /// `None` until the registry has asked for one.
    pub(super) fn login(&self) -> Option<Arc<Login>> {
        self.logins.lock().last().cloned()
    }

    pub(super) fn set_login(&self, login: Login) -> Arc<Login> {
        let login = Arc::new(login);
        self.logins.lock().push(Arc::clone(&login));
        login
    }

    /// Notes the challenge of a 401, and forgets the token that the request carried.
    pub(super) async fn note_challenge(&self, headers: &HeaderMap, sent: Option<&HeaderValue>) {
        let challenge = best_challenge(headers);
        let mut auth = self.auth.lock().await;
        if challenge.is_some() {
            auth.challenge = challenge;
        }
        auth.tokens.retain(|_, token| Some(&token.header) != sent);
    }

    /// Removes the secrets that a registry may have echoed from a request.
    pub(super) fn redact(&self, text: &str, sent: Option<&HeaderValue>) -> String {
        let logins = self.logins.lock();
        let token = sent.and_then(|sent| sent.to_str().ok()?.split(' ').next_back());
        let passwords = logins.iter().filter_map(|login| Some(login.credential.as_ref()?.secret()));
        let mut text = text.to_owned();
        for secret in token.into_iter().chain(passwords).filter(|secret| !secret.is_empty()) {
            text = text.replace(secret, "[hidden]");
        }
        text
    }

    pub(super) fn refusal(&self, detail: &str) -> Error {
        let Repository { host, path } = &self.repository;
        let login = match self.login().as_deref() {
            Some(Login { credential: Some(_), origin: Some(origin) }) => format!("with the login from {origin}"),
            Some(Login { credential: None, origin: Some(fault) }) => format!("without a login ({fault})"),
            _ => "without a login".to_owned(),
        };
        let mut hint = format!("check the name, and log in with `docker login {host}` or `podman login {host}`");
        let mut action = "pulling";
        if self.access == Access::Push {
            action = "pushing to";
            hint += "; in CI, set PODWRIGHT_REGISTRY_USERNAME and PODWRIGHT_REGISTRY_PASSWORD";
        }
        Error::new(format!("{host} refused {action} {path} {login}: {detail}"), hint).kind(ErrorKind::LoginRefused)
    }
}

/// Bearer is preferred to Basic.
fn best_challenge(headers: &HeaderMap) -> Option<Challenge> {
    let mut best = None;
    for text in headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok()) {
        for challenge in ChallengeParser::new(text).map_while(Result::ok) {
            if challenge.scheme.eq_ignore_ascii_case("bearer")
                && let Some(realm) = parameter(&challenge, "realm")
            {
                best = Some(Challenge::Bearer(TokenService { realm, service: parameter(&challenge, "service") }));
            } else if challenge.scheme.eq_ignore_ascii_case("basic") && best.is_none() {
                best = Some(Challenge::Basic);
            }
        }
    }
    best
}

fn parameter(challenge: &ChallengeRef, name: &str) -> Option<String> {
    let (_, value) = challenge.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?;
    Some(value.to_unescaped())
}
