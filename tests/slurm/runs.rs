//! Launching, and the commands about runs.

use std::collections::BTreeSet;
use std::process::Command;

use serde_json::json;

use crate::harness::{PROGRAM, Running, eventually, shell};
use crate::site::{OnSlurm, WAIT_FOR_GO, home, login, script_job, ssh, users_folder};

#[test]
#[ignore = "needs the test Slurm"]
fn a_run_is_one_job_and_is_cached_logged_and_repeated() {
    let script = "echo on $(hostname) of $PODWRIGHT_SIZE; echo loss=0.5 >$PODWRIGHT_VALUES; touch $PODWRIGHT_OUTPUT/$PODWRIGHT_RANK";
    let site = script_job(json!({"spread": true}), json!({"replicas": 3}), script);
    assert_eq!(site.summary("plan").results("launch"), ["undecided"]);
    assert_eq!(site.jobs("all"), [0; 0]);

    let output = site.run("run --json").ok();
    let summary = output.summary();
    let nodes = summary.ranks("job", "node");
    assert_eq!(nodes, ["node1", "node2", "node3"]);
    assert_eq!(output.log("job/rank-2"), ["on node3 of 3"]);
    assert_eq!(summary.0["jobs"]["job"]["values"], json!({"loss": "0.5"}));
    assert_eq!(json!(site.jobs("all")), json!([summary.0["jobs"]["job"]["slurmJob"]]));
    assert!(site.output().starts_with(&site.root) && site.output().join("2").exists());

    assert_eq!(site.on_another_machine().summary("run").results("launch"), ["cached"]);
    assert_eq!(site.run("logs job --rank 1").ok().stdout.trim_end().rsplit("] ").next(), Some("on node2 of 3"));
    site.run("logs job --tail 1 --timestamps").ok().says("Z on node1 of 3");
    site.run("rerun job").ok().says("on node1 of 3");
    assert_eq!(site.jobs("all").len(), 2);
    site.assert_no_job_is_left();
}

#[test]
#[ignore = "needs the test Slurm"]
fn without_images_a_rank_has_the_sites_programs_and_a_copy_of_its_files() {
    let site = OnSlurm::new(
        r#"
version: 1
name: plain
slurm: {runtime: none, setup: [export MODULE=loaded]}
workspaces: {code: {path: code}}
jobs:
  first:
    roles:
      - name: rank
        replicas: 2
        image: not.reachable.invalid/base
        workspaces: [code]
        command: |
          echo $PODWRIGHT_RANK >>notes; sleep 0.3
          echo $MODULE $(cat notes) $(command -v sbatch) $(env | grep -c ^SLURM_)
          echo made >$PODWRIGHT_OUTPUT/result
  second:
    needs: [first]
    roles: [{name: rank, image: scratch, command: [cat, "${{ jobs.first.output }}/result"]}]
"#,
    );
    site.write("code/notes", "notes\n");
    let output = site.run("run").ok();
    for rank in 0..2 {
        // Only SLURM_CONF is left, which Slurm's commands need.
        assert_eq!(output.log(&format!("first/rank-{rank}")), [format!("loaded notes {rank} /usr/bin/sbatch 1")]);
    }
    assert_eq!(output.log("second/rank-0"), ["made"]);
}

#[test]
#[ignore = "needs the test Slurm"]
fn on_the_login_node_no_ssh_is_needed_and_a_laptop_finds_the_same_run() {
    let site = script_job(json!({}), json!({}), "echo on $(hostname)").without_images();
    let folder = users_folder(&site.name);
    let mut workflow: serde_json::Value = serde_json::from_str(&site.read("podwright.yaml")).unwrap();
    workflow["slurm"]["host"] = json!(null);
    std::fs::write(folder.join("podwright.yaml"), workflow.to_string()).unwrap();
    shell(Command::new("install").arg(PROGRAM).arg(&folder));
    // As inside another job, whose variables must not reach this one.
    let line = format!("cd {} && SLURM_JOB_ID=1 SBATCH_NTASKS=99 SQUEUE_STATES=F ./podwright run", site.name);
    Running::start(ssh().arg(line)).finish().ok().says("on node");
    assert_eq!(site.summary("run").results("launch"), ["cached"]);
}

#[test]
#[ignore = "needs the test Slurm"]
fn ranks_differ_in_node_resources_and_options_within_one_job() {
    let site = OnSlurm::new(
        r#"
version: 1
name: mixed
slurm: {options: {comment: all}}
jobs:
  job:
    defaults: {image: "{bases}/busybox:1", command: 'echo $(hostname) gpus=$CUDA_VISIBLE_DEVICES'}
    roles:
      - {name: learner, node: node3, resources: {cpu: 2, memory: 1Gi, gpu: 2}, slurm: {comment: learner}}
      - {name: actor, replicas: 3, resources: {gpu: 1}}
"#,
    );
    let output = site.run("run --json").ok();
    assert_eq!(output.log("job/learner-0"), ["node3 gpus=0,1"]);
    let actors: BTreeSet<&str> = (0..3).flat_map(|index| output.log(&format!("job/actor-{index}"))).collect();
    assert_eq!(actors.len(), 3, "{actors:?}");
    assert!(actors.iter().all(|line| !line.starts_with("node3") && line.len() == "node1 gpus=0".len()), "{actors:?}");
    let id = &output.summary().0["jobs"]["job"]["slurmJob"];
    let listing = login(&format!("squeue -h -t all -j {id} -S i -o '%i %k %C'"));
    assert_eq!(listing, format!("{id}+0 learner 2\n{id}+1 all 3"));
}

