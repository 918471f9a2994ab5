//! A job's plan is all that a launch needs.

use std::fs;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use podwright_launch::{
    BackendSettings, LaunchOptions, NeededRuns, Observer, RankStatus, Run, RunRecord, RunRequest, RunState, connect,
    decode_plan, encode_plan, launch_and_wait, look_up,
};
use podwright_spec::Backend;

use crate::harness::{PROGRAM, Project};
use crate::{WAIT_FOR_GO, go, script_job};

#[derive(Default)]
struct Lines(Mutex<Vec<String>>);

#[async_trait]
impl Observer for Lines {
    fn changed(&self, _: &RunRecord, _: &[RankStatus]) {}
    fn note(&self, _: String) {}
    fn warn(&self, _: String) {}

    async fn output(&self, _: &Run, _: usize, lines: Vec<u8>) {
        self.0.lock().push(String::from_utf8(lines).unwrap());
    }
}

#[tokio::test]
async fn a_plan_from_json_launches_with_no_workflow_file_cache_or_builder() {
    let project = script_job("", 2, "");
    project.write("code/source", "echo $PODWRIGHT_RANK got $1 and $(cat built)");
    let built =
        "code: {path: code, script: {command: 'echo result >built; cp source main.sh', outputs: [built, main.sh]}}";
    let name = project.replace("podwright.yaml", "code: {path: code}", built).summary("run --set tag=7").run("job");
    let settings = BackendSettings { state_dir: project.state(), program: PROGRAM.into(), ..Default::default() };
    let backend = connect(Backend::DEFAULT, settings).await.unwrap();
    let plan = Arc::clone(&backend.load(&name).await.unwrap().unwrap().run.plan);
    let json = encode_plan(&plan);
    for folder in [project.root(), project.cache(), project.state().join("runs")] {
        fs::remove_dir_all(folder).unwrap();
    }

    let decoded = decode_plan(&json).unwrap();
    assert_eq!(decoded, *plan);
    let request = RunRequest::new(Arc::new(decoded), "0123456789abcdef".to_owned(), NeededRuns::default());
    let lines = Arc::new(Lines::default());
    let options = LaunchOptions {
        observer: Arc::clone(&lines) as _,
        detach: false,
        interrupt: Default::default(),
        variables: Default::default(),
    };
    let lookup = look_up(&*backend, &request).await.unwrap();
    let outcome = launch_and_wait(&backend, &request, lookup, &options).await.unwrap();
    assert_eq!(outcome.record.status.state(), RunState::Succeeded);
    let mut lines = lines.0.lock().clone();
    lines.sort();
    assert_eq!(lines, ["0 got 7 and result\n", "1 got 7 and result\n"]);
}

/// `train` prints a file of the workspace `code`, once `prepare` has ended.
fn two_jobs(workspaces_of_train: &str) -> Project {
    let project = Project::new(&format!(
        "version: 1\nname: test\nworkspaces:
  code: {{path: code}}
  slow: {{path: slow, passEnv: [GO], script: {{command: 'until [ -e $GO ]; do sleep 0.02; done; touch made', outputs: [made]}}}}
jobs:
  prepare: {{roles: [{{name: r, image: scratch, command: 'echo up; {WAIT_FOR_GO}'}}]}}
  train: {{needs: [prepare], roles: [{{name: r, image: scratch, workspaces: [{workspaces_of_train}], command: [cat, file]}}]}}"
    ));
    project.write("code/file", "as planned\n").write("slow/input", "");
    project
}

#[test]
fn an_edit_while_an_upstream_job_runs_does_not_reach_the_launch() {
    for workspaces in ["code", "code, slow"] {
        let mut project = two_jobs(workspaces);
        let gate = project.outside("home/go");
        let mut running = project.set("GO", gate.display()).spawn("run");
        running.wait_for("] up");
        crate::harness::eventually("the copy of the file", || {
            let mut grep = project.tool("grep");
            grep.args(["-rqs", "--exclude-dir=tmp", "as planned"]).arg(project.outside("home"));
            grep.status().unwrap().success().then_some(())
        });
        project.write("code/file", "edited\n");
        go(&project);
        assert_eq!(running.finish().ok().log("train/r-0"), ["as planned"]);
    }
}
