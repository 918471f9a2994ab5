//! `restarts` by kind, stalls, and helpers that restart alone.

use serde_json::{Value, json};

use crate::harness::{Project, Summary, eventually};
use crate::{WAIT_FOR_GO, go, script_job};

/// On this machine, a rank is disrupted when its keeper is killed.
const BE_DISRUPTED: &str = "kill -KILL $PPID; sleep 600";

fn causes(summary: &Summary, field: &str) -> Vec<Value> {
    summary.0["jobs"]["job"]["causes"].as_array().unwrap().iter().map(|cause| cause[field].clone()).collect()
}

#[test]
fn failures_and_disruptions_have_a_budget_each_and_a_number_counts_both() {
    let script = format!("case $PODWRIGHT_ATTEMPT in 1 | 3) {BE_DISRUPTED} ;; esac; echo crash; exit 3");
    let kinds = |keys: &str| causes(&script_job(keys, 1, &script).run("run --json").exits(1).summary(), "kind");
    assert_eq!(kinds(""), ["disruption"]);
    assert_eq!(kinds("restarts: {},"), ["disruption", "failure"]);
    assert_eq!(kinds("restarts: {failures: 1},"), ["disruption", "failure", "disruption", "failure"]);
    assert_eq!(kinds("restarts: {failures: 5, disruptions: 1},"), ["disruption", "failure", "disruption"]);
    assert_eq!(kinds("restarts: 2,"), ["disruption", "failure", "disruption"]);
}

#[test]
fn a_fatal_exit_code_ends_the_run() {
    let project = script_job("restarts: {failures: 5, fatalExitCodes: [2]},", 1, "exit $PODWRIGHT_ATTEMPT");
    let output = project.run("run --json").exits(1).says("uses one of `failures`").says("`fatalExitCodes` has this");
    assert_eq!(causes(&output.summary(), "exitCode"), [1, 2]);
}

#[test]
fn a_stall_of_a_detached_run_names_the_rank_that_fell_silent_first() {
    // Rank 0 writes for as long as rank 1 has not, and once more.
    let script = "cd $PODWRIGHT_OUTPUT; [ $PODWRIGHT_ATTEMPT = 2 ] && exit 0
        if [ $PODWRIGHT_RANK = 1 ]; then echo stuck in a barrier; touch stuck; sleep 600; fi
        until [ -e stuck ]; do echo step; sleep 0.1; done; sleep 0.1; echo step; sleep 600";
    let project = script_job("stallTimeout: 3s, restarts: {failures: 1},", 2, script);
    let run = project.summary("run --detach").run("job");
    // This only watches.
    project.run(&format!("logs {run} --follow")).ok().says("rank 1 (rank-1) fell silent first");
    let summary = project.summary(&format!("status {run}"));
    assert_eq!(summary.0["status"], "succeeded");
    assert_eq!((causes(&summary, "kind"), causes(&summary, "rank")), (vec![json!("stall")], vec![json!(1)]));
    assert_eq!(causes(&summary, "lastLines"), [json!(["stuck in a barrier"])]);
}

#[test]
fn one_rank_that_writes_keeps_the_gang_from_stalling_and_status_shows_who_is_silent() {
    let script = format!(
        "echo up; [ $PODWRIGHT_RANK = 1 ] && {{ {WAIT_FOR_GO}; }}; until [ -e $HOME/go ]; do echo step; sleep 0.1; done"
    );
    let project = script_job("stallTimeout: 3s,", 2, &script);
    let run = project.summary("run --detach").run("job");
    let silences = eventually("a long silence", || {
        let summary = project.summary(&format!("status {run}"));
        assert_ne!(summary.0["status"], "failed");
        Some(summary.ranks("job", "silentSeconds")).filter(|seconds| seconds[1].as_u64() >= Some(5))
    });
    assert!(silences[0].as_u64().unwrap() < 5);
    project.run(&format!("status {run}")).ok().says("SILENT");
    go(&project);
    project.run(&format!("wait {run}")).ok();
}

/// The helper crashes twice, and the main rank waits for its third start.
fn with_crashing_helper(restarts: u32) -> Project {
    let helper = "cd $PODWRIGHT_OUTPUT; echo >>starts; echo start $(wc -l <starts)
        [ $(wc -l <starts) -lt 3 ] && exit 4; touch serving; sleep 600";
    let main = "echo up; until [ -e $PODWRIGHT_OUTPUT/serving ]; do sleep 0.02; done";
    let roles = json!([
        {"name": "main", "command": main},
        {"name": "helper", "helper": true, "restarts": restarts, "command": helper},
    ]);
    let job = json!({"defaults": {"image": "scratch"}, "roles": roles});
    Project::new(&json!({"version": 1, "name": "t", "jobs": {"job": job}}).to_string())
}

#[test]
fn a_helper_restarts_alone_until_its_restarts_are_used_up() {
    let project = with_crashing_helper(2);
    let output = project.run("run --json").ok().says("exited with code 4; restarting it alone (2 of 2)");
    assert_eq!(output.log("job/main-0"), ["up"]);
    let summary = output.summary();
    assert_eq!((causes(&summary, "kind").len(), &summary.ranks("job", "restarts")[1]), (0, &json!(2)));
    let logs = project.run(&format!("logs {}", summary.run("job"))).ok();
    assert_eq!(logs.log("job/helper-0"), ["start 1", "start 2", "start 3"]);

    with_crashing_helper(1).run("run").exits(1).says("failed: rank 1 (helper-0) exited with code 4").says("| start 2");
}

#[test]
fn a_causes_lines_outlast_its_log() {
    let project = script_job("", 1, "echo last words; exit 1");
    let run = project.run("run --json").exits(1).summary().run("job");
    std::fs::remove_dir_all(project.state().join(format!("runs/{run}/attempt-1"))).unwrap();
    project.run(&format!("logs {run}")).ok().says("is gone").says("[job/rank-0] last words");
}

#[test]
fn a_wrong_policy_is_refused() {
    for (keys, complaint) in [
        ("restarts: {failure: 1},", "`failures`"),
        ("restarts: {fatalExitCodes: [0]},", "from 1 to 255"),
        ("restarts: [1],", "expected a single value"),
        ("stopGrace: 30,", "give a unit"),
        ("stallTimeout: 0s,", "1s or more"),
        ("priorityClass: Low,", "lower-case"),
    ] {
        script_job(keys, 1, "").run("validate").exits(2).says(complaint);
    }
    let project = script_job("", 1, "");
    project.replace("podwright.yaml", "replicas:", "restarts: 1, replicas:");
    project.run("validate").exits(2).says("only a helper can restart alone");
}
