//! A checked workflow.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde_json::Value;

use crate::base::Base;
use crate::cell::{Cell, declared_name};
use crate::problem::{Problem, Source, Span};
use crate::template::Template;

pub const DEFAULT_STOP_GRACE_SECONDS: u64 = 30;

/// Every rank's pod has these unless a null removes them, since moving one rank would end the whole gang.
pub const DEFAULT_ANNOTATIONS: [(&str, &str); 2] =
    [("cluster-autoscaler.kubernetes.io/safe-to-evict", "false"), ("karpenter.sh/do-not-disrupt", "true")];

/// An enum whose variants are written as words.
macro_rules! words {
    ($name:ident { $($variant:ident = $word:literal),+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($variant),+ }

        impl $name {
            pub const WORDS: &[&str] = &[$($word),+];

            pub fn from_word(word: &str) -> Option<Self> {
                match word { $($word => Some(Self::$variant),)+ _ => None }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                out.pad(Self::WORDS[*self as usize])
            }
        }
    };
}

words!(Backend { Local = "local", Container = "container", Kubernetes = "kubernetes", Slurm = "slurm" });
words!(SlurmRuntime { Apptainer = "apptainer", None = "none" });
words!(Framework { None = "none", Torch = "torch", Tensorflow = "tensorflow", Jax = "jax", Mpi = "mpi" });
words!(FileSet { Folder = "folder", Git = "git" });
words!(Entrypoint { Command = "command", Image = "image" });
words!(Scheduler { Volcano = "volcano", Coscheduling = "coscheduling", Kueue = "kueue" });

impl Backend {
    /// Where runs go if nothing names a backend.
    pub const DEFAULT: Self = Self::Local;
    /// What `render` renders for by default, and what `--namespace` and `--context` apply to.
    pub const CLUSTER: Self = Self::Kubernetes;
}

#[allow(clippy::derivable_impls, reason = "a macro declares the type")]
impl Default for SlurmRuntime {
    fn default() -> Self {
        Self::Apptainer
    }
}

#[derive(Clone, Debug)]
pub struct Workflow {
    pub source: Source,
    /// The folder of the file, absolute and free of links.
    pub root: PathBuf,
    pub name: String,
    /// With `--set` applied.
    pub params: BTreeMap<String, String>,
    /// The params that each job's own settings use, by its declared name.
    pub params_by_job: BTreeMap<String, BTreeSet<String>>,
    pub registry: Option<String>,
    pub backend: Option<Backend>,
    pub kubernetes: Kubernetes,
    pub slurm: Slurm,
    pub storage: Option<Value>,
    pub workspaces: BTreeMap<String, Workspace>,
    /// Each job comes after those that it needs. A swept job is here once for each cell.
    pub jobs: Vec<Job>,
    pub warnings: Vec<Problem>,
}

