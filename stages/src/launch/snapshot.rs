//! The stage that copies a workspace's own files into the store, for a local job whose plan must wait for a builder.
//!
//! Without it those files would be read only when the builder ends. By then an upstream job may be running, and the user
//! editing again.

use std::path::Path;

use podwright_engine::{Failure, Handle, Key, Layout, Lookup, Produced, Stage, StageKey, Store, Tree, blocking};

use super::local_files::is_source;
use crate::builders::Built;

pub(crate) struct Snapshot {
    pub store: Store,
    pub build: Handle<Built>,
    /// Differs for each stage, so that the engine merges none.
    pub id: String,
}

fn copy_into_store(store: &Store, tree: &Tree) -> Result<(), Failure> {
    if store.get_tree(tree.digest()).is_none() {
        let folder = store.new_folder()?;
        let mut layout = Layout::default();
        layout.add_tree(Path::new(""), tree);
        layout.write(store, folder.path())?;
        store.put_tree(folder)?;
    }
    Ok(())
}

/// It has no output: whoever needs a copy finds it in the store, under the digest of its original.
impl Stage for Snapshot {
    type Facts = ();
    type Record = ();
    type Output = ();
    const KIND: &'static str = super::PLAN_KIND;
    const REVISION: u32 = 1;

    async fn observe(&self, key: &mut Key) -> Result<(), Failure> {
        key.add("the snapshot", &self.id);
        Ok(())
    }

    async fn lookup(&self, _: StageKey, _: &mut (), _: Option<()>) -> Result<Lookup<()>, Failure> {
        Ok(Lookup::Hit(()))
    }

    async fn after_hit(&self, _: StageKey, _: (), _: &()) -> Result<(), Failure> {
        let store = self.store.clone();
        let built = self.build.get()?;
        blocking(move || {
            for piece in built.pieces.iter().filter(|piece| is_source(piece)) {
                copy_into_store(&store, &piece.tree)?;
            }
            Ok(())
        })
        .await
    }

    async fn run(&self, _: StageKey, _: ()) -> Result<Produced<(), ()>, Failure> {
        Ok(Produced::new((), None))
    }
}
