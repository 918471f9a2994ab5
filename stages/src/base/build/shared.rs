//! A built base in the team's registry: the image itself, under a tag made of its key.
//!
//! Patched images hold the same layers, so sharing uploads nothing twice, and another machine downloads no layer.

use futures::future::try_join_all;
use podwright_engine::{Failure, StageKey};
use podwright_oci::{BlobStream, Descriptor, Documents, Image, Remote, Repository, select_image};

use crate::base::Base;
use crate::context::Context;
use crate::explain::Explain;
use crate::image::Blobs;

/// What becomes of a copy that the registry already has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Existing {
    Keep,
    Replace,
}

struct LayersOf<'a> {
    context: &'a Context,
    base: &'a Base,
}

impl Blobs for LayersOf<'_> {
    fn mountable_from(&self, position: usize) -> Option<&Repository> {
        self.base.repository_of_layer(position)
    }

    async fn stream(&self, _: usize, layer: &Descriptor) -> Result<(String, BlobStream), Failure> {
        Ok((self.base.name.clone(), self.base.stream(self.context, layer).await?))
    }
}

fn tag(key: StageKey) -> String {
    format!("build-{key}")
}

/// A command that pushes nothing still takes the shared copy, so that all backends run the same base.
pub(super) fn remote(context: &Context) -> Option<Remote> {
    if let Some(uploader) = &context.uploader {
        return Some(uploader.remote.clone());
    }
    Some(context.client.for_pull(context.session.repository.as_ref()?))
}

/// `None` if the registry has no copy, and an error if its copy is damaged.
pub(super) async fn fetch(remote: &Remote, key: StageKey, parent: &Image) -> Result<Option<Image>, Failure> {
    let Some(digest) = remote.find_manifest(&tag(key)).await.explained()? else { return Ok(None) };
    let manifest = remote.manifest(digest).await.explained()?;
    let image = select_image(remote, manifest, None, &parent.platform()).await.explained()?;
    let damaged = |problem: &str| Err(Failure::new(problem, "--rebuild replaces it"));
    if !image.diff_ids().starts_with(parent.diff_ids()) {
        return damaged("it is built on another image");
    }
    if !has_added_layers(remote, &image, parent).await? {
        return damaged("the registry has lost one of its layers");
    }
    Ok(Some(image))
}

pub(super) async fn has_added_layers(remote: &Remote, image: &Image, parent: &Image) -> Result<bool, Failure> {
    let added = image.layers().iter().skip(parent.layers().len());
    let answers = try_join_all(added.map(|layer| remote.has_blob(layer.digest))).await.explained()?;
    Ok(!answers.contains(&false))
}

pub(super) async fn publish(context: &Context, key: StageKey, base: &Base, existing: Existing) -> Result<(), Failure> {
    let Some(uploader) = &context.uploader else { return Ok(()) };
    if existing == Existing::Keep && uploader.remote.find_manifest(&tag(key)).await.explained()?.is_some() {
        return Ok(());
    }
    uploader.push(&tag(key), &base.image, &LayersOf { context, base }).await
}
