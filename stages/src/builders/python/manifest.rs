//! Finds what lists a workspace's Python dependencies, and every file that uv reads in order to resolve them.

use std::fs;
use std::path::{Path, PathBuf};

use podwright_engine::Failure;
use podwright_spec::{Python, Workspace};
use toml::{Table, Value};

use super::pylock::Pylock;
use super::pyproject::{PROJECT_FILES, PYPROJECT, Project, read_toml, value_at, wheel_folders};
use super::requirements::{Requirements, is_archive};
use crate::builders::cached::WorkspaceBuild;
use crate::builders::sources::Sources;
use crate::builders::tool::without_logins;

pub(super) const POETRY_LOCK: &str = "poetry.lock";
pub(super) const UV_LOCK: &str = "uv.lock";

/// What decides the packages.
pub(super) enum Dependencies {
    RequirementsFile(Requirements),
    /// A `pylock.toml` that the user made.
    Pylock,
    /// The project's `uv.lock`, or that of its uv workspace.
    UvLock,
    Poetry {
        is_locked: bool,
    },
    /// A `pyproject.toml` or `setup.py` with no lock.
    Unlocked,
}

pub(super) struct Manifest {
    pub dependencies: Dependencies,
    /// The file that `requirements` names.
    pub file: PathBuf,
    /// Where uv runs.
    pub folder: PathBuf,
    /// The project that `file` belongs to, unless that is only a list.
    pub own_project: Option<Project>,
    /// Every local project that uv may look at, whether or not it is needed.
    pub projects: Vec<Project>,
    /// The projects' manifests, the lock, uv's settings, local wheels and the workspace's `inputs`.
    pub sources: Sources,
    /// A `poetry.lock` of a project that has since left Poetry.
    pub leftover_lock: Option<PathBuf>,
}

fn is_project_file(file: &Path) -> bool {
    PROJECT_FILES.iter().any(|name| file.ends_with(name)) || file.ends_with(POETRY_LOCK)
}

fn is_pylock(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with("pylock.") && name.ends_with(".toml")
}

/// Only since Poetry 2 can a project do without `[tool.poetry]`.
fn is_from_poetry_1(lock: &Path) -> bool {
    let text = fs::read_to_string(lock).unwrap_or_default();
    text.lines().any(|line| line.starts_with("lock-version = \"1.") || line == "lock-version = \"2.0\"")
}

fn is_project_folder(folder: &Path) -> bool {
    PROJECT_FILES.iter().any(|name| folder.join(name).exists())
}

/// Whether the workspace needs the stage that installs local projects.
pub(crate) fn may_name_projects(workspace: &Workspace, python: &Python) -> bool {
    let file = workspace.path.join(&python.requirements);
    if is_project_file(&file) || is_pylock(&file) {
        return true;
    }
    // The packages' stage reports a file that cannot be read.
    let Ok(requirements) = Requirements::read(&file) else { return false };
    requirements.local_packages.iter().any(|local| workspace.path.join(&local.path).is_dir())
}

impl Manifest {
    pub(super) fn read(build: &WorkspaceBuild, python: &Python) -> Result<Self, Failure> {
        let mut finder =
            Finder { build, sources: Sources::of_inputs(build)?, projects: Vec::new(), leftover_lock: None };
        let file = finder.sources.join(&build.workspace.path, Path::new(&python.requirements));
        let mut folder = file.parent().unwrap_or(&file).to_owned();
        if !file.exists() {
            let message = format!("workspace {:?} has no {}", build.workspace.name, python.requirements);
            return Err(Failure::new(message, "create it, or set `requirements` to the file that lists the packages"));
        }
        finder.add_file(&file)?;

        let mut own_project = None;
        let dependencies = if is_project_file(&file) {
            let project = own_project.insert(Project::read(&folder));
            finder.add_project(&folder)?;
            let root = project.workspace_root().map_or_else(|| folder.clone(), |root| root.folder);
            let dependencies = finder.add_lock(project, &root, &file)?;
            // An export's paths start at the root in some versions of uv, and in others where it runs.
            if matches!(dependencies, Dependencies::UvLock) {
                folder = root;
            }
            dependencies
        } else if is_pylock(&file) {
            finder.add_pylock_paths(&file)?;
            Dependencies::Pylock
        } else {
            // pip takes a list's paths from where it runs, not from where the list is.
            folder.clone_from(&build.workspace.path);
            let requirements = Requirements::read(&file)?;
            finder.add_requirements(&requirements)?;
            Dependencies::RequirementsFile(requirements)
        };
        finder.add_uv_settings(&folder)?;
        let Finder { projects, sources, leftover_lock, .. } = finder;
        Ok(Self { dependencies, file, folder, own_project, projects, sources, leftover_lock })
    }

