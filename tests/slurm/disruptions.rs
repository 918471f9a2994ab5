//! What the cluster does to a run. The training resumes from its checkpoint each time, and its log is whole.

use serde_json::{Value, json};

use crate::harness::{Output, Running, eventually};
use crate::site::{OnSlurm, control, login};

const TRAINING: &str = r#"
version: 1
name: training
workspaces: {code: {path: code}}
jobs:
  job:
    framework: torch
    spread: true
    restarts: {failures: 0, disruptions: 1}
    stopGrace: 20s
    roles: [{name: rank, replicas: 2, image: "{bases}/torch:1", workspaces: [code], command: [python, train.py]}]
"#;

/// It trains until the test makes `go`. SIGTERM makes it exit with 0, which must not count as a success.
const TRAIN: &str = r#"
import os, signal, sys, time
from pathlib import Path
import torch, torch.distributed as dist

output = Path(os.environ["PODWRIGHT_OUTPUT"])
stops = []
signal.signal(signal.SIGTERM, lambda *_: stops.append(1))
dist.init_process_group("gloo")
checkpoint = output / "checkpoint"
step = int(checkpoint.read_text()) if checkpoint.exists() else 0
print(f"attempt {os.environ['PODWRIGHT_ATTEMPT']} begins at {step}")
while True:
    votes = torch.tensor([len(stops), int((output / "go").exists())])
    dist.all_reduce(votes)
    if votes[0]:
        time.sleep(1)
        print("saved")
    if votes.any():
        break
    if dist.get_rank() == 1 and (output / "crash").exists():
        (output / "crash").unlink()
        os._exit(7)
    step += 1
    print(f"step {step}.")
    if dist.get_rank() == 0:
        (output / "draft").write_text(str(step))
        (output / "draft").replace(checkpoint)
    time.sleep(0.1)
"#;

fn training() -> OnSlurm {
    let site = OnSlurm::new(TRAINING);
    site.write("code/train.py", TRAIN);
    site
}

fn start(site: &OnSlurm) -> Running {
    let mut run = site.spawn("run --json");
    run.wait_for("rank-0] step 5.");
    run
}

/// Returns the one cause.
#[track_caller]
fn finish_second_attempt(site: &OnSlurm, mut run: Running) -> (Output, Value) {
    run.wait_for("rank-0] attempt 2 begins");
    site.go();
    let output = run.finish().ok();
    assert_log_is_whole(&output);
    let job = output.summary().0["jobs"]["job"].clone();
    assert_eq!(job["causes"].as_array().unwrap().len(), 1, "{job}");
    // A heterogeneous job has an id for each component.
    assert_eq!(site.jobs("all").into_iter().min(), job["slurmJob"].as_u64());
    site.assert_no_job_is_left();
    (output, job["causes"][0].clone())
}

/// Only a step whose checkpoint was never written may come twice.
#[track_caller]
fn assert_log_is_whole(output: &Output) {
    let mut last = 0;
    for line in output.log("job/rank-0") {
        if let Some(step) = line.strip_prefix("step ") {
            last += 1;
            assert_eq!(step, format!("{last}."));
        } else if let Some(step) = line.strip_prefix("attempt 2 begins at ") {
            let step: u32 = step.parse().unwrap();
            assert!(step >= 4 && (step == last || step + 1 == last), "it began at {step} after {last}");
            last = step;
        }
    }
    assert!(last >= 4);
}

/// Undoes what a test did to the cluster, also if the test fails.
pub(crate) struct Restore(pub String);

