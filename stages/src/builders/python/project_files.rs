//! The source files of local projects that a build backend may read.
//!
//! Their contents are not in the key, or every edit would run uv. The key holds their names, and the files that a
//! backend turns out to read are checked at each lookup.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{Entry, Failure, Key, Tree};
use podwright_spec::Workspace;

use super::pyproject::{PROJECT_FILES, Project};
use super::uv::{self, Uv};
use crate::builders::cached::WorkspaceBuild;
use crate::builders::sources::{Sources, join_lexically};
use crate::builders::tool::{Stdout, Tool};
use crate::builders::{FileRead, files};

/// The copy has no `.git`. Plugins that take a version from git read this file instead, as in an exported archive.
pub(super) const GIT_ARCHIVAL: &str = ".git_archival.txt";
const GIT_ARCHIVAL_FORMAT: &str = "node: %H%nnode-date: %cI%ndescribe-name: %(describe:tags=true,match=*[0-9]*)";

pub(super) struct ProjectFiles {
    pub project: Project,
    /// The workspace's tree if the project ships with it, and otherwise the project's own.
    pub tree: Arc<Tree>,
    git_archival: Option<String>,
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
                    let (path, exclude, include) = (project.folder.clone(), Vec::new(), Vec::new());
                    snapshot(build, Workspace { path, exclude, include, ..build.workspace.clone() }).await?
                }
            };
            let git_archival = git_archival(build, &project).await;
            scanned.push(Self { project, tree, git_archival });
        }
        Ok(scanned)
    }

    /// Adds the README and the licences to `sources`, which is yet to be keyed. uv's own backend reads them unwatched.
    pub(super) fn add_metadata_files(&self, build: &WorkspaceBuild, sources: &mut Sources) -> Result<(), Failure> {
        for relative in self.project.metadata_files() {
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
        key.add_list(format!("the git commit of {label}"), &self.git_archival);
        sources.add_tree(&self.tree);
    }

    fn is_module_in_package(&self, entry: &Entry) -> bool {
        is_python(&entry.path)
            && !entry.path.ends_with("__init__.py")
            && self.tree.find(&entry.path.with_file_name("__init__.py")).is_some()
    }

    pub(super) fn all_paths(&self) -> impl Iterator<Item = PathBuf> {
        self.tree.entries().iter().map(|entry| self.tree.root().join(&entry.path))
    }

    /// A project may say that its repository begins in any folder above it, so each gets the file.
    pub(super) fn write_git_archival(&self, uv: &Uv) -> Result<(), Failure> {
        let Some(text) = &self.git_archival else { return Ok(()) };
        for folder in uv.in_copy(&self.project.folder).ancestors() {
            if folder.starts_with(uv.work_folder()) {
                _ = std::fs::remove_file(folder.join(GIT_ARCHIVAL));
                uv::write(&folder.join(GIT_ARCHIVAL), text)?;
            }
        }
        Ok(())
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

pub(super) fn is_unchanged(workspace: &Path, sources: &Sources, file: &FileRead) -> bool {
    sources.find(&join_lexically(workspace, &file.path)).and_then(Entry::digest) == file.digest
}

async fn snapshot(build: &WorkspaceBuild, workspace: Workspace) -> Result<Arc<Tree>, Failure> {
    build.blocking(move |build, _| files::snapshot(&build.context, &workspace, &[]).map(Arc::new)).await
}

/// `None` outside a repository too. The backend then falls back on its own, or fails and says why.
async fn git_archival(build: &WorkspaceBuild, project: &Project) -> Option<String> {
    if !project.takes_version_from_git() {
        return None;
    }
    let format = format!("--format={GIT_ARCHIVAL_FORMAT}");
    let git = Tool::new(build, "git", &project.folder, "").args(["log", "-1", "--no-show-signature", &format]);
    let finished = git.run(Stdout::Captured).await.ok()?;
    Some(finished.stdout).filter(|_| finished.status.success())
}
