//! The system and processor that an image is for.

use std::fmt;

use oci_client::manifest::ImageIndexEntry;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Platform {
    pub os: String,
    pub architecture: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant: Option<String>,
}

impl Platform {
    fn new(os: &str, architecture: &str, variant: Option<&str>) -> Self {
        let architecture = match architecture {
            "x86_64" => "amd64",
            "aarch64" => "arm64",
            "x86" => "386",
            other => other,
        };
        let variant = match (architecture, variant) {
            ("arm64", Some("v8")) | ("amd64", Some("v1")) => None,
            ("arm", None | Some("")) => Some("v7"),
            (_, variant) => variant.filter(|variant| !variant.is_empty()),
        };
        Self { os: os.to_owned(), architecture: architecture.to_owned(), variant: variant.map(str::to_owned) }
    }

    pub fn parse(text: &str) -> Self {
        let mut parts = text.split('/');
        Self::new(parts.next().unwrap_or_default(), parts.next().unwrap_or_default(), parts.next())
    }

    /// What a container on this machine runs.
    pub fn of_this_machine() -> Self {
        Self::new("linux", std::env::consts::ARCH, None)
    }

    pub(crate) fn of_config(config: &Value) -> Option<Self> {
        Self::if_stated(config["os"].as_str()?, config["architecture"].as_str()?, config["variant"].as_str())
    }

    pub(crate) fn of_index_entry(entry: &ImageIndexEntry) -> Option<Self> {
        let platform = entry.platform.as_ref()?;
        Self::if_stated(&platform.os.to_string(), &platform.architecture.to_string(), platform.variant.as_deref())
    }

    fn if_stated(os: &str, architecture: &str, variant: Option<&str>) -> Option<Self> {
        if os.is_empty() || architecture.is_empty() { None } else { Some(Self::new(os, architecture, variant)) }
    }

    /// Whether a machine of this platform runs `image`. A later variant runs the earlier ones.
    pub(crate) fn runs(&self, image: &Self) -> bool {
        self.os == image.os && self.architecture == image.architecture && self.variant >= image.variant
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.os, self.architecture)?;
        if let Some(variant) = &self.variant {
            write!(out, "/{variant}")?;
        }
        Ok(())
    }
}
