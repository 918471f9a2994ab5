//! The file trees of ranks that run without an image: one that each rank copies, and the packages that all share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{Digest, Failure, Hasher, Layout, Store};
use podwright_launch::{Files, SharedPackages, make_read_only};

use crate::builders::{Built, NIX_STORE, Piece, search_paths};
use crate::explain::Explain;
use crate::image::{Placement, refuse_conflicts};

/// A tree as it is kept in the state folder.
#[derive(Clone)]
pub(super) struct StoredTree {
    pub id: Digest,
    pieces: Vec<PlacedPiece>,
    /// Where shared packages will appear.
    empty_folders: Vec<PlacedPiece>,
    is_shared: bool,
}

#[derive(Clone)]
struct PlacedPiece {
    /// Relative to the tree's root.
    path: PathBuf,
    piece: Piece,
}

pub(super) struct LocalFiles<'a> {
    builds: &'a [Arc<Built>],
    /// A digest of all the pieces.
    id: Digest,
    copied: StoredTree,
    /// By their place in the copied tree.
    shared: BTreeMap<PathBuf, StoredTree>,
}

impl<'a> LocalFiles<'a> {
    pub(super) fn new(builds: &'a [Arc<Built>]) -> Self {
        let mut all = Hasher::default();
        let mut pieces = Vec::new();
        for piece in builds.iter().flat_map(|built| &built.pieces) {
            all.field(piece.identity());
            // Nix programs find their closure where it is.
            if piece.to.dest != NIX_STORE {
                pieces.push(PlacedPiece { path: Placement::plain(&piece.to).root().to_owned(), piece: piece.clone() });
            }
        }
        let id = all.finish();

        let mut copied = StoredTree { id, pieces: Vec::new(), empty_folders: Vec::new(), is_shared: false };
        let mut packages: BTreeMap<PathBuf, Vec<Piece>> = BTreeMap::new();
        for placed in &pieces {
            if can_be_shared(placed, &pieces) {
                packages.entry(placed.path.clone()).or_default().push(placed.piece.clone());
                copied.empty_folders.push(placed.clone());
            } else {
                copied.pieces.push(placed.clone());
            }
        }
        if !packages.is_empty() {
            copied.id = Hasher::default().field("without packages").field(id.0).finish();
        }
        let shared = packages.into_iter().map(|(path, pieces)| (path, StoredTree::of_packages(pieces))).collect();
        Self { builds, id, copied, shared }
    }

    pub(super) fn describe(&self) -> Files {
        let mut packages = Vec::new();
        for (path, tree) in &self.shared {
            packages.push(SharedPackages { id: tree.id.to_string(), path: path.display().to_string() });
        }
        let search_paths = search_paths(self.builds);
        Files { id: self.id.to_string(), copied: self.copied.id.to_string(), packages, search_paths }
    }

    /// Whether ranks share this piece, and do not copy it.
    pub(super) fn shares(&self, piece: &Piece) -> bool {
        self.shared.contains_key(Placement::plain(&piece.to).root())
    }

    pub(super) fn into_trees(self) -> Vec<StoredTree> {
        std::iter::once(self.copied).chain(self.shared.into_values()).collect()
    }
}

/// Whether the piece is read from the user's own folder, and so may be edited at any time.
pub(super) fn is_source(piece: &Piece) -> bool {
    !piece.are_packages && !piece.has_built_programs
}

/// Packages are shared only if nothing else puts files in their folder.
fn can_be_shared(packages: &PlacedPiece, all: &[PlacedPiece]) -> bool {
    let adds_to_the_folder = |other: &PlacedPiece| {
        if other.path == packages.path {
            return !other.piece.are_python_packages();
        }
        let holds_the_folder =
            packages.path.strip_prefix(&other.path).is_ok_and(|rest| other.piece.tree.find(rest).is_some());
        holds_the_folder || other.path.starts_with(&packages.path)
    };
    packages.piece.are_python_packages() && !all.iter().any(adds_to_the_folder)
}

impl StoredTree {
    fn of_packages(pieces: Vec<Piece>) -> Self {
        let mut hasher = Hasher::default();
        hasher.field("packages");
        let mut placed = Vec::new();
        for piece in pieces {
            hasher.field(piece.tree.digest().0);
            placed.push(PlacedPiece { path: PathBuf::new(), piece });
        }
        Self { id: hasher.finish(), pieces: placed, empty_folders: Vec::new(), is_shared: true }
    }

    /// Makes the folder hold exactly this tree. Files that are already right are left alone.
    pub(super) fn write(mut self, store: &Store, folder: &Path) -> Result<(), Failure> {
        for PlacedPiece { piece, .. } in &mut self.pieces {
            if is_source(piece)
                && let Some(snapshot) = store.get_tree(piece.tree.digest())
            {
                piece.tree = Arc::new(snapshot);
            }
        }
        let placements: Vec<Placement> = self.pieces.iter().map(|placed| Placement::plain(&placed.piece.to)).collect();
        refuse_conflicts(&self.pieces.iter().map(|placed| &placed.piece).zip(&placements).collect::<Vec<_>>())?;
        let mut layout = Layout::default();
        for PlacedPiece { path, piece } in &self.pieces {
            layout.add_tree(path, &piece.tree);
        }
        for PlacedPiece { path, piece } in &self.empty_folders {
            layout.add_some(path, &piece.tree, |_| false);
        }
        layout.write(store, folder)?;
        if self.is_shared {
            make_read_only(folder).explained()?;
        }
        Ok(())
    }
}
