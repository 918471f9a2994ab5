//! Each rank gets the image, code and node that are meant for it.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::harness::{AWKWARD_TEXT_JOB, Project, assert_awkward_text_arrived, eventually, shell};
use crate::{assert_all_ended, base, kubectl_with, rank_pods};

fn distinct(values: Vec<Value>) -> usize {
    values.iter().map(Value::to_string).collect::<HashSet<_>>().len()
}

#[test]
#[ignore = "needs the test cluster"]
fn four_ranks_have_three_images_and_their_own_nodes() {
    let cluster = Project::new(
        "version: 1\nname: ranks\nworkspaces: {a: {path: a}, b: {path: b}}\njobs:
  job:
    defaults:
      image: '{bases}/busybox:1'
      command: echo $(cat marker) $(if [ -e /etc/debian_version ]; then echo debian; else echo busybox; fi)
    roles:
      - {name: master, workspaces: [a], node: node3, tolerations: [{key: storage, operator: Exists}]}
      - name: worker
        workspaces: [a]
        nodes: [node1, node2, node1]
        overrides:
          - {index: 1, workspaces: [b]}
          - {index: 2, image: '{bases}/debian:1'}",
    )
    .on_cluster();
    let output = cluster.write("a/marker", "a").write("b/marker", "b").run("run --json").ok();
    let logs = ["master-0", "worker-0", "worker-1", "worker-2"].map(|rank| output.log(&format!("job/{rank}")).concat());
    assert_eq!(logs, ["a busybox", "a busybox", "b busybox", "a debian"]);
    let (summary, pods) = (output.summary(), rank_pods(&cluster));
    assert_eq!((summary.results("patch"), distinct(summary.ranks("job", "image"))), (vec!["ran"; 3], 3));
    assert_eq!(summary.ranks("job", "node"), ["node3", "node1", "node2", "node1"]);
    assert_eq!(
        pods.iter().map(|pod| pod["spec"]["nodeName"].clone()).collect::<Vec<_>>(),
        summary.ranks("job", "node")
    );
    assert_eq!(
        pods.iter().map(|pod| pod["spec"]["tolerations"].to_string().contains("storage")).collect::<Vec<_>>(),
        [true, false, false, false]
    );
    assert_all_ended(&cluster);

    for image in &summary.images("job")[1..] {
        assert!(shell(cluster.tool("crane").args(["validate", "--remote", image])).starts_with("PASS"));
    }
    let accepted =
        kubectl_with(&cluster, "create --dry-run=server --validate=strict -f -", &cluster.run("render").ok().stdout);
    assert_eq!(accepted.lines().filter(|line| line.starts_with("pod/")).count(), 4);
    assert_eq!(cluster.summary("run").ran(), [""; 0]);
    assert_eq!(
        cluster.write("b/marker", "c").summary("run").ran(),
        ["build:b", "patch:job/worker[1]", "push:job/worker[1]", "launch:job"]
    );
}

#[test]
#[ignore = "needs the test cluster"]
fn a_static_cargo_program_runs_from_scratch() {
    let cluster = Project::example("quickstart").on_cluster();
    let summary = cluster.run("run --json").ok().says("2 workers counted 23 words").summary();
    assert!(
        shell(cluster.tool("crane").args(["validate", "--remote", &summary.images("count")[1]])).starts_with("PASS")
    );
}

#[test]
#[ignore = "needs the test cluster"]
fn text_reaches_the_process_as_typed() {
    assert_awkward_text_arrived(&Project::new(AWKWARD_TEXT_JOB).on_cluster().run("run").ok());
}

#[test]
#[ignore = "needs the test cluster"]
fn one_worker_differs_from_its_siblings() {
    let cluster = Project::example("one-worker-differs").on_cluster();
    let output = cluster.run(&format!("run --json --set base={} --set other={}", base("busybox"), base("debian")));
    let images = output.ok().says("rank 1 has batches of 64").says("rank 2 has batches of 16").summary().images("show");
    assert!(images[0] == images[1] && images[1] != images[2]);
}

#[test]
#[ignore = "needs the test cluster"]
fn each_role_has_its_own_workspace() {
    let output =
        Project::example("workspace-per-role").on_cluster().run(&format!("run --json --set base={}", base("busybox")));
    let summary = output.ok().says("the learner's code, as evaluator").says("the actor's code, as actor").summary();
    assert_eq!(summary.results("push"), ["ran", "ran"]);
}

#[test]
#[ignore = "needs the test cluster"]
fn workers_get_machines_of_their_own() {
    let cluster = Project::example("placement").on_cluster();
    let summary = cluster.summary(&format!("run --set base={}", base("busybox")));
    assert_eq!(summary.ranks("by-name", "node"), ["node2", "node1"]);
    assert_eq!([distinct(summary.ranks("apart", "node")), distinct(summary.ranks("alone", "node"))], [3, 2]);
}

