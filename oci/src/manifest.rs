//! Reads manifests and indexes with oci-client's types.
//!
//! Those types drop the fields that they do not know, so what is written back comes from the raw JSON.

use std::collections::BTreeMap;

use oci_client::manifest::{self as types, ImageIndexEntry, OciDescriptor, OciImageIndex, OciImageManifest};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::digest::Digest;
use crate::error::{Error, excerpt};

/// The most that is read of a manifest, an index or a configuration.
pub(crate) const DOCUMENT_LIMIT: u64 = 8 << 20;

/// The media types that go together. Podman, CRI-O and skopeo refuse a mixture.
pub(crate) struct MediaTypes {
    pub index: &'static str,
    pub manifest: &'static str,
    pub config: &'static str,
    pub layer: &'static str,
}

pub(crate) const OCI: MediaTypes = MediaTypes {
    index: types::OCI_IMAGE_INDEX_MEDIA_TYPE,
    manifest: types::OCI_IMAGE_MEDIA_TYPE,
    config: types::IMAGE_CONFIG_MEDIA_TYPE,
    layer: types::IMAGE_LAYER_GZIP_MEDIA_TYPE,
};

pub(crate) const DOCKER: MediaTypes = MediaTypes {
    index: types::IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    manifest: types::IMAGE_MANIFEST_MEDIA_TYPE,
    config: types::IMAGE_DOCKER_CONFIG_MEDIA_TYPE,
    layer: types::IMAGE_DOCKER_LAYER_GZIP_MEDIA_TYPE,
};

/// A descriptor whose digest and size are checked, so that they are safe to use.
#[derive(Clone, Debug)]
pub struct Descriptor {
    pub(crate) media_type: String,
    pub digest: Digest,
    pub size: u64,
    is_foreign: bool,
    /// All its fields, as they were read.
    raw: Value,
}

impl Descriptor {
    pub(crate) fn new(media_type: &str, digest: Digest, size: u64) -> Self {
        let raw = json!({"digest": digest, "size": size});
        Self { media_type: media_type.to_owned(), digest, size, is_foreign: false, raw }
    }

    fn check(descriptor: OciDescriptor, raw: Value) -> Result<Self, Error> {
        Ok(Self {
            digest: descriptor.digest.parse().map_err(malformed)?,
            size: descriptor.size.try_into().map_err(|_| malformed(format!("a size is {}", descriptor.size)))?,
            is_foreign: descriptor.urls.is_some_and(|urls| !urls.is_empty()),
            media_type: descriptor.media_type,
            raw,
        })
    }

    /// A foreign layer is fetched from its own URLs and never uploaded.
    pub fn is_foreign(&self) -> bool {
        self.is_foreign
    }

    pub(crate) fn to_json(&self) -> Value {
        let mut json = self.raw.clone();
        json["mediaType"] = self.media_type.as_str().into();
        json
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Manifest {
    pub media_type: Option<String>,
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
    pub annotations: BTreeMap<String, String>,
}

/// What a tag or a digest in a registry names.
pub(crate) enum Document {
    Manifest(Manifest),
    Index(Vec<ImageIndexEntry>),
}

impl Document {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let mut json: Value = serde_json::from_slice(bytes).map_err(malformed)?;
        if json["schemaVersion"] == 1 && json["config"].is_null() && json["manifests"].is_null() {
            let hint = "push it again with a current Docker or skopeo";
            return Err(Error::new("the image has the obsolete manifest schema 1", hint));
        }
        complete(&mut json)?;
        if json["manifests"].is_array() {
            return Ok(Self::Index(OciImageIndex::deserialize(&json).map_err(malformed)?.manifests));
        }
        let manifest = OciImageManifest::deserialize(&json).map_err(malformed)?;
        let mut layers = Vec::new();
        for (position, layer) in manifest.layers.into_iter().enumerate() {
            layers.push(Descriptor::check(layer, json["layers"][position].take())?);
        }
        Ok(Self::Manifest(Manifest {
            media_type: manifest.media_type,
            config: Descriptor::check(manifest.config, json["config"].take())?,
            layers,
            annotations: manifest.annotations.unwrap_or_default(),
        }))
    }
}

impl Manifest {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self, Error> {
        match Document::parse(bytes)? {
            Document::Manifest(manifest) => Ok(manifest),
            Document::Index(_) => Err(malformed("it is an index, but is listed as an image")),
        }
    }
}

fn malformed(fault: impl ToString) -> Error {
    Error::malformed(format!("its manifest: {}", excerpt(&fault.to_string())))
}

/// Fills in the fields that oci-client requires and that some tools leave out or set to null.
fn complete(document: &mut Value) -> Result<(), Error> {
    fill(document, "schemaVersion", 2.into())?;
    fill(document, "layers", json!([]))?;
    // It is not used here, so a fault in it must not matter.
    document["subject"] = Value::Null;
    if let Some(config) = document.get_mut("config").filter(|config| !config.is_null()) {
        fill(config, "mediaType", "".into())?;
    }
    for layer in document["layers"].as_array_mut().into_iter().flatten() {
        fill(layer, "mediaType", "".into())?;
    }
    for entry in document["manifests"].as_array_mut().into_iter().flatten() {
        fill(entry, "mediaType", "".into())?;
        fill(entry, "size", 0.into())?;
        if !entry["platform"]["os"].is_string() || !entry["platform"]["architecture"].is_string() {
            entry["platform"] = Value::Null;
        }
    }
    Ok(())
}

fn fill(object: &mut Value, key: &str, default: Value) -> Result<(), Error> {
    if !object.is_object() {
        return Err(malformed(format!("expected an object, but found {object}")));
    }
    if object[key].is_null() {
        object[key] = default;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(json: &Value) -> Result<Document, Error> {
        Document::parse(json.to_string().as_bytes())
    }

    fn descriptor() -> Value {
        json!({"mediaType": OCI.layer, "digest": Digest::of(""), "size": 1})
    }

    #[test]
    fn fields_that_oci_client_does_not_know_are_written_back() {
        let mut layer = descriptor();
        layer["data"] = "eA==".into();
        layer["annotations"] = json!({});
        layer["urls"] = Value::Null;
        let manifest = json!({"config": descriptor(), "layers": [layer]}).to_string();
        assert_eq!(Manifest::parse(manifest.as_bytes()).unwrap().layers[0].to_json(), layer);
    }

    #[test]
    fn fields_that_tools_leave_out_are_not_required() {
        let Ok(Document::Manifest(manifest)) = parse(&json!({"config": descriptor(), "layers": null})) else {
            panic!()
        };
        assert!(manifest.layers.is_empty());
        let index = json!({"manifests": [{"digest": Digest::of(""), "platform": {"os": "linux"}}]});
        let Ok(Document::Index(entries)) = parse(&index) else { panic!() };
        assert_eq!(entries[0].platform, None);
    }

    #[test]
    fn a_value_of_the_wrong_kind_is_an_error_wherever_it_is() {
        let sound = json!({"config": descriptor(), "layers": [descriptor()]});
        for pointer in ["", "/config", "/layers", "/layers/0", "/layers/0/size", "/layers/0/digest"] {
            for wrong in
                [json!(-1), json!("text"), json!([[]]), json!([OCI.layer, Digest::of(""), 1, null, null, null])]
            {
                let mut manifest = sound.clone();
                *manifest.pointer_mut(pointer).unwrap() = wrong;
                assert!(parse(&manifest).is_err_and(|error| error.message.contains("malformed")), "{manifest}");
            }
        }
    }
}
