//! A local Python project, as its `pyproject.toml` describes it. A file that cannot be parsed reads as empty: uv says
//! better what is wrong with it.

use std::fs;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::package_name;
use super::requirements::local_path;

pub(super) const PYPROJECT: &str = "pyproject.toml";
/// The files that make a folder a project.
pub(super) const PROJECT_FILES: [&str; 3] = [PYPROJECT, "setup.py", "setup.cfg"];
pub(super) const POETRY_BUILD_SYSTEM: &str =
    "[build-system]\nrequires = ['poetry-core']\nbuild-backend = 'poetry.core.masonry.api'\n";

#[derive(Clone)]
pub(super) struct Project {
    pub folder: PathBuf,
    pub table: Table,
}

pub(super) fn read_toml(file: &Path) -> Table {
    fs::read_to_string(file).ok().and_then(|text| text.parse().ok()).unwrap_or_default()
}

/// The value under a dotted key.
pub(super) fn value_at<'a>(table: &'a Table, dotted_key: &str) -> Option<&'a Value> {
    match dotted_key.split_once('.') {
        Some((first, rest)) => value_at(table.get(first)?.as_table()?, rest),
        None => table.get(dotted_key),
    }
}

pub(super) fn text_at<'a>(table: &'a Table, dotted_key: &str) -> Option<&'a str> {
    value_at(table, dotted_key)?.as_str()
}

/// The items of an array, or a single value as one item.
pub(super) fn items(value: Option<&Value>) -> &[Value] {
    match value {
        Some(Value::Array(items)) => items,
        Some(single) => std::slice::from_ref(single),
        None => &[],
    }
}

fn texts(value: Option<&Value>) -> impl Iterator<Item = &str> {
    items(value).iter().filter_map(Value::as_str)
}

fn table_values(value: Option<&Value>) -> impl Iterator<Item = &Value> {
    value.and_then(Value::as_table).into_iter().flat_map(Table::values)
}

/// The folders of wheels that uv's settings name by a relative path.
pub(super) fn wheel_folders(settings: &Table) -> Vec<PathBuf> {
    let mut locations: Vec<&str> = texts(settings.get("find-links")).collect();
    locations.extend(texts(value_at(settings, "pip.find-links")));
    for index in items(settings.get("index")) {
        locations.extend(index.get("url").and_then(Value::as_str));
    }
    locations.into_iter().filter_map(local_path).filter(|path| path.is_relative()).collect()
}

