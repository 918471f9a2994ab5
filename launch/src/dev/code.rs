//! What a rank's workspaces hold, path by path.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// Relative to the rank's root. A folder sorts before what it holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ImagePath(Vec<u8>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Item {
    pub kind: ItemKind,
    pub owner: (u32, u32),
    /// The base has a file at this path too, which only a new container can show again.
    pub hides_base_file: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ItemKind {
    Folder,
    Link { target: Vec<u8> },
    File { executable: bool, size: u64, sha256: [u8; 32] },
}

pub struct Shipped {
    pub item: Item,
    /// Where this machine has it.
    pub source: PathBuf,
}

/// What the ranks of one shape are to run.
pub struct ShapeCode {
    pub foundation: Foundation,
    pub files: BTreeMap<ImagePath, Shipped>,
    pub image_entrypoint: Vec<String>,
    /// The entrypoint, with its arguments.
    pub image_command: Vec<String>,
}

/// The parts of an image that cannot change under a rank.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Foundation {
    /// A digest. Empty without an image.
    pub base: String,
    pub search_paths: BTreeMap<String, Vec<String>>,
    /// The outermost folders that workspaces fill.
    pub folders: Vec<String>,
}

/// What a rank has when it starts.
#[derive(Serialize, Deserialize)]
pub struct ImageState {
    pub(super) foundation: Foundation,
    pub(super) items: BTreeMap<ImagePath, Item>,
}

/// New contents or a new mode for a file that ships already.
pub struct FileEdit {
    pub shape: usize,
    pub path: ImagePath,
    pub kind: ItemKind,
}

impl ImagePath {
    pub fn new(path: &Path) -> Self {
        Self(path.as_os_str().as_bytes().to_vec())
    }

    pub(super) fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }
}

impl fmt::Display for ImagePath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "/{}", self.as_path().display())
    }
}

impl Item {
    pub(super) fn is_folder(&self) -> bool {
        self.kind == ItemKind::Folder
    }
}

impl ImageState {
    /// Changes whenever the stored form, or what an agent understands, does.
    pub const REVISION: &str = super::commands::REVISION;

    pub fn of(code: &ShapeCode) -> Self {
        let items = code.files.iter().map(|(path, shipped)| (path.clone(), shipped.item.clone())).collect();
        Self { foundation: code.foundation.clone(), items }
    }

    pub fn encode(&self) -> Vec<u8> {
        // Only a sequence of unknown length would fail, and this has none.
        postcard::to_stdvec(self).unwrap_or_default()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

/// For each path where a rank differs from what it should have, what it has there.
pub(super) type Differences = BTreeMap<ImagePath, Option<Item>>;

/// `present` is sorted by path.
pub(super) fn differences<'a>(
    present: impl Iterator<Item = (&'a ImagePath, &'a Item)>,
    wanted: &BTreeMap<ImagePath, Shipped>,
) -> Differences {
    let mut differences = Differences::new();
    let mut wanted = wanted.iter().peekable();
    for (path, item) in present {
        while let Some((missing, _)) = wanted.next_if(|(other, _)| *other < path) {
            differences.insert(missing.clone(), None);
        }
        if wanted.next_if(|(other, _)| *other == path).is_none_or(|(_, shipped)| shipped.item != *item) {
            differences.insert(path.clone(), Some(item.clone()));
        }
    }
    differences.extend(wanted.map(|(missing, _)| (missing.clone(), None)));
    differences
}

/// Editors write these while the user types, so a change to one restarts nothing.
pub fn is_editor_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_vim_swap = name.starts_with('.') && [".swp", ".swo", ".swn", ".swx"].iter().any(|end| name.ends_with(end));
    let is_emacs_file = name.starts_with(".#") || (name.starts_with('#') && name.ends_with('#'));
    is_vim_swap || is_emacs_file || ["~", ".kate-swp"].iter().any(|end| name.ends_with(end)) || name == ".DS_Store"
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(target: &str) -> Item {
        Item { kind: ItemKind::Link { target: target.into() }, owner: (0, 0), hides_base_file: false }
    }

    #[test]
    fn the_differences_say_what_the_rank_has() {
        let path = |name: &str| ImagePath::new(Path::new(name));
        let present = BTreeMap::from([("b", "1"), ("c", "1"), ("d", "1")].map(|(name, to)| (path(name), link(to))));
        let wanted = [("a", "1"), ("b", "1"), ("d", "2"), ("e", "1")]
            .map(|(name, to)| (path(name), Shipped { item: link(to), source: PathBuf::new() }));
        let expected =
            [(path("a"), None), (path("c"), Some(link("1"))), (path("d"), Some(link("1"))), (path("e"), None)];
        assert_eq!(differences(present.iter(), &wanted.into()), expected.into());
    }

    #[test]
    fn only_an_editors_own_files_are_taken_for_such() {
        for name in ["a/.train.py.swp", "train.py~", ".#train.py", "#train.py#"] {
            assert!(is_editor_file(Path::new(name)), "{name}");
        }
        for name in ["train.py", "model.swp", "a~/train.py", "#1.txt"] {
            assert!(!is_editor_file(Path::new(name)), "{name}");
        }
    }
}
