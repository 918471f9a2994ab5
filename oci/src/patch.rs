//! Appends layers to an image. The configuration is edited as plain JSON, so fields unknown here survive.

use std::collections::BTreeMap;

use oci_client::manifest as types;
use serde_json::{Value, json};

use crate::error::Error;
use crate::image::Image;
use crate::layer::Layer;
use crate::manifest::{DOCKER, Descriptor, MediaTypes, OCI};

/// What Docker's classic store can run, the base's layers included.
pub const MOST_LAYERS: usize = 125;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Two names for the same kind of layer.
struct LayerType {
    oci: &'static str,
    docker: &'static str,
}

const LAYER_TYPES: [LayerType; 4] = [
    LayerType { oci: OCI.layer, docker: DOCKER.layer },
    LayerType { oci: types::IMAGE_LAYER_MEDIA_TYPE, docker: types::IMAGE_DOCKER_LAYER_TAR_MEDIA_TYPE },
    LayerType {
        oci: "application/vnd.oci.image.layer.v1.tar+zstd",
        docker: "application/vnd.docker.image.rootfs.diff.tar.zstd",
    },
    LayerType {
        oci: types::IMAGE_LAYER_NONDISTRIBUTABLE_GZIP_MEDIA_TYPE,
        docker: "application/vnd.docker.image.rootfs.foreign.diff.tar.gzip",
    },
];

#[derive(Default)]
pub struct Additions {
    /// Each with the line that describes it in the image's history.
    pub layers: Vec<(Layer, String)>,
    /// Folders to put first in variables such as `PATH`.
    pub search_paths: BTreeMap<String, Vec<String>>,
    pub annotations: BTreeMap<String, String>,
}

impl Image {
    /// The folders in which a runtime looks for programs.
    pub fn program_path(&self) -> &str {
        self.variable("PATH").unwrap_or(DEFAULT_PATH)
    }

    pub fn patch(&self, additions: &Additions) -> Result<Image, Error> {
        if additions.layers.is_empty() && additions.search_paths.is_empty() && additions.annotations.is_empty() {
            return Ok(self.clone());
        }
        // Docker's media types have no name for zstd, and Quay refuses their uncompressed layers.
        let needs_oci = self.layers().iter().any(|layer| !layer.media_type.ends_with("gzip"));
        let media_types = if needs_oci { &OCI } else { self.media_types() };
        let mut layers: Vec<Descriptor> = self.layers().iter().map(|layer| converted(layer, media_types)).collect();
        let mut diff_ids = self.diff_ids().to_vec();
        let mut history = self.history_for_each_layer();
        for (layer, description) in &additions.layers {
            layers.push(Descriptor::new(media_types.layer, layer.digest, layer.size));
            diff_ids.push(layer.diff_id);
            history.push(json!({"created_by": description}));
        }

        let mut config = self.parsed_config.clone();
        config["rootfs"] = json!({"type": "layers", "diff_ids": diff_ids});
        config["history"] = history.into();
        if !config["config"].is_object() {
            config["config"] = json!({});
        }
        for (name, folders) in &additions.search_paths {
            let old = if name == "PATH" { self.program_path() } else { self.variable(name).unwrap_or_default() };
            let mut folders: Vec<&str> = folders.iter().map(String::as_str).collect();
            if !old.is_empty() {
                folders.push(old);
            }
            set_variable(&mut config, name, &folders.join(":"));
        }
        Image::assemble(media_types, config.to_string().into_bytes(), &layers, &additions.annotations)
    }

    /// The history with exactly one entry for each layer, which some bases lack and some runtimes demand.
    pub(crate) fn history_for_each_layer(&self) -> Vec<Value> {
        let mut history = self.parsed_config["history"].as_array().cloned().unwrap_or_default();
        history.retain(Value::is_object);
        let mut layers_left = self.layers().len();
        for entry in history.iter_mut().filter(|entry| entry["empty_layer"] != true) {
            if layers_left == 0 {
                entry["empty_layer"] = true.into();
            } else {
                layers_left -= 1;
            }
        }
        history.extend(std::iter::repeat_n(json!({}), layers_left));
        history
    }
}

/// The layer, under the name that goes with `media_types`.
fn converted(layer: &Descriptor, media_types: &MediaTypes) -> Descriptor {
    let mut layer = layer.clone();
    if let Some(known) = LAYER_TYPES.iter().find(|known| [known.oci, known.docker].contains(&&*layer.media_type)) {
        layer.media_type = if media_types.layer == OCI.layer { known.oci } else { known.docker }.to_owned();
    }
    layer
}

fn set_variable(config: &mut Value, name: &str, value: &str) {
    let prefix = format!("{name}=");
    let mut variables = config["config"]["Env"].as_array().cloned().unwrap_or_default();
    variables.retain(|pair| !pair.as_str().is_some_and(|pair| pair.starts_with(&prefix)));
    variables.push((prefix + value).into());
    config["config"]["Env"] = variables.into();
}