#[test]
#[ignore = "needs the test cluster"]
fn no_rank_takes_the_node_that_a_more_constrained_one_needs() {
    let selects = json!({"index": 2, "nodeSelector": {"kubernetes.io/hostname": "node2"}});
    for (apart, last) in [("spread", json!({"index": 2, "node": "node2"})), ("exclusive", selects)] {
        // The free ranks want that node too.
        let preference = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node2"]}]});
        let preferred = json!({"preferredDuringSchedulingIgnoredDuringExecution": vec![json!({"weight": 100, "preference": preference}); 3]});
        let role =
            json!({"replicas": 3, "overrides": [last], "pod": {"spec": {"affinity": {"nodeAffinity": preferred}}}});
        let cluster = crate::script_job(json!({apart: true}), role, crate::IDLE);
        let mut running = cluster.spawn("run");
        let nodes = eventually("a node for each rank", || {
            let nodes: Vec<Value> = rank_pods(&cluster).iter().map(|pod| pod["spec"]["nodeName"].clone()).collect();
            assert!(!nodes.iter().take(2).any(|node| node == "node2"), "{apart}: {nodes:?}");
            (nodes.len() == 3 && nodes.iter().all(Value::is_string)).then_some(nodes)
        });
        assert_eq!((nodes[2].clone(), distinct(nodes)), (json!("node2"), 3));
        running.signal("INT").finish().exits(130);
    }
}

#[test]
#[ignore = "needs the test cluster"]
fn a_rank_that_is_held_back_gives_the_reason_of_the_one_that_goes_first() {
    let role = json!({"replicas": 2, "overrides": [{"index": 1, "nodeSelector": {"disk": "absent"}}]});
    let cluster = crate::script_job(json!({"spread": true, "startTimeout": "4s"}), role, crate::IDLE);
    cluster.run("run").exits(1).says("rank-1 must get its node first: ").says("didn't match Pod's node affinity");
    assert_eq!(rank_pods(&cluster).len(), 0);
}

#[test]
#[ignore = "needs the test cluster"]
fn no_gate_is_left_to_a_supervisor_that_the_user_named() {
    let role = json!({"replicas": 2, "overrides": [{"index": 1, "node": "node2"}]});
    let cluster = crate::script_job(json!({"spread": true}), role, crate::IDLE);
    // This image has no Podwright, so only the command can lift a gate.
    let named = format!(r#""kubernetes":{{"supervisorImage":"{}"}},"jobs""#, base("busybox"));
    cluster.replace("podwright.yaml", r#""jobs""#, &named);
    let mut running = cluster.spawn("run --detach");
    let is_placed = |pod: &&Value| pod["spec"]["nodeName"].is_string();
    crate::harness::eventually("both ranks to have nodes", || {
        (rank_pods(&cluster).iter().filter(is_placed).count() == 2).then_some(())
    });
    running.signal("INT").finish();
}

#[test]
#[ignore = "needs the test cluster"]
fn an_exclusive_rank_waits_for_a_node_with_no_other_rank() {
    let cluster = crate::script_job(json!({}), json!({"node": "node1"}), &format!("echo up; {}", crate::IDLE));
    let mut other = cluster.spawn("run");
    other.wait_for("] up");
    cluster.replace("podwright.yaml", r#""roles""#, r#""exclusive":true,"startTimeout":"3s","roles""#);
    cluster.run("run").exits(1).says("anti-affinity");
    other.signal("INT").finish().exits(130);
    assert_all_ended(&cluster);
}

#[test]
#[ignore = "needs the test cluster"]
fn rank_zero_alone_has_a_node_a_label_and_a_toleration() {
    let cluster = Project::example("rank-zero").on_cluster();
    let output = cluster.run(&format!("run --json --set base={}", base("busybox"))).ok().says("rank 0 of 3 computes");
    assert_eq!(output.summary().ranks("train", "node")[0], "node3");
    let is_marked = |pod: &Value| {
        (
            pod["metadata"]["labels"]["writes-checkpoints"] == "true",
            pod["spec"]["tolerations"].to_string().contains("storage"),
        )
    };
    assert_eq!(
        rank_pods(&cluster).iter().map(is_marked).collect::<Vec<_>>(),
        [(true, true), (false, false), (false, false)]
    );
}

#[test]
#[ignore = "needs the test cluster"]
fn outputs_are_kept_in_storage_and_hosts_take_any_port() {
    let cluster = Project::new(
        "version: 1\nname: files\nstorage: {hostPath: {path: /var/tmp/podwright-test-storage, type: DirectoryOrCreate}}\njobs:
  make:
    defaults: {image: '{bases}/busybox:1'}
    roles:
      - {name: server, helper: true, command: 'trap exit TERM; echo served >/tmp/file; httpd -f -p 8123 -h /tmp & wait'}
      - name: client
        command: until wget -qO ${{ output }}/made http://$(awk '/^1 server/ {print $3}' $PODWRIGHT_HOSTS):8123/file; do sleep 1; done
  use:
    needs: [make]
    roles: [{name: r, image: '{bases}/busybox:1', command: 'cat ${{ jobs.make.output }}/made; df -m /dev/shm | awk \"END {print (\\$2 > 64)}\"'}]",
    )
    .on_cluster();
    assert_eq!(cluster.run("run").ok().log("use/r-0"), ["served", "1"]);
    assert_all_ended(&cluster);
}
