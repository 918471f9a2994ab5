//! Finds the local packages that a Cargo build reads, from their manifests.
//!
//! All files of a compiled package are in the key. Of the other members of its Cargo workspace only the manifests are,
//! with empty files for their targets, so that editing one program does not rebuild its neighbour.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use podwright_engine::Failure;
use toml::{Table, Value};

use super::config::{inner_tables, read_toml};
use crate::builders::cached::WorkspaceBuild;
use crate::builders::sources::Sources;

const MANIFEST: &str = "Cargo.toml";
const NOT_SOURCES: [&str; 2] = ["target", ".cargo"];

pub(super) struct LocalPackages {
    pub sources: Sources,
    pub has_lock: bool,
}

/// How much of a package Cargo reads. The later variant covers the earlier.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Use {
    ManifestOnly,
    Compiled,
}

/// The root of a Cargo workspace.
struct Root {
    folder: PathBuf,
    manifest: Table,
}

struct Search<'a> {
    build: &'a WorkspaceBuild,
    sources: Sources,
    /// By the package's folder.
    visited: BTreeMap<PathBuf, Use>,
}

/// `package` is the setting of that name.
pub(super) fn find(build: &WorkspaceBuild, package: Option<&str>) -> Result<LocalPackages, Failure> {
    let folder = &build.workspace.path;
    let mut search = Search { build, sources: Sources::of_workspace(build, &NOT_SOURCES)?, visited: BTreeMap::new() };
    let manifest = read_toml(&folder.join(MANIFEST))?;
    let root = search.root_of(folder, &manifest)?.unwrap_or(Root { folder: folder.clone(), manifest });
    search.visit(folder, Use::Compiled)?;

    for member in search.members(&root) {
        let manifest = read_toml(&member.join(MANIFEST))?;
        let is_compiled = match package {
            Some(package) => text_in(&manifest, "package", "name") == Some(package),
            // At the root, Cargo may build any member.
            None => root.folder == *folder,
        };
        search.visit(&member, if is_compiled { Use::Compiled } else { Use::ManifestOnly })?;
    }
    let replacements = root.manifest.get("replace").and_then(Value::as_table);
    for overrides in inner_tables(root.manifest.get("patch")).chain(replacements) {
        for dependency in overrides.values() {
            search.follow(&root.folder, dependency, Use::Compiled)?;
        }
    }

    let lock = root.folder.join("Cargo.lock");
    search.sources.add_path(build, &lock)?;
    Ok(LocalPackages { sources: search.sources, has_lock: lock.exists() })
}

fn text_in<'a>(manifest: &'a Table, table: &str, key: &str) -> Option<&'a str> {
    manifest.get(table)?.get(key)?.as_str()
}

impl Root {
    /// One of the lists in `[workspace]`.
    fn list(&self, key: &str) -> impl Iterator<Item = &str> {
        let list = self.manifest.get("workspace").and_then(|workspace| workspace.get(key)?.as_array());
        list.into_iter().flatten().filter_map(Value::as_str)
    }

    fn excludes(&self, package: &Path) -> bool {
        let is_in = |key: &str| self.list(key).any(|path| package.starts_with(self.folder.join(path)));
        package != self.folder && is_in("exclude") && !is_in("members")
    }

    fn dependency(&self, name: &str) -> Option<&Value> {
        self.manifest.get("workspace")?.get("dependencies")?.get(name)
    }
}

