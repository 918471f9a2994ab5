//! What a pass under `dev` has beside an ordinary one: it notes what it reads, and remembers a little for the next.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use podwright_engine::Tree;

pub(crate) struct DevPass {
    pub memory: Arc<DevMemory>,
    /// Whether the results are for new ranks. Otherwise they are only compared with what warm ranks have.
    pub is_for_launch: bool,
    pub inputs: Mutex<Inputs>,
}

#[derive(Default)]
pub(crate) struct DevMemory {
    /// The warnings and notes that have been shown.
    pub said: Mutex<HashSet<String>>,
    /// What each tag named at first. A tag that moves must not cost a gang its places.
    pub base_digests: Mutex<HashMap<String, podwright_oci::Digest>>,
}

/// The user's files that a pass depends on. Paths are absolute.
#[derive(Default)]
pub(crate) struct Inputs {
    /// Trees whose files may ship as they are.
    pub shipped: Vec<Arc<Tree>>,
    /// Trees that a builder or a Dockerfile reads.
    pub built_from: Vec<Arc<Tree>>,
    /// Single files that something reads. They need not exist.
    pub files: Vec<PathBuf>,
    /// Folders that are in no tree, but where a new file would be.
    pub folders: Vec<PathBuf>,
}
