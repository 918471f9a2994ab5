//! The registry as a cache that machines share.
//!
//! A build is stored as an image under a tag made of its key. Its layers are the very blobs that patched images hold, so
//! sharing uploads nothing twice.

use std::fs;
use std::io::Read;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{At, Digest, Failure, StageKey, Tree, blocking};
use podwright_oci::{
    Additions, BlobStream, Descriptor, Documents, Image, Platform, Repository, decompress, file_stream, select_image,
};
use serde::{Deserialize, Serialize};

use super::{Part, Piece};
use crate::context::Context;
use crate::explain::Explain;
use crate::image::{Blobs, Placement, Recipe, blocking_reader};

const ANNOTATION: &str = "io.podwright.build.v1";

#[derive(Serialize, Deserialize)]
struct Listing {
    key: Digest,
    parts: Vec<ListedPart>,
}

#[derive(Serialize, Deserialize)]
struct ListedPart {
    part: Part,
    tree: Digest,
    /// Where the tree lies in its layers.
    root: PathBuf,
    layers: usize,
    /// Bounds what is unpacked.
    bytes: u64,
}

struct Layers<'a>(&'a Arc<Context>, Vec<Recipe>);

impl Blobs for Layers<'_> {
    fn mountable_from(&self, _: usize) -> Option<&Repository> {
        None
    }

    async fn stream(&self, position: usize, layer: &Descriptor) -> Result<(String, BlobStream), Failure> {
        Ok((self.1[position].workspace.clone(), file_stream(self.1[position].open(self.0, layer.digest).await?)))
    }
}

fn tag(key: StageKey) -> String {
    format!("build-{key}")
}

/// The image is never run, so any one platform will do.
fn platform() -> Platform {
    Platform::parse("linux/amd64")
}

pub(super) async fn find(context: &Context, key: StageKey) -> Result<Option<podwright_oci::Digest>, Failure> {
    let Some(uploader) = &context.uploader else { return Ok(None) };
    uploader.remote.find_manifest(&tag(key)).await.explained()
}

/// What the registry already has under the key stands, unless this `replaces` it.
pub(super) async fn publish(
    context: &Arc<Context>,
    key: StageKey,
    parts: &[(Part, Piece)],
    replaces: bool,
) -> Result<(), Failure> {
    let Some(uploader) = &context.uploader else { return Ok(()) };
    if !replaces && find(context, key).await?.is_some() {
        return Ok(());
    }
    let (mut listing, mut recipes) = (Listing { key: key.0, parts: Vec::new() }, Vec::new());
    for (part, piece) in parts {
        let placement = Arc::new(Placement::plain(&piece.to));
        let own = Recipe::for_piece(piece, &placement, 0);
        let bytes = piece.tree.entries().iter().map(|entry| entry.size()).sum();
        listing.parts.push(ListedPart {
            part: *part,
            tree: piece.tree.digest(),
            root: placement.root().to_owned(),
            layers: own.len(),
            bytes,
        });
        recipes.extend(own);
    }
    let additions = Additions {
        layers: Recipe::pack(context, &recipes)
            .await?
            .iter()
            .map(|packed| (packed.layer, "podwright".to_owned()))
            .collect(),
        annotations: [(ANNOTATION.to_owned(), serde_json::to_string(&listing).unwrap_or_default())].into(),
        ..Additions::default()
    };
    let image = Image::scratch(&platform()).and_then(|empty| empty.patch(&additions)).explained()?;
    uploader.push(&tag(key), &image, &Layers(context, recipes)).await
}