    pub(super) fn is_own(&self, folder: &Path) -> bool {
        self.own_project.as_ref().is_some_and(|own| own.folder == folder)
    }

    pub(super) fn is_locked(&self) -> bool {
        matches!(
            self.dependencies,
            Dependencies::UvLock | Dependencies::Pylock | Dependencies::Poetry { is_locked: true }
        )
    }

    /// The error for the first manifest or lock that is not TOML. It is looked for only once uv has failed.
    pub(super) fn damaged_file(&self) -> Option<Failure> {
        for project in &self.projects {
            for (name, hint) in
                [(PYPROJECT, "correct that line"), (UV_LOCK, "restore it, or delete it and run `uv lock`")]
            {
                let file = project.folder.join(name);
                if self.sources.has(&file)
                    && let Err(error) = fs::read_to_string(&file).unwrap_or_default().parse::<Table>()
                {
                    let message = format!("{}: {}", file.display(), without_logins(error.to_string().trim_end()));
                    return Some(Failure::new(message, hint));
                }
            }
        }
        None
    }

    /// The projects whose build backend uv must ask while it resolves. A backend may read any of the project's files.
    pub(super) fn projects_built_to_resolve(&self) -> Vec<Project> {
        let is_built = |project: &&Project| match self.dependencies {
            Dependencies::Pylock => false,
            Dependencies::UvLock => project.has_dynamic_dependencies(),
            Dependencies::Poetry { .. } if self.is_own(&project.folder) => false,
            _ if self.is_own(&project.folder) => project.has_dynamic_dependencies(),
            _ => project.has_dynamic_metadata(),
        };
        self.projects.iter().filter(is_built).cloned().collect()
    }
}

struct Finder<'a> {
    build: &'a WorkspaceBuild,
    sources: Sources,
    projects: Vec<Project>,
    leftover_lock: Option<PathBuf>,
}

