//! Submissions, whose supervisor is a Slurm job.

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{Project, Summary, eventually, shell, suite_setting};
use crate::site::{OnSlurm, WAIT_FOR_GO, login, script_job};

fn name_in(summary: &Summary) -> String {
    summary.0["submission"].as_str().unwrap().to_owned()
}

/// The workflow's own, among the `runs` or `submissions` of the root that all tests share.
fn listed(site: &OnSlurm, kind: &str) -> Vec<Value> {
    let mut entries = site.summary("status").0[kind].as_array().unwrap().clone();
    entries.retain(|entry| entry["workflow"] == site.name);
    entries
}

fn runs(site: &OnSlurm) -> Vec<Value> {
    listed(site, "runs")
}

/// The ids of the submission's supervisors that are in these states.
fn supervisors(name: &str, states: &str) -> Vec<String> {
    let listing = login(&format!("squeue -h -t {states} -o '%j %A'"));
    let own = listing.lines().filter(|line| line.starts_with(&format!("{name}.")));
    own.map(|line| line.rsplit(' ').next().unwrap().to_owned()).collect()
}

/// Reads only files, so that no command of Podwright's helps the submission along.
fn wait_for_end(site: &OnSlurm, name: &str) {
    let folder = site.root.join("submissions").join(name);
    eventually("the submission's end", || {
        let mut statuses = folder
            .read_dir()
            .unwrap()
            .flatten()
            .filter(|file| file.file_name().as_encoded_bytes().starts_with(b"status."));
        let is_finished = |bytes: Vec<u8>| serde_json::from_slice::<Value>(&bytes).unwrap()["finished"].is_number();
        statuses.any(|file| std::fs::read(file.path()).is_ok_and(is_finished)).then_some(())
    });
}

fn wait_for_cell(site: &OnSlurm, name: &str, cell: &str) -> std::path::PathBuf {
    eventually(cell, || {
        let job = site.summary(&format!("status {name}")).0["jobs"][cell].clone();
        (job["state"] == "running").then(|| job["output"].as_str().unwrap().into())
    })
}

#[test]
#[ignore = "needs the test Slurm"]
fn two_machines_submit_at_once_and_a_replaced_supervisor_launches_each_job_once() {
    let script = format!("echo key $KEY | tr a-z A-Z; {WAIT_FOR_GO}");
    let job = json!({"matrix": {"x": [1, 2]}, "maxParallel": 1});
    let role = json!({"passEnv": ["KEY"], "slurm": {"partition": "short"}, "resources": {"cpu": 2}});
    let mut site = script_job(job, role, &script).without_images();
    site.project.set("KEY", "sesame");
    let other = site.on_another_machine();
    let names = [site.spawn("submit --json"), other.spawn("submit --json")]
        .map(|mut running| name_in(&running.finish().ok().summary()));
    let name = &names[0];
    assert_eq!((name, supervisors(name, "all").len()), (&names[1], 1));
    let first = supervisors(name, "all").remove(0);
    assert_eq!(login(&format!("squeue -h -j {first} -o '%P %C'")), "short 1");

    // The second cell is launched by a supervisor that a caller without the variable has started.
    site.project.env.remove("KEY");
    let output = wait_for_cell(&site, name, "job[x=1]");
    login(&format!("scancel {first}"));
    eventually("the warning", || site.run(&format!("status {name}")).stderr.contains("no supervisor").then_some(()));
    let mut waiting = site.spawn(&format!("wait {name} --json"));
    std::fs::write(output.join("go"), "").unwrap();
    std::fs::write(wait_for_cell(&site, name, "job[x=2]").join("go"), "").unwrap();
    assert_eq!(waiting.finish().ok().summary().results("launch"), ["ran", "ran"]);
    assert_eq!((runs(&site).len(), site.jobs("all").len()), (2, 4));
    assert_eq!(site.run(&format!("logs {name}")).ok().log("job[x=2]/rank-0"), ["KEY SESAME"]);
    site.assert_no_job_is_left();
    let files = site.root.join("submissions").join(name);
    assert_eq!(Command::new("grep").args(["-rq", "sesame"]).arg(&files).status().unwrap().code(), Some(1));
}

#[test]
#[ignore = "needs the test Slurm"]
fn gc_leaves_the_code_of_a_job_that_has_not_begun() {
    let site = OnSlurm::new(
        "version: 1\nname: test\nworkspaces: {code: {path: code}}\njobs:
  job: {roles: [{name: rank, image: scratch, command: 'until [ -e \"$PODWRIGHT_OUTPUT/go\" ]; do sleep 0.1; done'}]}
  last: {needs: [job], roles: [{name: rank, image: scratch, workspaces: [code], command: [cat, text]}]}\n",
    );
    let site = site.without_images().with_own_root(" a,'$(b)'%j");
    site.write("code/text", "still here");
    let name = name_in(&site.summary("submit"));
    let output = wait_for_cell(&site, &name, "job");
    let mut find = Command::new("find");
    find.args(["bundles", "layers"].map(|folder| site.root.join(folder)));
    shell(find.args(["-exec", "touch", "-d", "2 days ago", "{}", "+"]));
    assert_eq!(site.summary("gc --all").0["removedSubmissions"], json!([]));

    std::fs::write(output.join("go"), "").unwrap();
    wait_for_end(&site, &name);
    assert_eq!(site.run("logs last").ok().log("last/rank-0"), ["still here"]);
    site.assert_no_job_is_left();
    assert_eq!(site.summary("gc --all").0["removedSubmissions"], json!([name]));
    assert_eq!(site.root.join("submissions").read_dir().unwrap().count(), 0);
}

