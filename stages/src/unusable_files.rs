//! Finds shipped files that cannot work where they are going. All of it feeds warnings, since the job may never use
//! such a file.
//!
//! Names and sizes choose the few files that are opened, and only their first bytes are read.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use podwright_engine::{Entry, Tree};
use podwright_oci::Executable;
use rayon::prelude::*;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use crate::explain::{path_text, some_of};

const LFS_POINTER_START: &[u8] = b"version https://git-lfs.github.com/spec/";
/// A pointer has about 130 bytes, and one more line for each LFS extension.
const LFS_POINTER_SIZES: Range<u64> = 120..256;
/// Linux reads no more of a `#!` line.
const HEAD_SIZE: u64 = 256;

/// Files that work on no machine, because of how they were checked out or saved.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct DamagedFiles {
    lfs_pointers: Vec<String>,
    crlf_scripts: Vec<String>,
}

/// Files that belong to the machine that they were made on.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ForeignFiles {
    virtualenvs: Vec<String>,
    /// Each with the interpreter that it names.
    scripts: Vec<String>,
    /// Each with the platform that it was built for.
    programs: Vec<String>,
}

impl DamagedFiles {
    pub(crate) fn find(tree: &Tree) -> Self {
        let is_script = |entry: &Entry| entry.is_executable() || has_extension(entry, &["sh", "bash"]);
        let is_candidate = |entry: &&Entry| LFS_POINTER_SIZES.contains(&entry.size()) || is_script(entry);
        let candidates: Vec<&Entry> = tree.entries().iter().filter(is_candidate).collect();
        let heads: Vec<Vec<u8>> = candidates.par_iter().with_min_len(64).map(|entry| read_head(tree, entry)).collect();
        let mut damaged = Self::default();
        for (entry, head) in candidates.into_iter().zip(heads) {
            if is_lfs_pointer(&head) {
                damaged.lfs_pointers.push(path_text(&entry.path));
            } else if is_script(entry) && shebang(&head).is_some_and(|line| line.ends_with(b"\r")) {
                damaged.crlf_scripts.push(path_text(&entry.path));
            }
        }
        damaged
    }

    pub(crate) fn warnings(&self, workspace: &str) -> Vec<String> {
        let lfs = warning(workspace, "Git LFS pointers in place of files", &self.lfs_pointers, "run `git lfs pull`");
        let crlf = warning(
            workspace,
            "scripts with Windows line endings, which Linux cannot start",
            &self.crlf_scripts,
            "save them with LF; `eol=lf` in .gitattributes keeps them so",
        );
        lfs.into_iter().chain(crlf).collect()
    }
}

impl ForeignFiles {
    /// `architecture` is the image's, and `home` is the user's folder on this machine.
    pub(crate) fn find(tree: &Tree, architecture: &str, home: Option<&Path>) -> Self {
        let virtualenvs = virtualenvs(tree);
        let mut foreign = Self::default();
        for folder in &virtualenvs {
            let name = if folder.as_os_str().is_empty() { ".".to_owned() } else { path_text(folder) };
            foreign.virtualenvs.push(name + "/");
        }
        for entry in tree.entries().iter().filter(|entry| entry.is_executable() || is_library(entry)) {
            // The warning about the virtualenv covers its files.
            if virtualenvs.iter().any(|folder| entry.path.starts_with(folder)) {
                continue;
            }
            let head = read_head(tree, entry);
            if let Some(interpreter) = interpreter(&head) {
                if is_on_this_machine_only(Path::new(interpreter), home) {
                    foreign.scripts.push(format!("{} ({interpreter})", path_text(&entry.path)));
                }
            } else if let Some(built_for) = built_for(tree, entry, &head)
                && built_for != architecture
                && (built_for, architecture) != ("386", "amd64")
            {
                foreign.programs.push(format!("{} ({built_for})", path_text(&entry.path)));
            }
        }
        foreign
    }

    pub(crate) fn warnings(&self, workspace: &str, platform: &str) -> Vec<String> {
        let virtualenvs = warning(
            workspace,
            "a Python environment that was made for this machine",
            &self.virtualenvs,
            "leave it out with `exclude`; the `python` builder installs packages for the image",
        );
        let scripts = warning(
            workspace,
            "scripts whose `#!` line names a program on this machine",
            &self.scripts,
            "begin them with `#!/usr/bin/env PROGRAM`",
        );
        let programs = warning(
            workspace,
            &format!("programs or libraries that cannot run on {platform}"),
            &self.programs,
            "build them for the image, or leave them out with `exclude`",
        );
        [virtualenvs, scripts, programs].into_iter().flatten().collect()
    }
}

/// `None` if there are no such files.
pub(crate) fn warning(workspace: &str, what: &str, files: &[String], remedy: &str) -> Option<String> {
    if files.is_empty() {
        return None;
    }
    Some(format!("workspace {workspace:?} ships {what}: {}; {remedy}", some_of(files)))
}

