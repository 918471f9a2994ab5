//! The build stages: each turns a workspace into pieces, which are trees of files with a place in an image.

mod cached;
mod cargo;
mod files;
mod nix;
mod own_program;
mod python;
mod script;
mod share;
mod sources;
mod tool;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use podwright_engine::{Digest, Failure, Graph, Handle, StageIndex, Tree};
use podwright_oci::Platform;
use podwright_spec::{Builder, Python, Workspace};
use serde::{Deserialize, Serialize};

pub(crate) use self::files::snapshot;
pub(crate) use self::own_program::{AGENT_FOLDER, AGENT_WORKSPACE, ProgramUse, add_own_program, agent_program};
pub(crate) use self::python::{may_name_projects, warn_about_packages};
use crate::base::Base;
use crate::context::Context;

/// Where a Python workspace's packages land, below its `dest`.
const PYTHON_PACKAGES: &str = ".python";
pub(crate) const NIX_STORE: &str = "/nix/store";

#[derive(Clone, Debug)]
pub(crate) struct Destination {
    pub workspace: String,
    pub dest: String,
    /// A folder below `dest`, or nothing.
    pub below: &'static str,
    pub owner: (u32, u32),
}

impl Destination {
    fn of(workspace: &Workspace) -> Self {
        Self {
            workspace: workspace.name.clone(),
            dest: workspace.dest.clone(),
            below: "",
            owner: workspace.owner.unwrap_or_default(),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Piece {
    pub tree: Arc<Tree>,
    pub to: Destination,
    /// Other people's code, which seldom changes.
    pub are_packages: bool,
    pub has_built_programs: bool,
}

impl Piece {
    /// Equal for pieces that give an image the same files. Local runs are named after it, so its text is fixed.
    pub(crate) fn identity(&self) -> String {
        let Destination { workspace, dest, below, owner: (user, group) } = &self.to;
        let place = format!("workspace: {workspace:?}, dest: {dest:?}, below: {below:?}, owner: ({user}, {group})");
        format!("{} Destination {{ {place} }} {} {}", self.tree.digest(), self.are_packages, self.has_built_programs)
    }

    pub(crate) fn are_python_packages(&self) -> bool {
        self.to.below == PYTHON_PACKAGES
    }
}

/// What a builder's tree is, which decides where it lands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum OutputKind {
    /// Lands in `dest`.
    Result,
    PythonPackages,
    NixDependencies,
    NixPackage,
}

impl OutputKind {
    fn piece(self, tree: Tree, workspace: &Workspace) -> Piece {
        let to = match self {
            Self::Result => Destination::of(workspace),
            Self::PythonPackages => Destination { below: PYTHON_PACKAGES, ..Destination::of(workspace) },
            Self::NixDependencies | Self::NixPackage => {
                Destination { dest: NIX_STORE.to_owned(), owner: (0, 0), ..Destination::of(workspace) }
            }
        };
        let are_packages = matches!(self, Self::PythonPackages | Self::NixDependencies);
        Piece { tree: Arc::new(tree), to, are_packages, has_built_programs: !are_packages }
    }
}

pub(crate) struct Built {
    pub pieces: Vec<Piece>,
    /// Variables such as `PATH`, each with a folder to put first in it.
    search_paths: Vec<(&'static str, String)>,
    /// What the pieces were made from, for a run's fingerprint. A newer Podwright gives the same, even if it builds other
    /// files from it.
    pub sources: Vec<String>,
}

impl Built {
    /// Files that ship as they are, and so are their own sources.
    fn of_files(pieces: Vec<Piece>) -> Self {
        Self { sources: pieces.iter().map(Piece::identity).collect(), pieces, search_paths: Vec::new() }
    }
}

/// The folders for each variable, those of earlier workspaces first.
pub(crate) fn search_paths(builds: &[Arc<Built>]) -> BTreeMap<String, Vec<String>> {
    let mut paths: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (name, folder) in builds.iter().flat_map(|built| &built.search_paths) {
        paths.entry((*name).to_owned()).or_default().push(folder.replace("//", "/"));
    }
    paths
}

/// A file that a builder read, although it is not in the key.
#[derive(Clone, Serialize, Deserialize)]
struct FileRead {
    /// Relative to the workspace.
    path: PathBuf,
    /// `None` if there was no such file.
    digest: Option<Digest>,
    kind: FileKind,
}

/// Says how to find a file's digest again.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum FileKind {
    /// Among the scanned sources.
    Source,
    /// Above the project that read it.
    Outside,
    /// A `.git`, which stands for the commit and its tags.
    GitHistory,
}

/// Under `dev`, an edit to one of these needs the builder.
fn note_files_read(context: &Context, workspace: &Workspace, files: &[FileRead]) {
    let files = files.iter().filter(|file| file.kind != FileKind::GitHistory);
    let paths = files.map(|file| sources::join_lexically(&workspace.path, &file.path));
    context.note_input(|inputs| inputs.files.extend(paths));
}

/// What a workspace is built to run on.
#[derive(Clone)]
pub(crate) enum Target {
    ThisMachine,
    Image(Handle<Base>),
}

impl Target {
    pub(crate) fn stage(&self) -> Option<StageIndex> {
        if let Self::Image(base) = self { Some(base.index()) } else { None }
    }

    fn platform(&self) -> Result<Platform, Failure> {
        match self {
            Self::ThisMachine => Ok(Platform { os: std::env::consts::OS.to_owned(), ..Platform::of_this_machine() }),
            Self::Image(base) => Ok(base.get()?.image.platform()),
        }
    }
}

pub(crate) fn add_files(graph: &mut Graph, id: String, context: &Arc<Context>, workspace: &Workspace) -> Handle<Built> {
    graph.add(id, [], files::Files::new(context, workspace))
}

pub(crate) fn add_builder(
    graph: &mut Graph,
    id: String,
    context: &Arc<Context>,
    workspace: &Workspace,
    builder: &Builder,
    target: &Target,
) -> Handle<Built> {
    let build = cached::WorkspaceBuild {
        id: id.clone(),
        context: Arc::clone(context),
        workspace: workspace.clone(),
        target: target.clone(),
    };
    match builder.clone() {
        Builder::Cargo(builder) => graph.add(id, target.stage(), cached::Build { build, builder }),
        Builder::Nix(builder) => graph.add(id, target.stage(), cached::Build { build, builder }),
        Builder::Python(builder) => graph.add(id, target.stage(), cached::Build { build, builder }),
        Builder::Script(builder) => graph.add(id, target.stage(), cached::Build { build, builder }),
    }
}

/// The stages that a Python workspace's local projects are installed after.
pub(crate) struct PythonStages {
    pub files: Handle<Built>,
    pub packages: Handle<Built>,
}

pub(crate) fn add_python_projects(
    graph: &mut Graph,
    id: String,
    context: &Arc<Context>,
    workspace: &Workspace,
    python: &Python,
    target: &Target,
    PythonStages { files, packages }: PythonStages,
) -> Handle<Built> {
    let (context, workspace, target) = (Arc::clone(context), workspace.clone(), target.clone());
    let build = cached::WorkspaceBuild { id: id.clone(), context, workspace, target };
    let after = [files.index(), packages.index()];
    graph.add(id, after, python::Projects { build, python: python.clone(), files, packages })
}
