//! Converts a Kubeflow job into a workflow. Its program sees what it saw under Kubeflow, or the difference is named.

mod gang;
mod operator_variables;
mod overlay;
mod pod;
mod references;
mod replica_job;
mod runtime;
mod train_job;
mod unread;
mod write;

use self::runtime::Runtimes;
use self::unread::{Notes, UnreadKeys};
use self::write::{Map, Yaml};
use crate::problem::{Problem, Problems, Source};
use crate::values::tidy_name;
use crate::yaml::{self, Node};

const UNNAMED: &str = "imported";

pub struct Imported {
    pub workflow: String,
    /// What was left out or works differently, each at its place in the manifest.
    pub notes: Problems,
}

pub fn import_kubeflow(source: &Source) -> Result<Imported, Problems> {
    let refuse = |problem| source.problems(vec![problem]);
    let parsed = yaml::parse(&source.text).map_err(refuse)?;
    let mut documents = Vec::new();
    for node in &parsed {
        documents.extend(node.get("items").map_or(std::slice::from_ref(node), Node::items));
    }
    let runtimes = Runtimes::among(&documents);
    let mut notes = Notes::default();
    let mut top = Map::default();
    let mut jobs = Map::default();
    let mut cluster = Map::default();
    for node in documents {
        let kind = node.get("kind").and_then(Node::text).unwrap_or("document");
        let replica_kind = replica_job::KINDS.iter().find(|known| known.name == kind);
        if replica_kind.is_none() && kind != "TrainJob" {
            if !runtime::KINDS.contains(&kind) {
                notes.add(node.span, format!("this {kind} is not converted"), "apply it with kubectl as before");
            }
            continue;
        }
        let mut manifest = UnreadKeys::new(node);
        manifest.skip(&["apiVersion", "kind", "status"]);
        let name = read_metadata(manifest.take("metadata"), &mut cluster, &mut notes);
        let spec =
            manifest.take("spec").ok_or_else(|| refuse(Problem::at(node.span, "this job has no `spec`", "add it")))?;
        manifest.report_rest(&mut notes);
        let job_name = if jobs.is_empty() { "train".to_owned() } else { jobs.unused_key(&name) };
        if jobs.is_empty() {
            top.set("version", Yaml::plain("1"));
            top.set("name", Yaml::text(&name));
        }
        let job = match replica_kind {
            Some(kind) => replica_job::convert(kind, &name, spec, &mut notes),
            None => {
                let runtime = runtimes.find(node, spec).map_err(refuse)?;
                train_job::convert(&name, spec, runtime, &mut jobs, &mut notes)
            }
        };
        jobs.set(&job_name, Yaml::Map(job.map_err(refuse)?));
    }
    if jobs.is_empty() {
        let message = format!("{} holds no Kubeflow job", source.path.display());
        return Err(refuse(Problem::general(message, "import reads TrainJob, PyTorchJob, TFJob, MPIJob and JAXJob")));
    }
    top.set("backend", Yaml::plain("kubernetes"));
    top.set_unless_empty("kubernetes", Yaml::Map(cluster));
    top.set("jobs", Yaml::Map(jobs));
    Ok(Imported { workflow: top.to_yaml(), notes: source.problems(notes.0) })
}

fn read_metadata(node: Option<&Node>, cluster: &mut Map, notes: &mut Notes) -> String {
    let Some(node) = node else { return UNNAMED.to_owned() };
    let mut metadata = UnreadKeys::new(node);
    metadata.skip(&["uid", "resourceVersion", "creationTimestamp", "generation", "managedFields"]);
    let (name, prefix) = (metadata.text("name"), metadata.text("generateName"));
    if let Some(namespace) = metadata.take("namespace") {
        match cluster.get("namespace") {
            Some(first) if *first != Yaml::copy(namespace) => {
                notes.add(
                    namespace.span,
                    "a workflow has one namespace, and the first job's is kept",
                    "import this job separately",
                );
            }
            _ => cluster.set("namespace", Yaml::copy(namespace)),
        }
    }
    metadata.report_rest(notes);
    name.or(prefix).and_then(tidy_name).unwrap_or_else(|| UNNAMED.to_owned())
}
