//! What a build learnt while it resolved. It is a file among the packages, so a cached or shared build has it too.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use podwright_engine::{At, Failure, Tree};
use serde::{Deserialize, Serialize};

const FILE: &str = "podwright.json";

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Notes {
    /// The local projects to install.
    pub projects: Vec<NeededProject>,
    /// The version of each provided package that the lock or the requirements ask for. It is `None` where they refuse
    /// the base's version and no index has another.
    pub wanted_versions: BTreeMap<String, Option<String>>,
    /// The Python that the projects were chosen for.
    pub python: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct NeededProject {
    /// Unknown for a `setup.py`, until it is built.
    pub name: Option<String>,
    /// Relative to the workspace.
    pub folder: PathBuf,
    pub is_editable: bool,
}

impl Notes {
    pub(super) fn text(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub(super) fn write_in(&self, packages: &Path) -> Result<(), Failure> {
        if self.projects.is_empty() && self.wanted_versions.is_empty() {
            return Ok(());
        }
        let file = packages.join(FILE);
        fs::write(&file, self.text()).at("write", &file)
    }

    pub(super) fn read(packages: &Tree) -> Result<Self, Failure> {
        if packages.find(Path::new(FILE)).is_none() {
            return Ok(Self::default());
        }
        let file = packages.root().join(FILE);
        fs::read(&file).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)).at("load", &file)
    }
}
