//! Follows a piece's symbolic links as the image will, to find those that lead nowhere.

use std::path::{Component, Path, PathBuf};

use podwright_engine::{EntryKind, Tree};

/// As many as Linux follows.
const MOST_HOPS: usize = 40;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum LinkEnd {
    Shipped,
    /// In a shipped folder that does not hold it, or in a loop.
    Missing,
    /// At this absolute path, where only the base or a volume could have something.
    Outside(PathBuf),
}

/// The trees that an image gets, each with its absolute path there.
pub(super) struct ShippedTrees<'a>(pub Vec<(PathBuf, &'a Tree)>);

impl ShippedTrees<'_> {
    fn kind_at(&self, path: &Path) -> Option<&EntryKind> {
        if self.0.iter().any(|(root, _)| root.starts_with(path)) {
            return Some(&EntryKind::Folder);
        }
        self.0.iter().find_map(|(root, tree)| Some(&tree.find(path.strip_prefix(root).ok()?)?.kind))
    }

    /// `path` is absolute.
    pub(super) fn follow(&self, path: &Path) -> LinkEnd {
        let mut reached = PathBuf::new();
        let mut remaining = path.to_owned();
        let mut hops = 0;
        loop {
            let mut components = remaining.components();
            let Some(next) = components.next() else { return LinkEnd::Shipped };
            let mut rest = components.as_path().to_owned();
            match next {
                Component::ParentDir => _ = reached.pop(),
                Component::CurDir => {}
                _ => reached.push(next),
            }
            match self.kind_at(&reached) {
                Some(EntryKind::Link(_)) if hops == MOST_HOPS => return LinkEnd::Missing,
                Some(EntryKind::Link(target)) => {
                    hops += 1;
                    reached.pop();
                    rest = target.join(rest);
                }
                Some(_) => {}
                None if self.0.iter().any(|(root, _)| reached.starts_with(root)) => return LinkEnd::Missing,
                None => return LinkEnd::Outside(reached.join(rest)),
            }
            remaining = rest;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use podwright_engine::{Selection, Store};

    use super::*;

    #[test]
    fn a_link_is_followed_through_other_links_and_workspaces() {
        let outside = |path: &str| LinkEnd::Outside(path.into());
        let cases = [
            ("plain", "./data/file", LinkEnd::Shipped),
            ("folder", "data", LinkEnd::Shipped),
            ("chain", "folder/../plain", LinkEnd::Shipped),
            ("neighbour", "../other/data/file", LinkEnd::Shipped),
            ("absolute", "/ws/code/data", LinkEnd::Shipped),
            ("dangling", "folder/nothing", LinkEnd::Missing),
            ("loop", "loop", LinkEnd::Missing),
            ("up", "../shared/file", outside("/ws/shared/file")),
            ("mounted", "/mnt/data", outside("/mnt/data")),
        ];
        let store = Store::read_only(Path::new("unused"));
        let folder = store.new_folder().unwrap();
        std::fs::create_dir(folder.path().join("data")).unwrap();
        std::fs::write(folder.path().join("data/file"), "").unwrap();
        for (name, target, _) in &cases {
            symlink(target, folder.path().join(name)).unwrap();
        }
        let tree = Tree::scan(&store, &Selection::all(folder.path())).unwrap();
        let trees = ShippedTrees(vec![("/ws/code".into(), &tree), ("/ws/other".into(), &tree)]);
        for (name, _, end) in cases {
            assert_eq!(trees.follow(&Path::new("/ws/code").join(name)), end, "{name}");
        }
    }
}
