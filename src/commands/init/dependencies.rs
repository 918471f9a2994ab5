//! Reads which packages a Python project asks for, well enough to choose a base. What cannot be read is passed over:
//! the builder reports it later.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use pep508_rs::pep440_rs::{Version, VersionSpecifiers};
use pep508_rs::{PackageName, Requirement, VersionOrUrl};
use toml::{Table, Value};

/// How deep `-r` lines are followed, which also ends a loop of them.
const DEEPEST_INCLUDE: usize = 4;

/// Names are normalised.
#[derive(Default)]
pub(super) struct Dependencies {
    direct: BTreeMap<String, VersionSpecifiers>,
    /// Also the indirect ones. A package has several versions if they differ between platforms.
    locked: BTreeMap<String, Vec<Version>>,
}

/// Empty if there is no such file. Dropping NULs and the byte order mark makes ASCII text in UTF-16 readable.
pub(super) fn read_text(path: &Path) -> String {
    let bytes = fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(&bytes).replace(['\0', '\u{feff}', char::REPLACEMENT_CHARACTER], "")
}

/// A TOML file, which is empty if it cannot be read.
pub(super) struct Document(Value);

impl Document {
    pub(super) fn read(path: &Path) -> Self {
        Self(read_text(path).parse::<Table>().unwrap_or_default().into())
    }

    /// `path` is keys joined by dots.
    pub(super) fn get(&self, path: &str) -> Option<&Value> {
        path.split('.').try_fold(&self.0, |value, key| value.get(key))
    }

    pub(super) fn has(&self, path: &str) -> bool {
        self.get(path).is_some()
    }

    pub(super) fn text(&self, path: &str) -> Option<&str> {
        self.get(path)?.as_str()
    }

    pub(super) fn texts(&self, path: &str) -> impl Iterator<Item = &str> {
        items(self.get(path)).filter_map(Value::as_str)
    }

    pub(super) fn entries(&self, path: &str) -> impl Iterator<Item = (&String, &Value)> {
        self.get(path).and_then(Value::as_table).into_iter().flatten()
    }
}

fn items(list: Option<&Value>) -> impl Iterator<Item = &Value> {
    list.and_then(Value::as_array).into_iter().flatten()
}

fn name_in(package: &Value) -> Option<String> {
    normalised(package.get("name")?.as_str()?)
}

pub(super) fn normalised(name: &str) -> Option<String> {
    Some(name.parse::<PackageName>().ok()?.to_string())
}

impl Dependencies {
    pub(super) fn names_directly(&self, name: &str) -> bool {
        self.direct.contains_key(name)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.names_directly(name) || self.locked.contains_key(name)
    }

    /// Whether the project would take this release. `2.5.1+cpu` counts as 2.5.1.
    pub(super) fn allows(&self, name: &str, release: &str) -> bool {
        let Ok(release) = release.parse::<Version>() else { return false };
        if let Some(versions) = self.locked.get(name) {
            return versions.iter().any(|version| version.clone().without_local() == release);
        }
        let mut specifiers = self.direct.get(name).into_iter().flat_map(|specifiers| specifiers.iter());
        specifiers.all(|specifier| match specifier.version() {
            pinned if pinned.is_local() => pinned.clone().without_local() == release,
            _ => specifier.contains(&release),
        })
    }

    pub(super) fn add_requirement(&mut self, text: &str) {
        let Ok(requirement) = text.trim().parse::<Requirement>() else { return };
        let specifiers = match requirement.version_or_url {
            Some(VersionOrUrl::VersionSpecifier(specifiers)) => specifiers,
            _ => VersionSpecifiers::empty(),
        };
        // A later mention with no version must not erase a pin.
        let known = self.direct.entry(requirement.name.to_string()).or_insert_with(VersionSpecifiers::empty);
        if known.is_empty() {
            *known = specifiers;
        }
    }

