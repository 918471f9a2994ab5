//! Finds the image for a platform, through indexes that may nest.

use std::collections::VecDeque;

use oci_client::manifest::ImageIndexEntry;

use crate::digest::Digest;
use crate::error::{Error, excerpt};
use crate::image::Image;
use crate::manifest::{DOCKER, Descriptor, Document, Manifest, OCI};
use crate::platform::Platform;

/// The most documents that are read to find one image.
const MOST_DOCUMENTS: usize = 64;

/// A place that holds manifests and configurations. What it returns matches the digest.
pub trait Documents: Sync {
    fn manifest(&self, digest: Digest) -> impl Future<Output = Result<Vec<u8>, Error>> + Send;
    fn config(&self, descriptor: &Descriptor) -> impl Future<Output = Result<Vec<u8>, Error>> + Send;
}

struct Candidate {
    platform: Platform,
    digest: Digest,
    /// Present if the image had to be read to learn its platform.
    image: Option<Image>,
}

/// With no platform `wanted`, takes the only image there is, or else the one for `preferred`.
pub async fn select_image(
    source: &impl Documents,
    top: Vec<u8>,
    wanted: Option<&Platform>,
    preferred: &Platform,
) -> Result<Image, Error> {
    let mut candidates = find_candidates(source, top).await?;
    // Attestations give their platform as unknown/unknown.
    candidates.retain(|candidate| candidate.platform.os != "unknown");
    let platform = wanted.or(only_linux_platform(&candidates)).unwrap_or(preferred);

    // The latest variant wins, and among equals the first in the index.
    let runnable = candidates.iter().rev().filter(|candidate| platform.runs(&candidate.platform));
    let Some(best) = runnable.max_by_key(|candidate| &candidate.platform.variant) else {
        let offered: Vec<String> = candidates.iter().map(|candidate| candidate.platform.to_string()).collect();
        let hint = format!("choose another base, or set `platform` to one of: {}", excerpt(&offered.join(", ")));
        return Err(Error::new(format!("there is no image for {platform}"), hint));
    };
    if let Some(image) = &best.image {
        return Ok(image.clone());
    }
    let manifest = source.manifest(best.digest).await?;
    let config = source.config(&Manifest::parse(&manifest)?.config).await?;
    Image::new(manifest, config)
}

async fn find_candidates(source: &impl Documents, top: Vec<u8>) -> Result<Vec<Candidate>, Error> {
    let mut candidates = Vec::new();
    let mut unread = VecDeque::from([top]);
    let mut fetched = 0;
    while let Some(bytes) = unread.pop_front() {
        let entries = match Document::parse(&bytes)? {
            Document::Index(entries) => entries,
            Document::Manifest(manifest) => {
                let image = Image::new(bytes, source.config(&manifest.config).await?)?;
                candidates.push(Candidate { platform: image.platform(), digest: image.digest(), image: Some(image) });
                continue;
            }
        };
        for entry in entries.iter().filter(|entry| !is_artifact(entry)) {
            let digest: Digest = entry.digest.parse().map_err(Error::malformed)?;
            let is_index = [OCI.index, DOCKER.index].contains(&entry.media_type.as_str());
            if !is_index && let Some(platform) = Platform::of_index_entry(entry) {
                candidates.push(Candidate { platform, digest, image: None });
            } else if fetched == MOST_DOCUMENTS {
                return Err(Error::malformed(format!("its indexes pass the limit of {MOST_DOCUMENTS} documents")));
            } else {
                fetched += 1;
                unread.push_back(source.manifest(digest).await?);
            }
        }
    }
    Ok(candidates)
}

/// crane gives plain images their configuration's type as `artifactType`.
fn is_artifact(entry: &ImageIndexEntry) -> bool {
    entry.artifact_type.as_deref().is_some_and(|kind| !["", OCI.config, DOCKER.config].contains(&kind))
}

fn only_linux_platform(candidates: &[Candidate]) -> Option<&Platform> {
    let first = &candidates.first()?.platform;
    let is_only = candidates.iter().all(|candidate| candidate.platform == *first);
    if is_only && first.os == "linux" { Some(first) } else { None }
}