impl Drop for Restore {
    fn drop(&mut self) {
        control(&self.0);
        let are_up = || login("sinfo -h -N -p batch -t idle,mix,alloc --responding").lines().count() == 3;
        eventually("all nodes", || are_up().then_some(()));
    }
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_a_rank_that_exits_7_is_blamed_and_not_its_peer() {
    let site = training();
    site.edit(|workflow| workflow["jobs"]["job"]["restarts"] = json!({"failures": 1, "disruptions": 0}));
    let run = start(&site);
    std::fs::write(site.output().join("crash"), "").unwrap();
    let (_, cause) = finish_second_attempt(&site, run);
    assert_eq!([&cause["kind"], &cause["rank"], &cause["exitCode"]], [&json!("failure"), &json!(1), &json!(7)]);
}

fn lose_the_node_of(rank: usize) {
    let site = training();
    let run = start(&site);
    let node = site.status()["ranks"][rank]["node"].as_str().unwrap().to_owned();
    let _restore = Restore(format!("start-node {}", &node[4..]));
    control(&format!("stop-node {}", &node[4..]));
    let (output, cause) = finish_second_attempt(&site, run);
    assert_eq!([&cause["kind"], &cause["rank"], &cause["node"]], [&json!("disruption"), &json!(rank), &json!(node)]);
    output.says(&format!("on {node} lost its node"));
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_a_node_that_loses_power_is_a_disruption() {
    lose_the_node_of(1);
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_so_is_the_node_of_the_supervisor() {
    lose_the_node_of(0);
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_a_run_with_no_caller_recovers_from_the_loss_of_its_supervisors_node() {
    let site = training();
    start(&site).signal("KILL").finish();
    let node = site.status()["ranks"][0]["node"].as_str().unwrap().to_owned();
    let _restore = Restore(format!("start-node {}", &node[4..]));
    control(&format!("stop-node {}", &node[4..]));
    site.go();
    eventually("the job's end", || (site.jobs("completed").len() == 1).then_some(()));
    let job = site.status();
    assert_eq!(
        [&job["state"], &job["attempts"], &job["causes"][0]["node"]],
        [&json!("succeeded"), &json!(2), &json!(node)]
    );
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_a_preempted_gang_saves_and_the_same_job_resumes() {
    preempt(&training());
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_so_does_a_heterogeneous_one() {
    let site = training();
    preempt(
        site.edit(|it| it["jobs"]["job"]["roles"][0]["overrides"] = json!([{"index": 1, "resources": {"cpu": 2}}])),
    );
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_so_does_one_whose_partition_gives_no_grace_time() {
    let site = training();
    preempt(site.edit(|workflow| workflow["slurm"]["options"] = json!({"partition": "short"})));
}

fn preempt(site: &OnSlurm) {
    let run = start(site);
    login("sbatch -o /dev/null -p urgent -N3 -n3 -c8 --wrap 'sleep 1'");
    let (output, cause) = finish_second_attempt(site, run);
    assert_eq!(cause["kind"], "disruption");
    output.says("was preempted").says("rank-0] saved").says("rank-1] saved");
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_without_restarts_a_preempted_run_fails_and_leaves_the_queue_with_no_caller() {
    let site = training();
    site.edit(|workflow| workflow["jobs"]["job"]["restarts"] = json!(0));
    start(&site).signal("KILL").finish();
    login("sbatch -o /dev/null -p urgent -N3 -n3 -c8 --wrap 'sleep 1'");
    eventually("the job's end", || (site.jobs("cancelled").len() == 1).then_some(()));
    site.run("wait job").exits(1).says("was preempted");
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_ranks_get_their_grace_before_the_time_limit_and_the_job_queues_again() {
    let site = training();
    site.edit(|workflow| workflow["slurm"]["options"] = json!({"time": 1}));
    let (output, cause) = finish_second_attempt(&site, start(&site));
    assert_eq!(cause["kind"], "disruption");
    output.says("reached its time limit").says("rank-0] saved").says("rank-1] saved");
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_a_cut_of_ssh_for_20_seconds_disturbs_nothing() {
    let site = training();
    let mut run = start(&site);
    let checkpoint = site.output().join("checkpoint");
    let restore = Restore("start-login".to_owned());
    control("stop-login");
    run.wait_for("cannot reach login");
    std::thread::sleep(std::time::Duration::from_secs(20));
    drop(restore);
    run.wait_for(&format!("rank-0] step {}.", std::fs::read_to_string(checkpoint).unwrap()));
    site.go();
    let output = run.finish().ok();
    assert_log_is_whole(&output);
    assert_eq!(output.summary().0["jobs"]["job"]["causes"], json!([]));
}
