//! Applies updates to the rank's files. Each step happens whole or not at all, so the list of changes is always true.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::mounts::Mounts;
use crate::dev::code::{ImagePath, Item, ItemKind};
use crate::dev::protocol::{Rejection, RejectionReason};
use crate::folders::copy_contents;
use crate::record::now;

const DRAFT_PREFIX: &str = ".podwright-";
/// On this machine, what is directly in such a folder may be a link to packages that all ranks share.
const PACKAGES_FOLDER: &str = ".python";

pub(super) struct Workspaces {
    root: PathBuf,
    mounts: Mounts,
    changes: BTreeMap<ImagePath, Option<Item>>,
    incoming: Option<IncomingFile>,
    rejection: Option<Rejection>,
    /// Seconds since 1970. Python trusts a .pyc if its source has the same size and second, so no two updates share one.
    python_mtime: Option<u64>,
    last_python_mtime: u64,
}

struct IncomingFile {
    path: ImagePath,
    item: Item,
    target: PathBuf,
    draft: NamedTempFile,
    hasher: Sha256,
}

impl Workspaces {
    pub(super) fn new(root: &Path, copies: &[OsString]) -> io::Result<Self> {
        Ok(Self {
            root: root.to_owned(),
            mounts: if root == "/" { Mounts::read(copies)? } else { Mounts::default() },
            changes: BTreeMap::new(),
            incoming: None,
            rejection: None,
            python_mtime: None,
            last_python_mtime: now() / 1000,
        })
    }

    pub(super) fn changes(&self) -> Vec<(ImagePath, Option<Item>)> {
        self.changes.clone().into_iter().collect()
    }

    pub(super) fn abandon_update(&mut self) {
        self.incoming = None;
        self.commit();
    }

    pub(super) fn commit(&mut self) -> Option<Rejection> {
        self.last_python_mtime = self.python_mtime.take().unwrap_or(self.last_python_mtime);
        self.rejection.take()
    }

    pub(super) fn remove(&mut self, path: ImagePath, was_folder: bool) {
        let result = self.target(&path).and_then(|target| target.map_or(Ok(()), |target| remove(&target, was_folder)));
        self.record(path, None, result);
    }

    pub(super) fn put(&mut self, path: ImagePath, item: Item) {
        let target = match self.target(&path) {
            Ok(Some(target)) => target,
            skipped_or_failed => return self.record(path, Some(item), skipped_or_failed.map(drop)),
        };
        let result = match &item.kind {
            ItemKind::Folder => self.put_folder(&target, &item),
            ItemKind::Link { target: link } => self.put_link(&target, OsStr::from_bytes(link), &item),
            ItemKind::File { .. } => match parent_folder(&target).and_then(|folder| drafts().tempfile_in(folder)) {
                Ok(draft) => {
                    self.incoming = Some(IncomingFile { path, item, target, draft, hasher: Sha256::new() });
                    return;
                }
                Err(error) => Err(error),
            },
        };
        self.record(path, Some(item), result);
    }

    pub(super) fn write(&mut self, data: &[u8]) {
        let Some(mut file) = self.incoming.take() else { return };
        file.hasher.update(data);
        match file.draft.as_file_mut().write_all(data) {
            Ok(()) => self.incoming = Some(file),
            Err(error) => self.record(file.path, None, Err(error)),
        }
    }

    pub(super) fn end_file(&mut self) {
        let Some(IncomingFile { path, item, target, draft, hasher }) = self.incoming.take() else { return };
        let ItemKind::File { executable, sha256, .. } = item.kind else { return };
        if hasher.finalize()[..] != sha256 {
            self.rejection.get_or_insert(Rejection { path, reason: RejectionReason::Outdated });
            return;
        }
        let result = self.finish_draft(&draft, &target, executable).and_then(|()| self.replace(draft, &target, &item));
        self.record(path, Some(item), result);
    }

    fn record(&mut self, path: ImagePath, item: Option<Item>, result: io::Result<()>) {
        let Err(error) = result else {
            self.changes.insert(path, item);
            return;
        };
        let reason = match error.kind() {
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => RejectionReason::NotWritable,
            _ => RejectionReason::Other(error.to_string()),
        };
        self.rejection.get_or_insert(Rejection { path, reason });
    }

    /// `None` for a path on a volume, or behind a link that the job has put in a folder's place.
    fn target(&self, path: &ImagePath) -> io::Result<Option<PathBuf>> {
        let mut target = self.root.clone();
        for part in path.as_path().components() {
            if !matches!(part, Component::Normal(_)) {
                return Err(ErrorKind::InvalidFilename.into());
            }
            if target != self.root && target.is_symlink() {
                if !target.parent().is_some_and(|folder| folder.ends_with(PACKAGES_FOLDER)) {
                    return Ok(None);
                }
                replace_link_with_copy(&target)?;
            }
            target.push(part);
        }
        Ok(Some(target).filter(|target| !self.mounts.is_on_a_volume(target)))
    }

    fn put_folder(&self, target: &Path, item: &Item) -> io::Result<()> {
        match target.symlink_metadata() {
            Ok(present) if present.is_dir() => return Ok(()),
            Ok(_) => fs::remove_file(target)?,
            Err(_) => {}
        }
        fs::create_dir_all(target)?;
        fs::set_permissions(target, Permissions::from_mode(0o755))?;
        self.give_to_owner(target, item);
        Ok(())
    }

