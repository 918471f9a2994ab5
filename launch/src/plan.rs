//! A job's plan: the result of building, and all that launching needs. It names no workflow file, cache or builder.

use std::collections::{BTreeMap, BTreeSet};

use podwright_spec::{
    Backend as BackendKind, Cell, Framework, Policy, Rank, Restarts, Settings, SlurmRuntime, declared_name,
};
use serde_json::Value;

use crate::rank::{Fault, FaultKind};

#[derive(Clone, Debug, PartialEq)]
pub struct JobPlan {
    pub workflow: String,
    /// For a cell, as `train[lr=0.1]`.
    pub job: String,
    pub cell: Option<Cell>,
    /// The jobs and cells that must succeed first.
    pub needs: Vec<String>,
    /// Whether other jobs of the workflow need this one.
    pub has_dependents: bool,
    /// Whether an earlier success may be reused.
    pub cache: bool,
    pub gang: Gang,
    /// A digest of the job's settings and of what its images were made from. Unlike an image's digest, it does not
    /// depend on how layers are packed. Records of release 0.1.0 have none.
    pub fingerprint: Option<String>,
    /// The workflow's params, only for showing: they are in no key. Records of release 0.1.0 have none.
    pub params: BTreeMap<String, String>,
    /// For `--detach`, on backends that need one.
    pub supervisor_image: Option<SupervisorImage>,
}

/// Everything that decides what the ranks do.
#[derive(Clone, Debug, PartialEq)]
pub struct Gang {
    pub backend: BackendKind,
    pub policy: Policy,
    pub ranks: Vec<Rank>,
    pub shapes: Vec<Shape>,
    /// The volume that holds output folders.
    pub storage: Option<Value>,
    pub service_account: Option<String>,
    pub image_pull_secrets: Vec<String>,
    /// The container engine that the images were loaded into.
    pub engine: Option<String>,
    /// Present on Slurm.
    pub slurm: Option<SlurmSetup>,
    /// Present if the ranks are warm.
    pub dev: Option<Dev>,
}

/// What a Slurm job's ranks run in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlurmSetup {
    pub runtime: SlurmRuntime,
    /// For bash, before anything else.
    pub lines: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Dev {
    /// How long an agent waits for a `dev` that has gone.
    pub idle_seconds: u64,
    pub shapes: Vec<DevShape>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DevShape {
    /// The words that start Podwright in such a rank.
    pub program: Vec<String>,
    /// The outermost folders of its workspaces, in an image.
    pub folders: Vec<String>,
    /// Whether the image's user may not write there, whatever the pod's own settings.
    pub needs_copies: bool,
}

/// What the ranks of one role have in common, unless an override sets some apart.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub settings: Settings,
    pub payload: Payload,
}

/// The code that a rank runs.
#[derive(Clone, Debug, PartialEq)]
pub enum Payload {
    Image { name: String, architecture: String },
    Files(Files),
}

/// Stored file trees, for ranks that run without an image.
#[derive(Clone, Debug, PartialEq)]
pub struct Files {
    /// A digest of all the files, packages included.
    pub id: String,
    /// The id of the folder that each rank gets a copy of. It is laid out as an image's root would be.
    pub copied: String,
    pub packages: Vec<SharedPackages>,
    /// Folders to put first in variables such as `PATH`.
    pub search_paths: BTreeMap<String, Vec<String>>,
}

/// Installed dependencies, which are stored once and shared by all ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct SharedPackages {
    pub id: String,
    /// Where they appear, relative to the rank's root.
    pub path: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SupervisorImage {
    pub name: String,
    /// Unknown for an image that the user named.
    pub architecture: Option<String>,
}

impl JobPlan {
    /// The plan for `dev`. A warm rank that is lost is always replaced, and only `dev` ends its program.
    pub fn into_warm(mut self, dev: Dev) -> Self {
        let gang = &mut self.gang;
        gang.policy.restarts = Restarts::Total(u32::MAX);
        gang.policy.timeout_seconds = None;
        gang.policy.stall_timeout_seconds = None;
        // A gang scheduler admits all ranks or none.
        let own_restarts = if gang.policy.gang.is_some() { 0 } else { u32::MAX };
        for rank in &mut gang.ranks {
            rank.restarts = own_restarts;
        }
        gang.dev = Some(dev);
        // No other run has this fingerprint, so `run` never attaches to warm ranks.
        Self { cache: false, fingerprint: Some("dev".to_owned()), ..self }
    }

    /// The name under `jobs`, which a swept job's cells share. Run names and labels have this one.
    pub fn declared_name(&self) -> &str {
        declared_name(&self.job)
    }
}

