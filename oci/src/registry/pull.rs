//! Reads manifests and blobs.

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use reqwest::{Method, StatusCode, header};
use sha2::{Digest as _, Sha256};

use super::Remote;
use super::reply::Reply;
use super::request::Request;
use super::retry::Tries;
use crate::digest::Digest;
use crate::error::{Error, Retry};
use crate::image::{DOCKER, DOCUMENT_LIMIT, Descriptor, OCI};
use crate::index::Documents;

pub type BlobStream = BoxStream<'static, Result<Bytes, Error>>;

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
                (StatusCode::FORBIDDEN, _) if self.session.pushes => Ok(None),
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
        let download =
            Download { remote: self.clone(), blob: blob.clone(), reply: None, got: 0, skip: 0, hasher: Sha256::new() };
        futures::stream::try_unfold(download, async |mut download| {
            let mut tries = Tries::default();
            while download.got < download.blob.size {
                match download.next().await {
                    Ok(chunk) => return Ok(Some((download.accept(chunk)?, download))),
                    Err(error) => tries.wait(&download.remote, error).await?,
                }
            }
            Ok(None)
        })
        .boxed()
    }

    fn wrong_bytes(&self, digest: Digest) -> Error {
        let message = format!("{} sent bytes that do not match the digest {digest}", self.repository());
        Error::new(message, "the registry or a proxy holds a damaged copy; push that image again").retry(Retry::Briefly)
    }
}

/// Holds back the last bytes, and gives `damaged` instead, unless the stream is exactly this blob.
pub fn checked_stream(stream: BlobStream, blob: &Descriptor, damaged: Error) -> BlobStream {
    let (digest, start) = (blob.digest, (stream, Sha256::new(), blob.size, damaged));
    let chunks = futures::stream::try_unfold(start, move |(mut stream, mut hasher, left, damaged)| async move {
        let Some(chunk) = stream.try_next().await? else { return if left == 0 { Ok(None) } else { Err(damaged) } };
        hasher.update(&chunk);
        match left.checked_sub(chunk.len() as u64) {
            Some(left) if left > 0 || Digest(hasher.clone().finalize().into()) == digest => {
                Ok(Some((chunk, (stream, hasher, left, damaged))))
            }
            _ => Err(damaged),
        }
    });
    chunks.boxed()
}

struct Download {
    remote: Remote,
    blob: Descriptor,
    reply: Option<Reply>,
    got: u64,
    /// What a server that ignores `Range` sends a second time.
    skip: u64,
    hasher: Sha256,
}

impl Download {
    async fn next(&mut self) -> Result<Bytes, Error> {
        let mut reply = match self.reply.take() {
            Some(reply) => reply,
            None => self.open().await?,
        };
        while let Some(mut chunk) = reply.chunk().await? {
            let repeated = self.skip.min(chunk.len() as u64);
            self.skip -= repeated;
            if repeated < chunk.len() as u64 {
                self.reply = Some(reply);
                return Ok(chunk.split_off(repeated as usize));
            }
        }
        Err(self.remote.wrong_bytes(self.blob.digest))
    }

    async fn open(&mut self) -> Result<Reply, Error> {
        let mut request = Request::new(Method::GET);
        request.headers.extend((self.got > 0).then(|| (header::RANGE, format!("bytes={}-", self.got))));
        let reply = self.remote.send(&request, &format!("blobs/{}", self.blob.digest)).await?;
        self.skip = match reply.status() {
            StatusCode::OK => self.got,
            StatusCode::PARTIAL_CONTENT => 0,
            _ => return Err(reply.into_error().await),
        };
        Ok(reply)
    }

    fn accept(&mut self, chunk: Bytes) -> Result<Bytes, Error> {
        self.hasher.update(&chunk);
        self.got += chunk.len() as u64;
        let is_right = self.got < self.blob.size || Digest(self.hasher.finalize_reset().into()) == self.blob.digest;
        if is_right && self.got <= self.blob.size { Ok(chunk) } else { Err(self.remote.wrong_bytes(self.blob.digest)) }
    }
}

impl Documents for Remote {
    async fn manifest(&self, digest: Digest) -> Result<Vec<u8>, Error> {
        self.retrying(async || match self.get_manifest(&digest.to_string()).await? {
            Some(bytes) if Digest::of(&bytes) == digest => Ok(bytes),
            Some(_) => Err(self.wrong_bytes(digest)),
            None => {
                let hint = "it may have been deleted; if the lock pins it, `podwright lock --update` moves on";
                Err(Error::new(format!("{} has no manifest {digest}", self.repository()), hint))
            }
        })
        .await
    }

    async fn config(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        if descriptor.size > DOCUMENT_LIMIT {
            return Err(Error::malformed("its configuration passes the limit of 8 MiB"));
        }
        self.retrying(|| self.blob(descriptor).map_ok(Vec::from).try_concat()).await
    }
}
