//! Converts a TrainJob with its runtime. The trainer becomes a job, and each initializer a job that it needs.

use super::gang::{self, Gang, Replicas, set_processes};
use super::runtime::{self, ReplicatedJob};
use super::unread::{Notes, UnreadKeys};
use super::write::{Map, Yaml};
use super::{UNNAMED, operator_variables, overlay};
use crate::model::Framework;
use crate::problem::Problem;
use crate::values::tidy_name;
use crate::yaml::Node;

/// The runtime's `mlPolicy`, with the TrainJob's numbers over its own.
struct MlPolicy<'a> {
    framework: Framework,
    nodes: u32,
    /// A number, `auto`, `cpu` or `gpu`.
    processes_per_node: Option<&'a str>,
    /// Whether the TrainJob itself gives that.
    is_count_explicit: bool,
    launcher_computes: bool,
}

/// Adds the initializers to `jobs`, and returns the trainer's job.
pub(super) fn convert(
    name: &str,
    node: &Node,
    runtime: &Node,
    jobs: &mut Map,
    notes: &mut Notes,
) -> Result<Map, Problem> {
    let (mut spec, mut runtime_spec) = (UnreadKeys::new(node), UnreadKeys::new(runtime));
    let mut settings = Map::default();
    let mut policy = MlPolicy::read(runtime_spec.take("mlPolicy"), notes)?;
    let mut replicated_jobs = read_job_set(runtime_spec.take("template").unwrap_or(runtime), &mut settings, notes)?;
    if let Some(group) = runtime_spec.take("podGroupPolicy") {
        notes.add(group.span, "`podGroupPolicy` does not carry over", gang::NAME_A_SCHEDULER);
    }
    runtime_spec.report_rest(notes);

    runtime::apply_overrides(&mut spec, &mut replicated_jobs, notes);
    if let Some(initializer) = spec.take("initializer") {
        apply_initializers(initializer, &mut replicated_jobs, notes);
    }
    let (mut trainers, others): (Vec<_>, Vec<_>) = replicated_jobs.into_iter().partition(|job| policy.includes(job));
    if trainers.is_empty() {
        let hint = "label its replicated job `trainer.kubeflow.org/trainjob-ancestor-step: trainer`";
        return Err(Problem::at(runtime.span, "this runtime has no trainer", hint));
    }
    trainers.sort_by_key(|job| job.step != Some("trainer"));
    if let Some(trainer) = spec.take("trainer") {
        apply_trainer(trainer, &mut policy, &mut trainers, notes)?;
    }
    if let Some(seconds) = spec.text("activeDeadlineSeconds") {
        settings.set("timeout", Yaml::text(&format!("{seconds}s")));
    }
    if node.get("suspend").and_then(Node::text) == Some("false") {
        spec.skip(&["suspend"]);
    }
    spec.skip(&["runtimeRef", "managedBy"]);
    spec.report_rest(notes);

    let initializers = add_initializers(&others, jobs, notes)?;
    set_needs_and_restarts(&trainers, &initializers, &mut settings);
    convert_trainers(name, &policy, settings, &trainers, notes)
}

impl<'a> MlPolicy<'a> {
    fn read(node: Option<&'a Node>, notes: &mut Notes) -> Result<Self, Problem> {
        let mut policy = Self {
            framework: Framework::None,
            nodes: 1,
            processes_per_node: None,
            is_count_explicit: false,
            launcher_computes: false,
        };
        let Some(node) = node else { return Ok(policy) };
        let mut keys = UnreadKeys::new(node);
        policy.nodes = keys.count("numNodes")?.unwrap_or(1);
        for entry in keys.rest() {
            policy.framework = match entry.key.as_str() {
                "torch" => Framework::Torch,
                "mpi" => Framework::Mpi,
                "jax" => Framework::Jax,
                other => {
                    let message = format!("a runtime for `{other}` cannot be imported");
                    return Err(Problem::at(
                        entry.key_span,
                        message,
                        "import reads those for `torch`, `mpi` and `jax`",
                    ));
                }
            };
            let mut options = UnreadKeys::new(&entry.node);
            gang::refuse_elastic_policy(options.take("elasticPolicy"))?;
            policy.processes_per_node = options.text("numProcPerNode");
            policy.launcher_computes = options.text("runLauncherAsNode") == Some("true");
            // Every implementation's variables are set, and Podwright gives ssh its keys itself.
            options.skip(&["mpiImplementation", "sshAuthMountPath"]);
            options.report_rest(notes);
        }
        Ok(policy)
    }

