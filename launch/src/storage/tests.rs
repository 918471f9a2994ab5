use std::fs;
use std::os::unix::fs::{FileExt, symlink};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use futures::StreamExt;
use parking_lot::Mutex;
use tempfile::TempDir;
use tokio_util::io::{ReaderStream, StreamReader};

use super::*;

const MIB: usize = 1 << 20;

struct Site {
    folder: TempDir,
    warnings: Mutex<Vec<String>>,
}

/// Calls `event` once, when the first connection has carried a mebibyte, and cuts it if that returns true.
struct Eventful {
    folder: Folder,
    event: Option<Box<dyn Fn() -> bool + Send + Sync>>,
}

#[async_trait]
impl StorageHost for Eventful {
    async fn start_server(&mut self) -> Result<ExecSession, Error> {
        let session = self.folder.start_server().await?;
        let mut event = self.event.take();
        let mut carried = 0;
        let chunks = ReaderStream::new(session.stdout).take_while(move |chunk| {
            carried += chunk.as_ref().map_or(0, |chunk| chunk.len());
            std::future::ready(!event.take_if(|_| carried > MIB).is_some_and(|event| event()))
        });
        Ok(ExecSession { stdout: Box::new(StreamReader::new(chunks)), ..session })
    }
}

impl Site {
    fn new() -> Self {
        let site = Self { folder: tempfile::tempdir().unwrap(), warnings: Mutex::default() };
        fs::create_dir_all(site.path("storage/run")).unwrap();
        fs::create_dir(site.path("outside")).unwrap();
        site
    }

    fn path(&self, relative: &str) -> PathBuf {
        self.folder.path().join(relative)
    }

    fn storage(&self) -> Storage {
        Storage::of_folder(self.path("storage"))
    }

    /// `event` is given the large file, open for writing.
    fn with_large_file(&self, event: impl Fn(&fs::File) -> bool + Send + Sync + 'static) -> Storage {
        fs::write(self.path("storage/run/large"), vec![7; 4 * MIB]).unwrap();
        let file = fs::File::options().write(true).open(self.path("storage/run/large")).unwrap();
        Storage::new(Eventful { folder: Folder(self.path("storage")), event: Some(Box::new(move || event(&file))) })
    }

    fn has_true_copy(&self) -> bool {
        fs::read(self.path("copy/large")).unwrap() == fs::read(self.path("storage/run/large")).unwrap()
    }

    async fn download(&self, mut storage: Storage) -> Downloaded {
        let entries = storage.list(Path::new("run")).await.unwrap().unwrap();
        self.download_entries(storage, &entries).await
    }

    async fn download_entries(&self, mut storage: Storage, entries: &[Entry]) -> Downloaded {
        let progress = AtomicU64::new(0);
        let download = Download {
            source: Path::new("run"),
            entries,
            destination: &Destination::create(&self.path("copy")).unwrap(),
            target: Path::new(""),
            progress: &progress,
            warn: &|message| self.warnings.lock().push(message),
        };
        let result = download.run(&mut storage).await.unwrap();
        assert_eq!(progress.load(Ordering::Relaxed), entries.iter().map(Entry::size).sum::<u64>());
        result
    }
}

#[tokio::test]
async fn a_cut_copy_is_taken_up_where_it_broke() {
    let site = Site::new();
    let result = site.download(site.with_large_file(|_| true)).await;
    assert!(site.has_true_copy() && site.warnings.lock()[0].contains("broke"));
    assert_eq!(result.received_bytes, 4 * MIB as u64);
    assert_eq!(fs::read_dir(site.path("copy")).unwrap().count(), 1);
}

#[tokio::test]
async fn a_file_that_changes_during_a_copy_or_a_break_is_copied_anew() {
    for cuts in [false, true] {
        let site = Site::new();
        let storage = site.with_large_file(move |file| {
            let modified = file.metadata().unwrap().modified().unwrap();
            file.write_all_at(b"new", 0).unwrap();
            file.set_modified(modified).unwrap();
            cuts
        });
        let result = site.download(storage).await;
        assert!(site.has_true_copy() && result.failures.is_empty() && result.received_bytes > 4 * MIB as u64);
    }
}

#[tokio::test]
async fn a_file_that_grows_is_copied_as_it_was_with_a_warning() {
    let site = Site::new();
    site.download(site.with_large_file(|file| file.write_all_at(b"more", 4 * MIB as u64).is_err())).await;
    assert!(fs::read(site.path("copy/large")).unwrap() == vec![7; 4 * MIB]);
    assert!(site.warnings.lock()[0].contains("still being written"));
}

#[tokio::test]
async fn an_earlier_copy_is_judged_by_its_contents() {
    let site = Site::new();
    for number in 0..200 {
        fs::write(site.path(&format!("storage/run/{number}")), "old").unwrap();
    }
    site.download(site.storage()).await;
    let file = fs::File::options().write(true).open(site.path("storage/run/7")).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"new", 0).and_then(|()| file.set_modified(modified)).unwrap();
    let result = site.download(site.storage()).await;
    assert_eq!((result.files, result.unchanged_files, result.received_bytes), (200, 199, 3));
    assert_eq!(fs::read(site.path("copy/7")).unwrap(), b"new");
}

#[tokio::test]
async fn no_listing_writes_outside_the_destination() {
    let site = Site::new();
    fs::create_dir(site.path("storage/run/link")).unwrap();
    for name in ["storage/run/link/file", "storage/run/over", "storage/file", "outside/kept"] {
        fs::write(site.path(name), name).unwrap();
    }
    let entry =
        |path: &str, kind| Entry { path: Path::new(path).into(), kind, mode: 0o644, modified: SystemTime::now() };
    let link = |target: &str| EntryKind::Link { target: site.path(target).as_path().into() };
    let file = || EntryKind::File { size: 1 };
    let entries = [
        entry("link", link("outside")),
        entry("over", link("outside/kept")),
        entry("over", file()),
        entry("link/file", file()),
        entry("link/folder", EntryKind::Folder),
        entry("link/link", link("copy")),
        entry("../file", file()),
        entry(site.path("outside/absolute").to_str().unwrap(), EntryKind::Folder),
    ];
    assert_eq!(site.download_entries(site.storage(), &entries).await.failures.len(), 5);
    assert_eq!(fs::read_dir(site.path("outside")).unwrap().count(), 1);
    assert_eq!(fs::read(site.path("outside/kept")).unwrap(), b"outside/kept");
    assert!(!site.path("file").exists());
}

#[tokio::test]
async fn appending_twice_adds_once_and_no_link_leads_out_of_the_storage() {
    let site = Site::new();
    let mut storage = site.storage();
    let log = Path::new("run/logs/0");
    assert_eq!(storage.read(log, 0, 9).await.unwrap(), None);
    for (expected_size, text, size) in [(0, "one", 3), (0, "one", 3), (3, "two", 6)] {
        assert_eq!(storage.append(log, expected_size, text.as_bytes()).await.unwrap(), size);
    }
    assert_eq!(storage.read(log, 2, 3).await.unwrap().unwrap(), b"etw");

    symlink(site.path("outside"), site.path("storage/run/out")).unwrap();
    assert!(storage.append(Path::new("run/out/new/file"), 0, b"x").await.is_err());
    assert!(storage.list(Path::new("run/out")).await.is_err());
    assert_eq!(fs::read_dir(site.path("outside")).unwrap().count(), 0);
}
