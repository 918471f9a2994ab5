//! Where a piece's files land in an image.
//!
//! A layer's entry for a folder replaces whatever the base has there: `/tmp` would lose its mode, and `/lib` would stop
//! being a link. So links are followed, and the folders that exist are repeated as they are.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use podwright_engine::{Entry, EntryKind, Failure, Hasher};
use podwright_oci::{Attributes, Contents, Item};

use crate::builders::{Destination, Piece};

/// Paths are relative to the image's root.
#[derive(Debug)]
pub(crate) struct Placement {
    /// The workspace's `dest`. From here down, new folders are the owner's.
    home: PathBuf,
    root: PathBuf,
    pub(super) owner: (u32, u32),
    existing: BTreeMap<PathBuf, Attributes>,
    /// The piece's folders that are links in the base, and where those lead.
    redirects: BTreeMap<PathBuf, PathBuf>,
}

impl Placement {
    /// On a base that has nothing at the destination.
    pub(crate) fn plain(to: &Destination) -> Self {
        let home = PathBuf::from(to.dest.trim_start_matches('/'));
        Self {
            root: home.join(to.below).components().collect(),
            home,
            owner: to.owner,
            existing: BTreeMap::new(),
            redirects: BTreeMap::new(),
        }
    }

    pub(super) fn on_base(piece: &Piece, base: &Contents) -> Result<Self, Failure> {
        let resolve = |path: &Path| {
            let real = base
                .resolve(path)
                .filter(|real| real.ancestors().all(|above| matches!(base.get(above), None | Some(Item::Folder(_)))));
            let message = format!(
                "workspace {:?} needs the folder /{}, which in the base is a file or a loop of links",
                piece.to.workspace,
                path.display()
            );
            real.ok_or_else(|| Failure::new(message, "choose another `dest`"))
        };
        let plain = Self::plain(&piece.to);
        let mut placement = Self { home: resolve(&plain.home)?, root: resolve(&plain.root)?, ..plain };
        placement.note_existing(&placement.root.clone(), base);
        for entry in piece.tree.entries().iter().filter(|entry| entry.kind == EntryKind::Folder) {
            let path = placement.real(&entry.path);
            if base.get(&path).is_some() {
                let real = resolve(&path)?;
                placement.note_existing(&real, base);
                placement.redirects.extend((real != path).then(|| (entry.path.clone(), real)));
            }
        }
        Ok(placement)
    }

    fn note_existing(&mut self, path: &Path, base: &Contents) {
        for folder in path.ancestors() {
            if let Some(Item::Folder(attributes)) = base.get(folder) {
                self.existing.insert(folder.to_owned(), *attributes);
            }
        }
    }

    /// Keeps the owner of the folders above this piece that belong to another.
    pub(super) fn nest_in(&mut self, outer_home: &Path, owner: (u32, u32)) {
        for folder in self.home.ancestors().skip(1).filter(|folder| folder.starts_with(outer_home) && owner != (0, 0)) {
            self.existing.entry(folder.to_owned()).or_insert(Attributes { mode: 0o755, owner });
        }
    }

    pub(super) fn home(&self) -> &Path {
        &self.home
    }

    pub(crate) fn root(&self) -> &Path {
        &self.root
    }

    pub(super) fn is_redirected(&self) -> bool {
        !self.redirects.is_empty()
    }

    pub(super) fn real(&self, path: &Path) -> PathBuf {
        let redirected = |folder: &Path| {
            Some(self.redirects.get(folder)?.components().chain(path.strip_prefix(folder).ok()?.components()).collect())
        };
        (if self.redirects.is_empty() { None } else { path.ancestors().find_map(redirected) })
            .unwrap_or_else(|| self.root.join(path))
    }

    pub(super) fn folder(&self, real: &Path) -> Attributes {
        let owner = if real.starts_with(&self.home) { self.owner } else { (0, 0) };
        self.existing.get(real).copied().unwrap_or(Attributes { mode: 0o755, owner })
    }

    pub(super) fn hash_into(&self, hasher: &mut Hasher) {
        hasher.field(format!("{self:?}"));
    }
}

/// Two pieces may share folders and equal files, and nothing else.
pub(crate) fn refuse_conflicts(pieces: &[(&Piece, &Placement)]) -> Result<(), Failure> {
    let reaches_into = |outer: &(&Piece, &Placement), inner: &(&Piece, &Placement)| {
        let rest = inner.1.root.strip_prefix(&outer.1.root);
        rest.is_ok_and(|rest| rest.iter().next().is_none_or(|first| outer.0.tree.find(Path::new(first)).is_some()))
    };
    let is_redirected = pieces.iter().any(|(_, placement)| placement.is_redirected());
    let overlapping = pieces.iter().enumerate().filter(|(position, piece)| {
        let mut others = pieces.iter().enumerate().filter(|(other, _)| other != position);
        is_redirected || others.any(|(_, other)| reaches_into(piece, other) || reaches_into(other, piece))
    });
    // `None` is a folder.
    let mut taken: HashMap<PathBuf, (&Piece, Option<&Entry>)> = HashMap::new();
    for (_, &(piece, placement)) in overlapping {
        let entries =
            piece.tree.entries().iter().map(|entry| {
                (placement.real(&entry.path), Some(entry).filter(|entry| entry.kind != EntryKind::Folder))
            });
        for (path, entry) in placement.root.ancestors().map(|folder| (folder.to_owned(), None)).chain(entries) {
            match (taken.insert(path.clone(), (piece, entry)), entry) {
                (None, _) | (Some((_, None)), None) => {}
                (Some((_, Some(other))), Some(entry)) if other.is_same_as(entry) => {}
                (Some((other, _)), _) => {
                    let message = format!(
                        "workspaces {:?} and {:?} put different files at /{}",
                        other.to.workspace,
                        piece.to.workspace,
                        path.display()
                    );
                    return Err(Failure::misuse(
                        message,
                        "give one another `dest`, or leave the file out with `exclude`",
                    ));
                }
            }
        }
    }
    Ok(())
}