/// The folders that are virtualenvs or conda environments.
pub(crate) fn virtualenvs(tree: &Tree) -> Vec<&Path> {
    let is_marker = |entry: &&Entry| {
        let path = entry.path.as_os_str().as_encoded_bytes();
        // Comparing bytes first is much faster than parsing each path.
        ["pyvenv.cfg", "conda-meta"].iter().any(|name| path.ends_with(name.as_bytes()) && entry.path.ends_with(name))
    };
    tree.entries().iter().filter(is_marker).filter_map(|entry| entry.path.parent()).collect()
}

fn has_extension(entry: &Entry, extensions: &[&str]) -> bool {
    let path = entry.path.as_os_str().as_encoded_bytes();
    let Some(dot) = memchr::memrchr(b'.', path) else { return false };
    entry.is_file() && extensions.iter().any(|extension| &path[dot + 1..] == extension.as_bytes())
}

fn is_library(entry: &Entry) -> bool {
    let is_versioned = || entry.path.file_name().and_then(OsStr::to_str).is_some_and(|name| name.contains(".so."));
    let ends_in_digit = entry.path.as_os_str().as_encoded_bytes().last().is_some_and(u8::is_ascii_digit);
    has_extension(entry, &["so", "dylib", "pyd", "dll", "exe"]) || (ends_in_digit && entry.is_file() && is_versioned())
}

fn open(tree: &Tree, entry: &Entry) -> Option<File> {
    // If a pipe has replaced the file, a plain open would wait forever.
    File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(tree.root().join(&entry.path)).ok()
}

/// Empty if the file cannot be read. Whatever copies the file reports that.
fn read_head(tree: &Tree, entry: &Entry) -> Vec<u8> {
    let length = entry.size().min(HEAD_SIZE);
    let mut head = Vec::with_capacity(length as usize);
    if let Some(file) = open(tree, entry) {
        _ = file.take(length).read_to_end(&mut head);
    }
    head
}

fn is_lfs_pointer(head: &[u8]) -> bool {
    head.starts_with(LFS_POINTER_START) && memchr::memmem::find(head, b"\noid sha256:").is_some()
}

/// The first line, after its `#!`.
fn shebang(head: &[u8]) -> Option<&[u8]> {
    head.strip_prefix(b"#!")?.split(|byte| *byte == b'\n').next()
}

fn interpreter(head: &[u8]) -> Option<&str> {
    str::from_utf8(shebang(head)?).ok()?.split_whitespace().next()
}

fn is_on_this_machine_only(interpreter: &Path, home: Option<&Path>) -> bool {
    let is_in_home = home.is_some_and(|home| home.parent().is_some() && interpreter.starts_with(home));
    let prefix = interpreter.parent().and_then(Path::parent).filter(|prefix| prefix.is_absolute());
    let is_in_virtualenv = prefix.is_some_and(|prefix| prefix.join("pyvenv.cfg").exists());
    is_in_home || is_in_virtualenv || interpreter.starts_with("/Users") || interpreter.starts_with("/opt/homebrew")
}

/// An architecture of Linux, or another system. `None` for what is not machine code.
fn built_for(tree: &Tree, entry: &Entry, head: &[u8]) -> Option<&'static str> {
    match head {
        [0x7f, b'E', b'L', b'F', ..] => Some(Executable::read(open(tree, entry)?)?.architecture),
        [0xcf, 0xfa, 0xed, 0xfe, ..] => Some("macOS"),
        // A universal binary. A Java class begins alike, and has a much larger number after that.
        [0xca, 0xfe, 0xba, 0xbe, 0, 0, 0, 1..=8, ..] => Some("macOS"),
        [b'M', b'Z', ..] if has_extension(entry, &["pyd", "dll", "exe"]) => Some("Windows"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_interpreters_of_this_machine_are_named() {
        let is_named = |line: &str, home: &str| {
            is_on_this_machine_only(Path::new(interpreter(line.as_bytes()).unwrap()), Some(Path::new(home)))
        };
        assert!(is_named("#!/home/me/.pyenv/shims/python -u\n", "/home/me"));
        assert!(is_named("#! /opt/homebrew/bin/bash\n", "/home/me"));
        assert!(!is_named("#!/usr/bin/env python3\n", "/home/me"));
        assert!(!is_named("#!/home/jovyan/bin/python\n", "/home/me"));
        assert!(!is_named("#!/bin/sh\n", "/"));
    }

    #[test]
    fn text_about_lfs_is_not_a_pointer() {
        assert!(is_lfs_pointer(b"version https://git-lfs.github.com/spec/v1\r\noid sha256:4d7a\r\nsize 12\r\n"));
        assert!(!is_lfs_pointer(b"version https://git-lfs.github.com/spec/v1 is how a pointer begins"));
    }
}
