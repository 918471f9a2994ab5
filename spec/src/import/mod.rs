//! Converts a Kubeflow job into a workflow. What does not carry over is named.

mod pod;
mod unread;
mod write;

use self::pod::CommandUse;
use self::unread::{Notes, UnreadKeys};
use self::write::{Map, Yaml};
use crate::model::Framework;
use crate::problem::{Problem, Problems, Source};
use crate::values::tidy_name;
use crate::yaml::{self, Entry, Node};

const UNNAMED: &str = "imported";

pub struct Imported {
    pub workflow: String,
    /// What was left out or works differently, each at its place in the manifest.
    pub notes: Problems,
}

struct JobKind {
    name: &'static str,
    framework: Framework,
    replica_specs_key: &'static str,
    /// The name of the container that is the rank.
    container: &'static str,
}

const KINDS: [JobKind; 4] = [
    JobKind {
        name: "PyTorchJob",
        framework: Framework::Torch,
        replica_specs_key: "pytorchReplicaSpecs",
        container: "pytorch",
    },
    JobKind {
        name: "TFJob",
        framework: Framework::Tensorflow,
        replica_specs_key: "tfReplicaSpecs",
        container: "tensorflow",
    },
    JobKind { name: "JAXJob", framework: Framework::Jax, replica_specs_key: "jaxReplicaSpecs", container: "jax" },
    JobKind { name: "MPIJob", framework: Framework::Mpi, replica_specs_key: "mpiReplicaSpecs", container: "mpi" },
];

