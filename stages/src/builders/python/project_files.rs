//! The source files of local projects that a build backend may read.
//!
//! Their contents are not in the key, or every edit would run uv. The key holds their names, and the files that a
//! backend turns out to read are checked at each lookup.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{Digest, Entry, Failure, Key, Tree};
use podwright_spec::Workspace;

use super::checkout::Checkout;
use super::pyproject::{PROJECT_FILES, Project};
use super::uv::Uv;
use crate::builders::cached::WorkspaceBuild;
use crate::builders::sources::{Sources, join_lexically};
use crate::builders::{FileKind, FileRead, files};

/// How far above its project a backend can read, outside a git repository.
const REACH: &str = "../..";

pub(super) struct ProjectFiles {
    pub project: Project,
    /// The workspace's tree if the project ships with it, and otherwise the project's own.
    pub tree: Arc<Tree>,
    checkout: Option<Checkout>,
}

impl ProjectFiles {
    /// `workspace_tree` is the workspace's files, if they have been scanned already.
    pub(super) async fn scan(
        build: &WorkspaceBuild,
        projects: Vec<Project>,
        mut workspace_tree: Option<Arc<Tree>>,
    ) -> Result<Vec<Self>, Failure> {
        let mut scanned = Vec::new();
        for project in projects {
            let mut tree = None;
            if let Ok(inner) = project.folder.strip_prefix(&build.workspace.path) {
                if workspace_tree.is_none() {
                    workspace_tree = Some(snapshot(build, build.workspace.clone()).await?);
                }
                // A project inside `path` may still be left out, as a nested workspace is.
                let holds_project = |tree: &Arc<Tree>| {
                    inner == Path::new("") || PROJECT_FILES.iter().any(|name| tree.find(&inner.join(name)).is_some())
                };
                tree = workspace_tree.clone().filter(holds_project);
            }
            let tree = match tree {
                Some(tree) => tree,
                None => {
                    // The workspace's patterns are about its own folder. The name is for warnings.
                    let (path, exclude, include) = (project.folder.clone(), Vec::new(), Vec::new());
                    let name = format!("{}, in {}", build.workspace.name, path.display());
                    snapshot(build, Workspace { name, path, exclude, include, ..build.workspace.clone() }).await?
                }
            };
            let mut checkout = None;
            if project.has_dynamic_build() {
                checkout = Checkout::holding(build, &project.folder).await;
            }
            scanned.push(Self { project, tree, checkout });
        }
        Ok(scanned)
    }

    /// Adds to `sources`, which is yet to be keyed, what uv's own backend reads unwatched.
    pub(super) fn add_copied_files(&self, build: &WorkspaceBuild, sources: &mut Sources) -> Result<(), Failure> {
        for relative in self.project.copied_files() {
            let file = sources.join(&self.project.folder, &relative);
            sources.add_path(build, &file)?;
        }
        Ok(())
    }

    /// Adds the files' names to the key, and the files to `sources`, which has been keyed.
    pub(super) fn add_names_to(&self, key: &mut Key, sources: &mut Sources) {
        let label = sources.label(&self.project.folder.join("."));
        let label = if label == Path::new("") { "the project".to_owned() } else { label.display().to_string() };
        let inner = self.project.folder.strip_prefix(self.tree.root()).unwrap_or(Path::new(""));
        // A `setup.py` may test for any file. Other backends look for packages, and not at the modules in them.
        let has_setup_py = self.project.has_setup_py();
        let mut names = Vec::new();
        for entry in self.tree.entries() {
            if entry.path.starts_with(inner) && (has_setup_py || !self.is_module_in_package(entry)) {
                names.push(entry.path.as_os_str().as_encoded_bytes());
            }
        }
        key.add_list(format!("the list of files in {label}"), names);
        key.add(format!("whether git holds {label}"), [u8::from(self.checkout.is_some())]);
        sources.add_tree(&self.tree);
        if self.project.has_dynamic_build() {
            sources.raise_top_to_cover(&join_lexically(&self.project.folder, Path::new(REACH)));
        }
        if let Some(checkout) = &self.checkout {
            sources.raise_top_to_cover(&checkout.top);
        }
    }

    fn is_module_in_package(&self, entry: &Entry) -> bool {
        is_python(&entry.path)
            && !entry.path.ends_with("__init__.py")
            && self.tree.find(&entry.path.with_file_name("__init__.py")).is_some()
    }

    pub(super) fn all_paths(&self) -> impl Iterator<Item = PathBuf> {
        self.tree.entries().iter().map(|entry| self.tree.root().join(&entry.path))
    }

    pub(super) async fn add_git_history(&self, uv: &Uv<'_>) -> Result<(), Failure> {
        match &self.checkout {
            Some(checkout) => checkout.add_to_copy(uv).await,
            None => Ok(()),
        }
    }
}

pub(super) fn is_python(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "py")
}

/// What the backends read. If one ran a program that could not be watched, that is every file.
pub(super) fn paths_read(uv: &Uv, projects: &[ProjectFiles]) -> BTreeSet<PathBuf> {
    let mut paths = uv.paths_opened();
    if uv.backend_ran_a_program() {
        paths.extend(projects.iter().flat_map(ProjectFiles::all_paths));
    }
    paths
}

/// These paths as they were when read, with what the backends read outside their projects and from git.
pub(super) fn as_files_read(uv: &Uv, projects: &[ProjectFiles], paths: &BTreeSet<PathBuf>) -> Vec<FileRead> {
    let mut files = Vec::new();
    let mut add = |path: &Path, digest, kind| files.push(FileRead { path: uv.sources.label(path), digest, kind });
    let outside = uv.paths_outside();
    for path in paths.difference(&outside) {
        add(path, uv.sources.find(path).and_then(Entry::digest), FileKind::Source);
    }
    for path in &outside {
        match uv.sources.find(path) {
            Some(source) => add(path, source.digest(), FileKind::Source),
            None => add(path, digest_of_file(&uv.in_copy(path)), FileKind::Outside),
        }
    }
    if uv.backend_read_git_history() || uv.backend_ran_a_program() {
        for checkout in projects.iter().filter_map(|files| files.checkout.as_ref()) {
            add(&checkout.git_folder(), checkout.copied_state(), FileKind::GitHistory);
        }
    }
    files
}

pub(super) fn is_unchanged(workspace: &Path, sources: &Sources, projects: &[ProjectFiles], file: &FileRead) -> bool {
    let path = join_lexically(workspace, &file.path);
    let digest = match file.kind {
        FileKind::Source => sources.find(&path).and_then(Entry::digest),
        FileKind::Outside => digest_of_file(&path),
        FileKind::GitHistory => {
            let mut checkouts = projects.iter().filter_map(|files| files.checkout.as_ref());
            checkouts.find(|checkout| checkout.git_folder() == path).map(|checkout| checkout.state)
        }
    };
    digest == file.digest
}

fn digest_of_file(path: &Path) -> Option<Digest> {
    if !path.is_file() {
        return None;
    }
    Digest::of_reader(&mut File::open(path).ok()?).ok()
}

async fn snapshot(build: &WorkspaceBuild, workspace: Workspace) -> Result<Arc<Tree>, Failure> {
    build.blocking(move |build, _| files::snapshot(&build.context, &workspace, &[])).await
}
