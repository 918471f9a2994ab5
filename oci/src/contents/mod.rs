//! What a base image holds, as far as building on it needs to know: folders, links, libraries, programs and a few texts.

mod excerpt;
mod listing;

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::listing::LayerContents;
use crate::elf::GlibcVersion;
use crate::layer::Attributes;

/// Linux gives up after as many.
const MAX_LINKS_FOLLOWED: usize = 40;
const WHITEOUT: &str = ".wh.";
/// Hides all that lower layers have in its folder.
const OPAQUE_WHITEOUT: &str = ".wh..wh..opq";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Item {
    Folder(Attributes),
    Link(String),
    File,
    /// A file, with those of its lines that are of interest.
    Text(String),
    /// A file that is the GNU C library.
    Glibc(GlibcVersion),
}

/// The items of all layers, with whiteouts applied. Paths are relative to the root.
#[derive(Default)]
pub struct Contents(BTreeMap<String, Item>);

impl Contents {
    /// Puts the layer on top of those that were stacked before.
    pub fn stack(&mut self, layer: LayerContents) {
        // Whiteouts hide only what lower layers have, wherever they stand in this one, so they go first.
        let mut items = Vec::new();
        for (path, item) in layer.0 {
            let (folder, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
            if name == OPAQUE_WHITEOUT {
                self.remove_with_prefix(folder);
            } else if let Some(hidden) = name.strip_prefix(WHITEOUT) {
                self.remove(&format!("{folder}{hidden}"));
            } else if !folder.starts_with(WHITEOUT) && !folder.contains("/.wh.") {
                items.push((path, item));
            }
        }
        for (path, item) in items {
            self.add_missing_parents(&path);
            // A folder merges with the one below it. Anything else replaces it.
            if !matches!(item, Item::Folder(_)) {
                self.remove(&path);
            }
            self.0.insert(path, item);
        }
    }

    /// A layer may leave out the folders above its entries.
    fn add_missing_parents(&mut self, path: &str) {
        for (end, _) in path.rmatch_indices('/') {
            if self.0.contains_key(&path[..end]) {
                break;
            }
            self.0.insert(path[..end].to_owned(), Item::Folder(Attributes { mode: 0o755, owner: (0, 0) }));
        }
    }

    fn remove(&mut self, path: &str) {
        if let Some(Item::Folder(_)) = self.0.remove(path) {
            self.remove_with_prefix(&format!("{path}/"));
        }
    }

    fn remove_with_prefix(&mut self, prefix: &str) {
        let paths: Vec<String> = self.paths_with_prefix(prefix).map(str::to_owned).collect();
        for path in paths {
            self.0.remove(&path);
        }
    }

    fn paths_with_prefix(&self, prefix: &str) -> impl Iterator<Item = &str> + use<'_> {
        let prefix = prefix.to_owned();
        let paths = self.0.range(prefix.clone()..).map(|(path, _)| path.as_str());
        paths.take_while(move |path| path.starts_with(&prefix))
    }

    /// The item at exactly this path. No link is followed.
    pub fn get(&self, path: &Path) -> Option<&Item> {
        self.0.get(path.to_str()?)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Item)> {
        self.0.iter().map(|(path, item)| (path.as_str(), item))
    }

    /// Where `path` leads once links are followed, never above the root. `None` if links loop.
    pub fn resolve(&self, path: &Path) -> Option<PathBuf> {
        let mut remaining: Vec<Component> = path.components().rev().collect();
        let mut resolved = PathBuf::new();
        let mut links_followed = 0;
        while let Some(part) = remaining.pop() {
            match part {
                Component::RootDir => resolved.clear(),
                Component::ParentDir => _ = resolved.pop(),
                Component::Normal(name) => resolved.push(name),
                Component::CurDir | Component::Prefix(_) => {}
            }
            if let Some(Item::Link(target)) = self.get(&resolved) {
                links_followed += 1;
                if links_followed > MAX_LINKS_FOLLOWED {
                    return None;
                }
                resolved.pop();
                remaining.extend(Path::new(target).components().rev());
            }
        }
        Some(resolved)
    }

    /// The item that `path` leads to.
    pub fn follow(&self, path: &Path) -> Option<&Item> {
        self.get(&self.resolve(path)?)
    }

    /// The lines that were kept of the file that `path` leads to.
    pub fn text(&self, path: &Path) -> Option<&str> {
        match self.follow(path)? {
            Item::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The names directly in the folder that `path` leads to, sorted.
    pub fn names_in(&self, path: &Path) -> Vec<&str> {
        let Some(folder) = self.resolve(path) else { return Vec::new() };
        let prefix = folder.join("").display().to_string();
        let below = self.paths_with_prefix(&prefix).map(|path| &path[prefix.len()..]);
        below.filter(|name| !name.is_empty() && !name.contains('/')).collect()
    }

    /// The system's own glibc, not one in a toolchain's folder.
    pub fn glibc(&self) -> Option<GlibcVersion> {
        let mut newest = None;
        for path in self.paths_with_prefix("lib").chain(self.paths_with_prefix("usr/lib")) {
            if let Some(Item::Glibc(version)) = self.0.get(path) {
                newest = newest.max(Some(*version));
            }
        }
        newest
    }

    pub fn has_musl(&self) -> bool {
        self.0.keys().any(|path| path.contains("lib/ld-musl-"))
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
