//! A gang that cannot succeed ends, says why, and leaves nothing running.

use serde_json::json;

use crate::harness::eventually;
use crate::{IDLE, UNTIL_GO, assert_all_ended, go, kubectl_with, rank_pods, script_job};

#[test]
#[ignore = "needs the test cluster"]
fn a_rank_that_exits_7_is_named_and_every_log_stays() {
    let cluster = script_job(
        json!({}),
        json!({"replicas": 3}),
        &format!("echo up $PODWRIGHT_RANK; {UNTIL_GO}; echo boom; exit 7"),
    );
    let mut running = cluster.spawn(&format!("run --json --namespace {}", cluster.namespace));
    running.wait_for("up 0").wait_for("up 1").wait_for("up 2");
    let pod = rank_pods(&cluster).remove(1);
    go(&cluster, &pod);
    let cause = format!("rank 1 (rank-1) on {} exited with code 7", pod["spec"]["nodeName"].as_str().unwrap());
    let flags_of_hint = format!("--rank 1 --backend kubernetes --namespace {}", cluster.namespace);
    let summary = running.finish().exits(1).says(&cause).says("  | boom").says(&flags_of_hint).summary();
    assert_eq!(summary.ranks("job", "exitCode"), [143, 7, 143]);
    assert_all_ended(&cluster);
    let logs = cluster.run(&format!("logs {}", summary.run("job"))).ok().stdout;
    assert_eq!(logs, "[job/rank-0] up 0\n[job/rank-1] up 1\n[job/rank-1] boom\n[job/rank-2] up 2\n");
}

#[test]
#[ignore = "needs the test cluster"]
fn ranks_that_die_of_a_peer_are_not_blamed() {
    // Rank 0 fails as soon as its connection to rank 1 ends.
    let script = "if [ $PODWRIGHT_RANK = 0 ]; then sleep 600 | { nc -l -p $PODWRIGHT_PORT; sleep 0.3; echo connection reset; kill -USR1 $$; } & trap 'exit 1' USR1; wait; fi
        until echo hello | nc $PODWRIGHT_LEADER $PODWRIGHT_PORT -e true; do sleep 0.2; done; echo the real fault; exit 1";
    script_job(json!({}), json!({"replicas": 2}), script)
        .run("run")
        .exits(1)
        .says("job job failed: rank 1 (rank-1)")
        .says("| the real fault");
}

#[test]
#[ignore = "needs the test cluster"]
fn running_out_of_memory_is_named() {
    let cluster = script_job(
        json!({}),
        json!({"resources": {"memory": "32Mi"}}),
        "sleep 1; exec awk 'BEGIN { s = \"x\"; while (1) s = s s }'",
    );
    cluster.run("run").exits(1).says("ran out of memory");
}

#[test]
#[ignore = "needs the test cluster"]
fn a_deleted_or_evicted_rank_is_no_success_even_if_it_exits_0() {
    let cluster = script_job(
        json!({"restarts": 1}),
        json!({}),
        &format!("trap 'exit 0' TERM; echo up $PODWRIGHT_ATTEMPT; {IDLE}"),
    );
    let mut running = cluster.spawn("run");
    running.wait_for("up 1");
    cluster.kubectl("delete pods --all --wait=false");
    running.wait_for("was deleted").wait_for("up 2");
    let name = rank_pods(&cluster).pop().unwrap()["metadata"]["name"].as_str().unwrap().to_owned();
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
    kubectl_with(
        &cluster,
        &format!("create --raw /api/v1/namespaces/{}/pods/{name}/eviction -f -", cluster.namespace),
        &eviction.to_string(),
    );
    running.finish().exits(1).says("was evicted");
}

#[test]
#[ignore = "needs the test cluster"]
fn a_refused_quota_leaves_no_half_gang() {
    let cluster = script_job(json!({"restarts": 3}), json!({"replicas": 3}), IDLE);
    cluster.kubectl("create quota small --hard=pods=2");
    eventually("the quota's count", || cluster.objects("quota")[0]["status"].get("used").map(drop));
    cluster.run("run").exits(1).says("exceeded quota").never_says("restarting");
    assert_all_ended(&cluster);
}

