//! Trees in the store. Each is named by its digest, and is scanned again whenever it is opened.

use super::{Scan, Selection, Tree};
use crate::digest::Digest;
use crate::failure::Failure;
use crate::store::{Folder, Store};

impl Store {
    /// Keeps a folder from `new_folder`.
    pub fn put_tree(&self, mut folder: Folder) -> Result<Tree, Failure> {
        let tree = Scan::new(self, &Selection::all(folder.path()))?.finish_uncached()?;
        if self.keep_folder(&mut folder, tree.digest).is_err() {
            // The name is taken, by the same tree or by a damaged one.
            if let Some(same) = self.get_tree(tree.digest) {
                return Ok(same);
            }
            self.discard_kept_folder(tree.digest);
            self.keep_folder(&mut folder, tree.digest)?;
        }
        Ok(tree.held_in(folder))
    }

    pub fn get_tree(&self, digest: Digest) -> Option<Tree> {
        let folder = self.kept_folder(digest)?;
        let tree = Tree::scan(self, &Selection::all(folder.path())).ok()?;
        if tree.digest == digest { Some(tree.held_in(folder)) } else { None }
    }
}

impl Tree {
    fn held_in(self, folder: Folder) -> Self {
        Self { root: folder.path().to_owned(), _folder: Some(folder), ..self }
    }
}
