//! A log says where it has a gap, and outlives its pod.

use serde_json::{Value, json};

use crate::harness::{OnCluster, eventually};
use crate::{IDLE, UNTIL_GO, go, rank_pods, script_job};

const GAP: &str = "the log of rank-0 has a gap: it was rotated by its node";

fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}

fn numbers(count: usize) -> Vec<String> {
    (1..=count).map(|number| number.to_string()).collect()
}

fn wait_for_line(cluster: &OnCluster, line: &str) -> Value {
    eventually(line, || {
        let pod = rank_pods(cluster).into_iter().find(|pod| pod["status"]["phase"] == "Running")?;
        (cluster.kubectl(&format!("logs --tail=1 {}", name(&pod))) == line).then_some(pod)
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn a_rotated_log_says_where_lines_may_be_missing() {
    // A node rotates a log of 10 MiB within 10 s.
    let flood = "awk 'BEGIN { for (n = 1; n <= 12000; n++) printf \"%d %1000s\\n\", n, \"\" }'";
    let script = format!("echo first; {UNTIL_GO}; rm /dev/shm/go; {flood}; {UNTIL_GO}; echo last");
    let cluster = script_job(json!({}), json!({}), &script);
    let mut running = cluster.spawn("run --json");
    running.wait_for("] first");
    let pod = rank_pods(&cluster).remove(0);
    go(&cluster, &pod);
    eventually("the rotation", || {
        let output = cluster.kubectl_command().args(["logs", "--limit-bytes=5", name(&pod)]).output().unwrap();
        (output.status.success() && output.stdout != b"first").then_some(())
    });
    go(&cluster, &pod);
    let live = running.finish().ok();
    assert!(live.log("job/rank-0").len() == 12_002 || live.stderr.contains(GAP));

    let later = cluster.on_another_machine().run(&format!("logs {}", live.summary().run("job"))).ok().says(GAP);
    assert_eq!(later.log("job/rank-0").last(), Some(&"last"));
}

#[test]
#[ignore = "needs the test cluster"]
fn a_deleted_ranks_log_stays_readable_and_with_storage_every_log_does() {
    let script = format!(
        "ls $PODWRIGHT_OUTPUT; [ $PODWRIGHT_ATTEMPT = 2 ] && {{ echo again; exit; }}; trap 'echo 101; exit' TERM; seq 100; {IDLE}"
    );
    let cluster = script_job(json!({"restarts": 1}), json!({}), &script);
    let run = cluster.summary("run --detach").run("job");
    let pod = wait_for_line(&cluster, "100");
    eventually("the supervisor to be at work", || {
        cluster.objects("pods -l podwright.io/supervisor")[0]["metadata"]["finalizers"].is_null().then_some(())
    });
    cluster.kubectl(&format!("delete pod {}", name(&pod)));
    cluster.kubectl("wait jobs --all --for=condition=complete --timeout=300s");
    cluster.kubectl("delete pods --all");

    let other = cluster.on_another_machine();
    assert_eq!(other.run(&format!("logs {run} --attempt 1")).ok().log("job/rank-0"), numbers(101));
    assert_eq!(other.run(&format!("logs {run}")).ok().log("job/rank-0"), ["again"]);
}

#[test]
#[ignore = "needs the test cluster"]
fn a_deleted_ranks_log_is_saved_while_its_peer_still_has_its_grace() {
    let script = format!("[ $PODWRIGHT_RANK = 1 ] && trap '' TERM; seq 100; {UNTIL_GO}");
    let cluster = script_job(json!({"stopGrace": "10m"}), json!({"replicas": 2}), &script);
    let mut running = cluster.spawn("run");
    running.wait_for("rank-0] 100").wait_for("rank-1] 100");
    let pods = rank_pods(&cluster);
    let run = pods[0]["metadata"]["labels"]["podwright.io/run"].as_str().unwrap();
    cluster.kubectl(&format!("delete pod {}", name(&pods[0])));
    eventually("the saved log", || cluster.kubectl("get configmaps -o name").contains(".logs-").then_some(()));
    running.signal("KILL").finish();
    assert_eq!(cluster.on_another_machine().run(&format!("logs {run}")).ok().log("job/rank-0"), numbers(100));
    go(&cluster, &pods[1]);
}

#[test]
#[ignore = "slow; needs the test cluster to itself"]
fn slow_the_log_and_last_lines_of_a_rank_outlive_its_node() {
    let cluster = script_job(json!({}), json!({"node": "node3"}), &format!("seq 100; {IDLE}"));
    let mut running = cluster.spawn("run --json");
    running.wait_for("] 100");
    let outage = crate::disruptions::Outage::begin("node 3");
    let run = running.finish().exits(1).says("lost its node").says("  | 100").summary().run("job");
    let logs = cluster.on_another_machine().run(&format!("logs {run}")).ok();
    drop(outage);
    crate::disruptions::wait_until_ready(&cluster, "node3");
    assert!(
        logs.log("job/rank-0").ends_with(&numbers(100).iter().map(String::as_str).collect::<Vec<_>>()),
        "{}",
        logs.stdout
    );
}
