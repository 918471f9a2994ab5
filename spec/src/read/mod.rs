//! From a file's text to a checked [`Workflow`].

mod base;
mod job;
mod order;
mod python;
mod reader;
mod role;
mod settings;
mod workspace;

use std::collections::BTreeMap;
use std::path::Path;

use self::reader::{Reader, some_text, word};
use crate::model::{Backend, Kubernetes, Workflow, Workspace};
use crate::problem::{Problem, Problems, Source};
use crate::values::{self, Fault, suggest};
use crate::yaml::{self, Node};
use crate::{limits, schema};

pub struct Options {
    /// Replacements for the file's params.
    pub params: Vec<(String, String)>,
    /// These two say what is wrong with a name, since this crate does not know the grammar of images.
    pub check_image: fn(&str) -> Result<(), String>,
    pub check_repository: fn(&str) -> Result<(), String>,
}

/// What a job is read against.
struct Scope<'a> {
    options: &'a Options,
    /// The workflow file's folder.
    root: &'a Path,
    /// `None` stands for a workspace with faults of its own.
    workspaces: &'a BTreeMap<String, Option<Workspace>>,
    jobs: &'a [&'a str],
}

pub fn load(source: Source, options: &Options) -> Result<Workflow, Problems> {
    let documents = yaml::parse(&source.text).map_err(|problem| source.problems(vec![problem]))?;
    let mut reader = Reader::default();
    let workflow = match &documents[..] {
        [node] => read_workflow(&mut reader, node, &source, options),
        [] => {
            let message = format!("{} is empty", source.path.display());
            reader.problems.push(Problem::general(message, "`podwright init` writes a workflow to start from"));
            None
        }
        [_, second, ..] => {
            reader.fault(second.span, "a second YAML document begins here", "keep one workflow in each file");
            None
        }
    };
    let problems = || yaml::pasted_space(&source.text).map_or_else(|| reader.problems.clone(), |cause| vec![cause]);
    workflow.filter(|_| reader.problems.is_empty()).ok_or_else(|| source.problems(problems()))
}

fn read_workflow(reader: &mut Reader, node: &Node, source: &Source, options: &Options) -> Option<Workflow> {
    if let Some(kind) = node.get("kind").filter(|_| node.get("apiVersion").is_some()) {
        let hint = "`podwright import FILE` converts a Kubeflow job";
        reader.fault(kind.span, "this is a Kubernetes manifest, not a workflow", hint);
        return None;
    }
    // A later format may have any keys, so its version is the only useful complaint.
    if let Some(version) = node.get("version").filter(|version| version.text() != Some("1")) {
        let hint = "write `version: 1`, or upgrade Podwright for a later format";
        reader.fault(version.span, "this Podwright reads only version 1", hint);
        return None;
    }
    let folder = source.path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let root = folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
    let fields = reader.fields(node, schema::WORKFLOW, "the workflow");
    read_params(reader, fields.get("params"), options);

    let workspaces = reader.entries(fields.get("workspaces")).into_iter();
    let workspaces = workspaces.map(|entry| (entry.key.clone(), workspace::read(reader, entry, &root))).collect();
    let entries = reader.entries(fields.get("jobs"));
    if let Some(jobs) = fields.get("jobs").filter(|_| entries.is_empty() && reader.faults == 0) {
        reader.fault(jobs.span, "the workflow has no job", "add one, with its `roles`");
    }
    let names: Vec<&str> = entries.iter().map(|entry| entry.key.as_str()).collect();
    let scope = Scope { options, root: &root, workspaces: &workspaces, jobs: &names };
    let (mut jobs, mut ranks) = (Vec::new(), 0);
    for entry in entries {
        let job = job::read(reader, entry, &scope);
        ranks += job.ranks.len();
        if ranks > limits::RANKS_IN_WORKFLOW {
            let message = format!("the workflow passes the limit of {} ranks", limits::RANKS_IN_WORKFLOW);
            reader.fault(entry.key_span, message, "split it into several workflows");
            return None;
        }
        jobs.push((job, entry.key_span));
    }
    let repository = |text: &str| match (options.check_repository)(text) {
        Ok(()) => Ok(text.to_owned()),
        Err(fault) => Err(Fault::new(fault, "name one repository, as ghcr.io/acme/project")),
    };
    Some(Workflow {
        jobs: order::by_needs(reader, jobs),
        registry: reader.value(fields.get("registry"), repository),
        backend: reader.value(fields.get("backend"), word(Backend::WORDS, Backend::from_word)),
        kubernetes: fields.get("kubernetes").map(|node| read_kubernetes(reader, node, options)).unwrap_or_default(),
        storage: fields.get("storage").map(|node| settings::volume(reader, node, false)),
        name: reader.value(fields.get("name"), values::name)?,
        workspaces: workspaces.into_iter().filter_map(|(name, workspace)| Some((name, workspace?))).collect(),
        warnings: source.problems(std::mem::take(&mut reader.warnings)).list,
        source: source.clone(),
        root,
    })
}

fn read_params(reader: &mut Reader, node: Option<&Node>, options: &Options) {
    for entry in reader.entries(node) {
        reader.check(entry.key_span, values::variable_name(&entry.key));
        if entry.node.is_null() && !options.params.iter().any(|(name, _)| *name == entry.key) {
            let hint = format!("pass --set {}=VALUE, or give it a default", entry.key);
            reader.fault(entry.key_span, format!("the param `{}` has no value", entry.key), hint);
        }
        let value = if entry.node.is_null() { None } else { reader.raw(&entry.node) };
        reader.params.insert(entry.key.clone(), value.unwrap_or("1").to_owned());
    }
    for (name, value) in &options.params {
        if let Some(known) = reader.params.get_mut(name) {
            known.clone_from(value);
            continue;
        }
        let hint = match reader.params.is_empty() {
            true => "declare it under `params`".to_owned(),
            false => suggest(name, reader.params.keys().map(String::as_str)),
        };
        reader.problems.push(Problem::general(format!("--set names `{name}`, which is not a param"), hint));
    }
}

fn read_kubernetes(reader: &mut Reader, node: &Node, options: &Options) -> Kubernetes {
    let fields = reader.fields(node, schema::KUBERNETES, "`kubernetes`");
    Kubernetes {
        context: reader.value(fields.get("context"), some_text),
        namespace: reader.value(fields.get("namespace"), values::name),
        service_account: reader.value(fields.get("serviceAccount"), values::object_name),
        image_pull_secrets: reader.values(fields.get("imagePullSecrets"), values::object_name),
        supervisor_image: reader.value(fields.get("supervisorImage"), |text| image(text, options)),
    }
}

fn image(text: &str, options: &Options) -> Result<String, Fault> {
    let hint = "write a reference such as python:3.11-slim, or scratch, oci:DIR or docker-archive:FILE";
    (options.check_image)(text).map(|()| text.to_owned()).map_err(|fault| Fault::new(fault, hint))
}
