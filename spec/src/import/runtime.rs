//! A TrainJob's runtime: where it is in the file, and its pod templates with the TrainJob's changes.

use super::overlay;
use super::unread::{Notes, UnreadKeys};
use crate::problem::{Problem, Span};
use crate::yaml::{Node, Value};

pub(super) const KINDS: [&str; 2] = ["ClusterTrainingRuntime", "TrainingRuntime"];
const STEP_LABEL: &str = "trainer.kubeflow.org/trainjob-ancestor-step";

pub(super) struct Runtimes<'a>(Vec<&'a Node>);

/// One of a runtime's `replicatedJobs`.
pub(super) struct ReplicatedJob<'a> {
    pub name: &'a str,
    pub span: Span,
    /// Which part of the TrainJob applies to it: `trainer`, `dataset-initializer` or `model-initializer`.
    pub step: Option<&'a str>,
    /// The jobs that must have completed first.
    pub needs: Vec<&'a str>,
    pub backoff_limit: Option<&'a Node>,
    pub template: Node,
}

fn at<'a>(node: &'a Node, path: &[&str]) -> Option<&'a Node> {
    path.iter().try_fold(node, |node, key| node.get(key))
}

fn text_at<'a>(node: &'a Node, path: &[&str]) -> Option<&'a str> {
    at(node, path)?.text()
}

impl<'a> Runtimes<'a> {
    pub(super) fn among(documents: &[&'a Node]) -> Self {
        let is_runtime = |node: &&Node| text_at(node, &["kind"]).is_some_and(|kind| KINDS.contains(&kind));
        Self(documents.iter().copied().filter(is_runtime).collect())
    }

    /// The `spec` of the runtime that a TrainJob names.
    pub(super) fn find(&self, train_job: &Node, spec: &Node) -> Result<&'a Node, Problem> {
        let reference = at(spec, &["runtimeRef", "name"]);
        let reference = reference.ok_or_else(|| Problem::at(spec.span, "this job has no `runtimeRef`", "add it"))?;
        let name = reference.text().unwrap_or_default();
        let kind = text_at(spec, &["runtimeRef", "kind"]).unwrap_or(KINDS[0]);
        let namespace = text_at(train_job, &["metadata", "namespace"]);
        for runtime in &self.0 {
            let own_namespace = text_at(runtime, &["metadata", "namespace"]);
            if text_at(runtime, &["kind"]) == Some(kind)
                && text_at(runtime, &["metadata", "name"]) == Some(name)
                && (own_namespace.is_none() || namespace.is_none() || own_namespace == namespace)
            {
                return runtime
                    .get("spec")
                    .ok_or_else(|| Problem::at(runtime.span, "this runtime has no `spec`", "add it"));
            }
        }
        let hint = format!("add a line `---`, and the output of `kubectl get {} {name} -o yaml`", kind.to_lowercase());
        Err(Problem::at(reference.span, format!("the {kind} {name:?} is not in this file"), hint))
    }
}

impl<'a> ReplicatedJob<'a> {
    pub(super) fn read(node: &'a Node, notes: &mut Notes) -> Result<Self, Problem> {
        let missing = |what: &str| Problem::at(node.span, format!("this replicated job has no {what}"), "add it");
        let mut keys = UnreadKeys::new(node);
        let name = keys.text("name").ok_or_else(|| missing("`name`"))?;
        if let Some(2..) = keys.count("replicas")? {
            let hint = "import it with `replicas: 1`, and give the number of pods as `numNodes`";
            return Err(Problem::at(node.span, "a replicated job with several `replicas` cannot be imported", hint));
        }
        let mut needs = Vec::new();
        // Ranks wait for each other by themselves, so `Ready` needs nothing.
        for dependency in keys.items("dependsOn") {
            if text_at(dependency, &["status"]) == Some("Complete") {
                needs.extend(text_at(dependency, &["name"]));
            }
        }
        let job = keys.take("template").ok_or_else(|| missing("`template`"))?;
        keys.skip(&["groupName"]);
        keys.report_rest(notes);

        let mut spec = UnreadKeys::new(job.get("spec").ok_or_else(|| missing("pod template"))?);
        let template = spec.take("template").ok_or_else(|| missing("pod template"))?;
        let backoff_limit = spec.take("backoffLimit");
        // The controller sets these.
        spec.skip(&["parallelism", "completions", "completionMode"]);
        spec.report_rest(notes);
        let step = [job, template].into_iter().find_map(|node| text_at(node, &["metadata", "labels", STEP_LABEL]));
        Ok(Self { name, span: node.span, step, needs, backoff_limit, template: template.clone() })
    }

    /// Trainer's containers have fixed names: an initializer's is its step, and every other is `node`.
    pub(super) fn container_name(&self) -> &'a str {
        self.step.filter(|step| step.ends_with("-initializer")).unwrap_or("node")
    }

    pub(super) fn container(&mut self) -> Option<&mut Node> {
        let name = self.container_name();
        let containers = overlay::child(overlay::child(&mut self.template, "spec"), "containers");
        let Value::List(containers) = &mut containers.value else { return None };
        let position = containers.iter().position(|container| text_at(container, &["name"]) == Some(name));
        containers.get_mut(position.unwrap_or(0))
    }
}

/// Each release of Trainer has named a TrainJob's changes to the pods in another way.
pub(super) fn apply_overrides(spec: &mut UnreadKeys, jobs: &mut [ReplicatedJob], notes: &mut Notes) {
    for node in spec.items("podSpecOverrides") {
        let mut keys = UnreadKeys::new(node);
        let targets = keys.items("targetJobs");
        let changes = keys.rest();
        for job in targeted(jobs, targets) {
            overlay::merge_entries(overlay::child(&mut job.template, "spec"), changes.iter().copied());
        }
    }
    for node in spec.items("podTemplateOverrides") {
        let mut keys = UnreadKeys::new(node);
        let targets = keys.items("targetJobs");
        let changes = keys.rest();
        for job in targeted(jobs, targets) {
            overlay::merge_entries(&mut job.template, changes.iter().copied());
        }
    }
    for node in spec.items("runtimePatches") {
        let Some(job_set) = at(node, &["trainingRuntimeSpec", "template"]) else { continue };
        note_metadata(job_set, notes);
        for patch in at(job_set, &["spec", "replicatedJobs"]).map_or(&[][..], Node::items) {
            let Some(job_patch) = patch.get("template") else { continue };
            note_metadata(job_patch, notes);
            let changes = at(job_patch, &["spec", "template"]).map_or(&[][..], Node::entries);
            for job in targeted(jobs, std::slice::from_ref(patch)) {
                overlay::merge_entries(&mut job.template, changes);
            }
        }
    }
}

fn targeted<'j, 'a>(jobs: &'j mut [ReplicatedJob<'a>], targets: &[Node]) -> Vec<&'j mut ReplicatedJob<'a>> {
    let is_named = |name: &str| targets.iter().any(|target| target.get("name").unwrap_or(target).text() == Some(name));
    jobs.iter_mut().filter(|job| is_named(job.name)).collect()
}

/// There is no JobSet or Job to have it.
pub(super) fn note_metadata(template: &Node, notes: &mut Notes) {
    if let Some(metadata) = template.get("metadata") {
        UnreadKeys::new(metadata).report_rest(notes);
    }
}
