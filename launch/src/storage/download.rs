//! Copies from a storage. A file gets its name only once its digest has matched, and what an earlier try left is kept
//! only if the storage's file still begins with it.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};

use super::Storage;
use super::connection::{Connection, broken, out_of_turn};
use super::destination::{Destination, Place, set_mode};
use super::protocol::{CHUNK_BYTES, Entry, EntryKind, Prefix, Reply, Request};
use crate::error::Error;

/// Without requests sent ahead, each small file would cost a round trip.
const REQUESTS_AHEAD: usize = 64;
const TRIES_FOR_A_CHANGING_FILE: u32 = 3;
const GIVE_UP_WITHOUT_PROGRESS: Duration = Duration::from_secs(120);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub struct Download<'a> {
    /// The path that was listed, and the listing.
    pub source: &'a Path,
    pub entries: &'a [Entry],
    pub destination: &'a Destination,
    /// Where `source` lands in the destination.
    pub target: &'a Path,
    /// Counts up to the sum of the files' sizes.
    pub progress: &'a AtomicU64,
    pub warn: &'a (dyn Fn(String) + Sync),
}

#[derive(Debug, Default)]
pub struct Downloaded {
    /// Those that were up to date too.
    pub files: usize,
    pub unchanged_files: usize,
    /// Those that took the place of a file with other contents.
    pub replaced_files: usize,
    pub received_bytes: u64,
    /// What could not be copied, each with its reason.
    pub failures: Vec<String>,
}

struct Wanted<'a> {
    entry: &'a Entry,
    size: u64,
    tries: u32,
    /// Its share of the progress so far.
    counted: u64,
}

/// A file whose request has been sent.
struct Asked {
    place: Place,
    partial: Option<Hashed>,
}

struct Hashed {
    length: u64,
    hasher: Sha256,
}

enum Outcome {
    Copied { has_grown: bool, has_replaced: bool },
    Unchanged,
    Changed,
    Missing,
    Failed(String),
}

/// `Path::join` would end the path in a slash for an empty `rest`.
fn join(path: &Path, rest: &Path) -> PathBuf {
    if rest.as_os_str().is_empty() { path.to_owned() } else { path.join(rest) }
}

impl Hashed {
    /// `None` if there is no such file, or it cannot be read.
    async fn of(file: Option<File>) -> Option<Self> {
        let mut file = file?;
        let read = move || {
            let mut hashed = Self { length: 0, hasher: Sha256::new() };
            let mut buffer = vec![0; CHUNK_BYTES];
            loop {
                let count = file.read(&mut buffer).ok()?;
                if count == 0 {
                    return Some(hashed);
                }
                hashed.hasher.update(&buffer[..count]);
                hashed.length += count as u64;
            }
        };
        tokio::task::spawn_blocking(read).await.ok()?
    }

    fn prefix(&self) -> Prefix {
        Prefix { length: self.length, sum: self.hasher.clone().finalize().into() }
    }
}

