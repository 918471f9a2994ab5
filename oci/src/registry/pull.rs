//! Reads manifests and blobs.

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use reqwest::{Method, StatusCode, header};

use super::Remote;
use super::exchange::Request;
use super::reply::Reply;
use super::retry::Tries;
use super::session::Access;
use super::stream::{BlobCheck, BlobStream};
use crate::digest::Digest;
use crate::error::{Error, Retry};
use crate::index::Documents;
use crate::manifest::{DOCKER, DOCUMENT_LIMIT, Descriptor, OCI};

fn manifest_request(method: Method) -> Request<'static> {
    let mut request = Request::new(method);
    request.headers.push((header::ACCEPT, [OCI.index, OCI.manifest, DOCKER.index, DOCKER.manifest].join(", ")));
    request
}

impl Remote {
    /// The digest that a tag or a digest names, or `None` if there is no such manifest.
    pub async fn find_manifest(&self, name: &str) -> Result<Option<Digest>, Error> {
        self.retrying(async || {
            // Docker Hub counts a GET as a pull, and a HEAD not.
            let reply = self.send(&manifest_request(Method::HEAD), &format!("manifests/{name}")).await?;
            match (reply.status(), reply.header("docker-content-digest").unwrap_or(name).parse()) {
                (StatusCode::OK, Ok(digest)) => Ok(Some(digest)),
                (StatusCode::NOT_FOUND, _) => Ok(None),
                // Artifactory answers 403 for a missing manifest. A true refusal shows at the push.
                (StatusCode::FORBIDDEN, _) if self.session.access == Access::Push => Ok(None),
                (StatusCode::OK | StatusCode::FORBIDDEN | StatusCode::METHOD_NOT_ALLOWED, _) => {
                    Ok(self.get_manifest(name).await?.map(Digest::of))
                }
                _ => Err(reply.into_error().await),
            }
        })
        .await
    }

    async fn get_manifest(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        let reply = self.send(&manifest_request(Method::GET), &format!("manifests/{name}")).await?;
        match reply.status() {
            StatusCode::OK => reply.bytes(DOCUMENT_LIMIT).await.map(Some),
            StatusCode::NOT_FOUND => Ok(None),
            _ => Err(reply.into_error().await),
        }
    }

    pub async fn has_blob(&self, digest: Digest) -> Result<bool, Error> {
        self.retrying(async || {
            let reply = self.send(&Request::new(Method::HEAD), &format!("blobs/{digest}")).await?;
            match reply.status() {
                StatusCode::OK => Ok(true),
                StatusCode::NOT_FOUND | StatusCode::FORBIDDEN => Ok(false),
                _ => Err(reply.into_error().await),
            }
        })
        .await
    }

    /// Resumes after a break. The last bytes are held back unless the whole matches its digest.
    pub fn blob(&self, blob: &Descriptor) -> BlobStream {
        let download = Download { remote: self.clone(), check: BlobCheck::new(blob), reply: None, bytes_to_skip: 0 };
        futures::stream::try_unfold(download, async |mut download| {
            let mut tries = Tries::default();
            while !download.check.is_complete() {
                match download.next().await {
                    Ok(chunk) if download.check.accepts(&chunk) => return Ok(Some((chunk, download))),
                    Ok(_) => return Err(download.remote.wrong_bytes(download.check.digest)),
                    Err(error) => tries.wait(&download.remote, error).await?,
                }
            }
            Ok(None)
        })
        .boxed()
    }

    fn wrong_bytes(&self, digest: Digest) -> Error {
        let message = format!("{} sent bytes that do not match the digest {digest}", self.repository());
        Error::new(message, "the registry or a proxy holds a damaged copy; push that image again")
            .retry(Retry::FewTimes)
    }
}

struct Download {
    remote: Remote,
    check: BlobCheck,
    /// `None` at the start and after a break.
    reply: Option<Reply>,
    /// A server that ignores `Range` sends these a second time.
    bytes_to_skip: u64,
}

impl Download {
    async fn next(&mut self) -> Result<Bytes, Error> {
        let mut reply = match self.reply.take() {
            Some(reply) => reply,
            None => self.open().await?,
        };
        while let Some(mut chunk) = reply.chunk().await? {
            let repeated = self.bytes_to_skip.min(chunk.len() as u64);
            self.bytes_to_skip -= repeated;
            if repeated < chunk.len() as u64 {
                self.reply = Some(reply);
                return Ok(chunk.split_off(repeated as usize));
            }
        }
        Err(self.remote.wrong_bytes(self.check.digest))
    }

    async fn open(&mut self) -> Result<Reply, Error> {
        let mut request = Request::new(Method::GET);
        if self.check.received > 0 {
            request.headers.push((header::RANGE, format!("bytes={}-", self.check.received)));
        }
        let reply = self.remote.send(&request, &format!("blobs/{}", self.check.digest)).await?;
        self.bytes_to_skip = match reply.status() {
            StatusCode::OK => self.check.received,
            StatusCode::PARTIAL_CONTENT => 0,
            _ => return Err(reply.into_error().await),
        };
        Ok(reply)
    }
}

impl Documents for Remote {
    async fn manifest(&self, digest: Digest) -> Result<Vec<u8>, Error> {
        self.retrying(async || match self.get_manifest(&digest.to_string()).await? {
            Some(bytes) if Digest::of(&bytes) == digest => Ok(bytes),
            Some(_) => Err(self.wrong_bytes(digest)),
            None => {
                let hint =
                    "it may have been deleted; if the lock pins it, `podwright lock --update` pins the current one";
                Err(Error::new(format!("{} has no manifest {digest}", self.repository()), hint))
            }
        })
        .await
    }

    async fn config(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        if descriptor.size > DOCUMENT_LIMIT {
            return Err(Error::malformed("its configuration exceeds the limit of 8 MiB"));
        }
        self.retrying(|| self.blob(descriptor).map_ok(Vec::from).try_concat()).await
    }
}
