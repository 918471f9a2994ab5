//! Lists what a fresh image would hold of a shape's workspaces, without making the image.

use std::collections::btree_map::Entry as MapEntry;
use std::collections::{BTreeMap, HashSet};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{Entry, EntryKind, Failure};
use podwright_launch::{FileEdit, Foundation, ImagePath, Item, ItemKind, ShapeCode, Shipped};
use podwright_oci::Contents;

use crate::builders::{NIX_STORE, Piece, search_paths};
use crate::context::Context;
use crate::image::{Placed, Placement, place, refuse_conflicts};
use crate::lower::BuiltShape;

/// Where one shape has the files of this machine.
pub(super) struct ShapeLayout {
    pieces: Vec<(Piece, Arc<Placement>)>,
    /// Files that two pieces hold, and that must stay equal.
    shared: HashSet<ImagePath>,
}

pub(super) fn item_kind(entry: &Entry) -> ItemKind {
    match &entry.kind {
        EntryKind::Folder => ItemKind::Folder,
        EntryKind::Link(target) => ItemKind::Link { target: target.as_os_str().as_bytes().to_vec() },
        &EntryKind::File { executable, size } => {
            ItemKind::File { executable, size, sha256: entry.digest().map_or([0; 32], |digest| digest.0) }
        }
    }
}

pub(super) async fn list(context: &Context, shape: &BuiltShape) -> Result<(ShapeCode, ShapeLayout), Failure> {
    let mut pieces: Vec<Piece> = shape.builds.iter().flat_map(|built| built.pieces.clone()).collect();
    let Placed { placements, base_contents } = match &shape.base {
        Some(base) => place(context, base, &shape.builds).await?,
        None => {
            // Nix programs find their closure where it is.
            pieces.retain(|piece| piece.to.dest != NIX_STORE);
            let placements: Vec<_> = pieces.iter().map(|piece| Arc::new(Placement::plain(&piece.to))).collect();
            refuse_conflicts(&pieces.iter().zip(placements.iter().map(Arc::as_ref)).collect::<Vec<_>>())?;
            Placed { placements, base_contents: None }
        }
    };
    let mut layout = ShapeLayout { pieces: pieces.into_iter().zip(placements).collect(), shared: HashSet::new() };
    let image = shape.base.as_ref().map(|base| &base.image);
    let code = ShapeCode {
        foundation: Foundation {
            base: image.map(|image| image.digest().to_string()).unwrap_or_default(),
            search_paths: search_paths(&shape.builds),
            folders: layout.outermost_folders(),
        },
        files: layout.files(base_contents.as_deref()),
        image_entrypoint: image.map(|image| image.entrypoint()).unwrap_or_default(),
        image_command: image.map(|image| image.command()).unwrap_or_default(),
    };
    Ok((code, layout))
}

impl ShapeLayout {
    /// The root is left out: nothing can be mounted there.
    fn outermost_folders(&self) -> Vec<String> {
        let mut dests: Vec<&Path> = self.pieces.iter().map(|(_, placement)| placement.dest()).collect();
        dests.retain(|dest| *dest != Path::new(""));
        dests.sort();
        dests.dedup_by(|inner, outer| inner.starts_with(outer));
        dests.into_iter().map(|dest| format!("/{}", dest.display())).collect()
    }

    fn files(&mut self, base: Option<&Contents>) -> BTreeMap<ImagePath, Shipped> {
        let mut files = BTreeMap::new();
        for (piece, placement) in &self.pieces {
            let mut add = |path: &Path, kind: ItemKind, source: PathBuf| {
                let in_base = base.and_then(|base| base.get(path));
                let is_folder = kind == ItemKind::Folder;
                if is_folder && in_base.is_some() {
                    return;
                }
                let owner = if is_folder { placement.folder_attributes(path).owner } else { placement.owner };
                match files.entry(ImagePath::new(path)) {
                    MapEntry::Vacant(free) => {
                        free.insert(Shipped { item: Item { kind, owner, hides_base_file: in_base.is_some() }, source });
                    }
                    MapEntry::Occupied(taken) if !is_folder => _ = self.shared.insert(taken.key().clone()),
                    MapEntry::Occupied(_) => {}
                }
            };
            let is_in_dest = |folder: &&Path| folder.starts_with(placement.dest()) && *folder != Path::new("");
            for folder in placement.root().ancestors().filter(is_in_dest) {
                add(folder, ItemKind::Folder, PathBuf::new());
            }
            for entry in piece.tree.entries() {
                add(&placement.path_in_image(&entry.path), item_kind(entry), piece.tree.root().join(&entry.path));
            }
        }
        files
    }
}

/// Where an edited file ships. `None` if only a whole pass can tell what the edit does.
pub(super) fn place_edit(layouts: &[ShapeLayout], source: &Path, kind: &ItemKind) -> Option<Vec<FileEdit>> {
    let mut edits = Vec::new();
    for (shape, layout) in layouts.iter().enumerate() {
        for (piece, placement) in &layout.pieces {
            if let Ok(inner) = source.strip_prefix(piece.tree.root())
                && piece.tree.find(inner).is_some()
            {
                let path = ImagePath::new(&placement.path_in_image(inner));
                if layout.shared.contains(&path) {
                    return None;
                }
                edits.push(FileEdit { shape, path, kind: kind.clone() });
            }
        }
    }
    Some(edits).filter(|edits| !edits.is_empty())
}
