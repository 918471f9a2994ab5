//! The stage that makes sure the registry has an image. It keeps no record: only the registry's word counts.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::future::{try_join, try_join_all};
use futures::{StreamExt, stream};
use podwright_engine::{Failure, Foreseen, Handle, Key, Made, Recall, Stage, StageKey};
use podwright_oci::{BlobStream, Descriptor, Digest, Image, Layer, Remote, Repository, Uploaded, file_stream};
use tokio::sync::Semaphore;

use super::patch::Patched;
use crate::context::{Context, Explain, Once};

const UPLOADS_AT_ONCE: usize = 6;
const QUESTIONS_AT_ONCE: usize = 32;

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

/// Asks about each blob once and sends it once, however many images hold it.
pub(crate) struct Uploader {
    pub remote: Remote,
    present: Once<Digest, bool>,
    sent: Once<Digest, ()>,
    uploads: Semaphore,
    questions: Semaphore,
    bytes: AtomicU64,
}

impl Uploader {
    pub(crate) fn new(remote: Remote) -> Self {
        let (uploads, questions) = (Semaphore::new(UPLOADS_AT_ONCE), Semaphore::new(QUESTIONS_AT_ONCE));
        Self { remote, present: Once::default(), sent: Once::default(), uploads, questions, bytes: 0.into() }
    }

    pub(crate) fn uploaded_bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Whether the registry had the blob before this execution sent it.
    async fn had(&self, digest: Digest) -> Result<bool, Failure> {
        let ask = async {
            let _slot = self.questions.acquire().await;
            self.remote.has_blob(digest).await.explained()
        };
        self.present.get(digest, ask).await
    }

    /// With `again`, nothing that was learnt about the blob is trusted.
    async fn send<F>(
        &self,
        context: &Context,
        (digest, size): (Digest, u64),
        source: Option<&Repository>,
        again: bool,
        open: impl Fn() -> F + Sync,
    ) -> Result<(), Failure>
    where
        F: Future<Output = Result<(String, BlobStream), Failure>> + Send,
    {
        let open = || async {
            let (name, stream) = open()
                .await
                .map_err(|failure| podwright_oci::Error::new(failure.message, failure.hint.unwrap_or_default()))?;
            Ok(context.shown(format!("push {name}"), size, stream))
        };
        let upload = Box::pin(async {
            let is_there =
                if again { self.remote.has_blob(digest).await.explained()? } else { self.had(digest).await? };
            if !is_there {
                let _slot = self.uploads.acquire().await;
                if self.remote.upload(digest, size, source, open).await.explained()? == Uploaded::Sent {
                    self.bytes.fetch_add(size, Ordering::Relaxed);
                }
            }
            Ok(())
        });
        if again { upload.await } else { self.sent.get(digest, upload).await }
    }

    /// What the registry lacks of the image. It goes on serving a manifest whose blobs were removed, so those are asked for too.
    async fn lack(&self, image: &Image) -> Result<Option<&'static str>, Failure> {
        let manifest = async { self.remote.find_manifest(&image.digest().to_string()).await.explained() };
        let blobs = image.layers().iter().filter(|layer| !layer.is_foreign()).chain([image.config().0]);
        Ok(match try_join(manifest, try_join_all(blobs.map(|blob| self.had(blob.digest)))).await? {
            (None, _) => Some("the registry does not have this image"),
            (Some(_), present) if present.contains(&false) => Some("the registry has lost a part of this image"),
            _ => None,
        })
    }

    async fn send_blobs(
        &self,
        context: &Context,
        image: &Image,
        blobs: &impl Blobs,
        again: bool,
    ) -> Result<(), Failure> {
        let (config, bytes) = image.config();
        let open_config =
            || async { Ok(("configuration".to_owned(), stream::iter([Ok(bytes.to_vec().into())]).boxed())) };
        let mut layers = Vec::new();
        for (position, layer) in image.layers().iter().enumerate().filter(|(_, layer)| !layer.is_foreign()) {
            layers.push(self.send(
                context,
                (layer.digest, layer.size),
                blobs.mountable_from(position),
                again,
                move || blobs.stream(position, layer),
            ));
        }
        try_join(self.send(context, (config.digest, config.size), None, again, open_config), try_join_all(layers))
            .await
            .map(drop)
    }

    pub(crate) async fn push(
        &self,
        context: &Context,
        tag: &str,
        image: &Image,
        blobs: &impl Blobs,
    ) -> Result<(), Failure> {
        self.send_blobs(context, image, blobs, false).await?;
        match self.remote.put_manifest(tag, image).await {
            // The registry's clean-up took a blob after it was asked about.
            Err(error) if error.is_about_a_missing_blob() => {
                self.send_blobs(context, image, blobs, true).await?;
                self.remote.put_manifest(tag, image).await.explained()?;
            }
            put => put.explained()?,
        }
        self.bytes.fetch_add(image.manifest().len() as u64, Ordering::Relaxed);
        Ok(())
    }
}

/// Sends a layer while others are still being made. The push waits for it, and reports it if it fails.
pub(super) fn upload_early(context: &Arc<Context>, layer: Layer, workspace: &str, file: Arc<File>) {
    let (context, name) = (Arc::clone(context), workspace.to_owned());
    tokio::spawn(async move {
        if let Some(uploader) = &context.uploader {
            _ = uploader
                .send(&context, (layer.digest, layer.size), None, false, || async {
                    Ok((name.clone(), file_stream(Arc::clone(&file))))
                })
                .await;
        }
    });
}

/// Not `sha256-…`, which registries keep for an image's signatures.
pub(crate) fn content_tag(image: &Image) -> String {
    format!("image-{:.32}", image.digest().hex())
}

pub(crate) struct Push {
    pub context: Arc<Context>,
    pub patched: Handle<Patched>,
}

impl Push {
    fn uploader(&self) -> Result<&Uploader, Failure> {
        self.context.uploader.as_ref().ok_or_else(|| Failure::misuse("there is no registry", "pass --registry"))
    }

    fn reference(&self, patched: &Patched) -> Result<String, Failure> {
        Ok(format!("{}@{}", self.uploader()?.remote.repository(), patched.image.digest()))
    }
}

impl Stage for Push {
    type Facts = Arc<Patched>;
    type Record = ();
    /// The image's reference, by digest.
    type Output = String;
    const KIND: &'static str = "push";
    const REVISION: u32 = 1;

    async fn observe(&self, key: &mut Key) -> Result<Arc<Patched>, Failure> {
        let patched = self.patched.get()?;
        key.add("the image", self.reference(&patched)?);
        Ok(patched)
    }

    async fn recall(&self, _: StageKey, patched: &Arc<Patched>, _: Option<()>) -> Result<Recall<String>, Failure> {
        Ok(match self.uploader()?.lack(&patched.image).await? {
            Some(lack) => Recall::MissBecause(lack.to_owned()),
            None => Recall::Hit(self.reference(patched)?),
        })
    }

    async fn run(&self, _: StageKey, patched: Arc<Patched>) -> Result<Made<String, ()>, Failure> {
        self.uploader()?.push(&self.context, &content_tag(&patched.image), &patched.image, &*patched).await?;
        Ok(Made::new(self.reference(&patched)?, None))
    }

    async fn foresee(&self, _: StageKey, patched: Arc<Patched>) -> Result<Foreseen<String>, Failure> {
        Ok(Foreseen { output: Some(self.reference(&patched)?), found: None })
    }
}
