//! The registry as a cache that machines share.
//!
//! A build is stored as an image under a tag made of its key. Its layers are the very blobs that patched images hold, so
//! sharing uploads nothing twice.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{At, Digest, Failure, StageKey, Store, Tree, blocking};
use podwright_oci::{
    Additions, BlobStream, Descriptor, Documents, Image, Platform, Repository, decompress, file_stream, select_image,
};
use serde::{Deserialize, Serialize};
use tar::EntryType;

use super::{OutputKind, Piece};
use crate::blobs::blocking_reader;
use crate::context::Context;
use crate::explain::Explain;
use crate::image::{Blobs, Placement, Recipe};

/// Holds a [`SharedBuild`] as JSON. The name ends in the format's version.
const ANNOTATION: &str = "io.podwright.build.v1";

#[derive(Serialize, Deserialize)]
struct SharedBuild {
    key: Digest,
    /// In the order of their layers.
    parts: Vec<SharedPart>,
}

#[derive(Serialize, Deserialize)]
struct SharedPart {
    part: OutputKind,
    tree: Digest,
    /// Where the tree lies in its layers.
    root: PathBuf,
    /// How many of the image's layers are this part's.
    layers: usize,
    /// The size of its files. No more is unpacked.
    bytes: u64,
}

struct BuildLayers<'a> {
    context: &'a Arc<Context>,
    recipes: Vec<Recipe>,
}

impl Blobs for BuildLayers<'_> {
    fn mountable_from(&self, _: usize) -> Option<&Repository> {
        None
    }

    async fn stream(&self, position: usize, layer: &Descriptor) -> Result<(String, BlobStream), Failure> {
        let recipe = &self.recipes[position];
        let file = recipe.open(self.context, layer.digest).await?;
        Ok((recipe.workspace.clone(), file_stream(file)))
    }
}

fn tag(key: StageKey) -> String {
    format!("build-{key}")
}

/// The image is never run, so any one platform will do.
fn platform() -> Platform {
    Platform::parse("linux/amd64")
}

/// The digest of the image that holds this build, if the registry has one.
pub(super) async fn find(context: &Context, key: StageKey) -> Result<Option<podwright_oci::Digest>, Failure> {
    let Some(uploader) = &context.uploader else { return Ok(None) };
    uploader.remote.find_manifest(&tag(key)).await.explained()
}

/// A build that the registry already has under this key is kept, unless `replaces` is set.
pub(super) async fn publish(
    context: &Arc<Context>,
    key: StageKey,
    parts: &[(OutputKind, Piece)],
    replaces: bool,
) -> Result<(), Failure> {
    let Some(uploader) = &context.uploader else { return Ok(()) };
    if !replaces && find(context, key).await?.is_some() {
        return Ok(());
    }
    let mut build = SharedBuild { key: key.0, parts: Vec::new() };
    let mut recipes = Vec::new();
    for (part, piece) in parts {
        let placement = Arc::new(Placement::plain(&piece.to));
        let recipes_of_part = Recipe::for_piece(piece, &placement, 0);
        build.parts.push(SharedPart {
            part: *part,
            tree: piece.tree.digest(),
            root: placement.root().to_owned(),
            layers: recipes_of_part.len(),
            bytes: piece.tree.entries().iter().map(|entry| entry.size()).sum(),
        });
        recipes.extend(recipes_of_part);
    }
    let mut additions = Additions::default();
    for packed in Recipe::pack(context, &recipes).await? {
        additions.layers.push((packed.layer, "podwright".to_owned()));
    }
    additions.annotations.insert(ANNOTATION.to_owned(), serde_json::to_string(&build).map_err(Failure::internal)?);
    let image = Image::scratch(&platform()).explained()?.patch(&additions).explained()?;
    uploader.push(&tag(key), &image, &BuildLayers { context, recipes }).await
}

