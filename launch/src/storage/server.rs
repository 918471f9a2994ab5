//! Answers a storage's client from a folder. No path or link leads it out of that folder.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant, SystemTime};

use sha2::{Digest, Sha256};

use super::protocol::{
    CHUNK_BYTES, Entry, EntryKind, GREETING, HEARTBEAT, Prefix, RawPath, Reply, Request, decode, encode, read_bytes,
};

/// A write within this time of the last one may leave a file's times as they were.
const CLOCK_TICK: Duration = Duration::from_secs(2);
/// No later time can be printed.
const UNTIL_YEAR_9999: Duration = Duration::from_secs(253_370_764_800);

struct Server<W: Write> {
    root: PathBuf,
    output: BufWriter<W>,
    last_flush: Instant,
}

/// A request with the raw bytes that follow it.
struct Received {
    request: Request,
    bytes: Vec<u8>,
}

/// Returns when the input ends. `on_message` hears of each sign that the client is there.
pub(super) fn serve(
    root: &Path,
    mut input: impl Read + Send + 'static,
    output: impl Write,
    on_message: impl Fn() + Send + 'static,
) -> io::Result<()> {
    let (sender, requests) = mpsc::channel();
    // Heartbeats must be heard while a long answer is being sent.
    std::thread::Builder::new().spawn(move || {
        while let Ok(received) = receive(&mut input) {
            on_message();
            if !matches!(received.request, Request::Heartbeat) && sender.send(received).is_err() {
                break;
            }
        }
    })?;
    let output = BufWriter::with_capacity(2 * CHUNK_BYTES, output);
    let mut server = Server { root: root.to_owned(), output, last_flush: Instant::now() };
    server.output.write_all(GREETING)?;
    server.output.flush()?;
    for received in requests {
        let reply = server.answer(received).unwrap_or_else(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Reply::Missing,
            _ => Reply::Failed(error.to_string()),
        });
        server.send(&reply)?;
        server.output.flush()?;
    }
    Ok(())
}

fn receive(input: &mut impl Read) -> io::Result<Received> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let request = decode(&read_bytes(input, u32::from_be_bytes(length))?)?;
    let bytes = if let Request::Append { length, .. } = request { read_bytes(input, length)? } else { Vec::new() };
    Ok(Received { request, bytes })
}

/// Whether the file is sure not to have been written to since `before` was read, at `began`.
fn is_untouched(before: &Metadata, after: &Metadata, began: SystemTime) -> bool {
    let stamp = |it: &Metadata| (it.len(), it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec());
    let changed_at = SystemTime::UNIX_EPOCH + Duration::from_secs(before.ctime().max(0) as u64);
    stamp(before) == stamp(after) && changed_at + CLOCK_TICK < began
}

fn entry_of(path: &Path, relative: &Path) -> io::Result<Entry> {
    let metadata = fs::symlink_metadata(path)?;
    let kind = if metadata.is_dir() {
        EntryKind::Folder
    } else if metadata.is_file() {
        EntryKind::File { size: metadata.len() }
    } else if metadata.is_symlink() {
        EntryKind::Link { target: fs::read_link(path)?.as_path().into() }
    } else {
        EntryKind::Special
    };
    let modified = metadata.modified()?.clamp(SystemTime::UNIX_EPOCH, SystemTime::UNIX_EPOCH + UNTIL_YEAR_9999);
    Ok(Entry { path: relative.into(), kind, mode: metadata.mode() & 0o777, modified })
}

impl<W: Write> Server<W> {
    /// Returns the answer's last reply.
    fn answer(&mut self, Received { request, bytes }: Received) -> io::Result<Reply> {
        match request {
            Request::Heartbeat => Ok(Reply::Heartbeat),
            Request::List { path } => self.list(&self.resolve(path.as_path())?),
            Request::Read { path, offset, limit } => {
                let mut file = self.open(&path)?;
                file.seek(SeekFrom::Start(offset))?;
                self.send_data(file.take(limit), |_| {})?;
                Ok(Reply::Done)
            }
            Request::Copy { path, whole, partial } => self.copy(&self.open(&path)?, whole, partial),
            Request::Append { path, expected_size, .. } => self.append(path.as_path(), expected_size, &bytes),
        }
    }

    fn send(&mut self, reply: &Reply) -> io::Result<()> {
        self.output.write_all(&encode(reply)?)?;
        self.keep_alive()
    }

    fn keep_alive(&mut self) -> io::Result<()> {
        if self.last_flush.elapsed() > HEARTBEAT {
            self.last_flush = Instant::now();
            self.output.write_all(&encode(&Reply::Heartbeat)?)?;
            self.output.flush()?;
        }
        Ok(())
    }

