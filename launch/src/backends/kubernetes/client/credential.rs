//! Turns a kubeconfig's user into the token and the certificate to present now.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::config::AuthInfo;
use secrecy::ExposeSecret;

use super::{LoginError, oidc, plugin};

/// The kubelet replaces a pod's token well before it expires.
const REREAD_TOKEN_FILE_AFTER: SignedDuration = SignedDuration::from_secs(60);

#[derive(Default)]
pub(super) struct Credential {
    pub token: Option<String>,
    pub identity: Option<Identity>,
    pub expires: Option<Timestamp>,
}

/// A client certificate and its key, as PEM.
pub(super) struct Identity {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

impl Credential {
    /// `stale_token` is the one that is to be replaced.
    pub(super) async fn obtain(user: &AuthInfo, stale_token: Option<&str>) -> Result<Self, LoginError> {
        let certificate = load(user.client_certificate_data.as_deref(), user.client_certificate.as_deref())?;
        let key = load(user.client_key_data.as_ref().map(ExposeSecret::expose_secret), user.client_key.as_deref())?;
        let mut credential = Self { identity: Identity::new(certificate, key)?, ..Self::default() };
        let inline_token = user.token.as_ref().map(ExposeSecret::expose_secret).filter(|token| !token.is_empty());

        if let Some(provider) = &user.auth_provider {
            // Any other is left to kube.
            if provider.name == "oidc" {
                let setting = |key: &str| provider.config.get(key).map(String::as_str);
                let authority = load(setting("idp-certificate-authority-data"), setting("idp-certificate-authority"))?;
                let provider = oidc::Provider { settings: &provider.config, authority };
                credential.token = Some(provider.id_token(stale_token).await?);
            }
        } else if let Some(token) = inline_token {
            credential.token = Some(token.to_owned());
        } else if let Some(token) = load(None, user.token_file.as_deref())? {
            credential.token = Some(String::from_utf8_lossy(&token).into_owned());
            credential.expires = Some(Timestamp::now() + REREAD_TOKEN_FILE_AFTER);
        } else if let Some(exec) = &user.exec {
            let printed = plugin::run(exec).await?;
            let bytes = |text: Option<String>| text.filter(|text| !text.is_empty()).map(String::into_bytes);
            let identity = Identity::new(bytes(printed.client_certificate_data), bytes(printed.client_key_data))?;
            credential.identity = identity.or(credential.identity);
            credential.token = printed.token.filter(|token| !token.is_empty());
            credential.expires = printed.expiration_timestamp;
        }
        Ok(credential)
    }
}

impl Identity {
    fn new(certificate: Option<Vec<u8>>, key: Option<Vec<u8>>) -> Result<Option<Self>, LoginError> {
        match (certificate, key) {
            (Some(certificate), Some(key)) => Ok(Some(Self { certificate, key })),
            (None, None) => Ok(None),
            _ => Err(LoginError("its user needs both a client certificate and a client key".to_owned())),
        }
    }
}

/// A kubeconfig holds such a value in base64, or names its file.
fn load(data: Option<&str>, path: Option<&str>) -> Result<Option<Vec<u8>>, LoginError> {
    if let Some(data) = data.filter(|data| !data.is_empty()) {
        let bytes = BASE64_STANDARD.decode(data.split_whitespace().collect::<String>());
        return bytes.map(Some).map_err(|_| LoginError("a `-data` value of its user is not base64".to_owned()));
    }
    let Some(path) = path.filter(|path| !path.is_empty()) else { return Ok(None) };
    fs::read(path).map(Some).map_err(|error| LoginError(format!("cannot read {path}: {error}")))
}
