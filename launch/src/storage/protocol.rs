//! The messages between a storage's client and its server. Each is postcard, after its length.
//!
//! The server may be of another release, so any change here needs a new [`GREETING`].

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub(super) const GREETING: &[u8] = b"podwright storage 1\n";
pub(super) const CHUNK_BYTES: usize = 256 << 10;
pub(super) const LONGEST_MESSAGE: usize = 16 << 20;
/// Each side says something this often, so that the other can tell work from a dead connection.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(10);

pub(super) type Sha256Sum = [u8; 32];

/// A path's bytes, which need not be text.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RawPath(Vec<u8>);

impl RawPath {
    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }
}

impl From<&Path> for RawPath {
    fn from(path: &Path) -> Self {
        Self(path.as_os_str().as_bytes().to_vec())
    }
}

/// Paths are relative to the storage's root.
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// Has no reply.
    Heartbeat,
    /// Answered by `Entry` for the path itself and for all below it, then `Done`.
    List { path: RawPath },
    /// Answered by `Data`, then `Done`.
    Read { path: RawPath, offset: u64, limit: u64 },
    /// Answered by `Unchanged`; or by `Start`, `Data` and then `Copied` or `Changed`.
    Copy { path: RawPath, whole: Option<Prefix>, partial: Option<Prefix> },
    /// Followed by this many raw bytes. Answered by `Size`.
    Append { path: RawPath, expected_size: u64, length: u32 },
}

/// What the client has of a file, from its start.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Prefix {
    pub length: u64,
    pub sum: Sha256Sum,
}

/// `Missing` or `Failed` may end any answer.
#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Heartbeat,
    Entry(Entry),
    /// Followed by this many raw bytes.
    Data {
        length: u32,
    },
    Start {
        offset: u64,
    },
    Copied {
        sum: Sha256Sum,
        has_grown: bool,
    },
    Unchanged,
    /// What was sent is not what the file holds now.
    Changed,
    Size(u64),
    Done,
    Missing,
    Failed(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// Relative to the listed path, and so empty for that itself.
    pub path: RawPath,
    pub kind: EntryKind,
    pub mode: u32,
    pub modified: SystemTime,
}

impl Entry {
    /// 0 for all but files.
    pub fn size(&self) -> u64 {
        if let EntryKind::File { size } = self.kind { size } else { 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum EntryKind {
    Folder,
    File {
        size: u64,
    },
    Link {
        target: RawPath,
    },
    /// A socket, a pipe or a device.
    Special,
    Unreadable {
        reason: String,
    },
}

pub(super) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let body = postcard::to_stdvec(message).map_err(io::Error::other)?;
    Ok([&(body.len() as u32).to_be_bytes()[..], &body].concat())
}

pub(super) fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(io::Error::other)
}

/// A buffer for a length that the other side has named.
pub(super) fn buffer_for(length: u32) -> io::Result<Vec<u8>> {
    if length as usize > LONGEST_MESSAGE {
        return Err(io::Error::other("a message exceeds the limit of 16 MiB"));
    }
    Ok(vec![0; length as usize])
}

pub(super) fn read_bytes(input: &mut impl Read, length: u32) -> io::Result<Vec<u8>> {
    let mut bytes = buffer_for(length)?;
    input.read_exact(&mut bytes)?;
    Ok(bytes)
}
