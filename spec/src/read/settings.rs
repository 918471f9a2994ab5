//! The settings that `defaults`, a role and an override share, and the rules by which one is applied to another.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::merge::{Merge, merge};
use super::reader::{Fields, Reader, any_text, some_text, word};
use super::{Scope, base, slurm, volumes};
use crate::base::Base;
use crate::model::{DEFAULT_ANNOTATIONS, Entrypoint, Settings};
use crate::schema::{self, Table};
use crate::suggestions::suggest;
use crate::template::Template;
use crate::values::{self, Fault};
use crate::yaml::Node;

/// `None` keeps what was there; `Some(None)`, a null, goes back to the default.
type Replace<T> = Option<Option<T>>;

#[derive(Default)]
pub(super) struct Patch {
    image: Replace<Base>,
    platform: Replace<String>,
    workspaces: Replace<Vec<String>>,
    command: Replace<Vec<Template>>,
    entrypoint: Replace<Entrypoint>,
    working_dir: Replace<String>,
    processes: Replace<u32>,
    pub node: Replace<String>,
    env: Merge<Template>,
    pass_env: Vec<String>,
    labels: Merge<String>,
    annotations: Merge<String>,
    node_selector: Merge<String>,
    resources: Merge<String>,
    tolerations: Vec<Json>,
    volumes: Vec<Json>,
    secrets: Vec<String>,
    pod: Option<Json>,
    slurm: Merge<String>,
}

/// The result of the patches applied so far.
#[derive(Default)]
pub(super) struct Draft {
    pub image: Option<Base>,
    pub entrypoint: Option<Entrypoint>,
    pub platform: Option<String>,
    pub workspaces: Option<Vec<String>>,
    pub processes: Option<u32>,
    pub settings: Settings,
}

impl Draft {
    /// About the number of bytes that it holds, which each role and override multiplies.
    pub(super) fn size(&self) -> usize {
        let image = match &self.image {
            None => 0,
            Some(Base::Named(name)) => name.len(),
            Some(Base::Steps(steps)) => steps.apt.iter().chain(&steps.run).map(String::len).sum(),
            Some(Base::Dockerfile(file)) => file.args.iter().map(|(name, value)| name.len() + value.len()).sum(),
        };
        let workspaces: usize = self.workspaces.iter().flatten().map(String::len).sum();
        let settings = self.settings.text_size();
        image + workspaces + settings
    }
}

impl Patch {
    pub(super) fn read(reader: &mut Reader, fields: &Fields, scope: &Scope) -> Self {
        let present = |key: &str| fields.entry(key).map(|_| fields.get(key));
        let workspace = |name: &str| {
            if scope.workspaces.contains_key(name) {
                Ok(name.to_owned())
            } else if scope.workspaces.is_empty() {
                Err(Fault::not(name, "a workspace", "declare it under `workspaces`"))
            } else {
                Err(Fault::not(name, "a workspace", &suggest(name, scope.workspaces.keys().map(String::as_str))))
            }
        };
        let text = |parse: fn(&str) -> Result<String, Fault>| {
            move |reader: &mut Reader, _: &str, node: &Node| reader.value(Some(node), parse)
        };
        let passed_name = |name: &str| match fields.get("env").and_then(|env| env.get(name)) {
            Some(value) if !value.is_null() => {
                Err(Fault::new(format!("{name} is in both `env` and `passEnv`"), "keep one of them"))
            }
            _ => values::variable_name(name),
        };
        warn_of_keys_among_variables(reader, fields.get("env"));
        Self {
            // A faulty image still counts as given, so that it is not also reported as missing.
            image: present("image").map(|node| node.map(|node| base::read(reader, node, scope).unwrap_or_default())),
            platform: present("platform").map(|node| reader.value(node, values::platform)),
            workspaces: present("workspaces").map(|node| Some(reader.values(node, workspace))),
            command: present("command")
                .map(|node| node.map(|node| reader.command(node, Template::literal, Reader::template))),
            entrypoint: present("entrypoint")
                .map(|node| reader.value(node, word(Entrypoint::WORDS, Entrypoint::from_word))),
            working_dir: present("workingDir").map(|node| reader.value(node, some_text)),
            processes: present("processes").map(|node| reader.value(node, values::count)),
            node: present("node").map(|node| reader.value(node, values::object_name)),
            env: merge(reader, fields.get("env"), values::variable_name, |reader, _, node| reader.template(node)),
            pass_env: reader.values(fields.get("passEnv"), passed_name),
            labels: merge(reader, fields.get("labels"), unreserved_key, text(values::label_value)),
            annotations: merge(reader, fields.get("annotations"), unreserved_key, text(any_text)),
            node_selector: merge(reader, fields.get("nodeSelector"), values::label_key, text(values::label_value)),
            resources: merge(reader, fields.get("resources"), resource_name, |reader, name, node| {
                warn_of_memory_in_bytes(reader, name, node);
                reader.value(Some(node), |text| quantity(name, text))
            }),
            tolerations: reader.items(fields.get("tolerations")).iter().map(|node| toleration(reader, node)).collect(),
            volumes: reader.items(fields.get("volumes")).iter().map(|node| volumes::mounted(reader, node)).collect(),
            secrets: reader.values(fields.get("secrets"), secret_name),
            pod: fields.get("pod").map(|node| pod(reader, node)),
            slurm: slurm::options(reader, fields.get("slurm")),
        }
    }

