//! Removes what removed runs leave in the state folder. Whatever a record names, or may name, stays.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use super::disk::{Child, children, remove_all};
use super::state::StateFolder;
use crate::error::Error;
use crate::names;
use crate::record::Run;
use crate::retention::{SweepOptions, Swept};

/// Begins the name of a run's folder while it is being removed.
pub(super) const REMOVED_PREFIX: &str = ".removed-";
/// A run's draft that is older than this was left by a crash.
const DRAFT_LIFETIME: Duration = Duration::from_secs(3600);
const LOCKS_AT_ONCE: usize = 128;

impl StateFolder {
    /// Fails, having removed no output, if a record cannot be read: it may name anything.
    pub fn sweep(&self, options: &SweepOptions) -> Result<Swept, Error> {
        if options.dry_run.is_none() {
            self.remove_drafts();
            self.remove_unused_files(options)?;
        }
        // Listed before the records are read, since a run's record is made before its output folder.
        let mut outputs = children(&self.outputs());
        outputs.sort_by(|a, b| a.name.cmp(&b.name));
        let in_use = self.names_in_use(options)?;

        let mut swept = Swept::default();
        for Child { name, path } in outputs {
            if in_use.contains(&name) {
                continue;
            }
            let is_empty = fs::read_dir(&path).is_ok_and(|mut listing| listing.next().is_none());
            if !is_empty && !options.outputs {
                swept.kept_outputs.push(path);
                continue;
            }
            if options.dry_run.is_none() {
                if let Err(error) = remove_all(&path) {
                    swept.failures.push((path, error.to_string()));
                    continue;
                }
                _ = fs::remove_file(self.owners().join(&name));
            }
            if !is_empty {
                swept.removed_outputs.push(path);
            }
        }
        Ok(swept)
    }

    /// The output folders and file trees that records and live submissions name.
    fn names_in_use(&self, options: &SweepOptions) -> Result<HashSet<String>, Error> {
        let mut in_use = HashSet::new();
        for run in self.runs_to_come()? {
            in_use.extend(stored_files(&run));
        }
        for child in children(&self.runs()) {
            if options.dry_run.as_ref().is_some_and(|removed| removed.contains(&child.name)) {
                continue;
            }
            let Some(record) = self.read(&child.name)? else { continue };
            in_use.insert(record.run.output.clone());
            in_use.extend(record.run.inputs.values().cloned());
            in_use.extend(stored_files(&record.run));
        }
        Ok(in_use)
    }

    fn remove_drafts(&self) {
        for Child { name, path } in children(&self.runs()).into_iter().chain(children(&self.submissions())) {
            if name.starts_with(REMOVED_PREFIX) || (!names::is_name(&name) && is_older_than(&path, DRAFT_LIFETIME)) {
                _ = remove_all(&path);
            }
        }
    }

    fn remove_unused_files(&self, options: &SweepOptions) -> Result<(), Error> {
        let mut unused = children(&self.files());
        let in_use = self.names_in_use(options)?;
        unused.retain(|tree| !in_use.contains(&tree.name));
        for batch in unused.chunks(LOCKS_AT_ONCE) {
            let mut locked = Vec::new();
            for tree in batch {
                // A command that has yet to launch these files holds them.
                if let Ok(lock) = File::open(&tree.path)
                    && lock.try_lock().is_ok()
                {
                    locked.push((tree, lock));
                }
            }
            // Such a command may have launched them and ended since the records were read.
            let in_use = self.names_in_use(options)?;
            for (tree, _lock) in locked {
                if !in_use.contains(&tree.name) {
                    _ = remove_all(&tree.path);
                }
            }
        }
        Ok(())
    }
}

fn stored_files(run: &Run) -> impl Iterator<Item = String> {
    let files = run.gang().shapes.iter().filter_map(|shape| shape.payload.files());
    files.flat_map(|files| files.stored_ids().map(str::to_owned))
}

fn is_older_than(path: &Path, age: Duration) -> bool {
    let modified = path.metadata().and_then(|metadata| metadata.modified());
    modified.is_ok_and(|at| at.elapsed().is_ok_and(|elapsed| elapsed > age))
}
