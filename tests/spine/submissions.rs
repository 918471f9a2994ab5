//! `submit` on this machine.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Project, Summary, eventually, shell};
use crate::{is_alive, live_runs};

/// Each job notes its start, waits while `$HOME/hold-NAME` exists, and fails if `$HOME/fail-NAME` does.
const SCRIPT: &str = r#"echo $1 >> "$HOME/starts"; echo "up $1"
while [ -e "$HOME/hold-$1" ]; do sleep 0.02; done
[ ! -e "$HOME/fail-$1" ]"#;

const WORKFLOW: &str = r"
version: 1
name: test
workspaces: {code: {path: code}, last: {path: last}}
jobs:
  prepare:
    roles: [{name: rank, image: scratch, workspaces: [code], command: [sh, main.sh, prepare]}]
  train:
    needs: [prepare]
    matrix: {x: [a, b, c]}
    maxParallel: 1
    roles: [{name: rank, image: scratch, workspaces: [code], command: [sh, main.sh, '${{ matrix.x }}']}]
  report:
    needs: [train]
    roles: [{name: rank, image: scratch, workspaces: [last], command: [sh, last.sh, report]}]
";

fn pipeline(marks: &[&str]) -> Project {
    let project = Project::new(WORKFLOW);
    project.write("code/main.sh", SCRIPT).write("last/last.sh", SCRIPT);
    for mark in marks {
        project.write(format!("../home/{mark}"), "");
    }
    project
}

fn unmark(project: &Project, mark: &str) {
    std::fs::remove_file(project.outside(&format!("home/{mark}"))).unwrap();
}

fn starts(project: &Project) -> Vec<String> {
    let text = std::fs::read_to_string(project.outside("home/starts")).unwrap_or_default();
    text.lines().map(str::to_owned).collect()
}

fn sorted_starts(project: &Project) -> Vec<String> {
    let mut starts = starts(project);
    starts.sort();
    starts
}

fn wait_for_start(project: &Project, name: &str) {
    eventually(name, || starts(project).iter().any(|started| started == name).then_some(()));
}

/// Waits for the first cell, whichever that is.
fn first_cell(project: &Project) -> String {
    eventually("a cell's start", || starts(project).get(1).cloned())
}

fn name_in(summary: &Summary) -> String {
    summary.0["submission"].as_str().unwrap().to_owned()
}

fn submit(project: &Project, flags: &str) -> String {
    name_in(&project.summary(&format!("submit {flags}")))
}

fn states(summary: &Summary) -> Value {
    summary.0["jobs"].as_object().unwrap().iter().map(|(name, job)| (name.clone(), job["state"].clone())).collect()
}

/// The id of the process that supervises this project's submission.
fn supervisor(project: &Project, submission: &str) -> Option<String> {
    let ending = format!("{}\0{submission}\0", project.state().display());
    let is_it = |entry: &std::fs::DirEntry| {
        std::fs::read_to_string(entry.path().join("cmdline")).is_ok_and(|line| line.ends_with(&ending))
    };
    std::fs::read_dir("/proc").unwrap().flatten().find(is_it).map(|entry| entry.file_name().into_string().unwrap())
}

#[test]
fn a_submission_outlives_its_files_and_gives_the_runs_that_run_would() {
    let project = pipeline(&["hold-prepare"]);
    let name = project.run("submit").ok().stdout.trim().to_owned();
    assert_eq!(submit(&project, ""), name);
    wait_for_start(&project, "prepare");
    project.run(&format!("status {name}")).ok().says("train[x=c]").says("waiting");
    project.run("status").ok().says(&name);
    let mut logs = project.spawn(&format!("logs {name} --follow"));

    std::fs::remove_dir_all(project.cache()).unwrap();
    project.write("last/last.sh", "exit 1");
    assert_eq!(project.summary("gc --all").0["removedSubmissions"], json!([]));
    unmark(&project, "hold-prepare");
    let waited = project.summary(&format!("wait {name}"));
    assert_eq!(waited.results("launch"), ["ran"; 5]);
    assert_eq!(sorted_starts(&project), ["a", "b", "c", "prepare", "report"]);
    for logs in [logs.finish().ok(), project.run(&format!("logs {name}")).ok()] {
        assert_eq!([logs.log("train[x=b]/rank-0"), logs.log("report/rank-0")], [["up b"], ["up report"]]);
    }
    eventually("the supervisor's end", || supervisor(&project, &name).is_none().then_some(()));

    let ran = project.write("last/last.sh", SCRIPT).summary("run");
    assert_eq!(ran.results("launch"), ["cached"; 5]);
    assert_eq!(ran.run("report"), waited.run("report"));
    let again = submit(&project, "");
    assert_eq!(project.summary(&format!("wait {again}")).results("launch"), ["cached"; 5]);

    let removed = project.summary("gc --all").0;
    assert_eq!(removed["removedSubmissions"].as_array().unwrap().len(), 2);
    assert_eq!(project.state().join("files").read_dir().unwrap().count(), 0);
}