#[test]
#[ignore = "needs the test Slurm"]
fn cancel_ends_the_runs_and_the_supervisor_even_while_that_is_in_the_queue() {
    let job = json!({"matrix": {"x": [1, 2]}, "maxParallel": 1});
    let mut site = script_job(job, json!({}), "sleep 600").without_images();
    let name = name_in(&site.summary("submit"));
    wait_for_cell(&site, &name, "job[x=1]");
    site.run(&format!("cancel {name}")).ok().says("is cancelled");
    site.assert_no_job_is_left();

    site.wrap("sbatch", "exec /usr/bin/sbatch --hold \"$@\"");
    let name = name_in(&site.summary("submit"));
    assert_eq!(supervisors(&name, "pending").len(), 1);
    site.run(&format!("cancel {name}")).ok();
    site.assert_no_job_is_left();
    assert_eq!(runs(&site).len(), 1);
}

#[test]
#[ignore = "needs the test Slurm"]
fn a_lost_reply_of_sbatch_makes_no_second_supervisor() {
    let mut site = script_job(json!({}), json!({}), "sleep 5").without_images();
    let lose = "mkdir $here/lost 2>/dev/null || exec /usr/bin/sbatch \"$@\"
        /usr/bin/sbatch --hold \"$@\" >/dev/null; echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1";
    site.wrap("sbatch", lose);
    let name = name_in(&site.run("submit --json").ok().says("keeps trying").summary());
    let held = supervisors(&name, "all");
    login(&format!("scontrol release {}", held[0]));
    site.run(&format!("wait {name}")).ok();
    assert_eq!(supervisors(&name, "all"), held);
    assert_eq!(held.len(), 1);
}

#[test]
#[ignore = "needs the test Slurm"]
fn a_submission_that_can_have_no_supervisor_says_why_and_leaves_no_job() {
    let site = script_job(json!({}), json!({"slurm": {"partition": "nowhere"}}), "true").without_images();
    site.run("submit").exits(1).says("refuses the supervisor's job").says("--partition=nowhere");
    assert_eq!(listed(&site, "submissions")[0]["state"], "cancelled");

    let site = script_job(json!({"exclusive": true}), json!({"replicas": 3}), "true").without_images();
    site.run("submit").exits(2).says("needs every node for itself");
    assert_eq!(site.jobs("all"), [0; 0]);

    let site = script_job(json!({}), json!({}), "true").without_images();
    site.edit(|workflow| workflow["slurm"]["root"] = json!(format!("/tmp/{}", site.name)));
    let name = name_in(&site.summary("submit"));
    site.run(&format!("wait {name}")).exits(1).says("`slurm.root`, which all nodes must share");
    assert_eq!(site.summary(&format!("status {name}")).0["status"], "failed");
    assert_eq!(site.jobs("all").len(), 1);
    site.assert_no_job_is_left();
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_a_supervisor_queues_again_before_its_time_limit() {
    let job = json!({"matrix": {"x": [1, 2]}, "maxParallel": 1});
    let mut site = script_job(job, json!({}), WAIT_FOR_GO).without_images();
    site.wrap("sbatch", "case $* in *--mem=*) set -- --time=1 \"$@\";; esac; exec /usr/bin/sbatch \"$@\"");
    let name = name_in(&site.summary("submit"));
    let output = wait_for_cell(&site, &name, "job[x=1]");
    eventually("the requeue", || supervisors(&name, "pending").pop());
    std::fs::write(output.join("go"), "").unwrap();
    std::fs::write(wait_for_cell(&site, &name, "job[x=2]").join("go"), "").unwrap();
    wait_for_end(&site, &name);
    assert_eq!(site.summary(&format!("status {name}")).0["status"], "succeeded");
    assert_eq!((runs(&site).len(), site.jobs("all").len()), (2, 3));
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_the_pipeline_finds_the_best_rate_with_its_caller_gone() {
    let site = OnSlurm::of(Project::example("pipeline"));
    let submit = format!("submit --set base={}/base/torch:1", suite_setting("REGISTRY"));
    let caller = site.on_another_machine();
    let name = name_in(&caller.summary(&submit));
    drop(caller);
    wait_for_end(&site, &name);

    let first = site.summary(&format!("status {name}"));
    let value =
        |summary: &Summary, job: &str, key: &str| summary.0["jobs"][job]["values"][key].as_str().unwrap().to_owned();
    assert_eq!(first.0["status"], "succeeded", "{first:?}");
    assert_eq!(value(&first, "pick", "lr"), "0.1");
    assert!(value(&first, "evaluate", "accuracy").parse::<f64>().unwrap() > 0.9, "{first:?}");
    assert_eq!((runs(&site).len(), supervisors(&name, "all").len()), (7, 1));

    let second = name_in(&site.summary(&format!("{submit} --matrix lr=0.0001,0.003,0.1,30,0.03")));
    let second = site.summary(&format!("wait {second}"));
    assert_eq!(second.ran(), ["launch:train[lr=0.03]", "launch:pick", "launch:evaluate"]);
    site.assert_no_job_is_left();
}
