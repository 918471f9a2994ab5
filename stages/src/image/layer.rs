//! Writes one layer's entries. Whatever decides its bytes is in its cache key.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufReader, BufWriter};
use std::path::{Path, PathBuf};

use podwright_engine::{At, Digest, Entry, EntryKind, Failure, Hasher};
use podwright_oci::{Attributes, Blocks, Earlier, Layer, LayerWriter};
use rayon::prelude::*;

use super::duplicates::{Content, is_python};
use super::grouping::{Bucket, Tier};
use super::placement::Placement;
use super::secrets::looks_secret;
use crate::blobs::LAYER_REVISION;
use crate::explain::path_text;

/// Smaller files are read whole.
const SMALLEST_STREAMED: u64 = 4 << 20;
/// How many bytes of small files are read at a time.
const BATCH_SIZE: u64 = 512 << 10;

/// What goes into one layer. Its files may not have been hashed yet.
pub(super) struct LayerSource<'a> {
    pub bucket: Bucket,
    pub workspace: &'a str,
    pub root: &'a Path,
    pub entries: &'a [Entry],
    /// Positions in `entries`.
    pub members: &'a [usize],
    pub placement: &'a Placement,
}

pub(super) struct WrittenLayer {
    pub layer: Layer,
    pub blocks: Blocks,
    /// The files that look like secrets.
    pub secrets: Vec<String>,
}

struct Member<'a> {
    entry: &'a Entry,
    /// The contents of a small file.
    bytes: Option<Vec<u8>>,
}

impl LayerSource<'_> {
    /// Every member's digest must be known.
    pub(super) fn cache_key(&self) -> Digest {
        let mut hasher = Hasher::default();
        hasher.field("layer").field(LAYER_REVISION.to_le_bytes()).field(self.workspace);
        hasher.field([u8::from(self.holds_packages())]);
        self.placement.hash_into(&mut hasher);
        for &member in self.members {
            self.entries[member].hash_into(&mut hasher);
        }
        hasher.finish()
    }

    /// A key that stays the same through edits, so that the next version can reuse compressed blocks.
    /// Large files have none, since a changed one seldom keeps a block.
    pub(super) fn last_version_key(&self, scope: &str) -> Option<Digest> {
        if self.bucket.tier == Tier::LargeFiles {
            return None;
        }
        let mut hasher = Hasher::default();
        hasher.field("last layer").field(LAYER_REVISION.to_le_bytes()).field(scope).field(self.workspace);
        hasher.field([self.bucket.tier as u8]).field(self.bucket.number.to_le_bytes());
        self.placement.hash_into(&mut hasher);
        Some(hasher.finish())
    }

    fn holds_packages(&self) -> bool {
        self.bucket.tier == Tier::Packages
    }

    pub(super) fn write(&self, out: &File, out_path: &Path, earlier: Option<Earlier>) -> Result<WrittenLayer, Failure> {
        let mut archive = Archive {
            source: self,
            writer: LayerWriter::new(BufWriter::with_capacity(1 << 16, out), earlier).at("write", out_path)?,
            folders: HashSet::from([PathBuf::new()]),
            files: HashSet::new(),
            link_targets: HashMap::new(),
            secrets: Vec::new(),
        };
        archive.add_folders(self.placement.root()).at("write", out_path)?;
        self.for_each_member(|member| {
            self.refuse_whiteout(member.entry)?;
            archive.add(member).at("write", out_path)
        })?;
        let (layer, blocks, buffer) = archive.writer.finish().at("write", out_path)?;
        buffer.into_inner().map_err(|error| error.into_error()).at("write", out_path)?;
        Ok(WrittenLayer { layer, blocks, secrets: archive.secrets })
    }

    fn refuse_whiteout(&self, entry: &Entry) -> Result<(), Failure> {
        if entry.path.iter().any(|name| name.as_encoded_bytes().starts_with(b".wh.")) {
            let message = format!(
                "{} cannot ship: in an image, a name that begins with .wh. deletes a file",
                self.root.join(&entry.path).display()
            );
            return Err(Failure::new(message, "rename it, or leave it out with `exclude`"));
        }
        Ok(())
    }

    /// Visits the members in order. While one batch is visited, the next is read in parallel.
    fn for_each_member(&self, mut visit: impl FnMut(Member) -> Result<(), Failure>) -> Result<(), Failure> {
        let mut next = Vec::new();
        for batch in self.batches() {
            let current: Vec<Result<Member, Failure>> = std::mem::take(&mut next);
            rayon::in_place_scope(|scope| {
                scope.spawn(|_| next = batch.par_iter().map(|&position| self.read(position)).collect());
                current.into_iter().try_for_each(|member| visit(member?))
            })?;
        }
        next.into_iter().try_for_each(|member| visit(member?))
    }

    fn batches(&self) -> Vec<&[usize]> {
        let mut batches = Vec::new();
        let (mut start, mut size) = (0, 0);
        for (index, &member) in self.members.iter().enumerate() {
            size += self.entries[member].size();
            if size >= BATCH_SIZE || index + 1 == self.members.len() {
                batches.push(&self.members[start..=index]);
                (start, size) = (index + 1, 0);
            }
        }
        batches
    }

    fn read(&self, position: usize) -> Result<Member<'_>, Failure> {
        let entry = &self.entries[position];
        let is_small = entry.is_file() && entry.size() < SMALLEST_STREAMED;
        Ok(Member { entry, bytes: if is_small { Some(entry.read(self.root)?) } else { None } })
    }
}

