//! Asks the registry what it has, and uploads what it lacks.

use std::collections::HashSet;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::future::{try_join, try_join_all};
use futures::{StreamExt, stream};
use podwright_engine::Failure;
use podwright_oci::{BlobStream, Descriptor, Digest, Image, Layer, Remote, Repository, Uploaded, file_stream};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::progress::with_progress;
use crate::explain::Explain;
use crate::once::Once;
use crate::request::Reporter;

const UPLOADS_AT_ONCE: usize = 6;
const CHECKS_AT_ONCE: usize = 32;
/// After a long build, what the registry said at the start is checked again.
const CHECK_LIFETIME: Duration = Duration::from_secs(30);

/// Not `sha256-…`, which registries keep for an image's signatures.
pub(crate) fn content_tag(image: &Image) -> String {
    format!("image-{:.32}", image.digest().hex())
}

/// Something that a registry must have for an image to be pulled.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Part {
    Manifest(Digest),
    Blob(Digest),
}

impl Part {
    /// A registry still serves a manifest whose blobs were removed, so the manifest alone proves nothing.
    pub(super) fn all_of(image: &Image) -> Vec<Self> {
        let mut parts = vec![Self::Manifest(image.digest())];
        parts.extend(Self::blobs_of(image));
        parts
    }

    fn blobs_of(image: &Image) -> Vec<Self> {
        let layers = image.layers().iter().filter(|layer| !layer.is_foreign());
        layers.chain([image.config_descriptor()]).map(|blob| Self::Blob(blob.digest)).collect()
    }
}

/// Where the bytes of an image's layers come from.
pub(crate) trait Blobs: Sync {
    fn mountable_from(&self, position: usize) -> Option<&Repository>;
    /// With a name to show.
    fn stream(
        &self,
        position: usize,
        layer: &Descriptor,
    ) -> impl Future<Output = Result<(String, BlobStream), Failure>> + Send;
}

/// A blob to upload.
struct Blob<'a> {
    digest: Digest,
    size: u64,
    mount_from: Option<&'a Repository>,
}

/// Images that hold the same blob share its check and its upload, as do all clones of this.
#[derive(Clone)]
pub(crate) struct Uploader {
    pub remote: Remote,
    shared: Arc<Shared>,
}

struct Shared {
    reporter: Arc<dyn Reporter>,
    /// Whether the registry had a part when it was asked, which may be before this execution uploaded it.
    checks: Once<Part, bool>,
    uploads: Once<Digest, ()>,
    check_slots: Semaphore,
    upload_slots: Semaphore,
    uploaded_bytes: AtomicU64,
}

impl Uploader {
    pub(crate) fn new(remote: Remote, reporter: Arc<dyn Reporter>) -> Self {
        let shared = Shared {
            reporter,
            checks: Once::expiring(CHECK_LIFETIME),
            uploads: Once::default(),
            check_slots: Semaphore::new(CHECKS_AT_ONCE),
            upload_slots: Semaphore::new(UPLOADS_AT_ONCE),
            uploaded_bytes: AtomicU64::new(0),
        };
        Self { remote, shared: Arc::new(shared) }
    }

    pub(crate) fn uploaded_bytes(&self) -> u64 {
        self.shared.uploaded_bytes.load(Ordering::Relaxed)
    }

    async fn has(&self, part: Part) -> Result<bool, Failure> {
        let check = async {
            let _slot = self.shared.check_slots.acquire().await;
            match part {
                Part::Manifest(digest) => {
                    Ok(self.remote.find_manifest(&digest.to_string()).await.explained()?.is_some())
                }
                Part::Blob(digest) => self.remote.has_blob(digest).await.explained(),
            }
        };
        self.shared.checks.get(part, check).await
    }

    /// The parts that the registry lacks. Changes nothing there.
    pub(super) async fn find_missing(&self, parts: &[Part]) -> Result<HashSet<Part>, Failure> {
        let answers = try_join_all(parts.iter().map(|part| self.has(*part))).await?;
        let mut missing = HashSet::new();
        for (part, is_present) in parts.iter().zip(answers) {
            if !is_present {
                missing.insert(*part);
            }
        }
        Ok(missing)
    }

    /// Checks, in the background, parts that are likely to be needed. A failure here fails nothing.
    pub(super) fn check_early(&self, parts: Vec<Part>) {
        let uploader = self.clone();
        tokio::spawn(async move { uploader.find_missing(&parts).await.ok() });
    }

