//! The `oidc` auth provider: trades the kubeconfig's refresh token for an ID token.
//!
//! Many issuers take a refresh token only once. So the new tokens are written back, as kubectl does; kube's own
//! provider keeps them in memory, and would leave the user logged out.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use reqwest::{Certificate, Client, RequestBuilder};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;
use url::form_urlencoded;

use super::{LoginError, kubeconfig};

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
struct Discovery {
    token_endpoint: String,
}

#[derive(Deserialize)]
struct Tokens {
    id_token: String,
    refresh_token: Option<String>,
}

pub(super) struct Provider<'a> {
    pub settings: &'a HashMap<String, String>,
    /// The issuer's certificate authority, as PEM.
    pub authority: Option<Vec<u8>>,
}

fn failed(cause: impl std::fmt::Display) -> LoginError {
    LoginError(format!("its OIDC login cannot be renewed: {cause}"))
}

impl Provider<'_> {
    /// The kubeconfig's ID token, unless that is the one that the API server has just refused.
    pub(super) async fn id_token(&self, refused: Option<&str>) -> Result<String, LoginError> {
        if let Ok(token) = self.setting("id-token")
            && Some(token) != refused
        {
            return Ok(token.to_owned());
        }
        let tokens = self.refresh().await?;
        for path in kubeconfig::files() {
            // The tokens work all the same, and a kubeconfig is often read-only in CI.
            _ = self.save(&tokens, &path);
        }
        Ok(tokens.id_token)
    }

    fn setting(&self, key: &str) -> Result<&str, LoginError> {
        let value = self.settings.get(key).filter(|value| !value.is_empty());
        value.map(String::as_str).ok_or_else(|| failed(format!("it has no `{key}`")))
    }

    async fn refresh(&self) -> Result<Tokens, LoginError> {
        let (refresh_token, client_id) = (self.setting("refresh-token")?, self.setting("client-id")?);
        let issuer = self.setting("idp-issuer-url")?.trim_end_matches('/');
        let client = self.client().map_err(|error| failed(format!("cannot set up TLS for its issuer: {error}")))?;
        let discovery: Discovery = fetch(client.get(format!("{issuer}/.well-known/openid-configuration"))).await?;
        let post = |more_fields: &[(&str, &str)]| {
            let mut form = form_urlencoded::Serializer::new(String::new());
            form.append_pair("grant_type", "refresh_token").append_pair("refresh_token", refresh_token);
            let request = client.post(&discovery.token_endpoint).body(form.extend_pairs(more_fields).finish());
            request.header("content-type", "application/x-www-form-urlencoded")
        };
        let Ok(secret) = self.setting("client-secret") else {
            return fetch(post(&[("client_id", client_id)])).await;
        };
        // OAuth allows a client's secret in either place, and an issuer may take only one.
        match fetch(post(&[]).basic_auth(client_id, Some(secret))).await {
            Ok(tokens) => Ok(tokens),
            Err(_) => fetch(post(&[("client_id", client_id), ("client_secret", secret)])).await,
        }
    }

    fn client(&self) -> reqwest::Result<Client> {
        #[allow(deprecated, reason = "ring is what kube uses, and it builds with only a C compiler")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut builder = Client::builder().timeout(TIMEOUT);
        if let Some(pem) = &self.authority {
            builder = builder.tls_certs_only(Certificate::from_pem_bundle(pem)?);
        }
        builder.build()
    }

    /// Changes only the tokens' own text, so the file keeps its comments and its layout.
    fn save(&self, tokens: &Tokens, path: &Path) -> io::Result<()> {
        let path = path.canonicalize()?;
        if !path.is_file() {
            return Ok(());
        }
        let before = fs::read_to_string(&path)?;
        let mut text = before.clone();
        for (key, new) in [("id-token", Some(&tokens.id_token)), ("refresh-token", tokens.refresh_token.as_ref())] {
            if let (Ok(old), Some(new)) = (self.setting(key), new) {
                text = replace_value(&text, key, old, new);
            }
        }
        if text != before {
            let mut draft = NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
            draft.write_all(text.as_bytes())?;
            draft.as_file().set_permissions(path.metadata()?.permissions())?;
            draft.as_file().sync_all()?;
            draft.persist(&path)?;
        }
        Ok(())
    }
}

async fn fetch<T: DeserializeOwned>(request: RequestBuilder) -> Result<T, LoginError> {
    let unreachable = |error: reqwest::Error| failed(format!("cannot reach its issuer: {}", super::root_cause(&error)));
    let response = request.send().await.map_err(unreachable)?;
    if !response.status().is_success() {
        return Err(failed(format!("its issuer answered {}", response.status())));
    }
    let body = response.bytes().await.map_err(unreachable)?;
    serde_json::from_slice(&body).map_err(|_| failed("its issuer's answer lacks a token endpoint or an ID token"))
}

/// Replaces `old` where it is the whole value of `key`. Text that would need quoting is not written.
fn replace_value(text: &str, key: &str, old: &str, new: &str) -> String {
    let is_token_character = |c: char| c.is_ascii_alphanumeric() || "-._~+/=".contains(c);
    let mut parts = text.split(key);
    let mut result = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let value = part.trim_start_matches(['"', '\'', ':', ' ']);
        let is_old = value.strip_prefix(old).is_some_and(|rest| !rest.starts_with(is_token_character));
        result += key;
        if is_old && new.chars().all(is_token_character) {
            result += &part.replacen(old, new, 1);
        } else {
            result += part;
        }
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_token_itself_is_replaced_in_a_kubeconfig() {
        for (before, after) in [
            ("name: ab\nid-token: ab # ab\n", "name: ab\nid-token: cd # ab\n"),
            (r#"{"id-token":"ab","client-id":"ab"}"#, r#"{"id-token":"cd","client-id":"ab"}"#),
            ("id-token: abc\nid-token: 'ab'", "id-token: abc\nid-token: 'cd'"),
        ] {
            assert_eq!(replace_value(before, "id-token", "ab", "cd"), after);
        }
        assert_eq!(replace_value("id-token: ab", "id-token", "ab", "c\nexec: d"), "id-token: ab");
    }
}
