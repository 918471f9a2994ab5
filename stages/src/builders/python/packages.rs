//! The builder that installs a workspace's Python packages, all but the local projects.

use podwright_engine::{At, Digest, Failure, Hasher, Key, Tree};
use podwright_spec::{Python, Workspace};

use super::indexes::Indexes;
use super::install::install;
use super::interpreter::{Interpreter, unmet_requirement};
use super::manifest::{Dependencies, Manifest};
use super::package_name;
use super::portable::make_portable;
use super::project_files::{self, ProjectFiles};
use super::pylock::Pylock;
use super::pyproject::{PYPROJECT, text_at};
use super::resolve::{Resolution, resolve};
use super::uv::{self, Uv};
use super::warnings::{provided_warnings, unused_inputs};
use crate::builders::cached::{Builder, Cacheability, Product, WorkspaceBuild};
use crate::builders::sources::Sources;
use crate::builders::{FileRead, OutputKind, PYTHON_PACKAGES, Piece, Target, tool};

/// Raised whenever the same inputs would give other packages.
const REVISION: &str = "3";

pub(crate) struct Facts {
    manifest: Manifest,
    interpreter: Interpreter,
    indexes: Indexes,
    /// The projects whose dependencies only their build backends can tell.
    dynamic_projects: Vec<ProjectFiles>,
    /// The manifest's sources, and those projects' files.
    sources: Sources,
    work_folder: Digest,
}

impl Builder for Python {
    type Facts = Facts;
    const NAME: &'static str = "python";

    async fn observe(&self, build: &WorkspaceBuild, key: &mut Key) -> Result<Facts, Failure> {
        let settings = self.clone();
        let manifest = build.blocking(move |build, _| Manifest::read(build, &settings));
        let (uv_version, interpreter, manifest) =
            tokio::try_join!(uv::version(build), Interpreter::find(build, self), manifest)?;
        let indexes = Indexes::new(tool::environment(build), &manifest);

        key.add_version("Podwright's Python builder", REVISION);
        key.add_version("uv's version", uv_version);
        key.add("the Python or its platform", &interpreter.description);
        key.add("`requirements`", &self.requirements);
        key.add_list("`extras`", &self.extras);
        key.add_list("`groups`", &self.groups);
        key.add_list("`provided`", &self.provided);
        if !manifest.is_locked() {
            for name in &self.provided {
                key.add_list(format!("the provided {name}"), interpreter.installed_version(&package_name(name)));
            }
        }
        indexes.add_to(key);
        let mut sources = manifest.sources.clone();
        let work_folder = sources.add_to(key);
        let dynamic_projects = ProjectFiles::scan(build, manifest.projects_built_to_resolve(), None).await?;
        for files in &dynamic_projects {
            files.add_names_to(key, &mut sources);
            files.add_copied_files(build, &mut sources)?;
        }
        Ok(Facts { manifest, interpreter, indexes, dynamic_projects, sources, work_folder })
    }

    fn is_pinned(&self, facts: &Facts) -> bool {
        pins_all(&facts.manifest, &Pylock::of(Vec::new()))
    }

    fn reads_unkeyed_sources(&self, facts: &Facts) -> bool {
        !facts.dynamic_projects.is_empty()
    }

    fn is_unchanged(&self, build: &WorkspaceBuild, facts: &Facts, file: &FileRead) -> bool {
        project_files::is_unchanged(&build.workspace.path, &facts.sources, &facts.dynamic_projects, file)
    }

