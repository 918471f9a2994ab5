//! Answers a registry's challenges. No login is looked up or sent until the registry asks.

use std::time::{Duration, Instant};

use base64::prelude::*;
use reqwest::header::HeaderValue;
use reqwest::{Method, StatusCode};
use serde_json::Value;

use super::Remote;
use super::credentials::{self, Credential};
use super::exchange::{Body, Request};
use super::session::{Access, Challenge, Token, TokenService};
use crate::error::Error;

const TOKEN_REPLY_LIMIT: u64 = 1 << 20;
/// What the token specification says to assume.
const DEFAULT_TOKEN_SECONDS: u64 = 60;
const MOST_TOKEN_SECONDS: u64 = 24 * 60 * 60;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TokenUse {
    Shared,
    /// A new token, which no other request gets.
    Private,
}

impl Remote {
    /// The `Authorization` header for a request, which may also read the repository `mount_source`.
    pub(super) async fn authorization(
        &self,
        mount_source: Option<&str>,
        token_use: TokenUse,
    ) -> Result<Option<HeaderValue>, Error> {
        let mut auth = self.session.auth.lock().await;
        let Some(challenge) = auth.challenge.clone() else { return Ok(None) };
        let login = match self.session.login() {
            Some(login) => login,
            None => {
                let found = credentials::find(&self.client.settings, self.repository()).await;
                auth.login_checked_at = Some(Instant::now());
                self.session.set_login(found)
            }
        };
        let credential = login.credential.as_ref();
        if let Some(Credential::Token(token)) = credential {
            return header("Bearer", token).map(Some);
        }
        let Challenge::Bearer(service) = challenge else { return basic_header(credential) };

        let key = mount_source.map(str::to_owned);
        if token_use == TokenUse::Shared
            && let Some(token) = auth.tokens.get(&key)
            && Instant::now() < token.renew_at
        {
            return Ok(Some(token.header.clone()));
        }
        let token = self.fetch_token(&service, mount_source, credential).await?;
        let header = token.header.clone();
        if token_use == TokenUse::Shared {
            auth.tokens.insert(key, token);
        }
        Ok(Some(header))
    }

    /// Looks the login up again after a refusal, since what a credential helper gives expires, often within the hour.
    /// True if there is now another login than when the refused request began.
    pub(super) async fn renew_login(&self, request_began: Instant) -> bool {
        let mut auth = self.session.auth.lock().await;
        let Some(old) = self.session.login() else { return false };
        // Requests that are refused together share one call of the helper.
        if auth.login_checked_at.is_none_or(|checked| checked < request_began) {
            let new = credentials::find(&self.client.settings, self.repository()).await;
            auth.login_checked_at = Some(Instant::now());
            if new.credential != old.credential {
                self.session.set_login(new);
                auth.login_changed_at = auth.login_checked_at;
                auth.tokens.clear();
            }
        }
        auth.login_changed_at.is_some_and(|changed| changed >= request_began)
    }

    async fn fetch_token(
        &self,
        service: &TokenService,
        mount_source: Option<&str>,
        credential: Option<&Credential>,
    ) -> Result<Token, Error> {
        // This repository comes first, since some registries read only the first scope.
        let actions = if self.session.access == Access::Push { "pull,push" } else { "pull" };
        let mut scopes = vec![format!("repository:{}:{actions}", self.repository().path)];
        if let Some(path) = mount_source {
            scopes.push(format!("repository:{path}:pull"));
        }
        let mut url = self.follow(&self.root()?, &service.realm)?;
        let service = service.service.as_ref().map(|name| ("service", name));
        let mut request = if let Some(Credential::Identity(token)) = credential {
            let mut form = url::form_urlencoded::Serializer::new(String::new());
            form.extend_pairs([("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "podwright")]);
            form.extend_pairs(service).append_pair("scope", &scopes.join(" "));
            Request::new(Method::POST).with(Body::Bytes(form.finish().into()), "application/x-www-form-urlencoded")
        } else {
            url.query_pairs_mut().extend_pairs(service).extend_pairs(scopes.iter().map(|scope| ("scope", scope)));
            Request::new(Method::GET)
        };
        request.is_secret = true;

        let reply = self.exchange(&request, url, basic_header(credential)?).await?;
        match reply.status() {
            StatusCode::OK => {}
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::BAD_REQUEST => {
                return Err(self.session.refusal(&format!("its token service answered {}", reply.status())));
            }
            _ => return Err(reply.into_error().await),
        }
        let json: Value = serde_json::from_slice(&reply.bytes(TOKEN_REPLY_LIMIT).await?).unwrap_or_default();
        let text = |key: &str| json[key].as_str().filter(|text| !text.is_empty());
        let Some(token) = text("token").or(text("access_token")) else {
            return Err(self.session.refusal("its token service sent no token"));
        };
        let seconds = json["expires_in"].as_u64().unwrap_or(DEFAULT_TOKEN_SECONDS).clamp(1, MOST_TOKEN_SECONDS);
        Ok(Token { header: header("Bearer", token)?, renew_at: Instant::now() + Duration::from_secs(seconds) * 3 / 4 })
    }
}

fn header(scheme: &str, secret: &str) -> Result<HeaderValue, Error> {
    let mut value = HeaderValue::from_str(&format!("{scheme} {secret}")).map_err(|_| {
        Error::new("the registry's token has characters that are not allowed in a header", "log in again")
    })?;
    value.set_sensitive(true);
    Ok(value)
}

fn basic_header(credential: Option<&Credential>) -> Result<Option<HeaderValue>, Error> {
    let Some(Credential::Password { user, password }) = credential else { return Ok(None) };
    header("Basic", &BASE64_STANDARD.encode(format!("{user}:{password}"))).map(Some)
}
