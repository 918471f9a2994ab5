//! Appends layers to an image. The configuration is edited as plain JSON, so fields unknown here survive.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::error::Error;
use crate::image::{DOCKER, Descriptor, Image, OCI};
use crate::layer::Layer;

/// What Docker's classic store can run, the base's layers included.
pub const MOST_LAYERS: usize = 125;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// OCI's and Docker's names for the same bytes.
const LAYER_TYPES: [[&str; 2]; 4] = [
    [OCI.layer, DOCKER.layer],
    ["application/vnd.oci.image.layer.v1.tar", "application/vnd.docker.image.rootfs.diff.tar"],
    ["application/vnd.oci.image.layer.v1.tar+zstd", "application/vnd.docker.image.rootfs.diff.tar.zstd"],
    [
        "application/vnd.oci.image.layer.nondistributable.v1.tar+gzip",
        "application/vnd.docker.image.rootfs.foreign.diff.tar.gzip",
    ],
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
        // Docker's family has no name for zstd, and Quay refuses its uncompressed layers.
        let needs_oci = self.layers().iter().any(|layer| !layer.media_type.ends_with("gzip"));
        let family = if needs_oci { &OCI } else { self.family() };
        let mut layers = self.layers().to_vec();
        for layer in &mut layers {
            if let Some([oci, docker]) = LAYER_TYPES.iter().find(|pair| pair.contains(&layer.media_type.as_str())) {
                layer.media_type = (if family.layer == OCI.layer { *oci } else { *docker }).to_owned();
            }
        }
        layers
            .extend(additions.layers.iter().map(|(layer, _)| Descriptor::new(family.layer, layer.digest, layer.size)));

        let mut config = self.parsed_config.clone();
        let diff_ids = self.diff_ids().iter().chain(additions.layers.iter().map(|(layer, _)| &layer.diff_id));
        config["rootfs"] = json!({"type": "layers", "diff_ids": diff_ids.collect::<Vec<_>>()});
        let lines = additions.layers.iter().map(|(_, line)| json!({"created_by": line}));
        config["history"] = self.paired_history().into_iter().chain(lines).collect();
        if !config["config"].is_object() {
            config["config"] = json!({});
        }
        for (name, folders) in &additions.search_paths {
            let old = if name == "PATH" { Some(self.program_path()) } else { self.variable(name) };
            let folders: Vec<&str> =
                folders.iter().map(String::as_str).chain(old.filter(|old| !old.is_empty())).collect();
            let prefix = format!("{name}=");
            let mut variables = config["config"]["Env"].as_array().cloned().unwrap_or_default();
            variables.retain(|pair| !pair.as_str().is_some_and(|pair| pair.starts_with(&prefix)));
            variables.push((prefix + &folders.join(":")).into());
            config["config"]["Env"] = variables.into();
        }
        let annotations = if additions.annotations.is_empty() { Value::Null } else { json!(additions.annotations) };
        Image::assemble(family, config.to_string().into_bytes(), &layers, &annotations)
    }

    /// The history with exactly one entry for each layer, which some bases lack and some runtimes demand.
    fn paired_history(&self) -> Vec<Value> {
        let mut history = self.parsed_config["history"].as_array().cloned().unwrap_or_default();
        history.retain(Value::is_object);
        let mut unpaired = self.layers().len();
        for entry in history.iter_mut().filter(|entry| entry["empty_layer"] != true) {
            match unpaired.checked_sub(1) {
                Some(left) => unpaired = left,
                None => entry["empty_layer"] = true.into(),
            }
        }
        history.extend(std::iter::repeat_n(json!({}), unpaired));
        history
    }
}
