//! The stored form of a gang.

use std::collections::{BTreeMap, BTreeSet};

use podwright_spec::{
    Backend as BackendKind, DEFAULT_STOP_GRACE_SECONDS, Framework, GangScheduling, Policy, Rank, Restarts, Scheduler,
    Settings, SlurmRuntime, Template, TemplatePart, Variable,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::dev::StoredDev;
use crate::plan::{Files, Gang, Payload, Shape, SharedPackages, SlurmSetup};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct StoredGang {
    backend: String,
    policy: StoredPolicy,
    ranks: Vec<StoredRank>,
    shapes: Vec<StoredShape>,
    /// A run's inputs. Empty in a plan.
    pub inputs: BTreeMap<String, String>,
    storage: Option<Value>,
    service_account: Option<String>,
    image_pull_secrets: Vec<String>,
    engine: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    slurm: Option<StoredSlurm>,
    #[serde(skip_serializing_if = "Option::is_none")]
    dev: Option<StoredDev>,
}

#[derive(Serialize, Deserialize)]
struct StoredSlurm {
    runtime: String,
    setup: Vec<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredPolicy {
    framework: String,
    spread: bool,
    exclusive: bool,
    /// 0 beside `restarts_by_kind`.
    restarts: u32,
    restarts_by_kind: Option<StoredRestarts>,
    timeout_seconds: Option<u64>,
    start_timeout_seconds: Option<u64>,
    /// Absent at its default.
    stop_grace_seconds: Option<u64>,
    stall_timeout_seconds: Option<u64>,
    priority_class: Option<String>,
    gang: Option<StoredGangScheduling>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredRestarts {
    failures: u32,
    disruptions: u32,
    fatal_exit_codes: BTreeSet<i32>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredGangScheduling {
    scheduler: String,
    queue: Option<String>,
    scheduler_name: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct StoredRank {
    role: String,
    index: u32,
    helper: bool,
    #[serde(default)]
    restarts: u32,
    node: Option<String>,
    shape: usize,
}

/// Has either `image` and `architecture`, or `files`.
#[derive(Serialize, Deserialize)]
struct StoredShape {
    settings: StoredSettings,
    image: Option<String>,
    architecture: Option<String>,
    files: Option<StoredFiles>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredFiles {
    /// The folder that is copied.
    id: String,
    search_paths: BTreeMap<String, Vec<String>>,
    /// The digest of all files. If absent, all are in the folder that is copied.
    id_with_packages: Option<String>,
    #[serde(default)]
    packages: Vec<StoredPackages>,
}

#[derive(Serialize, Deserialize)]
struct StoredPackages {
    id: String,
    path: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct StoredSettings {
    command: Option<Vec<StoredTemplate>>,
    keeps_entrypoint: bool,
    working_dir: Option<String>,
    processes: u32,
    env: BTreeMap<String, StoredTemplate>,
    pass_env: BTreeSet<String>,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    removed_annotations: BTreeSet<String>,
    node_selector: BTreeMap<String, String>,
    resources: BTreeMap<String, String>,
    tolerations: Vec<Value>,
    volumes: Vec<Value>,
    secrets: Vec<String>,
    pod: Vec<Value>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    slurm: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct StoredTemplate(Vec<StoredPart>);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum StoredPart {
    Text(String),
    Variable {
        #[serde(with = "StoredVariable")]
        of: Variable,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Variable", rename_all = "camelCase")]
enum StoredVariable {
    Rank,
    Index,
    Role,
    Size,
    Leader,
    Port,
    Output,
    JobOutput(String),
    JobCells(String),
    JobValue { job: String, name: String },
}

fn unknown(what: &str, word: &str) -> String {
    format!("this release knows no {what} {word:?}")
}

impl StoredGang {
    pub(super) fn new(gang: &Gang) -> Self {
        let stored_rank = |rank: &Rank| StoredRank {
            role: rank.role.clone(),
            index: rank.index,
            helper: rank.helper,
            restarts: rank.restarts,
            node: rank.node.clone(),
            shape: rank.shape,
        };
        Self {
            backend: gang.backend.to_string(),
            policy: StoredPolicy::new(&gang.policy),
            ranks: gang.ranks.iter().map(stored_rank).collect(),
            shapes: gang.shapes.iter().map(StoredShape::new).collect(),
            inputs: BTreeMap::new(),
            storage: gang.storage.clone(),
            service_account: gang.service_account.clone(),
            image_pull_secrets: gang.image_pull_secrets.clone(),
            engine: gang.engine.clone(),
            slurm: gang.slurm.clone().map(|it| StoredSlurm { runtime: it.runtime.to_string(), setup: it.lines }),
            dev: gang.dev.as_ref().map(StoredDev::new),
        }
    }

    /// The lowest version whose readers know all that this gang uses.
    pub(super) fn version(&self) -> u32 {
        let policy = &self.policy;
        let is_new = self.dev.is_some()
            || self.slurm.is_some()
            || policy.restarts_by_kind.is_some()
            || policy.stop_grace_seconds.is_some()
            || policy.stall_timeout_seconds.is_some()
            || policy.priority_class.is_some()
            || self.ranks.iter().any(|rank| rank.restarts > 0)
            || self.shapes.iter().any(StoredShape::needs_version_2);
        if is_new { 2 } else { 1 }
    }

    pub(super) fn into_gang(self) -> Result<Gang, String> {
        if self.ranks.is_empty() {
            return Err("it has no ranks".to_owned());
        }
        let mut ranks = Vec::new();
        for StoredRank { role, index, helper, restarts, node, shape } in self.ranks {
            if shape >= self.shapes.len() {
                return Err(format!("a rank has shape {shape}, and there are only {}", self.shapes.len()));
            }
            ranks.push(Rank { role, index, helper, restarts, node, shape });
        }
        let dev = self.dev.map(|dev| dev.into_dev(self.shapes.len())).transpose()?;
        let mut slurm = None;
        if let Some(StoredSlurm { runtime, setup }) = self.slurm {
            let runtime = SlurmRuntime::from_word(&runtime).ok_or_else(|| unknown("runtime", &runtime))?;
            slurm = Some(SlurmSetup { runtime, lines: setup });
        }
        Ok(Gang {
            backend: BackendKind::from_word(&self.backend).ok_or_else(|| unknown("backend", &self.backend))?,
            policy: self.policy.into_policy()?,
            ranks,
            shapes: self.shapes.into_iter().map(StoredShape::into_shape).collect::<Result<_, _>>()?,
            storage: self.storage,
            service_account: self.service_account,
            image_pull_secrets: self.image_pull_secrets,
            engine: self.engine,
            slurm,
            dev,
        })
    }
}

impl StoredPolicy {
    fn new(policy: &Policy) -> Self {
        let gang = policy.gang.clone().map(|gang| StoredGangScheduling {
            scheduler: gang.scheduler.to_string(),
            queue: gang.queue,
            scheduler_name: gang.scheduler_name,
        });
        let (restarts, restarts_by_kind) = match policy.restarts.clone() {
            Restarts::Total(count) => (count, None),
            Restarts::ByKind { failures, disruptions, fatal_exit_codes } => {
                (0, Some(StoredRestarts { failures, disruptions, fatal_exit_codes }))
            }
        };
        Self {
            framework: policy.framework.to_string(),
            spread: policy.spread,
            exclusive: policy.exclusive,
            restarts,
            restarts_by_kind,
            timeout_seconds: policy.timeout_seconds,
            start_timeout_seconds: policy.start_timeout_seconds,
            stop_grace_seconds: Some(policy.stop_grace_seconds)
                .filter(|seconds| *seconds != DEFAULT_STOP_GRACE_SECONDS),
            stall_timeout_seconds: policy.stall_timeout_seconds,
            priority_class: policy.priority_class.clone(),
            gang,
        }
    }

    fn into_policy(self) -> Result<Policy, String> {
        let mut gang = None;
        if let Some(StoredGangScheduling { scheduler, queue, scheduler_name }) = self.gang {
            let scheduler = Scheduler::from_word(&scheduler).ok_or_else(|| unknown("scheduler", &scheduler))?;
            gang = Some(GangScheduling { scheduler, queue, scheduler_name });
        }
        let restarts = match self.restarts_by_kind {
            None => Restarts::Total(self.restarts),
            Some(StoredRestarts { failures, disruptions, fatal_exit_codes }) => {
                Restarts::ByKind { failures, disruptions, fatal_exit_codes }
            }
        };
        Ok(Policy {
            framework: Framework::from_word(&self.framework).ok_or_else(|| unknown("framework", &self.framework))?,
            spread: self.spread,
            exclusive: self.exclusive,
            restarts,
            timeout_seconds: self.timeout_seconds,
            start_timeout_seconds: self.start_timeout_seconds,
            stop_grace_seconds: self.stop_grace_seconds.unwrap_or(DEFAULT_STOP_GRACE_SECONDS),
            stall_timeout_seconds: self.stall_timeout_seconds,
            priority_class: self.priority_class,
            gang,
        })
    }
}

impl StoredShape {
    fn new(shape: &Shape) -> Self {
        Self {
            settings: StoredSettings::new(shape.settings.clone()),
            image: shape.payload.image().map(str::to_owned),
            architecture: shape.payload.architecture().map(str::to_owned),
            files: shape.payload.files().cloned().map(StoredFiles::new),
        }
    }

    fn needs_version_2(&self) -> bool {
        self.settings.keeps_entrypoint
            || !self.settings.pass_env.is_empty()
            || self
                .settings
                .command
                .iter()
                .flatten()
                .chain(self.settings.env.values())
                .any(StoredTemplate::needs_version_2)
            || !self.settings.removed_annotations.is_empty()
            || self.files.as_ref().is_some_and(|files| !files.packages.is_empty())
    }

    fn into_shape(self) -> Result<Shape, String> {
        let payload = match (self.image, self.architecture, self.files) {
            (Some(name), Some(architecture), None) => Payload::Image { name, architecture },
            (None, None, Some(files)) => Payload::Files(files.into_files()),
            _ => return Err("each shape must have either an image or files".to_owned()),
        };
        Ok(Shape { settings: self.settings.into_settings(), payload })
    }
}

impl StoredFiles {
    fn new(files: Files) -> Self {
        let packages = files.packages.into_iter().map(|SharedPackages { id, path }| StoredPackages { id, path });
        Self {
            id: files.copied,
            search_paths: files.search_paths,
            id_with_packages: Some(files.id),
            packages: packages.collect(),
        }
    }

    fn into_files(self) -> Files {
        let packages = self.packages.into_iter().map(|StoredPackages { id, path }| SharedPackages { id, path });
        Files {
            id: self.id_with_packages.unwrap_or_else(|| self.id.clone()),
            copied: self.id,
            packages: packages.collect(),
            search_paths: self.search_paths,
        }
    }
}

impl StoredSettings {
    fn new(settings: Settings) -> Self {
        Self {
            command: settings.command.map(|words| words.iter().map(StoredTemplate::new).collect()),
            keeps_entrypoint: settings.keeps_entrypoint,
            working_dir: settings.working_dir,
            processes: settings.processes,
            env: settings.env.into_iter().map(|(name, value)| (name, StoredTemplate::new(&value))).collect(),
            pass_env: settings.pass_env,
            labels: settings.labels,
            annotations: settings.annotations,
            removed_annotations: settings.removed_annotations,
            node_selector: settings.node_selector,
            resources: settings.resources,
            tolerations: settings.tolerations,
            volumes: settings.volumes,
            secrets: settings.secrets,
            pod: settings.pod,
            slurm: settings.slurm,
        }
    }

    fn into_settings(self) -> Settings {
        Settings {
            command: self.command.map(|words| words.into_iter().map(StoredTemplate::into_template).collect()),
            keeps_entrypoint: self.keeps_entrypoint,
            working_dir: self.working_dir,
            processes: self.processes,
            env: self.env.into_iter().map(|(name, value)| (name, value.into_template())).collect(),
            pass_env: self.pass_env,
            labels: self.labels,
            annotations: self.annotations,
            removed_annotations: self.removed_annotations,
            node_selector: self.node_selector,
            resources: self.resources,
            tolerations: self.tolerations,
            volumes: self.volumes,
            secrets: self.secrets,
            pod: self.pod,
            slurm: self.slurm,
        }
    }
}

impl StoredTemplate {
    fn new(template: &Template) -> Self {
        let stored_part = |part: &TemplatePart| match part {
            TemplatePart::Text(text) => StoredPart::Text(text.clone()),
            TemplatePart::Variable { of } => StoredPart::Variable { of: of.clone() },
        };
        Self(template.parts().iter().map(stored_part).collect())
    }

    fn needs_version_2(&self) -> bool {
        self.0
            .iter()
            .any(|part| matches!(part, StoredPart::Variable { of: Variable::JobCells(_) | Variable::JobValue { .. } }))
    }

    fn into_template(self) -> Template {
        let part = |stored: StoredPart| match stored {
            StoredPart::Text(text) => TemplatePart::Text(text),
            StoredPart::Variable { of } => TemplatePart::Variable { of },
        };
        Template::from_parts(self.0.into_iter().map(part).collect())
    }
}
