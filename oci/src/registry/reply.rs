//! Reads a reply within limits of time and size, and says of each fault whether it may pass.

use std::time::Duration;

use bytes::Bytes;
use reqwest::StatusCode;
use reqwest::header::HeaderValue;
use serde_json::Value;
use tokio::time::timeout;
use url::Url;

use super::Remote;
use super::connection::{authority, root_cause};
use crate::error::{Error, Retry, excerpt};

pub(super) struct Reply {
    pub remote: Remote,
    pub response: reqwest::Response,
    /// The method and the URL without its query.
    pub what: String,
    pub sent: Option<HeaderValue>,
    pub is_secret: bool,
}

pub(super) fn stalled(what: &str, after: Duration) -> Error {
    let hint = "check the network; PODWRIGHT_REGISTRY_TIMEOUT allows longer";
    Error::new(format!("{what}: timed out after {after:?} without progress"), hint).retry(Retry::Briefly)
}

pub(super) fn broken(what: &str, url: &Url, error: &reqwest::Error) -> Error {
    let (cause, host) = (root_cause(error), authority(url));
    let (hint, retry) = if cause.contains("certificate") {
        (
            format!("to trust its CA, name it in PODWRIGHT_CA_FILE or put it in ~/.config/containers/certs.d/{host}/"),
            Retry::Never,
        )
    } else if cause.contains("corrupt message") {
        (format!("if it speaks only plain HTTP, set PODWRIGHT_INSECURE_REGISTRIES={host}"), Retry::Briefly)
    } else {
        (
            format!("check that {host} is up and can be reached"),
            if error.is_connect() { Retry::Briefly } else { Retry::Patiently },
        )
    };
    Error::new(format!("{what}: {cause}"), hint).retry(retry)
}

impl Reply {
    pub(super) fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    pub(super) fn location(&self) -> Result<Url, Error> {
        let missing = || Error::new(format!("{}: the reply has no Location", self.what), "check the registry's proxy");
        self.remote.follow(self.response.url(), self.header("location").ok_or_else(missing)?)
    }

    pub(super) async fn chunk(&mut self) -> Result<Option<Bytes>, Error> {
        let patience = self.remote.client.settings.timeout;
        let chunk = timeout(patience, self.response.chunk()).await.map_err(|_| stalled(&self.what, patience))?;
        chunk.map_err(|error| broken(&self.what, self.response.url(), &error))
    }

    pub(super) async fn bytes(mut self, limit: u64) -> Result<Vec<u8>, Error> {
        // Also bounds a reply that trickles.
        let (what, patience) = (self.what.clone(), self.remote.client.settings.timeout * 5);
        let read = async {
            let mut bytes = Vec::new();
            while let Some(chunk) = self.chunk().await? {
                if (bytes.len() + chunk.len()) as u64 > limit {
                    let message = format!("{what}: the reply passes the limit of {} MiB", limit >> 20);
                    return Err(Error::new(message, "check that this is a container registry"));
                }
                bytes.extend_from_slice(&chunk);
            }
            Ok(bytes)
        };
        timeout(patience, read).await.unwrap_or_else(|_| Err(stalled(&what, patience)))
    }

    pub(super) async fn into_error(self) -> Error {
        let (status, what, remote, sent) = (self.status(), self.what.clone(), self.remote.clone(), self.sent.clone());
        let asked = self.header("retry-after").and_then(|seconds| seconds.trim().parse().ok()).map(Duration::from_secs);
        let body = if self.is_secret { Vec::new() } else { Box::pin(self.bytes(1 << 20)).await.unwrap_or_default() };
        // A proxy's HTML says nothing that the status does not.
        let fault = serde_json::from_slice::<Value>(&body)
            .unwrap_or_default()
            .pointer("/errors/0")
            .cloned()
            .unwrap_or_default();
        let [code, text] = ["code", "message"]
            .map(|key| excerpt(&remote.session.redact(fault[key].as_str().unwrap_or(""), sent.as_ref())));
        let detail = if code.is_empty() { status.to_string() } else { format!("{status}, {code}: {text}") };
        let (hint, retry) = match (status.as_u16(), code.as_str()) {
            (401 | 403, _) => return remote.session.refusal(&detail),
            (429, _) => (
                "the registry is limiting requests: log in, or try later",
                asked.map_or(Retry::Patiently, Retry::After),
            ),
            (408 | 499 | 500 | 502..=504 | 522, _) => {
                ("the registry is in trouble: try later", asked.map_or(Retry::Patiently, Retry::After))
            }
            (_, "BLOB_UPLOAD_UNKNOWN" | "BLOB_UPLOAD_INVALID" | "DIGEST_INVALID") | (416, _) => {
                ("try again", Retry::Briefly)
            }
            (_, "NAME_UNKNOWN") => {
                ("check the name; some registries, such as ECR, need the repository created first", Retry::Never)
            }
            (413, _) => ("the registry or its proxy limits the size of uploads", Retry::Never),
            _ => ("check the name and the registry's settings", Retry::Never),
        };
        let wait = asked.map(|asked| format!("; it asks to wait {}s", asked.as_secs())).unwrap_or_default();
        Error::new(format!("{what}: {detail}{wait}"), hint).retry(retry)
    }
}
