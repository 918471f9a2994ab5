//! Finds the image for a platform, through indexes that may nest.

use serde::Deserialize;
use serde_json::Value;

use crate::digest::Digest;
use crate::error::{Error, excerpt};
use crate::image::{DOCKER, Descriptor, Image, Manifest, OCI};
use crate::platform::Platform;

/// The most documents that are read to find one image.
const MOST_DOCUMENTS: usize = 64;

/// A place that holds manifests and configurations. What it returns matches the digest.
pub trait Documents: Sync {
    fn manifest(&self, digest: Digest) -> impl Future<Output = Result<Vec<u8>, Error>> + Send;
    fn config(&self, descriptor: &Descriptor) -> impl Future<Output = Result<Vec<u8>, Error>> + Send;
}

enum Candidate {
    Named(Digest),
    Loaded(Box<Image>),
}

/// With no platform `wanted`, takes the only image there is, or else the one for `preferred`.
pub async fn select_image(
    source: &impl Documents,
    top: Vec<u8>,
    wanted: Option<&Platform>,
    preferred: &Platform,
) -> Result<Image, Error> {
    let mut candidates: Vec<(Platform, Candidate)> = Vec::new();
    let mut unread = std::collections::VecDeque::from([top]);
    let mut documents = 0;
    while let Some(bytes) = unread.pop_front() {
        let json: Value =
            serde_json::from_slice(&bytes).map_err(|error| Error::malformed(format!("its manifest: {error}")))?;
        let Some(entries) = json["manifests"].as_array() else {
            let image = load(source, bytes).await?;
            candidates.push((image.platform(), Candidate::Loaded(Box::new(image))));
            continue;
        };
        // crane gives plain images their configuration's type as `artifactType`.
        let is_image = |entry: &&Value| {
            entry["artifactType"].as_str().is_none_or(|kind| ["", OCI.config, DOCKER.config].contains(&kind))
        };
        for entry in entries.iter().filter(is_image) {
            let digest = Digest::deserialize(&entry["digest"]).map_err(Error::malformed)?;
            let is_index =
                entry["mediaType"].as_str().is_some_and(|kind| kind.contains("index") || kind.contains("list"));
            match Platform::from_json(&entry["platform"]).filter(|_| !is_index) {
                Some(platform) => candidates.push((platform, Candidate::Named(digest))),
                None if documents == MOST_DOCUMENTS => {
                    return Err(Error::malformed(format!("its indexes pass the limit of {MOST_DOCUMENTS} documents")));
                }
                None => {
                    documents += 1;
                    unread.push_back(source.manifest(digest).await?);
                }
            }
        }
    }
    // Attestations call their platform unknown/unknown.
    candidates.retain(|(platform, _)| platform.os != "unknown");
    let only =
        candidates.first().map(|(first, _)| first).filter(|first| candidates.iter().all(|(other, _)| other == *first));
    let platform = wanted.or(only.filter(|only| only.os == "linux")).unwrap_or(preferred);
    let runnable = candidates.iter().rev().filter(|(offered, _)| platform.runs(offered));
    match runnable.max_by_key(|(offered, _)| &offered.variant) {
        Some((_, Candidate::Loaded(image))) => Ok(Image::clone(image)),
        Some((_, Candidate::Named(digest))) => load(source, source.manifest(*digest).await?).await,
        None => {
            let offered: Vec<String> = candidates.iter().map(|(offered, _)| offered.to_string()).collect();
            let hint = format!("choose another base, or set `platform` to one of: {}", excerpt(&offered.join(", ")));
            Err(Error::new(format!("there is no image for {platform}"), hint))
        }
    }
}

async fn load(source: &impl Documents, manifest: Vec<u8>) -> Result<Image, Error> {
    let config = source.config(&Manifest::parse(&manifest)?.config).await?;
    Image::new(manifest, config)
}
