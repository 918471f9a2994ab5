//! Runs uv in a copy of the sources, and watches the build backends that it starts.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pep508_rs::pep440_rs::Version;
use podwright_engine::{At, Failure, Folder};

use super::indexes::Indexes;
use super::manifest::{Dependencies, Manifest};
use super::pyproject::{POETRY_BUILD_SYSTEM, PYPROJECT};
use crate::builders::cached::WorkspaceBuild;
use crate::builders::sources::Sources;
use crate::builders::tool::{Finished, Tool};

const INSTALL_HINT: &str = "install uv: `pip install uv`, or see docs.astral.sh/uv";
/// Older ones lack `pylock.toml`, or `--excludes`.
const OLDEST_VERSION: [u64; 3] = [0, 9, 8];
pub(super) const NETWORK_HINT: &str =
    "if uv could not reach an index, check its address, and your login: in its URL, in ~/.netrc, or in UV_INDEX_*";
pub(super) const LOCAL_BUILD_HINT: &str =
    "a local project is built in a copy of its files: `inputs` adds files, `env` and `passEnv` variables";
/// Lies above the copy. It ends uv's search for settings and for a workspace, should the cache be inside a project.
const BOUNDARY: &str = "[project]\nname = \"podwright-build\"\nversion = \"0\"\n[tool.uv]\n";

pub(super) async fn version(build: &WorkspaceBuild) -> Result<String, Failure> {
    let printed = Tool::new(build, "uv", &build.workspace.path, INSTALL_HINT).args(["--version"]).ask().await?;
    let version = printed.split_whitespace().nth(1).unwrap_or(&printed);
    let oldest = Version::new(OLDEST_VERSION);
    if version.parse().is_ok_and(|version: Version| version < oldest) {
        let message = format!("workspace {:?} needs uv {oldest} or later, and this is {version}", build.workspace.name);
        return Err(Failure::new(message, "`uv self update`, or `pip install --upgrade uv`"));
    }
    Ok(version.to_owned())
}

/// uv exits with 1 when it refuses what it was asked, and with 2 when it could not try, as with no network.
pub(super) fn is_refusal(finished: &Finished) -> bool {
    finished.status.code() == Some(1)
}

pub(super) struct Uv<'a> {
    pub build: &'a WorkspaceBuild,
    pub sources: &'a Sources,
    indexes: &'a Indexes,
    work: Folder,
    /// Where uv runs, in the copy.
    pub folder: PathBuf,
    /// For the files that Podwright writes for uv. It starts empty.
    scratch: PathBuf,
}

impl<'a> Uv<'a> {
    /// Copies the sources into `work`.
    pub(super) async fn prepare(
        build: &'a WorkspaceBuild,
        manifest: &Manifest,
        sources: &'a Sources,
        indexes: &'a Indexes,
        work: Folder,
    ) -> Result<Self, Failure> {
        sources.copied(build, &work).await?;
        let scratch = work.path().join("scratch");
        _ = fs::remove_dir_all(&scratch);
        let mut uv = Self { build, sources, indexes, work, folder: PathBuf::new(), scratch };
        uv.folder = uv.in_copy(&manifest.folder);
        write(&uv.work.path().join(PYPROJECT), BOUNDARY)?;
        uv.write_scratch("watch/sitecustomize.py", include_str!("watch_backend.py"))?;
        if let Dependencies::RequirementsFile(requirements) = &manifest.dependencies {
            for file in &requirements.files {
                if let Some(text) = &file.rewritten {
                    // A link is replaced, not written through.
                    _ = fs::remove_file(uv.in_copy(&file.path));
                    write(&uv.in_copy(&file.path), text)?;
                }
            }
        }
        if matches!(manifest.dependencies, Dependencies::Poetry { .. }) {
            for project in manifest.projects.iter().filter(|project| project.needs_poetrys_backend()) {
                let file = uv.in_copy(&project.folder.join(PYPROJECT));
                _ = fs::remove_file(&file);
                write(&file, &format!("{}\n{POETRY_BUILD_SYSTEM}", project.table))?;
            }
        }
        Ok(uv)
    }

    pub(super) async fn copy_mtimes(&self) -> Result<(), Failure> {
        self.sources.copy_mtimes(self.build, &self.work).await
    }

    pub(super) fn copy_root(&self) -> PathBuf {
        self.sources.copy_root(self.work.path()).0
    }

    /// Where one of the user's paths lies in the copy.
    pub(super) fn in_copy(&self, original: &Path) -> PathBuf {
        let (copy, top) = self.sources.copy_root(self.work.path());
        copy.join(original.strip_prefix(top).unwrap_or(original)).components().collect()
    }