/// A layer that is being written. Paths are those in the image.
struct Archive<'a> {
    source: &'a LayerSource<'a>,
    writer: LayerWriter<BufWriter<&'a File>>,
    folders: HashSet<PathBuf>,
    /// Filled only where links in the base redirect paths.
    files: HashSet<PathBuf>,
    link_targets: HashMap<Content, PathBuf>,
    secrets: Vec<String>,
}

impl Archive<'_> {
    /// Adds the folder and those above it, unless the layer has them.
    fn add_folders(&mut self, path: &Path) -> io::Result<()> {
        let missing: Vec<&Path> = path.ancestors().take_while(|folder| !self.folders.contains(*folder)).collect();
        for folder in missing.into_iter().rev() {
            self.writer.folder(folder, self.source.placement.folder_attributes(folder))?;
            self.folders.insert(folder.to_owned());
        }
        Ok(())
    }

    fn add(&mut self, member: Member) -> io::Result<()> {
        let placement = self.source.placement;
        let path = placement.path_in_image(&member.entry.path);
        if member.entry.is_folder() {
            return self.add_folders(&path);
        }
        self.add_folders(path.parent().unwrap_or(&path))?;
        // Links in the base can lead two equal files to one path, which a layer may hold only once.
        if placement.is_redirected() && !self.files.insert(path.clone()) {
            return Ok(());
        }
        match &member.entry.kind {
            EntryKind::Link(target) => self.writer.link(&path, placement.owner, target),
            _ => self.add_file(&path, member),
        }
    }

    fn add_file(&mut self, path: &Path, Member { entry, bytes }: Member) -> io::Result<()> {
        let source = self.source;
        let mode = if entry.is_executable() { 0o755 } else { 0o644 };
        let attributes = Attributes { mode, owner: source.placement.owner };
        let mtime_offset = mtime_offset(entry, source.root).map_err(io::Error::other)?;
        if !source.holds_packages() {
            if let Some(content) = Content::of(entry) {
                if let Some(target) = self.link_targets.get(&content) {
                    return self.writer.hard_link(path, attributes, mtime_offset, target);
                }
                self.link_targets.insert(content, path.to_owned());
            }
            if bytes.as_ref().is_some_and(|bytes| looks_secret(&entry.path, bytes)) {
                self.secrets.push(path_text(&entry.path));
            }
        }
        match bytes {
            Some(bytes) => self.writer.file(path, attributes, mtime_offset, entry.size(), &bytes[..]),
            None => {
                let contents = BufReader::with_capacity(1 << 18, entry.open(source.root).map_err(io::Error::other)?);
                self.writer.file(path, attributes, mtime_offset, entry.size(), contents)
            }
        }
    }
}

/// Seconds after the layers' fixed date. Python trusts a .pyc whose source has the same size and mtime, so a Python
/// file's mtime follows its contents.
fn mtime_offset(entry: &Entry, root: &Path) -> Result<u32, Failure> {
    if !is_python(entry) {
        return Ok(0);
    }
    entry.compute_digest(root)?;
    // 30 bits of seconds are 34 years.
    Ok(entry.digest().map_or(0, |digest| (digest.prefix() >> 34) as u32))
}
