//! Chooses a workspace's files, and warns where the choice is probably not what the user meant.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytesize::ByteSize;
use podwright_engine::{Entry, Failure, Rules, Scan, Selection};
use podwright_spec::{FileSet, Workspace};

use super::git_comparison::{self, Absent};
use crate::context::Context;
use crate::git::Git;
use crate::lock_file::LockFile;

const SURPRISING_SIZE: u64 = 500 << 20;

/// The files under `root`, without those that ignore files name and those that are Podwright's own.
pub(in crate::builders) fn selection(context: &Context, root: &Path) -> Selection {
    Selection { rules: Some(folder_rules(context, root)), ..Selection::all(root) }
}

fn folder_rules(context: &Context, root: &Path) -> Rules {
    let request = &context.request;
    let workflow = &request.workflow;
    let workflow_file = workflow.root.join(workflow.source.path.file_name().unwrap_or_default());
    let mut leave_out = vec![workflow_file, LockFile::path(workflow)];
    for folder in [&request.cache_dir, &request.state_dir].into_iter().chain(&request.oci_layout) {
        leave_out.push(real_path(folder));
    }
    leave_out.retain(|path| path.starts_with(root));
    Rules { leave_out, ..Rules::default() }
}

/// Resolves the links in the part of the path that exists.
fn real_path(path: &Path) -> PathBuf {
    for above in path.ancestors() {
        if let (Ok(real), Ok(rest)) = (above.canonicalize(), path.strip_prefix(above)) {
            return real.join(rest).components().collect();
        }
    }
    path.to_owned()
}

/// A workspace's settings for its files.
pub(super) struct WorkspaceFiles<'a> {
    context: &'a Context,
    workspace: &'a Workspace,
    rules: Rules,
}

impl<'a> WorkspaceFiles<'a> {
    /// `leave_out` is relative to the workspace.
    pub(super) fn new(context: &'a Context, workspace: &'a Workspace, leave_out: &[&str]) -> Self {
        let mut rules = folder_rules(context, &workspace.path);
        rules.exclude.clone_from(&workspace.exclude);
        rules.include.clone_from(&workspace.include);
        rules.leave_out.extend(leave_out.iter().map(|name| workspace.path.join(name)));
        for other in context.request.workflow.workspaces.values() {
            if other.path.starts_with(&workspace.path) {
                rules.leave_out.push(other.path.clone());
            }
        }
        if workspace.files == Some(FileSet::Git) {
            // `scan` fills the list in.
            rules.listed = Some(Arc::default());
        }
        Self { context, workspace, rules }
    }

    fn selection(&self) -> Selection {
        Selection { rules: Some(self.rules.clone()), ..Selection::all(&self.workspace.path) }
    }

    pub(super) fn was_scanned(&self) -> bool {
        self.selection().was_scanned(&self.context.store)
    }

    /// Lists the files. None is read yet.
    pub(super) fn scan(mut self) -> Result<Scan, Failure> {
        let (context, workspace) = (self.context, self.workspace);
        let git = Git { folder: &workspace.path, environment: &context.request.environment };
        let mut warnings = Vec::new();
        let scan = if workspace.files == Some(FileSet::Git) {
            let mut files = git.files().map_err(|failure| needs_git(workspace, failure))?;
            self.rules.listed = Some(Arc::new(std::mem::take(&mut files.paths)));
            let scan = Scan::new(&context.store, &self.selection())?;
            // Git lists no empty folder, but a file that is saved in one will ship.
            context.note_input(|inputs| inputs.folders.extend(git.untracked_folders()));
            warnings.extend(Absent::among(&files, scan.entries()).warnings());
            if scan.entries().is_empty() {
                warnings.push("has no file that git sees; if git ignores its folder, set `files: folder`".to_owned());
            }
            scan
        } else {
            let selection = self.selection();
            let scan = Scan::new(&context.store, &selection)?;
            if let Some(comparison) = git_comparison::compare(&context.store, git, &selection, scan.entries()) {
                warnings.extend(comparison.absent.warnings());
                if workspace.files.is_none() {
                    warnings.extend(comparison.difference_warning());
                }
            }
            scan
        };
        let searched = scan.searched_folders().iter().map(|folder| workspace.path.join(folder));
        context.note_input(|inputs| inputs.folders.extend(searched));
        for pattern in self.rules.unmatched_includes(scan.entries())? {
            warnings.push(format!("has no file for {pattern:?} in `include`; patterns are relative to its `path`"));
        }
        for warning in warnings {
            context.warn(format!("workspace {:?} {warning}", workspace.name));
        }
        Ok(scan)
    }
}

fn needs_git(workspace: &Workspace, failure: Failure) -> Failure {
    let message = format!("workspace {:?} has `files: git`, but {}", workspace.name, failure.message);
    Failure::new(message, format!("{}, or set `files: folder`", failure.hint.unwrap_or_default()))
}

pub(super) fn warn_if_large(context: &Context, workspace: &str, entries: &[Entry]) {
    let total: u64 = entries.iter().map(Entry::size).sum();
    if total <= SURPRISING_SIZE {
        return;
    }
    let mut largest: Vec<&Entry> = entries.iter().collect();
    largest.sort_by_key(|entry| std::cmp::Reverse(entry.size()));
    let describe = |entry: &&Entry| format!("{} ({})", entry.path.display(), ByteSize(entry.size()));
    let named: Vec<String> = largest.iter().take(3).map(describe).collect();
    context.warn(format!(
        "workspace {workspace:?} holds {}; the largest files are {}; `exclude` leaves files out",
        ByteSize(total),
        named.join(", ")
    ));
}
