//! Podwright's own executable with its loader and libraries, for the supervisor that stays in a cluster.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{
    At, Digest, Failure, Graph, Handle, Key, Lookup, Produced, Selection, Stage, StageKey, Tree, blocking,
};
use podwright_oci::Executable;

use super::{Built, Destination, Piece};
use crate::context::Context;

struct OwnProgram(Arc<Context>);

pub(crate) fn add_own_program(graph: &mut Graph, id: String, context: &Arc<Context>) -> Result<Handle<Built>, Failure> {
    if cfg!(not(target_os = "linux")) {
        let hint = "set `kubernetes.supervisorImage` to an image with a Linux podwright on its PATH";
        return Err(Failure::misuse(
            "--detach needs a Linux supervisor, and this Podwright is not built for Linux",
            hint,
        ));
    }
    Ok(graph.add(id, [], OwnProgram(Arc::clone(context))))
}

/// Each file's path in the image, and on this machine. Libraries are looked for where this process has its own from.
fn files(program: &Path) -> Result<BTreeMap<PathBuf, PathBuf>, Failure> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let folders: Vec<&Path> = maps.lines().filter_map(|line| Path::new(&line[line.find('/')?..]).parent()).collect();
    let mut files = BTreeMap::new();
    let mut unread = vec![(PathBuf::from("podwright/bin/podwright"), program.to_owned())];
    while let Some((inner, path)) = unread.pop() {
        let path = path.canonicalize().at("read", &path)?;
        if files.insert(inner, path.clone()).is_some() {
            continue;
        }
        let executable = Executable::read(File::open(&path).at("read", &path)?).unwrap_or_default();
        unread.extend(executable.loader.map(|loader| (loader.trim_start_matches('/').into(), loader.into())));
        for name in executable.libraries {
            let found = folders.iter().map(|folder| folder.join(&name)).find(|path| path.exists());
            let found = found.ok_or_else(|| {
                Failure::new(format!("cannot find Podwright's library {name}"), "set `kubernetes.supervisorImage`")
            })?;
            unread.push((Path::new("podwright/lib").join(name), found));
        }
    }
    Ok(files)
}

fn built(tree: Tree) -> Built {
    let to = Destination { workspace: "(supervisor)".to_owned(), dest: "/".to_owned(), below: "", owner: (0, 0) };
    let piece = Piece { tree: Arc::new(tree), to, are_packages: true, has_built_programs: false };
    Built {
        search_paths: vec![("PATH", "/podwright/bin".to_owned()), ("LD_LIBRARY_PATH", "/podwright/lib".to_owned())],
        ..Built::of_files(vec![piece])
    }
}

impl Stage for OwnProgram {
    type Facts = Vec<(PathBuf, Tree)>;
    type Record = Digest;
    type Output = Built;
    const KIND: &'static str = "build";
    const REVISION: u32 = 1;

    async fn observe(&self, key: &mut Key) -> Result<Self::Facts, Failure> {
        let context = Arc::clone(&self.0);
        let scan = move || {
            let scan =
                |(inner, path): (PathBuf, PathBuf)| Ok((inner, Tree::scan(&context.store, &Selection::file(&path))?));
            files(&context.request.program)?.into_iter().map(scan).collect()
        };
        let files: Self::Facts = blocking(scan).await?;
        files
            .iter()
            .for_each(|(inner, tree)| key.add(format!("Podwright's own /{}", inner.display()), tree.digest().0));
        Ok(files)
    }

    async fn lookup(&self, _: StageKey, _: &mut Self::Facts, record: Option<Digest>) -> Result<Lookup<Built>, Failure> {
        let store = self.0.store.clone();
        blocking(move || {
            Ok(record.and_then(|digest| store.get_tree(digest)).map_or(Lookup::Miss, |tree| Lookup::Hit(built(tree))))
        })
        .await
    }

    async fn run(&self, _: StageKey, files: Self::Facts) -> Result<Produced<Built, Digest>, Failure> {
        let store = self.0.store.clone();
        let tree = blocking(move || {
            let folder = store.new_folder()?;
            for (inner, tree) in &files {
                let path = folder.path().join(inner);
                let mut file = fs::create_dir_all(path.parent().unwrap_or(&path))
                    .and_then(|()| File::create(&path))
                    .at("write", &path)?;
                file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o755)).at("write", &path)?;
                tree.entries().iter().try_for_each(|entry| {
                    std::io::copy(&mut entry.open(tree.root())?, &mut file).map(drop).at("write", &path)
                })?;
            }
            store.put_tree(folder)
        });
        let tree = tree.await?;
        let digest = tree.digest();
        Ok(Produced::new(built(tree), Some(digest)))
    }
}