    pub(super) fn apply(&self, draft: &mut Draft) {
        fn replace<T: Clone>(target: &mut Option<T>, value: &Replace<T>) {
            if let Some(value) = value {
                target.clone_from(value);
            }
        }
        fn merge<T: Clone>(target: &mut BTreeMap<String, T>, changes: &Merge<T>) {
            for (key, value) in changes {
                match value {
                    Some(value) => target.insert(key.clone(), value.clone()),
                    None => target.remove(key),
                };
            }
        }
        let settings = &mut draft.settings;
        replace(&mut draft.image, &self.image);
        replace(&mut draft.entrypoint, &self.entrypoint);
        replace(&mut draft.platform, &self.platform);
        replace(&mut draft.workspaces, &self.workspaces);
        replace(&mut draft.processes, &self.processes);
        replace(&mut settings.command, &self.command);
        replace(&mut settings.working_dir, &self.working_dir);
        merge(&mut settings.env, &self.env);
        // Whichever of `env` and `passEnv` names a variable last decides.
        for (name, _) in &self.env {
            settings.pass_env.remove(name);
        }
        for name in &self.pass_env {
            settings.env.remove(name);
            settings.pass_env.insert(name.clone());
        }
        merge(&mut settings.labels, &self.labels);
        merge(&mut settings.annotations, &self.annotations);
        for (key, value) in &self.annotations {
            if value.is_some() {
                settings.removed_annotations.remove(key);
            } else if DEFAULT_ANNOTATIONS.iter().any(|(name, _)| name == key) {
                settings.removed_annotations.insert(key.clone());
            }
        }
        merge(&mut settings.node_selector, &self.node_selector);
        merge(&mut settings.resources, &self.resources);
        merge(&mut settings.slurm, &self.slurm);
        settings.tolerations.extend_from_slice(&self.tolerations);
        settings.volumes.extend_from_slice(&self.volumes);
        settings.secrets.extend_from_slice(&self.secrets);
        settings.pod.extend(self.pod.clone());
    }
}

/// A key that is indented too far becomes a variable. Those that are likely names of variables are let through.
fn warn_of_keys_among_variables(reader: &mut Reader, env: Option<&Node>) {
    const LIKELY_VARIABLES: [&str; 11] = [
        "name",
        "image",
        "command",
        "platform",
        "timeout",
        "cache",
        "framework",
        "labels",
        "annotations",
        "resources",
        "env",
    ];
    for entry in env.into_iter().flat_map(Node::entries) {
        let is_in = |table: Table| schema::keys(table).any(|key| key.name == entry.key);
        let hint = if LIKELY_VARIABLES.contains(&&*entry.key) {
            continue;
        } else if is_in(schema::DEFAULTS) {
            "write it beside `env`, with the same indentation"
        } else if is_in(schema::JOB) {
            "write it in the job, beside `roles`"
        } else {
            continue;
        };
        let message = format!("`{}` is inside `env`, so it only sets a variable with that name", entry.key);
        reader.warn(entry.key_span, message, hint);
    }
}

