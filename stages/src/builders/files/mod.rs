//! The build stage of a workspace that ships its own files.

mod git_comparison;
mod selection;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{Failure, Key, Lookup, Planned, Produced, Stage, StageKey, Tree, blocking};
use podwright_spec::Workspace;

pub(super) use self::selection::selection;
use self::selection::{WorkspaceFiles, warn_if_large};
use super::{Built, Destination, Piece};
use crate::context::Context;
use crate::image::pack_scan;
use crate::unusable_files::DamagedFiles;

pub(super) struct Files {
    context: Arc<Context>,
    workspace: Arc<Workspace>,
    /// The snapshot that `prepare` took, if it had work to do.
    prepared: Option<Arc<Tree>>,
}

/// The files of any workspace. `leave_out` is relative to it. This blocks.
pub(crate) fn snapshot(context: &Context, workspace: &Workspace, leave_out: &[&str]) -> Result<Arc<Tree>, Failure> {
    let tree = Arc::new(WorkspaceFiles::new(context, workspace, leave_out).scan()?.finish()?);
    context.note_input(|inputs| inputs.shipped.push(Arc::clone(&tree)));
    Ok(tree)
}

/// The workspace's files that are in these files or folders of it. None is read. This blocks.
pub(super) fn paths_in(context: &Context, workspace: &Workspace, places: &[&str]) -> Result<Vec<PathBuf>, Failure> {
    if !places.iter().any(|place| workspace.path.join(place).exists()) {
        return Ok(Vec::new());
    }
    let scan = WorkspaceFiles::new(context, workspace, &[]).scan()?;
    let paths = scan.entries().iter().filter(|entry| !entry.is_folder()).map(|entry| &entry.path);
    Ok(paths.filter(|path| places.iter().any(|place| path.starts_with(place))).cloned().collect())
}

impl Files {
    pub(super) fn new(context: &Arc<Context>, workspace: &Workspace) -> Self {
        Self { context: Arc::clone(context), workspace: Arc::new(workspace.clone()), prepared: None }
    }

    async fn scan(&self) -> Result<Arc<Tree>, Failure> {
        let (context, workspace) = (Arc::clone(&self.context), Arc::clone(&self.workspace));
        blocking(move || {
            let scan = WorkspaceFiles::new(&context, &workspace, &[]).scan()?;
            warn_if_large(&context, &workspace.name, scan.entries());
            scan.finish().map(Arc::new)
        })
        .await
    }

    async fn find_damage(&self, tree: &Arc<Tree>) -> Result<DamagedFiles, Failure> {
        let tree = Arc::clone(tree);
        blocking(move || Ok(DamagedFiles::find(&tree))).await
    }

    fn output(&self, tree: &Arc<Tree>, damaged: &DamagedFiles) -> Built {
        for warning in damaged.warnings(&self.workspace.name) {
            self.context.warn(warning);
        }
        let piece = Piece {
            tree: Arc::clone(tree),
            to: Destination::of(&self.workspace),
            are_packages: false,
            has_built_programs: false,
        };
        Built::of_files(vec![piece])
    }
}

impl Stage for Files {
    type Facts = Arc<Tree>;
    type Record = DamagedFiles;
    type Output = Built;
    const KIND: &'static str = "build";
    const REVISION: u32 = 2;

    /// A folder that was never scanned is packed and uploaded while it is hashed, so that each file is read once.
    async fn prepare(&mut self) -> Result<(), Failure> {
        let (context, workspace) = (Arc::clone(&self.context), Arc::clone(&self.workspace));
        // Outside /ws, the layers depend on what the base has there.
        let can_pack = context.makes_images() && workspace.dest.starts_with("/ws/");
        if !can_pack || WorkspaceFiles::new(&context, &workspace, &[]).was_scanned() {
            return Ok(());
        }
        let tree = blocking(move || {
            let scan = WorkspaceFiles::new(&context, &workspace, &[]).scan()?;
            warn_if_large(&context, &workspace.name, scan.entries());
            pack_scan(&context, &scan, &workspace.path, &Destination::of(&workspace))?;
            scan.finish()
        });
        self.prepared = Some(Arc::new(tree.await?));
        Ok(())
    }

    async fn observe(&self, key: &mut Key) -> Result<Arc<Tree>, Failure> {
        let (user, group) = self.workspace.owner.unwrap_or_default();
        key.add("the workspace's name", &self.workspace.name);
        key.add("`dest`", &self.workspace.dest);
        key.add("`owner`", format!("{user}:{group}"));
        let tree = match &self.prepared {
            Some(tree) => Arc::clone(tree),
            None => self.scan().await?,
        };
        self.context.note_input(|inputs| inputs.shipped.push(Arc::clone(&tree)));
        key.add_tree(Path::new(""), &tree);
        Ok(tree)
    }

    async fn lookup(
        &self,
        _: StageKey,
        tree: &mut Arc<Tree>,
        record: Option<DamagedFiles>,
    ) -> Result<Lookup<Built>, Failure> {
        Ok(record.map_or(Lookup::Miss, |damaged| Lookup::Hit(self.output(tree, &damaged))))
    }

    async fn run(&self, _: StageKey, tree: Arc<Tree>) -> Result<Produced<Built, DamagedFiles>, Failure> {
        let damaged = self.find_damage(&tree).await?;
        Ok(Produced::new(self.output(&tree, &damaged), Some(damaged)))
    }

    async fn plan(&self, _: StageKey, tree: Arc<Tree>) -> Result<Planned<Built>, Failure> {
        let damaged = self.find_damage(&tree).await?;
        Ok(Planned { output: Some(self.output(&tree, &damaged)), found: None })
    }
}
