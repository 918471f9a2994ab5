//! The kinds of `volumes` that mean something on a cluster without Kubernetes.

use std::path::{Path, PathBuf};

use serde_json::Value;

pub(crate) struct Volume {
    pub target: PathBuf,
    /// `None` for an empty folder.
    pub source: Option<PathBuf>,
    pub creates_source: bool,
    pub is_read_only: bool,
}

impl Volume {
    /// `None` for any kind but `hostPath` and `emptyDir`.
    pub(crate) fn of(volume: &Value) -> Option<Self> {
        let mut source = None;
        if volume.get("emptyDir").is_none() {
            let path = Path::new(volume["hostPath"]["path"].as_str()?);
            source = Some(volume["subPath"].as_str().map_or_else(|| path.to_owned(), |inner| path.join(inner)));
        }
        Some(Self {
            target: volume["mountPath"].as_str()?.into(),
            source,
            creates_source: volume["hostPath"]["type"] == "DirectoryOrCreate",
            is_read_only: volume["readOnly"] == true,
        })
    }

    /// Whether a rank has it even with no container.
    pub(crate) fn is_in_place(&self) -> bool {
        self.source.as_ref().map_or(self.target == Path::new("/dev/shm"), |source| *source == self.target)
    }
}
