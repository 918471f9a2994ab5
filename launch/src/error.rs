//! Errors, each with a remedy.

use std::path::Path;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[error("{message}")]
pub struct Error {
    pub message: String,
    pub hint: String,
    pub(crate) kind: ErrorKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ErrorKind {
    Permanent,
    /// Trying again may work.
    Transient,
    /// Trying again may work once another run has ended.
    OverQuota,
    /// The request was wrong.
    Misuse,
}

impl Error {
    pub fn new(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { message: message.into(), hint: hint.into(), kind: ErrorKind::Permanent }
    }

    pub fn transient(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Transient, ..Self::new(message, hint) }
    }

    pub(crate) fn misuse(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Misuse, ..Self::new(message, hint) }
    }

    pub(crate) fn io<'a>(action: &'a str, path: &'a Path) -> impl Fn(std::io::Error) -> Self + 'a {
        move |error| {
            let hint = "check its permissions and free space; XDG_STATE_HOME moves run records";
            Self::new(format!("cannot {action} {}: {error}", path.display()), hint)
        }
    }

    pub fn is_transient(&self) -> bool {
        self.kind == ErrorKind::Transient
    }

    pub fn is_misuse(&self) -> bool {
        self.kind == ErrorKind::Misuse
    }
}
