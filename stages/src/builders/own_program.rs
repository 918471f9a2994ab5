//! Podwright's own program as a piece of an image. One that is not static brings its loader and libraries.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{
    At, Digest, Failure, Graph, Handle, Key, Lookup, Produced, Selection, Stage, StageKey, Store, Tree, blocking,
};
use podwright_oci::Executable;

use super::{Built, Destination, Piece};
use crate::base::Base;
use crate::context::Context;
use crate::programs::find_program;

pub(crate) const AGENT_FOLDER: &str = "/podwright/agent";
/// No workspace of a user can have this name.
pub(crate) const AGENT_WORKSPACE: &str = "(agent)";
/// Relative to `AGENT_FOLDER`.
const AGENT_LOADER: &str = "lib/ld.so";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ProgramUse {
    /// In an image of its own, on the PATH.
    Alone,
    /// In a user's image, where it must change no file and no variable.
    Agent,
}

struct OwnProgram {
    context: Arc<Context>,
    base: Handle<Base>,
    purpose: ProgramUse,
}

struct ProgramFile {
    path_in_image: PathBuf,
    /// Holds only this file.
    tree: Tree,
}

pub(crate) fn add_own_program(
    graph: &mut Graph,
    id: String,
    context: &Arc<Context>,
    base: &Handle<Base>,
    purpose: ProgramUse,
) -> Handle<Built> {
    graph.add(id, [base.index()], OwnProgram { context: Arc::clone(context), base: base.clone(), purpose })
}

/// The words that start the agent's program in an image.
pub(crate) fn agent_program(agent: &Built) -> Vec<String> {
    let program = format!("{AGENT_FOLDER}/bin/podwright");
    if agent.pieces.iter().all(|piece| piece.tree.find(Path::new(AGENT_LOADER)).is_none()) {
        return vec![program];
    }
    vec![format!("{AGENT_FOLDER}/{AGENT_LOADER}"), "--library-path".to_owned(), format!("{AGENT_FOLDER}/lib"), program]
}

/// The program, its loader and its libraries: each one's path in the piece, and on this machine.
fn needed_files(program: &Path, purpose: ProgramUse) -> Result<BTreeMap<PathBuf, PathBuf>, Failure> {
    let top = Path::new(if purpose == ProgramUse::Alone { "podwright" } else { "" });
    let library_folders = loaded_library_folders();
    let mut files = BTreeMap::new();
    let mut unread = vec![(top.join("bin/podwright"), program.to_owned())];
    while let Some((path_in_image, path)) = unread.pop() {
        let path = path.canonicalize().at("read", &path)?;
        if files.insert(path_in_image, path.clone()).is_some() {
            continue;
        }
        let executable = Executable::read(File::open(&path).at("read", &path)?).unwrap_or_default();
        if let Some(loader) = executable.loader {
            let place = if purpose == ProgramUse::Alone { loader.trim_start_matches('/') } else { AGENT_LOADER };
            unread.push((place.into(), loader.clone().into()));
        }
        for name in executable.libraries {
            let Some(found) = library_folders.iter().map(|folder| folder.join(&name)).find(|path| path.exists()) else {
                let message = format!("cannot find Podwright's library {name}");
                return Err(Failure::new(message, "put the static programs of this release beside `podwright`"));
            };
            unread.push((top.join("lib").join(name), found));
        }
    }
    Ok(files)
}

/// The folders from which this process has loaded its own libraries.
fn loaded_library_folders() -> Vec<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    // A line ends in the mapped file's path, if it has one.
    let files = maps.lines().filter_map(|line| Some(Path::new(&line[line.find('/')?..])));
    files.filter_map(Path::parent).map(Path::to_owned).collect()
}

fn copy_to_store(store: &Store, files: &[ProgramFile]) -> Result<Tree, Failure> {
    let folder = store.new_folder()?;
    for ProgramFile { path_in_image, tree } in files {
        let path = folder.path().join(path_in_image);
        fs::create_dir_all(path.parent().unwrap_or(&path)).at("write", &path)?;
        let mut copy = File::create(&path).at("write", &path)?;
        copy.set_permissions(Permissions::from_mode(0o755)).at("write", &path)?;
        for entry in tree.entries() {
            std::io::copy(&mut entry.open(tree.root())?, &mut copy).at("write", &path)?;
        }
    }
    store.put_tree(folder)
}

fn built(tree: Tree, purpose: ProgramUse) -> Built {
    let (workspace, dest) =
        if purpose == ProgramUse::Alone { ("(supervisor)", "/") } else { (AGENT_WORKSPACE, AGENT_FOLDER) };
    let to = Destination { workspace: workspace.to_owned(), dest: dest.to_owned(), below: "", owner: (0, 0) };
    let mut built =
        Built::of_files(vec![Piece { tree: Arc::new(tree), to, are_packages: true, has_built_programs: false }]);
    if purpose == ProgramUse::Alone {
        built.search_paths =
            vec![("PATH", "/podwright/bin".to_owned()), ("LD_LIBRARY_PATH", "/podwright/lib".to_owned())];
    }
    built
}

impl Stage for OwnProgram {
    type Facts = Vec<ProgramFile>;
    type Record = Digest;
    type Output = Built;
    const KIND: &'static str = "build";
    const REVISION: u32 = 1;

    async fn observe(&self, key: &mut Key) -> Result<Self::Facts, Failure> {
        let (context, purpose) = (Arc::clone(&self.context), self.purpose);
        let program = find_program(&context.request, &self.base.get()?.image.platform().architecture)?;
        let files = blocking(move || {
            let mut files = Vec::new();
            for (path_in_image, path) in needed_files(&program, purpose)? {
                files.push(ProgramFile { path_in_image, tree: Tree::scan(&context.store, &Selection::file(&path))? });
            }
            Ok(files)
        })
        .await?;
        for file in &files {
            key.add(format!("Podwright's own /{}", file.path_in_image.display()), file.tree.digest().0);
        }
        Ok(files)
    }

    async fn lookup(&self, _: StageKey, _: &mut Self::Facts, record: Option<Digest>) -> Result<Lookup<Built>, Failure> {
        let store = self.context.store.clone();
        let tree = blocking(move || Ok(record.and_then(|digest| store.get_tree(digest)))).await?;
        Ok(tree.map_or(Lookup::Miss, |tree| Lookup::Hit(built(tree, self.purpose))))
    }

    async fn run(&self, _: StageKey, files: Self::Facts) -> Result<Produced<Built, Digest>, Failure> {
        let store = self.context.store.clone();
        let tree = blocking(move || copy_to_store(&store, &files)).await?;
        let digest = tree.digest();
        Ok(Produced::new(built(tree, self.purpose), Some(digest)))
    }
}
