//! The user's files as the last pass saw them, and what a change to one calls for.
//!
//! Only a new version of a file that ships as it is needs no pass. All else, and all doubt, is left to the stages.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use podwright_engine::{Entry, IGNORE_FILES, Stat, Tree};
use podwright_launch::{ItemKind, is_editor_file};

use super::shipped::item_kind;
use crate::dev_pass::Inputs;

/// What has happened to a path.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Touch {
    Written,
    /// It was created, removed or renamed.
    Replaced,
}

pub(super) type Touches = BTreeMap<PathBuf, Touch>;

pub(super) enum Change {
    /// Files with new contents or a new mode. There may be none.
    Edits(Vec<(PathBuf, ItemKind)>),
    NeedsPass,
}

#[derive(Clone, PartialEq)]
enum State {
    Absent,
    Present(ItemKind),
    /// It could not be read, or may have changed since the pass read it.
    Doubtful,
}

struct Known {
    state: State,
    /// `None` if it was too young to show a later write.
    stat: Option<Stat>,
    is_built_from: bool,
}

#[derive(Default)]
pub(super) struct Sources {
    known: HashMap<PathBuf, Known>,
    pub folders: BTreeSet<PathBuf>,
    /// Paths that a pass has seen and left out. Writing to one changes nothing. A path is forgotten as soon as another
    /// file could take its name unheard, since that one may well ship.
    left_out: BTreeSet<PathBuf>,
    /// New paths, which the next pass either takes or leaves out.
    undecided: Vec<PathBuf>,
}

/// The stat comes first, so that a write during the read shows later.
fn read(path: &Path) -> (State, Option<Stat>) {
    let began = SystemTime::now();
    match Entry::of_path(path) {
        Ok(None) => (State::Absent, None),
        Ok(Some(entry)) => (State::Present(item_kind(&entry)), entry.stat().if_settled_at(began)),
        Err(_) => (State::Doubtful, Stat::of_path(path).and_then(|stat| stat.if_settled_at(began))),
    }
}

fn has_stayed_since(path: &Path, time: SystemTime) -> bool {
    Stat::of_path(path).is_none_or(|stat| stat.if_settled_at(time).is_some())
}

fn add_tree(scanned: &mut HashMap<PathBuf, Known>, tree: &Tree, began: SystemTime, is_built_from: bool) {
    let root = Known { state: State::Present(ItemKind::Folder), stat: None, is_built_from };
    scanned.insert(tree.root().to_owned(), root);
    for entry in tree.entries() {
        let path = tree.root().join(&entry.path);
        let mut state = State::Present(item_kind(entry));
        // Two scans of one pass may have met two versions of a file.
        if scanned.get(&path).is_some_and(|other| other.state != state) && !has_stayed_since(&path, began) {
            state = State::Doubtful;
        }
        let stat = entry.stat().if_settled_at(began).filter(|_| state != State::Doubtful);
        scanned.insert(path, Known { state, stat, is_built_from });
    }
}

impl Sources {
    /// Takes the inputs of a pass that began at `began`. One that failed may not have reached them all, so it only adds.
    pub(super) fn learn(&mut self, inputs: &Inputs, began: SystemTime, has_succeeded: bool) {
        let mut scanned = HashMap::new();
        for tree in &inputs.shipped {
            add_tree(&mut scanned, tree, began, false);
        }
        for tree in &inputs.built_from {
            add_tree(&mut scanned, tree, began, true);
        }
        let mut before = HashMap::new();
        if has_succeeded {
            before = std::mem::take(&mut self.known);
            self.folders.clear();
        }
        for (path, mut known) in scanned {
            if known.state == State::Present(ItemKind::Folder) {
                self.folders.insert(path.clone());
            }
            // A pass that has failed scans once more, and may then meet the very edit that mends the failure.
            let is_news = || self.known.get(&path).is_none_or(|old| old.state != known.state);
            if !has_succeeded && is_news() && !has_stayed_since(&path, began) {
                (known.state, known.stat) = (State::Doubtful, None);
            }
            self.known.insert(path, known);
        }
        for path in &inputs.files {
            let known = self.known.entry(path.clone()).or_insert_with(|| {
                before.remove(path).unwrap_or_else(|| {
                    let (state, stat) = read(path);
                    let state = if has_stayed_since(path, began) { state } else { State::Doubtful };
                    Known { state, stat, is_built_from: true }
                })
            });
            known.is_built_from = true;
            self.folders.extend(path.parent().map(Path::to_owned));
        }
        self.folders.extend(inputs.folders.iter().cloned());
        self.left_out.extend(self.undecided.drain(..));
        let is_watched = |path: &Path| path.parent().is_some_and(|folder| self.folders.contains(folder));
        self.left_out.retain(|path| is_watched(path) && !self.known.contains_key(path));
    }