#[derive(Clone, Debug, Default)]
pub struct Kubernetes {
    pub context: Option<String>,
    pub namespace: Option<String>,
    pub service_account: Option<String>,
    pub image_pull_secrets: Vec<String>,
    pub supervisor_image: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Slurm {
    /// An ssh destination. `None` on the login node itself.
    pub host: Option<String>,
    pub root: Option<String>,
    pub runtime: SlurmRuntime,
    /// Lines for bash.
    pub setup: Vec<String>,
    /// Each rank's [`Settings::slurm`] begins as these.
    pub(crate) options: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub struct Workspace {
    pub name: String,
    /// Absolute and free of links.
    pub path: PathBuf,
    /// `None` is the folder, with a warning where git sees other files.
    pub files: Option<FileSet>,
    pub include: Vec<String>,
    pub exclude: Vec<String>,
    pub dest: String,
    /// A user and a group. `None` is root.
    pub owner: Option<(u32, u32)>,
    pub builder: Option<Builder>,
    pub env: BTreeMap<String, String>,
    pub pass_env: Vec<String>,
    /// Absolute and free of links.
    pub inputs: Vec<PathBuf>,
    pub share: Option<bool>,
}

#[derive(Clone, Debug)]
pub enum Builder {
    Cargo(Cargo),
    Nix(Nix),
    Python(Python),
    Script(Script),
}

#[derive(Clone, Debug)]
pub struct Cargo {
    pub bins: Vec<String>,
    pub package: Option<String>,
    pub features: Vec<String>,
    pub default_features: bool,
    pub profile: String,
    pub link_statically: bool,
    pub target: Option<String>,
}

#[derive(Clone, Debug)]
pub enum Nix {
    File { file: String, attr: Option<String> },
    Flake { folder: String, attr: String },
}

#[derive(Clone, Debug)]
pub struct Python {
    /// A requirements file, or a project's `pyproject.toml`, `poetry.lock` or `setup.py`.
    pub requirements: String,
    /// Whether the workflow names that file, or it was found.
    pub is_named: bool,
    pub version: Option<String>,
    pub provided: Vec<String>,
    pub extras: Vec<String>,
    pub groups: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Script {
    pub command: Vec<String>,
    pub outputs: Vec<String>,
    pub tools: Vec<String>,
}

/// A job, or one cell of a swept job.
#[derive(Clone, Debug)]
pub struct Job {
    /// For a cell, as `train[lr=0.1]`.
    pub name: String,
    pub cell: Option<Cell>,
    /// The names of jobs and cells.
    pub needs: Vec<String>,
    pub cache: bool,
    pub policy: Policy,
    /// Whether the file gives `startTimeout`.
    pub has_own_start_timeout: bool,
    pub shapes: Vec<Shape>,
    /// In the order of their numbers; helpers are last.
    pub ranks: Vec<Rank>,
}

impl Job {
    /// The name under `jobs`, which a swept job's cells share.
    pub fn declared_name(&self) -> &str {
        declared_name(&self.name)
    }
}

/// What holds for a job's ranks together.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub framework: Framework,
    pub spread: bool,
    pub exclusive: bool,
    pub restarts: Restarts,
    pub timeout_seconds: Option<u64>,
    pub start_timeout_seconds: Option<u64>,
    /// From SIGTERM to SIGKILL.
    pub stop_grace_seconds: u64,
    pub stall_timeout_seconds: Option<u64>,
    pub priority_class: Option<String>,
    pub gang: Option<GangScheduling>,
}

/// How often the whole gang may start again.
#[derive(Clone, Debug, PartialEq)]
pub enum Restarts {
    /// Failures and disruptions count together.
    Total(u32),
    ByKind {
        failures: u32,
        disruptions: u32,
        fatal_exit_codes: BTreeSet<i32>,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct GangScheduling {
    pub scheduler: Scheduler,
    pub queue: Option<String>,
    pub scheduler_name: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rank {
    pub role: String,
    pub index: u32,
    pub helper: bool,
    /// How often a helper may restart alone in one attempt.
    pub restarts: u32,
    pub node: Option<String>,
    /// A position in the job's shapes.
    pub shape: usize,
}

/// What the ranks of one role to which the same overrides apply have in common.
#[derive(Clone, Debug)]
pub struct Shape {
    pub image: Image,
    pub settings: Settings,
    /// Words to append to the image's own command, which is known only once the image is.
    pub image_arguments: Vec<String>,
    pub(crate) span: Span,
}

/// Everything that decides a rank's image.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Image {
    pub base: Base,
    pub platform: Option<String>,
    pub workspaces: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub command: Option<Vec<Template>>,
    /// Whether the image's entrypoint stays, with `command` as its arguments.
    pub keeps_entrypoint: bool,
    pub working_dir: Option<String>,
    pub processes: u32,
    pub env: BTreeMap<String, Template>,
    /// The names of variables to take from the caller. None is in `env` too.
    pub pass_env: BTreeSet<String>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    /// Those of [`DEFAULT_ANNOTATIONS`] that the pod does without.
    pub removed_annotations: BTreeSet<String>,
    pub node_selector: BTreeMap<String, String>,
    pub resources: BTreeMap<String, String>,
    pub tolerations: Vec<Value>,
    pub volumes: Vec<Value>,
    pub secrets: Vec<String>,
    /// Fragments of a Pod, to merge in this order.
    pub pod: Vec<Value>,
    /// Long options of sbatch, without their dashes.
    pub slurm: BTreeMap<String, String>,
}

impl Settings {
    /// About how many bytes the settings take when written out.
    pub(crate) fn text_size(&self) -> usize {
        const PER_SHAPE: usize = 160;
        const PER_ITEM: usize = 3;
        let mut sizes: Vec<usize> = self.templates().map(Template::text_size).collect();
        sizes.extend(
            self.env.keys().chain(&self.pass_env).chain(&self.secrets).chain(&self.working_dir).map(String::len),
        );
        for map in [&self.labels, &self.annotations, &self.node_selector, &self.resources, &self.slurm] {
            sizes.extend(map.iter().map(|(name, value)| name.len() + value.len()));
        }
        for fragments in [&self.tolerations, &self.volumes, &self.pod] {
            sizes.extend(fragments.iter().map(|fragment| fragment.to_string().len()));
        }
        PER_SHAPE + PER_ITEM * sizes.len() + sizes.iter().sum::<usize>()
    }

    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        self.command.iter().flatten().chain(self.env.values())
    }
}
