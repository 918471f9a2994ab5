//! The archives of `docker save` and `docker load`. An entry's name is only ever compared, never used as a path.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::digest::{DiffId, Digest};
use crate::entries::{Entry, each_entry};
use crate::error::Error;
use crate::image::{Descriptor, Image, OCI};
use crate::layer::{Attributes, Compressor, Layer, decompress, header};
use crate::layout::read_limited;

const MOST_ENTRIES: usize = 10_000;
const LONGEST_NAME: usize = 4096;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listing {
    config: PathBuf,
    layers: Vec<PathBuf>,
}

/// Compresses each layer into a writer from `create`, and returns the writers with their digests.
pub fn read_archive<W: Write>(
    path: &Path,
    mut create: impl FnMut() -> io::Result<W>,
) -> Result<(Image, Vec<(Digest, W)>), Error> {
    let refuse =
        |fault: &str| Error::new(format!("{} {fault}", path.display()), "write it with `docker save IMAGE -o FILE`");
    let (mut listing, mut links) = (Vec::new(), HashMap::new());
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
    let (config_name, layer_names) = (follow(&listing.config), listing.layers.iter().map(follow).collect::<Vec<_>>());

    let (mut config, mut found, mut blobs) = (Vec::new(), HashMap::new(), Vec::new());
    each_named(path, |name, entry| {
        if name == config_name {
            config = read_limited(entry)?;
        } else if layer_names.iter().any(|wanted| wanted == name) {
            let mut out = Compressor::writing_to(create()?, None)?;
            io::copy(&mut decompress(entry)?, &mut out)?;
            let (Layer { digest, diff_id, size }, _, blob) = out.into_layer()?;
            found.insert(name.to_owned(), (Descriptor::new(OCI.layer, digest, size), diff_id));
            blobs.push((digest, blob));
        }
        Ok(())
    })?;
    let layers: Option<(Vec<Descriptor>, Vec<DiffId>)> =
        layer_names.iter().map(|name| found.get(name).cloned()).collect();
    let (layers, diff_ids) = layers.ok_or_else(|| refuse("lacks a layer that it lists"))?;
    let image = Image::assemble(&OCI, config, &layers, &Value::Null)?;
    if image.diff_ids() == diff_ids { Ok((image, blobs)) } else { Err(refuse("holds a damaged layer")) }
}

fn each_named(path: &Path, mut visit: impl FnMut(&Path, &mut Entry) -> io::Result<()>) -> Result<(), Error> {
    let mut count = 0;
    let counted = |entry: &mut Entry| {
        count += 1;
        if count > MOST_ENTRIES
            || entry.path_bytes().len() + entry.link_name_bytes().map_or(0, |name| name.len()) > LONGEST_NAME
        {
            return Err(io::Error::other(format!(
                "it passes the limit of {MOST_ENTRIES} entries, or of {LONGEST_NAME} bytes in a name"
            )));
        }
        visit(&tidy(&entry.path()?), entry)
    };
    File::open(path).and_then(|file| each_entry(file, counted)).map_err(Error::io("read the archive", path))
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
struct ReadFrom<'a>(&'a File, u64);

impl Read for ReadFrom<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|count| self.1 += *count as u64)
    }
}

/// `layers` has a file for each layer, or `None` for one that the engine already holds.
pub fn write_archive(image: &Image, name: &str, layers: &[Option<Arc<File>>], out: impl Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(out);
    let mut append = |name: &str, size: u64, contents: &mut dyn Read| {
        archive.append_data(
            &mut header(tar::EntryType::Regular, Attributes { mode: 0o644, owner: (0, 0) }, size),
            name,
            contents,
        )
    };
    let mut names = Vec::new();
    for (position, (layer, file)) in image.layers().iter().zip(layers).enumerate() {
        names.push(format!("layer-{position}.tar"));
        match file {
            Some(file) => {
                append(&names[position], layer.size, &mut BufReader::with_capacity(1 << 18, ReadFrom(file, 0)))?
            }
            None => append(&names[position], 0, &mut io::empty())?,
        }
    }
    let (descriptor, mut config) = image.config();
    let config_name = format!("{}.json", descriptor.digest.hex());
    append(&config_name, descriptor.size, &mut config)?;
    let listing = json!([{"Config": config_name, "RepoTags": [name], "Layers": names}]).to_string();
    append("manifest.json", listing.len() as u64, &mut listing.as_bytes())?;
    archive.finish()
}