    /// Whether the job's pods are ranks of the trainer's gang.
    fn includes(&self, job: &ReplicatedJob) -> bool {
        job.step == Some("trainer") || (self.framework == Framework::Mpi && job.name == "node")
    }

    fn is_launcher(&self, job: &ReplicatedJob) -> bool {
        self.framework == Framework::Mpi && job.step == Some("trainer")
    }

    fn pods(&self, job: &ReplicatedJob) -> u32 {
        if self.is_launcher(job) {
            1
        } else if self.launcher_computes {
            // The controller starts one even if the launcher is the only node that was asked for.
            self.nodes.saturating_sub(1).max(1)
        } else {
            self.nodes
        }
    }

    fn computes(&self, job: &ReplicatedJob) -> bool {
        !self.is_launcher(job) || self.launcher_computes
    }
}

fn read_job_set<'a>(
    template: &'a Node,
    settings: &mut Map,
    notes: &mut Notes,
) -> Result<Vec<ReplicatedJob<'a>>, Problem> {
    runtime::note_metadata(template, notes);
    let mut spec = UnreadKeys::new(template.get("spec").unwrap_or(template));
    let jobs = spec.items("replicatedJobs").iter().map(|job| ReplicatedJob::read(job, notes)).collect();
    if let Some(node) = spec.take("failurePolicy") {
        let mut policy = UnreadKeys::new(node);
        if let Some(limit) = policy.take("maxRestarts") {
            settings.set("restarts", gang::restarts(Yaml::copy(limit)));
        }
        policy.skip(&["restartStrategy"]);
        policy.report_rest(notes);
    }
    // Podwright has Services of its own, and in MPI the launcher decides in any case.
    spec.skip(&["network", "successPolicy"]);
    spec.report_rest(notes);
    jobs
}

fn apply_initializers(node: &Node, jobs: &mut [ReplicatedJob], notes: &mut Notes) {
    for entry in UnreadKeys::new(node).rest() {
        let step = format!("{}-initializer", entry.key);
        let job = jobs.iter_mut().find(|job| job.step == Some(step.as_str()));
        let Some(container) = job.and_then(ReplicatedJob::container) else {
            notes.add(entry.key_span, format!("the runtime has no {step}, so this has no effect"), "remove it");
            continue;
        };
        let mut keys = UnreadKeys::new(&entry.node);
        if let Some(uri) = keys.take("storageUri") {
            let pairs = vec![("name", overlay::text(uri.span, "STORAGE_URI")), ("value", uri.clone())];
            overlay::merge(container, "env", &overlay::list_of(overlay::map_of(uri.span, pairs)));
        }
        if let Some(env) = keys.take("env") {
            overlay::merge(container, "env", env);
        }
        if let Some(secret) = keys.take("secretRef") {
            overlay::append(container, "envFrom", overlay::map_of(secret.span, vec![("secretRef", secret.clone())]));
        }
        keys.report_rest(notes);
    }
}

fn apply_trainer<'a>(
    node: &'a Node,
    policy: &mut MlPolicy<'a>,
    trainers: &mut [ReplicatedJob],
    notes: &mut Notes,
) -> Result<(), Problem> {
    let mut keys = UnreadKeys::new(node);
    policy.nodes = keys.count("numNodes")?.unwrap_or(policy.nodes);
    if let Some(count) = keys.take("numProcPerNode") {
        policy.processes_per_node = count.text();
        policy.is_count_explicit = true;
    }
    let resources = keys.take("resourcesPerNode");
    for job in trainers {
        let computes = policy.computes(job);
        let Some(container) = job.container() else { continue };
        for key in ["image", "command", "args", "env"] {
            if let Some(value) = node.get(key) {
                overlay::merge(container, key, value);
            }
        }
        if let Some(resources) = resources.filter(|resources| computes && !resources.entries().is_empty()) {
            *overlay::child(container, "resources") = resources.clone();
        }
    }
    keys.skip(&["image", "command", "args", "env"]);
    keys.report_rest(notes);
    Ok(())
}

/// An initializer's name in the runtime, and in the workflow.
struct Initializer<'a> {
    replicated_job: &'a str,
    job: String,
}

