//! An image for one platform. Its manifest and configuration are kept as the bytes that their digests name.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::digest::{DiffId, Digest};
use crate::error::{Error, excerpt};
use crate::platform::Platform;

/// The most that is read of a manifest, an index or a configuration.
pub(crate) const DOCUMENT_LIMIT: u64 = 8 << 20;

/// The media types that go together. Podman, CRI-O and skopeo refuse a mixture.
pub(crate) struct Family {
    pub index: &'static str,
    pub manifest: &'static str,
    pub config: &'static str,
    pub layer: &'static str,
}

pub(crate) const OCI: Family = Family {
    index: "application/vnd.oci.image.index.v1+json",
    manifest: "application/vnd.oci.image.manifest.v1+json",
    config: "application/vnd.oci.image.config.v1+json",
    layer: "application/vnd.oci.image.layer.v1.tar+gzip",
};

pub(crate) const DOCKER: Family = Family {
    index: "application/vnd.docker.distribution.manifest.list.v2+json",
    manifest: "application/vnd.docker.distribution.manifest.v2+json",
    config: "application/vnd.docker.container.image.v1+json",
    layer: "application/vnd.docker.image.rootfs.diff.tar.gzip",
};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub(crate) media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(flatten)]
    pub(crate) rest: serde_json::Map<String, Value>,
}

impl Descriptor {
    pub(crate) fn new(media_type: &str, digest: Digest, size: u64) -> Self {
        Self { media_type: media_type.to_owned(), digest, size, rest: serde_json::Map::new() }
    }

    /// A foreign layer is fetched from its own URLs and never uploaded.
    pub fn is_foreign(&self) -> bool {
        self.rest.get("urls").and_then(Value::as_array).is_some_and(|urls| !urls.is_empty())
    }
}

#[derive(Deserialize)]
pub(crate) struct Manifest {
    pub config: Descriptor,
    layers: Option<Vec<Descriptor>>,
    annotations: Option<Value>,
}

impl Manifest {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, Error> {
        serde_json::from_slice(bytes).map_err(|error| match serde_json::from_slice::<Value>(bytes) {
            Ok(json) if json["schemaVersion"] == 1 => Error::new(
                "the image has the obsolete manifest schema 1",
                "push it again with a current Docker or skopeo",
            ),
            _ => Error::malformed(format!("its manifest: {}", excerpt(&error.to_string()))),
        })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "(String, String)", try_from = "(String, String)")]
pub struct Image {
    manifest: String,
    config: String,
    digest: Digest,
    pub(crate) parsed_config: Value,
    config_descriptor: Descriptor,
    layers: Vec<Descriptor>,
    diff_ids: Vec<DiffId>,
    annotations: Value,
}

impl Image {
    pub(crate) fn new(manifest: Vec<u8>, config: Vec<u8>) -> Result<Self, Error> {
        let text = |bytes| String::from_utf8(bytes).map_err(|_| Error::malformed("it is not UTF-8"));
        let Manifest { config: config_descriptor, layers, annotations } = Manifest::parse(&manifest)?;
        if ![OCI.config, DOCKER.config].contains(&config_descriptor.media_type.as_str()) {
            let message = format!("this is not a container image, but {}", excerpt(&config_descriptor.media_type));
            return Err(Error::new(message, "choose an image that can be run"));
        }
        let parsed_config: Value =
            serde_json::from_slice(&config).map_err(|error| Error::malformed(format!("its configuration: {error}")))?;
        let diff_ids =
            Option::<Vec<DiffId>>::deserialize(&parsed_config["rootfs"]["diff_ids"]).map_err(Error::malformed)?;
        let (layers, diff_ids) = (layers.unwrap_or_default(), diff_ids.unwrap_or_default());
        if !parsed_config.is_object()
            || layers.len() != diff_ids.len()
            || Digest::of(&config) != config_descriptor.digest
        {
            return Err(Error::malformed("its configuration does not match its manifest"));
        }
        let (digest, annotations) = (Digest::of(&manifest), annotations.unwrap_or_default());
        Ok(Self {
            manifest: text(manifest)?,
            config: text(config)?,
            digest,
            parsed_config,
            config_descriptor,
            layers,
            diff_ids,
            annotations,
        })
    }

    pub(crate) fn assemble(
        family: &Family,
        config: Vec<u8>,
        layers: &[Descriptor],
        annotations: &Value,
    ) -> Result<Self, Error> {
        let descriptor = Descriptor::new(family.config, Digest::of(&config), config.len() as u64);
        let mut manifest =
            json!({"schemaVersion": 2, "mediaType": family.manifest, "config": descriptor, "layers": layers});
        if !annotations.is_null() {
            manifest["annotations"] = annotations.clone();
        }
        Self::new(manifest.to_string().into_bytes(), config)
    }

    pub fn scratch(platform: &Platform) -> Result<Self, Error> {
        let mut config = json!(platform);
        config["config"] = json!({});
        config["rootfs"] = json!({"type": "layers", "diff_ids": []});
        Self::assemble(&OCI, config.to_string().into_bytes(), &[], &Value::Null)
    }

    pub(crate) fn family(&self) -> &'static Family {
        if self.config_descriptor.media_type == DOCKER.config { &DOCKER } else { &OCI }
    }

    pub(crate) fn descriptor(&self) -> Descriptor {
        let stated = serde_json::from_str::<Value>(&self.manifest).unwrap_or_default()["mediaType"].take();
        Descriptor::new(stated.as_str().unwrap_or(self.family().manifest), self.digest, self.manifest.len() as u64)
    }

    pub fn digest(&self) -> Digest {
        self.digest
    }

    pub fn manifest(&self) -> &[u8] {
        self.manifest.as_bytes()
    }

    pub fn config(&self) -> (&Descriptor, &[u8]) {
        (&self.config_descriptor, self.config.as_bytes())
    }

    pub fn config_descriptor(&self) -> &Descriptor {
        &self.config_descriptor
    }

    pub fn layers(&self) -> &[Descriptor] {
        &self.layers
    }

    pub fn diff_ids(&self) -> &[DiffId] {
        &self.diff_ids
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations[key].as_str()
    }

    pub fn platform(&self) -> Platform {
        Platform::from_json(&self.parsed_config).unwrap_or_else(|| Platform::parse("linux/amd64"))
    }

    pub fn variable(&self, name: &str) -> Option<&str> {
        let variables = self.parsed_config["config"]["Env"].as_array()?;
        variables.iter().rev().find_map(|pair| pair.as_str()?.strip_prefix(name)?.strip_prefix('='))
    }
}

impl From<Image> for (String, String) {
    fn from(image: Image) -> Self {
        (image.manifest, image.config)
    }
}

impl TryFrom<(String, String)> for Image {
    type Error = Error;

    fn try_from((manifest, config): (String, String)) -> Result<Self, Error> {
        Self::new(manifest.into_bytes(), config.into_bytes())
    }
}
