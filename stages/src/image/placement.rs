//! Where a piece's files land in an image.
//!
//! A layer's entry for a folder replaces whatever the base has there: `/tmp` would lose its mode, and `/lib` would stop
//! being a link. So the base's links are followed, and its folders are repeated with their own mode and owner.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use podwright_engine::{Entry, Failure, Hasher};
use podwright_oci::{Attributes, Contents, Item};

use crate::builders::{Destination, Piece};

const ROOT_USER: (u32, u32) = (0, 0);

/// Paths are relative to the image's root.
#[derive(Debug)]
pub(crate) struct Placement {
    /// The workspace's `dest`. From here down, new folders belong to `owner`.
    dest: PathBuf,
    /// Where the piece's tree lands: `dest`, or a folder in it.
    root: PathBuf,
    pub owner: (u32, u32),
    /// Folders that the base or another piece has already.
    existing: BTreeMap<PathBuf, Attributes>,
    /// The piece's folders that are links in the base, and where those lead.
    redirects: BTreeMap<PathBuf, PathBuf>,
}

impl Placement {
    /// On a base that has nothing at the destination.
    pub(crate) fn plain(to: &Destination) -> Self {
        let dest = PathBuf::from(to.dest.trim_start_matches('/'));
        Self {
            root: dest.join(to.below).components().collect(),
            dest,
            owner: to.owner,
            existing: BTreeMap::new(),
            redirects: BTreeMap::new(),
        }
    }

    pub(super) fn on_base(piece: &Piece, base: &Contents) -> Result<Self, Failure> {
        let resolve = |path: &Path| {
            resolve_folder(base, path).ok_or_else(|| {
                let message = format!(
                    "workspace {:?} needs the folder /{}, which in the base is a file or a loop of links",
                    piece.to.workspace,
                    path.display()
                );
                Failure::new(message, "choose another `dest`")
            })
        };
        let plain = Self::plain(&piece.to);
        let mut placement = Self { dest: resolve(&plain.dest)?, root: resolve(&plain.root)?, ..plain };
        placement.add_existing(&placement.root.clone(), base);
        for entry in piece.tree.entries().iter().filter(|entry| entry.is_folder()) {
            let path = placement.path_in_image(&entry.path);
            if base.get(&path).is_none() {
                continue;
            }
            let resolved = resolve(&path)?;
            placement.add_existing(&resolved, base);
            if resolved != path {
                placement.redirects.insert(entry.path.clone(), resolved);
            }
        }
        Ok(placement)
    }

    fn add_existing(&mut self, path: &Path, base: &Contents) {
        for folder in path.ancestors() {
            if let Some(Item::Folder(attributes)) = base.get(folder) {
                self.existing.insert(folder.to_owned(), *attributes);
            }
        }
    }

    /// Where one piece lies inside another's `dest`, the folders between the two keep the outer piece's owner.
    pub(super) fn keep_outer_owners(placements: &mut [Placement]) {
        let with_owner = placements.iter().filter(|placement| placement.owner != ROOT_USER);
        let owners: Vec<_> = with_owner.map(|placement| (placement.dest.clone(), placement.owner)).collect();
        for inner in placements {
            for (outer_dest, owner) in &owners {
                for folder in inner.dest.ancestors().skip(1).filter(|folder| folder.starts_with(outer_dest)) {
                    inner.existing.entry(folder.to_owned()).or_insert(Attributes { mode: 0o755, owner: *owner });
                }
            }
        }
    }

    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    pub(crate) fn dest(&self) -> &Path {
        &self.dest
    }

    pub(super) fn is_redirected(&self) -> bool {
        !self.redirects.is_empty()
    }

    /// `path` is relative to the piece's tree.
    pub(crate) fn path_in_image(&self, path: &Path) -> PathBuf {
        if self.is_redirected() {
            for folder in path.ancestors() {
                if let (Some(target), Ok(rest)) = (self.redirects.get(folder), path.strip_prefix(folder)) {
                    return target.components().chain(rest.components()).collect();
                }
            }
        }
        self.root.join(path)
    }

