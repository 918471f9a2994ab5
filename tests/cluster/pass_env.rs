//! A role's `passEnv`, in pods and in containers.

use serde_json::json;

use crate::containers::in_containers;
use crate::harness::{Project, eventually, shell};
use crate::unattended::act_as_account;
use crate::{UNTIL_GO, assert_all_ended, go, rank_pods, script_job};

/// Kubernetes would expand the middle of it in a pod's spec.
const VALUE: &str = "s3cr3t $(PODWRIGHT_POD_IP)\n'é'";
const SHOW: &str = "printf %s \"$TOKEN\" | md5sum | cut -c-32";

fn digest(project: &Project) -> String {
    shell(project.tool("sh").args(["-c", SHOW]))
}

#[test]
#[ignore = "needs the test cluster"]
fn a_secret_carries_the_value_through_a_detached_restart_and_goes_with_the_runs_end() {
    let script = format!("{SHOW}; [ $PODWRIGHT_ATTEMPT = 2 ] || {{ {UNTIL_GO}; exit 1; }}");
    let mut cluster = script_job(json!({"restarts": 1}), json!({"passEnv": ["TOKEN"]}), &script);
    act_as_account(&mut cluster, &["podwright", "podwright-extras"]);
    cluster.project.set("TOKEN", VALUE).run("run --detach").ok();
    let pod = eventually("the rank", || rank_pods(&cluster).pop().filter(|pod| pod["status"]["phase"] == "Running"));
    assert!(!cluster.kubectl("get pods,jobs,configmaps -o json").contains("s3cr3t"));
    assert_eq!(cluster.objects("secrets")[0]["metadata"]["ownerReferences"], pod["metadata"]["ownerReferences"]);
    go(&cluster, &pod);
    cluster.kubectl("wait jobs --all --for=condition=complete --timeout=300s");
    assert_eq!(cluster.run("logs job --attempt 2").ok().log("job/rank-0"), [digest(&cluster)]);
    assert_all_ended(&cluster);

    cluster.project.set("TOKEN", "another");
    cluster.spawn("rerun job").wait_for(&digest(&cluster)).signal("INT").finish().exits(130);
    assert_all_ended(&cluster);
}

#[test]
#[ignore = "needs the test cluster"]
fn without_the_right_to_make_the_secret_nothing_starts() {
    let mut cluster = script_job(json!({}), json!({"passEnv": ["TOKEN"]}), SHOW);
    act_as_account(&mut cluster, &["podwright"]);
    let output = cluster.project.set("TOKEN", VALUE).run("run").exits(1).never_says("s3cr3t");
    output.says("cannot create a Secret").says("deploy/rbac.yaml");
    assert!(rank_pods(&cluster).is_empty());
    assert_eq!(cluster.summary("status job").0["jobs"]["job"]["state"], "cancelled");
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn a_container_gets_the_value_and_no_command_line_or_file_has_it() {
    let command = format!("{SHOW}; sleep 600");
    let role = json!({"name": "rank", "image": "{bases}/busybox:1", "passEnv": ["TOKEN"], "command": command});
    let workflow = json!({"version": 1, "name": "passed", "jobs": {"job": {"roles": [role]}}});
    let mut project = in_containers(Project::new(&workflow.to_string()));
    let mut running = project.set("TOKEN", VALUE).spawn("run");
    running.wait_for(&digest(&project));
    let lines = shell(project.tool("ps").args(["-eww", "-o", "args"]));
    assert!(lines.contains("--env=TOKEN") && !lines.contains("s3cr3t $("));
    assert_eq!(project.tool("grep").args(["-rq", "s3cr3t"]).arg(project.state()).status().unwrap().code(), Some(1));
    running.signal("INT").finish().exits(130);
    project.run("gc --all").ok();
}
