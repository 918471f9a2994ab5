//! The folder that the cluster's nodes share. What is written appears whole or not at all, and nothing needs a lock,
//! since many cluster file systems have none that other nodes see.
//!
//! ```text
//! runs/NAME/{run.json, status.N, job.N, ranks.json, variables.json, job.log}
//! runs/NAME/attempt-N/{shared/, rank-R.log, rank-R.times}
//! submissions/NAME/{submission.json, work.json, status.N, job.N, variables.json, began, job.log}
//! outputs/FOLDER/    owners/FOLDER.N
//! bundles/ID.json    layers/DIGEST    bases/DIGEST/    packages/ID/    unpacked/DIGEST/    programs/ID/podwright
//! drafts/
//! ```

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub(super) use super::files::{Draft, create_parent, io_error, publish, read_file, replace_file, touch};
use super::register::Register;
use crate::backends::machine::remove_all;
use crate::bundle::Bundle;
use crate::error::Error;
use crate::names;
use crate::rank::RankId;
use crate::record::{Run, RunRecord, RunStatus};
use crate::stored::{decode_run, decode_status, encode_status, parse, to_json};

pub(super) const DEFAULT_ROOT: &str = "~/.podwright";
pub(super) const RUN_FILE: &str = "run.json";
/// Of the files that only this backend writes.
const FORMAT_VERSION: u32 = 1;

#[derive(Clone)]
pub(super) struct Root(PathBuf);

impl Root {
    pub(super) fn new(path: PathBuf) -> Self {
        Self(path)
    }

    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    /// Makes the folder if it is not there.
    pub(super) fn prepare(&self) -> Result<(), Error> {
        for folder in [self.runs(), self.drafts()] {
            DirBuilder::new().recursive(true).mode(0o700).create(&folder).map_err(io_error("create", &folder))?;
        }
        // `squeue` is asked for one user's jobs, so another's would be taken for lost.
        let owner = self.runs().metadata().map_err(io_error("read", &self.runs()))?.uid();
        if owner != rustix::process::geteuid().as_raw() {
            let message = format!("{} belongs to another user", self.runs().display());
            return Err(Error::misuse(message, "give each user a `slurm.root` of their own"));
        }
        Ok(())
    }

    pub(super) fn runs(&self) -> PathBuf {
        self.0.join("runs")
    }

    pub(super) fn submissions(&self) -> PathBuf {
        self.0.join("submissions")
    }

    pub(super) fn outputs(&self) -> PathBuf {
        self.0.join("outputs")
    }

    pub(super) fn bundles(&self) -> PathBuf {
        self.0.join("bundles")
    }

    pub(super) fn layers(&self) -> PathBuf {
        self.0.join("layers")
    }

    pub(super) fn bases(&self) -> PathBuf {
        self.0.join("bases")
    }

    pub(super) fn packages(&self) -> PathBuf {
        self.0.join("packages")
    }

    /// Large layers of workspaces, which ranks in Apptainer read in place. They can be unpacked again at any time.
    pub(super) fn unpacked(&self) -> PathBuf {
        self.0.join("unpacked")
    }

    pub(super) fn programs(&self) -> PathBuf {
        self.0.join("programs")
    }

    /// What is being made or removed.
    pub(super) fn drafts(&self) -> PathBuf {
        self.0.join("drafts")
    }

    pub(super) fn program(&self, id: &str) -> PathBuf {
        self.programs().join(id).join("podwright")
    }

    pub(super) fn bundle_file(&self, id: &str) -> PathBuf {
        self.bundles().join(format!("{id}.json"))
    }

    /// Where the bundle's shared layers are unpacked, if it has any. They are in `upper`, as Apptainer expects.
    pub(super) fn packages_of(&self, bundle: &Bundle) -> Option<PathBuf> {
        let id = hex::encode(Sha256::digest(to_json(&(bundle.base.is_some(), &bundle.shared_layers))));
        (!bundle.shared_layers.is_empty()).then(|| self.packages().join(id))
    }

    pub(super) fn base_of(&self, bundle: &Bundle) -> Option<PathBuf> {
        bundle.base.as_ref().map(|base| self.bases().join(&base.digest))
    }

    pub(super) fn run_folder(&self, name: &str) -> PathBuf {
        self.runs().join(name)
    }

    /// What the batch script and the supervisor print.
    pub(super) fn job_log(&self, run: &str) -> PathBuf {
        self.run_folder(run).join("job.log")
    }

    /// The values of `passEnv`, which only the user can read. It is removed when the run ends.
    pub(super) fn variables_file(&self, run: &str) -> PathBuf {
        self.run_folder(run).join("variables.json")
    }

    pub(super) fn attempt_folder(&self, run: &str, attempt: u32) -> PathBuf {
        self.run_folder(run).join(format!("attempt-{attempt}"))
    }

