//! The stage that installs a workspace's local projects: its own, and the siblings that it depends on.
//!
//! Their code ships as plain files, a sibling's in a piece of its own. What is built and cached here is only what an
//! editable install adds, so an edit to the code is a cache hit.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{At, Digest, Failure, Handle, Key, Layout, Lookup, Produced, Stage, StageKey, Store, Tree};
use podwright_spec::Python;
use serde::{Deserialize, Serialize};

use super::editable::{self, InstalledProject, NotInstalled};
use super::indexes::Indexes;
use super::interpreter::unmet_requirement;
use super::manifest::{Dependencies, Manifest};
use super::notes::{NeededProject, Notes};
use super::project_files::{self, ProjectFiles, is_python};
use super::pyproject::Project;
use super::uv::Uv;
use super::{provided_with, run_steps_hint, wheel};
use crate::builders::cached::WorkspaceBuild;
use crate::builders::sources::{Sources, join_lexically};
use crate::builders::{Built, Destination, FileKind, FileRead, Piece, Target, note_files_read, tool};

/// Below `dest`: the projects' metadata and scripts.
const INSTALLED: &str = ".python-projects/installed";
/// Below `dest`: a folder for each project that is not among the workspace's files.
const SIBLINGS: &str = ".python-projects/sources";

pub(crate) struct Projects {
    pub build: WorkspaceBuild,
    pub python: Python,
    pub files: Handle<Built>,
    pub packages: Handle<Built>,
}

pub(crate) struct Facts {
    manifest: Manifest,
    indexes: Indexes,
    sources: Sources,
    notes: Notes,
    /// One for each of the notes' projects.
    files: Vec<ProjectFiles>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    installed: Digest,
    /// Files that backends wrote among the sources, as they lie below `dest`.
    generated: Digest,
    /// Relative to `dest`.
    import_roots: Vec<PathBuf>,
    files_read: Vec<FileRead>,
    warnings: Vec<String>,
}

/// A project that was built, with its folder's place below `dest`.
struct Installed {
    project: InstalledProject,
    place: PathBuf,
}

impl Facts {
    /// Where one of the projects' source paths lies below `dest`.
    fn place(&self, workspace: &Path, source: &Path) -> Option<PathBuf> {
        let projects = self.notes.projects.iter().zip(&self.files);
        let holding = projects.filter(|(_, files)| source.starts_with(files.tree.root()));
        let (project, files) = holding.max_by_key(|(_, files)| files.tree.root().iter().count())?;
        let inner = source.strip_prefix(files.tree.root()).ok()?;
        let top = if files.tree.root() == workspace { PathBuf::new() } else { sibling_place(project) };
        Some(top.join(inner).components().collect())
    }
}

fn sibling_place(project: &NeededProject) -> PathBuf {
    Path::new(SIBLINGS).join(project.name.as_deref().unwrap_or("project"))
}

impl Projects {
    fn in_dest(&self, inner: &Path) -> String {
        let path: PathBuf = Path::new(&self.build.workspace.dest).join(inner).components().collect();
        path.display().to_string()
    }

    fn piece(&self, tree: Arc<Tree>, inner: &Path) -> Piece {
        let to = Destination { dest: self.in_dest(inner), ..Destination::of(&self.build.workspace) };
        Piece { tree, to, are_packages: false, has_built_programs: false }
    }

