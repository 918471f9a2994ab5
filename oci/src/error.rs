//! Errors, each with a remedy. No message holds a credential or a URL's query.

use std::path::Path;
use std::time::Duration;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub message: String,
    pub hint: String,
    pub(crate) retry: Retry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Retry {
    Never,
    /// The fault seldom heals, or each try is slow.
    Briefly,
    Patiently,
    After(Duration),
}

impl Error {
    pub fn new(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { message: message.into(), hint: hint.into(), retry: Retry::Never }
    }

    /// Goes by the registry's code, `BLOB_UNKNOWN` or `MANIFEST_BLOB_UNKNOWN`, which the message quotes.
    pub fn is_about_a_missing_blob(&self) -> bool {
        self.message.contains("BLOB_UNKNOWN")
    }

    pub(crate) fn retry(self, retry: Retry) -> Self {
        Self { retry, ..self }
    }

    pub(crate) fn malformed(what: impl std::fmt::Display) -> Self {
        Self::new(format!("the image is malformed: {what}"), "check it with `crane validate`, or choose another base")
    }

    pub(crate) fn io<'a>(action: &'a str, path: &'a Path) -> impl Fn(std::io::Error) -> Self + 'a {
        move |error| {
            Self::new(
                format!("cannot {action} {}: {error}", path.display()),
                "check the path, its permissions and free space",
            )
        }
    }
}

/// Text from outside, made safe to show.
pub(crate) fn excerpt(text: &str) -> String {
    text.chars().take(300).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
