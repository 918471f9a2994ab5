//! What the registry holds, and how it is set to behave.

use std::collections::{BTreeMap, BTreeSet};

use axum::body::Bytes;
use sha2::{Digest, Sha256};

use crate::fault::Faults;
use crate::login::{Auth, Token};

#[derive(Debug, Clone)]
pub struct Logged {
    pub method: String,
    pub path: String,
    pub query: String,
    /// 0 if there was no reply.
    pub status: u16,
    pub bytes_in: u64,
    pub bytes_out: u64,
    pub authorization: Option<String>,
    pub range: Option<String>,
}

/// Ways in which real registries differ. The default has none.
#[derive(Debug, Clone, Default)]
pub struct Quirks {
    /// The status for every mount: 202 opens an upload, anything else is an error.
    pub mount_status: Option<u16>,
    /// `Location` is relative to the request's path, not to the host.
    pub relative_locations: bool,
    /// `Location` is a whole URL.
    pub absolute_locations: bool,
    /// Uploads go to, and downloads are redirected to, the same port under this host name, which refuses logins as S3 does.
    pub storage_host: Option<String>,
    /// ECR, Harbor: a tag is written once.
    pub immutable_tags: bool,
    /// Nexus: a known manifest is refused under a new tag.
    pub refuses_known_manifests: bool,
    /// Artifact Registry.
    pub refuses_chunks: bool,
    /// GHCR: a larger chunk gets 416.
    pub chunk_limit: Option<usize>,
    /// ECR: a push creates no repository.
    pub repositories_must_exist: bool,
    /// ECR: no `Location` or digest in replies about manifests and blobs.
    pub terse_replies: bool,
    /// Artifactory answers 403; Harbor 404 with a code of its own.
    pub missing_manifest: Option<(u16, &'static str)>,
    pub ignores_range: bool,
}

pub(crate) struct Manifest {
    pub(crate) media_type: String,
    pub(crate) bytes: Bytes,
}

#[derive(Default)]
pub(crate) struct Repository {
    pub(crate) blobs: BTreeSet<String>,
    pub(crate) manifests: BTreeMap<String, Manifest>,
    pub(crate) tags: BTreeMap<String, String>,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) address: String,
    pub(crate) blobs: BTreeMap<String, Bytes>,
    pub(crate) repositories: BTreeMap<String, Repository>,
    /// By repository and number.
    pub(crate) uploads: BTreeMap<(String, String), Vec<u8>>,
    pub(crate) uploads_opened: u64,
    pub(crate) log: Vec<Logged>,
    pub(crate) quirks: Quirks,
    pub(crate) auth: Auth,
    pub(crate) tokens: BTreeMap<String, Token>,
    pub(crate) faults: Faults,
}

pub fn digest_of(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

impl State {
    pub(crate) fn add_blob(&mut self, repo: &str, bytes: Bytes) -> String {
        let digest = digest_of(&bytes);
        self.repositories.entry(repo.to_owned()).or_default().blobs.insert(digest.clone());
        self.blobs.insert(digest.clone(), bytes);
        digest
    }

    pub(crate) fn blob(&self, repo: &str, digest: &str) -> Option<&Bytes> {
        self.blobs.get(self.repositories.get(repo)?.blobs.get(digest)?)
    }

    pub(crate) fn add_manifest(&mut self, repo: &str, reference: &str, media_type: &str, bytes: Bytes) -> String {
        let (digest, repository) = (digest_of(&bytes), self.repositories.entry(repo.to_owned()).or_default());
        repository.manifests.insert(digest.clone(), Manifest { media_type: media_type.to_owned(), bytes });
        if !reference.contains(':') {
            repository.tags.insert(reference.to_owned(), digest.clone());
        }
        digest
    }

    pub(crate) fn manifest(&self, repo: &str, reference: &str) -> Option<&Manifest> {
        let repository = self.repositories.get(repo)?;
        repository.manifests.get(repository.tags.get(reference).map_or(reference, String::as_str))
    }

    /// The origin that stands for object storage, if there is one.
    pub(crate) fn storage(&self) -> Option<String> {
        Some(format!("http://{}:{}", self.quirks.storage_host.as_ref()?, self.address.rsplit(':').next()?))
    }
}