    /// `None` if the store no longer has the record's trees.
    fn output(&self, facts: &Facts, record: &Record) -> Option<Built> {
        let store = &self.build.context.store;
        let (installed, generated) = (store.get_tree(record.installed)?, store.get_tree(record.generated)?);
        let mut siblings = Vec::new();
        for (project, files) in facts.notes.projects.iter().zip(&facts.files) {
            if files.tree.root() != self.build.workspace.path {
                siblings.push(self.piece(Arc::clone(&files.tree), &sibling_place(project)));
            }
        }
        let mut built = Built::of_files(siblings);
        note_files_read(&self.build.context, &self.build.workspace, &record.files_read);
        // What a backend read and no piece holds is a source of the run too.
        for file in &record.files_read {
            let workspace = &self.build.workspace.path;
            let is_shipped = file.kind == FileKind::Source
                && facts.place(workspace, &join_lexically(workspace, &file.path)).is_some();
            if let Some(digest) = file.digest.filter(|_| !is_shipped) {
                built.sources.push(format!("{} {digest}", file.path.display()));
            }
        }
        if !generated.entries().is_empty() {
            built.pieces.push(self.piece(Arc::new(generated), Path::new("")));
        }
        if !installed.entries().is_empty() {
            built.pieces.push(self.piece(Arc::new(installed), Path::new(INSTALLED)));
            built.search_paths.push(("PATH", self.in_dest(&Path::new(INSTALLED).join("bin"))));
            built.search_paths.push(("PYTHONPATH", self.in_dest(Path::new(INSTALLED))));
        }
        let on_path_already = self.packages.get().ok()?;
        for root in &record.import_roots {
            let entry = ("PYTHONPATH", self.in_dest(root));
            if !on_path_already.search_paths.contains(&entry) && !built.search_paths.contains(&entry) {
                built.search_paths.push(entry);
            }
        }
        for warning in &record.warnings {
            self.build.context.warn(warning.clone());
        }
        Some(built)
    }

    /// The workspace's own project, and a folder in `uv.lock`, are of use even if they are not installed: their files and
    /// dependencies ship. So for those a failure is a warning.
    fn may_be_left_out(&self, facts: &Facts, files: &ProjectFiles) -> bool {
        facts.manifest.is_own(&files.project.folder) || matches!(facts.manifest.dependencies, Dependencies::UvLock)
    }

    fn explain(&self, name: &str, reason: NotInstalled) -> Failure {
        let provided = provided_with(&self.python.provided, &[name.to_owned()]);
        match reason {
            NotInstalled::Unbuildable(failure) => failure,
            NotInstalled::Compiled => Failure::new(
                format!("{name} has compiled code, and compiled on this machine it may not run on the base"),
                format!("list a wheel of it, or {} and set {provided}", run_steps_hint("URL")),
            ),
            NotInstalled::Unmovable => Failure::new(
                format!("the editable install of {name} holds paths of this machine"),
                "list a wheel of it, or have its build backend use a plain `.pth` file",
            ),
        }
    }

    async fn install_all(&self, uv: &Uv<'_>, facts: &Facts) -> Result<Attempt, Failure> {
        let workspace = &self.build.workspace;
        let mut attempt =
            Attempt { installed: Vec::new(), import_roots: Vec::new(), warnings: Vec::new(), may_pass: false };
        for (position, (project, files)) in facts.notes.projects.iter().zip(&facts.files).enumerate() {
            let name = project.name.clone().unwrap_or_else(|| workspace.name.clone());
            let failure = match install(uv, project, files, position).await {
                Ok(Ok(installed)) => {
                    for file in &installed.rewritten {
                        attempt.warnings.push(format!(
                            "building {name} writes {}, but the older copy on this machine ships; delete it, \
                             or have git ignore it",
                            files.project.folder.join(file).display()
                        ));
                    }
                    if let Some(required) = &installed.requires_python {
                        attempt.warnings.extend(unmet_requirement(&self.build, &facts.notes.python, &name, required));
                    }
                    let place = facts.place(&workspace.path, &files.project.folder).unwrap_or_default();
                    attempt.import_roots.extend(installed.import_roots.iter().cloned());
                    attempt.installed.push(Installed { project: installed, place });
                    continue;
                }
                Ok(Err(reason)) => self.explain(&name, reason),
                Err(failure) => {
                    attempt.may_pass = true;
                    failure
                }
            };
            if !self.may_be_left_out(facts, files) {
                let message = format!("workspace {:?} cannot install {name}: {failure}", workspace.name);
                return Err(Failure { message, ..failure });
            }
            attempt.warnings.push(left_out_warning(&workspace.name, &name, &failure));
            attempt.import_roots.extend(usual_import_roots(files));
        }
        Ok(attempt)
    }
}

