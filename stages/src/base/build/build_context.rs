//! The files of a Dockerfile's context that the build can read: those that it names, less what `.dockerignore` names.
//!
//! The engine gets a copy of only these, so a file that is not in the key cannot reach the image.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{At, Failure, Key, Layout, Selection, Store, Tree};
use podwright_spec::{Dockerfile, Source};

use super::dockerignore::{IgnoreRules, PathPattern};
use crate::context::Context;

pub(super) struct BuildContext {
    /// The files and links. `None` if there are none.
    tree: Option<Arc<Tree>>,
    /// Empty ones count too. Each comes after the one that holds it.
    folders: Vec<PathBuf>,
}

impl BuildContext {
    /// `sources` are as `COPY` names them.
    pub(super) fn scan(context: &Context, settings: &Dockerfile, sources: &[String]) -> Result<Self, Failure> {
        let request = &context.request;
        let own_folders = [&request.cache_dir, &request.state_dir].into_iter().chain(&request.oci_layout);
        let own_folders: Vec<PathBuf> = own_folders.filter_map(|folder| folder.canonicalize().ok()).collect();
        let listing = Listing::of(&settings.context, sources, &read_ignore_rules(settings)?, &own_folders)?;
        let mut tree = None;
        if !listing.files.is_empty() {
            tree = Some(Arc::new(Tree::scan(&context.store, &Selection::only(&settings.context, listing.files))?));
        }
        context.note_input(|inputs| inputs.built_from.extend(tree.clone()));
        Ok(Self { tree, folders: listing.folders })
    }

    pub(super) fn add_to(&self, key: &mut Key) {
        let folders = self.folders.iter().map(|folder| folder.as_os_str().as_encoded_bytes());
        key.add_list("the list of the context's folders", folders);
        if let Some(tree) = &self.tree {
            key.add_tree(Path::new(""), tree);
        }
    }

    /// Fails if a file has changed since it was scanned.
    pub(super) fn copy_to(&self, store: &Store, target: &Path) -> Result<(), Failure> {
        if let Some(tree) = &self.tree {
            let mut layout = Layout::default();
            layout.add_tree(Path::new(""), tree);
            layout.write(store, target)?;
        }
        for folder in &self.folders {
            let path = target.join(folder);
            fs::create_dir_all(&path).at("create", &path)?;
            fs::set_permissions(&path, Permissions::from_mode(0o755)).at("create", &path)?;
        }
        Ok(())
    }
}

/// The first of the files that engines look for.
fn read_ignore_rules(settings: &Dockerfile) -> Result<IgnoreRules, Failure> {
    let files = [
        settings.path.with_added_extension("dockerignore"),
        settings.context.join(".dockerignore"),
        settings.context.join(".containerignore"),
    ];
    let Some(path) = files.iter().find(|path| path.exists()) else { return Ok(IgnoreRules::default()) };
    let source = Source::read(path).map_err(|problems| Failure::misuse(problems.to_string(), "save it as UTF-8"))?;
    IgnoreRules::parse(&source.text)
        .map_err(|problem| Failure::misuse(format!("{}:{problem}", path.display()), "correct the pattern"))
}

/// Covers all that the source can stand for. Only the engine knows a variable's value, or what quotes mean there.
fn pattern_for(source: &str) -> PathPattern {
    let widened = match source.find(['$', '"', '\'', '\\']) {
        Some(position) if !source[position..].contains("..") => format!("{}*", &source[..position]),
        Some(_) => ".".to_owned(),
        None => source.to_owned(),
    };
    PathPattern::parse(&widened).unwrap_or_else(|_| PathPattern::everything())
}

/// Paths relative to the context, in sorted order.
#[derive(Debug, Default)]
struct Listing {
    files: Vec<PathBuf>,
    folders: Vec<PathBuf>,
    /// A source is a link, or lies behind one.
    follows_a_link: bool,
}

