//! Kueue is not installed. These tests do by hand, on the real cluster, what Kueue 0.19.2 was seen to do.

use serde_json::{Value, json};

use crate::gang_schedulers::queued;
use crate::harness::{OnCluster, Running, eventually};
use crate::{IDLE, UNTIL_GO, create_cluster_wide, go, kubectl_with, rank_pods, script_job};

const CRD: &str = "workloads.kueue.x-k8s.io";
const GROUP_LABEL: &str = "kueue.x-k8s.io/pod-group-name";
const PRIORITY_LABEL: &str = "kueue.x-k8s.io/priority-class";

/// The stand-in for Kueue's CRD is the whole cluster's, so one test installs it and runs all that need it.
#[test]
#[ignore = "needs the test cluster"]
fn a_gang_under_kueue() {
    is_cancelled_with_its_workload();
    std::thread::scope(|scope| {
        scope.spawn(fails_in_a_queue_that_does_not_exist);
        scope.spawn(|| {
            says_why_it_waits_and_that_it_was_preempted();
            has_whichever_kind_of_priority_class_exists();
        });
        is_warned_of_ungated_pods_and_early_finishers();
        says_that_its_supervisor_is_suspended();
    });
}

fn kueue_job(mut job: Value, pod: Value, script: &str) -> OnCluster {
    job["gang"] = json!({"scheduler": "kueue", "queue": "q"});
    script_job(job, json!({"replicas": 2, "pod": pod}), script)
}