pub(super) async fn fetch(context: &Arc<Context>, key: StageKey) -> Result<Option<Vec<(Part, Tree)>>, Failure> {
    let Some((uploader, digest)) = context.uploader.as_ref().zip(find(context, key).await?) else { return Ok(None) };
    let remote = &uploader.remote;
    let image =
        select_image(remote, remote.manifest(digest).await.explained()?, None, &platform()).await.explained()?;
    let damaged = || Failure::new("it does not hold what it lists", "--rebuild replaces it");
    let listing = image.annotation(ANNOTATION).and_then(|text| serde_json::from_str::<Listing>(text).ok());
    let (mut layers, mut parts) = (image.layers().iter(), Vec::new());
    for listed in listing.filter(|listing| listing.key == key.0).ok_or_else(damaged)?.parts {
        let mut readers = Vec::new();
        for layer in layers.by_ref().take(listed.layers) {
            readers.push(blocking_reader(context.shown(
                "pull a shared build".to_owned(),
                layer.size,
                remote.blob(layer),
            )));
        }
        let store = context.store.clone();
        let part = blocking(move || {
            if let Some(tree) = store.get_tree(listed.tree) {
                return Ok((listed.part, tree));
            }
            let (folder, mut room) = (store.new_folder()?, listed.bytes);
            readers.into_iter().try_for_each(|reader| {
                unpack(reader, &listed.root, folder.path(), &mut room).at("unpack into", folder.path())
            })?;
            Some(store.put_tree(folder)?)
                .filter(|tree| tree.digest() == listed.tree)
                .map(|tree| (listed.part, tree))
                .ok_or_else(damaged)
        });
        parts.push(part.await?);
    }
    Ok(Some(parts))
}

/// Every entry's folder must be a real folder that an earlier entry made, so no name or link leads outside `target`.
fn unpack(blob: impl Read, root: &Path, target: &Path, room: &mut u64) -> std::io::Result<()> {
    let mut archive = tar::Archive::new(decompress(blob)?);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let Some(inner) =
            entry.path()?.strip_prefix(root).ok().map(Path::to_owned).filter(|inner| inner != Path::new(""))
        else {
            continue;
        };
        let path = target.join(&inner);
        let is_folder = |path: &Path| fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_dir());
        let is_inside = inner.components().all(|part| matches!(part, Component::Normal(_)))
            && inner.ancestors().skip(1).all(|above| is_folder(&target.join(above).components().collect::<PathBuf>()));
        *room = room
            .checked_sub(entry.size())
            .filter(|_| is_inside)
            .ok_or_else(|| std::io::Error::other(format!("{inner:?} does not belong in it")))?;
        match entry.header().entry_type() {
            tar::EntryType::Directory if is_folder(&path) => {}
            tar::EntryType::Directory => fs::create_dir(&path)?,
            tar::EntryType::Symlink => symlink(entry.link_name()?.unwrap_or_default(), &path)?,
            tar::EntryType::Link => {
                let name = entry.link_name()?.unwrap_or_default();
                let first = target.join(name.strip_prefix(root).map_err(std::io::Error::other)?).canonicalize()?;
                if !first.starts_with(target.canonicalize()?) {
                    return Err(std::io::Error::other(format!("{inner:?} does not belong in it")));
                }
                fs::hard_link(first, &path)?;
            }
            _ => {
                let mut file = fs::File::create_new(&path)?;
                std::io::copy(&mut entry, &mut file)?;
                file.set_permissions(fs::Permissions::from_mode(entry.header().mode()? & 0o755))?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_unpacked_outside_its_folder() {
        let store = podwright_engine::Store::read_only(Path::new("unused"));
        for entries in [&[("ws/../escaped", None)][..], &[("ws/link", Some("..")), ("ws/link/escaped", None)]] {
            let mut archive = tar::Builder::new(Vec::new());
            for (name, link) in entries {
                let mut header = tar::Header::new_gnu();
                header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
                header.set_size(0);
                header.set_mode(0o644);
                if let Some(link) = link {
                    header.set_entry_type(tar::EntryType::Symlink);
                    header.set_link_name(link).unwrap();
                }
                header.set_cksum();
                archive.append(&header, std::io::empty()).unwrap();
            }
            let outer = store.new_folder().unwrap();
            fs::create_dir(outer.path().join("target")).unwrap();
            let error =
                unpack(&archive.into_inner().unwrap()[..], Path::new("ws"), &outer.path().join("target"), &mut 0)
                    .unwrap_err();
            assert!(error.to_string().contains("does not belong") && !outer.path().join("escaped").exists());
        }
    }
}
