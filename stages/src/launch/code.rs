//! Gets back the workspaces that a run had: from the layers that Podwright added to its images, from its stored files, or
//! from the cluster that they were sent to.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;

use futures::TryStreamExt;
use podwright_engine::{At, Failure, Folder, blocking};
use podwright_launch::{
    Backend, BundleStore, ContainerEngine, Destination, Download, Files, Payload, Run, StateFolder, Storage, StoredCode,
};
use podwright_oci::{BaseName, Documents, Image, Platform, Remote, Repository, decompress, select_image};
use serde_json::Value;
use tar::EntryType;
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::builders::AGENT_FOLDER;
use crate::explain::Explain;
use crate::image::{HISTORY_MARK, with_progress};
use crate::request::Request;
use crate::session::Session;

/// Laid out as an image's root. If the ranks' code differs, each kind is in a folder named after its first rank.
pub async fn unpack_code(request: &Request, backend: &dyn Backend, run: &Run) -> Result<Folder, Failure> {
    let session = Session::open(request)?;
    let gang = run.gang();
    let mut ranks: Vec<usize> = Vec::new();
    for rank in gang.first_rank_of_each_shape() {
        if ranks.iter().all(|earlier| gang.shape(*earlier).payload != gang.shape(rank).payload) {
            ranks.push(rank);
        }
    }
    let folder = session.store.new_folder()?;
    for &rank in &ranks {
        let root = if ranks.len() > 1 { folder.path().join(gang.label(rank)) } else { folder.path().to_owned() };
        if let Some(store) = backend.bundles() {
            unpack_sent(&session, request, store, gang.shape(rank).payload.bundle_id(), root).await?;
            continue;
        }
        match (&gang.shape(rank).payload, &gang.engine) {
            (Payload::Files(files), _) => copy_stored(StateFolder::new(request.state_dir.clone()), files, root).await?,
            (Payload::Image { name, .. }, Some(program)) => {
                unpack_loaded(&session, &ContainerEngine { program: program.clone() }, name, root).await?;
            }
            (Payload::Image { name, .. }, None) => unpack_pushed(&session, request, name, root).await?,
        }
    }
    if fs::read_dir(folder.path()).at("read", folder.path())?.next().is_none() {
        return Err(Failure::new(format!("run {} has no workspaces", run.name), "its code is in its base image"));
    }
    Ok(folder)
}

/// Where Podwright pushed the run's images. An image with nothing added is in someone else's repository.
pub(crate) async fn repository_of(session: &Session, run: &Run) -> Result<Repository, Failure> {
    let supervisor = run.plan.supervisor_image.iter().filter(|image| image.architecture.is_some());
    if let Some(Ok(BaseName::Registry(reference))) = supervisor.map(|image| image.name.parse()).next() {
        return Ok(reference.repository);
    }
    for name in run.gang().shapes.iter().filter_map(|shape| shape.payload.image()) {
        let (remote, image) = fetch(session, name).await?;
        if !workspace_layers(image.config()).is_empty() {
            return Ok(remote.repository().clone());
        }
    }
    Err(Failure::misuse(
        "a pod with Podwright in it must read the storage, and there is no registry for its image",
        "pass --registry, or set `kubernetes.supervisorImage`",
    ))
}

/// The positions of the layers that hold workspaces. Podwright's own have names in parentheses.
fn workspace_layers(config: &[u8]) -> Vec<usize> {
    let config: Value = serde_json::from_slice(config).unwrap_or_default();
    let history = config["history"].as_array().into_iter().flatten().filter(|entry| entry["empty_layer"] != true);
    let mut positions = Vec::new();
    for (position, entry) in history.enumerate() {
        match entry["created_by"].as_str().and_then(|line| line.strip_prefix(HISTORY_MARK)) {
            Some(workspace) if workspace.starts_with('(') => {}
            Some(_) => positions.push(position),
            // All below this belongs to the base.
            None => positions.clear(),
        }
    }
    positions
}

async fn fetch(session: &Session, name: &str) -> Result<(Remote, Image), Failure> {
    let unknown = || {
        Failure::new(
            format!("the run's record names the image {name:?}, which has no digest"),
            "pull that image to see its code",
        )
    };
    let (repository, digest) = name.split_once('@').ok_or_else(unknown)?;
    let remote = session.client.for_pull(&repository.parse().map_err(|_| unknown())?);
    let manifest = remote.manifest(digest.parse().map_err(|_| unknown())?).await.explained()?;
    let image = select_image(&remote, manifest, None, &Platform::of_this_machine()).await.explained()?;
    Ok((remote, image))
}

async fn unpack_pushed(session: &Session, request: &Request, name: &str, root: PathBuf) -> Result<(), Failure> {
    let (remote, image) = fetch(session, name).await?;
    for layer in workspace_layers(image.config()).into_iter().filter_map(|position| image.layers().get(position)) {
        let blob = with_progress(&*request.reporter, "the run's layers".to_owned(), layer.size, remote.blob(layer));
        let reader = SyncIoBridge::new(StreamReader::new(blob.map_err(io::Error::other)));
        let (root, name) = (root.clone(), PathBuf::from(name));
        blocking(move || unpack_layer(reader, &root).at("unpack", &name)).await?;
    }
    Ok(())
}

