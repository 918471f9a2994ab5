//! Gives a rank its files. It gets a copy of its workspaces, and shares their packages, which it cannot change.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::folders::copy_contents;

#[derive(Serialize, Deserialize)]
pub(crate) struct RankFiles {
    pub stored: PathBuf,
    pub root: PathBuf,
    #[serde(default)]
    pub packages: Vec<RankPackages>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RankPackages {
    /// A read-only folder.
    pub stored: PathBuf,
    /// An empty folder below the rank's root.
    pub target: PathBuf,
}

impl RankFiles {
    /// Must be called before this process has a second thread.
    pub(super) fn set_up(&self) -> io::Result<()> {
        fs::create_dir(&self.root)?;
        copy_contents(&self.stored, &self.root)?;
        for (number, packages) in self.packages.iter().enumerate() {
            if !rustix::process::geteuid().is_root() {
                link_contents(&packages.stored, &packages.target)?;
                continue;
            }
            // Permissions do not stop root. An overlay keeps its writes private, and so does a copy.
            let scratch = self.root.with_file_name(format!("overlay-{number}"));
            if mount_overlay(&packages.stored, &scratch, &packages.target).is_err() {
                copy_contents(&packages.stored, &packages.target)?;
            }
        }
        Ok(())
    }
}

/// One link for each entry, so that the rank can still add or replace a package for itself.
pub(crate) fn link_contents(from: &Path, to: &Path) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        symlink(entry.path(), to.join(entry.file_name()))?;
    }
    Ok(())
}

/// Only this process and its children see the mount, and it goes when they end.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn mount_overlay(lower: &Path, scratch: &Path, target: &Path) -> io::Result<()> {
    use std::ffi::CString;
    use std::os::fd::AsRawFd;
    use std::ptr::null;

    let check = |result: i32| if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    // SAFETY: the first call takes only flags, and the second only constant strings and nulls, which it allows.
    unsafe {
        check(libc::unshare(libc::CLONE_NEWNS))?;
        check(libc::mount(null(), c"/".as_ptr(), null(), libc::MS_REC | libc::MS_SLAVE, null()))?;
    }
    // Folders are named by descriptor, since a comma or colon in a path would be read as a separator.
    let mut options = Vec::new();
    let mut open_folders = Vec::new();
    for (option, path) in
        [("lowerdir", lower), ("upperdir", &scratch.join("upper")), ("workdir", &scratch.join("work"))]
    {
        fs::create_dir_all(path)?;
        let folder = fs::File::open(path)?;
        options.push(format!("{option}=/proc/self/fd/{}", folder.as_raw_fd()));
        open_folders.push(folder);
    }
    let options = CString::new(options.join(","))?;
    let target = CString::new(target.as_os_str().as_encoded_bytes())?;
    // SAFETY: each pointer is to a string that ends in NUL and outlives the call.
    check(unsafe { libc::mount(c"overlay".as_ptr(), target.as_ptr(), c"overlay".as_ptr(), 0, options.as_ptr().cast()) })
}

#[cfg(not(target_os = "linux"))]
fn mount_overlay(_lower: &Path, _scratch: &Path, _target: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
