//! Finds the local packages that a Cargo build reads, from their manifests.
//!
//! Path dependencies are keyed whole. Of a Cargo workspace's other members only the manifests are, with empty files for
//! their targets, so that editing one program does not rebuild its neighbour.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use podwright_engine::Failure;
use toml::{Table, Value};

use super::config::read_toml;
use crate::builders::cached::WorkspaceBuild;
use crate::builders::sources::Sources;

const MANIFEST: &str = "Cargo.toml";
const NOT_SOURCES: [&str; 2] = ["target", ".cargo"];

struct Search<'a> {
    build: &'a WorkspaceBuild,
    sources: Sources,
    /// The packages found so far, and whether each is compiled.
    visited: BTreeMap<PathBuf, bool>,
}

/// The sources, and whether there is a lock file.
pub(super) fn find(build: &WorkspaceBuild, package: Option<&str>) -> Result<(Sources, bool), Failure> {
    let home = &build.workspace.path;
    let mut search = Search { build, sources: Sources::of_workspace(build, &NOT_SOURCES)?, visited: BTreeMap::new() };
    let manifest = read_toml(&home.join(MANIFEST))?;
    let (root, root_manifest) = search.workspace_of(home, &manifest)?.unwrap_or((home.clone(), manifest));
    search.visit(home, true)?;

    let patterns = texts(root_manifest.get("workspace").and_then(|workspace| workspace.get("members")));
    let mut members = vec![root.clone()];
    for pattern in patterns {
        let found = glob::glob(&format!("{}/{pattern}", glob::Pattern::escape(&root.to_string_lossy())));
        let found = found.into_iter().flatten().flatten().filter(|folder| folder.join(MANIFEST).exists());
        members.extend(found.map(|folder| search.sources.join(&root, folder.strip_prefix(&root).unwrap_or(&folder))));
    }
    for member in members {
        let name = read_toml(&member.join(MANIFEST))?
            .get("package")
            .and_then(|package| Some(package.get("name")?.as_str()?.to_owned()));
        search.visit(&member, package.map_or(root == *home, |package| name.as_deref() == Some(package)))?;
    }
    let patches = tables(root_manifest.get("patch"))
        .flat_map(Table::values)
        .chain(root_manifest.get("replace").and_then(Value::as_table).into_iter().flat_map(Table::values));
    patches.into_iter().try_for_each(|patch| search.follow(&root, patch, true))?;

    let lock = root.join("Cargo.lock");
    search.sources.add_path(build, &lock)?;
    Ok((search.sources, lock.exists()))
}

fn texts(list: Option<&Value>) -> impl Iterator<Item = &str> {
    list.and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}

fn tables(table: Option<&Value>) -> impl Iterator<Item = &Table> {
    table.and_then(Value::as_table).into_iter().flat_map(Table::values).filter_map(Value::as_table)
}

impl Search<'_> {
    /// The root of the Cargo workspace that a package belongs to. Its manifest is added to the sources.
    fn workspace_of(&mut self, folder: &Path, manifest: &Table) -> Result<Option<(PathBuf, Table)>, Failure> {
        let named = manifest.get("package").and_then(|package| package.get("workspace")?.as_str());
        let candidates: Vec<PathBuf> = match named {
            Some(path) => vec![self.sources.join(folder, Path::new(path))],
            None => folder.ancestors().map(Path::to_owned).collect(),
        };
        for root in candidates.into_iter().filter(|root| root.join(MANIFEST).exists()) {
            let manifest = read_toml(&root.join(MANIFEST))?;
            let Some(workspace) = manifest.get("workspace") else { continue };
            let lists = |key: &str| texts(workspace.get(key)).any(|path| folder.starts_with(root.join(path)));
            if root == folder || !lists("exclude") || lists("members") {
                self.sources.add_path(self.build, &root.join(MANIFEST))?;
                return Ok(Some((root, manifest)));
            }
        }
        Ok(None)
    }

    fn follow(&mut self, from: &Path, dependency: &Value, is_compiled: bool) -> Result<(), Failure> {
        let Some(path) = dependency.get("path").and_then(Value::as_str).map(Path::new) else { return Ok(()) };
        if path.is_absolute() {
            let message = format!(
                "{} names the absolute path {}, whose changes Podwright would not see",
                from.join(MANIFEST).display(),
                path.display()
            );
            return Err(Failure::misuse(message, "make the path relative"));
        }
        let folder = self.sources.join(from, path);
        // Cargo says best what is wrong with a dependency that is not there.
        if folder.join(MANIFEST).exists() { self.visit(&folder, is_compiled) } else { Ok(()) }
    }

    fn visit(&mut self, folder: &Path, is_compiled: bool) -> Result<(), Failure> {
        if self.visited.get(folder).is_some_and(|was_compiled| *was_compiled || !is_compiled) {
            return Ok(());
        }
        let was_stubbed = self.visited.insert(folder.to_owned(), is_compiled).is_some();
        let manifest = read_toml(&folder.join(MANIFEST))?;
        let is_covered =
            folder.starts_with(&self.build.workspace.path) && !was_stubbed && self.sources.has(&folder.join(MANIFEST));
        if is_compiled && !is_covered && manifest.contains_key("package") {
            self.sources.add_folder(self.build, folder, &NOT_SOURCES)?;
        } else if !is_covered {
            self.add_stubs(folder, &manifest);
        }
        self.sources.add_path(self.build, &folder.join(MANIFEST))?;

        let workspace = self.workspace_of(folder, &manifest)?;
        for section in tables(manifest.get("target")).chain([&manifest]) {
            for (kind, list) in section.iter().filter(|(kind, _)| kind.ends_with("dependencies")) {
                let is_compiled = is_compiled && !kind.starts_with("dev");
                for (name, dependency) in list.as_table().into_iter().flatten() {
                    let inherited = workspace.as_ref().filter(|_| dependency.get("workspace").is_some());
                    match inherited.and_then(|(root, manifest)| {
                        Some((root, manifest.get("workspace")?.get("dependencies")?.get(name)?))
                    }) {
                        Some((root, dependency)) => self.follow(root, dependency, is_compiled)?,
                        None => self.follow(folder, dependency, is_compiled)?,
                    }
                }
            }
        }
        Ok(())
    }

    /// Cargo refuses a manifest whose targets have no files.
    fn add_stubs(&mut self, folder: &Path, manifest: &Table) {
        let mut paths = vec!["src/lib.rs".to_owned(), "src/main.rs".to_owned()];
        paths.extend(manifest.get("lib").and_then(|lib| lib.get("path")?.as_str()).map(str::to_owned));
        for (kind, place) in [("bin", "src/bin"), ("example", "examples"), ("test", "tests"), ("bench", "benches")] {
            for target in manifest.get(kind).and_then(Value::as_array).into_iter().flatten() {
                let name = target.get("name").and_then(Value::as_str).unwrap_or_default();
                paths.extend([format!("{place}/{name}.rs"), format!("{place}/{name}/main.rs")]);
                paths.extend(target.get("path").and_then(Value::as_str).map(str::to_owned));
            }
        }
        let mut unnamed: Vec<PathBuf> =
            folder.join("src/bin").read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        unnamed.sort();
        let unnamed = unnamed.into_iter().map(|path| if path.is_dir() { path.join("main.rs") } else { path });
        let named: Vec<PathBuf> = paths.iter().map(|path| self.sources.join(folder, Path::new(path))).collect();
        named.into_iter().chain(unnamed).filter(|path| path.is_file()).for_each(|path| self.sources.add_stub(path));
    }
}
