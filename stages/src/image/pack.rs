//! Makes layers. A layer's digest is remembered by what is in it, and its bytes are made again whenever they are gone.

use std::fs::File;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use podwright_engine::{At, Digest, Failure, Scan, Tree, blocking};
use podwright_oci::{Blocks, Earlier, Layer};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::duplicates;
use super::grouping::{self, Bucket};
use super::layer::{LayerSource, WrittenLayer};
use super::placement::Placement;
use crate::blobs::blob_name;
use crate::builders::{Destination, Piece};
use crate::context::Context;
use crate::unusable_files::warning;

/// How many layers are written at once. Compression uses all cores in any case.
const MOST_WRITERS: usize = 8;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Packed {
    pub layer: Layer,
    /// Warnings about its files.
    pub(super) warnings: Vec<String>,
}

/// The layer that was last written for a bucket.
#[derive(Serialize, Deserialize)]
struct LastVersion {
    blob: Digest,
    blocks: Blocks,
}

/// How to make one layer.
#[derive(Clone)]
pub(crate) struct Recipe {
    pub(super) bucket: Bucket,
    pub workspace: String,
    tree: Arc<Tree>,
    members: Arc<[usize]>,
    placement: Arc<Placement>,
}

impl Recipe {
    pub(crate) fn for_piece(piece: &Piece, placement: &Arc<Placement>, coarseness: u32) -> Vec<Self> {
        let mut recipes = Vec::new();
        for (bucket, members) in grouping::group(piece.tree.entries(), piece.are_packages, coarseness) {
            recipes.push(Self {
                bucket,
                workspace: piece.to.workspace.clone(),
                tree: Arc::clone(&piece.tree),
                members: members.into(),
                placement: Arc::clone(placement),
            });
        }
        recipes
    }

    pub(crate) fn has_packages(&self) -> bool {
        self.bucket.tier == grouping::Tier::Packages
    }

    fn source(&self) -> LayerSource<'_> {
        LayerSource {
            bucket: self.bucket,
            workspace: &self.workspace,
            root: self.tree.root(),
            entries: self.tree.entries(),
            members: &self.members,
            placement: &self.placement,
        }
    }

    /// One layer for each recipe. Only those that the store does not remember are written.
    pub(crate) async fn pack(context: &Arc<Context>, recipes: &[Recipe]) -> Result<Vec<Packed>, Failure> {
        let (context, recipes) = (Arc::clone(context), recipes.to_vec());
        blocking(move || {
            let keys: Vec<Digest> = recipes.par_iter().map(|recipe| recipe.source().cache_key()).collect();
            let mut layers: Vec<Option<Packed>> = keys.iter().map(|key| context.store.get(*key)).collect();
            let missing: Vec<_> = layers.iter_mut().enumerate().filter(|(_, layer)| layer.is_none()).collect();
            if !missing.is_empty() {
                let _turn = context.packer.wait_for_turn();
                in_parallel(missing, |(index, layer)| {
                    // Another image may have written the layer during the wait.
                    *layer = match context.store.get(keys[index]) {
                        Some(packed) => Some(packed),
                        None => Some(write_layer(&context, &recipes[index].source())?),
                    };
                    Ok(())
                })?;
            }
            Ok(layers.into_iter().flatten().collect())
        })
        .await
    }

    /// The bytes of the layer that this recipe gave.
    pub(crate) async fn open(
        &self,
        context: &Arc<Context>,
        digest: podwright_oci::Digest,
    ) -> Result<Arc<File>, Failure> {
        let (context, recipe) = (Arc::clone(context), self.clone());
        blocking(move || {
            if let Some(file) = context.packer.written(digest) {
                return Ok(file);
            }
            if let Some(file) = context.store.get_blob(blob_name(digest)) {
                return Ok(Arc::new(file));
            }
            write_layer(&context, &recipe.source())?;
            context.packer.written(digest).ok_or_else(|| {
                Failure::new(
                    format!("a layer of workspace {:?} no longer has the digest {digest}", recipe.workspace),
                    "run `podwright gc --all`, and report this",
                )
            })
        })
        .await
    }
}

/// Packs files that are not hashed yet, and hashes them on the way.
pub(crate) fn pack_scan(context: &Arc<Context>, scan: &Scan, root: &Path, to: &Destination) -> Result<(), Failure> {
    let (placement, entries) = (&Placement::plain(to), scan.entries());
    duplicates::hash_candidates(entries, root)?;
    let _turn = context.packer.wait_for_turn();
    in_parallel(grouping::group(entries, false, 0).into_iter().collect(), |(bucket, members)| {
        let source = LayerSource { bucket, workspace: &to.workspace, root, entries, members: &members, placement };
        write_layer(context, &source).map(drop)
    })
}

/// Stops at the first failure. It has threads of its own, since each waits for the compression that runs on rayon's.
fn in_parallel<T: Send>(items: Vec<T>, work: impl Fn(T) -> Result<(), Failure> + Sync) -> Result<(), Failure> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    // More threads than cores, since each also waits for the disk.
    let threads = (cores + 2).min(MOST_WRITERS).min(items.len());
    let queue = Mutex::new(items.into_iter());
    let first_failure = OnceLock::new();
    let runtime = tokio::runtime::Handle::current();
    let worker = || {
        let _runtime = runtime.enter();
        while first_failure.get().is_none() {
            let Some(item) = queue.lock().next() else { break };
            if let Err(failure) = work(item) {
                _ = first_failure.set(failure);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            scope.spawn(worker);
        }
        worker();
    });
    first_failure.into_inner().map_or(Ok(()), Err)
}

/// Writes the layer, stores it, and starts its upload.
fn write_layer(context: &Arc<Context>, source: &LayerSource) -> Result<Packed, Failure> {
    let store = &context.store;
    let last_version_key = source.last_version_key(&context.scope());
    let last_version: Option<LastVersion> = last_version_key.and_then(|key| store.get(key));
    let earlier = last_version.and_then(|last| Some(Earlier::new(store.get_blob(last.blob)?, &last.blocks)));
    let draft = store.new_file()?;
    let WrittenLayer { layer, blocks, secrets } = source.write(draft.as_file(), draft.path(), earlier)?;

    let file = Arc::new(draft.as_file().try_clone().at("open", draft.path())?);
    context.packer.add_written(layer.digest, Arc::clone(&file));
    let secrets_warning =
        warning(source.workspace, "what looks like a secret", &secrets, "leave it out with `exclude`");
    if let Some(warning) = &secrets_warning {
        // This layer waits for the push stage, which gives the user more time to interrupt.
        context.warn(warning.clone());
    } else if let Some(uploader) = &context.uploader {
        uploader.upload_early(layer, source.workspace, file);
    }

    let blob = blob_name(layer.digest);
    store.put_blob(draft, blob)?;
    if let Some(key) = last_version_key {
        store.put(key, &LastVersion { blob, blocks })?;
    }
    let packed = Packed { layer, warnings: secrets_warning.into_iter().collect() };
    store.put(source.cache_key(), &packed)?;
    Ok(packed)
}
