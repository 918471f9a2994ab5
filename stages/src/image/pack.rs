//! Makes layers. A layer's digest is remembered by what is in it, and its bytes are made again whenever they are gone.

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use podwright_engine::{At, Digest, Failure, Scan, Tree, blocking};
use podwright_oci::{Blocks, Earlier, Layer};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::blob_name;
use super::grouping::{self, Bucket};
use super::layer::Job;
use super::placement::Placement;
use crate::builders::{Destination, Piece};
use crate::context::Context;
use crate::explain::some_of;

/// Layers that are read at once. Compression has all cores in any case.
const MOST_WRITERS: usize = 8;

#[derive(Default)]
pub(crate) struct Packer {
    /// Held while packing, so that images which share layers make them once.
    turn: Mutex<()>,
    /// The blobs that this process wrote, which need no checking.
    written: Mutex<HashMap<podwright_oci::Digest, Arc<File>>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Packed {
    pub layer: Layer,
    /// Warnings of what is in it.
    pub(super) warnings: Vec<String>,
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
        let recipe = |(bucket, members): (Bucket, Vec<usize>)| Self {
            bucket,
            workspace: piece.to.workspace.clone(),
            tree: Arc::clone(&piece.tree),
            members: members.into(),
            placement: Arc::clone(placement),
        };
        grouping::group(piece.tree.entries(), piece.are_packages, coarseness).into_iter().map(recipe).collect()
    }

    fn job(&self) -> Job<'_> {
        Job {
            bucket: self.bucket,
            workspace: &self.workspace,
            root: self.tree.root(),
            entries: self.tree.entries(),
            members: &self.members,
            placement: &self.placement,
        }
    }

    /// The layers, made where they are not remembered.
    pub(crate) async fn pack(context: &Arc<Context>, recipes: &[Recipe]) -> Result<Vec<Packed>, Failure> {
        let (context, recipes) = (Arc::clone(context), recipes.to_vec());
        blocking(move || {
            let jobs: Vec<(Job, Digest)> =
                recipes.par_iter().map(|recipe| (recipe.job(), recipe.job().name())).collect();
            let mut known: Vec<Option<Packed>> = jobs.iter().map(|(_, name)| context.store.get(*name)).collect();
            if known.iter().any(Option::is_none) {
                let _turn = context.packer.turn.lock();
                let missing: Vec<_> = jobs.iter().zip(&mut known).filter(|(_, known)| known.is_none()).collect();
                side_by_side(missing, |((job, name), known)| {
                    *known = Some(context.store.get(*name).map_or_else(|| make(&context, job), Ok)?);
                    Ok(())
                })?;
            }
            Ok(known.into_iter().flatten().collect())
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
            let written = || context.packer.written.lock().get(&digest).cloned();
            if let Some(file) = written().or_else(|| context.store.get_blob(blob_name(digest)).map(Arc::new)) {
                return Ok(file);
            }
            make(&context, &recipe.job())?;
            written().ok_or_else(|| {
                Failure::new(
                    "a layer came out differently than the cache remembers",
                    "run `podwright gc --all`, and report this",
                )
            })
        })
        .await
    }
}

/// Packs a folder that has never been seen while hashing it, so that each file is read once.
pub(crate) fn pack_scan(context: &Arc<Context>, scan: &Scan, root: &Path, to: &Destination) -> Result<(), Failure> {
    let (placement, entries) = (&Placement::plain(to), scan.entries());
    let _turn = context.packer.turn.lock();
    side_by_side(grouping::group(entries, false, 0).into_iter().collect(), |(bucket, members)| {
        make(context, &Job { bucket, workspace: &to.workspace, root, entries, members: &members, placement }).map(drop)
    })
}

/// On threads of their own, since each waits for the compression that runs on rayon's.
fn side_by_side<T: Send>(items: Vec<T>, work: impl Fn(T) -> Result<(), Failure> + Sync) -> Result<(), Failure> {
    // More than the cores, since each also waits for the disk.
    let count = (std::thread::available_parallelism().map_or(1, usize::from) + 2).min(MOST_WRITERS).min(items.len());
    let (queue, failure, runtime) =
        (Mutex::new(items.into_iter()), Mutex::new(None), tokio::runtime::Handle::current());
    let next = || queue.lock().next().filter(|_| failure.lock().is_none());
    let worker = || {
        let _runtime = runtime.enter();
        std::iter::from_fn(next)
            .filter_map(|item| work(item).err())
            .for_each(|error| _ = failure.lock().get_or_insert(error));
    };
    std::thread::scope(|scope| {
        (1..count).for_each(|_| _ = scope.spawn(worker));
        worker();
    });
    failure.lock().take().map_or(Ok(()), Err)
}

/// Writes the layer, and starts its upload.
fn make(context: &Arc<Context>, job: &Job) -> Result<Packed, Failure> {
    let (draft, lineage) = (context.store.new_file()?, job.lineage(&context.scope()));
    let last: Option<(Digest, Blocks)> = lineage.and_then(|name| context.store.get(name));
    let earlier = last.and_then(|(blob, blocks)| Some(Earlier::new(context.store.get_blob(blob)?, &blocks)));
    let (layer, blocks, secrets) = job.write(draft.as_file(), draft.path(), earlier)?;
    let warning = format!(
        "workspace {:?} ships what looks like a secret: {}; leave it out with `exclude`",
        job.workspace,
        some_of(&secrets)
    );
    let packed = Packed { layer, warnings: if secrets.is_empty() { Vec::new() } else { vec![warning] } };
    packed.warnings.iter().for_each(|warning| context.warn(warning.clone()));

    let file = Arc::new(draft.as_file().try_clone().at("open", draft.path())?);
    context.packer.written.lock().insert(layer.digest, Arc::clone(&file));
    // What is warned of waits for the push, which leaves the user the longest time to stop it.
    if let Some(uploader) = &context.uploader
        && packed.warnings.is_empty()
    {
        uploader.upload_early(layer, job.workspace, file);
    }
    context.store.put_blob(draft, blob_name(layer.digest))?;
    lineage.map_or(Ok(()), |name| context.store.put(name, &(blob_name(layer.digest), blocks)))?;
    context.store.put(job.name(), &packed).map(|()| packed)
}
