//! `restarts` by kind, stalls, helpers and the grace, with real pods and containers.

use serde_json::{Value, json};

use crate::containers::in_containers;
use crate::harness::{OnCluster, Project, Summary, suite_setting};
use crate::{IDLE, UNTIL_GO, assert_all_ended, go, kubectl_with, rank_pods, script_job};

/// Through the Eviction API, as a drain does.
pub(crate) fn evict(cluster: &OnCluster, pod: &Value) {
    let name = pod["metadata"]["name"].as_str().unwrap();
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
    let line = format!("create --raw /api/v1/namespaces/{}/pods/{name}/eviction -f -", cluster.namespace);
    kubectl_with(cluster, &line, &eviction.to_string());
}

fn causes(summary: &Summary, field: &str) -> Vec<Value> {
    summary.0["jobs"]["job"]["causes"].as_array().unwrap().iter().map(|cause| cause[field].clone()).collect()
}

fn job_of(job: Value) -> Project {
    Project::new(&json!({"version": 1, "name": "test", "jobs": {"job": job}}).to_string())
}

#[test]
#[ignore = "needs the test cluster"]
fn an_eviction_restarts_the_gang_on_another_node_and_a_crash_does_not() {
    let script = format!("[ $PODWRIGHT_ATTEMPT = 2 ] && exit 3; echo up; {IDLE}");
    let cluster = script_job(json!({"restarts": {"failures": 0}}), json!({}), &script);
    let mut running = cluster.spawn("run --json");
    running.wait_for("] up");
    evict(&cluster, &rank_pods(&cluster)[0]);
    let summary = running.finish().exits(1).says("uses one of `disruptions`").summary();
    assert_eq!(causes(&summary, "kind"), ["disruption", "failure"]);
    assert_eq!(causes(&summary, "reason"), ["evicted", "exit"]);
    assert_ne!(causes(&summary, "node")[0], causes(&summary, "node")[1]);
}

#[test]
#[ignore = "needs the test cluster"]
fn a_stall_is_found_by_the_supervisor_that_replaces_a_deleted_one() {
    let script = format!(
        "if [ $PODWRIGHT_RANK = 1 ]; then echo stuck; else until [ -e /dev/shm/go ]; do echo step; sleep 0.5; done; fi; {IDLE}"
    );
    let cluster = script_job(json!({"stallTimeout": "12s"}), json!({"replicas": 2}), &script);
    let run = cluster.summary("run --detach").run("job");
    // This only watches.
    let mut logs = cluster.spawn(&format!("logs {run} --follow"));
    logs.wait_for("] stuck").wait_for("] step");
    assert!(cluster.summary(&format!("status {run}")).ranks("job", "silentSeconds").iter().all(Value::is_u64));
    cluster.kubectl("delete pods -l podwright.io/supervisor");
    go(&cluster, &rank_pods(&cluster)[0]);
    logs.finish().ok();
    cluster.run(&format!("wait {run}")).exits(1).says("rank 1 (rank-1) on node").says("silent first").says("| stuck");
}

#[test]
#[ignore = "needs the test cluster"]
fn a_helper_restarts_alone_after_a_crash_and_after_an_eviction() {
    let roles = json!([
        {"name": "main", "command": format!("echo up; {UNTIL_GO}")},
        {"name": "helper", "helper": true, "restarts": 2, "command": format!("echo serving; {UNTIL_GO}; exit 4")},
    ]);
    let cluster = job_of(json!({"defaults": {"image": "{bases}/busybox:1"}, "roles": roles})).on_cluster();
    let mut running = cluster.spawn("run --json");
    running.wait_for("] up");
    let wait_for_helper = |starts: usize| {
        crate::harness::eventually("the helper's start", || {
            (running.printed().matches("] serving").count() == starts).then_some(())
        });
        cluster.objects("pods -l podwright.io/role=helper").into_iter().find(|pod| {
            pod["metadata"]["labels"]["podwright.io/restart"].as_str().unwrap_or("0") == (starts - 1).to_string()
        })
    };
    go(&cluster, &wait_for_helper(1).unwrap());
    evict(&cluster, &wait_for_helper(2).unwrap());
    wait_for_helper(3).unwrap();
    go(&cluster, &rank_pods(&cluster)[0]);
    let output = running.finish().ok().says("code 4; restarting it alone (1 of 2)").says("was evicted");
    assert_eq!((output.log("job/main-0"), causes(&output.summary(), "kind").len()), (vec!["up"], 0));
    assert_all_ended(&cluster);
}

#[test]
#[ignore = "needs the test cluster"]
fn under_torchrun_the_cause_is_the_exception() {
    let role = json!({
        "name": "rank", "image": "{bases}/torch:1", "workspaces": ["code"], "processes": 2, "command": "torchrun train.py",
    });
    let job = json!({"framework": "torch", "roles": [role]});
    let workflow =
        json!({"version": 1, "name": "test", "workspaces": {"code": {"path": "code"}}, "jobs": {"job": job}});
    let cluster = Project::new(&workflow.to_string()).on_cluster();
    cluster.write(
        "code/train.py",
        "import torch.distributed as dist\ndist.init_process_group('gloo')\ndist.barrier()\n\
         if dist.get_rank() == 1:\n    raise ValueError('the real error')\ndist.barrier()\n",
    );
    let lines = causes(&cluster.run("run --json").exits(1).summary(), "lastLines")[0].to_string();
    assert!(lines.contains("ValueError: the real error") && !lines.contains("ChildFailedError"), "{lines}");
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn in_a_container_a_string_command_gets_its_grace_and_one_with_no_handler_ends() {
    let save = "trap 'sleep 6; echo saved; exit' TERM; echo up; while :; do sleep 1; done";
    let roles = json!([
        {"name": "saver", "env": {"SAVE": save}, "command": "cd / && sh -c \"$SAVE\"; echo next"},
        {"name": "plain", "command": ["awk", "BEGIN { print \"up\"; fflush(); system(\"sleep 6000\") }"]},
    ]);
    let image = format!("{}/base/busybox:1", suite_setting("REGISTRY"));
    let project = in_containers(job_of(json!({"stopGrace": "1h", "defaults": {"image": image}, "roles": roles})));
    let mut running = project.spawn("run");
    running.wait_for("saver-0] up").wait_for("plain-0] up").signal("INT");
    running.finish().exits(130).says("] saved").never_says("] next");
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn a_helper_restarts_alone_in_a_container() {
    let roles = json!([
        {"name": "main", "command": "until [ -e $PODWRIGHT_OUTPUT/serving ]; do sleep 0.1; done"},
        {"name": "helper", "helper": true, "restarts": 1,
         "command": "cd $PODWRIGHT_OUTPUT; mkdir crashed && exit 4; touch serving; sleep 600"},
    ]);
    let project = in_containers(job_of(json!({"defaults": {"image": "{bases}/busybox:1"}, "roles": roles})));
    project.run("run").ok().says("restarting it alone (1 of 1)");
}
