//! Nothing doubles a live run, gives its output folder a second writer, or cancels it for nothing.

use std::fs;

use serde_json::{Value, json};

use crate::harness::Project;
use crate::{WAIT_FOR_GO, go, live_runs, script_job};

/// With tag 0 the job fails, and with any other it waits.
fn with_a_failed_run() -> (Project, String) {
    let project =
        script_job("", 1, &format!("echo $1 >>$PODWRIGHT_OUTPUT/writers; [ $1 = 0 ] && exit 1; {WAIT_FOR_GO}"));
    let failed = project.run("run --json").exits(1).summary().run("job");
    (project, failed)
}

fn finish(project: &Project) {
    let live = live_runs(project);
    go(project);
    for run in live {
        project.run(&format!("wait {run}")).ok();
    }
}

#[test]
fn a_second_resume_is_refused_until_the_first_is_replaced_or_has_ended() {
    let (project, failed) = with_a_failed_run();
    let resume = |tag: u32| format!("run --detach --resume {failed} --set tag={tag}");
    let first = project.summary(&resume(1)).run("job");
    project.run(&resume(2)).exits(2).says(&format!("run {first} is still writing")).says("--replace");
    assert_eq!(project.summary(&resume(1)).run("job"), first);
    let second = project.summary(&format!("{} --replace", resume(2))).run("job");
    assert_eq!(live_runs(&project), [second]);
    finish(&project);
    project.run(&format!("run --resume {failed} --set tag=3")).ok();
}

#[test]
fn of_resumes_that_start_together_one_gets_the_folder() {
    let (project, failed) = with_a_failed_run();
    let mut commands: Vec<_> =
        (1..=6).map(|tag| project.spawn(&format!("run --detach --resume {failed} --set tag={tag}"))).collect();
    let mut codes: Vec<i32> = commands.iter_mut().map(|command| command.finish().code).collect();
    codes.sort_unstable();
    assert_eq!(codes, [0, 2, 2, 2, 2, 2]);
    finish(&project);
    let runs = project.summary("status").0["runs"].clone();
    let writers = fs::read_to_string(format!("{}/writers", runs[0]["output"].as_str().unwrap())).unwrap();
    assert_eq!((runs.as_array().unwrap().len(), writers.lines().count()), (2, 2));
}

#[test]
fn replace_cancels_nothing_for_a_run_that_is_refused() {
    let mut project = Project::new(&format!(
        "version: 1\nname: test\nparams: {{gpus: 1, dest: /b}}
workspaces: {{a: {{path: a, dest: /a}}, b: {{path: b, dest: '${{{{ params.dest }}}}'}}}}
jobs: {{job: {{roles: [{{name: r, image: scratch, workspaces: [a, b], resources: {{gpu: '${{{{ params.gpus }}}}'}}, command: '{WAIT_FOR_GO}'}}]}}}}"
    ));
    project.set("CUDA_VISIBLE_DEVICES", "0,1").write("a/file", "a").write("b/file", "b");
    let live = [project.summary("run --detach").run("job")];
    project.run("run --replace --set gpus=3").exits(2).says("asks for 3 GPUs").never_says("cancelling");
    project.run("run --replace --set dest=/a").exits(2).says("different files at /a/file").never_says("cancelling");
    project.run("plan --replace --set gpus=2").ok();
    assert_eq!(live_runs(&project), live);
    finish(&project);
}

fn edit_record(project: &Project, run: &str, field: &str, value: Value) {
    let path = project.state().join(format!("runs/{run}/run.json"));
    let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    record[field] = value;
    fs::write(path.with_extension("new"), record.to_string()).unwrap();
    fs::rename(path.with_extension("new"), path).unwrap();
}

/// Makes the run look as if a release that gives other digests had launched it.
fn change_key(project: &Project, run: &str) {
    edit_record(project, run, "key", json!("0".repeat(64)));
}

fn live_run_with_another_key() -> (Project, String) {
    let project = script_job("", 1, WAIT_FOR_GO);
    let run = project.summary("run --detach").run("job");
    change_key(&project, &run);
    (project, run)
}

#[test]
fn a_success_with_another_key_is_not_repeated_while_a_live_run_builds_on_it() {
    let project = Project::new(&format!(
        "version: 1\nname: test\njobs:
  prepare: {{roles: [{{name: r, image: scratch, command: 'true'}}]}}
  train: {{needs: [prepare], roles: [{{name: r, image: scratch, command: '{WAIT_FOR_GO}'}}]}}"
    ));
    let first = project.summary("run --detach");
    change_key(&project, &first.run("prepare"));
    change_key(&project, &first.run("train"));
    let again = project.summary("run --detach");
    assert_eq!([again.run("prepare"), again.run("train")], [first.run("prepare"), first.run("train")]);
    finish(&project);
    assert_eq!(project.summary("run").results("launch"), ["ran", "ran"]);
}

#[test]
fn a_live_run_of_the_same_sources_is_attached_to_whatever_its_key() {
    let (project, live) = live_run_with_another_key();
    project.run("run --detach").ok().says(&format!("attaching to {live}")).says("were built into other files");
    assert_eq!(live_runs(&project), [live]);
    project.write("code/more", "an edit").run("run --detach").ok().never_says("attaching").never_says("warning");
    assert_eq!(live_runs(&project).len(), 2);
    finish(&project);
}

#[test]
fn replace_launches_its_own_build_even_of_the_same_sources() {
    let (project, old) = live_run_with_another_key();
    let new = project.summary("run --detach --replace").run("job");
    assert_ne!(new, old);
    assert_eq!(live_runs(&project), [new]);
    finish(&project);
}

#[test]
fn of_replacements_that_start_together_one_stays_live() {
    let project = script_job("", 1, WAIT_FOR_GO);
    let mut commands: Vec<_> =
        (1..=4).map(|tag| project.spawn(&format!("run --detach --replace --set tag={tag}"))).collect();
    for command in &mut commands {
        command.finish();
    }
    assert_eq!(live_runs(&project).len(), 1);
    finish(&project);
}

#[test]
fn a_live_run_without_a_fingerprint_gets_a_warning() {
    let (project, live) = live_run_with_another_key();
    edit_record(&project, &live, "fingerprint", Value::Null);
    project.run("run --detach").ok().says(&format!("warning: run {live} of job job is still running"));
    finish(&project);
}
