//! Asks the registry what it has, and sends what it lacks.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::future::{try_join, try_join_all};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use podwright_engine::Failure;
use podwright_oci::{BlobStream, Descriptor, Digest, Image, Layer, Remote, Repository, Uploaded, file_stream};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::answer::Answer;
use crate::context::Context;
use crate::explain::Explain;
use crate::once::Once;

const UPLOADS_AT_ONCE: usize = 6;
const QUESTIONS_AT_ONCE: usize = 32;

/// Something that a registry must have for an image to be pulled.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Part {
    Manifest(Digest),
    Blob(Digest),
}

impl Part {
    /// The manifest first. A registry goes on serving one whose blobs were removed, so it does not stand for them.
    pub(super) fn all_of(image: &Image) -> Vec<Self> {
        let blobs = image.layers().iter().filter(|layer| !layer.is_foreign()).chain([image.config().0]);
        std::iter::once(Self::Manifest(image.digest())).chain(blobs.map(|blob| Self::Blob(blob.digest))).collect()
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

/// Images that hold the same blob share its question and its upload.
pub(crate) struct Uploader {
    pub remote: Remote,
    answers: Mutex<HashMap<Part, Arc<Answer>>>,
    sent: Once<Digest, ()>,
    uploads: Semaphore,
    questions: Semaphore,
    bytes: AtomicU64,
}

impl Uploader {
    pub(crate) fn new(remote: Remote) -> Self {
        Self {
            remote,
            answers: Mutex::default(),
            sent: Once::default(),
            uploads: Semaphore::new(UPLOADS_AT_ONCE),
            questions: Semaphore::new(QUESTIONS_AT_ONCE),
            bytes: 0.into(),
        }
    }

    pub(crate) fn uploaded_bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Whether the registry had the part when it was asked, which may be before this execution sent it.
    async fn had(&self, part: Part) -> Result<bool, Failure> {
        let ask = async {
            let _slot = self.questions.acquire().await;
            match part {
                Part::Manifest(digest) => {
                    self.remote.find_manifest(&digest.to_string()).await.map(|found| found.is_some())
                }
                Part::Blob(digest) => self.remote.has_blob(digest).await,
            }
            .explained()
        };
        let answer = Arc::clone(self.answers.lock().entry(part).or_default());
        answer.get(ask).await
    }

    pub(super) async fn had_each(&self, parts: &[Part]) -> Result<Vec<bool>, Failure> {
        try_join_all(parts.iter().map(|part| self.had(*part))).await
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
            let is_there = if again {
                self.remote.has_blob(digest).await.explained()?
            } else {
                self.had(Part::Blob(digest)).await?
            };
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

/// Asks about parts that are likely to be needed. A failure here fails nothing.
pub(super) fn ask_early(context: &Arc<Context>, parts: Vec<Part>) {
    let context = Arc::clone(context);
    tokio::spawn(async move { context.uploader.as_ref()?.had_each(&parts).await.ok() });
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
