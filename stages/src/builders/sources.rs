//! The files that a builder may read. It runs in a copy of exactly these, which are also what its key holds.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{Digest, Entry, EntryKind, Failure, Folder, Hasher, Key, Layout, Selection, Tree};

use super::cached::WorkspaceBuild;
use super::files;
use crate::explain::some_of;

/// Cargo's search for a workspace stops below a folder of this name, so a cache inside a project does no harm.
const COPY: &str = "target/package/source";

/// Paths are absolute.
#[derive(Clone)]
pub(super) struct Sources {
    home: PathBuf,
    /// The highest folder that any of the paths passes through.
    top: PathBuf,
    trees: Vec<(PathBuf, Arc<Tree>)>,
    /// Files that must exist, but whose contents do not matter.
    stubs: Vec<PathBuf>,
}

impl Sources {
    /// Only the workspace's `inputs`.
    pub(super) fn of_inputs(build: &WorkspaceBuild) -> Result<Self, Failure> {
        let home = build.workspace.path.clone();
        let mut sources = Self { top: home.clone(), home, trees: Vec::new(), stubs: Vec::new() };
        build.workspace.inputs.iter().try_for_each(|input| sources.add_path(build, input))?;
        Ok(sources)
    }

    /// The workspace's files, less the folders named in `leave_out`, and its `inputs`.
    pub(super) fn of_workspace(build: &WorkspaceBuild, leave_out: &[&str]) -> Result<Self, Failure> {
        let mut sources = Self::of_inputs(build)?;
        sources.add(build, files::workspace_selection(&build.context, &build.workspace), leave_out)?;
        Ok(sources)
    }

    fn add(&mut self, build: &WorkspaceBuild, mut selection: Selection, leave_out: &[&str]) -> Result<(), Failure> {
        let root = selection.root.clone();
        selection
            .rules
            .iter_mut()
            .for_each(|rules| rules.leave_out.extend(leave_out.iter().map(|name| root.join(name))));
        self.reach(&root);
        self.trees.push((root, Arc::new(Tree::scan(&build.context.store, &selection)?)));
        Ok(())
    }

    pub(super) fn add_folder(
        &mut self,
        build: &WorkspaceBuild,
        folder: &Path,
        leave_out: &[&str],
    ) -> Result<(), Failure> {
        self.add(build, files::selection(&build.context, folder), leave_out)
    }

    /// Adds a file or folder if it exists, even if it is ignored; for a link, also what it leads to.
    pub(super) fn add_path(&mut self, build: &WorkspaceBuild, path: &Path) -> Result<(), Failure> {
        let (Some(folder), true) = (path.parent(), path.exists()) else { return Ok(()) };
        if path.is_dir() {
            return self.add_folder(build, path, &[]);
        }
        if !self.has(path) {
            self.add(build, Selection::file(path), &[])?;
        }
        match path.read_link() {
            Ok(target) if target.is_relative() => {
                let target = self.join(folder, &target);
                if self.has(&target) { Ok(()) } else { self.add_path(build, &target) }
            }
            _ => Ok(()),
        }
    }

    /// Adds a folder that has been scanned already.
    pub(super) fn add_tree(&mut self, tree: &Arc<Tree>) {
        self.reach(tree.root());
        self.trees.push((tree.root().to_owned(), Arc::clone(tree)));
    }

    pub(super) fn find(&self, path: &Path) -> Option<&Entry> {
        self.trees.iter().find_map(|(root, tree)| tree.find(path.strip_prefix(root).ok()?))
    }

    pub(super) fn add_stub(&mut self, path: PathBuf) {
        self.reach(path.parent().unwrap_or(&path));
        self.stubs.push(path);
    }

    pub(super) fn has(&self, path: &Path) -> bool {
        self.find(path).is_some()
    }

    /// Works out `..`, and makes sure that the copy has the folders passed on the way.
    pub(super) fn join(&mut self, folder: &Path, relative: &Path) -> PathBuf {
        let mut path = folder.to_owned();
        for part in relative.components() {
            match part {
                Component::ParentDir => _ = path.pop(),
                Component::CurDir => {}
                other => path.push(other),
            }
            self.reach(&path);
        }
        path
    }

    fn reach(&mut self, path: &Path) {
        while !path.starts_with(&self.top) && self.top.pop() {}
    }

    fn below_top<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.top).unwrap_or(path)
    }

    /// As seen from the workspace, so that it is the same in every checkout.
    pub(super) fn label(&self, path: &Path) -> PathBuf {
        let shared = self.home.iter().zip(path).take_while(|(own, other)| own == other).count();
        self.home.iter().skip(shared).map(|_| "..".as_ref()).chain(path.iter().skip(shared)).collect()
    }

    /// Returns a name for a work folder, which differs whenever anything but a file's contents does.
    pub(super) fn add_to(&self, key: &mut Key) -> Digest {
        key.add("the workspace's place among its inputs", self.below_top(&self.home).as_os_str().as_encoded_bytes());
        let name =
            Hasher::default().field(key.settings_digest().0).field(self.home.as_os_str().as_encoded_bytes()).finish();
        key.add_list(
            "the files of neighbouring packages",
            self.stubs.iter().map(|stub| self.label(stub).into_os_string().into_encoded_bytes()),
        );
        self.trees.iter().for_each(|(root, tree)| key.add_tree(&self.label(root), tree));
        name
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.trees.iter().flat_map(|(_, tree)| tree.entries())
    }

    /// The folder in `work` that holds the copy, and the real folder that it stands for.
    pub(super) fn copy_root(&self, work: &Path) -> (PathBuf, &Path) {
        (work.join(COPY), &self.top)
    }

    /// Brings the copy in `work` up to date, and returns the workspace's folder in it.
    pub(super) async fn copied(&self, build: &WorkspaceBuild, work: &Folder) -> Result<PathBuf, Failure> {
        let (sources, work) = (self.clone(), work.path().to_owned());
        build.blocking(move |build, _| sources.copy_into(build, &work)).await
    }

    fn copy_into(&self, build: &WorkspaceBuild, work: &Path) -> Result<PathBuf, Failure> {
        let (mut layout, mut outward) = (Layout::default(), Vec::new());
        for (root, tree) in &self.trees {
            let prefix = self.below_top(root);
            layout.add_some(prefix, tree, |entry| {
                let stays =
                    !matches!(&entry.kind, EntryKind::Link(target) if leaves(&prefix.join(&entry.path), target));
                outward.extend((!stays).then(|| self.label(&root.join(&entry.path)).display().to_string()));
                stays
            });
        }
        if !outward.is_empty() {
            let advice = "make them relative and list their targets in `inputs`, or `exclude` them";
            build.context.warn(format!(
                "the builder of workspace {:?} does not see links that lead outside it: {}; {advice}",
                build.workspace.name,
                some_of(&outward)
            ));
        }
        self.stubs.iter().for_each(|stub| layout.add_empty(self.below_top(stub)));
        let copy = work.join(COPY);
        layout.write(&build.context.store, &copy)?;
        Ok(copy.join(self.below_top(&self.home)).components().collect())
    }
}

/// Whether a link at this relative path leads above where the path begins.
fn leaves(link: &Path, target: &Path) -> bool {
    let step = |depth: usize, part: Component| match part {
        Component::Normal(_) => Some(depth + 1),
        Component::CurDir => Some(depth),
        Component::ParentDir => depth.checked_sub(1),
        _ => None,
    };
    target.components().try_fold(link.iter().count() - 1, step).is_none()
}
