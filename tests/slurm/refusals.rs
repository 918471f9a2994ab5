//! What cannot work is a clear error, and leaves no job behind.

use serde_json::json;

use crate::harness::Project;
use crate::site::{OnSlurm, script_job};

#[test]
#[ignore = "needs the test Slurm"]
fn a_job_that_slurm_would_never_start_is_refused() {
    let pinned = json!({"replicas": 4, "overrides": [
        {"index": 0, "node": "node1"}, {"index": 1, "node": "node2"}, {"index": 2, "node": "node3"},
    ]});
    for (job, role, expected) in [
        (json!({}), json!({"slurm": {"partition": "nowhere"}}), "invalid partition specified: nowhere"),
        (json!({}), json!({"slurm": {"partion": "batch"}}), "--partion"),
        (json!({}), json!({"node": "node9"}), "Invalid node name"),
        (json!({}), json!({"resources": {"gpu": 3}}), "Requested node configuration is not available"),
        (json!({"spread": true}), json!({"replicas": 4}), "PartitionNodeLimit"),
        (json!({"timeout": "1h"}), json!({"slurm": {"partition": "short"}}), "PartitionTimeLimit"),
        (json!({}), pinned, "needs 4 nodes, and the cluster has 3"),
    ] {
        let site = script_job(job, role, "true").without_images();
        assert_ne!(site.run("run").says(expected).never_says("`image` and `command`").code, 0);
        site.assert_no_job_is_left();
    }
}

#[test]
#[ignore = "needs the test Slurm"]
fn a_missing_apptainer_and_a_failing_setup_are_named() {
    let site = script_job(json!({}), json!({}), "true");
    site.edit(|workflow| workflow["slurm"]["setup"] = json!(["PATH=/usr/bin:/bin"]));
    site.run("run").exits(2).says("there is no apptainer on the PATH of login").says("module load");
    site.edit(|workflow| workflow["slurm"]["setup"] = json!(["module load apptainer"]));
    site.run("run").exits(2).says("this line of slurm.setup failed: module load apptainer");
    assert_eq!(site.jobs("all"), [0; 0]);

    site.edit(|workflow| workflow["slurm"]["setup"] = json!(["[ $(hostname) = login ] || PATH=/usr/bin:/bin"]));
    site.run("run").exits(1).says("there is no program \"apptainer\" on its PATH on node").never_says("`command`");
    site.edit(|workflow| workflow["slurm"]["setup"] = json!(["test $(hostname) = login"]));
    site.run("run").exits(1).says("this line of slurm.setup failed: test");
    site.assert_no_job_is_left();
}

#[test]
#[ignore = "needs the test Slurm"]
fn a_root_that_the_nodes_cannot_see_is_named() {
    let site = script_job(json!({"restarts": 5}), json!({}), "true").without_images();
    site.edit(|workflow| workflow["slurm"]["root"] = json!(format!("/tmp/{}", site.name)));
    site.run("run").exits(1).says("cannot write to `slurm.root`, which all nodes must share");
    assert_eq!(site.jobs("all").len(), 1);
    site.assert_no_job_is_left();
}

/// Is unmounted when it is dropped.
struct SmallDisk<'a>(&'a OnSlurm);

impl Drop for SmallDisk<'_> {
    fn drop(&mut self) {
        crate::site::control(&format!("unlimit {}", self.0.name));
    }
}

#[test]
#[ignore = "needs the test Slurm"]
fn a_full_quota_is_named_and_the_next_run_is_whole() {
    let site =
        script_job(json!({}), json!({"workspaces": ["code"]}), "wc -c <large").without_images().with_own_root("");
    site.edit(|workflow| workflow["workspaces"] = json!({"code": {"path": "code"}}));
    let large: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(3 << 20).collect();
    site.write("code/large", large);
    let limit = |bytes: u64| crate::site::control(&format!("limit {} {bytes}", site.name));
    let _disk = SmallDisk(&site);
    limit(1 << 20);
    site.run("run").exits(1).says("No space left on device").says("quota");
    let program = std::fs::metadata(crate::harness::PROGRAM).unwrap().len();
    limit(program + (2 << 20));
    site.run("run").exits(1).says("No space left on device").says("podwright gc");
    assert_eq!(site.jobs("all"), [0; 0]);
    limit(program + (8 << 20));
    site.run("run").ok().says("] 3145728");
    site.assert_no_job_is_left();
}

#[test]
#[ignore = "needs the test Slurm"]
fn a_setting_that_only_kubernetes_has_gets_a_warning() {
    let role = json!({"nodeSelector": {"a": "b"}, "secrets": ["token"]});
    let site = script_job(json!({"priorityClass": "low"}), role, "true").without_images();
    site.edit(|workflow| workflow["storage"] = json!({"persistentVolumeClaim": {"claimName": "outputs"}}));
    site.run("run")
        .ok()
        .says("does not apply `secrets`, `nodeSelector`, `priorityClass`")
        .says("does not apply `storage`");
}

#[test]
fn a_machine_without_slurm_or_ssh_is_told_what_to_do_and_gets_no_root() {
    let mut project =
        Project::new("{version: 1, name: a, jobs: {job: {roles: [{name: r, image: scratch, command: [a]}]}}}");
    let empty = project.outside("nothing");
    project.set("PATH", empty.display());
    project.run("run --backend slurm").exits(2).says("there is no sbatch").says("`slurm.host`");
    assert!(!project.outside("home/.podwright").exists());
    project.set("PODWRIGHT_SLURM_HOST", "login").run("status --backend slurm").exits(1).says("cannot run ssh");
}