#[test]
fn after_a_failure_only_what_did_not_succeed_runs_again() {
    let project = pipeline(&["fail-b"]);
    let first = submit(&project, "");
    let failed = project.run(&format!("wait {first} --json")).exits(1).says("job train[x=b] failed").summary();
    assert_eq!(failed.results("launch"), ["ran", "ran", "failed", "ran", "skipped"]);
    project.run(&format!("status {first}")).ok().says("skipped");

    unmark(&project, "fail-b");
    let second = submit(&project, "");
    assert_ne!(first, second);
    assert_eq!(project.summary(&format!("wait {second}")).ran(), ["launch:train[x=b]", "launch:report"]);
    assert_eq!(starts(&project)[4..], ["b", "report"]);
}

#[test]
fn a_new_supervisor_launches_nothing_again() {
    let project = pipeline(&["hold-a", "hold-b", "hold-c"]);
    let name = submit(&project, "--rerun");
    let first = first_cell(&project);
    project.write(format!("../home/fail-{first}"), "");
    unmark(&project, &format!("hold-{first}"));
    eventually("the second cell", || (starts(&project).len() == 3).then_some(()));

    let pid = supervisor(&project, &name).unwrap();
    shell(Command::new("sh").args(["-c", &format!("kill -KILL {pid}")]));
    eventually("the supervisor's end", || (!is_alive(&pid)).then_some(()));
    project.run(&format!("status {name}")).ok().says("has no supervisor");
    project.spawn(&format!("logs {name} --follow")).wait_for("has no supervisor").signal("INT").finish();
    assert_eq!(project.summary("gc --all").0["removedRuns"], json!([]));
    let mut wait = project.spawn(&format!("wait {name}"));
    wait.wait_for("one is started");
    for cell in ["a", "b", "c"].into_iter().filter(|cell| *cell != first) {
        unmark(&project, &format!("hold-{cell}"));
    }
    wait.finish().exits(1).says(&format!("job train[x={first}] failed"));
    assert_eq!(sorted_starts(&project), ["a", "b", "c", "prepare"]);
}

#[test]
fn cancel_also_stops_what_has_not_begun() {
    let project = pipeline(&["hold-a", "hold-b", "hold-c"]);
    let name = submit(&project, "");
    first_cell(&project);
    project.spawn(&format!("wait {name}")).wait_for("waiting for").signal("INT").finish().exits(130);
    project.run(&format!("rerun {name}")).exits(2).says("is a submission");
    let cancelled = project.summary(&format!("cancel {name}"));
    let expected = json!({
        "prepare": "succeeded", "report": "cancelled",
        "train[x=a]": "cancelled", "train[x=b]": "cancelled", "train[x=c]": "cancelled",
    });
    assert_eq!((states(&cancelled), &cancelled.0["status"]), (expected, &json!("cancelled")));
    project.run(&format!("wait {name}")).exits(1).says("was cancelled");
    eventually("the supervisor's end", || supervisor(&project, &name).is_none().then_some(()));
    assert_eq!((starts(&project).len(), live_runs(&project).len()), (2, 0));
}

