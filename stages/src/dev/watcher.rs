//! Hears of changes to the user's folders, and waits until a save is complete.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use notify::event::{AccessKind, CreateKind, ModifyKind};
use notify::{Config, ErrorKind, Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::sources::{Sources, Touch, Touches};

/// Only Linux says when a file is closed. Elsewhere the end of a write must be guessed.
const HAS_INOTIFY: bool = cfg!(target_os = "linux");
const QUIET: Duration = Duration::from_millis(if HAS_INOTIFY { 2 } else { 30 });
/// For a checkout or a formatter, which write one file after another.
const QUIET_AFTER_MANY: Duration = Duration::from_millis(50);
const MANY: usize = 4;
/// For a file that is still open, or that an editor has moved away before writing it anew.
const QUIET_DURING_SAVE: Duration = Duration::from_millis(200);
const LONGEST_WAIT: Duration = Duration::from_secs(2);

pub(super) struct Watcher {
    /// `None` where the system refuses.
    inner: Option<RecommendedWatcher>,
    watched: BTreeSet<PathBuf>,
    sender: mpsc::UnboundedSender<notify::Result<Event>>,
    events: mpsc::UnboundedReceiver<notify::Result<Event>>,
    /// Why some folders are not watched.
    pub fault: Option<String>,
}

#[derive(Default)]
pub(super) struct Heard {
    pub touches: Touches,
    /// The system has dropped events.
    pub has_gaps: bool,
    open_files: HashSet<PathBuf>,
}

impl Watcher {
    pub(super) fn new() -> Self {
        let (sender, events) = mpsc::unbounded_channel();
        let mut watcher = Self { inner: None, watched: BTreeSet::new(), sender, events, fault: None };
        watcher.start_again();
        watcher
    }

    /// Forgets every watch, since after a lost event some may be on folders that have gone.
    pub(super) fn start_again(&mut self) {
        self.inner = None;
        self.watched.clear();
        let sender = self.sender.clone();
        let config = Config::default().with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE);
        match RecommendedWatcher::new(move |event| _ = sender.send(event), config.with_follow_symlinks(false)) {
            Ok(inner) => self.inner = Some(inner),
            Err(error) => self.fault = Some(error.to_string()),
        }
    }

    /// Returns whether any is new. What happened in a new one before now has not been heard. This blocks.
    pub(super) fn watch(&mut self, folders: &BTreeSet<PathBuf>) -> bool {
        let mut wanted = folders.clone();
        // inotify needs a watch for each folder, so ignored ones cost nothing. Elsewhere a whole tree is one watch.
        let mode = if HAS_INOTIFY { RecursiveMode::NonRecursive } else { RecursiveMode::Recursive };
        if !HAS_INOTIFY {
            wanted.retain(|folder| !folder.ancestors().skip(1).any(|above| folders.contains(above)));
        }
        let Some(inner) = &mut self.inner else { return true };
        for old in self.watched.difference(&wanted) {
            _ = inner.unwatch(old);
        }
        self.watched.retain(|folder| wanted.contains(folder));
        let mut has_new = false;
        for folder in wanted {
            if self.watched.contains(&folder) {
                continue;
            }
            has_new = true;
            match inner.watch(&folder, mode) {
                Ok(()) => _ = self.watched.insert(folder),
                Err(error) if matches!(error.kind, ErrorKind::MaxFilesWatch) => self.fault = Some(error.to_string()),
                // It has gone, which its parent's event tells.
                Err(_) => {}
            }
        }
        has_new
    }

    /// Can be dropped and called again, without losing an event.
    pub(super) async fn next_event(&mut self) -> Option<notify::Result<Event>> {
        self.events.recv().await
    }

    /// Gathers this event and those that follow, until they pause.
    pub(super) async fn gather(&mut self, first: notify::Result<Event>, sources: &Sources) -> Heard {
        let mut heard = Heard::default();
        if !self.note(first, sources, &mut heard) {
            return heard;
        }
        let began = Instant::now();
        let mut last = began;
        loop {
            let quiet = if heard.touches.len() >= MANY { QUIET_AFTER_MANY } else { QUIET };
            let mut next = timeout_at((last + quiet).min(began + LONGEST_WAIT), self.events.recv()).await;
            if next.is_err()
                && (!heard.open_files.is_empty() || heard.touches.keys().any(|path| sources.is_missing(path)))
            {
                next = timeout_at((last + QUIET_DURING_SAVE).min(began + LONGEST_WAIT), self.events.recv()).await;
            }
            let Ok(Some(event)) = next else { return heard };
            if self.note(event, sources, &mut heard) {
                last = Instant::now();
            }
            if began.elapsed() > LONGEST_WAIT {
                return heard;
            }
        }
    }

    /// Returns whether the event matters.
    fn note(&mut self, event: notify::Result<Event>, sources: &Sources, heard: &mut Heard) -> bool {
        let Some(event) = event.ok().filter(|event| !event.need_rescan()) else {
            heard.has_gaps = true;
            return true;
        };
        let touch = match event.kind {
            EventKind::Access(_) | EventKind::Modify(ModifyKind::Data(_) | ModifyKind::Metadata(_)) => Touch::Written,
            _ => Touch::Replaced,
        };
        let mut matters = false;
        for path in event.paths {
            let is_watched = HAS_INOTIFY || path.parent().is_some_and(|folder| sources.folders.contains(folder));
            if !is_watched || !sources.matters(&path, touch) {
                continue;
            }
            matters = true;
            match event.kind {
                EventKind::Create(CreateKind::File) | EventKind::Modify(ModifyKind::Data(_)) if HAS_INOTIFY => {
                    heard.open_files.insert(path.clone());
                }
                EventKind::Access(AccessKind::Close(_))
                | EventKind::Remove(_)
                | EventKind::Modify(ModifyKind::Name(_)) => {
                    heard.open_files.remove(&path);
                }
                _ => {}
            }
            if touch == Touch::Replaced {
                self.forget_below(&path);
            }
            let strongest = heard.touches.entry(path).or_insert(touch);
            *strongest = touch.max(*strongest);
        }
        matters
    }

    /// A watch stays with its folder, and so does not cover another that takes the same name.
    fn forget_below(&mut self, path: &Path) {
        let below = self.watched.range(path.to_owned()..).take_while(|folder| folder.starts_with(path));
        for folder in below.cloned().collect::<Vec<_>>() {
            if let Some(inner) = &mut self.inner {
                _ = inner.unwatch(&folder);
            }
            self.watched.remove(&folder);
        }
    }
}
