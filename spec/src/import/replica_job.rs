//! Converts the kinds that list their replicas: PyTorchJob, TFJob, JAXJob and MPIJob.

use super::gang::{self, Gang, Replicas, set_processes};
use super::unread::{Notes, UnreadKeys};
use super::write::{Map, Yaml};
use super::{UNNAMED, operator_variables};
use crate::model::Framework;
use crate::problem::Problem;
use crate::values::tidy_name;
use crate::yaml::{Entry, Node};

pub(super) struct JobKind {
    pub name: &'static str,
    framework: Framework,
    replica_specs_key: &'static str,
    /// The name of the container that is the rank.
    container: &'static str,
}

pub(super) const KINDS: [JobKind; 4] = [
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

/// The keys of `spec` that say how the framework runs. Each kind has only some.
struct Options<'a> {
    nproc_per_node: Option<&'a str>,
    slots_per_worker: u32,
    launcher_computes: bool,
    is_mpich: bool,
    all_workers_decide: bool,
}

pub(super) fn convert(kind: &JobKind, name: &str, node: &Node, notes: &mut Notes) -> Result<Map, Problem> {
    let mut spec = UnreadKeys::new(node);
    gang::refuse_elastic_policy(spec.take("elasticPolicy"))?;
    let key = kind.replica_specs_key;
    let specs = spec.take(key).filter(|node| !node.entries().is_empty());
    let specs = specs.ok_or_else(|| Problem::at(node.span, format!("this job has no `{key}`"), "add them"))?;
    let settings = run_policy(&mut spec, specs, notes);
    let options = Options::read(&mut spec, notes)?;
    spec.report_rest(notes);

    let mut entries: Vec<&Entry> = specs.entries().iter().collect();
    entries.sort_by_key(|entry| !matches!(&*entry.key.to_lowercase(), "master" | "chief" | "launcher"));
    let types: Vec<String> =
        entries.iter().map(|entry| tidy_name(&entry.key).unwrap_or_else(|| UNNAMED.to_owned())).collect();
    let mut all_replicas = Vec::new();
    for (entry, replica_type) in entries.iter().zip(&types) {
        all_replicas.push(read_replicas(kind, entry, replica_type, types[0] == "master", notes));
    }
    let mut framework = kind.framework;
    if framework == Framework::Tensorflow {
        if matches!(&all_replicas[..], [only] if only.count == Yaml::plain("1")) {
            // The operator gives a lone pod no TF_CONFIG.
            framework = Framework::None;
            all_replicas[0].operator_variables = &[];
        } else {
            note_tensorflow_differences(&all_replicas, &types, &options, notes);
        }
    }

    let templates: Vec<&Node> = all_replicas.iter().map(|replicas| replicas.template).collect();
    let host_prefixes: Vec<String> = types.iter().map(|replica_type| format!("{name}-{replica_type}-")).collect();
    let first = &all_replicas[0];
    let mut gang = Gang::new(framework, settings, &templates);
    for replicas in &all_replicas {
        let mut role = gang.convert_role(replicas, notes)?;
        match framework {
            Framework::Torch => {
                let port = (first.name == "master").then(|| named_port(first, "pytorchjob-port").unwrap_or("23456"));
                operator_variables::for_pytorch_job(replicas, options.nproc_per_node, port, &mut role, notes);
            }
            Framework::Jax => {
                operator_variables::for_jax_job(named_port(first, "jaxjob-port").unwrap_or("6666"), &mut role);
            }
            Framework::Mpi => options.apply_to_mpi_role(replicas, &mut role),
            Framework::Tensorflow | Framework::None => {}
        }
        operator_variables::note_missing_names(replicas, &host_prefixes, notes);
        gang.add_role(replicas, role, notes);
    }
    Ok(gang.into_job())
}

impl<'a> Options<'a> {
    fn read(spec: &mut UnreadKeys<'a>, notes: &mut Notes) -> Result<Self, Problem> {
        if let Some(path) = spec.take("sshAuthMountPath") {
            notes.add(path.span, "`sshAuthMountPath` is not needed", "Podwright gives ssh and sshd their keys itself");
        }
        Ok(Self {
            nproc_per_node: spec.text("nprocPerNode"),
            slots_per_worker: spec.count("slotsPerWorker")?.unwrap_or(1),
            launcher_computes: spec.text("runLauncherAsWorker") == Some("true"),
            is_mpich: spec.text("mpiImplementation") == Some("MPICH"),
            all_workers_decide: spec.text("successPolicy") == Some("AllWorkers"),
        })
    }

