//! The archives of `docker save` and `docker load`. An entry's name is only ever compared, never used as a path.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;

use crate::digest::Digest;
use crate::entries::{Entry, each_entry};
use crate::error::Error;
use crate::image::Image;
use crate::layer::{Attributes, Compressor, decompress, header};
use crate::layout::read_limited;
use crate::manifest::{Descriptor, OCI};

const MOST_ENTRIES: usize = 10_000;
const LONGEST_NAME: usize = 4096;

/// An entry of the archive's manifest.json.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Listing {
    pub config: PathBuf,
    pub layers: Vec<PathBuf>,
}

/// Compresses each layer into a writer from `create`, and returns the writers with their digests.
pub fn read_archive<W: Write>(
    path: &Path,
    mut create: impl FnMut() -> io::Result<W>,
) -> Result<(Image, Vec<(Digest, W)>), Error> {
    let refuse =
        |fault: &str| Error::new(format!("{} {fault}", path.display()), "write it with `docker save IMAGE -o FILE`");
    // manifest.json is usually last, so the archive is read twice.
    let mut listing = Vec::new();
    let mut links = HashMap::new();
    each_named(path, |name, entry| {
        if let Some(target) = entry.link_name()? {
            links.insert(name.to_owned(), tidy(&name.with_file_name(&*target)));
        } else if name == Path::new("manifest.json") {
            listing = read_limited(entry)?;
        }
        Ok(())
    })?;
    let listings: Vec<Listing> = serde_json::from_slice(&listing).map_err(|_| refuse("has no valid manifest.json"))?;
    let [listing] = &listings[..] else { return Err(refuse("must hold exactly one image")) };
    let follow = |name: &PathBuf| links.get(&tidy(name)).cloned().unwrap_or_else(|| tidy(name));
    let config_name = follow(&listing.config);
    let layer_names: Vec<PathBuf> = listing.layers.iter().map(follow).collect();

    let mut config = Vec::new();
    let mut layers_by_name = HashMap::new();
    let mut blobs = Vec::new();
    each_named(path, |name, entry| {
        if name == config_name {
            config = read_limited(entry)?;
        } else if layer_names.iter().any(|wanted| wanted == name) {
            let mut out = Compressor::writing_to(create()?, None)?;
            io::copy(&mut decompress(entry)?, &mut out)?;
            let (layer, _, blob) = out.into_layer()?;
            layers_by_name.insert(name.to_owned(), layer);
            blobs.push((layer.digest, blob));
        }
        Ok(())
    })?;

    let mut layers = Vec::new();
    let mut diff_ids = Vec::new();
    for name in &layer_names {
        let layer = layers_by_name.get(name).ok_or_else(|| refuse("lacks a layer that it lists"))?;
        layers.push(Descriptor::new(OCI.layer, layer.digest, layer.size));
        diff_ids.push(layer.diff_id);
    }
    let image = Image::assemble(&OCI, config, &layers, &BTreeMap::new())?;
    if image.diff_ids() == diff_ids { Ok((image, blobs)) } else { Err(refuse("holds a damaged layer")) }
}

/// Visits each entry with its tidied name.
fn each_named(path: &Path, mut visit: impl FnMut(&Path, &mut Entry) -> io::Result<()>) -> Result<(), Error> {
    let mut count = 0;
    let visit_within_limits = |entry: &mut Entry| {
        count += 1;
        if count > MOST_ENTRIES {
            return Err(io::Error::other(format!("it exceeds the limit of {MOST_ENTRIES} entries")));
        }
        if entry.path_bytes().len() + entry.link_name_bytes().map_or(0, |name| name.len()) > LONGEST_NAME {
            return Err(io::Error::other(format!("it exceeds the limit of {LONGEST_NAME} bytes in a name")));
        }
        visit(&tidy(&entry.path()?), entry)
    };
    let result = File::open(path).and_then(|file| each_entry(file, visit_within_limits));
    result.map_err(Error::io("read the archive", path))
}

/// The path below the root, with `.` and `..` worked out.
pub(crate) fn tidy(path: &Path) -> PathBuf {
    let mut tidied = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => tidied.push(name),
            Component::ParentDir => _ = tidied.pop(),
            _ => {}
        }
    }
    tidied
}

/// Reads by position, since others may be reading the same open file.
struct FileCursor<'a> {
    file: &'a File,
    position: u64,
}

impl Read for FileCursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}

/// `layers` has a file for each layer, or `None` for one that the engine already holds.
pub fn write_archive(image: &Image, name: &str, layers: &[Option<Arc<File>>], out: impl Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(out);
    let mut append = |name: &str, size: u64, contents: &mut dyn Read| {
        let mut header = header(tar::EntryType::Regular, Attributes { mode: 0o644, owner: (0, 0) }, size);
        archive.append_data(&mut header, name, contents)
    };
    let mut names = Vec::new();
    for (position, (layer, file)) in image.layers().iter().zip(layers).enumerate() {
        let name = format!("layer-{position}.tar");
        if let Some(file) = file {
            append(&name, layer.size, &mut BufReader::with_capacity(1 << 18, FileCursor { file, position: 0 }))?;
        } else {
            append(&name, 0, &mut io::empty())?;
        }
        names.push(name);
    }
    let config_name = format!("{}.json", image.config_descriptor().digest.hex());
    append(&config_name, image.config_descriptor().size, &mut image.config())?;
    let listing = json!([{"Config": config_name, "RepoTags": [name], "Layers": names}]).to_string();
    append("manifest.json", listing.len() as u64, &mut listing.as_bytes())?;
    archive.finish()
}
