//! A node loses power, or the API server goes away. These disturb the whole cluster, so they run alone.

use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::{OnCluster, REPOSITORY, eventually, shell};
use crate::{UNTIL_GO, go, rank_pods, script_job};

/// Undoes itself, also when the test fails.
pub(crate) struct Outage(String);

impl Outage {
    pub(crate) fn begin(what: &str) -> Self {
        shell(Command::new(format!("{REPOSITORY}/tests/cluster/cluster")).args(format!("stop-{what}").split(' ')));
        Self(format!("start-{what}"))
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        shell(Command::new(format!("{REPOSITORY}/tests/cluster/cluster")).args(self.0.split(' ')));
    }
}

/// Counts steps into a checkpoint. The first attempt never ends.
const TRAINING: &str = "step=$(cat $PODWRIGHT_OUTPUT/step-$PODWRIGHT_RANK 2>/dev/null || echo 0); echo attempt $PODWRIGHT_ATTEMPT resumes from $step
    while [ $PODWRIGHT_ATTEMPT = 1 ]; do
        [ $step = 3 ] || { step=$((step + 1)); echo $step >$PODWRIGHT_OUTPUT/step-$PODWRIGHT_RANK; echo saved $step; }; sleep 0.2
    done";

/// Seconds since midnight, from a time of the cluster's.
fn seconds(time: &Value) -> i64 {
    time.as_str().unwrap()[11..19].split(':').fold(0, |total, part| total * 60 + part.parse::<i64>().unwrap())
}

fn survives_a_lost_node(cluster: &OnCluster, line: &str, before_the_loss: impl FnOnce(&str)) {
    let mut running = cluster.spawn(line);
    running.wait_for("[job/rank-0] saved 3").wait_for("[job/rank-1] saved 3");
    let node = rank_pods(cluster)[1]["spec"]["nodeName"].as_str().unwrap().to_owned();
    before_the_loss(&node);
    let outage = Outage::begin(&format!("node {}", &node[4..]));
    let output = running.finish().ok().says(&format!("rank 1 (rank-1) on {node} lost its node"));
    output.says("[job/rank-0] attempt 2 resumes from 3").says("[job/rank-1] attempt 2 resumes from 3");

    let state = cluster.objects("nodes").into_iter().find(|known| known["metadata"]["name"] == node).unwrap();
    let marked = state["status"]["conditions"]
        .as_array()
        .unwrap()
        .iter()
        .find(|condition| condition["type"] == "Ready")
        .unwrap();
    for pod in rank_pods(cluster).iter().filter(|pod| pod["metadata"]["labels"]["podwright.io/attempt"] == "2") {
        let delay = (seconds(&pod["status"]["startTime"]) - seconds(&marked["lastTransitionTime"])).rem_euclid(86_400);
        eprintln!("restarted {delay} s after the node was marked not ready");
        assert!(pod["spec"]["nodeName"] != node && delay <= 60);
    }
    drop(outage);
    wait_until_ready(cluster, &node);
}

pub(crate) fn wait_until_ready(cluster: &OnCluster, node: &str) {
    cluster.kubectl(&format!("wait node/{node} --for=condition=Ready --timeout=120s"));
    eventually("the node's taints to go", || {
        cluster.kubectl("get nodes -o jsonpath={..taints}").is_empty().then_some(())
    });
}

fn training() -> OnCluster {
    script_job(json!({"restarts": 1, "spread": true}), json!({"replicas": 2}), TRAINING)
}

#[test]
#[ignore = "slow; needs the test cluster to itself"]
fn slow_a_gang_restarts_from_its_checkpoint_when_a_node_loses_power() {
    survives_a_lost_node(&training(), "run", |_| {});
}

#[test]
#[ignore = "slow; needs the test cluster to itself"]
fn slow_it_also_restarts_with_the_command_gone_and_the_supervisor_deleted() {
    let cluster = training();
    let run = cluster.summary("run --detach").run("job");
    survives_a_lost_node(&cluster, &format!("logs {run} --follow"), |_| {
        drop(cluster.kubectl("delete pods -l podwright.io/supervisor"))
    });
}

#[test]
#[ignore = "slow; needs the test cluster to itself"]
fn slow_the_log_is_whole_after_the_api_server_was_away() {
    let cluster = script_job(
        json!({}),
        json!({"replicas": 2}),
        &format!("for n in $(seq 300); do echo $n; sleep 0.05; done; [ $PODWRIGHT_RANK = 1 ] || {UNTIL_GO}"),
    );
    let mut running = cluster.spawn("run");
    running.wait_for("[job/rank-0] 20\n").wait_for("[job/rank-1] 20\n");
    let outage = Outage::begin("api");
    std::thread::sleep(Duration::from_secs(10));
    drop(outage);
    running.wait_for("[job/rank-0] 300\n");
    go(&cluster, &rank_pods(&cluster)[0]);
    let (output, whole) = (running.finish().ok(), (1..=300).map(|line| line.to_string()).collect::<Vec<_>>());
    assert!(output.log("job/rank-0") == whole && output.log("job/rank-1") == whole, "{}", output.stdout);
}