    pub(super) fn matters(&self, path: &Path, touch: Touch) -> bool {
        let is_left_out = touch == Touch::Written && !self.known.contains_key(path) && self.left_out.contains(path);
        // An ignore file decides what ships, whether or not it ships itself.
        is_ignore_file(path) || !(is_left_out || is_editor_file(path))
    }

    /// Whether a file that was there has gone, as it does for a moment while some editors save.
    pub(super) fn is_missing(&self, path: &Path) -> bool {
        let was_file = |known: &Known| matches!(known.state, State::Present(ItemKind::File { .. }));
        self.known.get(path).is_some_and(was_file) && Stat::of_path(path).is_none()
    }

    /// This blocks.
    pub(super) fn examine(&mut self, touches: &Touches) -> Change {
        let mut edits = Vec::new();
        let mut needs_pass = false;
        for (path, touch) in touches {
            if *touch == Touch::Replaced {
                self.forget_left_out_below(path);
            }
            let Some(known) = self.known.get_mut(path) else {
                self.left_out.remove(path);
                if Stat::of_path(path).is_some() {
                    self.undecided.push(path.clone());
                    needs_pass = true;
                }
                needs_pass |= is_ignore_file(path);
                continue;
            };
            let (state, stat) = read(path);
            match (&known.state, &state) {
                (State::Present(ItemKind::Folder), State::Present(ItemKind::Folder)) => {
                    needs_pass |= *touch == Touch::Replaced;
                }
                (old, new) if old == new && *new != State::Doubtful => {}
                (State::Present(ItemKind::File { .. }), State::Present(kind @ ItemKind::File { .. }))
                    if !known.is_built_from && !is_ignore_file(path) =>
                {
                    edits.push((path.clone(), kind.clone()));
                }
                _ => needs_pass = true,
            }
            (known.state, known.stat) = (state, stat);
        }
        if needs_pass { Change::NeedsPass } else { Change::Edits(edits) }
    }

    fn forget_left_out_below(&mut self, folder: &Path) {
        let below = self.left_out.range(folder.to_owned()..).take_while(|path| path.starts_with(folder));
        for path in below.cloned().collect::<Vec<_>>() {
            self.left_out.remove(&path);
        }
    }

    /// Looks at every path, for changes whose events were lost. A path that is in no input, and has been there since
    /// before `last_pass` began, was left out by that pass. This blocks.
    pub(super) fn look_for_changes(&mut self, last_pass: Option<SystemTime>) -> Touches {
        let mut touches = Touches::new();
        for (path, known) in &self.known {
            let stat = Stat::of_path(path);
            let is_unchanged = match known.state {
                State::Absent => stat.is_none(),
                State::Present(ItemKind::Folder) => stat.is_some_and(|stat| stat.is_folder()),
                _ => stat.is_some() && stat == known.stat,
            };
            if !is_unchanged && !is_editor_file(path) {
                touches.insert(path.clone(), Touch::Written);
            }
        }
        self.left_out.retain(|path| Stat::of_path(path).is_some());
        for folder in &self.folders {
            for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
                let is_seen = self.known.contains_key(&path) || self.left_out.contains(&path);
                if is_seen || self.folders.contains(&path) || is_editor_file(&path) {
                    continue;
                }
                if last_pass.is_some_and(|began| has_stayed_since(&path, began)) {
                    self.left_out.insert(path);
                } else {
                    touches.insert(path, Touch::Replaced);
                }
            }
        }
        touches
    }
}

