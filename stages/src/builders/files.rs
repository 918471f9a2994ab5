//! The build of a workspace that ships its own files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytesize::ByteSize;
use podwright_engine::{
    Entry, Failure, Key, Lookup, Planned, Produced, Rules, Scan, Selection, Stage, StageKey, Tree, blocking,
};
use podwright_spec::Workspace;

use super::{Built, Destination, Piece};
use crate::context::Context;
use crate::image::pack_scan;
use crate::lock_file::LockFile;

const SURPRISING_SIZE: u64 = 500 << 20;

pub(super) struct Files {
    pub context: Arc<Context>,
    pub workspace: Workspace,
}

/// The files under `root`, less what ignore files name and what is Podwright's own.
pub(super) fn selection(context: &Context, root: &Path) -> Selection {
    let request = &context.request;
    let workflow = &request.workflow;
    let own_file = workflow.root.join(workflow.source.path.file_name().unwrap_or_default());
    let folders =
        [&request.cache_dir, &request.state_dir].into_iter().chain(&request.oci_layout).map(|folder| real_path(folder));
    let mut leave_out: Vec<PathBuf> = folders.chain([own_file, LockFile::path(workflow)]).collect();
    leave_out.retain(|path| path.starts_with(root));
    Selection { rules: Some(Rules { exclude: Vec::new(), leave_out }), ..Selection::all(root) }
}

pub(super) fn workspace_selection(context: &Context, workspace: &Workspace) -> Selection {
    let mut selection = selection(context, &workspace.path);
    if let Some(rules) = &mut selection.rules {
        rules.exclude.clone_from(&workspace.exclude);
        rules.leave_out.extend(
            context
                .request
                .workflow
                .workspaces
                .values()
                .map(|other| other.path.clone())
                .filter(|path| path.starts_with(&workspace.path)),
        );
    }
    selection
}

/// Free of links as far as it exists.
fn real_path(path: &Path) -> PathBuf {
    let existing =
        |above: &Path| Some(above.canonicalize().ok()?.join(path.strip_prefix(above).ok()?).components().collect());
    path.ancestors().find_map(existing).unwrap_or_else(|| path.to_owned())
}

fn warn_if_large(context: &Context, workspace: &str, entries: &[Entry]) {
    let total: u64 = entries.iter().map(Entry::size).sum();
    if total > SURPRISING_SIZE {
        let mut largest: Vec<&Entry> = entries.iter().collect();
        largest.sort_by_key(|entry| std::cmp::Reverse(entry.size()));
        let named: Vec<String> = largest
            .iter()
            .take(3)
            .map(|entry| format!("{} ({})", entry.path.display(), ByteSize(entry.size())))
            .collect();
        context.warn(format!(
            "workspace {workspace:?} holds {}; the largest files are {}; `exclude` leaves files out",
            ByteSize(total),
            named.join(", ")
        ));
    }
}

impl Files {
    fn built(&self, tree: &Arc<Tree>) -> Built {
        let piece = Piece {
            tree: Arc::clone(tree),
            to: Destination::of(&self.workspace),
            are_packages: false,
            has_built_programs: false,
        };
        Built { pieces: vec![piece], search_paths: Vec::new() }
    }
}

impl Stage for Files {
    type Facts = Arc<Tree>;
    type Record = ();
    type Output = Built;
    const KIND: &'static str = "build";
    const REVISION: u32 = 1;

    async fn observe(&self, key: &mut Key) -> Result<Arc<Tree>, Failure> {
        let (context, to) = (Arc::clone(&self.context), Destination::of(&self.workspace));
        let selection = workspace_selection(&context, &self.workspace);
        key.add("the workspace's name, dest or owner", format!("files {to:?}"));
        let tree = blocking(move || {
            let scan = Scan::new(&context.store, &selection)?;
            warn_if_large(&context, &to.workspace, scan.entries());
            // Elsewhere than under /ws, the layers depend on what the base has there.
            if scan.is_first() && context.makes_images() && !context.request.only_plan && to.dest.starts_with("/ws/") {
                pack_scan(&context, &scan, &selection.root, &to)?;
            }
            scan.finish().map(Arc::new)
        });
        let tree = tree.await?;
        key.add_tree(Path::new(""), &tree);
        Ok(tree)
    }

    async fn lookup(&self, _: StageKey, tree: &mut Arc<Tree>, record: Option<()>) -> Result<Lookup<Built>, Failure> {
        Ok(record.map_or(Lookup::Miss, |()| Lookup::Hit(self.built(tree))))
    }

    async fn run(&self, _: StageKey, tree: Arc<Tree>) -> Result<Produced<Built, ()>, Failure> {
        Ok(Produced::new(self.built(&tree), Some(())))
    }

    async fn plan(&self, _: StageKey, tree: Arc<Tree>) -> Result<Planned<Built>, Failure> {
        Ok(Planned { output: Some(self.built(&tree)), found: None })
    }
}
