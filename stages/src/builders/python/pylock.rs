//! A `pylock.toml` (PEP 751). It names each package's files, so installing from it searches no index.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

use pep508_rs::{MarkerEnvironment, MarkerTree};
use podwright_engine::{At, Failure};
use tempfile::NamedTempFile;
use toml::{Table, Value};

use super::package_name;
use super::pyproject::{items, text_at, value_at};

#[derive(Clone)]
pub(super) struct Pylock {
    /// All but the packages.
    header: Table,
    pub packages: Vec<Package>,
}

#[derive(Clone)]
pub(super) struct Package(Table);

impl From<Table> for Pylock {
    fn from(mut header: Table) -> Self {
        // uv would compare this with the Python that it runs with, not with the base's.
        header.remove("requires-python");
        let listed = header.remove("packages");
        let packages = items(listed.as_ref()).iter().filter_map(Value::as_table).cloned().map(Package).collect();
        Self { header, packages }
    }
}

impl Pylock {
    pub(super) fn parse(text: &str) -> Result<Self, Failure> {
        let table: Table = text
            .parse()
            .map_err(|error| Failure::new(format!("a pylock.toml is not valid: {error}"), "write it again with uv"))?;
        Ok(table.into())
    }

    pub(super) fn of(packages: Vec<Package>) -> Self {
        let mut header = Table::new();
        header.insert("lock-version".to_owned(), "1.0".into());
        header.insert("created-by".to_owned(), "podwright".into());
        Self { header, packages }
    }

    /// Drops the packages that are for other systems.
    pub(super) fn keep_those_for(&mut self, system: &MarkerEnvironment) {
        self.packages.retain(|package| {
            let marker = text_at(&package.0, "marker").and_then(|text| text.parse::<MarkerTree>().ok());
            // A marker of a newer kind is left to uv.
            marker.is_none_or(|marker| marker.evaluate(system, &[]))
        });
    }

    pub(super) fn find(&self, name: &str) -> Option<&Package> {
        self.packages.iter().find(|package| package.name() == name)
    }

    /// The folders and files that it names by a path.
    pub(super) fn local_paths(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for package in &self.packages {
            for kind in ["directory", "archive", "sdist", "wheels"] {
                for file in items(package.0.get(kind)) {
                    paths.extend(file.get("path").and_then(Value::as_str).map(PathBuf::from));
                }
            }
        }
        paths
    }

    pub(super) fn text(&self) -> String {
        let mut table = self.header.clone();
        let packages = self.packages.iter().map(|package| Value::Table(package.0.clone())).collect();
        table.insert("packages".to_owned(), Value::Array(packages));
        table.to_string()
    }

    /// Its relative paths start at `folder`. The file is temporary because its URLs may hold logins.
    pub(super) fn write_in(&self, folder: &Path) -> Result<NamedTempFile, Failure> {
        let mut file =
            tempfile::Builder::new().prefix("pylock.").suffix(".toml").tempfile_in(folder).at("write to", folder)?;
        file.write_all(self.text().as_bytes()).at("write to", folder)?;
        Ok(file)
    }
}

impl Package {
    pub(super) fn local(name: &str, folder: &Path, is_editable: bool) -> Self {
        let mut directory = Table::new();
        directory.insert("path".to_owned(), folder.to_string_lossy().as_ref().into());
        directory.insert("editable".to_owned(), is_editable.into());
        let mut table = Table::new();
        table.insert("name".to_owned(), name.into());
        table.insert("directory".to_owned(), directory.into());
        Self(table)
    }

    pub(super) fn name(&self) -> String {
        package_name(text_at(&self.0, "name").unwrap_or_default())
    }

    pub(super) fn version(&self) -> Option<&str> {
        text_at(&self.0, "version")
    }

    /// The folder of a local project.
    pub(super) fn directory(&self) -> Option<&Path> {
        text_at(&self.0, "directory.path").map(Path::new)
    }

    pub(super) fn is_editable(&self) -> bool {
        value_at(&self.0, "directory.editable").and_then(Value::as_bool) == Some(true)
    }

    pub(super) fn is_from_index(&self) -> bool {
        self.0.contains_key("wheels") || self.0.contains_key("sdist")
    }

    /// Whether uv may build it from source.
    pub(super) fn has_source(&self) -> bool {
        let archive = text_at(&self.0, "archive.url").or(text_at(&self.0, "archive.path"));
        let is_source_archive = archive.is_some_and(|location| !location.contains(".whl"));
        is_source_archive || self.0.contains_key("sdist") || self.0.contains_key("vcs")
    }

    /// The package with its wheels alone, if it has any.
    pub(super) fn only_wheels(&self) -> Option<Self> {
        let mut table = self.0.clone();
        table.remove("sdist");
        Some(Self(table)).filter(|_| !items(self.0.get("wheels")).is_empty())
    }

    /// Drops the files whose hashes are not among these, each `ALGORITHM:HEX`. Returns whether any is left.
    pub(super) fn keep_files_with(&mut self, hashes: &BTreeSet<String>) -> bool {
        let is_allowed = |file: &Value| {
            let mut own = file.get("hashes").and_then(Value::as_table).into_iter().flatten();
            own.any(|(algorithm, hex)| hashes.contains(&format!("{algorithm}:{}", hex.as_str().unwrap_or_default())))
        };
        if let Some(Value::Array(wheels)) = self.0.get_mut("wheels") {
            wheels.retain(is_allowed);
        }
        self.0.retain(|kind, file| !matches!(kind, "sdist" | "archive") || is_allowed(file));
        ["wheels", "sdist", "archive"].iter().any(|kind| !items(self.0.get(*kind)).is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOCK: &str = "requires-python = '>=3.12'\n[[packages]]\nname = 'Tool'\n\
        sdist = {url = 'a.tar.gz', hashes = {sha256 = 'aa'}}\nwheels = [{url = 'b.whl', hashes = {sha256 = 'bb'}}]";

    #[test]
    fn files_with_other_hashes_are_dropped() {
        let mut lock = Pylock::parse(LOCK).unwrap();
        assert!(lock.packages[0].keep_files_with(&["sha256:bb".to_owned()].into()));
        assert!(!lock.packages[0].has_source() && lock.text().contains("b.whl"));
        assert!(!lock.packages[0].keep_files_with(&["sha256:aa".to_owned()].into()));
    }

    #[test]
    fn the_python_requirement_is_not_passed_on() {
        assert!(!Pylock::parse(LOCK).unwrap().text().contains("requires-python"));
    }
}
