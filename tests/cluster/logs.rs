//! A log says where it has a gap, and outlives its pod.

use serde_json::{Value, json};

use crate::harness::{OnCluster, Output, Project, eventually};
use crate::unattended::act_as_account;
use crate::{IDLE, UNTIL_GO, go, rank_pods, script_job};

const GAP: &str = "the log of rank-0 has a gap: it was rotated by its node";

fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}

fn numbers(count: usize) -> Vec<String> {
    (1..=count).map(|number| number.to_string()).collect()
}

/// Checks that the lines have times, and that those are recent and in order.
fn without_times<'a>(lines: &[&'a str]) -> Vec<&'a str> {
    let (times, texts): (Vec<&str>, Vec<&str>) = lines.iter().map(|line| line.split_once(' ').unwrap()).unzip();
    assert!(times.is_sorted(), "{times:?}");
    for time in times {
        assert!(humantime::parse_rfc3339(time).unwrap().elapsed().unwrap().as_secs() < 3600);
    }
    texts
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
    let end = other.run(&format!("logs {run} --attempt 1 --follow --tail 2 --timestamps")).ok();
    assert_eq!(without_times(&end.log("job/rank-0")), ["100", "101"]);
    assert!(!cluster.kubectl("get configmaps -o name").contains("on-volume"));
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

#[test]
#[ignore = "needs the test cluster"]
fn a_followed_tail_goes_on_with_no_line_doubled() {
    let cluster = script_job(json!({}), json!({}), &format!("seq 1000; {UNTIL_GO}; echo end"));
    let mut running = cluster.spawn("run");
    running.wait_for("] 1000");
    let tails = [0, 2, 5000];
    let mut followers = tails.map(|count| cluster.spawn(&format!("logs job --follow --timestamps --tail {count}")));
    followers[1].wait_for("Z 1000");
    followers[2].wait_for("Z 1000");
    assert_eq!(cluster.run("logs job --tail 3").ok().log("job/rank-0"), ["998", "999", "1000"]);
    go(&cluster, &rank_pods(&cluster)[0]);
    running.finish().ok();
    let [none, two, all] = followers.each_mut().map(|follower| follower.finish().ok().never_says("gap"));
    // It prints nothing to wait for, so it may have begun after the last line.
    assert!(["end"].starts_with(&without_times(&none.log("job/rank-0"))));
    assert_eq!(without_times(&two.log("job/rank-0")), ["999", "1000", "end"]);
    assert_eq!(without_times(&all.log("job/rank-0")), [numbers(1000), vec!["end".to_owned()]].concat());
}

const LINES_IN_A_BURST: usize = 6000;

/// Writes 6 MB that do not compress, each time that it is told to go on. Its second attempt ends at once.
fn job_with_a_long_log(bursts: usize) -> OnCluster {
    let burst = format!(
        "head -c {} /dev/urandom | base64 -w 1000 | awk \"{{ print NR + $done * {LINES_IN_A_BURST}, \\$0 }}\"",
        LINES_IN_A_BURST * 750
    );
    let script = format!(
        "touch $PODWRIGHT_OUTPUT/made; [ $PODWRIGHT_ATTEMPT = 2 ] && exit; for done in $(seq 0 {}); do {burst}; {UNTIL_GO}; rm /dev/shm/go; done",
        bursts - 1
    );
    script_job(json!({"restarts": {"disruptions": 1}}), json!({"node": "node2"}), &script)
}

fn wait_for_burst(cluster: &OnCluster, count: usize) -> Value {
    let pod = eventually("the rank", || rank_pods(cluster).pop().filter(|pod| pod["status"]["phase"] == "Running"));
    let first_word = format!("{} ", count * LINES_IN_A_BURST);
    eventually("the burst", || {
        cluster.kubectl(&format!("logs --tail=1 {}", name(&pod))).starts_with(&first_word).then_some(())
    });
    pod
}

fn evict(cluster: &OnCluster, pod: &Value) {
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name(pod)}});
    let path = format!("/api/v1/namespaces/{}/pods/{}/eviction", cluster.namespace, name(pod));
    crate::kubectl_with(cluster, &format!("create --raw {path} -f -"), &eviction.to_string());
}