/// In other tools, `secrets` lists variables.
fn secret_name(text: &str) -> Result<String, Fault> {
    values::object_name(text).map_err(|fault| match values::variable_name(text) {
        Ok(_) => Fault::new(fault.message, "name a Secret, in lower case; a variable of your shell goes in `passEnv`"),
        Err(_) => fault,
    })
}

/// `sbatch` reads a bare number as megabytes, and no program runs in less than one.
fn warn_of_memory_in_bytes(reader: &mut Reader, resource: &str, node: &Node) {
    if resource == "memory"
        && let Some(bytes @ 1..1_000_000) = node.text().and_then(|text| text.parse::<u32>().ok())
    {
        let message = format!("with no unit, this is {bytes} bytes of memory");
        reader.warn(node.span, message, format!("write {bytes}Mi or {bytes}Gi"));
    }
}

fn unreserved_key(text: &str) -> Result<String, Fault> {
    if text.starts_with("podwright.io/") {
        return Err(Fault::new("keys under podwright.io/ are Podwright's own", "choose another prefix"));
    }
    values::label_key(text)
}

fn resource_name(text: &str) -> Result<String, Fault> {
    const PLAIN: [&str; 4] = ["cpu", "memory", "gpu", "ephemeral-storage"];
    match text {
        "gpu" => Ok(values::GPU.to_owned()),
        "requests" | "limits" => Err(Fault::not(text, "a resource", "write `resources: {cpu: 2}`, which sets both")),
        _ if PLAIN.contains(&text) || text.contains('/') || text.starts_with("hugepages-") => values::label_key(text),
        _ => Err(Fault::not(text, "a resource", &suggest(text, PLAIN.into_iter().chain(["DOMAIN/NAME"])))),
    }
}

fn quantity(resource: &str, text: &str) -> Result<String, Fault> {
    match values::parse_quantity(text) {
        None => Err(Fault::not(text, "a quantity", "write 2, 500m, 512Mi or 16Gi")),
        Some(count) if resource.contains('/') && count.fract() != 0.0 => {
            Err(Fault::not(text, "a whole number", "devices cannot be split"))
        }
        Some(_) if resource == "memory" && text.ends_with('m') => {
            Err(Fault::not(text, "an amount of memory", "`m` means thousandths of a byte; write Mi"))
        }
        Some(_) => Ok(text.to_owned()),
    }
}

fn toleration(reader: &mut Reader, node: &Node) -> Json {
    reader.refuse_other_keys(node, "a toleration", &["key", "operator", "value", "effect", "tolerationSeconds"]);
    reader.fragment(node)
}

fn pod(reader: &mut Reader, node: &Node) -> Json {
    reader.refuse_other_keys(node, "`pod`", &["metadata", "spec"]);
    if let Some(metadata) = node.get("metadata") {
        reader.refuse_other_keys(metadata, "a pod's `metadata`", &["labels", "annotations", "finalizers"]);
        for entry in ["labels", "annotations"].into_iter().filter_map(|key| metadata.get(key)).flat_map(Node::entries) {
            reader.check(entry.key_span, unreserved_key(&entry.key));
        }
    }
    let spec = node.get("spec");
    if let Some(policy) = spec.and_then(|spec| spec.get("restartPolicy")).filter(|node| node.text() != Some("Never")) {
        reader.fault(
            policy.span,
            "a rank cannot restart alone",
            "set `restarts` on the job, which restarts the whole gang",
        );
    }
    for container in spec.and_then(|spec| spec.get("containers")).map_or(&[][..], Node::items) {
        if container.get("name").is_none() {
            reader.fault(container.span, "this container has no name", "the rank's own container is `name: main`");
        }
    }
    reader.fragment(node)
}
