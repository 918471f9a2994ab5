//! What a base image holds, as far as patching it needs to know: folders, links, libraries and programs.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::archive::tidy;
use crate::elf::GlibcVersion;
use crate::entries::each_entry;
use crate::layer::Attributes;

const MOST_ITEMS: usize = 2_000_000;
const MOST_NAME_BYTES: usize = 256 << 20;
const MOST_LINKS_FOLLOWED: usize = 40;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Item {
    Folder(Attributes),
    Link(String),
    File,
    Glibc(GlibcVersion),
}

/// One layer's items, in its order.
#[derive(Default, Serialize, Deserialize)]
pub struct LayerContents(Vec<(String, Item)>);

impl LayerContents {
    pub fn read(blob: impl Read) -> io::Result<Self> {
        let (mut items, mut name_bytes) = (Vec::<(String, Item)>::new(), 0usize);
        each_entry(blob, |entry| {
            let path = tidy(&entry.path()?).to_string_lossy().into_owned();
            let (folder, name) = path.rsplit_once('/').unwrap_or(("", &path));
            let header = entry.header();
            let item = match header.entry_type() {
                tar::EntryType::Directory => {
                    let id = |id: io::Result<u64>| id.ok().and_then(|id| u32::try_from(id).ok()).unwrap_or(0);
                    Item::Folder(Attributes {
                        mode: header.mode()? & 0o7777,
                        owner: (id(header.uid()), id(header.gid())),
                    })
                }
                tar::EntryType::Symlink => {
                    Item::Link(entry.link_name()?.unwrap_or_default().to_string_lossy().into_owned())
                }
                _ if name == "libc.so.6" || name.starts_with("libc-2.") => {
                    glibc(entry)?.map_or(Item::File, Item::Glibc)
                }
                _ if name.contains(".so") || name.starts_with(".wh.") || folder.ends_with("bin") => Item::File,
                _ if folder.matches('/').count() < 2 => Item::File,
                _ => return Ok(()),
            };
            // Each folder that the path only implies will take a name of its own.
            let previous = items.last().map_or("", |(previous, _)| previous);
            let shared = path.split('/').zip(previous.split('/')).take_while(|(a, b)| a == b).count();
            let target = if let Item::Link(target) = &item { target.len() } else { 0 };
            name_bytes += path.len() * (path.split('/').count() - shared).max(1) + target;
            if items.len() == MOST_ITEMS || name_bytes > MOST_NAME_BYTES {
                return Err(io::Error::other(format!(
                    "it passes the limit of {MOST_ITEMS} folders and links, or of 256 MiB of names"
                )));
            }
            items.push((path, item));
            Ok(())
        })?;
        Ok(Self(items))
    }
}

/// The newest symbol version that the library names.
fn glibc(library: impl Read) -> io::Result<Option<GlibcVersion>> {
    let mut bytes = Vec::new();
    library.take(32 << 20).read_to_end(&mut bytes)?;
    Ok(memchr::memmem::find_iter(&bytes, b"GLIBC_2.").filter_map(|start| GlibcVersion::parse(&bytes[start..])).max())
}

/// The items of all layers, with whiteouts applied. Paths are relative to the root.
#[derive(Default)]
pub struct Contents(BTreeMap<String, Item>);

impl Contents {
    pub fn stack(&mut self, layer: LayerContents) {
        let (whiteouts, items): (Vec<_>, Vec<_>) =
            layer.0.into_iter().partition(|(path, _)| path.starts_with(".wh.") || path.contains("/.wh."));
        for (path, _) in whiteouts {
            let (folder, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
            match name.strip_prefix(".wh.") {
                Some(".wh..opq") => self.remove_below(folder),
                Some(name) => self.replace(format!("{folder}{name}"), None),
                None => {}
            }
        }
        for (path, item) in items {
            // A layer may leave out the folders above its entries.
            for (end, _) in path.rmatch_indices('/') {
                if self.0.contains_key(&path[..end]) {
                    break;
                }
                self.0.insert(path[..end].to_owned(), Item::Folder(Attributes { mode: 0o755, owner: (0, 0) }));
            }
            self.replace(path, Some(item));
        }
    }

    fn replace(&mut self, path: String, item: Option<Item>) {
        if matches!(self.0.get(&path), Some(Item::Folder(_))) && !matches!(item, Some(Item::Folder(_))) {
            self.remove_below(&format!("{path}/"));
        }
        match item {
            Some(item) => self.0.insert(path, item),
            None => self.0.remove(&path),
        };
    }

    fn remove_below(&mut self, prefix: &str) {
        let below = self.0.range(prefix.to_owned()..).map(|(path, _)| path).take_while(|path| path.starts_with(prefix));
        for path in below.cloned().collect::<Vec<_>>() {
            self.0.remove(&path);
        }
    }

    pub fn get(&self, path: &Path) -> Option<&Item> {
        self.0.get(path.to_str()?)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Item)> {
        self.0.iter().map(|(path, item)| (path.as_str(), item))
    }

    /// Where `path` leads once links are followed, never above the root. `None` if links loop.
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let mut left: Vec<Component> = path.components().rev().collect();
        let (mut resolved, mut followed) = (PathBuf::new(), 0);
        while let Some(part) = left.pop() {
            match part {
                Component::RootDir => resolved.clear(),
                Component::ParentDir => _ = resolved.pop(),
                Component::Normal(name) => resolved.push(name),
                _ => {}
            }
            if let Some(Item::Link(target)) = self.get(&resolved) {
                followed += 1;
                if followed > MOST_LINKS_FOLLOWED {
                    return None;
                }
                resolved.pop();
                left.extend(Path::new(target).components().rev());
            }
        }
        Some(resolved)
    }

    /// The item that `path` leads to.
    pub fn follow(&self, path: &Path) -> Option<&Item> {
        self.get(&self.resolve(path)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stacked(layers: &[&[(&str, Item)]]) -> Contents {
        let mut contents = Contents::default();
        for layer in layers {
            contents.stack(LayerContents(layer.iter().map(|(path, item)| (path.to_string(), item.clone())).collect()));
        }
        contents
    }

    #[test]
    fn whiteouts_hide_only_what_is_below_them() {
        let lower = [("a/x", Item::File), ("a-b/y", Item::File), ("c/old", Item::File)];
        let contents =
            stacked(&[&lower, &[("c/new", Item::File), ("c/.wh..wh..opq", Item::File), (".wh.a", Item::File)]]);
        assert_eq!(contents.iter().map(|(path, _)| path).collect::<Vec<_>>(), ["a-b", "a-b/y", "c", "c/new"]);
    }

    #[test]
    fn only_the_last_name_makes_a_whiteout() {
        let contents = stacked(&[&[("a.wh.b/x", Item::File)], &[("a.wh.b/.wh.x", Item::File)]]);
        assert_eq!(contents.iter().map(|(path, _)| path).collect::<Vec<_>>(), ["a.wh.b"]);
    }

    #[test]
    fn links_resolve_inside_the_root() {
        let link = |target: &str| Item::Link(target.to_owned());
        let contents = stacked(&[&[("lib", link("usr/lib")), ("up", link("../../etc")), ("loop", link("/loop"))]]);
        assert_eq!(contents.resolve(Path::new("/lib/x")), Some("usr/lib/x".into()));
        assert_eq!(contents.resolve(Path::new("up/x")), Some("etc/x".into()));
        assert_eq!(contents.resolve(Path::new("loop")), None);
    }
}