/// Puts the build's trees in the store. `None` if the registry has no such build, and an error if its copy is damaged.
pub(super) async fn fetch(context: &Arc<Context>, key: StageKey) -> Result<Option<Vec<(OutputKind, Tree)>>, Failure> {
    let Some(uploader) = &context.uploader else { return Ok(None) };
    let Some(digest) = find(context, key).await? else { return Ok(None) };
    let remote = &uploader.remote;
    let manifest = remote.manifest(digest).await.explained()?;
    let image = select_image(remote, manifest, None, &platform()).await.explained()?;
    let build = match serde_json::from_str::<SharedBuild>(image.annotation(ANNOTATION).unwrap_or_default()) {
        Ok(build) if build.key == key.0 => build,
        _ => return Err(damaged("the image under its tag is not this build")),
    };

    let mut layers = image.layers().iter();
    let mut parts = Vec::new();
    for shared in build.parts {
        let mut readers = Vec::new();
        for layer in layers.by_ref().take(shared.layers) {
            let stream = context.with_progress("pull a shared build".to_owned(), layer.size, remote.blob(layer));
            readers.push(blocking_reader(stream));
        }
        let (store, part) = (context.store.clone(), shared.part);
        let tree = blocking(move || store_part(&store, &shared, readers)).await?;
        parts.push((part, tree));
    }
    Ok(Some(parts))
}

fn damaged(problem: &str) -> Failure {
    Failure::new(problem, "--rebuild replaces it")
}

/// Reads no layer if the store already has the tree.
fn store_part(store: &Store, shared: &SharedPart, layers: Vec<impl Read>) -> Result<Tree, Failure> {
    if let Some(tree) = store.get_tree(shared.tree) {
        return Ok(tree);
    }
    let folder = store.new_folder()?;
    let mut bytes_left = shared.bytes;
    for layer in layers {
        unpack(layer, &shared.root, folder.path(), &mut bytes_left).at("unpack into", folder.path())?;
    }
    let tree = store.put_tree(folder)?;
    if tree.digest() != shared.tree {
        return Err(damaged("its files do not match their digest"));
    }
    Ok(tree)
}

/// Writes what the layer has below `root` into `target`, and nothing anywhere else.
fn unpack(layer: impl Read, root: &Path, target: &Path, bytes_left: &mut u64) -> io::Result<()> {
    let mut archive = tar::Archive::new(decompress(layer)?);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let relative = match entry.path()?.strip_prefix(root) {
            Ok(relative) if relative != Path::new("") => relative.to_owned(),
            _ => continue,
        };
        let does_not_belong = || io::Error::other(format!("{} does not belong in it", relative.display()));
        if !stays_inside(target, &relative) {
            return Err(does_not_belong());
        }
        *bytes_left = bytes_left.checked_sub(entry.size()).ok_or_else(does_not_belong)?;

        let path = target.join(&relative);
        match entry.header().entry_type() {
            // Each layer repeats the folders above its files.
            EntryType::Directory if is_real_folder(&path) => {}
            EntryType::Directory => fs::create_dir(&path)?,
            EntryType::Symlink => symlink(entry.link_name()?.unwrap_or_default(), &path)?,
            EntryType::Link => {
                let name = entry.link_name()?.unwrap_or_default();
                let original = target.join(name.strip_prefix(root).map_err(io::Error::other)?).canonicalize()?;
                if !original.starts_with(target.canonicalize()?) {
                    return Err(does_not_belong());
                }
                fs::hard_link(original, &path)?;
            }
            _ => {
                let mut file = File::create_new(&path)?;
                io::copy(&mut entry, &mut file)?;
                file.set_permissions(Permissions::from_mode(entry.header().mode()? & 0o755))?;
            }
        }
    }
    Ok(())
}

/// Whether the path has no `..`, and every folder above it is one that an earlier entry made, not a link.
fn stays_inside(target: &Path, relative: &Path) -> bool {
    let mut folder = target.to_owned();
    for component in relative.components() {
        if !matches!(component, Component::Normal(_)) || !is_real_folder(&folder) {
            return false;
        }
        folder.push(component);
    }
    true
}

fn is_real_folder(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|metadata| metadata.is_dir())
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
