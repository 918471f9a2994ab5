//! What ends a pod: its program gets the signal and the grace, and the cluster's doing is told from the program's.

use serde_json::{Value, json};

use crate::disruptions::{Outage, wait_until_ready};
use crate::harness::{OnCluster, Project, eventually};
use crate::{IDLE, UNTIL_GO, assert_all_ended, create_cluster_wide, go, kubectl_with, rank_pods, script_job};

fn causes(summary: &Value) -> Vec<String> {
    let describe = |cause: &Value| format!("{} {}", cause["kind"].as_str().unwrap(), cause["reason"].as_str().unwrap());
    summary["jobs"]["job"]["causes"].as_array().unwrap().iter().map(describe).collect()
}

#[test]
#[ignore = "needs the test cluster"]
fn a_stopped_rank_has_its_grace_and_one_with_no_handler_ends_at_once() {
    let cluster = Project::new(
        "version: 1\nname: grace\njobs:
  job:
    stopGrace: 10m
    defaults: {image: '{bases}/busybox:1'}
    roles:
      - {name: saves, command: [sh, -c, 'trap \"sleep 7; echo saved; exit 0\" TERM; echo up; sleep 600 & wait']}
      - {name: plain, command: [tail, -f, /podwright/run/hosts]}",
    )
    .on_cluster();
    let mut running = cluster.spawn("run --json");
    running.wait_for("saves-0] up").wait_for("plain-0] 0 saves");
    let summary = running.signal("INT").finish().exits(130).says("saves-0] saved").summary();
    assert_eq!(summary.ranks("job", "exitCode"), [0, 143]);
    assert_eq!(rank_pods(&cluster)[0]["spec"]["terminationGracePeriodSeconds"], 600);
}

#[test]
#[ignore = "needs the test cluster"]
fn a_preempted_rank_is_disrupted_whatever_its_exit_code() {
    let script = format!(
        "trap 'echo saved; exit 3' TERM; echo up $PODWRIGHT_ATTEMPT; [ $PODWRIGHT_ATTEMPT = 2 ] || {{ {IDLE}; }}"
    );
    // The two pods cannot share a node, and both need this one.
    let port = fastrand::u16(20_000..29_000);
    let main = json!({"name": "main", "ports": [{"containerPort": port, "hostPort": port}]});
    let job = json!({"restarts": {"fatalExitCodes": [3]}, "priorityClass": "CLASS"});
    let cluster = script_job(job, json!({"node": "node1", "pod": {"spec": {"containers": [main]}}}), &script);
    cluster.replace("podwright.yaml", "CLASS", &cluster.namespace);
    cluster.run("run").exits(1).says("check `priorityClass`");
    create_cluster_wide(&cluster, json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": -5}));
    let mut running = cluster.spawn("run --json");
    running.wait_for("up 1");

    let mut rival = main;
    rival["image"] = json!(crate::base("busybox"));
    rival["command"] = json!(["true"]);
    let spec =
        json!({"restartPolicy": "Never", "nodeSelector": {"kubernetes.io/hostname": "node1"}, "containers": [rival]});
    let rival = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "rival"}, "spec": spec});
    kubectl_with(&cluster, "create -f -", &rival.to_string());
    let summary = running.finish().ok().says("was preempted").says("] saved").summary();
    assert_eq!(causes(&summary.0), ["disruption preempted"]);
}

#[test]
#[ignore = "needs the test cluster"]
fn a_crash_stays_a_failure_when_its_pod_is_then_deleted() {
    let cluster = script_job(json!({"restarts": {}}), json!({"replicas": 2}), &format!("echo up; {UNTIL_GO}; exit 7"));
    let mut running = cluster.spawn("run --json");
    running.wait_for("rank-0] up").wait_for("rank-1] up");
    // The command hears of the crash and of the deletion together.
    running.signal("STOP");
    let pod = rank_pods(&cluster).remove(1);
    go(&cluster, &pod);
    eventually("the crash", || (rank_pods(&cluster)[1]["status"]["phase"] == "Failed").then_some(()));
    cluster.kubectl(&format!("delete pod {}", pod["metadata"]["name"].as_str().unwrap()));
    let summary = running.signal("CONT").finish().exits(1).says("exited with code 7").summary();
    assert_eq!(causes(&summary.0), ["failure exit"]);
}