impl Download<'_> {
    /// Goes on past a file that cannot be copied, and past a broken connection.
    pub async fn run(&self, storage: &mut Storage) -> Result<Downloaded, Error> {
        let mut result = Downloaded::default();
        let mut queue = self.add_all_but_files(&mut result);
        let mut progressed_at = Instant::now();
        while !queue.is_empty() {
            let before = (result.received_bytes, queue.len());
            let Err(error) = self.copy_files(storage, &mut queue, &mut result).await else { break };
            if before != (result.received_bytes, queue.len()) {
                progressed_at = Instant::now();
                if error.is_transient() {
                    (self.warn)(format!("{error}; resuming the copy"));
                }
            }
            if !error.is_transient() || progressed_at.elapsed() > GIVE_UP_WITHOUT_PROGRESS {
                return Err(error);
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
        Ok(result)
    }

    fn target_of(&self, entry: &Entry) -> PathBuf {
        join(self.target, entry.path.as_path())
    }

    fn add_all_but_files(&self, result: &mut Downloaded) -> VecDeque<Wanted<'_>> {
        let mut files = VecDeque::new();
        for entry in self.entries {
            let path = self.target_of(entry);
            let added = match &entry.kind {
                EntryKind::File { size } => {
                    files.push_back(Wanted { entry, size: *size, tries: 0, counted: 0 });
                    continue;
                }
                EntryKind::Special => {
                    (self.warn)(format!("{path:?} is left out: it is a socket, a pipe or a device"));
                    continue;
                }
                EntryKind::Folder => self.destination.add_folder(&path),
                EntryKind::Link { target } => self.destination.add_link(&path, target.as_path()),
                EntryKind::Unreadable { reason } => Err(io::Error::other(reason.as_str())),
            };
            if let Err(error) = added {
                result.failures.push(format!("{path:?}: {error}"));
            }
        }
        files
    }

    /// Takes each file off the queue once it is settled.
    async fn copy_files(
        &self,
        storage: &mut Storage,
        queue: &mut VecDeque<Wanted<'_>>,
        result: &mut Downloaded,
    ) -> Result<(), Error> {
        let mut connection = storage.connection().await?;
        // For the first files of the queue.
        let mut asked = VecDeque::new();
        loop {
            for wanted in queue.iter().take(REQUESTS_AHEAD).skip(asked.len()) {
                asked.push_back(match self.destination.place(&self.target_of(wanted.entry)) {
                    Ok(place) => Ok(self.ask(&connection, wanted, place).await?),
                    Err(error) => Err(error),
                });
            }
            let (Some(next), Some(wanted)) = (asked.pop_front(), queue.front_mut()) else { break };
            let outcome = match next {
                Ok(next) => self.receive(&mut connection, wanted, next, result).await?,
                Err(error) => Outcome::Failed(error.to_string()),
            };
            if let Some(again) = queue.pop_front().and_then(|wanted| self.settle(wanted, outcome, result)) {
                queue.push_back(again);
            }
        }
        storage.idle = Some(connection);
        Ok(())
    }

    /// Returns the file if it is to be tried again.
    fn settle<'a>(&self, mut wanted: Wanted<'a>, outcome: Outcome, result: &mut Downloaded) -> Option<Wanted<'a>> {
        let path = self.target_of(wanted.entry);
        wanted.tries += 1;
        match outcome {
            Outcome::Changed if wanted.tries < TRIES_FOR_A_CHANGING_FILE => return Some(wanted),
            Outcome::Changed => result.failures.push(format!("{path:?}: it keeps changing")),
            Outcome::Failed(reason) => result.failures.push(format!("{path:?}: {reason}")),
            Outcome::Missing => (self.warn)(format!("{path:?} was removed before it could be copied")),
            Outcome::Unchanged => {
                result.files += 1;
                result.unchanged_files += 1;
            }
            Outcome::Copied { has_grown, has_replaced } => {
                result.files += 1;
                if has_replaced {
                    result.replaced_files += 1;
                }
                if has_grown {
                    (self.warn)(format!("{path:?} is still being written, so the copy holds only its start"));
                }
            }
        }
        self.show_progress(&mut wanted, u64::MAX);
        None
    }

    fn show_progress(&self, wanted: &mut Wanted, position: u64) {
        let position = position.clamp(wanted.counted, wanted.size);
        self.progress.fetch_add(position - wanted.counted, Ordering::Relaxed);
        wanted.counted = position;
    }

    async fn ask(&self, connection: &Connection, wanted: &Wanted<'_>, place: Place) -> Result<Asked, Error> {
        let same_size = place.existing().filter(|file| file.metadata().is_ok_and(|it| it.len() == wanted.size));
        let whole = Hashed::of(same_size).await;
        let partial = Hashed::of(place.existing_partial()).await;
        let request = Request::Copy {
            path: join(self.source, wanted.entry.path.as_path()).as_path().into(),
            whole: whole.as_ref().map(Hashed::prefix),
            partial: partial.as_ref().map(Hashed::prefix),
        };
        connection.send(&request, &[])?;
        Ok(Asked { place, partial })
    }

    async fn receive(
        &self,
        connection: &mut Connection,
        wanted: &mut Wanted<'_>,
        Asked { place, partial }: Asked,
        result: &mut Downloaded,
    ) -> Result<Outcome, Error> {
        let mut received = match connection.reply().await? {
            Reply::Start { offset: 0 } => Hashed { length: 0, hasher: Sha256::new() },
            Reply::Start { offset } => partial.filter(|partial| partial.length == offset).ok_or_else(out_of_turn)?,
            Reply::Unchanged => {
                place.remove_partial();
                return Ok(Outcome::Unchanged);
            }
            last => return unfinished(last, &place),
        };
        let path = self.target_of(wanted.entry);
        let cannot_write = |error: io::Error| {
            Error::new(format!("cannot write {path:?}: {error}"), "check the folder's permissions and free space")
        };
        let mut file = place.open_partial().map_err(cannot_write)?;
        if file.metadata().map_err(cannot_write)?.len() < received.length {
            return Err(broken("another download has taken a part of the copy"));
        }
        file.set_len(received.length).and_then(|()| file.seek(SeekFrom::End(0))).map_err(cannot_write)?;
        loop {
            self.show_progress(wanted, received.length);
            match connection.reply().await? {
                Reply::Data { length } => {
                    let bytes = connection.bytes(length).await?;
                    file.write_all(&bytes).map_err(cannot_write)?;
                    received.hasher.update(&bytes);
                    received.length += u64::from(length);
                    result.received_bytes += u64::from(length);
                }
                Reply::Copied { sum, has_grown } if sum == received.prefix().sum => {
                    // Some file systems keep no modes or times.
                    _ = file.set_modified(wanted.entry.modified);
                    _ = set_mode(&file, wanted.entry.mode);
                    let has_replaced = place.existing().is_some();
                    return Ok(match place.finish() {
                        Ok(()) => Outcome::Copied { has_grown, has_replaced },
                        Err(error) => Outcome::Failed(error.to_string()),
                    });
                }
                last => return unfinished(last, &place),
            }
        }
    }
}

fn unfinished(last: Reply, place: &Place) -> Result<Outcome, Error> {
    let outcome = match last {
        Reply::Changed | Reply::Copied { .. } => Outcome::Changed,
        Reply::Missing => Outcome::Missing,
        Reply::Failed(reason) => return Ok(Outcome::Failed(reason)),
        _ => return Err(out_of_turn()),
    };
    place.remove_partial();
    Ok(outcome)
}