fn line_numbers(output: &Output) -> Vec<usize> {
    output.log("job/rank-0").iter().map(|line| line.split(' ').next().unwrap().parse().unwrap()).collect()
}

/// It has neither the workflow nor the registry's name.
fn stranger(cluster: &OnCluster) -> Project {
    let mut stranger = cluster.on_another_machine();
    std::fs::remove_file(stranger.path("podwright.yaml")).unwrap();
    stranger.env.remove("PODWRIGHT_REGISTRY");
    stranger
}

#[track_caller]
fn assert_has_all_lines(output: &Output, count: usize) {
    assert!(line_numbers(output).into_iter().eq(1..=count), "{} lines; {}", line_numbers(output).len(), output.stderr);
}

#[test]
#[ignore = "needs the test cluster"]
fn an_evicted_ranks_long_log_stays_whole_on_the_volume() {
    let cluster = job_with_a_long_log(1);
    let mut running = cluster.spawn("run");
    running.wait_for(&format!("] {LINES_IN_A_BURST} "));
    evict(&cluster, &rank_pods(&cluster)[0]);
    running.finish().ok().never_says(" gap");

    let stranger = stranger(&cluster);
    let output = stranger.run("logs job --attempt 1").ok();
    assert_has_all_lines(&output, LINES_IN_A_BURST);
    output.never_says("warning: ");
    let end = stranger.run("logs job --attempt 1 --tail 5000").ok();
    assert!(line_numbers(&end).into_iter().eq(LINES_IN_A_BURST - 4999..=LINES_IN_A_BURST));
    let is_kept = |pod: &Value| pod["metadata"]["deletionTimestamp"].is_null();
    assert!(!cluster.objects("pods -l podwright.io/storage").iter().any(is_kept));
}

#[test]
#[ignore = "slow; needs the test cluster"]
fn slow_a_long_log_outlives_a_rotation_its_supervisor_and_its_pod() {
    let mut cluster = job_with_a_long_log(3);
    act_as_account(&mut cluster, &["podwright", "podwright-extras", "podwright-reach"]);
    cluster.run("run --detach").ok();
    let stranger = stranger(&cluster);
    let pod = wait_for_burst(&cluster, 1);
    eventually("the first part on the volume", || {
        cluster.kubectl("get configmaps -o name").contains("on-volume").then_some(())
    });
    cluster.kubectl("delete pods -l podwright.io/supervisor");
    eventually("the new supervisor to write", || {
        let writers = cluster.kubectl("get events --field-selector reason=Started -o name");
        (writers.matches("-storage-").count() >= 2).then_some(())
    });
    go(&cluster, &pod);
    eventually("the rotation", || {
        let output = cluster.kubectl_command().args(["logs", "--limit-bytes=2", name(&pod)]).output().unwrap();
        (output.status.success() && output.stdout != b"1 ").then_some(())
    });
    go(&cluster, &pod);
    wait_for_burst(&cluster, 3);
    // While the rank runs, the volume has the start and the pod the end.
    eventually("the whole log", || {
        line_numbers(&stranger.run("logs job").ok()).into_iter().eq(1..=3 * LINES_IN_A_BURST).then_some(())
    });
    evict(&cluster, &pod);
    cluster.kubectl("wait jobs --all --for=condition=complete --timeout=300s");
    cluster.kubectl("delete pods --all");
    assert_has_all_lines(&stranger.run("logs job --attempt 1").ok(), 3 * LINES_IN_A_BURST);
}

#[test]
#[ignore = "slow; needs the test cluster"]
fn slow_a_long_log_that_cannot_reach_the_volume_says_that_it_has_a_gap() {
    let mut cluster = job_with_a_long_log(1);
    act_as_account(&mut cluster, &["podwright"]);
    let mut running = cluster.spawn("run");
    running.wait_for("cannot be written to its storage").wait_for("pods/exec");
    running.wait_for(&format!("] {LINES_IN_A_BURST} "));
    evict(&cluster, &rank_pods(&cluster)[0]);
    running.finish().ok();
    let output = cluster.run("logs job --attempt 1").ok().says("has a gap: only its end was saved");
    assert_eq!(line_numbers(&output).last(), Some(&LINES_IN_A_BURST));
}
