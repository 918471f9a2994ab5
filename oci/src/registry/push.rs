//! Writes blobs and manifests. A blob goes up in one request, since no chunk size suits every registry.

use std::sync::atomic::{AtomicU32, Ordering};

use bytes::Bytes;
use futures::FutureExt;
use reqwest::{Method, StatusCode};
use url::Url;

use super::Remote;
use super::exchange::{Body, Request};
use super::stream::BlobStream;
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
            let earlier_tries = tries.fetch_add(1, Ordering::Relaxed);
            let source = if earlier_tries < MOST_MOUNT_TRIES { source } else { None };
            let Some(mut url) = self.begin_upload(digest, source).await? else { return Ok(Uploaded::Mounted) };
            url.query_pairs_mut().append_pair("digest", &digest.to_string());
            let open = || open().boxed();
            let request =
                Request::new(Method::PUT).with(Body::Stream { size, open: &open }, "application/octet-stream");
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
            request.mount_source = Some(source);
            let error = match self.send(&request, &format!("blobs/uploads/?mount={digest}&from={source}")).await {
                Ok(reply) if reply.status() == StatusCode::CREATED => return Ok(None),
                Ok(reply) if reply.status() == StatusCode::ACCEPTED => return reply.location().map(Some),
                Ok(reply) => reply.into_error().await,
                Err(error) => error,
            };
            // A temporary fault is no reason to copy gigabytes.
            if error.retry != Retry::Never {
                return Err(error);
            }
            request.mount_source = None;
        }
        let reply = self.send(&request, "blobs/uploads/").await?;
        if reply.status().is_success() { reply.location().map(Some) } else { Err(reply.into_error().await) }
    }

    /// The tag must be used for this image alone, since a refusal is ignored if the registry has the image.
    pub async fn put_manifest(&self, tag: &str, image: &Image) -> Result<(), Error> {
        let body = Body::Bytes(Bytes::copy_from_slice(image.manifest()));
        let request = Request::new(Method::PUT).with(body, &image.descriptor().media_type);
        let put = async || {
            let reply = self.send(&request, &format!("manifests/{tag}")).await?;
            if !reply.status().is_success() {
                return Err(reply.into_error().await);
            }
            let stored = reply.header("docker-content-digest").and_then(|digest| digest.parse::<Digest>().ok());
            if stored.is_some_and(|stored| stored != image.digest()) {
                let hint = "use a registry that stores OCI images as sent";
                return Err(Error::new(format!("{} rewrote the manifest", self.repository()), hint));
            }
            Ok(())
        };
        let Err(error) = self.retrying(put).await else { return Ok(()) };
        // Immutable tags, Nexus and Quay refuse a manifest that is already there.
        match self.find_manifest(&image.digest().to_string()).await {
            Ok(Some(_)) => Ok(()),
            _ => Err(error),
        }
    }
}