async fn unpack_loaded(session: &Session, engine: &ContainerEngine, name: &str, root: PathBuf) -> Result<(), Failure> {
    let folder = session.store.new_folder()?;
    let archive = folder.path().join("image.tar");
    engine.run(&["save", "--output", &archive.to_string_lossy(), name]).await.explained()?;
    let unpack = move || -> io::Result<()> {
        let listing: Value = serde_json::from_reader(io::BufReader::new(member(&archive, &"manifest.json".into())?))?;
        let mut config = Vec::new();
        member(&archive, &listing[0]["Config"])?.read_to_end(&mut config)?;
        for position in workspace_layers(&config) {
            unpack_layer(member(&archive, &listing[0]["Layers"][position])?, &root)?;
        }
        Ok(())
    };
    let name = PathBuf::from(name);
    blocking(move || unpack().at("unpack", &name)).await
}

async fn unpack_sent(
    session: &Session,
    request: &Request,
    store: &dyn BundleStore,
    id: &str,
    root: PathBuf,
) -> Result<(), Failure> {
    let StoredCode { mut storage, own_layers, shared_files } =
        store.stored_code(id).await.explained()?.ok_or_else(code_is_gone)?;
    if let Some(source) = shared_files {
        copy_sent(request, &mut storage, &source, &root, Path::new("")).await?;
    }
    let scratch = session.store.new_folder()?;
    for source in own_layers {
        copy_sent(request, &mut storage, &source, scratch.path(), Path::new("layer")).await?;
        let (layer, root) = (scratch.path().join("layer"), root.clone());
        blocking(move || File::open(layer).and_then(|layer| unpack_layer(layer, &root)).at("unpack", &source)).await?;
    }
    // A bundle does not say which layers hold the agent of `dev`.
    let agent = root.join(AGENT_FOLDER.trim_start_matches('/'));
    if fs::remove_dir_all(&agent).is_ok() {
        _ = agent.parent().map(fs::remove_dir);
    }
    Ok(())
}

fn code_is_gone() -> Failure {
    Failure::new("the run's code is gone from the cluster", "")
}

async fn copy_sent(
    request: &Request,
    storage: &mut Storage,
    source: &Path,
    folder: &Path,
    target: &Path,
) -> Result<(), Failure> {
    let entries = storage.list(source).await.explained()?.ok_or_else(code_is_gone)?;
    let destination = &Destination::create(folder).at("create", folder)?;
    let warn = &|message| request.reporter.warn(message);
    let download = Download { source, entries: &entries, destination, target, progress: &AtomicU64::new(0), warn };
    match download.run(storage).await.explained()?.failures.first() {
        Some(failure) => Err(Failure::new(format!("cannot copy the run's code: {failure}"), "run the command again")),
        None => Ok(()),
    }
}

/// A file in the archive that an engine saves.
fn member(archive: &Path, name: &Value) -> io::Result<io::Take<File>> {
    for entry in tar::Archive::new(File::open(archive)?).entries_with_seek()? {
        let entry = entry?;
        if name.as_str().is_some_and(|name| *entry.path_bytes() == *name.as_bytes()) {
            let mut file = File::open(archive)?;
            file.seek(SeekFrom::Start(entry.raw_file_position()))?;
            return Ok(file.take(entry.size()));
        }
    }
    Err(io::Error::other(format!("its archive has no {name}")))
}

fn unpack_layer(layer: impl Read, root: &Path) -> io::Result<()> {
    let destination = Destination::create(root)?;
    let mut archive = tar::Archive::new(decompress(layer)?);
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        match entry.header().entry_type() {
            EntryType::Directory => destination.add_folder(&path)?,
            EntryType::Symlink => destination.add_link(&path, &target)?,
            EntryType::Link => destination.add_hard_link(&path, &target)?,
            EntryType::Regular => destination.add_file(&path, entry.header().mode()?, &mut entry)?,
            _ => {}
        }
    }
    // The blob's digest is checked only at its very end.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
}

async fn copy_stored(state: StateFolder, files: &Files, root: PathBuf) -> Result<(), Failure> {
    let files = files.clone();
    blocking(move || {
        let destination = Destination::create(&root).at("create", &root)?;
        let packages = files.packages.iter().map(|packages| (&packages.id, packages.path.as_str()));
        for (id, path) in [(&files.copied, "")].into_iter().chain(packages) {
            let stored = state.files_folder(id);
            copy_folder(&stored, Path::new(path), &destination).at("copy", &stored)?;
        }
        Ok(())
    })
    .await
}

fn copy_folder(from: &Path, to: &Path, destination: &Destination) -> io::Result<()> {
    destination.add_folder(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (metadata, path) = (entry.metadata()?, to.join(entry.file_name()));
        if metadata.is_dir() {
            copy_folder(&entry.path(), &path, destination)?;
        } else if metadata.is_symlink() {
            destination.add_link(&path, &fs::read_link(entry.path())?)?;
        } else {
            destination.add_file(&path, metadata.permissions().mode() | 0o200, &mut File::open(entry.path())?)?;
        }
    }
    Ok(())
}
