//! Resolves a Poetry project, and holds the result to its `poetry.lock`.
//!
//! uv does not read that lock. Its versions become constraints, and its hashes choose the files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use pep508_rs::MarkerTree;
use pep508_rs::pep440_rs::Version;
use podwright_engine::{At, Failure};
use podwright_spec::Python;
use toml::{Table, Value};

use super::interpreter::Interpreter;
use super::manifest::POETRY_LOCK;
use super::package_name;
use super::poetry_tables::{ChosenDependencies, ExtrasByPackage, STAND_IN, add_extras_of};
use super::provided::{Compiler, Resolved, compile_around};
use super::pylock::{Package, Pylock};
use super::pyproject::{Project, items, text_at};
use super::uv::Uv;

const STALE_HINT: &str = "`poetry lock` brings poetry.lock up to date";

pub(super) async fn resolve(
    uv: &Uv<'_>,
    python: &Python,
    project: &Project,
    interpreter: &Interpreter,
    provided: &[String],
    is_locked: bool,
) -> Result<Resolved, Failure> {
    let chosen = ChosenDependencies::read(python, project, interpreter)?;
    let mut arguments = chosen.arguments(uv)?;
    if !is_locked {
        let mut resolved = compile_around(&Compiler::new(uv, interpreter, arguments), provided).await?;
        resolved.pylock.packages.retain(|package| !package.name().starts_with(STAND_IN));
        return Ok(resolved);
    }

    let lock = PoetryLock::read(uv, project, interpreter)?;
    arguments.extend(["--constraints".into(), uv.scratch_argument("locked.txt", &lock.constraints())?.into()]);
    let overrides = lock.commits(chosen.extras_by_package);
    if !overrides.is_empty() {
        arguments.extend(["--overrides".into(), uv.scratch_argument("commits.txt", &overrides)?.into()]);
    }
    let mut compiler = Compiler::new(uv, interpreter, arguments);
    compiler.conflict_hint = format!("{STALE_HINT}; each version needs a release for {}", interpreter.description);
    let mut pylock = compiler.pylock(compiler.run(&[], provided).await?)?;
    pylock.packages.retain(|package| !package.name().starts_with(STAND_IN));
    if lock.packages.iter().any(|locked| locked.index().is_some()) {
        take_from_locked_indexes(&mut pylock, &lock, uv, interpreter).await?;
    }
    for package in pylock.packages.iter_mut().filter(|package| package.directory().is_none()) {
        lock.obey(package)?;
    }

    let mut wanted_versions = BTreeMap::new();
    for locked in lock.packages.iter().filter(|locked| provided.contains(&locked.name)) {
        wanted_versions.insert(locked.name.clone(), Some(locked.version.to_string()));
    }
    Ok(Resolved { pylock, wanted_versions })
}

/// An index may hold its own copies of other indexes' packages, as PyTorch's does. So once the versions are known, each
/// package is looked up again, in the one index that the lock names.
async fn take_from_locked_indexes(
    pylock: &mut Pylock,
    lock: &PoetryLock,
    uv: &Uv<'_>,
    interpreter: &Interpreter,
) -> Result<(), Failure> {
    let mut dependencies = Vec::new();
    let mut sources = Table::new();
    let mut indexes: BTreeMap<&str, Table> = BTreeMap::new();
    for package in pylock.packages.iter().filter(|package| package.is_from_index()) {
        let locked = lock.find(package)?;
        dependencies.push(format!("{}==={}", locked.name, locked.version));
        if let Some(url) = locked.index() {
            let name = package_name(text_at(&locked.table, "source.reference").unwrap_or("source"));
            sources.insert(locked.name.clone(), toml::toml! { index = (name.clone()) }.into());
            indexes.insert(url, toml::toml! { name = name url = url explicit = true });
        }
    }
    let indexes: Vec<Table> = indexes.into_values().collect();
    let manifest = toml::toml! {
        [project]
        name = STAND_IN
        version = "0"
        dependencies = dependencies

        [tool.uv]
        sources = sources
        index = indexes
    };
    let file = uv.write_scratch("indexes/pyproject.toml", &manifest.to_string())?;
    let mut compiler = Compiler::new(uv, interpreter, vec![file.into(), "--no-deps".into()]);
    compiler.uses_extra_indexes = false;
    STALE_HINT.clone_into(&mut compiler.conflict_hint);
    let found = compiler.pylock(compiler.run(&[], &[]).await?)?;
    pylock.packages.retain(|package| !package.is_from_index());
    pylock.packages.extend(found.packages);
    Ok(())
}

/// The lock's packages for one system. A lock of Poetry 1 has no markers, and may then hold several versions of a name.
struct PoetryLock {
    packages: Vec<Locked>,
}

struct Locked {
    name: String,
    version: Version,
    table: Table,
}

impl Locked {
    fn index(&self) -> Option<&str> {
        text_at(&self.table, "source.url").filter(|_| text_at(&self.table, "source.type") == Some("legacy"))
    }

