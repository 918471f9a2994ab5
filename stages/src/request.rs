//! What the command line asks of this crate, and what it hears back.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use podwright_engine::{Progress, Report};
use podwright_launch::{Machine, Observer, Record};
use podwright_oci::{BaseName, Repository};
use podwright_spec::{Backend, Job, Workflow};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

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

pub enum Goal {
    Build,
    Render,
    Launch(Box<Launching>),
}

pub struct Launching {
    pub kind: Backend,
    pub backend: Arc<dyn podwright_launch::Backend>,
    pub machine: Machine,
    /// The jobs to launch anew.
    pub rerun: Vec<String>,
    pub resume: Option<Record>,
    pub replace: bool,
    pub detach: bool,
}

#[derive(Default)]
pub struct Outcome {
    pub stages: Vec<Report>,
    pub jobs: Vec<JobResult>,
    pub uploaded_bytes: u64,
    /// For [`Goal::Render`].
    pub objects: Vec<Value>,
}

pub struct JobResult {
    pub job: Job,
    /// For each of the job's shapes.
    pub images: Vec<Option<String>>,
    pub record: Option<Record>,
}

/// A blob on its way. It is over when this is dropped.
pub struct Transfer {
    pub label: String,
    pub size: u64,
    pub done: AtomicU64,
}

pub trait Reporter: Progress + Observer {
    fn note(&self, message: String);
    /// For those who ask for more.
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