#[test]
#[ignore = "needs the test Slurm"]
fn a_run_outlives_its_caller_and_another_machine_attaches() {
    let script = format!("echo attempt $PODWRIGHT_ATTEMPT; {WAIT_FOR_GO}; [ $PODWRIGHT_ATTEMPT = 2 ]");
    let site = script_job(json!({"restarts": 1}), json!({}), &script);
    site.spawn("run").wait_for("] attempt 1").signal("KILL").finish();
    let other = site.on_another_machine();
    other.spawn("run").wait_for("attaching").wait_for("] attempt 1").signal("INT").finish().exits(130);

    let folder = site.root.join("runs").join(site.status()["run"].as_str().unwrap());
    site.go();
    // No command is there to restart it, or to record its end.
    eventually("the job's end", || (site.jobs("completed").len() == 1).then_some(()));
    assert_eq!(std::fs::read_to_string(folder.join("attempt-2/rank-0.log")).unwrap(), "attempt 2\n");
    assert_eq!(other.summary("wait job").0["jobs"]["job"]["attempts"], 2);
    assert_eq!(site.jobs("all").len(), 1);
}

#[test]
#[ignore = "needs the test Slurm"]
fn callers_that_race_submit_one_job() {
    let site = script_job(json!({}), json!({}), "sleep 1").without_images();
    let machines: Vec<_> = (0..3).map(|_| site.on_another_machine()).collect();
    let mut runs: Vec<_> = machines.iter().map(|machine| machine.spawn("run --json")).collect();
    let names: BTreeSet<String> = runs.iter_mut().map(|run| run.finish().ok().summary().run("job")).collect();
    assert_eq!((names.len(), site.jobs("all").len()), (1, 1));
}

#[test]
#[ignore = "needs the test Slurm"]
fn a_job_is_not_submitted_again_when_the_reply_is_lost() {
    let timed_out =
        "echo 'sbatch: error: Batch job submission failed: Socket timed out on send/recv operation' >&2; exit 1";
    // The second ends the server before it has stored the id.
    for fault in [timed_out, "kill -KILL $PPID"] {
        let mut site = script_job(json!({}), json!({"slurm": {"hold": true}}), "true").without_images();
        site.wrap("sbatch", &format!("/usr/bin/sbatch \"$@\" >/dev/null; {fault}"));
        site.run("run --detach").ok();
        let jobs = site.jobs("all");
        assert_eq!(json!(jobs), json!([site.status()["slurmJob"]]));
        site.run("cancel job").ok();
    }
}

#[test]
#[ignore = "needs the test Slurm"]
fn status_says_why_a_job_waits_and_cancel_takes_it_out_of_the_queue() {
    let site = script_job(json!({}), json!({"slurm": {"hold": true}}), "true").without_images();
    site.run("run --detach").ok();
    let id = site.jobs("pending")[0];
    site.run("status job").ok().says(&format!("slurm job: {id}, waiting (JobHeldUser)"));
    assert_eq!((&site.status()["state"], &site.status()["waitsFor"]), (&json!("pending"), &json!("JobHeldUser")));
    site.run("cancel job").ok().says("is cancelled");
    assert_eq!(site.jobs("cancelled"), [id]);

    let mut run = site.spawn("run");
    run.wait_for("JobHeldUser");
    login(&format!("scancel {}", site.jobs("pending")[0]));
    run.finish().exits(1).says("cancelled");
    assert_eq!(site.jobs("all").len(), 2);
}

#[test]
#[ignore = "needs the test Slurm"]
fn ranks_get_their_grace_however_the_run_is_cancelled() {
    let script = "trap 'sleep 1; echo saved; exit 0' TERM; echo up; while :; do sleep 0.1; done";
    for way in ["interrupt", "cancel", "scancel"] {
        let site = script_job(json!({"restarts": 3}), json!({"replicas": 2}), script);
        let mut run = site.spawn("run");
        run.wait_for("rank-0] up").wait_for("rank-1] up");
        match way {
            "interrupt" => _ = run.signal("INT"),
            "cancel" => _ = site.run("cancel job").ok(),
            _ => _ = login(&format!("scancel {}", site.jobs("running")[0])),
        }
        run.finish().says("rank-0] saved").says("rank-1] saved");
        let status = site.status();
        assert_eq!((&status["state"], &status["attempts"]), (&json!("cancelled"), &json!(1)), "{way}");
        site.assert_no_job_is_left();
    }
}

#[test]
#[ignore = "needs the test Slurm"]
fn resume_takes_over_the_output_folder_and_volumes_are_mounted() {
    let data = users_folder(&format!("data {:x},a:b", fastrand::u32(..)));
    std::fs::write(data.join("input"), "data\n").unwrap();
    let volumes = json!([{"hostPath": {"path": data}, "mountPath": "/my \"data\",x", "readOnly": true}]);
    let script = r#"cd /my*; cat input >>$PODWRIGHT_OUTPUT/all; touch new; wc -l <$PODWRIGHT_OUTPUT/all"#;
    let site = script_job(json!({}), json!({"volumes": volumes}), script);
    site.run("run").ok().says("Read-only file system").says("] 1");
    site.run("run --resume job --rerun").ok().says("] 2");
    assert!(data.starts_with(home()) && !data.join("new").exists());
}

#[test]
#[ignore = "needs the test Slurm"]
fn status_shows_the_command_as_the_rank_got_it_and_another_backend_is_pointed_out() {
    let mut site = script_job(json!({}), json!({"command": ["echo", "${{ output }}"]}), "unused");
    site.project.set("PODWRIGHT_BACKEND", "local").run("run").ok();
    let output = site.run("run --json --backend slurm").ok();
    assert_eq!(output.summary().0["jobs"]["job"]["command"], json!(["echo", output.log("job/rank-0")[0]]));
    site.run("logs job").ok().says("job last ran on slurm; for that, add --backend slurm");
    site.run("logs job --backend local").ok().never_says("last ran");
}
