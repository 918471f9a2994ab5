//! Why a stage failed, and what to do about it.

use std::io;
use std::path::Path;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub message: String,
    pub hint: Option<String>,
    /// The request was wrong, as opposed to the work going wrong.
    pub is_misuse: bool,
}

impl Failure {
    pub fn new(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { message: message.into(), hint: Some(hint.into()).filter(|hint| !hint.is_empty()), is_misuse: false }
    }

    pub fn misuse(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { is_misuse: true, ..Self::new(message, hint) }
    }

    pub fn internal(cause: impl std::fmt::Display) -> Self {
        Self::new(format!("internal error: {cause}"), "this is a bug in Podwright; please report it")
    }

    pub(crate) fn io(action: &str, path: &Path, error: io::Error) -> Self {
        // A reader that knows better has already named its file.
        error.downcast::<Self>().unwrap_or_else(|error| {
            let hint = match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    "free some space; `podwright gc` trims the cache"
                }
                _ if action == "read" => "make it readable, or leave it out with `exclude`",
                _ => "check the folder's permissions; --cache-dir moves the cache",
            };
            Self::new(format!("cannot {action} {}: {error}", path.display()), hint)
        })
    }
}

/// Names the file in an I/O error.
pub trait At<T> {
    fn at(self, action: &str, path: &Path) -> Result<T, Failure>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, action: &str, path: &Path) -> Result<T, Failure> {
        self.map_err(|error| Failure::io(action, path, error))
    }
}

/// Runs work that blocks away from the threads that drive stages.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(work).await.map_err(Failure::internal)?
}
