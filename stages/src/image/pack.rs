//! Makes layers. A layer's digest is remembered by what is in it, and its bytes are made again whenever they are gone.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use podwright_engine::{At, Digest, Entry, Failure, Hasher, Kind, Scan, Tree, blocking};
use podwright_oci::{Attributes, Layer, LayerWriter};
use serde::{Deserialize, Serialize};

use super::grouping::{self, Tier};
use super::placement::Placement;
use super::{blob_name, secrets};
use crate::build::{Destination, Piece};
use crate::context::{Context, locked, some_of};

/// Raised whenever the same files would give other bytes.
pub(super) const REVISION: u32 = 1;
/// Smaller files are read whole.
const STREAMED_FROM: u64 = 4 << 20;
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
    pub(super) tier: Tier,
    pub workspace: String,
    tree: Arc<Tree>,
    members: Arc<[usize]>,
    placement: Arc<Placement>,
}

/// A recipe over files that may not have been hashed yet.
struct Job<'a> {
    tier: Tier,
    workspace: &'a str,
    root: &'a Path,
    entries: &'a [Entry],
    members: &'a [usize],
    placement: &'a Placement,
}

impl Recipe {
    pub(crate) fn for_piece(piece: &Piece, placement: &Arc<Placement>, coarseness: u32) -> Vec<Self> {
        let recipe = |(tier, members): (Tier, Vec<usize>)| Self {
            tier,
            workspace: piece.to.workspace.clone(),
            tree: Arc::clone(&piece.tree),
            members: members.into(),
            placement: Arc::clone(placement),
        };
        grouping::group(piece.tree.entries(), piece.are_packages, coarseness).into_iter().map(recipe).collect()
    }

