//! Copies trees into a folder. A file that is already right keeps its mtime and any other gets a fresh one, since
//! Cargo judges by mtimes.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use super::{Entry, EntryKind, Selection, Tree};
use crate::disk::remove_all;
use crate::failure::{At, Failure};
use crate::store::Store;

enum Item<'a> {
    Folder,
    EmptyFile,
    Copy(&'a Tree, &'a Entry),
}

/// What a folder is to hold.
#[derive(Default)]
pub struct Layout<'a>(BTreeMap<PathBuf, Item<'a>>);

impl<'a> Layout<'a> {
    pub fn add_tree(&mut self, prefix: &Path, tree: &'a Tree) {
        self.add_some(prefix, tree, |_| true);
    }

    /// Adds the entries for which `keep` is true. Where two trees have a file at one path, the first stays.
    pub fn add_some(&mut self, prefix: &Path, tree: &'a Tree, mut keep: impl FnMut(&Entry) -> bool) {
        self.add_folder(prefix);
        for entry in tree.entries().iter().filter(|entry| keep(entry)) {
            let path = prefix.join(&entry.path);
            self.add_folder(path.parent().unwrap_or(prefix));
            if entry.is_folder() {
                self.add_folder(&path);
            } else {
                self.0.entry(path).or_insert(Item::Copy(tree, entry));
            }
        }
    }

    /// Adds an empty file, unless something is there.
    pub fn add_empty(&mut self, path: &Path) {
        self.add_folder(path.parent().unwrap_or(Path::new("")));
        self.0.entry(path.to_owned()).or_insert(Item::EmptyFile);
    }

    /// A folder wins over a link of the same name, so nothing is ever written through a link.
    fn add_folder(&mut self, path: &Path) {
        for folder in path.ancestors().filter(|folder| *folder != Path::new("")) {
            if matches!(self.0.get(folder), Some(Item::Folder)) {
                break;
            }
            self.0.insert(folder.to_owned(), Item::Folder);
        }
    }

    /// Makes `target` hold this layout and nothing else.
    pub fn write(&self, store: &Store, target: &Path) -> Result<(), Failure> {
        if fs::read_dir(target).is_ok_and(|mut listing| listing.next().is_some()) {
            if let Ok(present) = Tree::scan(store, &Selection::all(target))
                && self.update(target, present.entries()).is_ok()
            {
                return Ok(());
            }
            // A builder may have left files that cannot be read, or cannot be removed one by one.
            remove_all(target).at("remove", target)?;
        }
        fs::create_dir_all(target).at("create", target)?;
        self.update(target, &[])
    }

    fn update(&self, target: &Path, present: &[Entry]) -> Result<(), Failure> {
        let mut missing: BTreeMap<&Path, &Item> = self.0.iter().map(|(path, item)| (path.as_path(), item)).collect();
        for entry in present.iter().rev() {
            let is_right = match self.0.get(&entry.path) {
                Some(Item::Folder) => entry.kind == EntryKind::Folder,
                Some(Item::EmptyFile) => entry.kind == EntryKind::File { executable: false, size: 0 },
                Some(Item::Copy(_, wanted)) => wanted.is_same_as(entry),
                None => false,
            };
            if is_right {
                missing.remove(entry.path.as_path());
            } else {
                let path = target.join(&entry.path);
                remove_all(&path).at("remove", &path)?;
            }
        }
        let (folders, files): (Vec<_>, Vec<_>) =
            missing.into_iter().partition(|(_, item)| matches!(item, Item::Folder));
        for (path, item) in folders {
            item.create(&target.join(path))?;
        }
        files.par_iter().try_for_each(|(path, item)| item.create(&target.join(path)))
    }
}

impl Item<'_> {
    fn create(&self, path: &Path) -> Result<(), Failure> {
        let mode = match self {
            Self::Copy(_, Entry { kind: EntryKind::Link(target), .. }) => {
                return symlink(target, path).at("create", path);
            }
            Self::Folder => {
                fs::create_dir(path).at("create", path)?;
                0o755
            }
            Self::EmptyFile => {
                File::create_new(path).at("create", path)?;
                0o644
            }
            Self::Copy(tree, entry) => {
                entry.copy(tree.root(), &mut File::create_new(path).at("create", path)?, path)?;
                if entry.is_executable() { 0o755 } else { 0o644 }
            }
        };
        fs::set_permissions(path, Permissions::from_mode(mode)).at("create", path)
    }
}