/// Even a project that is not asked for as editable is installed so where that gives the same, to keep edits quick.
async fn install(
    uv: &Uv<'_>,
    project: &NeededProject,
    files: &ProjectFiles,
    position: usize,
) -> Result<Result<InstalledProject, NotInstalled>, Failure> {
    let name = project.name.as_deref();
    let editable = editable::install(uv, name, files, &uv.scratch_path(&format!("editable-{position}"))).await?;
    if project.is_editable || editable.is_err() {
        return Ok(editable);
    }
    match wheel::install_if_it_adds_files(uv, name, files, &uv.scratch_path(&format!("wheel-{position}"))).await? {
        Ok(None) => Ok(editable),
        Ok(Some(from_wheel)) => Ok(Ok(from_wheel)),
        Err(reason) => {
            uv.count_every_file_as_read()?;
            Ok(Err(reason))
        }
    }
}

struct Attempt {
    installed: Vec<Installed>,
    import_roots: Vec<PathBuf>,
    warnings: Vec<String>,
    /// A project was left out for a reason that may pass, so the result is not cached.
    may_pass: bool,
}

/// It is repeated on every run, so it has only the end of the backend's output, where the cause is.
fn left_out_warning(workspace: &str, project: &str, failure: &Failure) -> String {
    const LINES_SHOWN: usize = 12;
    let lines: Vec<&str> = failure.message.lines().filter(|line| !line.trim().is_empty()).collect();
    let cause = lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n");
    let hint = failure.hint.as_deref().unwrap_or_default();
    let effect = "so its scripts and metadata are missing";
    format!("workspace {workspace:?} ships {project} without installing it, {effect}:\n{cause}\nhint: {hint}")
}

/// Where the packages of a project most likely are, when its backend cannot tell.
fn usual_import_roots(files: &ProjectFiles) -> Vec<PathBuf> {
    let mut roots = vec![files.project.folder.clone()];
    let src = files.project.folder.join("src");
    if src.strip_prefix(files.tree.root()).is_ok_and(|inner| files.tree.find(inner).is_some()) {
        roots.push(src);
    }
    roots
}

impl Stage for Projects {
    type Facts = Facts;
    type Record = Record;
    type Output = Built;
    const KIND: &'static str = "build";
    const REVISION: u32 = 3;

    async fn observe(&self, key: &mut Key) -> Result<Facts, Failure> {
        let build = &self.build;
        let notes = match self.packages.get()?.pieces.first() {
            Some(packages) => Notes::read(&packages.tree)?,
            None => Notes::default(),
        };
        let (python, needed) = (self.python.clone(), notes.projects.clone());
        let read = build.blocking(move |build, _| {
            let read_project =
                |needed: &NeededProject| Project::read(&join_lexically(&build.workspace.path, &needed.folder));
            Ok((Manifest::read(build, &python)?, needed.iter().map(read_project).collect()))
        });
        let (manifest, projects) = read.await?;
        let workspace_tree = self.files.get()?.pieces.first().map(|piece| Arc::clone(&piece.tree));
        let files = ProjectFiles::scan(build, projects, workspace_tree).await?;
        let indexes = Indexes::new(tool::environment(build), &manifest);

        build.add_to_key("python projects", key);
        key.add("where it runs", [u8::from(matches!(build.target, Target::Image(_)))]);
        key.add("the Python", if files.is_empty() { "" } else { &notes.python });
        key.add_list(
            "the list of projects",
            notes.projects.iter().map(|project| project.folder.as_os_str().as_encoded_bytes()),
        );
        key.add_list(
            "which projects are editable",
            notes.projects.iter().map(|project| [u8::from(project.is_editable)]),
        );
        key.add_list(
            "the projects that ship with the workspace",
            files.iter().map(|files| [u8::from(files.tree.root() == build.workspace.path)]),
        );
        key.add("`requirements`", &self.python.requirements);
        key.add_list("`provided`", &self.python.provided);
        indexes.add_to(key);
        let mut sources = manifest.sources.clone();
        for files in &files {
            files.add_copied_files(build, &mut sources)?;
        }
        sources.add_to(key);
        for files in &files {
            files.add_names_to(key, &mut sources);
        }
        Ok(Facts { manifest, indexes, sources, notes, files })
    }