#[test]
#[ignore = "needs the test cluster"]
fn what_cannot_heal_fails_fast() {
    let with_pod =
        |spec| script_job(json!({}), json!({"replicas": 2, "overrides": [{"index": 1, "pod": {"spec": spec}}]}), IDLE);
    for (spec, message) in [
        (json!({"containers": [{"name": "main", "image": "localhost:1/Not Valid"}]}), "InvalidImageName"),
        (json!({"containers": [{"name": "main", "command": ["/no-such"]}]}), "cannot start"),
        (json!({"hostNetwrok": true}), "unknown field"),
    ] {
        let cluster = with_pod(spec);
        cluster.run("run").exits(1).says(message);
        assert_all_ended(&cluster);
    }
}

#[test]
#[ignore = "slow; needs the test cluster"]
fn slow_what_seldom_heals_fails_after_a_stated_wait() {
    let missing_image = json!({"pod": {"spec": {"containers": [{"name": "main", "image": "{bases}/absent:1"}]}}});
    let missing_volume = json!({"volumes": [{"mountPath": "/s", "secret": {"secretName": "unmade"}}]});
    let cases = [
        (missing_image, "absent"),
        (json!({"secrets": ["lost"]}), "\"lost\" not found"),
        (missing_volume, "\"unmade\" not found"),
    ];
    let start = |(mut over, message): (serde_json::Value, &'static str)| {
        over["index"] = json!(1);
        let cluster =
            script_job(json!({}), json!({"replicas": 3, "overrides": [over, {"index": 2, "node": "no-such"}]}), IDLE);
        (cluster.spawn("run"), cluster, message)
    };
    for (mut running, cluster, message) in cases.map(start) {
        running
            .finish()
            .exits(1)
            .says("giving up after 30s")
            .says("rank 1 (rank-1)")
            .says("cannot start")
            .says(message);
        assert_all_ended(&cluster);
    }
}

#[test]
#[ignore = "needs the test cluster"]
fn a_waiting_rank_shows_the_schedulers_reason_until_the_start_timeout() {
    let cluster = script_job(json!({"startTimeout": "4s"}), json!({"resources": {"gpu": 1}}), IDLE);
    cluster
        .run("run")
        .exits(1)
        .says("job/rank-0 waiting: ")
        .says("Insufficient nvidia.com/gpu")
        .says("within the startTimeout of 4s");
    assert_eq!(rank_pods(&cluster).len(), 0);
}

#[test]
#[ignore = "needs the test cluster"]
fn a_timeout_is_no_success_even_if_the_rank_exits_0() {
    let cluster =
        script_job(json!({"timeout": "5s", "restarts": 1}), json!({}), &format!("trap 'exit 0' TERM; {IDLE}"));
    cluster.run("run").exits(1).says("ran past the timeout of 5s").never_says("restarting");
    assert_all_ended(&cluster);
}

#[test]
#[ignore = "needs the test cluster"]
fn a_restart_keeps_the_output_and_has_new_addresses() {
    let script = "echo $PODWRIGHT_ATTEMPT $PODWRIGHT_LEADER $(ls $PODWRIGHT_OUTPUT); [ $PODWRIGHT_RANK = 0 ] || { touch $PODWRIGHT_OUTPUT/saved; [ $PODWRIGHT_ATTEMPT = 2 ]; }";
    let cluster = script_job(json!({"restarts": 1}), json!({"replicas": 2}), script);
    let output = cluster.run("run").ok();
    let lines: Vec<Vec<&str>> = output.log("job/rank-1").iter().map(|line| line.split(' ').collect()).collect();
    assert!(
        matches!(&lines[..], [first, second] if first.len() == 2 && second[2] == "saved" && first[1] != second[1]),
        "{lines:?}"
    );
}

#[test]
#[ignore = "needs the test cluster"]
fn a_sidecar_does_not_hold_up_success() {
    let sidecar = json!({"name": "side", "image": "{bases}/busybox:1", "command": ["sh", "-c", format!("trap exit TERM; {IDLE}")]});
    let cluster = script_job(json!({}), json!({"pod": {"spec": {"containers": [sidecar]}}}), "sleep 1");
    cluster.run("run").ok();
    assert_all_ended(&cluster);
}
