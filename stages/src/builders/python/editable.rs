//! Installs one local project in editable mode, and takes this machine's paths out of the result.
//!
//! A backend points Python at the sources with a `.pth` file or, in setuptools, with a generated finder. Both hold
//! absolute paths into the copy. They are read and removed; `PYTHONPATH` and links take their place.

use std::fs;
use std::path::{Path, PathBuf};

use podwright_engine::{At, Failure, Selection, Tree};

use super::install::{is_shared_library, native_packages};
use super::interpreter::python_option;
use super::portable::make_portable;
use super::project_files::{ProjectFiles, is_python};
use super::pylock::{Package, Pylock};
use super::uv::{LOCAL_BUILD_HINT, NETWORK_HINT, Uv};
use crate::builders::Target;
use crate::builders::tool::Stdout;

/// Paths are the user's, not those in the copy, except in the two trees.
pub(super) struct InstalledProject {
    /// The metadata and the scripts, and from a wheel also the code.
    pub installed: Tree,
    /// The folders that packages are imported from.
    pub import_roots: Vec<PathBuf>,
    pub renamed: Vec<RenamedPackage>,
    /// What the backend wrote among the sources, such as a `_version.py`. It is rooted at the project's folder.
    pub generated: Option<Tree>,
    /// Source files that the backend gave other contents. They ship as the user has them.
    pub rewritten: Vec<PathBuf>,
    pub requires_python: Option<String>,
}

/// A package whose folder has another name, so that no import root leads to it.
pub(super) struct RenamedPackage {
    /// As `outer/inner`, or `module.py`.
    pub import_path: PathBuf,
    pub source: PathBuf,
}

pub(super) enum NotInstalled {
    /// The backend failed. It will again, until a file changes.
    Unbuildable(Failure),
    Compiled,
    /// The backend points at the sources in a way that cannot be moved into an image.
    Unmovable,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum InstallMode {
    Editable,
    Wheel,
}

/// `target` is a new folder for the result. An `Err` is a fault that may pass, as of the network.
pub(super) async fn install(
    uv: &Uv<'_>,
    name: Option<&str>,
    files: &ProjectFiles,
    target: &Path,
) -> Result<Result<InstalledProject, NotInstalled>, Failure> {
    if let Err(reason) = run_backend(uv, name, files, target, InstallMode::Editable).await? {
        return Ok(Err(reason));
    }
    let written = WrittenFiles::find(uv, files)?;
    let has_library = written.new.iter().any(|path| is_shared_library(&path.to_string_lossy()));
    if matches!(uv.build.target, Target::Image(_)) && has_library {
        return Ok(Err(NotInstalled::Compiled));
    }
    let mut pointers = Pointers::default();
    if !pointers.take_from(uv, target).at("read", target)? {
        return Ok(Err(NotInstalled::Unmovable));
    }
    let mut generated = None;
    if !written.new.is_empty() {
        let selection = Selection::only(&uv.in_copy(&files.project.folder), written.new);
        generated = Some(Tree::scan(&uv.build.context.store, &selection)?);
    }
    let Pointers { import_roots, renamed } = pointers;
    let rewritten = written.changed;
    Ok(finish(uv, target)?.map(|project| InstalledProject { import_roots, renamed, generated, rewritten, ..project }))
}

pub(super) async fn run_backend(
    uv: &Uv<'_>,
    name: Option<&str>,
    files: &ProjectFiles,
    target: &Path,
    mode: InstallMode,
) -> Result<Result<(), NotInstalled>, Failure> {
    let folder = uv.in_copy(&files.project.folder);
    let mut install = uv
        .command(&["pip", "install", "--link-mode=copy"])?
        .args([python_option(uv.build)])
        .args([Path::new("--target"), target]);
    // From a lock, uv does not hold the project's `requires-python` against the Python that builds it.
    let mut lock = None;
    if let Some(name) = name {
        let package = Package::local(name, &folder, mode == InstallMode::Editable);
        lock = Some(Pylock::of(vec![package]).write_in(&uv.folder)?);
    }
    match (&lock, mode) {
        (Some(lock), _) => install.command.arg("--requirements").arg(lock.path()),
        (None, InstallMode::Editable) => install.command.args(["--no-deps", "--editable"]).arg(&folder),
        (None, InstallMode::Wheel) => install.command.arg("--no-deps").arg(&folder),
    };
    if mode == InstallMode::Wheel {
        // Building a wheel reads every source file, which matters only if the wheel is used.
        install.command.env("PODWRIGHT_SOURCES", target);
    }
    let finished = install.run(Stdout::Shown).await?;
    if finished.status.success() {
        Ok(Ok(()))
    } else if uv.a_backend_failed() {
        Ok(Err(NotInstalled::Unbuildable(finished.failure(LOCAL_BUILD_HINT))))
    } else {
        Err(finished.failure(NETWORK_HINT))
    }
}

/// Reads what uv has installed in `target`.
pub(super) fn finish(uv: &Uv, target: &Path) -> Result<Result<InstalledProject, NotInstalled>, Failure> {
    if matches!(uv.build.target, Target::Image(_)) && !native_packages(target).is_empty() {
        return Ok(Err(NotInstalled::Compiled));
    }
    make_portable(target).at("write", target)?;
    Ok(Ok(InstalledProject {
        installed: Tree::scan(&uv.build.context.store, &Selection::all(target))?,
        import_roots: Vec::new(),
        renamed: Vec::new(),
        generated: None,
        rewritten: Vec::new(),
        requires_python: requires_python(target),
    }))
}

/// What a backend wrote in the project's copy, less its own work files. Paths are relative to the project.
struct WrittenFiles {
    new: Vec<PathBuf>,
    changed: Vec<PathBuf>,
}

impl WrittenFiles {
    fn find(uv: &Uv, files: &ProjectFiles) -> Result<Self, Failure> {
        let copy = Tree::scan(&uv.build.context.store, &Selection::all(&uv.in_copy(&files.project.folder)))?;
        let fetched = uv.paths_outside();
        let mut written = Self { new: Vec::new(), changed: Vec::new() };
        for entry in copy.entries().iter().filter(|entry| entry.is_file()) {
            let original = files.project.folder.join(&entry.path);
            match uv.sources.find(&original) {
                // A project below this one read it, and the user does not ship it.
                None if fetched.contains(&original) && original.exists() => {}
                None if is_work_file(&entry.path) => {}
                None => written.new.push(entry.path.clone()),
                Some(source) if is_read_by_python(&entry.path) && source.digest() != entry.digest() => {
                    written.changed.push(entry.path.clone());
                }
                Some(_) => {}
            }
        }
        Ok(written)
    }
}

/// An old `.egg-info` among the sources hides the metadata that is installed.
fn is_read_by_python(path: &Path) -> bool {
    is_python(path) || is_shared_library(&path.to_string_lossy()) || path.ends_with("PKG-INFO")
}

fn is_work_file(path: &Path) -> bool {
    const WORK_FOLDERS: [&str; 4] = ["__pycache__", ".eggs", ".git", ".pdm-build"];
    let mut names = path.iter().map(|name| name.to_string_lossy());
    path.starts_with("build")
        || path.starts_with("target")
        || names.any(|name| name.ends_with(".egg-info") || WORK_FOLDERS.contains(&&*name))
}

fn requires_python(target: &Path) -> Option<String> {
    let mut folders = fs::read_dir(target).ok()?.flatten();
    let metadata = folders.find_map(|folder| fs::read_to_string(folder.path().join("METADATA")).ok())?;
    let mut headers = metadata.lines().take_while(|line| !line.is_empty());
    headers.find_map(|line| line.strip_prefix("Requires-Python: ")).map(str::to_owned)
}

#[derive(Default)]
struct Pointers {
    import_roots: Vec<PathBuf>,
    renamed: Vec<RenamedPackage>,
}

impl Pointers {
    /// Reads and removes the files that point at the sources. Returns whether all were understood.
    fn take_from(&mut self, uv: &Uv, target: &Path) -> std::io::Result<bool> {
        let copy_root = uv.copy_root().display().to_string();
        let mut files: Vec<PathBuf> = fs::read_dir(target)?.flatten().map(|entry| entry.path()).collect();
        files.sort();
        let mut removed = Vec::new();
        for file in &files {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            let Ok(text) = fs::read_to_string(file) else { continue };
            if name.starts_with("__editable__") && name.ends_with("_finder.py") {
                for (package, source) in finder_mapping(&text) {
                    let Some(original) = uv.original(&source) else { return Ok(false) };
                    self.add_package(&package, original, source.is_dir());
                }
            } else if name.ends_with(".pth") && (name.starts_with("__editable__") || text.contains(&copy_root)) {
                self.import_roots.extend(text.lines().filter_map(|line| uv.original(Path::new(line.trim()))));
            } else if text.contains(&copy_root) {
                return Ok(false);
            } else {
                continue;
            }
            fs::remove_file(file)?;
            removed.push(format!("{name},"));
        }
        for record in files.iter().map(|folder| folder.join("RECORD")).filter(|record| record.exists()) {
            let text = fs::read_to_string(&record)?;
            let kept: Vec<&str> =
                text.lines().filter(|line| !removed.iter().any(|name| line.starts_with(name))).collect();
            fs::write(record, kept.join("\n"))?;
        }
        Ok(true)
    }

