//! An image for one platform. Its manifest and configuration are kept as the bytes that their digests name.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::digest::{DiffId, Digest};
use crate::error::{Error, excerpt};
use crate::manifest::{DOCKER, Descriptor, Manifest, MediaTypes, OCI};
use crate::platform::Platform;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "StoredImage", try_from = "StoredImage")]
pub struct Image {
    raw_manifest: String,
    raw_config: String,
    digest: Digest,
    manifest: Manifest,
    pub(crate) parsed_config: Value,
    diff_ids: Vec<DiffId>,
}

/// An image in the cache: the text of its manifest, then that of its configuration.
#[derive(Serialize, Deserialize)]
struct StoredImage(String, String);

impl Image {
    pub(crate) fn new(raw_manifest: Vec<u8>, raw_config: Vec<u8>) -> Result<Self, Error> {
        let manifest = Manifest::parse(&raw_manifest)?;
        if ![OCI.config, DOCKER.config].contains(&manifest.config.media_type.as_str()) {
            let message = format!("this is not a container image, but {}", excerpt(&manifest.config.media_type));
            return Err(Error::new(message, "choose an image that can be run"));
        }
        let parsed_config: Value = serde_json::from_slice(&raw_config)
            .map_err(|error| Error::malformed(format!("its configuration: {error}")))?;
        if !parsed_config.is_object() {
            return Err(Error::malformed("its configuration is not a JSON object"));
        }
        let diff_ids = Option::<Vec<DiffId>>::deserialize(&parsed_config["rootfs"]["diff_ids"])
            .map_err(Error::malformed)?
            .unwrap_or_default();
        if manifest.layers.len() != diff_ids.len() {
            let (layers, diff_ids) = (manifest.layers.len(), diff_ids.len());
            return Err(Error::malformed(format!(
                "its manifest has {layers} layers, and its configuration {diff_ids}"
            )));
        }
        if Digest::of(&raw_config) != manifest.config.digest {
            return Err(Error::malformed(format!("its configuration does not match {}", manifest.config.digest)));
        }
        let text = |bytes| String::from_utf8(bytes).map_err(|_| Error::malformed("it is not UTF-8"));
        Ok(Self {
            digest: Digest::of(&raw_manifest),
            raw_manifest: text(raw_manifest)?,
            raw_config: text(raw_config)?,
            manifest,
            parsed_config,
            diff_ids,
        })
    }

    pub(crate) fn assemble(
        media_types: &MediaTypes,
        config: Vec<u8>,
        layers: &[Descriptor],
        annotations: &BTreeMap<String, String>,
    ) -> Result<Self, Error> {
        let mut manifest = json!({
            "schemaVersion": 2,
            "mediaType": media_types.manifest,
            "config": Descriptor::new(media_types.config, Digest::of(&config), config.len() as u64).to_json(),
            "layers": layers.iter().map(Descriptor::to_json).collect::<Value>(),
        });
        if !annotations.is_empty() {
            manifest["annotations"] = json!(annotations);
        }
        Self::new(manifest.to_string().into_bytes(), config)
    }

    pub fn scratch(platform: &Platform) -> Result<Self, Error> {
        let mut config = json!(platform);
        config["config"] = json!({});
        config["rootfs"] = json!({"type": "layers", "diff_ids": []});
        Self::assemble(&OCI, config.to_string().into_bytes(), &[], &BTreeMap::new())
    }

    pub(crate) fn media_types(&self) -> &'static MediaTypes {
        if self.manifest.config.media_type == DOCKER.config { &DOCKER } else { &OCI }
    }

    /// The descriptor of its manifest.
    pub(crate) fn descriptor(&self) -> Descriptor {
        let media_type = self.manifest.media_type.as_deref().unwrap_or(self.media_types().manifest);
        Descriptor::new(media_type, self.digest, self.raw_manifest.len() as u64)
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn manifest(&self) -> &[u8] {
        self.raw_manifest.as_bytes()
    }

    pub fn config(&self) -> &[u8] {
        self.raw_config.as_bytes()
    }

    pub fn config_descriptor(&self) -> &Descriptor {
        &self.manifest.config
    }

    pub fn layers(&self) -> &[Descriptor] {
        &self.manifest.layers
    }

    pub fn diff_ids(&self) -> &[DiffId] {
        &self.diff_ids
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.manifest.annotations.get(key).map(String::as_str)
    }

    pub fn platform(&self) -> Platform {
        Platform::of_config(&self.parsed_config).unwrap_or_else(|| Platform::parse("linux/amd64"))
    }

    pub fn entrypoint(&self) -> Vec<String> {
        self.words("Entrypoint")
    }

    /// Its entrypoint, then its arguments.
    pub fn command(&self) -> Vec<String> {
        [self.entrypoint(), self.words("Cmd")].concat()
    }

    fn words(&self, field: &str) -> Vec<String> {
        let words = self.parsed_config["config"][field].as_array().into_iter().flatten();
        words.filter_map(Value::as_str).map(str::to_owned).collect()
    }

    /// Each as `NAME=value`.
    pub fn variables(&self) -> Vec<String> {
        self.words("Env")
    }

    pub fn working_dir(&self) -> Option<&str> {
        self.parsed_config["config"]["WorkingDir"].as_str().filter(|folder| !folder.is_empty())
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        let variables = self.parsed_config["config"]["Env"].as_array()?;
        variables.iter().rev().find_map(|pair| pair.as_str()?.strip_prefix(name)?.strip_prefix('='))
    }
}

impl From<Image> for StoredImage {
    fn from(image: Image) -> Self {
        Self(image.raw_manifest, image.raw_config)
    }
}

impl TryFrom<StoredImage> for Image {
    type Error = Error;

    fn try_from(StoredImage(manifest, config): StoredImage) -> Result<Self, Error> {
        Self::new(manifest.into_bytes(), config.into_bytes())
    }
}
