//! What the command line asks of this crate, and what it hears back.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use podwright_engine::{Progress, Report};
use podwright_launch::{Backend, Manifests, Observer, RunRecord, Submitted};
use podwright_oci::{BaseName, Repository};
use podwright_spec::{Backend as BackendKind, Job, Workflow};
use tokio_util::sync::CancellationToken;

#[derive(Clone)]
pub struct Request {
    pub workflow: Workflow,
    /// Each after those that it needs.
    pub jobs: Vec<Job>,
    pub goal: Goal,
    /// Say what would run, and change nothing.
    pub only_plan: bool,
    pub registry: Option<String>,
    pub oci_layout: Option<PathBuf>,
    pub locked: bool,
    pub rebuild: bool,
    pub cache_dir: PathBuf,
    pub state_dir: PathBuf,
    /// Podwright's own executable.
    pub program: PathBuf,
    /// The caller's variables.
    pub environment: BTreeMap<String, String>,
    pub reporter: Arc<dyn Reporter>,
    pub cancel: CancellationToken,
}

impl Request {
    /// An empty variable counts as unset.
    pub(crate) fn variable(&self, name: &str) -> Option<&str> {
        self.environment.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }
}

#[derive(Clone)]
pub enum Goal {
    Build,
    Render(BackendKind),
    Launch(Arc<Launching>),
    /// Hand the plans to a supervisor, which launches them.
    Submit(Arc<Launching>),
}

pub struct Launching {
    pub kind: BackendKind,
    pub backend: Arc<dyn Backend>,
    /// The jobs to launch again.
    pub rerun: HashSet<String>,
    /// The run whose output folder its job takes over.
    pub resume: Option<RunRecord>,
    /// The finished runs that take the place of needed jobs and cells, by the names of those.
    pub stand_ins: BTreeMap<String, RunRecord>,
    pub replace: bool,
    pub detach: bool,
    /// With a space before each. A command that a hint suggests needs them.
    pub flags_to_find_runs: String,
}

#[derive(Default)]
pub struct Outcome {
    pub stages: Vec<Report>,
    pub jobs: Vec<JobResult>,
    pub uploaded_bytes: u64,
    /// For [`Goal::Submit`].
    pub submitted: Option<Arc<Submitted>>,
    /// For [`Goal::Render`]: each job's objects.
    pub manifests: Vec<Box<dyn Manifests>>,
}

pub struct JobResult {
    pub job: Job,
    /// For each of the job's shapes.
    pub images: Vec<Option<String>>,
    pub record: Option<RunRecord>,
}

/// The progress of one upload or download, which is shown until this is dropped.
pub struct Transfer {
    pub label: String,
    pub size: u64,
    pub done: AtomicU64,
}

pub trait Reporter: Progress + Observer {
    /// Shown with `--verbose`.
    fn trace(&self, message: String);
    /// A line from the builder that this stage runs.
    fn builder_said(&self, stage: &str, line: &str);
    fn transferring(&self, transfer: &Arc<Transfer>);
}

pub fn check_image(text: &str) -> Result<(), String> {
    text.parse::<BaseName>().map(drop)
}

pub fn check_repository(text: &str) -> Result<(), String> {
    text.parse::<Repository>().map(drop)
}
