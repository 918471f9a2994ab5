//! What a rank's image is built on.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Base {
    /// A reference, `scratch`, `oci:DIR` or `docker-archive:FILE`.
    Named(String),
    Steps(Steps),
    Dockerfile(Dockerfile),
}

/// Commands that a container engine runs on a named base.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Steps {
    pub from: String,
    pub apt: Vec<String>,
    pub run: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Dockerfile {
    /// The file's path as the workflow gives it.
    pub name: String,
    /// Absolute and free of links, as is `context`.
    pub path: PathBuf,
    pub context: PathBuf,
    pub target: Option<String>,
    pub args: BTreeMap<String, String>,
}

impl Default for Base {
    fn default() -> Self {
        Self::Named(String::new())
    }
}

impl fmt::Display for Base {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => write!(out, "{name}"),
            Self::Steps(steps) => write!(out, "{} with steps", steps.from),
            Self::Dockerfile(Dockerfile { name, target: Some(target), .. }) => write!(out, "{name} ({target})"),
            Self::Dockerfile(dockerfile) => write!(out, "{}", dockerfile.name),
        }
    }
}
