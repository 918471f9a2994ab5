//! Code for a cluster that has no registry: a base and layers, each kept there under its digest.

use std::collections::BTreeMap;
use std::path::PathBuf;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::exec::ByteReader;
use crate::storage::Storage;

/// What the ranks of one shape run. Digests are SHA-256, in hex.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Bundle {
    /// `None` without an image.
    pub base: Option<BundleBase>,
    /// Gzipped layers that are unpacked once, and that all ranks read.
    pub shared_layers: Vec<String>,
    /// Gzipped layers that each rank unpacks for itself.
    pub own_layers: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub entrypoint: Vec<String>,
    /// The entrypoint, then its arguments.
    pub command: Vec<String>,
    pub working_dir: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BundleBase {
    pub digest: String,
    pub architecture: String,
    pub layers: Vec<String>,
    /// Of each layer, uncompressed.
    pub diff_ids: Vec<String>,
}

/// What a cluster lacks of a bundle.
#[derive(Default, Serialize, Deserialize)]
pub struct Parts {
    pub layers: Vec<String>,
    /// Whether the base has yet to be converted, which takes a while.
    pub conversion: bool,
    /// Whether `finish` has anything to do.
    pub any: bool,
}

/// What a cluster keeps of a bundle's workspaces. The paths are the storage's.
pub struct StoredCode {
    pub storage: Storage,
    pub own_layers: Vec<PathBuf>,
    /// The folder that the shared layers were unpacked into.
    pub shared_files: Option<PathBuf>,
}

/// Every call is safe to repeat, and to make from two machines at once.
#[async_trait]
pub trait BundleStore: Send + Sync {
    /// `setup` has the lines that make the site's programs available. Fails if the bundle could not be finished.
    async fn missing_parts(&self, id: &str, bundle: &Bundle, setup: &[String]) -> Result<Parts, Error>;

    async fn send_layer(&self, digest: &str, bytes: ByteReader) -> Result<(), Error>;

    /// Converts the base, unpacks the shared layers and stores the bundle.
    async fn finish(&self, id: &str, bundle: &Bundle, setup: &[String]) -> Result<(), Error>;

    /// `None` if the bundle is gone.
    async fn stored_code(&self, id: &str) -> Result<Option<StoredCode>, Error>;
}