    pub(super) fn rank_log(&self, run: &str, id: RankId) -> PathBuf {
        let restart = if id.restart > 0 { format!("-restart-{}", id.restart) } else { String::new() };
        self.attempt_folder(run, id.attempt).join(format!("rank-{}{restart}.log", id.rank))
    }

    pub(super) fn owner(&self, output: &str) -> Register {
        Register::new(self.0.join("owners"), output)
    }

    pub(super) fn read_bundle(&self, id: &str) -> Result<Option<Bundle>, Error> {
        let path = self.bundle_file(id);
        read_file(&path)?.map(|bytes| decode(&path, &bytes)).transpose()
    }

    pub(super) fn read_run(&self, name: &str) -> Result<Option<Run>, Error> {
        if !names::is_name(name) {
            return Ok(None);
        }
        read_file(&self.run_folder(name).join(RUN_FILE))?.map(|bytes| decode_run(name, &bytes)).transpose()
    }

    pub(super) fn read_record(&self, name: &str) -> Result<Option<RunRecord>, Error> {
        let Some(run) = self.read_run(name)? else { return Ok(None) };
        Ok(Some(RunRecord { run: Arc::new(run), status: self.read_status(name)? }))
    }

    pub(super) fn read_status(&self, run: &str) -> Result<RunStatus, Error> {
        let latest = status_register(self.run_folder(run)).read()?.ok_or_else(|| removed(run))?;
        decode_status(run, &latest.bytes)
    }

    /// Changes nothing unless the stored status is the one before it.
    pub(super) fn swap_status(&self, run: &str, status: &RunStatus) -> Result<(), Error> {
        let is_stored = status_register(self.run_folder(run)).write(status.serial, &encode_status(status))?;
        if is_stored && status.is_finished() {
            _ = fs::remove_file(self.variables_file(run));
        }
        Ok(())
    }

    pub(super) fn new_draft(&self) -> Result<Draft, Error> {
        let folder = tempfile::TempDir::new_in(self.drafts()).map_err(io_error("write to", &self.drafts()))?;
        Ok(Draft(folder.keep()))
    }

    /// The folder vanishes at once, unless the disk is too full even for a rename.
    pub(super) fn discard(&self, folder: &Path) -> Result<(), Error> {
        let renamed = self.drafts().join(format!("removed-{:x}", fastrand::u64(..)));
        match remove_all(if fs::rename(folder, &renamed).is_ok() { &renamed } else { folder }) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(io_error("remove", folder)(error)),
            _ => Ok(()),
        }
    }
}

pub(super) fn status_register(run_folder: PathBuf) -> Register {
    Register::new(run_folder, "status")
}

pub(super) fn removed(run: &str) -> Error {
    Error::new(format!("the record of run {run} has been removed"), "launch the job again")
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    value: T,
}

pub(super) fn encode(value: &impl Serialize) -> Vec<u8> {
    to_json(&Versioned { version: FORMAT_VERSION, value })
}

pub(super) fn decode<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<T, Error> {
    #[derive(Deserialize)]
    struct Anything {}
    let subject = path.display().to_string();
    let Versioned::<Anything> { version, .. } = parse(&subject, bytes)?;
    if version > FORMAT_VERSION {
        return Err(Error::new(format!("{subject} has version {version}"), "upgrade Podwright to read it"));
    }
    parse(&subject, bytes)
}

impl Root {
    /// The bundle's own layers that take longer to unpack than to mount.
    pub(super) fn layers_to_stack<'a>(&self, bundle: &'a Bundle) -> Vec<&'a String> {
        const SMALLEST: u64 = 256 << 10;
        /// The names of all must fit the 4 KiB of a mount's options.
        const MOST: usize = 32;
        if bundle.base.is_none() {
            return Vec::new();
        }
        let size = |digest: &String| self.layers().join(digest).metadata().map_or(0, |file| file.len());
        let mut layers: Vec<&String> = bundle.own_layers.iter().filter(|digest| size(digest) >= SMALLEST).collect();
        layers.sort_by_cached_key(|digest| std::cmp::Reverse(size(digest)));
        layers.truncate(MOST);
        layers
    }

    /// Layers that Podwright packed only add files, so their order does not matter.
    pub(super) fn unpack_layers(&self, digests: &[String], folder: &Path) -> Result<(), Error> {
        fs::create_dir_all(folder).map_err(io_error("create", folder))?;
        for digest in digests {
            let path = self.layers().join(digest);
            let unpack = || -> io::Result<u64> {
                let mut archive = tar::Archive::new(flate2::read::MultiGzDecoder::new(fs::File::open(&path)?));
                archive.unpack(folder)?;
                // The checksum is at the very end.
                io::copy(&mut archive.into_inner(), &mut io::sink())
            };
            unpack().map_err(|error| io_error("unpack", &path)(with_cause(error)))?;
        }
        Ok(())
    }
}

/// tar's own message names only the file.
fn with_cause(error: io::Error) -> io::Error {
    match std::error::Error::source(&error) {
        Some(cause) => io::Error::new(error.kind(), format!("{error}: {cause}")),
        None => error,
    }
}