    /// Follows links, as long as they stay in the storage.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let resolved = self.root.join(path).canonicalize()?;
        if !resolved.starts_with(self.root.canonicalize()?) {
            return Err(io::Error::other("it leads out of the storage"));
        }
        Ok(resolved)
    }

    fn open(&self, path: &RawPath) -> io::Result<File> {
        // Opening a pipe would otherwise wait for its writer.
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = File::options().read(true).custom_flags(flags).open(self.resolve(path.as_path())?)?;
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a file")) }
    }

    /// A folder comes before what it holds, and that is in the order of names.
    fn list(&mut self, top: &Path) -> io::Result<Reply> {
        let mut unlisted = vec![PathBuf::new()];
        while let Some(relative) = unlisted.pop() {
            let path: PathBuf = top.components().chain(relative.components()).collect();
            let listed = entry_of(&path, &relative).and_then(|entry| {
                if entry.kind == EntryKind::Folder {
                    let mut names = Vec::new();
                    for child in fs::read_dir(&path)? {
                        names.push(child?.file_name());
                    }
                    names.sort();
                    unlisted.extend(names.iter().rev().map(|name| relative.join(name)));
                }
                Ok(entry)
            });
            match listed {
                Ok(entry) => self.send(&Reply::Entry(entry))?,
                Err(error) if relative.as_os_str().is_empty() => return Err(error),
                // A live run has removed it.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => {
                    let kind = EntryKind::Unreadable { reason: error.to_string() };
                    let path = relative.as_path().into();
                    self.send(&Reply::Entry(Entry { path, kind, mode: 0, modified: SystemTime::UNIX_EPOCH }))?;
                }
            }
        }
        Ok(Reply::Done)
    }

    fn send_data(&mut self, mut source: impl Read, mut on_chunk: impl FnMut(&[u8])) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            let count = source.read(&mut buffer)?;
            if count == 0 {
                return Ok(());
            }
            on_chunk(&buffer[..count]);
            self.output.write_all(&encode(&Reply::Data { length: count as u32 })?)?;
            self.output.write_all(&buffer[..count])?;
            self.keep_alive()?;
        }
    }

    /// Leaves the file's position after what it has read.
    fn hash_start(&mut self, mut file: &File, length: u64) -> io::Result<Sha256> {
        file.rewind()?;
        let mut start = file.take(length);
        let mut hasher = Sha256::new();
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            let count = start.read(&mut buffer)?;
            if count == 0 {
                return Ok(hasher);
            }
            hasher.update(&buffer[..count]);
            self.keep_alive()?;
        }
    }

    /// What the client has is judged by its contents. Sizes and times can stay the same through a change.
    fn copy(&mut self, mut file: &File, whole: Option<Prefix>, partial: Option<Prefix>) -> io::Result<Reply> {
        let began = SystemTime::now();
        let before = file.metadata()?;
        let size = before.len();
        if let Some(whole) = whole.filter(|whole| whole.length == size)
            && self.hash_start(file, size)?.finalize()[..] == whole.sum
        {
            return Ok(Reply::Unchanged);
        }
        let mut offset = 0;
        let mut hasher = Sha256::new();
        if let Some(partial) = partial.filter(|partial| partial.length <= size) {
            let start = self.hash_start(file, partial.length)?;
            if start.clone().finalize()[..] == partial.sum {
                (offset, hasher) = (partial.length, start);
            }
        }
        file.seek(SeekFrom::Start(offset))?;
        self.send(&Reply::Start { offset })?;
        self.send_data(file.take(size - offset), |chunk| hasher.update(chunk))?;

        let sum = hasher.finalize();
        let after = file.metadata()?;
        // A log that only grows has still given a true copy of its start.
        if !is_untouched(&before, &after, began)
            && (after.len() < size || self.hash_start(file, size)?.finalize() != sum)
        {
            return Ok(Reply::Changed);
        }
        Ok(Reply::Copied { sum: sum.into(), has_grown: after.len() > size })
    }

    fn append(&self, path: &Path, expected_size: u64, bytes: &[u8]) -> io::Result<Reply> {
        let is_plain = path.components().all(|part| matches!(part, Component::Normal(_)));
        let (true, Some(parent), Some(name)) = (is_plain, path.parent(), path.file_name()) else {
            return Err(io::ErrorKind::InvalidInput.into());
        };
        let mut folder = self.resolve(Path::new(""))?;
        for part in parent {
            match fs::create_dir(folder.join(part)) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ => folder = self.resolve(&folder.join(part))?,
            }
        }
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let mut file = File::options().append(true).create(true).custom_flags(flags).open(folder.join(name))?;
        // Some network file systems have no locks.
        _ = file.lock();
        if file.metadata()?.len() == expected_size {
            file.write_all(bytes)?;
        }
        Ok(Reply::Size(file.metadata()?.len()))
    }
}
