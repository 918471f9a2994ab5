//! The files that a builder may read. It runs in a copy of exactly these, which are also what its key holds.

use std::fs::File;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{At, Digest, Entry, EntryKind, Failure, Folder, Hasher, Key, Layout, Selection, Stat, Tree};

use super::cached::WorkspaceBuild;
use super::files;
use crate::explain::{path_text, some_of};

/// Cargo's search for a workspace stops below a folder of this name, so a cache inside a project does no harm.
const COPY: &str = "target/package/source";

/// Paths are absolute.
#[derive(Clone)]
pub(super) struct Sources {
    workspace: PathBuf,
    /// The nearest folder above all the sources. The copy begins here.
    top: PathBuf,
    trees: Vec<(PathBuf, Arc<Tree>)>,
    /// Empty files in the copy: they must exist, but their contents do not matter.
    stubs: Vec<PathBuf>,
}

impl Sources {
    /// Only the workspace's `inputs`.
    pub(super) fn of_inputs(build: &WorkspaceBuild) -> Result<Self, Failure> {
        let workspace = build.workspace.path.clone();
        let mut sources = Self { top: workspace.clone(), workspace, trees: Vec::new(), stubs: Vec::new() };
        for input in &build.workspace.inputs {
            sources.add_path(build, input)?;
        }
        Ok(sources)
    }

    /// The workspace's files without the paths in `leave_out`, and its `inputs`.
    pub(super) fn of_workspace(build: &WorkspaceBuild, leave_out: &[&str]) -> Result<Self, Failure> {
        let mut sources = Self::of_inputs(build)?;
        sources.add_input(build, files::snapshot(&build.context, &build.workspace, leave_out)?);
        Ok(sources)
    }

    fn add_selection(&mut self, build: &WorkspaceBuild, selection: &Selection) -> Result<(), Failure> {
        self.add_input(build, Arc::new(Tree::scan(&build.context.store, selection)?));
        Ok(())
    }

    fn add_input(&mut self, build: &WorkspaceBuild, tree: Arc<Tree>) {
        self.add_tree(&tree);
        build.context.note_input(|inputs| inputs.built_from.push(tree));
    }

    pub(super) fn add_folder(
        &mut self,
        build: &WorkspaceBuild,
        folder: &Path,
        leave_out: &[&str],
    ) -> Result<(), Failure> {
        let mut selection = files::selection(&build.context, folder);
        if let Some(rules) = &mut selection.rules {
            rules.leave_out.extend(leave_out.iter().map(|name| folder.join(name)));
        }
        self.add_selection(build, &selection)
    }

    /// Adds a file or folder if it exists, even if it is ignored. For a link it also adds the target.
    pub(super) fn add_path(&mut self, build: &WorkspaceBuild, path: &Path) -> Result<(), Failure> {
        let Some(folder) = path.parent().filter(|_| path.exists()) else { return Ok(()) };
        if path.is_dir() {
            return self.add_folder(build, path, &[]);
        }
        if !self.has(path) {
            self.add_selection(build, &Selection::file(path))?;
        }
        if let Ok(target) = path.read_link()
            && target.is_relative()
        {
            let target = self.join(folder, &target);
            if !self.has(&target) {
                self.add_path(build, &target)?;
            }
        }
        Ok(())
    }

    /// Adds a folder that has been scanned already.
    pub(super) fn add_tree(&mut self, tree: &Arc<Tree>) {
        self.raise_top_to_cover(tree.root());
        self.trees.push((tree.root().to_owned(), Arc::clone(tree)));
    }

    pub(super) fn find(&self, path: &Path) -> Option<&Entry> {
        self.trees.iter().find_map(|(root, tree)| tree.find(path.strip_prefix(root).ok()?))
    }

    pub(super) fn add_stub(&mut self, path: PathBuf) {
        self.raise_top_to_cover(path.parent().unwrap_or(&path));
        self.stubs.push(path);
    }

    pub(super) fn has(&self, path: &Path) -> bool {
        self.find(path).is_some()
    }

    /// Joins and resolves `..`. The copy will reach as high as the path does on its way.
    pub(super) fn join(&mut self, folder: &Path, relative: &Path) -> PathBuf {
        let mut path = folder.to_owned();
        for part in relative.components() {
            path = join_lexically(&path, part.as_ref());
            self.raise_top_to_cover(&path);
        }
        path
    }