#[test]
#[ignore = "needs the test cluster"]
fn a_rank_that_its_node_refuses_is_disrupted() {
    let role = json!({"resources": {"cpu": 10_000}, "pod": {"spec": {"nodeName": "node2"}}});
    let cluster = script_job(json!({"restarts": {"disruptions": 1}}), role, IDLE);
    let summary = cluster.run("run --json").exits(1).says("was refused by its node: OutOfcpu").summary();
    assert_eq!(causes(&summary.0), ["disruption rejected"; 2]);
}

#[test]
#[ignore = "slow; needs the test cluster"]
fn slow_a_rank_that_passes_its_own_disk_limit_has_failed_even_if_it_exits_0() {
    let role = json!({"volumes": [{"mountPath": "/scratch", "emptyDir": {"sizeLimit": "1Mi"}}]});
    let script = format!("trap 'exit 0' TERM; head -c 3000000 /dev/zero >/scratch/big; {IDLE}");
    let summary = script_job(json!({"restarts": {}}), role, &script).run("run --json").exits(1).summary();
    assert_eq!(causes(&summary.0), ["failure storageLimit"]);
}

#[test]
#[ignore = "slow; needs the test cluster to itself"]
fn slow_a_node_that_reboots_before_it_is_missed_is_a_disruption() {
    let cluster = script_job(json!({}), json!({"node": "node3"}), &format!("echo up; {IDLE}"));
    let mut running = cluster.spawn("run --json");
    running.wait_for("] up");
    drop(Outage::begin("node 3"));
    let output = running.finish();
    wait_until_ready(&cluster, "node3");
    assert_eq!(causes(&output.exits(1).says("the node restarted").summary().0), ["disruption nodeLost"]);
}

fn running_supervisor(cluster: &OnCluster) -> Option<Value> {
    let is_at_work = |pod: &Value| {
        let metadata = &pod["metadata"];
        pod["status"]["phase"] == "Running"
            && metadata["deletionTimestamp"].is_null()
            && metadata["finalizers"].is_null()
    };
    cluster.objects("pods -l podwright.io/supervisor").into_iter().find(is_at_work)
}

#[test]
#[ignore = "needs the test cluster"]
fn a_lost_supervisor_is_replaced_with_no_back_off() {
    let cluster = script_job(json!({}), json!({}), UNTIL_GO);
    cluster.summary("run --detach");
    for _ in 0..2 {
        let pod = eventually("a supervisor", || running_supervisor(&cluster));
        cluster.kubectl(&format!("delete pod --wait=false {}", pod["metadata"]["name"].as_str().unwrap()));
    }
    eventually("a supervisor", || running_supervisor(&cluster));
    eventually("the rank's start", || (rank_pods(&cluster)[0]["status"]["phase"] == "Running").then_some(()));
    go(&cluster, &rank_pods(&cluster)[0]);
    cluster.kubectl("wait jobs --all --for=condition=complete --timeout=300s");
    // A Job backs off for the pods that it counts as failed.
    assert_eq!(cluster.objects("jobs")[0]["status"]["failed"], Value::Null);
    assert_all_ended(&cluster);
}

#[test]
#[ignore = "needs the test cluster"]
fn a_null_removes_a_default_annotation_and_host_pid_is_accepted() {
    const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
    let over = json!({"index": 1, "annotations": {SAFE_TO_EVICT: null}, "pod": {"spec": {"hostPID": true}}});
    let cluster = script_job(json!({}), json!({"replicas": 2, "overrides": [over]}), IDLE);
    let accepted = kubectl_with(&cluster, "create --dry-run=server -o json -f -", &cluster.run("render").ok().stdout);
    let objects = serde_json::Deserializer::from_str(&accepted).into_iter::<Value>().map(Result::unwrap);
    let annotations: Vec<Value> =
        objects.filter(|object| object["kind"] == "Pod").map(|pod| pod["metadata"]["annotations"].clone()).collect();
    assert_eq!(annotations[0][SAFE_TO_EVICT], "false");
    assert_eq!(annotations[1], json!({"karpenter.sh/do-not-disrupt": "true"}));
}