    fn apply_to_mpi_role(&self, replicas: &Replicas, role: &mut Map) {
        let is_launcher = replicas.name == "launcher";
        if is_launcher && !self.launcher_computes {
            set_processes(role, 0);
            // A CUDA image would otherwise see all the GPUs of its node.
            role.child("env").set("NVIDIA_VISIBLE_DEVICES", Yaml::text(""));
        } else {
            set_processes(role, self.slots_per_worker);
        }
        // Under the operator, MPICH's processes get the launcher's variables.
        if is_launcher && self.is_mpich && role.child("env").get("HYDRA_ENV").is_none() {
            role.child("env").set("HYDRA_ENV", Yaml::text("all"));
        }
    }
}

fn read_replicas<'a>(
    kind: &JobKind,
    entry: &'a Entry,
    replica_type: &'a str,
    has_master: bool,
    notes: &mut Notes,
) -> Replicas<'a> {
    let mut keys = UnreadKeys::new(&entry.node);
    keys.skip(&["restartPolicy"]);
    let replicas = Replicas {
        name: if kind.framework == Framework::Tensorflow && replica_type == "master" { "chief" } else { replica_type },
        span: entry.key_span,
        count: keys.take("replicas").map_or_else(|| Yaml::plain("1"), Yaml::copy),
        template: keys.take("template").unwrap_or(&entry.node),
        container: kind.container,
        operator_variables: match kind.framework {
            Framework::Torch if has_master => operator_variables::PYTORCH_JOB,
            Framework::Torch => operator_variables::PYTORCH_JOB_WITHOUT_MASTER,
            Framework::Tensorflow => &["TF_CONFIG"],
            Framework::Jax => operator_variables::JAX_JOB,
            Framework::Mpi | Framework::None => &[],
        },
    };
    keys.report_rest(notes);
    replicas
}

fn named_port<'a>(replicas: &Replicas<'a>, name: &str) -> Option<&'a str> {
    let ports = replicas.main_container()?.get("ports")?.items();
    ports.iter().find(|port| port.get("name").and_then(Node::text) == Some(name))?.get("containerPort")?.text()
}

fn note_tensorflow_differences(all_replicas: &[Replicas], types: &[String], options: &Options, notes: &mut Notes) {
    let has_role = |name: &str| all_replicas.iter().any(|replicas| replicas.name == name);
    for (replicas, replica_type) in all_replicas.iter().zip(types) {
        let mut note = |message: &str, hint: &str| notes.add(replicas.span, message, hint);
        match replica_type.as_str() {
            "master" => note("TF_CONFIG calls this task `chief`", "change a program that looks for `master`"),
            "evaluator" => note("TF_CONFIG's `cluster` leaves out the evaluator", "it is still the `task` of its pod"),
            "worker" if has_role("chief") && has_role("ps") && !options.all_workers_decide => note(
                "the job ends when the workers have, not with the chief",
                "give workers that only serve `helper: true`",
            ),
            _ => {}
        }
        if named_port(replicas, "tfjob-port").is_some_and(|port| port != "2222") {
            note("TF_CONFIG has port 2222, not this `tfjob-port`", "read the port from TF_CONFIG");
        }
    }
}

fn run_policy(spec: &mut UnreadKeys, replica_specs: &Node, notes: &mut Notes) -> Map {
    let mut job = Map::default();
    let mut policy = spec.take("runPolicy").map(UnreadKeys::new);
    // Older jobs have these keys in `spec` itself.
    let mut take = |key: &str| policy.as_mut().and_then(|policy| policy.take(key)).or_else(|| spec.take(key));
    let mut backoff_limit = take("backoffLimit").map(Yaml::copy);
    if let Some(seconds) = take("activeDeadlineSeconds").and_then(Node::text) {
        job.set("timeout", Yaml::text(&format!("{seconds}s")));
    }
    for key in ["cleanPodPolicy", "ttlSecondsAfterFinished"] {
        if let Some(value) = take(key) {
            let hint = "ranks stop with the job, and their pods stay until `podwright gc`";
            notes.add(value.span, format!("`{key}` does not carry over"), hint);
        }
    }
    if let Some(node) = take("schedulingPolicy") {
        let mut scheduling = UnreadKeys::new(node);
        if let Some(class) = scheduling.text("priorityClass") {
            job.set("priorityClass", Yaml::text(class));
        }
        if !scheduling.rest().is_empty() {
            notes.add(node.span, "the gang of this `schedulingPolicy` does not carry over", gang::NAME_A_SCHEDULER);
        }
    }
    if let Some(policy) = policy {
        policy.report_rest(notes);
    }
    let mut policies = replica_specs.entries().iter().filter_map(|entry| entry.node.get("restartPolicy"));
    if let Some(policy) = policies.find(|policy| policy.text() != Some("Never")) {
        let hint = "`restarts` says how often, and `restarts: 0` turns it off";
        notes.add(policy.span, "a failure now restarts the whole gang, not one pod", hint);
        backoff_limit.get_or_insert(Yaml::plain("3"));
    }
    if let Some(limit) = backoff_limit {
        job.set("restarts", gang::restarts(limit));
    }
    job
}