    pub(super) fn raise_top_to_cover(&mut self, path: &Path) {
        while !path.starts_with(&self.top) {
            if !self.top.pop() {
                break;
            }
        }
    }

    fn below_top<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.top).unwrap_or(path)
    }

    /// The path relative to the workspace, so that it is the same in every checkout.
    pub(super) fn label(&self, path: &Path) -> PathBuf {
        let shared = self.workspace.iter().zip(path).take_while(|(own, other)| own == other).count();
        self.workspace.iter().skip(shared).map(|_| "..".as_ref()).chain(path.iter().skip(shared)).collect()
    }

    /// Adds the files to the key. Returns a name for a work folder, which changes with the key's settings so far, and
    /// not with the files.
    pub(super) fn add_to(&self, key: &mut Key) -> Digest {
        key.add(
            "the workspace's place among its inputs",
            self.below_top(&self.workspace).as_os_str().as_encoded_bytes(),
        );
        let name = Hasher::default()
            .field(key.settings_digest().0)
            .field(self.workspace.as_os_str().as_encoded_bytes())
            .finish();
        key.add_list(
            "the files of neighbouring packages",
            self.stubs.iter().map(|stub| self.label(stub).into_os_string().into_encoded_bytes()),
        );
        for (root, tree) in &self.trees {
            key.add_tree(&self.label(root), tree);
        }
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

    /// Gives the copy in `work` the real files' mtimes. In the order of copying, make could take a file that was built by
    /// hand to be newer than its source.
    pub(super) async fn copy_mtimes(&self, build: &WorkspaceBuild, work: &Folder) -> Result<(), Failure> {
        let (sources, work) = (self.clone(), work.path().to_owned());
        build.blocking(move |_, _| sources.set_mtimes_in(&work)).await
    }

    fn set_mtimes_in(&self, work: &Path) -> Result<(), Failure> {
        for (root, tree) in &self.trees {
            let copy = work.join(COPY).join(self.below_top(root));
            for entry in tree.entries() {
                let modified = match entry.kind {
                    EntryKind::Link(_) => continue,
                    // As it was scanned, so that it goes with the contents that were copied.
                    EntryKind::File { .. } => entry.stat().modified(),
                    EntryKind::Folder => match Stat::of_path(&root.join(&entry.path)) {
                        Some(stat) => stat.modified(),
                        None => continue,
                    },
                };
                let path = copy.join(&entry.path);
                File::open(&path).and_then(|file| file.set_modified(modified)).at("set the time of", &path)?;
            }
        }
        Ok(())
    }

    fn copy_into(&self, build: &WorkspaceBuild, work: &Path) -> Result<PathBuf, Failure> {
        let mut layout = Layout::default();
        let mut outward = Vec::new();
        for (root, tree) in &self.trees {
            let prefix = self.below_top(root);
            layout.add_some(prefix, tree, |entry| match &entry.kind {
                EntryKind::Link(target) if leads_outside(&prefix.join(&entry.path), target) => {
                    outward.push(path_text(&self.label(&root.join(&entry.path))));
                    false
                }
                _ => true,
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
        for stub in &self.stubs {
            layout.add_empty(self.below_top(stub));
        }
        let copy = work.join(COPY);
        layout.write(&build.context.store, &copy)?;
        Ok(copy.join(self.below_top(&self.workspace)).components().collect())
    }
}

/// Resolves `..` without looking at the disk.
pub(super) fn join_lexically(folder: &Path, relative: &Path) -> PathBuf {
    let mut path = folder.to_owned();
    for part in relative.components() {
        match part {
            Component::ParentDir => _ = path.pop(),
            Component::CurDir => {}
            other => path.push(other),
        }
    }
    path
}

/// Whether a link leads out of the folder that its own path is relative to.
fn leads_outside(link: &Path, target: &Path) -> bool {
    let mut depth = link.iter().count() - 1;
    for part in target.components() {
        match part {
            Component::Normal(_) => depth += 1,
            Component::CurDir => {}
            Component::ParentDir if depth > 0 => depth -= 1,
            _ => return true,
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_leads_outside_if_it_is_absolute_or_ever_climbs_above_the_top() {
        for (target, expected) in [("b", false), ("../b", false), ("../../b", true), ("../../a/b", true), ("/b", true)]
        {
            assert_eq!(leads_outside(Path::new("a/link"), Path::new(target)), expected, "{target}");
        }
    }
}