impl Listing {
    fn of(root: &Path, sources: &[String], rules: &IgnoreRules, left_out: &[PathBuf]) -> Result<Self, Failure> {
        let patterns: Vec<PathPattern> = sources.iter().map(|source| pattern_for(source)).collect();
        let listing = Walk { root, patterns: &patterns, rules, left_out }.list()?;
        if !listing.follows_a_link {
            return Ok(listing);
        }
        // The engine follows the link, to anywhere in the context.
        Walk { root, patterns: &[PathPattern::everything()], rules, left_out }.list()
    }
}

struct Walk<'a> {
    root: &'a Path,
    patterns: &'a [PathPattern],
    rules: &'a IgnoreRules,
    /// Absolute paths.
    left_out: &'a [PathBuf],
}

impl Walk<'_> {
    fn list(&self) -> Result<Listing, Failure> {
        let mut listing = Listing::default();
        let mut pending = if self.patterns.is_empty() { Vec::new() } else { vec![PathBuf::new()] };
        while let Some(folder) = pending.pop() {
            let absolute = self.root.join(&folder);
            for entry in fs::read_dir(&absolute).map_err(|error| unreadable(&absolute, error))? {
                let entry = entry.map_err(|error| unreadable(&absolute, error))?;
                let path = folder.join(entry.file_name());
                let is_named = self.patterns.iter().any(|pattern| pattern.covers(&path));
                let is_on_the_way = self.patterns.iter().any(|pattern| pattern.reaches_into(&path));
                if !is_on_the_way || self.left_out.contains(&entry.path()) {
                    continue;
                }
                let kind = entry.file_type().map_err(|error| unreadable(&entry.path(), error))?;
                let is_ignored = self.rules.ignores(&path);
                if kind.is_dir() && (!is_ignored || self.rules.has_exception_inside(&path)) {
                    pending.push(path.clone());
                }
                if is_ignored {
                    continue;
                }
                // A link inside a folder that is copied whole is copied as a link.
                let is_inside_a_source = |pattern: &PathPattern| pattern.covers(&folder);
                if kind.is_symlink() && self.patterns.iter().any(|p| p.reaches_into(&path) && !is_inside_a_source(p)) {
                    listing.follows_a_link = true;
                }
                // Engines pass over sockets and pipes.
                if is_named && kind.is_dir() {
                    listing.folders.push(path);
                } else if is_named && (kind.is_file() || kind.is_symlink()) {
                    listing.files.push(path);
                }
            }
        }
        listing.files.sort();
        listing.folders.sort();
        Ok(listing)
    }
}

fn unreadable(path: &Path, error: io::Error) -> Failure {
    Failure::new(format!("cannot read {}: {error}", path.display()), "make it readable, or name it in .dockerignore")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(sources: &[&str], ignore: &str) -> String {
        let folder = Store::read_only(Path::new("unused")).new_folder().unwrap();
        let root = folder.path();
        for file in ["req-cpu.txt", "req-gpu.txt", "src/a.py", "src/data/big", "src/data/keep", "cache/x"] {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), "").unwrap();
        }
        fs::create_dir(root.join("empty")).unwrap();
        std::os::unix::fs::symlink("../req-cpu.txt", root.join("src/link")).unwrap();
        let sources: Vec<String> = sources.iter().map(|source| source.to_string()).collect();
        let listing = Listing::of(root, &sources, &IgnoreRules::parse(ignore).unwrap(), &[root.join("cache")]).unwrap();
        let folders = listing.folders.iter().map(|path| format!("{}/", path.display()));
        listing.files.iter().map(|path| path.display().to_string()).chain(folders).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn only_what_is_named_and_not_ignored_is_listed() {
        assert_eq!(listed(&[], ""), "");
        assert_eq!(listed(&["./req-cpu.txt", "/empty", "absent"], ""), "req-cpu.txt empty/");
        assert_eq!(listed(&["req-*.txt"], "*gpu*"), "req-cpu.txt");
        assert_eq!(listed(&["src/"], "src/data\n!**/keep"), "src/a.py src/data/keep src/link src/");
    }

    #[test]
    fn a_variable_or_a_link_widens_the_listing() {
        assert_eq!(listed(&["req-${KIND}.txt"], ""), "req-cpu.txt req-gpu.txt");
        assert_eq!(listed(&["src/link"], "src/data"), "req-cpu.txt req-gpu.txt src/a.py src/link empty/ src/");
    }
}