    /// The user's path for one in the copy, or `None` if it is not in the copy.
    pub(super) fn original(&self, in_copy: &Path) -> Option<PathBuf> {
        let (copy, top) = self.sources.copy_root(self.work.path());
        Some(top.join(in_copy.strip_prefix(copy).ok()?).components().collect())
    }

    pub(super) fn scratch_path(&self, name: &str) -> PathBuf {
        self.scratch.join(name)
    }

    pub(super) fn write_scratch(&self, name: &str, text: &str) -> Result<PathBuf, Failure> {
        let file = self.scratch_path(name);
        write(&file, text)?;
        Ok(file)
    }

    /// Writes a scratch file, and returns its path from where uv runs. uv splits some options' values at spaces, and
    /// the cache's own path may hold one.
    pub(super) fn scratch_argument(&self, name: &str, text: &str) -> Result<PathBuf, Failure> {
        self.write_scratch(name, text)?;
        let depth = self.folder.strip_prefix(self.work.path()).map_or(0, |below| below.iter().count());
        Ok(Path::new(&"../".repeat(depth)).join("scratch").join(name))
    }

    pub(super) fn scratch_url(&self, name: &str) -> String {
        file_url(&self.scratch_path(name))
    }

    pub(super) fn command(&self, arguments: &[&str]) -> Result<Tool<'a>, Failure> {
        for note in ["watch/backend-ran", "watch/backend-failed"] {
            _ = fs::remove_file(self.scratch_path(note));
        }
        let mut python_path = self.scratch_path("watch").into_os_string();
        if let Some(own) = self.indexes.variables.get("PYTHONPATH") {
            python_path.push(format!(":{own}"));
        }
        let mut tool = Tool::new(self.build, "uv", &self.folder, INSTALL_HINT)
            .args(arguments)
            .args(["--no-progress"])
            .working_in(&self.work, self.sources.copy_root(self.work.path()))?;
        tool.command
            .env_clear()
            .envs(&self.indexes.variables)
            .env("UV_PREVIEW_FEATURES", "pylock")
            .env("UV_NO_INSTALLER_METADATA", "1")
            .env("PYTHONPATH", python_path)
            .env("PYTHONDONTWRITEBYTECODE", "1")
            .env("PODWRIGHT_SOURCES", self.copy_root())
            .env("PODWRIGHT_ORIGINALS", self.sources.copy_root(self.work.path()).1)
            .env("GIT_CEILING_DIRECTORIES", self.work.path());
        Ok(tool)
    }

    /// Whether the last command started a build backend.
    pub(super) fn ran_a_backend(&self) -> bool {
        self.scratch_path("watch/backend-ran").exists()
    }

    /// Whether a build backend that the last command started ended with an error.
    pub(super) fn a_backend_failed(&self) -> bool {
        self.scratch_path("watch/backend-failed").exists()
    }

    /// Whether a local project's backend started a program, such as a compiler, whose reading cannot be watched.
    pub(super) fn backend_ran_a_program(&self) -> bool {
        self.scratch_path("watch/ran-a-program").exists()
    }

    /// For a build that was not watched.
    pub(super) fn count_every_file_as_read(&self) -> Result<(), Failure> {
        write(&self.scratch_path("watch/ran-a-program"), "")
    }

    pub(super) fn backend_read_git_history(&self) -> bool {
        self.scratch_path("watch/read-git-history").exists()
    }

    /// The user's paths that the local projects' backends opened, or tried to.
    pub(super) fn paths_opened(&self) -> BTreeSet<PathBuf> {
        self.noted_paths("watch/files-read")
    }

    /// The user's paths that a backend looked for outside its project.
    pub(super) fn paths_outside(&self) -> BTreeSet<PathBuf> {
        self.noted_paths("watch/files-outside")
    }

    fn noted_paths(&self, note: &str) -> BTreeSet<PathBuf> {
        let noted = fs::read(self.scratch_path(note)).unwrap_or_default();
        noted.split(|byte| *byte == 0).filter_map(|path| self.original(Path::new(OsStr::from_bytes(path)))).collect()
    }
}

pub(super) fn write(file: &Path, text: &str) -> Result<(), Failure> {
    fs::create_dir_all(file.parent().unwrap_or(file)).and_then(|()| fs::write(file, text)).at("write", file)
}

/// How a requirement names an absolute path.
pub(super) fn file_url(path: &Path) -> String {
    url::Url::from_file_path(path).map(String::from).unwrap_or_default()
}