impl Files {
    /// The ids of the folders that must be in the state folder.
    pub fn stored_ids(&self) -> impl Iterator<Item = &str> {
        std::iter::once(self.copied.as_str()).chain(self.packages.iter().map(|packages| packages.id.as_str()))
    }
}

impl Payload {
    /// The name of its [`Bundle`](crate::Bundle).
    pub fn bundle_id(&self) -> &str {
        match self {
            Self::Image { name, .. } => name.rsplit(':').next().unwrap_or_default(),
            Self::Files(files) => &files.id,
        }
    }

    pub fn image(&self) -> Option<&str> {
        match self {
            Self::Image { name, .. } => Some(name),
            Self::Files(_) => None,
        }
    }

    pub fn architecture(&self) -> Option<&str> {
        match self {
            Self::Image { architecture, .. } => Some(architecture),
            Self::Files(_) => None,
        }
    }

    pub fn files(&self) -> Option<&Files> {
        match self {
            Self::Image { .. } => None,
            Self::Files(files) => Some(files),
        }
    }
}

impl Gang {
    pub fn shape(&self, rank: usize) -> &Shape {
        &self.shapes[self.ranks[rank].shape]
    }

    /// `role-index`, as in the prefix of the rank's output.
    pub fn label(&self, rank: usize) -> String {
        format!("{}-{}", self.ranks[rank].role, self.ranks[rank].index)
    }

    /// The lowest rank of each shape, in the order of ranks.
    pub fn first_rank_of_each_shape(&self) -> Vec<usize> {
        let mut is_covered = vec![false; self.shapes.len()];
        let mut first_ranks = Vec::new();
        for (number, rank) in self.ranks.iter().enumerate() {
            if !is_covered[rank.shape] {
                is_covered[rank.shape] = true;
                first_ranks.push(number);
            }
        }
        first_ranks
    }

    /// Whether the gang can succeed while this rank still runs, as a helper or an MPI worker's sshd does.
    pub(crate) fn is_auxiliary(&self, rank: usize) -> bool {
        self.ranks[rank].helper || (self.policy.framework == Framework::Mpi && rank > 0)
    }

    /// Whether `fatalExitCodes` forbids a restart. What a disrupted rank exits with says nothing of its program.
    pub fn is_fatal(&self, fault: Fault, exit_code: Option<i32>) -> bool {
        if self.dev.is_some() {
            // Unless a signal ended it, the agent has failed, and would again.
            return fault == Fault::Exit && exit_code.is_some_and(|code| code < 128);
        }
        let Restarts::ByKind { fatal_exit_codes, .. } = &self.policy.restarts else { return false };
        fault.kind() == FaultKind::Failure && exit_code.is_some_and(|code| fatal_exit_codes.contains(&code))
    }

    /// The variables that any of its roles takes from the caller.
    pub fn passed_names(&self) -> BTreeSet<&str> {
        self.shapes.iter().flat_map(|shape| &shape.settings.pass_env).map(String::as_str).collect()
    }

    pub(crate) fn any_settings(&self, test: impl Fn(&Settings) -> bool) -> bool {
        self.shapes.iter().any(|shape| test(&shape.settings))
    }
}

#[cfg(test)]
impl JobPlan {
    /// A job of one role, `worker`, whose last `helpers` ranks are helpers.
    pub(crate) fn example(workers: usize, helpers: usize) -> Self {
        let rank = |index: usize| Rank {
            role: "worker".to_owned(),
            index: index as u32,
            helper: index >= workers,
            restarts: 0,
            node: None,
            shape: 0,
        };
        let policy = Policy {
            framework: Framework::None,
            spread: false,
            exclusive: false,
            restarts: Restarts::Total(0),
            timeout_seconds: None,
            start_timeout_seconds: Some(900),
            stop_grace_seconds: podwright_spec::DEFAULT_STOP_GRACE_SECONDS,
            stall_timeout_seconds: None,
            priority_class: None,
            gang: None,
        };
        let shape = Shape {
            settings: Settings { processes: 1, ..Settings::default() },
            payload: Payload::Image { name: "example@sha256:00".to_owned(), architecture: "amd64".to_owned() },
        };
        Self {
            workflow: "resnet".to_owned(),
            job: "train".to_owned(),
            cell: None,
            needs: Vec::new(),
            has_dependents: false,
            cache: true,
            gang: Gang {
                backend: BackendKind::CLUSTER,
                policy,
                ranks: (0..workers + helpers).map(rank).collect(),
                shapes: vec![shape],
                storage: None,
                service_account: None,
                image_pull_secrets: Vec::new(),
                engine: None,
                slurm: None,
                dev: None,
            },
            fingerprint: Some("sources".to_owned()),
            params: BTreeMap::new(),
            supervisor_image: None,
        }
    }
}