    async fn build(&self, build: &WorkspaceBuild, facts: &Facts) -> Result<Product, Failure> {
        let store = &build.context.store;
        // uv remembers a project's metadata by its path, and would not notice every file that it comes from.
        let work = if facts.dynamic_projects.is_empty() {
            store.work_folder(facts.work_folder).await?
        } else {
            store.new_folder()?
        };
        let uv = Uv::prepare(build, &facts.manifest, &facts.sources, &facts.indexes, work).await?;
        for files in &facts.dynamic_projects {
            files.add_git_history(&uv).await?;
        }
        let resolution = resolve(&uv, self, &facts.manifest, &facts.interpreter).await?;
        let paths_read = project_files::paths_read(&uv, &facts.dynamic_projects);
        let files_read = project_files::as_files_read(&uv, &facts.dynamic_projects, &paths_read);
        let tree = install_or_reuse(&uv, self, facts, &resolution).await?;
        let is_pinned = pins_all(&facts.manifest, &resolution.pylock);
        let cacheability = if is_pinned { Cacheability::Shared } else { Cacheability::ThisMachine };
        Ok(Product { parts: vec![(OutputKind::PythonPackages, tree)], cacheability, files_read })
    }

    fn warnings(&self, build: &WorkspaceBuild, facts: &Facts, pieces: &[Piece]) -> Vec<String> {
        let mut warnings = unused_inputs(build, self, &facts.manifest);
        if let Some(project) = &facts.manifest.own_project
            && let Some(required) = text_at(&project.table, "project.requires-python")
        {
            let name = project.name().unwrap_or_default();
            warnings.extend(unmet_requirement(build, &facts.interpreter.version, &name, required));
        }
        if let (Target::ThisMachine, [packages]) = (&build.target, pieces) {
            let (name, installed) = (&build.workspace.name, &facts.interpreter.installed);
            warnings.extend(provided_warnings(name, self, &packages.tree, "this machine's python3", installed));
        }
        warnings
    }

    fn search_paths(&self, Workspace { dest, path, .. }: &Workspace) -> Vec<(&'static str, String)> {
        let mut paths = vec![("PYTHONPATH", dest.clone())];
        // This makes a `src` layout importable even where the project is not installed.
        if path.join(PYPROJECT).exists() && path.join("src").is_dir() {
            paths.push(("PYTHONPATH", format!("{dest}/src")));
        }
        paths.push(("PYTHONPATH", format!("{dest}/{PYTHON_PACKAGES}")));
        paths.push(("PATH", format!("{dest}/{PYTHON_PACKAGES}/bin")));
        paths
    }
}

/// Whether the manifest leaves no choice for any of these packages.
fn pins_all(manifest: &Manifest, pylock: &Pylock) -> bool {
    match &manifest.dependencies {
        Dependencies::RequirementsFile(list) => {
            !list.has_unpinned && pylock.packages.iter().all(|package| list.pinned.contains(&package.name()))
        }
        _ => manifest.is_locked(),
    }
}

/// A file that a build backend reads, such as an `__init__.py` with the version, can change with no effect on the
/// packages. Then the earlier install serves.
async fn install_or_reuse(
    uv: &Uv<'_>,
    python: &Python,
    facts: &Facts,
    resolution: &Resolution,
) -> Result<Tree, Failure> {
    let mut hasher = Hasher::default();
    hasher.field("installed Python packages").field(facts.work_folder.0);
    hasher.field(resolution.pylock.text()).field(resolution.notes.text());
    for entry in facts.manifest.sources.entries() {
        entry.hash_into(&mut hasher);
    }
    let install_name = hasher.finish();
    if !uv.build.context.request.rebuild {
        let earlier =
            uv.build.blocking(move |_, store| Ok(store.get(install_name).and_then(|tree| store.get_tree(tree))));
        if let Some(tree) = earlier.await? {
            return Ok(tree);
        }
    }

    let result = uv.build.context.store.new_folder()?;
    install(uv, python, &facts.interpreter, &resolution.pylock, result.path()).await?;
    resolution.notes.write_in(result.path())?;
    let stored = uv.build.blocking(move |_, store| {
        make_portable(result.path()).at("write", result.path())?;
        let tree = store.put_tree(result)?;
        store.put(install_name, &tree.digest())?;
        Ok(tree)
    });
    stored.await
}
