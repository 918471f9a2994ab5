//! Reads a job, and checks its ranks against each other.

use std::collections::{HashMap, HashSet};

use super::Scope;
use super::matrix::MatrixReader;
use super::reader::{Fields, Reader, word};
use super::role::{Role, RoleSettings};
use crate::cell::Cell;
use crate::model::{DEFAULT_STOP_GRACE_SECONDS, Framework, GangScheduling, Job, Policy, Restarts, Scheduler};
use crate::suggestions::suggest;
use crate::values::{self, Fault};
use crate::yaml::{Entry, Node, Value};
use crate::{limits, schema};

/// A rank that never starts would otherwise hold its peers' GPUs for ever. A gang scheduler holds none while it queues.
const DEFAULT_START_TIMEOUT_SECONDS: u64 = 30 * 60;
const DEFAULT_DISRUPTIONS: u32 = 10;
const MOST_PROCESSES: u32 = 4096;

/// The job, or each of its cells. It stops early after a fault, or once the ranks pass the workflow's limit.
pub(super) fn read(reader: &mut Reader, entry: &Entry, scope: &Scope, matrices: &mut MatrixReader) -> Vec<Job> {
    let faults_before = reader.faults;
    reader.check(entry.key_span, values::name(&entry.key));
    let fields = reader.fields(&entry.node, schema::JOB, "a job");
    let max_parallel = reader.value(fields.get("maxParallel"), values::positive_count);
    let Some(matrix_node) = fields.get("matrix") else {
        if let Some(node) = fields.get("maxParallel") {
            reader.fault(
                node.span,
                "`maxParallel` counts cells, and this job has no `matrix`",
                "remove `maxParallel`, or add a `matrix`",
            );
        }
        return vec![read_settings(reader, entry, &fields, scope, faults_before)];
    };

    let size_of_cell = entry.node.size() - matrix_node.size();
    let mut cells = Vec::new();
    let mut ranks = 0;
    reader.used_matrix_keys.clear();
    for matrix in matrices.read(reader, matrix_node).unwrap_or_default() {
        reader.matrix = matrix;
        reader.count_size(size_of_cell, matrix_node.span);
        let mut job = read_settings(reader, entry, &fields, scope, faults_before);
        let cell = Cell { matrix: std::mem::take(&mut reader.matrix), max_parallel };
        job.name = cell.name(&entry.key);
        job.cell = Some(cell);
        ranks += job.ranks.len();
        cells.push(job);
        // The other cells would repeat these.
        reader.warnings.sort();
        reader.warnings.dedup();
        if reader.faults > faults_before || ranks > limits::RANKS_IN_WORKFLOW {
            break;
        }
    }
    if reader.faults == faults_before && !reader.has_enough_problems() {
        matrices.note_unused_keys(reader, &entry.key);
    }
    cells
}

fn read_settings(reader: &mut Reader, entry: &Entry, fields: &Fields, scope: &Scope, faults_before: usize) -> Job {
    let gang = fields.get("gang").and_then(|node| gang(reader, node));
    let default_start_timeout = if gang.is_none() { Some(DEFAULT_START_TIMEOUT_SECONDS) } else { None };
    let policy = Policy {
        framework: reader
            .value(fields.get("framework"), word(Framework::WORDS, Framework::from_word))
            .unwrap_or(Framework::None),
        spread: reader.value(fields.get("spread"), values::boolean).unwrap_or(false),
        exclusive: reader.value(fields.get("exclusive"), values::boolean).unwrap_or(false),
        restarts: restarts(reader, fields.get("restarts")),
        timeout_seconds: reader.value(fields.get("timeout"), values::seconds),
        start_timeout_seconds: reader.value(fields.get("startTimeout"), values::seconds).or(default_start_timeout),
        stop_grace_seconds: reader
            .value(fields.get("stopGrace"), values::seconds)
            .unwrap_or(DEFAULT_STOP_GRACE_SECONDS),
        stall_timeout_seconds: reader.value(fields.get("stallTimeout"), values::seconds),
        priority_class: reader.value(fields.get("priorityClass"), values::object_name),
        gang,
    };
    let needs = reader.values(fields.get("needs"), |name| {
        if scope.known_jobs.contains(name) {
            Ok(name.to_owned())
        } else {
            Err(Fault::not(name, "a job", &suggest(name, scope.job_names.iter().copied())))
        }
    });
    let cache = reader.value(fields.get("cache"), values::boolean).unwrap_or(true);
    let mut job = Job {
        name: entry.key.clone(),
        cell: None,
        needs,
        cache,
        policy,
        has_own_start_timeout: fields.get("startTimeout").is_some(),
        shapes: Vec::new(),
        ranks: Vec::new(),
    };

    let defaults = fields.get("defaults").map_or_else(RoleSettings::default, |node| {
        let fields = reader.fields(node, schema::DEFAULTS, "`defaults`");
        RoleSettings::read(reader, &fields, scope)
    });
    let roles = reader.items(fields.get("roles")).iter();
    let mut roles: Vec<Role> = roles.filter_map(|node| Role::read(reader, node, &defaults, scope)).collect();
    let mut names = HashSet::new();
    for role in &roles {
        if !names.insert(role.name.clone()) {
            let hint =
                "to give single ranks of a role other settings, use `overrides`; or give the roles different names";
            reader.fault(role.span, format!("there are two roles named {:?}", role.name), hint);
        }
    }
    roles.sort_by_key(|role| role.helper);
    for role in &roles {
        if role.expand(reader, &defaults, scope, &mut job).is_none() {
            break;
        }
    }

    if reader.faults == faults_before && job.ranks.iter().all(|rank| rank.helper) {
        let message = format!("job {:?} has no rank whose exit ends it", job.name);
        reader.fault(entry.key_span, message, "give it a role that is not a helper, with at least one replica");
    }
    check_pins(reader, &job);
    check_processes(reader, &job);
    reader.warnings.extend(crate::launcher::check_processes_are_started(&job));
    if job.policy.framework == Framework::Tensorflow {
        check_tensorflow_roles(reader, &roles);
    }
    job
}