/// What Kueue's webhook adds to each pod.
fn gate() -> Value {
    json!({"spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}})
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

fn launch(cluster: &OnCluster, line: &str) -> (Running, Vec<Value>) {
    let running = cluster.spawn(line);
    (running, eventually("the pods", || Some(rank_pods(cluster)).filter(|pods| pods.len() == 2)))
}

fn create_workload(cluster: &OnCluster, metadata: Value, kind: &str, reason: &str, message: &str) {
    let status = json!({"conditions": [{"type": kind, "status": "False", "reason": reason, "message": message}]});
    let workload =
        json!({"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Workload", "metadata": metadata, "status": status});
    kubectl_with(cluster, "create -f -", &workload.to_string());
}

fn group_of(pod: &Value) -> Value {
    json!({"name": pod["metadata"]["labels"][GROUP_LABEL]})
}

fn is_cancelled_with_its_workload() {
    let mut pod = gate();
    pod["metadata"] = json!({"finalizers": ["kueue.x-k8s.io/managed"]});
    let cluster = kueue_job(json!({}), pod, IDLE);
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let stand_in = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": CRD, "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": "kueue.x-k8s.io",
            "scope": "Namespaced",
            "names": {"kind": "Workload", "plural": "workloads"},
            "versions": [{"name": "v1beta2", "served": true, "storage": true, "schema": schema}],
        },
    });
    let install = || drop(kubectl_with(&cluster, "create -f -", &stand_in.to_string()));
    queued(&cluster, CRD, install, || {
        let pod = rank_pods(&cluster).remove(0);
        assert_eq!(pod["metadata"]["labels"]["kueue.x-k8s.io/queue-name"], "q");
        assert_eq!(pod["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"], "2");
        create_workload(&cluster, group_of(&pod), "QuotaReserved", "Pending", "insufficient unused quota");
    });
    // Kueue would now take its finalizers away.
    for pod in cluster.kubectl("get pods -o name").lines() {
        cluster.kubectl(&format!(r#"patch {pod} --type=merge -p {{"metadata":{{"finalizers":null}}}}"#));
    }
}

fn fails_in_a_queue_that_does_not_exist() {
    let cluster = kueue_job(json!({}), gate(), IDLE);
    let (mut running, pods) = launch(&cluster, "run");
    create_workload(&cluster, group_of(&pods[0]), "QuotaReserved", "Inadmissible", "LocalQueue q doesn't exist");
    running.finish().exits(1).says("cannot start: Kueue: LocalQueue q doesn't exist");
    assert_eq!(cluster.objects(CRD).len(), 0);
}

fn says_why_it_waits_and_that_it_was_preempted() {
    let cluster = kueue_job(json!({}), gate(), &format!("trap 'exit 0' TERM; echo up; {IDLE}"));
    let (mut running, pods) = launch(&cluster, "run --json");
    create_workload(&cluster, group_of(&pods[0]), "QuotaReserved", "Pending", "insufficient unused quota for cpu");
    running.wait_for("waiting: Kueue: insufficient unused quota for cpu");
    let run = pods[0]["metadata"]["labels"]["podwright.io/run"].as_str().unwrap();
    cluster.run(&format!("status {run}")).ok().says("insufficient unused quota for cpu");
    for pod in &pods {
        cluster.kubectl(&format!(r#"patch pod {} --type=merge -p {{"spec":{{"schedulingGates":null}}}}"#, name(pod)));
    }
    running.wait_for("rank-0] up").wait_for("rank-1] up");

    let condition = json!({"type": "TerminationTarget", "status": "True", "reason": "WorkloadEvictedDueToPreempted", "message": "urgent"});
    for pod in &pods {
        let patch = json!({"status": {"conditions": [condition]}});
        cluster.kubectl(&format!("patch pod {} --subresource=status -p {patch}", name(pod)));
        cluster.kubectl(&format!("delete pod {} --wait=false", name(pod)));
    }
    let output = running.finish().exits(1).says("was preempted: WorkloadEvictedDueToPreempted: urgent");
    let summary = output.never_says("does not manage").summary();
    assert_eq!(summary.0["jobs"]["job"]["causes"][0]["kind"], "disruption");
}

fn has_whichever_kind_of_priority_class_exists() {
    let mut cluster = kueue_job(json!({"priorityClass": "CLASS"}), gate(), IDLE);
    cluster.replace("podwright.yaml", "CLASS", &cluster.namespace);
    let class = json!(cluster.namespace);
    let named_as = |cluster: &OnCluster| {
        let (mut running, pods) = launch(cluster, "run");
        running.signal("INT").finish().exits(130);
        [pods[0]["spec"]["priorityClassName"].clone(), pods[0]["metadata"]["labels"][PRIORITY_LABEL].clone()]
    };
    // This account may not read Kueue's classes, so a name that is no PriorityClass is taken for one of them.
    crate::unattended::act_as_account(&mut cluster, &["podwright", "podwright-extras"]);
    assert_eq!(named_as(&cluster), [Value::Null, class.clone()]);
    create_cluster_wide(&cluster, json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": -5}));
    assert_eq!(named_as(&cluster), [class, Value::Null]);
}

fn is_warned_of_ungated_pods_and_early_finishers() {
    let cluster = kueue_job(json!({}), json!({}), &format!("echo up; [ $PODWRIGHT_RANK = 1 ] || {UNTIL_GO}"));
    let (mut running, pods) = launch(&cluster, "run");
    create_workload(&cluster, group_of(&pods[0]), "PodsReady", "WaitForRecovery", "At least one pod has failed");
    running.wait_for("Kueue does not manage these pods").wait_for("PodIntegrationCountSucceededPodsAsReady");
    go(&cluster, &pods[0]);
    running.finish().ok();
}

/// The supervisor's Job is made first, as a default queue's webhook would have left it.
fn says_that_its_supervisor_is_suspended() {
    let cluster = kueue_job(json!({}), gate(), IDLE);
    let (mut attached, pods) = launch(&cluster, "run");
    let labels = &pods[0]["metadata"]["labels"];
    let id = labels["podwright.io/id"].as_str().unwrap();
    let job_name = format!("{}-supervisor-a0-{id}", labels["podwright.io/run"].as_str().unwrap());
    let container = json!({"name": "main", "image": crate::base("busybox"), "command": ["true"]});
    let template = json!({"metadata": {"labels": {"podwright.io/supervisor": id}}, "spec": {"restartPolicy": "Never", "containers": [container]}});
    let metadata = json!({"name": job_name, "labels": {"kueue.x-k8s.io/queue-name": "default"}});
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"suspend": true, "template": template}});
    let uid = kubectl_with(&cluster, "create -o jsonpath={.metadata.uid} -f -", &job.to_string());
    let metadata = json!({"name": "of-job", "labels": {"kueue.x-k8s.io/job-uid": uid}});
    create_workload(&cluster, metadata, "QuotaReserved", "Pending", "no cpu left");

    let mut detaching = cluster.spawn("run --detach");
    detaching.wait_for("its Job is suspended until Kueue admits it to the queue default (Kueue: no cpu left)");
    cluster.kubectl(&format!(r#"patch job {job_name} -p {{"spec":{{"suspend":false}}}}"#));
    detaching.finish().ok();
    attached.signal("INT").finish().exits(130);
}