    fn put_link(&self, target: &Path, link: &OsStr, item: &Item) -> io::Result<()> {
        self.replace(drafts().make_in(parent_folder(target)?, |draft| symlink(link, draft))?, target, item)
    }

    fn finish_draft(&mut self, draft: &NamedTempFile, target: &Path, executable: bool) -> io::Result<()> {
        if target.extension().is_some_and(|extension| extension == "py") {
            let seconds = *self.python_mtime.get_or_insert((now() / 1000).max(self.last_python_mtime + 1));
            draft.as_file().set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))?;
        }
        draft.as_file().set_permissions(Permissions::from_mode(if executable { 0o755 } else { 0o644 }))
    }

    fn replace<F>(&self, draft: NamedTempFile<F>, target: &Path, item: &Item) -> io::Result<()> {
        self.give_to_owner(draft.path(), item);
        if target.symlink_metadata().is_ok_and(|present| present.is_dir()) {
            fs::remove_dir_all(target)?;
        }
        draft.persist(target).map(drop).map_err(|failed| failed.error)
    }

    /// Only root can, and only in an image do files have another owner than the rank's user.
    fn give_to_owner(&self, path: &Path, item: &Item) {
        if self.root == Path::new("/") {
            _ = lchown(path, Some(item.owner.0), Some(item.owner.1));
        }
    }
}

fn drafts() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(DRAFT_PREFIX);
    builder
}

/// Makes it if the job has removed it.
fn parent_folder(target: &Path) -> io::Result<&Path> {
    let folder = target.parent().unwrap_or(target);
    fs::create_dir_all(folder)?;
    Ok(folder)
}

fn replace_link_with_copy(link: &Path) -> io::Result<()> {
    let draft = drafts().tempdir_in(parent_folder(link)?)?;
    copy_contents(link, draft.path())?;
    fs::set_permissions(draft.path(), Permissions::from_mode(0o755))?;
    fs::remove_file(link)?;
    fs::rename(draft.keep(), link)
}

/// A folder stays if it holds files that the job wrote. Python's cache does not count: the folder would still import.
fn remove(target: &Path, was_folder: bool) -> io::Result<()> {
    let result = match target.symlink_metadata() {
        Ok(present) if present.is_dir() && was_folder => {
            _ = fs::remove_dir_all(target.join("__pycache__"));
            fs::remove_dir(target)
        }
        Ok(present) if present.is_dir() || (was_folder && present.is_file()) => Ok(()),
        Ok(_) => fs::remove_file(target),
        Err(error) => Err(error),
    };
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(()),
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send(workspaces: &mut Workspaces, path: &str, announced: &str, sent: &str) -> Option<Rejection> {
        let kind = ItemKind::File { executable: false, size: 0, sha256: Sha256::digest(announced).into() };
        workspaces.put(ImagePath::new(Path::new(path)), Item { kind, owner: (0, 0), hides_base_file: false });
        workspaces.write(sent.as_bytes());
        workspaces.end_file();
        workspaces.commit()
    }

    #[test]
    fn other_contents_than_were_announced_change_nothing() {
        let root = tempfile::tempdir().unwrap();
        let mut workspaces = Workspaces::new(root.path(), &[]).unwrap();
        assert!(send(&mut workspaces, "ws/a", "one", "one").is_none());
        let before = workspaces.changes();
        let rejection = send(&mut workspaces, "ws/a", "two", "tw").unwrap();
        assert!(matches!(rejection.reason, RejectionReason::Outdated));
        assert_eq!(fs::read_to_string(root.path().join("ws/a")).unwrap(), "one");
        assert_eq!((workspaces.changes(), root.path().join("ws").read_dir().unwrap().count()), (before, 1));
    }

    #[test]
    fn two_versions_of_a_python_file_never_share_a_second() {
        let root = tempfile::tempdir().unwrap();
        let mut workspaces = Workspaces::new(root.path(), &[]).unwrap();
        let mtimes = ["x = 1", "x = 2"].map(|text| {
            send(&mut workspaces, "a.py", text, text);
            root.path().join("a.py").metadata().unwrap().modified().unwrap()
        });
        assert!(mtimes[1] >= mtimes[0] + Duration::from_secs(1));
    }

    #[test]
    fn nothing_is_written_outside_the_root_or_into_shared_packages() {
        let folder = tempfile::tempdir().unwrap();
        let (root, shared) = (folder.path().join("root"), folder.path().join("shared"));
        fs::create_dir_all(root.join(".python")).unwrap();
        fs::create_dir(&shared).unwrap();
        fs::write(shared.join("old.py"), "old").unwrap();
        symlink(&shared, root.join(".python/package")).unwrap();
        symlink(&shared, root.join("made-by-the-job")).unwrap();
        let mut workspaces = Workspaces::new(&root, &[]).unwrap();

        assert!(send(&mut workspaces, "../shared/new.py", "new", "new").is_some());
        assert!(send(&mut workspaces, "made-by-the-job/new.py", "new", "new").is_none());
        assert!(send(&mut workspaces, ".python/package/new.py", "new", "new").is_none());
        assert_eq!(shared.read_dir().unwrap().count(), 1);
        assert_eq!(root.join(".python/package").read_dir().unwrap().count(), 2);
    }
}
