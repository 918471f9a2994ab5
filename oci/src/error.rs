//! Errors, each with a remedy. No message holds a credential or a URL's query.

use std::path::Path;
use std::time::Duration;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub message: String,
    pub hint: String,
    pub(crate) kind: ErrorKind,
    pub(crate) retry: Retry,
}

/// The causes that some caller can do something about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    LoginRefused,
    /// The registry does not have a blob, such as one that a manifest names.
    MissingBlob,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Retry {
    Never,
    /// The fault is seldom temporary, or each try is slow.
    FewTimes,
    ManyTimes,
    /// The registry has said how long to wait.
    After(Duration),
}

impl Error {
    pub fn new(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { message: message.into(), hint: hint.into(), kind: ErrorKind::Other, retry: Retry::Never }
    }

    pub fn is_about_a_missing_blob(&self) -> bool {
        self.kind == ErrorKind::MissingBlob
    }

    pub(crate) fn kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    pub(crate) fn retry(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    pub(crate) fn malformed(what: impl std::fmt::Display) -> Self {
        Self::new(format!("the image is malformed: {what}"), "check it with `crane validate`, or choose another base")
    }

    pub(crate) fn io<'a>(action: &'a str, path: &'a Path) -> impl Fn(std::io::Error) -> Self + 'a {
        move |error| {
            let hint = "check the path, its permissions and free space";
            Self::new(format!("cannot {action} {}: {error}", path.display()), hint)
        }
    }
}

/// Text from outside, made safe to show.
pub(crate) fn excerpt(text: &str) -> String {
    text.chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