impl Finder<'_> {
    fn add_file(&mut self, path: &Path) -> Result<(), Failure> {
        self.sources.add_path(self.build, path)
    }

    /// Adds a project, a wheel or a source archive that the file `named_in` depends on.
    fn add_dependency(&mut self, named_in: &Path, folder: &Path, relative: &Path) -> Result<(), Failure> {
        if relative.is_absolute() {
            let (file, path) = (named_in.display(), relative.display());
            let message = format!("{file} names the absolute path {path}, whose changes Podwright would not see");
            return Err(Failure::misuse(message, "make it relative"));
        }
        let path = self.sources.join(folder, relative);
        if is_project_folder(&path) {
            self.add_project(&path)
        } else if path.is_file() {
            self.add_file(&path)
        } else {
            Ok(())
        }
    }

    fn add_project(&mut self, folder: &Path) -> Result<(), Failure> {
        if self.projects.iter().any(|known| known.folder == folder) {
            return Ok(());
        }
        let project = Project::read(folder);
        self.projects.push(project.clone());
        for name in PROJECT_FILES {
            self.add_file(&folder.join(name))?;
        }
        if let Some(root) = project.workspace_root() {
            self.add_project(&root.folder)?;
        }
        for relative in project.members().into_iter().chain(project.path_dependencies()) {
            self.add_dependency(&folder.join(PYPROJECT), folder, &relative)?;
        }
        Ok(())
    }

    fn add_lock(&mut self, project: &Project, root: &Path, file: &Path) -> Result<Dependencies, Failure> {
        let (uv_lock, poetry_lock) = (root.join(UV_LOCK), project.folder.join(POETRY_LOCK));
        if uv_lock.exists() && file.ends_with(PYPROJECT) {
            self.add_file(&uv_lock)?;
            self.add_uv_lock_paths(&uv_lock, root)?;
            Ok(Dependencies::UvLock)
        } else if !project.has("tool.poetry") && is_from_poetry_1(&poetry_lock) {
            self.leftover_lock = Some(poetry_lock);
            Ok(Dependencies::Unlocked)
        } else if poetry_lock.exists() || project.has("tool.poetry") {
            self.add_file(&poetry_lock)?;
            Ok(Dependencies::Poetry { is_locked: poetry_lock.exists() })
        } else {
            Ok(Dependencies::Unlocked)
        }
    }

    /// A lock also knows the paths that only a build backend can tell. Parsing all of it would slow every edit down,
    /// and uv writes each package's source on a line of its own.
    fn add_uv_lock_paths(&mut self, lock: &Path, root: &Path) -> Result<(), Failure> {
        let text = fs::read_to_string(lock).unwrap_or_default();
        for line in text.lines().filter(|line| line.starts_with("source = ") && !line.contains("://")) {
            let table: Table = line.parse().unwrap_or_default();
            for kind in ["editable", "directory", "virtual", "path"] {
                if let Some(Value::String(relative)) = value_at(&table, &format!("source.{kind}")) {
                    self.add_dependency(lock, root, Path::new(relative))?;
                }
            }
            if let Some(Value::String(folder)) = value_at(&table, "source.registry")
                && Path::new(folder).is_relative()
            {
                self.add_wheel_folder(root, Path::new(folder))?;
            }
        }
        Ok(())
    }

    fn add_pylock_paths(&mut self, file: &Path) -> Result<(), Failure> {
        for relative in Pylock::from(read_toml(file)).local_paths() {
            self.add_dependency(file, file.parent().unwrap_or(file), &relative)?;
        }
        Ok(())
    }

    fn add_requirements(&mut self, requirements: &Requirements) -> Result<(), Failure> {
        let workspace = &self.build.workspace.path;
        for file in &requirements.files {
            let path = self.sources.join(workspace, file.path.strip_prefix(workspace).unwrap_or(&file.path));
            self.add_file(&path)?;
        }
        for local in &requirements.local_packages {
            self.add_dependency(&local.named_in, workspace, &local.path)?;
        }
        // pip looks for this folder beside the list first, and then where it runs.
        for local in &requirements.find_links {
            let beside_list = local.named_in.strip_prefix(workspace).unwrap_or(&local.named_in).join(&local.path);
            self.add_wheel_folder(workspace, &beside_list)?;
            self.add_wheel_folder(workspace, &local.path)?;
        }
        Ok(())
    }

    fn add_wheel_folder(&mut self, folder: &Path, relative: &Path) -> Result<(), Failure> {
        if !folder.join(relative).exists() {
            return Ok(());
        }
        let path = self.sources.join(folder, relative);
        let mut archives: Vec<PathBuf> =
            fs::read_dir(&path).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        archives.retain(|file| is_archive(&file.to_string_lossy()));
        archives.sort();
        // Otherwise it is an index with a folder for each package, or a page of links.
        if archives.is_empty() {
            return self.add_file(&path);
        }
        // One by one, since `uv build` puts a `.gitignore` beside its wheels that hides them all.
        for archive in archives {
            self.add_file(&archive)?;
        }
        Ok(())
    }

    /// uv takes its settings from the nearest folder that has any, and a workspace's member from the root.
    fn add_uv_settings(&mut self, start: &Path) -> Result<(), Failure> {
        let has_settings = |folder: &&Path| folder.join("uv.toml").exists() || Project::read(folder).has("tool.uv");
        let mut folders: Vec<PathBuf> = self.projects.iter().map(|project| project.folder.clone()).collect();
        folders.extend(start.ancestors().find(has_settings).map(Path::to_owned));
        folders.sort();
        folders.dedup();
        for folder in folders {
            self.add_file(&folder.join("uv.toml"))?;
            self.add_file(&folder.join(PYPROJECT))?;
            let mut relative_folders = wheel_folders(&read_toml(&folder.join("uv.toml")));
            if let Some(Value::Table(settings)) = Project::read(&folder).get("tool.uv") {
                relative_folders.extend(wheel_folders(settings));
            }
            for relative in relative_folders {
                self.add_wheel_folder(&folder, &relative)?;
            }
        }
        Ok(())
    }
}
