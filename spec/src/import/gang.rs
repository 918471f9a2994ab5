//! What every kind of job converts alike: its roles' pod templates, and the settings that move from those to the job.

use super::pod::{self, CommandUse, PodRules};
use super::unread::Notes;
use super::write::{self, Map, Yaml};
use crate::model::{DEFAULT_STOP_GRACE_SECONDS, Framework};
use crate::problem::{Problem, Span};
use crate::yaml::Node;

pub(super) const NAME_A_SCHEDULER: &str = "name your scheduler: `gang: {scheduler: volcano, queue: NAME}`";

pub(super) struct Gang {
    job: Map,
    roles: Map,
    framework: Framework,
    /// The keys of a pod's `spec` that the job has taken over.
    moved_keys: Vec<&'static str>,
}

/// A role as Kubeflow has it.
pub(super) struct Replicas<'a> {
    pub name: &'a str,
    pub span: Span,
    pub count: Yaml,
    pub template: &'a Node,
    /// The name of the container that is the rank.
    pub container: &'a str,
    /// The variables that the operator sets over the template's own.
    pub operator_variables: &'a [&'a str],
}

impl Gang {
    /// `settings` are the job's own; `templates` are those of all its roles.
    pub(super) fn new(framework: Framework, settings: Map, templates: &[&Node]) -> Self {
        let mut job = Map::default();
        if framework != Framework::None {
            job.set("framework", Yaml::plain(&framework.to_string()));
        }
        job.extend(settings);
        let mut gang = Self { job, roles: Map::default(), framework, moved_keys: Vec::new() };
        gang.move_priority_class(templates);
        gang.move_grace_period(templates);
        gang
    }

    /// Roles that differ keep theirs in `pod`.
    fn move_priority_class(&mut self, templates: &[&Node]) {
        const KEY: &str = "priorityClassName";
        let classes = spec_values(templates, KEY);
        if let Some(&Some(class)) = classes.first()
            && classes.iter().all(|other| *other == Some(class))
        {
            self.job.set("priorityClass", Yaml::text(class));
            self.moved_keys.push(KEY);
        }
    }

    /// A gang stops as one, so all get the longest.
    fn move_grace_period(&mut self, templates: &[&Node]) {
        const KEY: &str = "terminationGracePeriodSeconds";
        let mut longest = 1;
        for text in spec_values(templates, KEY) {
            match text.map_or(Ok(DEFAULT_STOP_GRACE_SECONDS), str::parse) {
                Ok(seconds) => longest = seconds.max(longest),
                Err(_) => return,
            }
        }
        if longest != DEFAULT_STOP_GRACE_SECONDS {
            self.job.set("stopGrace", Yaml::text(&format!("{longest}s")));
        }
        self.moved_keys.push(KEY);
    }

    pub(super) fn convert_role(&self, replicas: &Replicas, notes: &mut Notes) -> Result<Map, Problem> {
        let mut role = Map::default();
        if replicas.count != Yaml::plain("1") {
            role.set("replicas", replicas.count.clone());
        }
        if self.framework == Framework::Tensorflow && matches!(replicas.name, "ps" | "evaluator") {
            role.set("helper", Yaml::plain("true"));
        }
        let command_use = match (self.framework, replicas.name) {
            (Framework::Mpi, "launcher") => CommandUse::Wrapped,
            (Framework::Mpi, _) => CommandUse::Replaced,
            _ => CommandUse::AsWritten,
        };
        let rules = PodRules {
            container: replicas.container,
            command_use,
            moved_keys: &self.moved_keys,
            operator_variables: replicas.operator_variables,
        };
        pod::convert(replicas.template, &rules, &mut role, notes)?;

        if command_use == CommandUse::Replaced {
            let hint = "the image needs sshd, which Podwright starts in place of the worker's command";
            notes.add(replicas.span, "MPI workers are reached over ssh, on port 2222", hint);
        } else if command_use == CommandUse::Wrapped && role.get("command").is_none() {
            let hint = "write the image's entrypoint and its arguments as the container's `command`";
            return Err(Problem::at(replicas.span, "the launcher has no `command`", hint));
        }
        Ok(role)
    }

    /// A replica type that is written twice becomes two roles.
    pub(super) fn add_role(&mut self, replicas: &Replicas, role: Map, notes: &mut Notes) {
        if self.framework == Framework::Tensorflow
            && let Some(Yaml::Map(first)) = self.roles.get(replicas.name).cloned()
        {
            // TensorFlow knows a task by its role's name, so there the second must stay within the first.
            let hint = "TensorFlow's roles are its task types, so it cannot be a role of its own";
            notes.add(replicas.span, format!("the second `{}` became an override", replicas.name), hint);
            return self.roles.set(replicas.name, Yaml::Map(write::with_override(first, &role)));
        }
        let name = self.roles.unused_key(replicas.name);
        self.roles.set(&name, Yaml::Map(role));
    }

    pub(super) fn into_job(mut self) -> Map {
        self.job.set_unless_empty("defaults", Yaml::Map(write::take_defaults(&mut self.roles)));
        self.job.set("roles", write::named_list(self.roles));
        self.job
    }
}

impl<'a> Replicas<'a> {
    pub(super) fn main_container(&self) -> Option<&'a Node> {
        pod::main_container(self.template, self.container)
    }
}

fn spec_values<'a>(templates: &[&'a Node], key: &str) -> Vec<Option<&'a str>> {
    templates.iter().map(|template| template.get("spec")?.get(key)?.text()).collect()
}

/// Kubeflow makes a preempted or evicted pod again without counting it, so its limit is one of failures.
pub(super) fn restarts(limit: Yaml) -> Yaml {
    let mut restarts = Map::default();
    restarts.set("failures", limit);
    Yaml::Map(restarts)
}

pub(super) fn set_processes(role: &mut Map, count: u32) {
    if count != 1 {
        role.set("processes", Yaml::plain(&count.to_string()));
    }
}

pub(super) fn refuse_elastic_policy(policy: Option<&Node>) -> Result<(), Problem> {
    let Some(policy) = policy else { return Ok(()) };
    let hint = "a gang has a fixed size: remove `elasticPolicy`, and use `restarts` with checkpoints";
    Err(Problem::at(policy.span, "jobs with an `elasticPolicy` cannot be imported", hint))
}