    /// Uploads a layer while others are still being made. If that fails, the push tries again and reports it.
    pub(super) fn upload_early(&self, layer: Layer, workspace: &str, file: Arc<File>) {
        let (uploader, name) = (self.clone(), workspace.to_owned());
        tokio::spawn(async move {
            let open = || async { Ok((name.clone(), file_stream(Arc::clone(&file)))) };
            if uploader.has(Part::Blob(layer.digest)).await.is_ok_and(|is_present| !is_present) {
                let blob = Blob { digest: layer.digest, size: layer.size, mount_from: None };
                _ = uploader.upload_once(blob, open).await;
            }
        });
    }

    pub(crate) async fn push(&self, tag: &str, image: &Image, blobs: &impl Blobs) -> Result<(), Failure> {
        let missing = self.find_missing(&Part::blobs_of(image)).await?;
        self.push_missing(tag, image, blobs, &missing).await
    }

    /// Uploads the blobs that are in `missing`, and then the manifest.
    pub(super) async fn push_missing(
        &self,
        tag: &str,
        image: &Image,
        blobs: &impl Blobs,
        missing: &HashSet<Part>,
    ) -> Result<(), Failure> {
        self.upload_blobs(image, blobs, missing).await?;
        match self.remote.put_manifest(tag, image).await {
            Ok(()) => {}
            // The registry's clean-up removed a blob after it was checked, so no earlier check or upload counts.
            Err(error) if error.is_about_a_missing_blob() => {
                let fresh = Self::new(self.remote.clone(), Arc::clone(&self.shared.reporter));
                let missing = fresh.find_missing(&Part::blobs_of(image)).await?;
                fresh.upload_blobs(image, blobs, &missing).await?;
                self.count_uploaded(fresh.uploaded_bytes());
                self.remote.put_manifest(tag, image).await.explained()?;
            }
            Err(error) => return Err(error).explained(),
        }
        self.count_uploaded(image.manifest().len() as u64);
        Ok(())
    }

    async fn upload_blobs(&self, image: &Image, blobs: &impl Blobs, missing: &HashSet<Part>) -> Result<(), Failure> {
        let upload_config = async {
            let &Descriptor { digest, size, .. } = image.config_descriptor();
            if !missing.contains(&Part::Blob(digest)) {
                return Ok(());
            }
            let bytes = || stream::iter([Ok(image.config().to_vec().into())]).boxed();
            let open = || async { Ok(("configuration".to_owned(), bytes())) };
            self.upload_once(Blob { digest, size, mount_from: None }, open).await
        };
        let mut upload_layers = Vec::new();
        for (position, layer) in image.layers().iter().enumerate() {
            if !layer.is_foreign() && missing.contains(&Part::Blob(layer.digest)) {
                let blob = Blob { digest: layer.digest, size: layer.size, mount_from: blobs.mountable_from(position) };
                upload_layers.push(self.upload_once(blob, move || blobs.stream(position, layer)));
            }
        }
        try_join(upload_config, try_join_all(upload_layers)).await?;
        Ok(())
    }

    /// `open` gives the bytes and a name to show. It is called for each try, and not at all if the blob is mounted.
    async fn upload_once<F>(&self, blob: Blob<'_>, open: impl Fn() -> F + Sync) -> Result<(), Failure>
    where
        F: Future<Output = Result<(String, BlobStream), Failure>> + Send,
    {
        let open = || async {
            match open().await {
                Ok((name, stream)) => {
                    Ok(with_progress(&*self.shared.reporter, format!("push {name}"), blob.size, stream))
                }
                Err(failure) => Err(podwright_oci::Error::new(failure.message, failure.hint.unwrap_or_default())),
            }
        };
        let upload = Box::pin(async {
            let _slot = self.shared.upload_slots.acquire().await;
            if self.remote.upload(blob.digest, blob.size, blob.mount_from, open).await.explained()? == Uploaded::Sent {
                self.count_uploaded(blob.size);
            }
            Ok(())
        });
        self.shared.uploads.get(blob.digest, upload).await
    }

    fn count_uploaded(&self, bytes: u64) {
        self.shared.uploaded_bytes.fetch_add(bytes, Ordering::Relaxed);
    }
}