fn is_ignore_file(path: &Path) -> bool {
    IGNORE_FILES.iter().any(|name| path.ends_with(name))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use podwright_engine::{Selection, Store};

    use super::*;

    struct Scene {
        folder: tempfile::TempDir,
        sources: Sources,
    }

    impl Scene {
        fn new() -> Self {
            let mut scene = Self { folder: tempfile::tempdir().unwrap(), sources: Sources::default() };
            fs::create_dir_all(scene.path("a")).unwrap();
            scene.pass("a", &[]);
            scene
        }

        fn path(&self, name: &str) -> PathBuf {
            self.folder.path().join("code").join(name)
        }

        /// Ships one path, and only watches the folders in `watched`.
        fn pass(&mut self, shipped: &str, watched: &[&str]) {
            let store = Store::open(&self.folder.path().join("cache")).unwrap();
            let tree = Tree::scan(&store, &Selection::only(&self.folder.path().join("code"), [shipped])).unwrap();
            let folders = watched.iter().map(|name| self.path(name)).collect();
            let inputs = Inputs { shipped: vec![Arc::new(tree)], folders, ..Inputs::default() };
            self.sources.learn(&inputs, SystemTime::now(), true);
        }

        fn scan(&self) -> Arc<Tree> {
            let store = Store::open(&self.folder.path().join("cache")).unwrap();
            Arc::new(Tree::scan(&store, &Selection::only(&self.folder.path().join("code"), ["a"])).unwrap())
        }

        fn fail_a_pass(&mut self) {
            let inputs = Inputs { shipped: vec![self.scan()], ..Inputs::default() };
            self.sources.learn(&inputs, SystemTime::now(), false);
        }

        /// Returns whether a pass follows.
        fn hear(&mut self, name: &str) -> bool {
            matches!(self.sources.examine(&Touches::from([(self.path(name), Touch::Replaced)])), Change::NeedsPass)
        }

        fn looks_and_needs_pass(&mut self) -> bool {
            let touches = self.sources.look_for_changes(None);
            matches!(self.sources.examine(&touches), Change::NeedsPass)
        }

        fn create(&mut self, name: &str) {
            fs::write(self.path(name), "").unwrap();
            self.hear(name);
        }

        fn finds_unheard(&mut self, name: &str) -> bool {
            fs::write(self.path(name), "").unwrap();
            self.sources.look_for_changes(None).contains_key(&self.path(name))
        }
    }

    #[test]
    fn a_file_that_once_shipped_is_found_when_it_comes_back_unheard() {
        let mut scene = Scene::new();
        scene.create("a/file");
        scene.pass("a", &[]);
        fs::remove_file(scene.path("a/file")).unwrap();
        scene.hear("a/file");
        scene.pass("a", &[]);
        assert!(scene.finds_unheard("a/file"));
    }

    #[test]
    fn a_name_stays_left_out_only_while_its_folder_is_watched() {
        let mut scene = Scene::new();
        scene.create("b");
        scene.create("a/file");
        scene.pass("b", &["a"]);
        assert!(!scene.finds_unheard("a/file"));
        scene.pass("b", &[]);
        fs::remove_file(scene.path("a/file")).unwrap();
        scene.pass("a", &[]);
        assert!(scene.finds_unheard("a/file"));
    }

    #[test]
    fn an_edit_during_a_failed_pass_calls_for_one_more() {
        let mut scene = Scene::new();
        scene.create("a/old");
        scene.pass("a", &[]);
        for name in ["a/old", "a/new"] {
            fs::write(scene.path(name), "mended").unwrap();
            scene.fail_a_pass();
            assert!(scene.looks_and_needs_pass(), "{name}");
            scene.fail_a_pass();
            assert!(!scene.looks_and_needs_pass(), "{name}");
        }
    }

    #[test]
    fn an_edit_between_two_scans_of_a_pass_calls_for_another() {
        let mut scene = Scene::new();
        scene.create("a/file");
        let first = scene.scan();
        fs::write(scene.path("a/file"), "edited").unwrap();
        let inputs = Inputs { shipped: vec![first, scene.scan()], ..Inputs::default() };
        scene.sources.learn(&inputs, SystemTime::now(), true);
        assert!(scene.hear("a/file"));
    }
}
