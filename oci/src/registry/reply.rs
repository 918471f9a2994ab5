//! Reads a reply within limits of time and size, and says of each fault whether it is worth another try.

use std::time::Duration;

use bytes::Bytes;
use oci_client::errors::{OciEnvelope, OciError, OciErrorCode};
use reqwest::StatusCode;
use reqwest::header::HeaderValue;
use tokio::time::timeout;
use url::Url;

use super::Remote;
use super::connection::{authority, root_cause, tls_error};
use crate::error::{Error, ErrorKind, Retry, excerpt};

const ERROR_BODY_LIMIT: u64 = 1 << 20;
/// A document that arrives a few bytes at a time may take this many time-outs in all.
const TIMEOUTS_FOR_A_DOCUMENT: u32 = 5;

pub(super) struct Reply {
    pub remote: Remote,
    pub response: reqwest::Response,
    /// For messages: the method, and the URL without its query.
    pub label: String,
    /// The header that the request carried.
    pub authorization: Option<HeaderValue>,
    pub is_secret: bool,
}

pub(super) fn timed_out(label: &str, after: Duration) -> Error {
    let hint = "check the network; PODWRIGHT_REGISTRY_TIMEOUT allows longer";
    Error::new(format!("{label}: timed out after {after:?} without progress"), hint).retry(Retry::FewTimes)
}

pub(super) fn connection_error(label: &str, url: &Url, error: &reqwest::Error) -> Error {
    let message = format!("{label}: {}", root_cause(error));
    let host = authority(url);
    match tls_error(error) {
        Some(rustls::Error::InvalidCertificate(_)) => {
            let folder = format!("~/.config/containers/certs.d/{host}/");
            Error::new(message, format!("to trust its CA, name it in PODWRIGHT_CA_FILE or put it in {folder}"))
        }
        Some(rustls::Error::InvalidMessage(_)) => {
            let hint = format!("if it speaks only plain HTTP, set PODWRIGHT_INSECURE_REGISTRIES={host}");
            Error::new(message, hint).retry(Retry::FewTimes)
        }
        _ => {
            let retry = if error.is_connect() { Retry::FewTimes } else { Retry::ManyTimes };
            Error::new(message, format!("check that {host} is up and can be reached")).retry(retry)
        }
    }
}

impl Reply {
    pub(super) fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    pub(super) fn location(&self) -> Result<Url, Error> {
        let missing = || Error::new(format!("{}: the reply has no Location", self.label), "check the registry's proxy");
        self.remote.follow(self.response.url(), self.header("location").ok_or_else(missing)?)
    }

    pub(super) async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        let limit = self.remote.client.settings.timeout;
        let chunk = timeout(limit, self.response.chunk()).await.map_err(|_| timed_out(&self.label, limit))?;
        chunk.map_err(|error| connection_error(&self.label, self.response.url(), &error))
    }

    pub(super) async fn bytes(mut self, most_bytes: u64) -> Result<Vec<u8>, Error> {
        self.read_body(most_bytes).await
    }

    async fn read_body(&mut self, most_bytes: u64) -> Result<Vec<u8>, Error> {
        let time_limit = self.remote.client.settings.timeout * TIMEOUTS_FOR_A_DOCUMENT;
        let read = async {
            let mut bytes = Vec::new();
            while let Some(chunk) = self.chunk().await? {
                if (bytes.len() + chunk.len()) as u64 > most_bytes {
                    let message = format!("{}: the reply exceeds the limit of {} MiB", self.label, most_bytes >> 20);
                    return Err(Error::new(message, "check that this is a container registry"));
                }
                bytes.extend_from_slice(&chunk);
            }
            Ok(bytes)
        };
        let result = timeout(time_limit, read).await;
        result.unwrap_or_else(|_| Err(timed_out(&self.label, time_limit)))
    }

    /// The first error in the body. `None` for other bodies: a proxy's HTML says nothing that the status does not.
    async fn registry_error(&mut self) -> Option<OciError> {
        if self.is_secret {
            return None;
        }
        let body = Box::pin(self.read_body(ERROR_BODY_LIMIT)).await.ok()?;
        serde_json::from_slice::<OciEnvelope>(&body).ok()?.errors.into_iter().next()
    }

    pub(super) async fn into_error(mut self) -> Error {
        let status = self.status();
        let registry_error = self.registry_error().await;
        let mut detail = status.to_string();
        if let Some(OciError { code, message, .. }) = &registry_error {
            let code = serde_json::to_value(code).unwrap_or_default();
            let text = format!("{}: {message}", code.as_str().unwrap_or_default());
            detail += &format!(", {}", excerpt(&self.remote.session.redact(&text, self.authorization.as_ref())));
        }
        if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return self.remote.session.refusal(&detail);
        }
        let wait = self.header("retry-after").and_then(|seconds| seconds.trim().parse().ok()).map(Duration::from_secs);
        if let Some(wait) = wait {
            detail += &format!("; it asks to wait {}s", wait.as_secs());
        }
        classify(format!("{}: {detail}", self.label), status, registry_error.map(|error| error.code), wait)
    }
}

fn classify(message: String, status: StatusCode, code: Option<OciErrorCode>, wait: Option<Duration>) -> Error {
    use OciErrorCode::{
        BlobUnknown, BlobUploadInvalid, BlobUploadUnknown, DigestInvalid, ManifestBlobUnknown, NameUnknown,
    };
    let later = wait.map_or(Retry::ManyTimes, Retry::After);
    let error = |hint: &str| Error::new(message, hint);
    match (status.as_u16(), code) {
        (429, _) => error("the registry is limiting requests: log in, or try later").retry(later),
        // 499 is nginx's time-out, and 522 is Cloudflare's.
        (408 | 499 | 500 | 502..=504 | 522, _) => error("the registry is failing: try later").retry(later),
        (416, _) | (_, Some(BlobUploadUnknown | BlobUploadInvalid | DigestInvalid)) => {
            error("try again").retry(Retry::FewTimes)
        }
        (_, Some(NameUnknown)) => {
            error("check the name; some registries, such as ECR, need the repository created first")
        }
        (_, Some(BlobUnknown | ManifestBlobUnknown)) => {
            error("the registry has lost a part of an image: push that image again").kind(ErrorKind::MissingBlob)
        }
        (413, _) => error("the registry or its proxy limits the size of uploads"),
        _ => error("check the name and the registry's settings"),
    }
}
