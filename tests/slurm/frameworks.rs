//! Each framework's example does real collective work across nodes. Converting a large base makes most of these slow.

use serde_json::json;

use crate::harness::torch::{LIGHTNING, assert_each_launcher_trains, training_project};
use crate::harness::{Output, Project, suite_setting};
use crate::site::OnSlurm;

fn run_example(name: &str, change: impl FnOnce(&mut serde_json::Value)) -> Output {
    let site = OnSlurm::of(Project::example(name));
    site.edit(change).run(&format!("run --set base={}/base/{name}:1", suite_setting("REGISTRY"))).ok()
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_the_torch_example_trains_on_two_images_with_rank_0_on_a_chosen_node() {
    let site = OnSlurm::of(Project::example("torch"));
    site.edit(|workflow| workflow["jobs"]["train"]["roles"][0]["node"] = json!("node2"));
    let output = site.run(&format!("run --json --set base={}/base/torch:1", suite_setting("REGISTRY"))).ok();
    let summary = output.summary();
    let (nodes, digests) = (summary.ranks("train", "node"), summary.digests("train"));
    assert!(nodes[0] == "node2" && nodes[1] != "node2" && digests[0] != digests[1], "{nodes:?} {digests:?}");
    let weights =
        |rank: &str| output.log(rank).iter().find_map(|line| line.split_once("of 3 has weights").map(|it| it.1));
    assert!(weights("train/master-0").is_some());
    assert_eq!([weights("train/worker-0"), weights("train/worker-1")], [weights("train/master-0"); 2]);
    let loss =
        output.log("train/master-0").iter().find_map(|line| line.strip_prefix("held-out loss ")?.parse::<f64>().ok());
    assert!(loss.unwrap() < 0.1, "{loss:?}");
}

#[test]
#[ignore = "needs the test Slurm, uv and the real package index"]
fn slow_lightning_is_not_misled_by_slurm() {
    let site = OnSlurm::of(training_project("lightning", LIGHTNING));
    assert_each_launcher_trains(&site, &[("python", 1), ("torchrun", 2)]);
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_tensorflow_sums_across_nodes() {
    let output = run_example("tensorflow", |_| {});
    output.says("[mirrored/worker-0] sum 6\n").says("[mirrored/worker-2] sum 6\n").says("[served/chief-0] sum 10\n");
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_jax_sums_across_nodes() {
    run_example("jax", |_| {}).says("[sum/worker-0] sum 6\n").says("[sum/worker-2] sum 6\n");
}

#[test]
#[ignore = "needs the test Slurm"]
fn mpi_sums_across_nodes_and_with_all_ranks_on_one() {
    run_example("mpi", |_| {}).says("sum 150 from 5 processes on 3 hosts");
    let packed = run_example("mpi", |workflow| {
        workflow["jobs"]["sum"]["spread"] = json!(false);
        workflow["jobs"]["sum"]["defaults"]["node"] = json!("node2");
    });
    packed.says("sum 150 from 5 processes on 1 hosts");
}

/// Takes longer than the second that Open MPI's own stop allows.
const SAVES_ON_SIGTERM: &str = r#"
import os, signal, time

stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
os.write(1, f"{os.environ['OWN']} is ready\n".encode())
while not stops:
    time.sleep(0.1)
time.sleep(3)
os.write(1, f"{os.environ['OWN']} saved\n".encode())
"#;

fn mpi_job(base: &str) -> OnSlurm {
    let roles = json!([
        {"name": "launcher", "command": "mpirun python3 main.py", "env": {"OWN": "first"}},
        {"name": "worker", "env": {"OWN": "second"}},
    ]);
    let defaults = json!({"image": format!("{{bases}}/{base}:1"), "workspaces": ["code"]});
    let job = json!({"framework": "mpi", "spread": true, "defaults": defaults, "roles": roles});
    let workflow = json!({"version": 1, "workspaces": {"code": {"path": "code"}}, "jobs": {"job": job}});
    let site = OnSlurm::new(&workflow.to_string());
    site.write("code/main.py", SAVES_ON_SIGTERM);
    site
}

fn saves_when_cancelled(site: &OnSlurm) {
    let output = site.spawn("run").wait_for("first is ready").wait_for("second is ready").signal("INT").finish();
    output.says("first saved").says("second saved");
}

#[test]
#[ignore = "needs the test Slurm"]
fn open_mpis_processes_have_their_own_ranks_variables_and_time_to_save() {
    saves_when_cancelled(&mpi_job("mpi"));
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_so_do_mpichs() {
    saves_when_cancelled(&mpi_job("mpich"));
}
