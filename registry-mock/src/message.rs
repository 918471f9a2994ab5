//! Requests and replies, whole and in memory.

use axum::body::Bytes;
use axum::http::request::Parts;
use serde_json::{Value, json};

pub(crate) struct Call {
    pub(crate) head: Parts,
    pub(crate) body: Bytes,
}

impl Call {
    pub(crate) fn method(&self) -> &str {
        self.head.method.as_str()
    }

    pub(crate) fn path(&self) -> &str {
        self.head.uri.path()
    }

    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok()
    }

    /// From the query and, in a token request, the form.
    pub(crate) fn parameters(&self, name: &str) -> Vec<String> {
        let form: &[u8] = if self.path() == "/token" { &self.body } else { &[] };
        let pairs = [self.head.uri.query().unwrap_or_default().as_bytes(), form]
            .into_iter()
            .flat_map(url::form_urlencoded::parse);
        pairs.filter(|(key, _)| key == name).map(|(_, value)| value.into_owned()).collect()
    }

    pub(crate) fn parameter(&self, name: &str) -> Option<String> {
        self.parameters(name).into_iter().next()
    }
}

pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: Vec<(&'static str, String)>,
    pub(crate) body: Bytes,
}

/// Either way it is sent; the error side only ends the handling early.
pub(crate) type Answer<T = Reply> = Result<T, Reply>;

impl Reply {
    pub(crate) fn new(status: u16) -> Self {
        Self { status, headers: Vec::new(), body: Bytes::new() }
    }

    pub(crate) fn json(status: u16, body: Value) -> Self {
        Self::new(status).body("application/json", body.to_string())
    }

    pub(crate) fn error(status: u16, code: &str, message: &str) -> Self {
        Self::json(status, json!({"errors": [{"code": code, "message": message}]}))
    }

    pub(crate) fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    pub(crate) fn body(self, media_type: &str, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }.header("content-type", media_type)
    }
}

pub(crate) fn require(condition: bool, status: u16, code: &str, message: &str) -> Answer<()> {
    if condition { Ok(()) } else { Err(Reply::error(status, code, message)) }
}
