//! Removes what removed runs leave under the root. Whatever a record names stays, and so does what was used lately,
//! since a command on any machine may be about to launch it.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::Server;
use super::submission_folder::SubmissionFolder;
use crate::backends::machine::children;
use crate::error::Error;
use crate::retention::{SweepOptions, Swept};

const RECENT: Duration = Duration::from_secs(3600);
/// A command may run for days, and submit its program at any time.
const RECENT_PROGRAM: Duration = Duration::from_secs(30 * 86_400);

fn is_older_than(path: &Path, age: Duration) -> bool {
    path.metadata().and_then(|it| it.modified()).is_ok_and(|at| at.elapsed().is_ok_and(|elapsed| elapsed > age))
}

impl Server {
    /// Fails, having removed nothing, if a record cannot be read: it may name anything.
    pub(super) fn sweep(&self, options: &SweepOptions) -> Result<Swept, Error> {
        let root = &self.root;
        // Listed before the records are read, since a run's record is made before its output folder.
        let mut outputs = children(&root.outputs());
        outputs.sort_by(|a, b| a.name.cmp(&b.name));
        let in_use = self.paths_in_use(options)?;

        let mut swept = Swept::default();
        for output in outputs.into_iter().filter(|output| !in_use.contains(&output.path)) {
            let is_empty = fs::read_dir(&output.path).is_ok_and(|mut listing| listing.next().is_none());
            if !is_empty && !options.outputs {
                swept.kept_outputs.push(output.path);
                continue;
            }
            if options.dry_run.is_none() {
                if let Err(error) = root.discard(&output.path) {
                    swept.failures.push((output.path, error.message));
                    continue;
                }
                root.owner(&output.name).remove();
            }
            if !is_empty {
                swept.removed_outputs.push(output.path);
            }
        }
        if options.dry_run.is_none() {
            for folder in [root.bundles(), root.layers(), root.bases(), root.packages(), root.unpacked(), root.drafts()]
            {
                self.remove_unused(&folder, &in_use, RECENT);
            }
            self.remove_unused(&root.programs(), &in_use, RECENT_PROGRAM);
        }
        Ok(swept)
    }

    /// Each edit unpacks a layer, and a quota of files would not last until someone runs `gc`.
    pub(super) fn trim_unpacked_now_and_then(self: &Arc<Self>) {
        let stamp = self.root.path().join("trimmed");
        if (!stamp.exists() || is_older_than(&stamp, RECENT)) && fs::write(&stamp, "\n").is_ok() {
            let server = Arc::clone(self);
            std::thread::spawn(move || {
                if let Ok(in_use) = server.paths_in_use(&SweepOptions { outputs: false, dry_run: None }) {
                    server.remove_unused(&server.root.unpacked(), &in_use, RECENT);
                    server.remove_unused(&server.root.drafts(), &in_use, RECENT);
                }
            });
        }
    }

    fn paths_in_use(&self, options: &SweepOptions) -> Result<HashSet<PathBuf>, Error> {
        let root = &self.root;
        let mut in_use = HashSet::new();
        let mut bundles = HashSet::new();
        // Before the runs, since a submission ends only after it has stored its own.
        for folder in SubmissionFolder::all(root) {
            if folder.read_record()?.is_some_and(|record| !record.status.is_finished()) {
                for plan in folder.read_work()?.plans {
                    bundles.extend(plan.gang.shapes.iter().map(|shape| shape.payload.bundle_id().to_owned()));
                }
                in_use.extend(folder.claims().read()?.and_then(|claim| claim.program.parent().map(Path::to_owned)));
            }
        }
        for folder in children(&root.runs()) {
            if options.dry_run.as_ref().is_some_and(|removed| removed.contains(&folder.name)) {
                continue;
            }
            let Some(record) = root.read_record(&folder.name)? else { continue };
            let run = &record.run;
            in_use.extend(run.inputs.values().chain([&run.output]).map(|output| root.outputs().join(output)));
            bundles.extend(run.gang().shapes.iter().map(|shape| shape.payload.bundle_id().to_owned()));
            if record.status.is_finished() {
                continue;
            }
            for shape in &run.gang().shapes {
                let layers = root.read_bundle(shape.payload.bundle_id())?.unwrap_or_default().own_layers;
                in_use.extend(layers.iter().map(|digest| root.unpacked().join(digest)));
            }
            if let Some(claim) = root.read_claim(&run.name)? {
                in_use.extend(claim.program.parent().map(Path::to_owned));
            }
        }
        for file in children(&root.bundles()).into_iter().filter(|file| !is_older_than(&file.path, RECENT)) {
            bundles.extend(file.name.strip_suffix(".json").map(str::to_owned));
        }
        for id in bundles {
            let Some(bundle) = root.read_bundle(&id)? else { continue };
            in_use.insert(root.bundle_file(&id));
            // The other layers were needed only until they were unpacked.
            in_use.extend(bundle.own_layers.iter().map(|digest| root.layers().join(digest)));
            in_use.extend(root.base_of(&bundle).into_iter().chain(root.packages_of(&bundle)));
        }
        Ok(in_use)
    }

    fn remove_unused(&self, folder: &Path, in_use: &HashSet<PathBuf>, age: Duration) {
        for child in children(folder) {
            if in_use.contains(&child.path) || !is_older_than(&child.path, age) {
                continue;
            }
            if child.path.is_dir() {
                _ = self.root.discard(&child.path);
            } else {
                _ = fs::remove_file(&child.path);
            }
        }
    }
}