#[test]
fn a_jobs_name_does_not_lead_to_an_old_run_in_silence_while_a_new_one_is_to_come() {
    let project = pipeline(&["hold-prepare"]);
    let first = submit(&project, "");
    project.run("logs report").exits(2).says(&format!("submission {first} has not come to it"));
    unmark(&project, "hold-prepare");
    project.run(&format!("wait {first}")).ok();
    project.run("download report --list").ok().never_says("has yet to begin");

    let second = submit(project.write("../home/hold-prepare", ""), "--rerun");
    for command in ["download report --list", "logs report", "status report", "wait report"] {
        project.run(command).ok().says(&format!("submission {second} has yet to begin 1 run of report"));
    }
    project.run(&format!("cancel {second}")).ok();
}

#[test]
fn commands_that_submit_at_once_launch_each_job_once() {
    let project = pipeline(&["hold-prepare"]);
    let names = [(); 3].map(|()| project.spawn("submit --json")).map(|mut it| name_in(&it.finish().ok().summary()));
    assert!(names.iter().all(|name| *name == names[0]), "{names:?}");
    // Another submission, which shares a run with the first, takes nothing from it when it is cancelled.
    let part = submit(&project, "prepare");
    for name in [&names[0], &part] {
        eventually("the shared run", || {
            project.summary(&format!("status {name}")).0["jobs"]["prepare"]["run"].as_str().map(drop)
        });
    }
    project.run(&format!("cancel {part}")).ok().says("is left running");
    unmark(&project, "hold-prepare");
    project.run(&format!("wait {}", names[0])).ok();
    assert_eq!(sorted_starts(&project), ["a", "b", "c", "prepare", "report"]);
}

#[test]
fn replace_ends_the_earlier_submission() {
    let project = pipeline(&["hold-prepare"]);
    let old = submit(&project, "");
    wait_for_start(&project, "prepare");
    let new = submit(project.write("code/main.sh", "echo new-$1 >> \"$HOME/starts\""), "--replace");
    project.run(&format!("wait {old}")).exits(1).says("was cancelled");
    project.run(&format!("wait {new}")).ok();
    assert_eq!(sorted_starts(&project), ["new-a", "new-b", "new-c", "new-prepare", "prepare", "report"]);
}

#[test]
fn nothing_is_submitted_unless_every_job_can_launch() {
    let mut project = pipeline(&[]);
    project.replace("podwright.yaml", "workspaces: [last],", "workspaces: [last], passEnv: [KEY],");
    project.write("last/last.sh", "echo $KEY | tr a-z A-Z");
    project.run("submit").exits(2).says("`passEnv` names KEY");
    assert_eq!(project.summary("status").0["submissions"], json!([]));

    let name = submit(project.set("KEY", "sesame"), "");
    project.env.remove("KEY");
    project.run(&format!("wait {name}")).ok();
    assert_eq!(project.run("logs report").ok().log("report/rank-0"), ["SESAME"]);
    assert!(!Command::new("grep").args(["-rq", "sesame"]).arg(project.state()).status().unwrap().success());
}

#[test]
fn values_and_stand_ins_work_as_under_run() {
    let project = pipeline(&[]);
    project.write("code/main.sh", "echo word=of-$1 > $PODWRIGHT_VALUES");
    project.replace("podwright.yaml", "last.sh, report", "last.sh, '${{ jobs.prepare.values.missing }}'");
    let first = submit(&project, "");
    let waited = project.run(&format!("wait {first} --json")).exits(1).says("reads the value `missing`");
    let job = &waited.summary().0["jobs"]["report"];
    assert!(job["state"] == "failed" && job["error"].is_string(), "{job}");
    assert!(waited.stderr.lines().any(|line| line.starts_with("b ") && line.contains("of-b")), "{}", waited.stderr);
    project.run(&format!("status {first}")).ok().says("of-c").says("reads the value `missing`");

    project.replace("podwright.yaml", "values.missing", "values.word").write("code/main.sh", "exit 1");
    let second = submit(&project, "report --from train");
    let waited = project.summary(&format!("wait {second}"));
    assert_eq!((waited.ran(), &waited.0["jobs"]["train[x=a]"]["stoodIn"]), (vec!["launch:report"], &json!(true)));
    assert_eq!(starts(&project), ["of-prepare"]);
    project.run("status report").ok().says("from: train[x=a]=").says("last.sh of-prepare");
}