    pub(super) fn add_requirements_file(&mut self, path: &Path) {
        self.add_requirements_at_depth(path, 0);
    }

    fn add_requirements_at_depth(&mut self, path: &Path, depth: usize) {
        for line in read_text(path).lines() {
            let line = line.split(['#', '\\']).next().unwrap_or_default().trim();
            match line.strip_prefix("-r").or(line.strip_prefix("--requirement")) {
                Some(included) if depth < DEEPEST_INCLUDE => {
                    let included = included.trim_start_matches([' ', '=']);
                    self.add_requirements_at_depth(&path.with_file_name(included), depth + 1);
                }
                _ => self.add_requirement(line.split(" --").next().unwrap_or_default()),
            }
        }
    }

    pub(super) fn add_pyproject(&mut self, pyproject: &Document) {
        for requirement in pyproject.texts("project.dependencies") {
            self.add_requirement(requirement);
        }
        for (name, value) in pyproject.entries("tool.poetry.dependencies") {
            let constraint = value.get("version").unwrap_or(value).as_str().unwrap_or_default();
            self.add_requirement(&format!("{name}{}", from_poetry(constraint)));
        }
    }

    /// setup.py is a program, so its quoted texts stand in for its requirements.
    pub(super) fn add_setup_py(&mut self, path: &Path) {
        for quoted in read_text(path).split(['"', '\'']) {
            self.add_requirement(quoted);
        }
    }

    /// Adds what `project` needs at run time. The lock also holds development groups and other members.
    pub(super) fn add_uv_lock(&mut self, lock: &Document, project: &str) {
        let mut unvisited = vec![project.to_owned()];
        while let Some(name) = unvisited.pop() {
            if self.locked.contains_key(&name) {
                continue;
            }
            for package in items(lock.get("package")).filter(|package| name_in(package).as_ref() == Some(&name)) {
                self.add_locked(name.clone(), package);
                unvisited.extend(items(package.get("dependencies")).filter_map(name_in));
            }
        }
    }

    pub(super) fn add_poetry_lock(&mut self, lock: &Document) {
        for package in items(lock.get("package")) {
            // Older locks do not say which groups a package is in.
            let groups = package.get("groups");
            let is_main = groups.is_none() || items(groups).any(|group| group.as_str() == Some("main"));
            if let Some(name) = name_in(package).filter(|_| is_main) {
                self.add_locked(name, package);
            }
        }
    }

    fn add_locked(&mut self, name: String, package: &Value) {
        let version = package.get("version").and_then(Value::as_str).and_then(|text| text.parse::<Version>().ok());
        self.locked.entry(name).or_default().extend(version);
    }
}

/// A Poetry constraint as PEP 440 specifiers. Empty if any version will do, or if there are alternatives.
pub(super) fn from_poetry(constraint: &str) -> String {
    let constraint = constraint.trim();
    if constraint == "*" || constraint.contains('|') {
        return String::new();
    }
    let version = constraint.trim_start_matches(['^', '~']);
    let numbers: Vec<&str> = version.split('.').collect();
    let fixed_numbers = match constraint.chars().next() {
        Some('^') if numbers[0] != "0" => 1,
        Some('^' | '~') if !version.starts_with('=') => numbers.len().min(2),
        Some('0'..='9') => return format!("=={constraint}"),
        _ => return constraint.to_owned(),
    };
    format!(">={version},=={}.*", numbers[..fixed_numbers].join("."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn poetrys_constraints_become_specifiers() {
        for (poetry, expected) in [
            ("^2.1", ">=2.1,==2.*"),
            ("^0.20.1", ">=0.20.1,==0.20.*"),
            ("~3.11", ">=3.11,==3.11.*"),
            ("~=2.4", "~=2.4"),
            ("2.5.1", "==2.5.1"),
            (">=3.10,<3.12", ">=3.10,<3.12"),
            ("*", ""),
            ("", ""),
        ] {
            assert_eq!(from_poetry(poetry), expected);
        }
    }
}
