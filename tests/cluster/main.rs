//! Jobs on a real 3-node cluster, and in real containers. `tests/cluster/suite` sets those up and runs these.

#[path = "../harness/mod.rs"]
mod harness;

mod containers;
mod dev;
mod disruptions;
mod endings;
mod entrypoints;
mod failures;
mod frameworks;
mod gang_schedulers;
mod kueue;
mod logins;
mod logs;
mod manual;
mod mpi;
mod pass_env;
mod placement;
mod reach;
mod restart_policy;
mod soak;
mod starts;
mod submissions;
mod sweeps;
mod unattended;

use std::io::Write;
use std::process::Stdio;

use harness::{OnCluster, Project, eventually, suite_setting};
use serde_json::{Value, json};

/// One job, `job`, on busybox, whose one role is `rank`. `job` and `role` hold more of their keys.
fn script_job(job: Value, role: Value, script: &str) -> OnCluster {
    let (mut job, mut role) = (job, role);
    role["name"] = json!("rank");
    job["defaults"] = json!({"image": "{bases}/busybox:1", "command": format!("trap 'exit 143' TERM; {script}")});
    job["roles"] = json!([role]);
    let storage = json!({"hostPath": {"path": format!("/var/tmp/podwright-test-storage/{:x}", fastrand::u64(..)), "type": "DirectoryOrCreate"}});
    let mut workflow = json!({"version": 1, "name": "test", "jobs": {"job": job}});
    if script.contains("PODWRIGHT_OUTPUT") {
        workflow["storage"] = storage;
    }
    Project::new(&workflow.to_string()).on_cluster()
}

/// Sleeps, and still hears SIGTERM.
const IDLE: &str = "sleep 600 & wait";

fn base(name: &str) -> String {
    format!("{}/base/{name}:1", suite_setting("REGISTRY"))
}

fn rank_pods(cluster: &OnCluster) -> Vec<Value> {
    let mut pods = cluster.objects("pods -l podwright.io/rank");
    pods.sort_by_key(|pod| {
        ["attempt", "rank"].map(|label| pod["metadata"]["labels"][format!("podwright.io/{label}")].to_string())
    });
    pods
}

/// Nothing runs or waits to, and only the run's record and its ended pods are left.
#[track_caller]
fn assert_all_ended(cluster: &OnCluster) {
    for pod in rank_pods(cluster) {
        assert!(pod.pointer("/status/containerStatuses/0/state/running").is_none(), "{pod}");
        assert!(pod["spec"]["nodeName"].is_string(), "{pod}");
    }
    eventually("every pod's end", || {
        rank_pods(cluster)
            .iter()
            .all(|pod| pod["status"]["phase"] == "Succeeded" || pod["status"]["phase"] == "Failed")
            .then_some(())
    });
    assert_eq!(cluster.kubectl("get services,secrets -o name"), "");
}

#[track_caller]
fn kubectl_with(cluster: &OnCluster, line: &str, input: &str) -> String {
    let mut command = cluster.kubectl_command();
    let mut child = command.args(line.split(' ')).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "kubectl {line}");
    String::from_utf8(output.stdout).unwrap()
}

/// Makes the file that `UNTIL_GO` waits for appear in the pod.
fn go(cluster: &OnCluster, pod: &Value) {
    cluster.kubectl(&format!("exec {} -- touch /dev/shm/go", pod["metadata"]["name"].as_str().unwrap()));
}

/// A shell reports a `sleep` that is stopped with it.
const UNTIL_GO: &str = "until [ -e /dev/shm/go ]; do sleep 0.1; done 2>/dev/null";

/// Creates an object that is in no namespace. It is named after the test's, and goes with it.
fn create_cluster_wide(cluster: &OnCluster, mut object: Value) {
    let uid = cluster.kubectl(&format!("get namespace {} -o jsonpath={{.metadata.uid}}", cluster.namespace));
    let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": cluster.namespace, "uid": uid});
    object["metadata"] = json!({"name": cluster.namespace, "ownerReferences": [owner]});
    kubectl_with(cluster, "create -f -", &object.to_string());
}
