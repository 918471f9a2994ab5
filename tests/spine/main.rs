//! The main job through the real program, with nothing but Rust: building, pushing and local runs.

#[path = "../harness/mod.rs"]
mod harness;

mod arguments;
mod dev;
mod gc;
mod images;
mod local_failures;
mod local_runs;
mod logs;
mod objects;
mod one_live_run;
mod pass_env;
mod plans;
mod reach;
mod restart_policy;
mod status;
mod stopping;
mod submissions;
mod sweeps;
mod unattended;
mod values;

use harness::Project;

/// One job, `job`, whose one role, `rank`, runs the shell script. `job_keys` are more of the job's keys.
fn script_job(job_keys: &str, replicas: u32, script: &str) -> Project {
    let project = Project::new(&format!(
        "version: 1\nname: test\nparams: {{tag: 0}}\nworkspaces: {{code: {{path: code}}}}\njobs:\n  job: {{{job_keys}
    roles: [{{name: rank, replicas: {replicas}, image: scratch, workspaces: [code], command: [sh, main.sh, '${{{{ params.tag }}}}']}}]}}\n"
    ));
    project.write("code/main.sh", script);
    project
}

/// Waits until the test creates `$HOME/go`.
const WAIT_FOR_GO: &str = "until [ -e \"$HOME/go\" ]; do sleep 0.02; done";

fn go(project: &Project) {
    std::fs::write(project.outside("home/go"), "").unwrap();
}

/// The names of the runs that have not ended.
fn live_runs(project: &Project) -> Vec<String> {
    let status = project.summary("status").0;
    let runs = status["runs"].as_array().unwrap().iter();
    let live = runs.filter(|run| run["state"] == "running" || run["state"] == "pending");
    live.map(|run| run["run"].as_str().unwrap().to_owned()).collect()
}

fn is_alive(pid: &str) -> bool {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"));
    status.is_ok_and(|status| !status.contains("State:\tZ"))
}