    /// The finder names a single module's file without its `.py`.
    fn add_package(&mut self, dotted_name: &str, source: PathBuf, is_folder: bool) {
        let import_path = PathBuf::from(dotted_name.replace('.', "/"));
        if source.ends_with(&import_path) {
            self.import_roots.extend(source.ancestors().nth(import_path.iter().count()).map(Path::to_owned));
        } else if is_folder {
            self.renamed.push(RenamedPackage { import_path, source });
        } else {
            let (import_path, source) = (import_path.with_extension("py"), source.with_extension("py"));
            self.renamed.push(RenamedPackage { import_path, source });
        }
    }
}

/// The packages and their folders in the finder's line `MAPPING = {'name': '/path'}`.
fn finder_mapping(finder: &str) -> Vec<(String, PathBuf)> {
    let line = finder.lines().find(|line| line.starts_with("MAPPING")).unwrap_or_default();
    let mut texts = Vec::new();
    let mut rest = line;
    // Python writes a text that holds an apostrophe in double quotes.
    while let Some(start) = rest.find(['\'', '"']) {
        let Some((text, after)) = rest[start + 1..].split_once(&rest[start..=start]) else { break };
        texts.push(text);
        rest = after;
    }
    texts.chunks_exact(2).map(|pair| (pair[0].to_owned(), PathBuf::from(pair[1]))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_finders_packages_become_import_roots_unless_they_are_renamed() {
        let finder = "import sys\nMAPPING: dict[str, str] = {'a': '/p/a', 'b.c': \"/p/it's/b/c\", 'd': '/p/lib'}\n";
        let mut pointers = Pointers::default();
        for (package, source) in finder_mapping(finder) {
            pointers.add_package(&package, source, true);
        }
        assert_eq!(pointers.import_roots, ["/p", "/p/it's"].map(PathBuf::from));
        let renamed: Vec<_> = pointers.renamed.iter().map(|one| (&*one.import_path, &*one.source)).collect();
        assert_eq!(renamed, [(Path::new("d"), Path::new("/p/lib"))]);
    }
}
