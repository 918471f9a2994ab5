//! Decides how much of the last build in a work folder Cargo may reuse.
//!
//! Build scripts and macros read files that Cargo is not told of. So when anything but the contents of Rust files
//! changes, the copy of the sources is deleted. Its new files get new mtimes, and Cargo compiles the local packages again.

use std::fs;
use std::path::{Path, PathBuf};

use podwright_engine::{At, Digest, Failure, Hasher};

use crate::builders::sources::Sources;

/// A file in the work folder that says what the last build saw. It is absent while Cargo runs, so that a build which
/// was killed is not trusted either.
pub(super) struct LastBuildMarker {
    path: PathBuf,
    text: String,
}

impl LastBuildMarker {
    /// Call this before the sources are copied.
    pub(super) fn begin_build(work: &Path, sources: &Sources) -> Result<Self, Failure> {
        let marker = Self { path: work.join("other-files"), text: digest_without_rust_code(sources).to_string() };
        let (copy, _) = sources.copy_root(work);
        if fs::read_to_string(&marker.path).ok().as_ref() != Some(&marker.text) && copy.exists() {
            fs::remove_dir_all(&copy).at("remove", &copy)?;
        }
        _ = fs::remove_file(&marker.path);
        Ok(marker)
    }

    /// Call this when Cargo has ended, whether or not it succeeded.
    pub(super) fn end_build(self) -> Result<(), Failure> {
        fs::write(&self.path, self.text).at("write", &self.path)
    }
}

fn digest_without_rust_code(sources: &Sources) -> Digest {
    let mut hasher = Hasher::default();
    for entry in sources.entries() {
        if entry.path.extension().is_some_and(|extension| extension == "rs") {
            hasher.field(entry.path.as_os_str().as_encoded_bytes());
        } else {
            entry.hash_into(&mut hasher);
        }
    }
    hasher.finish()
}
