//! Writes blobs and manifests. A blob goes up in one request, since no chunk size suits every registry.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use bytes::Bytes;
use futures::{FutureExt, StreamExt};
use reqwest::{Method, StatusCode};
use url::Url;

use super::request::{Payload, Request};
use super::{BlobStream, Remote};
use crate::digest::Digest;
use crate::error::{Error, Retry};
use crate::image::Image;
use crate::reference::Repository;

/// After this many, the fault may be the mount itself.
const MOST_MOUNT_TRIES: u32 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Uploaded {
    Mounted,
    Sent,
}

/// Reads by position, so that any number of streams can share the file.
pub fn file_stream(file: Arc<File>) -> BlobStream {
    let chunks = futures::stream::try_unfold((file, 0), async |(file, offset)| {
        let mut chunk = vec![0; 1 << 18];
        let count = file
            .read_at(&mut chunk, offset)
            .map_err(|error| Error::new(format!("cannot read a layer: {error}"), "run again"))?;
        chunk.truncate(count);
        Ok((count > 0).then(|| (Bytes::from(chunk), (file, offset + count as u64))))
    });
    chunks.boxed()
}

impl Remote {
    /// Mounts the blob from `source` if the registry can. Only otherwise is `open` called, once for each try.
    pub async fn upload<F>(
        &self,
        digest: Digest,
        size: u64,
        source: Option<&Repository>,
        open: impl Fn() -> F + Sync,
    ) -> Result<Uploaded, Error>
    where
        F: Future<Output = Result<BlobStream, Error>> + Send,
    {
        let source = source.filter(|source| source.host == self.repository().host).map(|source| source.path.as_str());
        let tries = AtomicU32::new(0);
        self.retrying(async || {
            let source = source.filter(|_| tries.fetch_add(1, Ordering::Relaxed) < MOST_MOUNT_TRIES);
            let Some(mut url) = self.begin_upload(digest, source).await? else { return Ok(Uploaded::Mounted) };
            url.query_pairs_mut().append_pair("digest", &digest.to_string());
            let open = || open().boxed();
            let request = Request::new(Method::PUT).with(Payload::Stream(size, &open), "application/octet-stream");
            let reply = self.send_to(&request, url).await?;
            if reply.status().is_success() {
                return Ok(Uploaded::Sent);
            }
            // Someone else may have pushed the same blob at the same time.
            let error = reply.into_error().await;
            if error.retry == Retry::Never && self.has_blob(digest).await? { Ok(Uploaded::Sent) } else { Err(error) }
        })
        .await
    }

    /// Where to send the bytes, or `None` if the blob was mounted.
    async fn begin_upload(&self, digest: Digest, source: Option<&str>) -> Result<Option<Url>, Error> {
        let mut request = Request::new(Method::POST);
        if let Some(source) = source {
            request.also_read = Some(source);
            let error = match self.send(&request, &format!("blobs/uploads/?mount={digest}&from={source}")).await {
                Ok(reply) if reply.status() == StatusCode::CREATED => return Ok(None),
                Ok(reply) if reply.status() == StatusCode::ACCEPTED => return reply.location().map(Some),
                Ok(reply) => reply.into_error().await,
                Err(error) => error,
            };
            // A passing fault is no reason to copy gigabytes.
            if error.retry != Retry::Never {
                return Err(error);
            }
            request.also_read = None;
        }
        let reply = self.send(&request, "blobs/uploads/").await?;
        if reply.status().is_success() { reply.location().map(Some) } else { Err(reply.into_error().await) }
    }

    /// The tag must stand for this image alone, since a refusal is forgiven if the registry has the image.
    pub async fn put_manifest(&self, tag: &str, image: &Image) -> Result<(), Error> {
        let payload = Payload::Bytes(Bytes::copy_from_slice(image.manifest()));
        let request = Request::new(Method::PUT).with(payload, &image.descriptor().media_type);
        let put = async || {
            let reply = self.send(&request, &format!("manifests/{tag}")).await?;
            match reply.header("docker-content-digest").and_then(|digest| digest.parse::<Digest>().ok()) {
                _ if !reply.status().is_success() => Err(reply.into_error().await),
                Some(stored) if stored != image.digest() => Err(Error::new(
                    format!("{} rewrote the manifest", self.repository()),
                    "use a registry that stores OCI images as sent",
                )),
                _ => Ok(()),
            }
        };
        let Err(error) = self.retrying(put).await else { return Ok(()) };
        // Immutable tags, Nexus and Quay refuse a manifest that is already there.
        match self.find_manifest(&image.digest().to_string()).await {
            Ok(Some(_)) => Ok(()),
            _ => Err(error),
        }
    }
}
