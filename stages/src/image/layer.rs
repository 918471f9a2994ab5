//! Writes one layer's entries. Whatever decides its bytes is in its name.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::path::{Path, PathBuf};

use podwright_engine::{At, Digest, Entry, EntryKind, Failure, Hasher};
use podwright_oci::{Attributes, Blocks, Earlier, Layer, LayerWriter};
use rayon::prelude::*;

use super::grouping::{Bucket, Tier};
use super::placement::Placement;
use super::secrets;

/// Raised whenever the same files would give other bytes.
pub(crate) const REVISION: u32 = 2;
/// Smaller files are read whole.
const STREAMED_FROM: u64 = 4 << 20;
/// How much of the small files is read at a time.
const BATCH: u64 = 512 << 10;

/// What goes into one layer. Its files may not have been hashed yet.
pub(super) struct Job<'a> {
    pub bucket: Bucket,
    pub workspace: &'a str,
    pub root: &'a Path,
    pub entries: &'a [Entry],
    pub members: &'a [usize],
    pub placement: &'a Placement,
}

impl Job<'_> {
    /// Every member's digest must be known.
    pub(super) fn name(&self) -> Digest {
        let mut hasher = Hasher::default();
        hasher
            .field("layer")
            .field(REVISION.to_le_bytes())
            .field(self.workspace)
            .field([u8::from(self.bucket.0 == Tier::Packages)]);
        self.placement.hash_into(&mut hasher);
        self.members.iter().for_each(|&member| self.entries[member].hash_into(&mut hasher));
        hasher.finish()
    }

    /// A name that the layer keeps through edits. A large file that changed has seldom kept a block, so those have none.
    pub(super) fn lineage(&self, scope: &str) -> Option<Digest> {
        let mut hasher = Hasher::default();
        hasher.field("last layer").field(REVISION.to_le_bytes()).field(scope).field(self.workspace);
        self.placement.hash_into(hasher.field(format!("{:?}", self.bucket)));
        (self.bucket.0 != Tier::LargeFiles).then(|| hasher.finish())
    }

    /// Visits the members in their order, the small files with their bytes. Those are read and checked side by side,
    /// a batch ahead.
    fn each_member(
        &self,
        mut visit: impl FnMut(&Entry, Option<Vec<u8>>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let mut size = 0;
        let batches = self.members.split_inclusive(|&member| {
            size = if size >= BATCH { 0 } else { size } + self.entries[member].size();
            size >= BATCH
        });
        let read = |&member: &usize| {
            let entry = &self.entries[member];
            let is_small = matches!(entry.kind, EntryKind::File { size, .. } if size < STREAMED_FROM);
            Ok((entry, is_small.then(|| entry.read(self.root)).transpose()?))
        };
        let mut ready: Vec<Result<_, Failure>> = Vec::new();
        for batch in batches.chain([&[][..]]) {
            let current = std::mem::take(&mut ready);
            rayon::in_place_scope(|scope| {
                scope.spawn(|_| ready = batch.par_iter().map(read).collect());
                current.into_iter().try_for_each(|member| member.and_then(|(entry, bytes)| visit(entry, bytes)))
            })?;
        }
        Ok(())
    }

    /// Also returns the files that look secret.
    pub(super) fn write(
        &self,
        out: &File,
        out_path: &Path,
        earlier: Option<Earlier>,
    ) -> Result<(Layer, Blocks, Vec<String>), Failure> {
        let mut writer = LayerWriter::new(BufWriter::with_capacity(1 << 16, out), earlier).at("write", out_path)?;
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
        self.each_member(|entry, bytes| {
            if entry.path.iter().any(|name| name.as_encoded_bytes().starts_with(b".wh.")) {
                let message = format!(
                    "{} cannot ship: in an image, a name that begins with .wh. deletes a file",
                    self.root.join(&entry.path).display()
                );
                return Err(Failure::new(message, "rename it, or leave it out with `exclude`"));
            }
            let (path, owner) = (self.placement.real(&entry.path), self.placement.owner);
            add_folders(
                &mut writer,
                if entry.kind == EntryKind::Folder { &path } else { path.parent().unwrap_or(&path) },
            )?;
            // Links in the base can lead two equal files to one path, which a layer may hold only once.
            if self.placement.is_redirected() && !files.insert(path.clone()) {
                return Ok(());
            }
            match &entry.kind {
                EntryKind::Folder => Ok(()),
                EntryKind::Link(target) => writer.link(&path, owner, target),
                &EntryKind::File { executable, size } => {
                    let attributes = Attributes { mode: if executable { 0o755 } else { 0o644 }, owner };
                    // Python trusts a .pyc whose source has the same size and mtime, so the mtime follows the content.
                    let is_python = entry.path.extension().is_some_and(|extension| extension == "py");
                    let later =
                        || entry.digest().filter(|_| is_python).map_or(0, |digest| (digest.prefix() >> 34) as u32);
                    if let Some(bytes) = bytes {
                        if self.bucket.0 != Tier::Packages && secrets::looks_secret(&entry.path, &bytes) {
                            secrets.push(entry.path.display().to_string());
                        }
                        writer.file(&path, attributes, later(), size, &bytes[..])
                    } else {
                        if is_python && entry.digest().is_none() {
                            std::io::copy(&mut entry.open(self.root)?, &mut std::io::sink()).at("read", &entry.path)?;
                        }
                        let contents = BufReader::with_capacity(1 << 18, entry.open(self.root)?);
                        writer.file(&path, attributes, later(), size, contents)
                    }
                }
            }
            .at("write", out_path)
        })?;
        let (layer, blocks, buffer) = writer.finish().at("write", out_path)?;
        buffer.into_inner().map_err(|error| error.into_error()).at("write", out_path)?;
        Ok((layer, blocks, secrets))
    }
}