    fn is_from_index(&self) -> bool {
        self.index().is_some() || !self.table.contains_key("source")
    }
}

impl PoetryLock {
    fn read(uv: &Uv, project: &Project, interpreter: &Interpreter) -> Result<Self, Failure> {
        let file = project.folder.join(POETRY_LOCK);
        let damaged = |fault: String| Failure::new(format!("{} is not valid: {fault}", file.display()), STALE_HINT);
        let text = fs::read_to_string(uv.in_copy(&file)).at("read", &file)?;
        let lock: Table = text.parse().map_err(|error: toml::de::Error| damaged(error.to_string()))?;
        let mut all = Vec::new();
        for table in items(lock.get("package")).iter().filter_map(Value::as_table) {
            let name = package_name(text_at(table, "name").unwrap_or_default());
            let version = text_at(table, "version").unwrap_or_default().parse();
            let version = version.map_err(|_| damaged(format!("{name} has no version")))?;
            all.push(Locked { name, version, table: table.clone() });
        }
        let names: Vec<String> = all.iter().map(|locked| locked.name.clone()).collect();
        all.retain(|locked| {
            let is_only_version = names.iter().filter(|name| **name == locked.name).count() == 1;
            is_only_version || may_apply(locked, interpreter)
        });
        Ok(Self { packages: all })
    }

    fn constraints(&self) -> String {
        let mut versions: BTreeMap<&str, BTreeSet<&Version>> = BTreeMap::new();
        for locked in self.packages.iter().filter(|locked| locked.is_from_index()) {
            versions.entry(&locked.name).or_default().insert(&locked.version);
        }
        let mut constraints = String::new();
        for (name, versions) in versions {
            let (Some(&oldest), Some(&newest)) = (versions.first(), versions.last()) else { continue };
            if oldest == newest {
                constraints += &format!("{name}==={oldest}\n");
            } else {
                let (oldest, newest) = (oldest.clone().without_local(), newest.clone().without_local());
                constraints += &format!("{name}>={oldest},<={newest}\n");
            }
        }
        constraints
    }

    /// Overrides that hold each package from git to its locked commit. An override replaces the extras too.
    fn commits(&self, mut extras: ExtrasByPackage) -> String {
        for locked in &self.packages {
            if let Some(Value::Table(dependencies)) = locked.table.get("dependencies") {
                add_extras_of(dependencies, &mut extras);
            }
        }
        let mut requirements = String::new();
        for Locked { name, table, .. } in &self.packages {
            if let (Some(url), Some(commit)) =
                (text_at(table, "source.url"), text_at(table, "source.resolved_reference"))
            {
                // `git@host:path` is no URL.
                let url =
                    if url.contains("://") { url.to_owned() } else { format!("ssh://{}", url.replacen(':', "/", 1)) };
                let extras = extras.get(name).map(|extras| extras.join(",")).unwrap_or_default();
                requirements += &format!("{name}[{extras}] @ git+{url}@{commit}");
                if let Some(subdirectory) = text_at(table, "source.subdirectory") {
                    requirements += &format!("#subdirectory={subdirectory}");
                }
                requirements += "\n";
            }
        }
        requirements
    }

    fn find(&self, package: &Package) -> Result<&Locked, Failure> {
        let (name, version) = (package.name(), package.version().unwrap_or_default());
        let is_it = |locked: &&Locked| {
            locked.name == name && (!package.is_from_index() || version.parse().as_ref() == Ok(&locked.version))
        };
        let missing = || Failure::new(format!("{name} {version} is needed, and is not in {POETRY_LOCK}"), STALE_HINT);
        self.packages.iter().find(is_it).ok_or_else(missing)
    }

    /// Keeps only the files that the lock lists.
    fn obey(&self, package: &mut Package) -> Result<(), Failure> {
        let locked = self.find(package)?;
        let files = items(locked.table.get("files")).iter();
        let hashes: BTreeSet<String> = files.filter_map(|file| Some(file.get("hash")?.as_str()?.to_owned())).collect();
        if hashes.is_empty() || package.keep_files_with(&hashes) {
            return Ok(());
        }
        let (name, version) = (&locked.name, &locked.version);
        let message = format!("no file of {name} {version} for this platform has a hash that {POETRY_LOCK} lists");
        Err(Failure::new(message, "check that the index is the one that the lock was made from"))
    }
}

/// Whether one of a name's several versions may be the one for this system. Its markers are one text, or one for each
/// group. Those that name an extra are left to uv.
fn may_apply(locked: &Locked, interpreter: &Interpreter) -> bool {
    let holds = |marker: &Value| {
        let text = marker.as_str().unwrap_or_default();
        text.contains("extra")
            || text.parse::<MarkerTree>().ok().is_none_or(|marker| marker.evaluate(&interpreter.markers, &[]))
    };
    match locked.table.get("markers") {
        Some(Value::Table(by_group)) => by_group.values().any(holds),
        Some(marker) => holds(marker),
        None => true,
    }
}
