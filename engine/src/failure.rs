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
    /// An edit may have come between listing a file and reading it, so another try may succeed.
    pub may_be_from_edit: bool,
}

impl Failure {
    /// An empty hint is no hint.
    pub fn new(message: impl Into<String>, hint: impl Into<String>) -> Self {
        let hint = Some(hint.into()).filter(|hint| !hint.is_empty());
        Self { message: message.into(), hint, is_misuse: false, may_be_from_edit: false }
    }

    pub fn misuse(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { is_misuse: true, ..Self::new(message, hint) }
    }

    pub fn internal(cause: impl std::fmt::Display) -> Self {
        Self::new(format!("internal error: {cause}"), "this is a bug in Podwright; please report it")
    }

    /// A file of a snapshot cannot be read.
    pub(crate) fn unreadable(path: &Path, error: io::Error) -> Self {
        let may_be_from_edit = error.kind() != io::ErrorKind::PermissionDenied;
        Self { may_be_from_edit, ..Self::io("read", path, error, "make it readable, or leave it out with `exclude`") }
    }

    fn io(action: &str, path: &Path, error: io::Error, hint: &str) -> Self {
        // A reader may have wrapped a failure of its own, which names the right file.
        error.downcast::<Self>().unwrap_or_else(|error| {
            let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
            let hint = if is_full { "free some space; `podwright gc` trims the cache" } else { hint };
            Self::new(format!("cannot {action} {}: {error}", path.display()), hint)
        })
    }
}

/// Names the file in an I/O error.
pub trait At<T> {
    /// `action` completes "cannot ... PATH".
    fn at(self, action: &str, path: &Path) -> Result<T, Failure>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, action: &str, path: &Path) -> Result<T, Failure> {
        let hint = "check the path and its permissions; if it is in the cache, --cache-dir chooses another place";
        self.map_err(|error| Failure::io(action, path, error, hint))
    }
}

/// Runs blocking work on a thread of its own, so that other stages go on.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(work).await.map_err(Failure::internal)?
}
