//! Takes over an image that a container engine has built on a known parent, from the archive that the engine saves.
//!
//! Only the added layers are compressed. The parent's keep their blobs, so a registry that has them needs no upload.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::archive::{Listing, tidy};
use crate::digest::DiffId;
use crate::error::Error;
use crate::image::Image;
use crate::layer::{Compressor, Layer, decompress};
use crate::layout::{ImageLayout, read_limited};
use crate::manifest::Descriptor;

/// Where engines note how they were called, with the build arguments. No runtime reads these.
const BUILD_NOTES: [&str; 3] = ["container", "container_config", "moby.buildkit.buildinfo.v1"];

pub struct EngineImage {
    /// Those above the parent's.
    pub added_layers: Vec<Layer>,
    config: Value,
}

impl EngineImage {
    /// Writes the added layers' blobs to `blobs`. Fails unless the image begins with all of the parent's layers.
    pub fn read(archive: &Path, parent: &Image, blobs: &ImageLayout) -> Result<Self, Error> {
        Self::read_from(archive, parent, blobs).map_err(|error| {
            let hint = "check that the disk has room; PODWRIGHT_ENGINE chooses another engine";
            Error::new(format!("cannot take over the image that the engine built: {error}"), hint)
        })
    }

    fn read_from(archive: &Path, parent: &Image, blobs: &ImageLayout) -> io::Result<Self> {
        let archive = SavedArchive::open(archive)?;
        let [listed]: [Listing; 1] = serde_json::from_slice(&read_limited(archive.file("manifest.json")?)?)?;
        let config: Value = serde_json::from_slice(&read_limited(archive.file(&listed.config)?)?)?;
        let diff_ids = Option::<Vec<DiffId>>::deserialize(&config["rootfs"]["diff_ids"])?.unwrap_or_default();
        if !diff_ids.starts_with(parent.diff_ids()) {
            return Err(io::Error::other(format!("it is not built on {}", parent.digest())));
        }
        let mut added_layers = Vec::new();
        for (position, diff_id) in diff_ids.iter().enumerate().skip(parent.layers().len()) {
            let name = listed.layers.get(position).ok_or_else(|| io::Error::other("a layer is missing"))?;
            let layer = compress(archive.file(name)?, blobs)?;
            if layer.diff_id != *diff_id {
                return Err(io::Error::other(format!("the layer {} is damaged", name.display())));
            }
            added_layers.push(layer);
        }
        Ok(Self { added_layers, config })
    }

    /// The image with the engine's configuration. `redact` rewrites the commands in its history.
    pub fn into_image(mut self, parent: &Image, redact: impl Fn(&str) -> String) -> Result<Image, Error> {
        if let Some(config) = self.config.as_object_mut() {
            config.retain(|key, _| !BUILD_NOTES.contains(&key.as_str()));
        }
        for entry in self.config.get_mut("history").and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some(Value::String(command)) = entry.get_mut("created_by") {
                *command = redact(command);
            }
        }
        let media_types = parent.media_types();
        let mut layers = parent.layers().to_vec();
        for layer in &self.added_layers {
            layers.push(Descriptor::new(media_types.layer, layer.digest, layer.size));
        }
        Image::assemble(media_types, self.config.to_string().into_bytes(), &layers, &BTreeMap::new())
    }
}

impl Image {
    /// Whether an engine runs `ONBUILD` instructions when it builds on this image.
    pub fn has_build_triggers(&self) -> bool {
        self.parsed_config["config"]["OnBuild"].as_array().is_some_and(|triggers| !triggers.is_empty())
    }

    pub fn without_build_triggers(&self) -> Result<Image, Error> {
        let mut config = self.parsed_config.clone();
        if self.has_build_triggers() {
            config["config"]["OnBuild"] = Value::Null;
        }
        self.with_config(&config)
    }

    /// The same image, with its own digest as the last line of its history.
    ///
    /// Podman and Buildah reuse a cached step on any parent with the same layers and history, whatever its variables.
    pub fn with_digest_in_history(&self) -> Result<Image, Error> {
        let mut history = self.history_for_each_layer();
        history.push(json!({"created_by": format!("FROM {}", self.digest()), "empty_layer": true}));
        // They reuse nothing on a parent whose history lacks a date.
        for entry in history.iter_mut().filter(|entry| entry["created"].is_null()) {
            entry["created"] = "1970-01-01T00:00:00Z".into();
        }
        let mut config = self.parsed_config.clone();
        config["history"] = history.into();
        self.with_config(&config)
    }

    fn with_config(&self, config: &Value) -> Result<Image, Error> {
        Image::assemble(self.media_types(), config.to_string().into_bytes(), self.layers(), &BTreeMap::new())
    }
}

fn compress(layer: impl Read, blobs: &ImageLayout) -> io::Result<Layer> {
    let draft = tempfile::NamedTempFile::new_in(&blobs.0)?;
    let mut compressor = Compressor::writing_to(BufWriter::new(draft.as_file()), None)?;
    io::copy(&mut decompress(layer)?, &mut compressor)?;
    let (layer, _, writer) = compressor.into_layer()?;
    writer.into_inner()?;
    let path = blobs.blob_path(layer.digest);
    fs::create_dir_all(path.parent().unwrap_or(&path))?;
    draft.persist(path)?;
    Ok(layer)
}

/// An uncompressed archive whose files are read in any order, so that the parent's layers are not read at all.
struct SavedArchive {
    path: PathBuf,
    members: HashMap<PathBuf, Member>,
}

enum Member {
    File {
        offset: u64,
        size: u64,
    },
    /// Docker stores a repeated layer so.
    Link(PathBuf),
}

impl SavedArchive {
    fn open(path: &Path) -> io::Result<Self> {
        let mut members = HashMap::new();
        for entry in tar::Archive::new(File::open(path)?).entries_with_seek()? {
            let entry = entry?;
            let name = tidy(&entry.path()?);
            let member = match entry.link_name()? {
                Some(target) => Member::Link(tidy(&name.with_file_name(&*target))),
                None => Member::File { offset: entry.raw_file_position(), size: entry.size() },
            };
            members.insert(name, member);
        }
        Ok(Self { path: path.to_owned(), members })
    }

    fn file(&self, name: impl AsRef<Path>) -> io::Result<impl Read> {
        let name = tidy(name.as_ref());
        let member = match self.members.get(&name) {
            Some(Member::Link(target)) => self.members.get(target),
            member => member,
        };
        let Some(Member::File { offset, size }) = member else {
            return Err(io::Error::other(format!("its archive has no {}", name.display())));
        };
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(*offset))?;
        Ok(file.take(*size))
    }
}