pub fn import_kubeflow(source: &Source) -> Result<Imported, Problems> {
    let refuse = |problem| source.problems(vec![problem]);
    let documents = yaml::parse(&source.text).map_err(refuse)?;
    let documents = documents.iter().flat_map(|node| node.get("items").map_or(std::slice::from_ref(node), Node::items));
    let mut notes = Notes::default();
    let mut top = Map::default();
    let mut jobs = Map::default();
    let mut cluster = Map::default();
    for node in documents {
        let kind = node.get("kind").and_then(Node::text).unwrap_or("document");
        let Some(&JobKind { framework, replica_specs_key, container, .. }) =
            KINDS.iter().find(|known| known.name == kind)
        else {
            notes.add(node.span, format!("this {kind} is not converted"), "apply it with kubectl as before");
            continue;
        };
        let mut manifest = UnreadKeys::new(node);
        manifest.skip(&["apiVersion", "kind", "status"]);
        let name = read_metadata(manifest.take("metadata"), &mut cluster, &mut notes);
        let spec =
            manifest.take("spec").ok_or_else(|| refuse(Problem::at(node.span, "this job has no `spec`", "add it")))?;
        manifest.report_rest(&mut notes);
        let job =
            Conversion { framework, container, notes: &mut notes }.job(spec, replica_specs_key).map_err(refuse)?;
        let job_name = if jobs.is_empty() { "train".to_owned() } else { jobs.unused_key(&name) };
        if jobs.is_empty() {
            top.set("version", Yaml::plain("1"));
            top.set("name", Yaml::text(&name));
        }
        jobs.set(&job_name, Yaml::Map(job));
    }
    if jobs.is_empty() {
        let message = format!("{} holds no Kubeflow job", source.path.display());
        return Err(refuse(Problem::general(message, "import reads PyTorchJob, TFJob, MPIJob and JAXJob")));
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

struct Conversion<'a> {
    framework: Framework,
    container: &'a str,
    notes: &'a mut Notes,
}

impl Conversion<'_> {
    fn job(&mut self, node: &Node, replicas_key: &str) -> Result<Map, Problem> {
        let mut spec = UnreadKeys::new(node);
        if let Some(policy) = spec.take("elasticPolicy") {
            let hint = "a gang has a fixed size: remove `elasticPolicy`, and use `restarts` with checkpoints";
            return Err(Problem::at(policy.span, "jobs with an `elasticPolicy` cannot be imported", hint));
        }
        let replicas = spec.take(replicas_key).filter(|node| !node.entries().is_empty());
        let replicas =
            replicas.ok_or_else(|| Problem::at(node.span, format!("this job has no `{replicas_key}`"), "add them"))?;
        let mut job = Map::default();
        job.set("framework", Yaml::plain(&self.framework.to_string()));
        self.run_policy(&mut spec, replicas, &mut job);

        let processes = spec.take("nprocPerNode").or_else(|| spec.take("slotsPerWorker"));
        let launcher_computes = spec.text("runLauncherAsWorker") == Some("true");
        // Every implementation's variables are set, and all workers must succeed in any case.
        spec.skip(&["mpiImplementation", "successPolicy"]);
        if let Some(path) = spec.take("sshAuthMountPath") {
            self.notes.add(
                path.span,
                "`sshAuthMountPath` is not needed",
                "Podwright gives ssh and sshd their keys itself",
            );
        }
        spec.report_rest(self.notes);

        let mut entries: Vec<&Entry> = replicas.entries().iter().collect();
        entries.sort_by_key(|entry| !matches!(&*entry.key.to_lowercase(), "master" | "chief" | "launcher"));
        let mut roles = Map::default();
        for entry in entries {
            let kind = match tidy_name(&entry.key).unwrap_or_else(|| UNNAMED.to_owned()) {
                kind if kind == "master" && self.framework == Framework::Tensorflow => "chief".to_owned(),
                kind => kind,
            };
            let mut role = self.role(entry, &kind)?;
            match kind.as_str() {
                "launcher" if !launcher_computes => role.set("processes", Yaml::plain("0")),
                _ => self.processes(processes, &mut role, entry),
            }
            self.add_role(&mut roles, &kind, role, entry);
        }
        job.set_unless_empty("defaults", Yaml::Map(write::take_defaults(&mut roles)));
        job.set("roles", write::named_list(roles));
        Ok(job)
    }

    fn run_policy(&mut self, spec: &mut UnreadKeys, replicas: &Node, job: &mut Map) {
        let mut policy = spec.take("runPolicy").map(UnreadKeys::new);
        // Older jobs have these keys in `spec` itself.
        let mut take = |key: &str| policy.as_mut().and_then(|policy| policy.take(key)).or_else(|| spec.take(key));
        let mut restarts = take("backoffLimit").map(Yaml::copy);
        if let Some(seconds) = take("activeDeadlineSeconds").and_then(Node::text) {
            job.set("timeout", Yaml::text(&format!("{seconds}s")));
        }
        let kept = "ranks stop with the job, and their pods stay until `podwright gc`";
        let gang = "name your scheduler: `gang: {scheduler: volcano, queue: NAME}`";
        for (key, hint) in [("cleanPodPolicy", kept), ("ttlSecondsAfterFinished", kept), ("schedulingPolicy", gang)] {
            if let Some(value) = take(key) {
                self.notes.add(value.span, format!("`{key}` does not carry over"), hint);
            }
        }
        if let Some(policy) = policy {
            policy.report_rest(self.notes);
        }
        let mut policies = replicas.entries().iter().filter_map(|entry| entry.node.get("restartPolicy"));
        if let Some(policy) = policies.find(|policy| policy.text() != Some("Never")) {
            let hint = "`restarts` says how often, and `restarts: 0` turns it off";
            self.notes.add(policy.span, "a failure now restarts the whole gang, not one pod", hint);
            restarts.get_or_insert(Yaml::plain("3"));
        }
        if let Some(restarts) = restarts {
            job.set("restarts", restarts);
        }
    }

    fn role(&mut self, entry: &Entry, kind: &str) -> Result<Map, Problem> {
        let mut replica = UnreadKeys::new(&entry.node);
        let mut role = Map::default();
        if let Some(count) = replica.take("replicas").filter(|count| count.text() != Some("1")) {
            role.set("replicas", Yaml::copy(count));
        }
        if self.framework == Framework::Tensorflow && matches!(kind, "ps" | "evaluator") {
            role.set("helper", Yaml::plain("true"));
        }
        replica.skip(&["restartPolicy"]);
        let template = replica.take("template").unwrap_or(&entry.node);
        replica.report_rest(self.notes);
        let command_use = match (self.framework, kind) {
            (Framework::Mpi, "launcher") => CommandUse::Wrapped,
            (Framework::Mpi, _) => CommandUse::Replaced,
            _ => CommandUse::AsWritten,
        };
        pod::convert(template, self.container, command_use, &mut role, self.notes)?;

        match (command_use, role.get("command")) {
            (CommandUse::Replaced, _) => {
                let hint = "the image needs sshd, which Podwright starts in place of the worker's command";
                self.notes.add(entry.key_span, "MPI workers are reached over ssh, on port 2222", hint);
            }
            (CommandUse::Wrapped, None) => {
                let hint = "write the image's entrypoint and its arguments as the container's `command`";
                return Err(Problem::at(entry.key_span, "the launcher has no `command`", hint));
            }
            (CommandUse::Wrapped, Some(command)) if command.mentions(&["/etc/mpi/"]) => {
                let hint = "mpirun finds its hosts by itself; other launchers can read /podwright/run/openmpi-hosts";
                self.notes.add(entry.key_span, "the operator's files in /etc/mpi do not carry over", hint);
            }
            _ => {}
        }
        if self.framework == Framework::Jax {
            let names = [
                ("COORDINATOR_ADDRESS", "leader"),
                ("COORDINATOR_PORT", "port"),
                ("NUM_PROCESSES", "size"),
                ("PROCESS_ID", "rank"),
            ];
            for (name, expression) in names {
                role.child("env").set(name, Yaml::expression(expression));
            }
        }
        Ok(role)
    }

    fn processes(&mut self, node: Option<&Node>, role: &mut Map, entry: &Entry) {
        let gpus = role.get("resources").and_then(|resources| resources.get("gpu")).cloned();
        let uses_torchrun =
            role.get("command").is_some_and(|command| command.mentions(&["torchrun", "distributed.run"]));
        let count = match (node.and_then(Node::text), gpus) {
            (Some(count), _) if count.parse::<u32>().is_ok() => Yaml::plain(count),
            (given, Some(gpus)) if given != Some("cpu") && (given.is_some() || uses_torchrun) => gpus,
            (Some(other), _) => {
                let message = format!("`nprocPerNode: {other}` became one process in each pod");
                return self.notes.add(entry.key_span, message, "set the role's `processes`");
            }
            (None, _) => return,
        };
        if count != Yaml::plain("1") {
            role.set("processes", count);
        }
    }

    /// A replica type that is written twice becomes two roles.
    fn add_role(&mut self, roles: &mut Map, kind: &str, role: Map, entry: &Entry) {
        if self.framework == Framework::Tensorflow
            && let Some(Yaml::Map(first)) = roles.get(kind).cloned()
        {
            // TensorFlow knows a task by its role's name, so there the second must stay within the first.
            let hint = "TensorFlow's roles are its task types, so it cannot be a role of its own";
            self.notes.add(entry.key_span, format!("the second `{}` became an override", entry.key), hint);
            return roles.set(kind, Yaml::Map(write::with_override(first, &role)));
        }
        let name = roles.unused_key(kind);
        roles.set(&name, Yaml::Map(role));
    }
}