    async fn lookup(&self, _: StageKey, facts: &mut Facts, record: Option<Record>) -> Result<Lookup<Built>, Failure> {
        if self.build.context.request.rebuild {
            return Ok(Lookup::MissBecause("--rebuild".to_owned()));
        }
        let Some(record) = record else { return Ok(Lookup::Miss) };
        for file in &record.files_read {
            if !project_files::is_unchanged(&self.build.workspace.path, &facts.sources, &facts.files, file) {
                return Ok(Lookup::MissBecause(format!("{} changed", file.path.display())));
            }
        }
        Ok(self.output(facts, &record).map_or(Lookup::Miss, Lookup::Hit))
    }

    async fn run(&self, _: StageKey, facts: Facts) -> Result<Produced<Built, Record>, Failure> {
        let store = &self.build.context.store;
        // A new path each time, since uv remembers what it built from a path.
        let uv = Uv::prepare(&self.build, &facts.manifest, &facts.sources, &facts.indexes, store.new_folder()?).await?;
        // Cython and setuptools judge by mtimes, as make does.
        uv.copy_mtimes().await?;
        for files in &facts.files {
            files.add_git_history(&uv).await?;
        }
        let attempt = self.install_all(&uv, &facts).await?;

        let mut paths_read = project_files::paths_read(&uv, &facts.files);
        if attempt.installed.is_empty() {
            // Only a warning is cached. A compiler need not run again for each edit of a Python file to repeat it.
            let opened = uv.paths_opened();
            paths_read.retain(|path| !is_python(path) || opened.contains(path));
        }
        let place = |source: &Path| facts.place(&self.build.workspace.path, source);
        let installed = store_installed(store, &attempt.installed, place)?;
        let generated = store_generated(store, &attempt.installed)?;
        let record = Record {
            installed: installed.digest(),
            generated: generated.digest(),
            import_roots: attempt.import_roots.iter().filter_map(|root| place(root)).collect(),
            files_read: project_files::as_files_read(&uv, &facts.files, &paths_read),
            warnings: attempt.warnings,
        };
        let lost = || Failure::new("the cache lost a build that it had just stored", "run again");
        let output = self.output(&facts, &record).ok_or_else(lost)?;
        Ok(Produced::new(output, if attempt.may_pass { None } else { Some(record) }))
    }
}

/// Merges the projects' metadata and scripts, and adds a link for each renamed package.
fn store_installed(
    store: &Store,
    projects: &[Installed],
    place: impl Fn(&Path) -> Option<PathBuf>,
) -> Result<Tree, Failure> {
    let mut layout = Layout::default();
    for built in projects {
        layout.add_tree(Path::new(""), &built.project.installed);
    }
    let folder = store.new_folder()?;
    layout.write(store, folder.path())?;
    for renamed in projects.iter().flat_map(|built| &built.project.renamed) {
        let Some(source) = place(&renamed.source) else { continue };
        let depth = Path::new(INSTALLED).join(&renamed.import_path).iter().count() - 1;
        let link = folder.path().join(&renamed.import_path);
        // A package inside a renamed one is reached through that one's link.
        if link.ancestors().any(Path::is_symlink) {
            continue;
        }
        fs::create_dir_all(link.parent().unwrap_or(&link)).at("create", &link)?;
        symlink(Path::new(&"../".repeat(depth)).join(source), &link).at("create", &link)?;
    }
    store.put_tree(folder)
}

fn store_generated(store: &Store, projects: &[Installed]) -> Result<Tree, Failure> {
    let mut layout = Layout::default();
    for built in projects {
        if let Some(generated) = &built.project.generated {
            layout.add_tree(&built.place, generated);
        }
    }
    let folder = store.new_folder()?;
    layout.write(store, folder.path())?;
    store.put_tree(folder)
}