    pub(crate) fn folder_attributes(&self, path_in_image: &Path) -> Attributes {
        let owner = if path_in_image.starts_with(&self.dest) { self.owner } else { ROOT_USER };
        self.existing.get(path_in_image).copied().unwrap_or(Attributes { mode: 0o755, owner })
    }

    pub(super) fn hash_into(&self, hasher: &mut Hasher) {
        fn bytes(path: &Path) -> &[u8] {
            path.as_os_str().as_encoded_bytes()
        }
        let Self { dest, root, owner: (user, group), existing, redirects } = self;
        hasher.field(bytes(dest)).field(bytes(root)).field(format!("{user}:{group}"));
        for (folder, Attributes { mode, owner: (user, group) }) in existing {
            hasher.field("existing").field(bytes(folder)).field(format!("{mode:o} {user}:{group}"));
        }
        for (folder, target) in redirects {
            hasher.field("redirect").field(bytes(folder)).field(bytes(target));
        }
        hasher.field("end of the placement");
    }
}

/// Follows the base's links. `None` if a file is in the way, or the links form a loop.
fn resolve_folder(base: &Contents, path: &Path) -> Option<PathBuf> {
    let resolved = base.resolve(path)?;
    let is_free = resolved.ancestors().all(|above| matches!(base.get(above), None | Some(Item::Folder(_))));
    is_free.then_some(resolved)
}

/// What a piece puts at a path.
struct Occupant<'a> {
    workspace: &'a str,
    /// `None` for a folder.
    file: Option<&'a Entry>,
}

/// Two pieces may share folders and equal files, and nothing else.
pub(crate) fn refuse_conflicts(pieces: &[(&Piece, &Placement)]) -> Result<(), Failure> {
    let mut occupied: HashMap<PathBuf, Occupant> = HashMap::new();
    for (position, &(piece, placement)) in pieces.iter().enumerate() {
        if !may_overlap(pieces, position) {
            continue;
        }
        let workspace = &piece.to.workspace;
        for folder in placement.root.ancestors() {
            occupy(&mut occupied, folder.to_owned(), Occupant { workspace, file: None })?;
        }
        for entry in piece.tree.entries() {
            let file = if entry.is_folder() { None } else { Some(entry) };
            occupy(&mut occupied, placement.path_in_image(&entry.path), Occupant { workspace, file })?;
        }
    }
    Ok(())
}

/// Most pieces have a folder to themselves, and their files need no comparing.
fn may_overlap(pieces: &[(&Piece, &Placement)], position: usize) -> bool {
    let own = pieces[position];
    pieces.iter().enumerate().any(|(other_position, &other)| {
        other.1.is_redirected()
            || (other_position != position && (reaches_into(own, other) || reaches_into(other, own)))
    })
}

/// Whether the outer piece has anything on the way to the inner one's root.
fn reaches_into((outer_piece, outer): (&Piece, &Placement), (_, inner): (&Piece, &Placement)) -> bool {
    let Ok(between) = inner.root.strip_prefix(&outer.root) else { return false };
    between.iter().next().is_none_or(|first| outer_piece.tree.find(Path::new(first)).is_some())
}

fn occupy<'a>(occupied: &mut HashMap<PathBuf, Occupant<'a>>, path: PathBuf, new: Occupant<'a>) -> Result<(), Failure> {
    if let Some(old) = occupied.get(&path) {
        let agree = match (old.file, new.file) {
            (None, None) => true,
            (Some(old), Some(new)) => old.is_same_as(new),
            _ => false,
        };
        if !agree {
            let (first, second) = (old.workspace, new.workspace);
            let message = format!("workspaces {first:?} and {second:?} put different files at /{}", path.display());
            return Err(Failure::misuse(message, "give one another `dest`, or leave the file out with `exclude`"));
        }
    }
    occupied.insert(path, new);
    Ok(())
}
