//! Lists one layer. Only what a check or a builder asks about is kept, so the listing of a large layer stays small.

use std::collections::HashMap;
use std::io::{self, Read};

use serde::{Deserialize, Serialize};
use tar::EntryType;

use super::Item;
use super::excerpt::Excerpt;
use crate::archive::tidy;
use crate::elf::GlibcVersion;
use crate::entries::{Entry, each_entry};
use crate::layer::Attributes;

const MAX_ITEMS: usize = 2_000_000;
const MAX_TEXT_BYTES: usize = 256 << 20;
const MAX_LIBC_BYTES: u64 = 32 << 20;

/// One layer's items with their paths, in the layer's order.
#[derive(Default, Serialize, Deserialize)]
pub struct LayerContents(pub(super) Vec<(String, Item)>);

impl LayerContents {
    /// Raised whenever the same layer would be listed differently. It is part of the name of each stored listing.
    pub const FORMAT: u32 = 2;

    pub fn read(blob: impl Read) -> io::Result<Self> {
        let mut listing = Listing::default();
        each_entry(blob, |entry| listing.add(entry))?;
        Ok(Self(listing.items))
    }
}

#[derive(Default)]
struct Listing {
    items: Vec<(String, Item)>,
    /// The positions of the files whose bytes were read. A hard link to one has no bytes of its own.
    read_files: HashMap<String, usize>,
    text_bytes: usize,
}

impl Listing {
    fn add(&mut self, entry: &mut Entry) -> io::Result<()> {
        let path = tidy(&entry.path()?).to_string_lossy().into_owned();
        let Some(item) = self.item_for(&path, entry)? else { return Ok(()) };
        self.count_towards_limits(&path, &item)?;
        if matches!(item, Item::Text(_) | Item::Glibc(_)) {
            self.read_files.insert(path.clone(), self.items.len());
        }
        self.items.push((path, item));
        Ok(())
    }

    fn item_for(&self, path: &str, entry: &mut Entry) -> io::Result<Option<Item>> {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        let is_libc = name == "libc.so.6" || name.starts_with("libc-2.");
        let excerpt = Excerpt::for_file(folder, name);
        let item = match entry.header().entry_type() {
            EntryType::Directory => Item::Folder(folder_attributes(entry.header())?),
            EntryType::Symlink => Item::Link(entry.link_name()?.unwrap_or_default().to_string_lossy().into_owned()),
            EntryType::Link if is_libc || excerpt.is_some() => {
                let target = tidy(&entry.link_name()?.unwrap_or_default());
                match self.read_files.get(&*target.to_string_lossy()) {
                    Some(position) => self.items[*position].1.clone(),
                    None => Item::File,
                }
            }
            _ if is_libc => {
                let mut library = Vec::new();
                entry.take(MAX_LIBC_BYTES).read_to_end(&mut library)?;
                GlibcVersion::of_library(&library).map_or(Item::File, Item::Glibc)
            }
            _ => match excerpt {
                Some(excerpt) => Item::Text(excerpt.read(entry)?),
                None if is_listed_by_name(folder, name) => Item::File,
                None => return Ok(None),
            },
        };
        Ok(Some(item))
    }

    fn count_towards_limits(&mut self, path: &str, item: &Item) -> io::Result<()> {
        // Each folder that the path only implies gets a name of its own when the layers are stacked.
        let previous = self.items.last().map_or("", |(previous, _)| previous);
        let shared_parts = path.split('/').zip(previous.split('/')).take_while(|(a, b)| a == b).count();
        let new_parts = path.split('/').count() - shared_parts;
        self.text_bytes += path.len() * new_parts.max(1);
        if let Item::Link(text) | Item::Text(text) = item {
            self.text_bytes += text.len();
        }
        if self.items.len() == MAX_ITEMS || self.text_bytes > MAX_TEXT_BYTES {
            let message = format!("it exceeds the limit of {MAX_ITEMS} folders and links, or of 256 MiB of names");
            return Err(io::Error::other(message));
        }
        Ok(())
    }
}

fn folder_attributes(header: &tar::Header) -> io::Result<Attributes> {
    let id = |id: io::Result<u64>| id.ok().and_then(|id| u32::try_from(id).ok()).unwrap_or(0);
    Ok(Attributes { mode: header.mode()? & 0o7777, owner: (id(header.uid()), id(header.gid())) })
}

/// Whether it matters that this file exists.
fn is_listed_by_name(folder: &str, name: &str) -> bool {
    let is_library = name.contains(".so");
    let is_whiteout = name.starts_with(".wh.");
    let is_program = folder.ends_with("bin") || folder.ends_with("/shims");
    let tells_of_python = name == "os.py" || (folder.ends_with("conda-meta") && name.starts_with("python-"));
    // A workspace's `dest` may run into one of these.
    let is_near_the_root = folder.matches('/').count() < 2;
    is_library || is_whiteout || is_program || tells_of_python || is_near_the_root
}