impl Search<'_> {
    /// The root of the Cargo workspace that a package belongs to. Its manifest is added to the sources.
    fn root_of(&mut self, folder: &Path, manifest: &Table) -> Result<Option<Root>, Failure> {
        let candidates: Vec<PathBuf> = match text_in(manifest, "package", "workspace") {
            Some(path) => vec![self.sources.join(folder, Path::new(path))],
            None => folder.ancestors().map(Path::to_owned).collect(),
        };
        for candidate in candidates.into_iter().filter(|candidate| candidate.join(MANIFEST).exists()) {
            let root = Root { manifest: read_toml(&candidate.join(MANIFEST))?, folder: candidate };
            if root.manifest.contains_key("workspace") && !root.excludes(folder) {
                self.sources.add_path(self.build, &root.folder.join(MANIFEST))?;
                return Ok(Some(root));
            }
        }
        Ok(None)
    }

    /// The root's folder, and those that its `members` match.
    fn members(&mut self, root: &Root) -> Vec<PathBuf> {
        let escaped_root = glob::Pattern::escape(&root.folder.to_string_lossy());
        let mut members = vec![root.folder.clone()];
        for pattern in root.list("members") {
            let Ok(matches) = glob::glob(&format!("{escaped_root}/{pattern}")) else { continue };
            for folder in matches.flatten().filter(|folder| folder.join(MANIFEST).exists()) {
                members.push(self.sources.join(&root.folder, folder.strip_prefix(&root.folder).unwrap_or(&folder)));
            }
        }
        members
    }

    /// Visits a dependency of the manifest in `from`, if it is a local one.
    fn follow(&mut self, from: &Path, dependency: &Value, usage: Use) -> Result<(), Failure> {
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
        // A missing dependency is left for Cargo to report.
        if folder.join(MANIFEST).exists() { self.visit(&folder, usage) } else { Ok(()) }
    }

    fn visit(&mut self, folder: &Path, usage: Use) -> Result<(), Failure> {
        if self.visited.get(folder).is_some_and(|earlier| *earlier >= usage) {
            return Ok(());
        }
        let is_first_visit = self.visited.insert(folder.to_owned(), usage).is_none();
        let manifest_path = folder.join(MANIFEST);
        let manifest = read_toml(&manifest_path)?;
        // On a second visit the sources have the manifest in any case, so that says nothing of the other files.
        let has_files =
            is_first_visit && folder.starts_with(&self.build.workspace.path) && self.sources.has(&manifest_path);
        if !has_files {
            if usage == Use::Compiled && manifest.contains_key("package") {
                self.sources.add_folder(self.build, folder, &NOT_SOURCES)?;
            } else {
                self.add_stubs(folder, &manifest);
            }
        }
        self.sources.add_path(self.build, &manifest_path)?;
        self.follow_dependencies(folder, &manifest, usage)
    }

    fn follow_dependencies(&mut self, folder: &Path, manifest: &Table, usage: Use) -> Result<(), Failure> {
        let root = self.root_of(folder, manifest)?;
        for section in inner_tables(manifest.get("target")).chain([manifest]) {
            for (kind, dependencies) in section.iter().filter(|(kind, _)| kind.ends_with("dependencies")) {
                let usage = if kind.starts_with("dev") { Use::ManifestOnly } else { usage };
                for (name, dependency) in dependencies.as_table().into_iter().flatten() {
                    if dependency.get("workspace").is_some()
                        && let Some(root) = &root
                        && let Some(inherited) = root.dependency(name)
                    {
                        self.follow(&root.folder, inherited, usage)?;
                    } else {
                        self.follow(folder, dependency, usage)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Cargo refuses a manifest whose targets have no files.
    fn add_stubs(&mut self, folder: &Path, manifest: &Table) {
        let mut paths = Vec::new();
        for path in possible_target_files(manifest) {
            paths.push(self.sources.join(folder, Path::new(&path)));
        }
        // Programs in src/bin need no entry in the manifest.
        let mut programs: Vec<PathBuf> =
            folder.join("src/bin").read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        programs.sort();
        paths.extend(programs.into_iter().map(|path| if path.is_dir() { path.join("main.rs") } else { path }));
        for path in paths.into_iter().filter(|path| path.is_file()) {
            self.sources.add_stub(path);
        }
    }
}

fn possible_target_files(manifest: &Table) -> Vec<String> {
    let mut paths = vec!["src/lib.rs".to_owned(), "src/main.rs".to_owned()];
    paths.extend(text_in(manifest, "lib", "path").map(str::to_owned));
    for (kind, folder) in [("bin", "src/bin"), ("example", "examples"), ("test", "tests"), ("bench", "benches")] {
        for target in manifest.get(kind).and_then(Value::as_array).into_iter().flatten() {
            let name = target.get("name").and_then(Value::as_str).unwrap_or_default();
            paths.extend([format!("{folder}/{name}.rs"), format!("{folder}/{name}/main.rs")]);
            paths.extend(target.get("path").and_then(Value::as_str).map(str::to_owned));
        }
    }
    paths
}