impl Project {
    pub(super) fn read(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), table: read_toml(&folder.join(PYPROJECT)) }
    }

    pub(super) fn get(&self, dotted_key: &str) -> Option<&Value> {
        value_at(&self.table, dotted_key)
    }

    pub(super) fn has(&self, dotted_key: &str) -> bool {
        self.get(dotted_key).is_some()
    }

    pub(super) fn has_setup_py(&self) -> bool {
        self.folder.join("setup.py").exists()
    }

    pub(super) fn name(&self) -> Option<String> {
        text_at(&self.table, "project.name").or(text_at(&self.table, "tool.poetry.name")).map(package_name)
    }

    /// Whether it is installed itself, and not only its dependencies.
    pub(super) fn is_package(&self) -> bool {
        if let Some(stated) = self.get("tool.uv.package").or(self.get("tool.poetry.package-mode")) {
            return stated.as_bool() == Some(true);
        }
        self.has("build-system") || self.has_setup_py() || self.needs_poetrys_backend()
    }

    /// Poetry builds a project that names no backend, where other tools would use setuptools.
    pub(super) fn needs_poetrys_backend(&self) -> bool {
        self.has("tool.poetry") && self.name().is_some() && !self.has("build-system") && !self.has_setup_py()
    }

    /// Whether only its build backend can tell its dependencies.
    pub(super) fn has_dynamic_dependencies(&self) -> bool {
        if self.has("project") {
            texts(self.get("project.dynamic")).any(|field| field.ends_with("dependencies"))
        } else {
            self.has("build-system") || self.has("tool.poetry") || self.has_setup_py()
        }
    }

    pub(super) fn has_dynamic_metadata(&self) -> bool {
        self.has_dynamic_dependencies() || !items(self.get("project.dynamic")).is_empty()
    }

    /// Whether its build may compute something, and so read files that no setting names.
    pub(super) fn has_dynamic_build(&self) -> bool {
        self.has_dynamic_metadata() || self.has_setup_py()
    }

    /// The projects, wheels and source archives that it depends on by a path, as written.
    pub(super) fn path_dependencies(&self) -> Vec<PathBuf> {
        let mut tables = vec![self.get("tool.uv.sources"), self.get("tool.poetry.dependencies")];
        tables.extend(table_values(self.get("tool.poetry.group")).map(|group| group.get("dependencies")));
        let mut paths = Vec::new();
        for dependency in tables.into_iter().flat_map(table_values) {
            for alternative in items(Some(dependency)) {
                paths.extend(alternative.get("path").and_then(Value::as_str).map(PathBuf::from));
            }
        }

        let mut lists = vec![self.get("project.dependencies")];
        lists.extend(table_values(self.get("project.optional-dependencies")).map(Some));
        lists.extend(table_values(self.get("dependency-groups")).map(Some));
        for requirement in lists.into_iter().flat_map(texts) {
            let requirement = requirement.split(';').next().unwrap_or(requirement);
            if let Some((_name, location)) = requirement.split_once('@') {
                paths.extend(local_path(location.trim()));
            }
        }
        paths
    }

    /// What an editable install copies: the README, the licences and uv's data folders. Relative to its folder.
    pub(super) fn copied_files(&self) -> Vec<PathBuf> {
        let mut patterns = vec!["README*", "LICEN[CS]E*"];
        for key in ["project.readme", "project.readme.file", "project.license.file", "project.license-files"] {
            patterns.extend(texts(self.get(key)));
        }
        patterns.extend(table_values(self.get("tool.uv.build-backend.data")).filter_map(Value::as_str));
        patterns.into_iter().flat_map(|pattern| self.matching(pattern)).collect()
    }

    pub(super) fn is_workspace_root(&self) -> bool {
        self.has("tool.uv.workspace")
    }

    /// The members of the uv workspace that it is the root of, relative to its folder.
    pub(super) fn members(&self) -> Vec<PathBuf> {
        let listed =
            |key: &str| -> Vec<PathBuf> { texts(self.get(key)).flat_map(|glob| self.matching(glob)).collect() };
        let excluded = listed("tool.uv.workspace.exclude");
        let mut members = listed("tool.uv.workspace.members");
        members.retain(|member| !excluded.contains(member) && self.folder.join(member).join(PYPROJECT).exists());
        members
    }

    /// The root of the uv workspace that it is a member of. As in uv, the search ends at the first project above.
    pub(super) fn workspace_root(&self) -> Option<Self> {
        if self.is_workspace_root() {
            return None;
        }
        for folder in self.folder.ancestors().skip(1) {
            let above = Self::read(folder);
            if above.is_workspace_root() {
                let is_member = above.members().iter().any(|member| folder.join(member) == self.folder);
                return Some(above).filter(|_| is_member);
            }
            if above.has("project") {
                break;
            }
        }
        None
    }

    fn matching(&self, pattern: &str) -> Vec<PathBuf> {
        let folder = glob::Pattern::escape(&self.folder.to_string_lossy());
        let pattern = format!("{folder}/{}", pattern.trim_start_matches("./").trim_end_matches('/'));
        let found = glob::glob(&pattern).into_iter().flatten().flatten();
        found.filter_map(|path| Some(path.strip_prefix(&self.folder).ok()?.to_owned())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn project(text: &str) -> Project {
        Project { folder: "/nowhere".into(), table: text.parse().unwrap() }
    }

    #[test]
    fn a_project_is_a_package_if_it_has_a_build_system_unless_it_says_otherwise() {
        assert!(project("[build-system]").is_package());
        assert!(project("tool.uv.package = true").is_package());
        assert!(!project("[project]").is_package());
        assert!(!project("tool.uv.package = false\n[build-system]").is_package());
        assert!(!project("tool.poetry.package-mode = false\n[build-system]").is_package());
    }

    #[test]
    fn a_dynamic_version_does_not_make_the_dependencies_dynamic() {
        let versioned = project("project.dynamic = ['version']");
        assert!(versioned.has_dynamic_metadata() && !versioned.has_dynamic_dependencies());
        assert!(project("project.dynamic = ['optional-dependencies']").has_dynamic_dependencies());
        assert!(!project("[tool.ruff]").has_dynamic_dependencies());
    }

    #[test]
    fn path_dependencies_are_found_in_every_table_that_may_hold_them() {
        let text = "project.dependencies = ['a @ {root:uri}/a', 'b @ git+ssh://git@host.test/b', 'c']\n\
            tool.uv.sources = {d = {path = 'd'}, e = [{path = 'e'}, {index = 'cpu'}]}\n\
            tool.poetry.group.train.dependencies.f = {path = '../f'}";
        assert_eq!(project(text).path_dependencies(), ["d", "e", "../f", "./a"].map(PathBuf::from));
    }
}
