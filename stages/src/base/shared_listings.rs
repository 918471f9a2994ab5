//! Shares the listings of a base's layers through the registry, so that only one machine of a team downloads the base.
//!
//! They are one JSON file in a small image, whose tag holds the listings' format and the base's digest.

use std::io::{self, BufReader, Read};
use std::path::Path;

use futures::{StreamExt, stream};
use podwright_engine::{Failure, blocking};
use podwright_oci::{
    Additions, Attributes, BlobStream, Descriptor, Digest, Documents, Image, Layer, LayerContents, LayerWriter,
    Platform, Repository, decompress, select_image,
};
use serde::{Deserialize, Serialize};

use crate::blobs::blocking_reader;
use crate::context::Context;
use crate::explain::Explain;
use crate::image::{Blobs, Uploader};

const MAX_FILE_BYTES: u64 = 256 << 20;
const HINT: &str = "the next build replaces it";

#[derive(Serialize, Deserialize)]
struct ListingsFile {
    base: Digest,
    layers: Vec<(Digest, LayerContents)>,
}

/// The image's only layer.
struct LayerBytes(Vec<u8>);

impl Blobs for LayerBytes {
    fn mountable_from(&self, _: usize) -> Option<&Repository> {
        None
    }

    async fn stream(&self, _: usize, _: &Descriptor) -> Result<(String, BlobStream), Failure> {
        Ok(("the base's listing".to_owned(), stream::iter([Ok(self.0.clone().into())]).boxed()))
    }
}

/// Whoever does not trust the registry with a build does not trust it with a listing.
fn uploader(context: &Context) -> Option<&Uploader> {
    let shares = context.request.workflow.workspaces.values().all(|workspace| workspace.share != Some(false));
    if shares { context.uploader.as_ref() } else { None }
}

pub(super) fn repository(context: &Context) -> Option<&Repository> {
    Some(uploader(context)?.remote.repository())
}

fn tag(base: Digest) -> String {
    format!("listing-{}-{}", LayerContents::FORMAT, base.hex())
}

/// The image is never run, so any one platform will do.
fn platform() -> Platform {
    Platform::parse("linux/amd64")
}

/// Empty if the registry has none for this base.
pub(super) async fn fetch(context: &Context, base: Digest) -> Result<Vec<(Digest, LayerContents)>, Failure> {
    let Some(Uploader { remote, .. }) = uploader(context) else { return Ok(Vec::new()) };
    let Some(digest) = remote.find_manifest(&tag(base)).await.explained()? else { return Ok(Vec::new()) };
    let manifest = remote.manifest(digest).await.explained()?;
    let image = select_image(remote, manifest, None, &platform()).await.explained()?;
    let [layer] = image.layers() else { return Err(Failure::new("it does not have exactly one layer", HINT)) };
    let reader = blocking_reader(remote.blob(layer));
    let file = blocking(move || unpack(reader).map_err(|error| Failure::new(error.to_string(), HINT))).await?;
    if file.base != base {
        return Err(Failure::new(format!("it lists {}", file.base), HINT));
    }
    Ok(file.layers)
}

/// Equal listings give an equal image, so a good copy is left alone and a damaged one is replaced.
pub(super) async fn publish(
    context: &Context,
    base: Digest,
    layers: Vec<(Digest, LayerContents)>,
) -> Result<(), Failure> {
    let Some(uploader) = uploader(context) else { return Ok(()) };
    let file = ListingsFile { base, layers };
    let (layer, bytes) = blocking(move || pack(&file).map_err(|error| Failure::new(error.to_string(), HINT))).await?;
    let additions = Additions { layers: vec![(layer, "podwright".to_owned())], ..Additions::default() };
    let image = Image::scratch(&platform()).explained()?.patch(&additions).explained()?;
    let is_tagged = uploader.remote.find_manifest(&tag(base)).await.explained()? == Some(image.digest());
    if is_tagged && uploader.remote.has_blob(layer.digest).await.explained()? {
        return Ok(());
    }
    uploader.push(&tag(base), &image, &LayerBytes(bytes)).await
}

fn pack(file: &ListingsFile) -> io::Result<(Layer, Vec<u8>)> {
    let json = serde_json::to_vec(file)?;
    let attributes = Attributes { mode: 0o644, owner: (0, 0) };
    let mut writer = LayerWriter::new(Vec::new(), None)?;
    writer.file(Path::new("listings.json"), attributes, 0, json.len() as u64, &json[..])?;
    let (layer, _, bytes) = writer.finish()?;
    Ok((layer, bytes))
}

fn unpack(blob: impl Read) -> io::Result<ListingsFile> {
    let mut archive = tar::Archive::new(decompress(blob)?.take(MAX_FILE_BYTES));
    let entry = archive.entries()?.next().ok_or_else(|| io::Error::other("its layer is empty"))??;
    let file = serde_json::from_reader(BufReader::new(entry))?;
    // The blob's digest is checked only at its end.
    io::copy(&mut archive.into_inner(), &mut io::sink())?;
    Ok(file)
}