fn add_initializers<'a>(
    replicated_jobs: &[ReplicatedJob<'a>],
    jobs: &mut Map,
    notes: &mut Notes,
) -> Result<Vec<Initializer<'a>>, Problem> {
    let mut initializers = Vec::new();
    for replicated in replicated_jobs {
        let Some(step @ ("dataset-initializer" | "model-initializer")) = replicated.step else {
            let hint = "add it as a job that the trainer `needs`, or as a role with `helper: true`";
            notes.add(replicated.span, format!("the replicated job `{}` is not converted", replicated.name), hint);
            continue;
        };
        let mut settings = Map::default();
        set_needs_and_restarts(std::slice::from_ref(replicated), &initializers, &mut settings);
        let mut gang = Gang::new(Framework::None, settings, &[&replicated.template]);
        let replicas = replicas(replicated, "initializer", 1, &[]);
        let role = gang.convert_role(&replicas, notes)?;
        gang.add_role(&replicas, role, notes);
        let job = jobs.unused_key(step);
        jobs.set(&job, Yaml::Map(gang.into_job()));
        initializers.push(Initializer { replicated_job: replicated.name, job });
    }
    Ok(initializers)
}

fn set_needs_and_restarts(gang: &[ReplicatedJob], initializers: &[Initializer], settings: &mut Map) {
    let mut needs = Vec::new();
    for initializer in initializers {
        if gang.iter().any(|job| job.needs.contains(&initializer.replicated_job)) {
            needs.push(Yaml::text(&initializer.job));
        }
    }
    settings.set_unless_empty("needs", Yaml::List(needs));
    if let (None, Some(limit)) = (settings.get("restarts"), gang.iter().find_map(|job| job.backoff_limit)) {
        settings.set("restarts", gang::restarts(Yaml::copy(limit)));
    }
}

fn replicas<'a>(job: &'a ReplicatedJob, name: &'a str, count: u32, operator_variables: &'a [&'a str]) -> Replicas<'a> {
    Replicas {
        name,
        span: job.span,
        count: Yaml::plain(&count.to_string()),
        template: &job.template,
        container: job.container_name(),
        operator_variables,
    }
}

fn convert_trainers(
    name: &str,
    policy: &MlPolicy,
    settings: Map,
    trainers: &[ReplicatedJob],
    notes: &mut Notes,
) -> Result<Map, Problem> {
    let templates: Vec<&Node> = trainers.iter().map(|job| &job.template).collect();
    let host_prefixes: Vec<String> = trainers.iter().map(|job| format!("{name}-{}-0-", job.name)).collect();
    let operator_variables = match policy.framework {
        Framework::Torch => operator_variables::TORCHRUN,
        Framework::Jax => operator_variables::JAX_TRAIN_JOB,
        _ => &[],
    };
    let mut gang = Gang::new(policy.framework, settings, &templates);
    for job in trainers {
        let role_name = tidy_name(if policy.is_launcher(job) { "launcher" } else { job.name });
        let replicas = replicas(job, role_name.as_deref().unwrap_or(UNNAMED), policy.pods(job), operator_variables);
        let mut role = gang.convert_role(&replicas, notes)?;
        match policy.framework {
            Framework::Torch => set_processes(&mut role, torch_processes(policy, &replicas, notes)),
            Framework::Mpi if policy.computes(job) => set_processes(&mut role, mpi_slots(policy, &replicas)),
            Framework::Mpi => set_processes(&mut role, 0),
            _ => {}
        }
        // Kubernetes gives this to the pods of an indexed Job.
        role.child("env").set("JOB_COMPLETION_INDEX", Yaml::expression("index"));
        operator_variables::note_missing_names(&replicas, &host_prefixes, notes);
        gang.add_role(&replicas, role, notes);
    }
    Ok(gang.into_job())
}

fn torch_processes(policy: &MlPolicy, replicas: &Replicas, notes: &mut Notes) -> u32 {
    let command = replicas.main_container().and_then(|container| container.get("command"));
    if let Some(program) = command.and_then(|words| words.items().first()).filter(|word| word.text() == Some("tune")) {
        let hint =
            "write the command as a pod of the TrainJob has it, with `--rdzv_endpoint=${{ leader }}:${{ port }}`";
        notes.add(program.span, "Kubeflow adds torchtune's recipe, config and endpoint, and import does not", hint);
    }
    let given = policy.processes_per_node.and_then(|text| text.parse().ok());
    operator_variables::note_local_rank(replicas, given, notes);
    let gpus = operator_variables::gpus(replicas).filter(|_| policy.processes_per_node != Some("cpu"));
    match given {
        Some(count) => count,
        None if operator_variables::runs_plain_python(replicas) => 1,
        None => gpus.or(operator_variables::amount(replicas, |name| name == "cpu")).unwrap_or(1),
    }
}

/// A runtime's own 1 means one for each GPU.
fn mpi_slots(policy: &MlPolicy, replicas: &Replicas) -> u32 {
    match policy.processes_per_node.and_then(|text| text.parse().ok()).unwrap_or(1) {
        1 if !policy.is_count_explicit => operator_variables::gpus(replicas).unwrap_or(1),
        count => count,
    }
}
