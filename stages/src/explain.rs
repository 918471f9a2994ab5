//! Words for failures and warnings.

use podwright_engine::Failure;

/// Turns another crate's error into a stage's failure.
pub trait Explain<T> {
    fn explained(self) -> Result<T, Failure>;
}

impl<T> Explain<T> for Result<T, podwright_oci::Error> {
    fn explained(self) -> Result<T, Failure> {
        self.map_err(|error| Failure::new(error.message, error.hint))
    }
}

impl<T> Explain<T> for Result<T, podwright_launch::Error> {
    fn explained(self) -> Result<T, Failure> {
        self.map_err(|error| Failure { is_misuse: error.is_misuse(), ..Failure::new(error.message, error.hint) })
    }
}

/// The first few, and how many more.
pub(crate) fn some_of(names: &[impl AsRef<str>]) -> String {
    const SHOWN: usize = 8;
    let shown = names.iter().take(SHOWN).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

/// A path for a message. A name with control characters is quoted, so that it cannot disturb the terminal.
pub(crate) fn path_text(path: &std::path::Path) -> String {
    let text = path.to_string_lossy();
    if text.contains(char::is_control) { format!("{text:?}") } else { text.into_owned() }
}
