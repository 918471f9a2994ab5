//! Runs that say what they were, and the names that they go by.

use serde_json::{Value, json};

use crate::harness::Project;
use crate::script_job;

fn field_of_runs(project: &Project, flags: &str, pointer: &str) -> Vec<Value> {
    let status = project.summary(&format!("status {flags}")).0;
    status["runs"].as_array().unwrap().iter().map(|run| run.pointer(pointer).unwrap().clone()).collect()
}

#[test]
fn a_run_shows_its_params_command_and_times() {
    let project = script_job("", 1, "true");
    project.replace("podwright.yaml", "{tag: 0}", "{tag: 0, unread: 1, index_token: sesame}");
    let ran = project.summary("run --set tag=1e-3");
    let job = &ran.0["jobs"]["job"];
    assert_eq!(job["params"], json!({"tag": "1e-3", "unread": "1", "index_token": "(hidden)"}));
    assert_eq!(job["command"], json!(["sh", "main.sh", "1e-3"]));
    let [created, started, finished] = ["created", "started", "finished"].map(|field| job[field].as_str().unwrap());
    assert!(humantime::parse_rfc3339(created).is_ok() && created <= started && started <= finished);

    let status = project.run("status job").ok().says("tag=1e-3 unread=1").says("command: sh main.sh 1e-3");
    status.says(&format!("started: {started}")).says(job["output"].as_str().unwrap()).never_says("sesame");
    let again = project.summary("run --set tag=1e-3 --set unread=2");
    assert_eq!((again.results("launch"), again.run("job")), (vec!["cached"], ran.run("job")));
}

#[test]
fn the_table_has_the_newest_first_and_a_column_for_each_param_that_differs() {
    let project = script_job("", 1, "[ $1 != 0.30 ]");
    project.replace("podwright.yaml", "{tag: 0}", "{tag: 0, same: 1}");
    for tag in ["0.10", "0.30", "0.20"] {
        project.run(&format!("run --set tag={tag}"));
    }
    let table = project.run("status").ok().stdout;
    let last_words: Vec<_> = table.lines().filter_map(|line| line.split(' ').next_back()).collect();
    assert_eq!(last_words, ["tag", "0.20", "0.30", "0.10"]);
    assert!(!table.contains("same"));
    assert_eq!(field_of_runs(&project, "", "/params/tag"), ["0.10", "0.30", "0.20"]);
    assert_eq!(field_of_runs(&project, "--state failed,running", "/params/tag"), ["0.30"]);
    assert_eq!(field_of_runs(&project, "--job job --param tag=0.20 --param same=1", "/state"), ["succeeded"]);
    project.run("status --job other").ok().says("no run matches");
    project.run("status --param tag").exits(2).says("NAME=VALUE");
}

#[test]
fn a_run_whose_ranks_have_ended_is_not_shown_as_running() {
    for (script, state) in [("true", "succeeded"), ("exit 3", "failed")] {
        let project = script_job("", 2, script);
        let run = project.run("run --json").summary().run("job");
        // The record as it would be had no supervisor seen the end.
        let path = project.state().join(format!("runs/{run}/status.json"));
        let mut status: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        for (field, value) in [("phase", json!("launched")), ("finished", json!(null)), ("causes", json!([]))] {
            *status.get_mut(field).unwrap() = value;
        }
        status["ranks"] = json!({});
        std::fs::write(&path, status.to_string()).unwrap();

        assert_eq!(field_of_runs(&project, "", "/state"), [state]);
        project.run(&format!("status {run}")).ok().says(state).never_says("running");
        assert_eq!(std::fs::read_to_string(&path).unwrap(), status.to_string());
    }
}

#[test]
fn a_jobs_name_means_its_latest_run_in_this_workflow() {
    let project = script_job("", 1, "echo $1 $(ls $PODWRIGHT_OUTPUT); touch $PODWRIGHT_OUTPUT/$1");
    project.run("logs job").exits(2).says("none of a job \"job\" of workflow test");
    project.run("run --set tag=first").ok();
    project.run("run --set tag=second").ok();
    project.replace("podwright.yaml", "name: test", "name: other").run("run --set tag=foreign").ok();
    project.replace("podwright.yaml", "name: other", "name: test");
    assert_eq!(project.run("logs job").ok().log("job/rank-0"), ["second"]);
    assert_eq!(project.run("run --resume job --set tag=third").ok().log("job/rank-0"), ["third second"]);

    std::fs::remove_file(project.path("podwright.yaml")).unwrap();
    project.run("cancel job").exits(2).says("other/job, test/job");
    assert_eq!(project.run("logs other/job").ok().log("job/rank-0"), ["foreign"]);
}

#[test]
fn a_swept_jobs_name_means_the_latest_run_of_each_cell() {
    let project = script_job("matrix: {x: [a, b/c], y: [1]},", 1, "echo $1; [ $1 = a ] || exec sleep 600");
    project.replace("podwright.yaml", "params.tag", "matrix.x");
    project.summary("run --detach");
    project.run("wait job[y=1,x=a]").ok();
    let latest = project.summary("rerun job[x=a,y=1]").run("job[x=a,y=1]");
    project.run("rerun job").exits(2).says("name one cell").says("job[x=b/c,y=1]");
    project.run("logs job[x=z]").exits(2).says("job[x=a,y=1]");
    assert_eq!(project.summary("status job").run("job[x=a,y=1]"), latest);
    assert_eq!(field_of_runs(&project, "--param x=b/c", "/job"), ["job[x=b/c,y=1]"]);

    let mut logs = project.spawn("logs job --follow");
    logs.wait_for("] b/c");
    project.run("cancel job").ok().says("is cancelled").says("had already succeeded");
    assert_eq!(logs.finish().ok().log("job[x=a,y=1]/rank-0"), ["a"]);
    assert_eq!(project.run("wait job --json").exits(1).summary().0["status"], "cancelled");
}
