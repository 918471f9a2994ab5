//! Whatever keeps a pod from starting is shown, and waited for if it may be making progress.

use std::process::Command;
use std::time::{Duration, Instant};

use podwright_registry_mock::{Fault, Registry};
use serde_json::{Value, json};

use crate::harness::{OnCluster, REPOSITORY, eventually, shell};
use crate::{IDLE, assert_all_ended, create_cluster_wide, rank_pods, script_job};

fn with_init_container(script: &str) -> Value {
    let container = json!({"name": "fetch", "image": "{bases}/busybox:1", "command": ["sh", "-c", script]});
    json!({"pod": {"spec": {"initContainers": [container]}}})
}

#[test]
#[ignore = "needs the test cluster"]
fn an_init_container_that_fails_is_shown_with_its_own_output() {
    let cluster = script_job(json!({}), with_init_container("echo no such bucket; exit 4"), IDLE);
    cluster.run("run").exits(1).says("its init container fetch failed with code 4").says("| no such bucket");
}

#[test]
#[ignore = "slow; needs the test cluster"]
fn slow_an_init_container_that_hangs_is_shown_with_its_own_output() {
    let cluster = script_job(json!({"startTimeout": "20s"}), with_init_container("echo dialling; sleep 600"), IDLE);
    cluster.run("run").exits(1).says("startTimeout of 20s: its init container fetch is running").says("| dialling");
}

/// `startTimeout` is longer than the wait for what is simply missing.
#[test]
#[ignore = "needs the test cluster"]
fn a_volume_driver_is_waited_for_until_the_start_timeout_and_no_longer() {
    let role = json!({"volumes": [{"mountPath": "/data", "csi": {"driver": "absent.test"}}]});
    let cluster = script_job(json!({"startTimeout": "40s"}), role, IDLE);
    let mut running = cluster.spawn("run");
    running.wait_for("registered CSI drivers");
    let waiting_since = Instant::now();
    let output = running.finish().exits(1).never_says("giving up after");
    output.says("did not start within the startTimeout of 40s: MountVolume.SetUp failed");
    // Waiting for the kubelet to confirm the pod's end would take 75 s more.
    assert!(waiting_since.elapsed() < Duration::from_secs(90));
    assert_eq!(rank_pods(&cluster).len(), 0);
}

#[test]
#[ignore = "slow; holds up a node's other pulls"]
fn slow_a_pull_that_failed_once_is_waited_for_while_its_retry_downloads() {
    let registry = Registry::start();
    registry.put_image("slow", "1", "linux/amd64", &[podwright_registry_mock::gzip(b"")]);
    registry.inject("HEAD slow/manifests", 1, Fault::Status(404));
    registry.inject("GET slow/blobs", usize::MAX, Fault::Stall);
    let port = registry.host().rsplit(':').next().unwrap().to_owned();
    shell(Command::new(format!("{REPOSITORY}/tests/cluster/cluster")).args(["forward", &port]));

    let main = json!({"name": "main", "image": format!("localhost:{port}/slow:1")});
    let cluster = script_job(json!({"startTimeout": "50s"}), json!({"pod": {"spec": {"containers": [main]}}}), IDLE);
    cluster
        .run("run")
        .exits(1)
        .says("ErrImagePull")
        .says("did not start within the startTimeout of 50s: Pulling image");
    assert_eq!(rank_pods(&cluster).len(), 0);
}

#[test]
#[ignore = "needs the test cluster"]
fn a_failing_admission_webhook_is_named() {
    let cluster = script_job(json!({"startTimeout": "3s"}), json!({}), IDLE);
    let webhook = json!({
        "name": "policy.podwright.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": {"service": {"namespace": cluster.namespace, "name": "absent"}},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": cluster.namespace}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
    });
    let kind = "ValidatingWebhookConfiguration";
    create_cluster_wide(
        &cluster,
        json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "webhooks": [webhook]}),
    );
    let probe = ["run", "probe", "--image=probe", "--dry-run=server"];
    eventually("the webhook", || {
        (!cluster.kubectl_command().args(probe).output().unwrap().status.success()).then_some(())
    });
    let output = cluster.run("run").exits(1).never_says("unavailable");
    output
        .says("could not be created: cannot create a Pod: an admission webhook is failing")
        .says("policy.podwright.test");
    assert_all_ended(&cluster);
}

fn add_quota(cluster: &OnCluster, hard: &str) {
    cluster.kubectl(&format!("create quota exact --hard={hard}"));
    eventually("the quota's count", || cluster.objects("quota")[0]["status"].get("used").map(drop));
}

#[test]
#[ignore = "needs the test cluster"]
fn a_gang_restarts_under_a_quota_that_fits_it_exactly() {
    let script = "echo $PODWRIGHT_OUTPUT; [ $PODWRIGHT_ATTEMPT = 2 ]";
    let cluster = script_job(json!({"restarts": 1}), json!({"replicas": 2}), script);
    // `count/pods` counts ended ones too. The ConfigMaps are the namespace's own, the record and the host files.
    add_quota(&cluster, "pods=2,count/pods=2,services=2,configmaps=3");
    assert_eq!(cluster.summary("run").0["jobs"]["job"]["attempts"], 2);
}

#[test]
#[ignore = "needs the test cluster"]
fn the_leaders_name_resolves_on_the_hosts_network() {
    let script = "[ $PODWRIGHT_RANK = 0 ] || nslookup -type=a $PODWRIGHT_LEADER.$NAMESPACE.svc.cluster.local";
    let role = json!({"replicas": 2, "env": {"NAMESPACE": "OWN"}, "pod": {"spec": {"hostNetwork": true}}});
    let cluster = script_job(json!({}), role, &format!("cat /etc/resolv.conf; {script}"));
    let output = cluster.replace("podwright.yaml", "OWN", &cluster.namespace).run("run").ok();
    output.says(&format!("search {}.svc.cluster.local", cluster.namespace)).says("Address: 10.96.");
}

#[test]
#[ignore = "needs the test cluster"]
fn a_supervisor_that_cannot_start_says_why() {
    let cluster = script_job(json!({}), json!({}), IDLE);
    add_quota(&cluster, "pods=1");
    let mut running = cluster.spawn("run --detach");
    running.wait_for("is waiting: ").wait_for("exceeded quota").signal("INT").finish().exits(130);
}
