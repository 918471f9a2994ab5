//! Reads only the settings that say where a workflow's runs are.
//!
//! A run must be found and cancelled even when the rest of the file cannot be read: a required param is not set, a
//! workspace's folder is gone, or a job is half edited.

use std::collections::BTreeSet;

use super::reader::{Reader, some_text, word};
use super::{params, parse_document, slurm};
use crate::model::{Backend, Workflow};
use crate::problem::{Problems, Source};
use crate::values::Fault;
use crate::yaml::Node;
use crate::{schema, values};

/// `Ok(None)` if the file leaves it out. A fault matters only to a command that needs this setting.
pub type Setting<T> = Result<Option<T>, Problems>;

#[derive(Clone, Debug)]
pub struct RunLocation {
    pub workflow_name: Setting<String>,
    pub backend: Setting<Backend>,
    pub context: Setting<String>,
    pub namespace: Setting<String>,
    pub slurm_host: Setting<String>,
    pub slurm_root: Setting<String>,
    /// The params that these settings use.
    pub params: BTreeSet<String>,
}

impl Default for RunLocation {
    fn default() -> Self {
        Self {
            workflow_name: Ok(None),
            backend: Ok(None),
            context: Ok(None),
            namespace: Ok(None),
            slurm_host: Ok(None),
            slurm_root: Ok(None),
            params: BTreeSet::new(),
        }
    }
}

impl RunLocation {
    pub fn of(workflow: &Workflow) -> Self {
        Self {
            workflow_name: Ok(Some(workflow.name.clone())),
            backend: Ok(workflow.backend),
            context: Ok(workflow.kubernetes.context.clone()),
            namespace: Ok(workflow.kubernetes.namespace.clone()),
            slurm_host: Ok(workflow.slurm.host.clone()),
            slurm_root: Ok(workflow.slurm.root.clone()),
            params: BTreeSet::new(),
        }
    }

    /// Fails only if the file is not a workflow at all. `replacements` are those of `--set`.
    pub fn read(source: &Source, replacements: &[(String, String)]) -> Result<Self, Problems> {
        let document = parse_document(source)?;
        // The faults of other keys are for the commands that use them.
        let fields = Reader::default().fields(&document, schema::WORKFLOW, "the workflow");
        let mut reader = Reader::default();
        params::read(&mut reader, fields.get("params"), replacements);
        reader.problems.clear();
        let mut settings = SettingReader { reader, source };

        let workflow_name = settings.read(fields.get("name"), values::name);
        let backend = settings.read(fields.get("backend"), word(Backend::WORDS, Backend::from_word));
        let cluster = fields.get("kubernetes").map(|node| Reader::default().fields(node, schema::KUBERNETES, ""));
        let cluster_key = |key| cluster.as_ref().and_then(|fields| fields.get(key));
        let context = settings.read(cluster_key("context"), some_text);
        let namespace = settings.read(cluster_key("namespace"), values::name);
        let site = fields.get("slurm").map(|node| Reader::default().fields(node, schema::SLURM, ""));
        let site_key = |key| site.as_ref().and_then(|fields| fields.get(key));
        let slurm_host = settings.read(site_key("host"), slurm::host);
        let slurm_root = settings.read(site_key("root"), slurm::root);
        Ok(Self {
            workflow_name,
            backend,
            context,
            namespace,
            slurm_host,
            slurm_root,
            params: settings.reader.used_params,
        })
    }
}

struct SettingReader<'a> {
    reader: Reader,
    source: &'a Source,
}

impl SettingReader<'_> {
    fn read<T>(&mut self, node: Option<&Node>, parse: impl Fn(&str) -> Result<T, Fault>) -> Setting<T> {
        let value = self.reader.value(node, parse);
        let problems = std::mem::take(&mut self.reader.problems);
        if problems.is_empty() { Ok(value) } else { Err(self.source.problems(problems)) }
    }
}
