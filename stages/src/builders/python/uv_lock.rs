//! Reads from a `uv.lock` where its packages come from, which an export of it does not say.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use podwright_engine::Failure;
use toml::{Table, Value};

use crate::builders::cached::WorkspaceBuild;
use crate::builders::sources::Sources;

#[derive(Default)]
pub(super) struct UvLock {
    indexes: BTreeSet<String>,
    /// Packages that are source folders. They are code to ship, not wheels to install.
    pub folders: Vec<String>,
}

impl UvLock {
    /// Adds the local wheels and manifests that it names to `sources`. uv says best what is wrong with a damaged lock.
    pub(super) fn read(build: &WorkspaceBuild, sources: &mut Sources, file: &Path) -> Result<Self, Failure> {
        let table: Table = fs::read_to_string(file).ok().and_then(|text| text.parse().ok()).unwrap_or_default();
        let mut lock = Self::default();
        for package in table.get("package").and_then(Value::as_array).into_iter().flatten() {
            let source = package.get("source").and_then(Value::as_table).into_iter().flatten();
            for (kind, place) in source.filter_map(|(kind, place)| Some((kind.as_str(), place.as_str()?))) {
                lock.indexes.extend((kind == "registry").then(|| place.to_owned()));
                if place == "." || place.contains("://") || (kind == "registry" && place.starts_with('/')) {
                    continue;
                }
                if place.starts_with('/') {
                    let fault = format!("names the absolute path {place}, whose changes Podwright would not see");
                    return Err(Failure::misuse(format!("{} {fault}", file.display()), "make it relative"));
                }
                let path = sources.join(file.parent().unwrap_or(file), Path::new(place));
                match kind {
                    "registry" | "path" => sources.add_path(build, &path)?,
                    "editable" | "directory" | "virtual" => sources.add_path(build, &path.join("pyproject.toml"))?,
                    _ => {}
                }
                if matches!(kind, "editable" | "directory") {
                    lock.folders.extend(package.get("name").and_then(Value::as_str).map(str::to_owned));
                }
            }
        }
        Ok(lock)
    }

    /// For `uv pip install`. The lock's hashes keep out a namesake on another index.
    pub(super) fn index_options(&self) -> impl Iterator<Item = String> {
        let option = |index: &String| {
            format!("--{}={index}", if index.contains("://") { "extra-index-url" } else { "find-links" })
        };
        self.indexes.iter().map(option).chain(["--index-strategy=unsafe-first-match".to_owned()])
    }
}
