//! Removes what removed runs leave in the state folder. Whatever a record names, or may name, stays.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use super::Machine;
use super::disk::{children, remove_all};
use crate::backend::Filter;
use crate::names;
use crate::record::Record;

impl Machine {
    /// Removes the files that no run names, and their output folders if those are empty or `outputs` is set.
    /// Returns the number of such output folders that were kept.
    pub fn sweep(&self, outputs: bool) -> usize {
        let records = self.records(Filter::default());
        if records.len() != children(&self.state.join("runs")).filter(|(name, _)| names::is_name(name)).count() {
            // A record that cannot be read may name anything.
            return 0;
        }
        let mut named: HashSet<&String> = HashSet::new();
        for Record { run, .. } in &records {
            named.extend(run.gang.inputs.values().chain([&run.output]));
            named.extend(run.gang.shapes.iter().filter_map(|shape| Some(&shape.files.as_ref()?.id)));
        }
        // A launch lays its files out just before it claims its run.
        let is_old = |path: &Path| {
            path.metadata()
                .and_then(|metadata| metadata.modified())
                .is_ok_and(|at| at.elapsed().is_ok_and(|age| age.as_secs() > 3600))
        };
        let leftovers = children(&self.state.join("files"))
            .chain(children(&self.state.join("runs")).filter(|(name, _)| !names::is_name(name)));
        leftovers
            .filter(|(name, path)| !named.contains(name) && is_old(path))
            .for_each(|(_, path)| _ = remove_all(&path));
        let orphans = children(&self.outputs()).filter(|(name, _)| !named.contains(name));
        // An output folder is made after its record, so one whose run was claimed a moment ago is caught here.
        let orphans: Vec<(String, PathBuf)> = orphans.collect();
        let claimed: HashSet<String> =
            self.records(Filter::default()).iter().map(|record| record.run.output.clone()).collect();
        let remove = |path: &PathBuf| if outputs { remove_all(path) } else { fs::remove_dir(path) };
        orphans.iter().filter(|(name, path)| !claimed.contains(name) && remove(path).is_err()).count()
    }
}