    fn job(&self) -> Job<'_> {
        Job {
            tier: self.tier,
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
            let jobs: Vec<(Job, Digest)> = recipes.iter().map(|recipe| (recipe.job(), recipe.job().name())).collect();
            let mut known: Vec<Option<Packed>> = jobs.iter().map(|(_, name)| context.store.get(*name)).collect();
            if known.iter().any(Option::is_none) {
                let _turn = locked(&context.packer.turn);
                let missing: Vec<_> = jobs.iter().zip(&mut known).filter(|(_, known)| known.is_none()).collect();
                side_by_side(missing, |((job, name), known)| {
                    *known = Some(context.store.get(*name).map_or_else(|| job.make(&context), Ok)?);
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
            let written = || locked(&context.packer.written).get(&digest).cloned();
            if let Some(file) = written().or_else(|| context.store.get_blob(blob_name(digest)).map(Arc::new)) {
                return Ok(file);
            }
            recipe.job().make(&context)?;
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
    let _turn = locked(&context.packer.turn);
    side_by_side(grouping::group(entries, false, 0), |(tier, members)| {
        Job { tier, workspace: &to.workspace, root, entries, members: &members, placement }.make(context).map(drop)
    })
}

/// On threads of their own, since each waits for the compression that runs on rayon's.
fn side_by_side<T: Send>(items: Vec<T>, work: impl Fn(T) -> Result<(), Failure> + Sync) -> Result<(), Failure> {
    // More than the cores, since each also waits for the disk.
    let count = (std::thread::available_parallelism().map_or(1, usize::from) + 2).min(MOST_WRITERS).min(items.len());
    let (queue, failure, runtime) =
        (Mutex::new(items.into_iter()), Mutex::new(None), tokio::runtime::Handle::current());
    let next = || locked(&queue).next().filter(|_| locked(&failure).is_none());
    let worker = || {
        let _runtime = runtime.enter();
        std::iter::from_fn(next)
            .filter_map(|item| work(item).err())
            .for_each(|error| _ = locked(&failure).get_or_insert(error));
    };
    std::thread::scope(|scope| {
        (1..count).for_each(|_| _ = scope.spawn(worker));
        worker();
    });
    locked(&failure).take().map_or(Ok(()), Err)
}

impl Job<'_> {
    /// Every member's digest must be known.
    fn name(&self) -> Digest {
        let mut hasher = Hasher::default();
        hasher
            .field("layer")
            .field(REVISION.to_le_bytes())
            .field(self.workspace)
            .field([u8::from(self.tier == Tier::Packages)]);
        self.placement.hash_into(&mut hasher);
        self.members.iter().for_each(|&member| self.entries[member].hash_into(&mut hasher));
        hasher.finish()
    }

    /// Writes the layer, and starts its upload.
    fn make(&self, context: &Arc<Context>) -> Result<Packed, Failure> {
        let draft = context.store.new_file()?;
        let (layer, secrets) = self.write(draft.as_file(), draft.path())?;
        let warning = format!(
            "workspace {:?} ships what looks like a secret: {}; leave it out with `exclude`",
            self.workspace,
            some_of(&secrets)
        );
        let packed = Packed { layer, warnings: if secrets.is_empty() { Vec::new() } else { vec![warning] } };
        packed.warnings.iter().for_each(|warning| context.warn(warning.clone()));

        let file = Arc::new(draft.as_file().try_clone().at("open", draft.path())?);
        locked(&context.packer.written).insert(layer.digest, Arc::clone(&file));
        // What is warned of waits for the push, which leaves the user the longest time to stop it.
        if packed.warnings.is_empty() {
            super::push::upload_early(context, layer, self.workspace, file);
        }
        context.store.put_blob(draft, blob_name(layer.digest))?;
        context.store.put(self.name(), &packed).map(|()| packed)
    }

    /// Also returns the files that look secret.
    fn write(&self, out: &File, out_path: &Path) -> Result<(Layer, Vec<String>), Failure> {
        let mut writer = LayerWriter::new(BufWriter::with_capacity(1 << 16, out)).at("write", out_path)?;
        let (mut folders, mut files, mut secrets) = (HashSet::from([PathBuf::new()]), HashSet::new(), Vec::new());
        let mut add_folders = |writer: &mut LayerWriter<_>, path: &Path| {
            let new: Vec<&Path> = path.ancestors().take_while(|folder| !folders.contains(*folder)).collect();
            folders.extend(new.iter().map(|folder| folder.to_path_buf()));
            new.into_iter()
                .rev()
                .try_for_each(|folder| writer.folder(folder, self.placement.folder(folder)))
                .at("write", out_path)
        };
        add_folders(&mut writer, self.placement.root())?;
        for entry in self.members.iter().map(|&member| &self.entries[member]) {
            if entry.path.iter().any(|name| name.as_encoded_bytes().starts_with(b".wh.")) {
                let message = format!(
                    "{} cannot ship: in an image, a name that begins with .wh. deletes a file",
                    self.root.join(&entry.path).display()
                );
                return Err(Failure::new(message, "rename it, or leave it out with `exclude`"));
            }
            let (path, owner) = (self.placement.real(&entry.path), self.placement.owner);
            add_folders(&mut writer, if entry.kind == Kind::Folder { &path } else { path.parent().unwrap_or(&path) })?;
            // Links in the base can lead two equal files to one path, which a layer may hold only once.
            if self.placement.is_redirected() && !files.insert(path.clone()) {
                continue;
            }
            match &entry.kind {
                Kind::Folder => Ok(()),
                Kind::Link(target) => writer.link(&path, owner, target),
                &Kind::File { executable, size } => {
                    let attributes = Attributes { mode: if executable { 0o755 } else { 0o644 }, owner };
                    // Python trusts a .pyc whose source has the same size and mtime, so the mtime follows the content.
                    let is_python = entry.path.extension().is_some_and(|extension| extension == "py");
                    let later =
                        || entry.digest().filter(|_| is_python).map_or(0, |digest| (digest.prefix() >> 34) as u32);
                    if size >= STREAMED_FROM {
                        if is_python && entry.digest().is_none() {
                            std::io::copy(&mut entry.open(self.root)?, &mut std::io::sink()).at("read", &entry.path)?;
                        }
                        writer.file(
                            &path,
                            attributes,
                            later(),
                            size,
                            BufReader::with_capacity(1 << 18, entry.open(self.root)?),
                        )
                    } else {
                        let bytes = entry.read(self.root)?;
                        if self.tier != Tier::Packages && secrets::looks_secret(&entry.path, &bytes) {
                            secrets.push(entry.path.display().to_string());
                        }
                        writer.file(&path, attributes, later(), size, &bytes[..])
                    }
                }
            }
            .at("write", out_path)?;
        }
        let (layer, buffer) = writer.finish().at("write", out_path)?;
        buffer.into_inner().map_err(|error| error.into_error()).at("write", out_path)?;
        Ok((layer, secrets))
    }
}
