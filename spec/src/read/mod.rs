//! From a file's text to a checked [`Workflow`].

mod base;
mod commas;
mod job;
mod location;
mod matrix;
mod matrix_slips;
mod merge;
mod needs;
mod order;
mod params;
mod python;
mod reader;
mod role;
mod settings;
mod slurm;
mod volumes;
mod workspace;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

pub use self::location::{RunLocation, Setting};
pub use self::matrix::MatrixKey;
use self::matrix::MatrixReader;
use self::order::DeclaredJob;
use self::reader::{Reader, some_text, word};
use crate::model::{Backend, Kubernetes, Slurm, Workflow, Workspace};
use crate::problem::{Problem, Problems, Source};
use crate::values::{self, Fault};
use crate::yaml::{self, Node};
use crate::{limits, schema};

pub struct Options {
    /// Replacements for the file's params.
    pub params: Vec<(String, String)>,
    /// Replacements for the values of a key, in every matrix that has it.
    pub matrix: Vec<MatrixKey>,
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
    /// In the file's order.
    job_names: &'a [&'a str],
    known_jobs: HashSet<&'a str>,
    slurm: &'a Slurm,
}

pub fn load(source: Source, options: &Options) -> Result<Workflow, Problems> {
    let document = parse_document(&source)?;
    let cut_values = commas::cut_values(&document, &source.text);
    let mut reader = Reader::default();
    reader.warnings.clone_from(&cut_values);
    let workflow = read_workflow(&mut reader, &document, &source, options);
    if let Some(workflow) = workflow.filter(|_| reader.problems.is_empty()) {
        return Ok(workflow);
    }
    // What a comma has cut off is seldom a valid key, and the comma is the cause.
    for problem in &mut reader.problems {
        if let Some(cause) = cut_values.iter().find(|cut| cut.span == problem.span) {
            problem.clone_from(cause);
        }
    }
    Err(refuse(&source, reader.problems))
}

/// A no-break space beside a key causes other faults, so it is reported alone.
fn refuse(source: &Source, problems: Vec<Problem>) -> Problems {
    source.problems(yaml::pasted_space(&source.text).map_or(problems, |cause| vec![cause]))
}

/// The file's one document, if it is a workflow of the version that is read here.
fn parse_document(source: &Source) -> Result<Node, Problems> {
    let refusal = |problem: Problem| refuse(source, vec![problem]);
    let mut documents = yaml::parse(&source.text).map_err(refusal)?.into_iter();
    let Some(node) = documents.next() else {
        let message = format!("{} is empty", source.path.display());
        return Err(refusal(Problem::general(message, "`podwright init` writes a workflow to start from")));
    };
    if let Some(second) = documents.next() {
        let hint = "keep one workflow in each file";
        return Err(refusal(Problem::at(second.span, "a second YAML document begins here", hint)));
    }
    if let Some(kind) = node.get("kind")
        && node.get("apiVersion").is_some()
    {
        let hint = "`podwright import FILE` converts a Kubeflow job";
        return Err(refusal(Problem::at(kind.span, "this is a Kubernetes manifest, not a workflow", hint)));
    }
    // A later format may have any keys, so its version is the only useful complaint.
    if let Some(version) = node.get("version")
        && version.text() != Some("1")
    {
        let hint = "write `version: 1`, or upgrade Podwright for a later format";
        return Err(refusal(Problem::at(version.span, "this Podwright reads only version 1", hint)));
    }
    Ok(node)
}

fn read_workflow(reader: &mut Reader, node: &Node, source: &Source, options: &Options) -> Option<Workflow> {
    let folder = source.path.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let root = folder.canonicalize().unwrap_or_else(|_| folder.to_owned());
    let fields = reader.fields(node, schema::WORKFLOW, "the workflow");
    params::read(reader, fields.get("params"), &options.params);
    params::report_unknown(reader, fields.get("jobs"), &options.params);
    // Each is reported once, by `params::read`. A stand-in value lets the rest of the file be checked.
    for name in std::mem::take(&mut reader.unset_params) {
        reader.params.insert(name, "1".to_owned());
    }

    let mut workspaces = BTreeMap::new();
    for entry in reader.entries(fields.get("workspaces")) {
        workspaces.insert(entry.key.clone(), workspace::read(reader, entry, &root));
    }
    let entries = reader.entries(fields.get("jobs"));
    if let Some(jobs) = fields.get("jobs")
        && entries.is_empty()
        && reader.faults == 0
    {
        reader.fault(jobs.span, "the workflow has no job", "add one, with its `roles`");
    }
    let job_names: Vec<&str> = entries.iter().map(|entry| entry.key.as_str()).collect();
    let known_jobs = job_names.iter().copied().collect();
    let slurm = fields.get("slurm").map(|node| slurm::read(reader, node)).unwrap_or_default();
    let scope =
        Scope { slurm: &slurm, options, root: &root, workspaces: &workspaces, job_names: &job_names, known_jobs };
    let mut jobs = Vec::new();
    let mut ranks = 0;
    let mut matrices = MatrixReader::new(&options.matrix);
    let mut params_by_job = BTreeMap::new();
    for entry in entries {
        let used_before = std::mem::take(&mut reader.used_params);
        for job in job::read(reader, entry, &scope, &mut matrices) {
            ranks += job.ranks.len();
            jobs.push(DeclaredJob { job, span: entry.key_span });
        }
        let used_by_job = std::mem::replace(&mut reader.used_params, used_before);
        reader.used_params.extend(used_by_job.iter().cloned());
        params_by_job.insert(entry.key.clone(), used_by_job);
        if ranks > limits::RANKS_IN_WORKFLOW {
            let message = format!("the workflow exceeds the limit of {} ranks", limits::RANKS_IN_WORKFLOW);
            reader.fault(entry.key_span, message, "split it into several workflows");
            return None;
        }
    }
    matrices.check_replacements(reader);
    matrices.warn_of_equal_cells(reader, &jobs);
    needs::name_needed_cells(reader, &mut jobs)?;
    let repository = |text: &str| match (options.check_repository)(text) {
        Ok(()) => Ok(text.to_owned()),
        Err(fault) => Err(Fault::new(fault, "name one repository, as ghcr.io/acme/project")),
    };
    let mut workflow = Workflow {
        jobs: order::by_needs(reader, jobs),
        registry: reader.value(fields.get("registry"), repository),
        backend: reader.value(fields.get("backend"), word(Backend::WORDS, Backend::from_word)),
        kubernetes: fields.get("kubernetes").map(|node| read_kubernetes(reader, node, options)).unwrap_or_default(),
        slurm,
        storage: fields.get("storage").map(|node| volumes::storage(reader, node)),
        name: reader.value(fields.get("name"), values::name)?,
        workspaces: workspaces.into_iter().filter_map(|(name, workspace)| Some((name, workspace?))).collect(),
        warnings: Vec::new(),
        params: reader.params.clone(),
        params_by_job,
        source: source.clone(),
        root,
    };
    params::warn_of_slips(reader, fields.get("jobs"), &options.params);
    workflow.warnings = source.problems(std::mem::take(&mut reader.warnings)).list;
    Some(workflow)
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