fn restarts(reader: &mut Reader, node: Option<&Node>) -> Restarts {
    let Some(map) = node.filter(|node| matches!(node.value, Value::Map(_))) else {
        return Restarts::Total(reader.value(node, values::count).unwrap_or(0));
    };
    let fields = reader.fields(map, schema::RESTARTS, "`restarts`");
    Restarts::ByKind {
        failures: reader.value(fields.get("failures"), values::count).unwrap_or(0),
        disruptions: reader.value(fields.get("disruptions"), values::count).unwrap_or(DEFAULT_DISRUPTIONS),
        fatal_exit_codes: reader.values(fields.get("fatalExitCodes"), values::exit_code).into_iter().collect(),
    }
}

fn gang(reader: &mut Reader, node: &Node) -> Option<GangScheduling> {
    let fields = reader.fields(node, schema::GANG, "`gang`");
    let gang = GangScheduling {
        queue: reader.value(fields.get("queue"), values::object_name),
        scheduler_name: reader.value(fields.get("schedulerName"), values::object_name),
        scheduler: reader.value(fields.get("scheduler"), word(Scheduler::WORDS, Scheduler::from_word))?,
    };
    match (gang.scheduler, fields.get("queue")) {
        (Scheduler::Kueue, None) => {
            reader.fault(node.span, "Kueue needs a `queue`", "name a LocalQueue in the namespace")
        }
        (Scheduler::Coscheduling, Some(queue)) => {
            reader.fault(queue.span, "coscheduling has no queues", "remove `queue`")
        }
        _ => {}
    }
    Some(gang)
}

fn check_pins(reader: &mut Reader, job: &Job) {
    let rule = match (job.policy.spread, job.policy.exclusive) {
        (true, _) => "spread",
        (_, true) => "exclusive",
        _ => return,
    };
    let mut pinned = HashMap::new();
    for rank in &job.ranks {
        let Some(node) = &rank.node else { continue };
        if let Some(other) = pinned.insert(node, rank) {
            let pair = format!("{}-{} and {}-{}", other.role, other.index, rank.role, rank.index);
            let message = format!("{pair} are both pinned to {node}, which `{rule}` forbids");
            return reader.fault(
                job.shapes[rank.shape].span,
                message,
                format!("pin them to different nodes, or remove `{rule}`"),
            );
        }
    }
}

fn check_processes(reader: &mut Reader, job: &Job) {
    let is_mpi = job.policy.framework == Framework::Mpi;
    for (number, rank) in job.ranks.iter().enumerate() {
        let shape = &job.shapes[rank.shape];
        let is_launcher = is_mpi && number == 0;
        let (message, hint) = match shape.settings.processes {
            0 if !is_launcher => ("`processes: 0` is only for rank 0 of an MPI job", "give this role at least 1"),
            0 if job.ranks.iter().filter(|rank| !rank.helper).count() == 1 => {
                ("this MPI job has no slot to compute in", "add workers, or give rank 0 `processes`")
            }
            count if count > MOST_PROCESSES => ("`processes` exceeds the limit of 4096", "use more replicas"),
            2.. if !rank.helper && matches!(job.policy.framework, Framework::Tensorflow | Framework::Jax) => {
                ("TensorFlow and JAX run one process in each pod", "use `replicas` for more")
            }
            _ if is_launcher && shape.settings.command.is_none() => {
                ("rank 0 of an MPI job needs a `command`", "write `command: [mpirun, ./program]`")
            }
            _ => continue,
        };
        return reader.fault(shape.span, message, hint);
    }
}

fn check_tensorflow_roles(reader: &mut Reader, roles: &[Role]) {
    const TYPES: [&str; 4] = ["chief", "worker", "ps", "evaluator"];
    for role in roles {
        if !role.helper && !TYPES.contains(&role.name.as_str()) {
            let message = format!("TensorFlow has no task type {:?}", role.name);
            reader.fault(role.span, message, suggest(&role.name, TYPES));
        } else if role.replicas > 1 && matches!(role.name.as_str(), "chief" | "evaluator") {
            reader.fault(role.span, format!("TensorFlow takes at most one {}", role.name), "make the others workers");
        }
    }
}
