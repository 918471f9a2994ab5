//! Gang schedulers' objects, checked by the real API server. No scheduler runs, so the gangs stay queued.

use serde_json::json;

use crate::harness::{OnCluster, eventually, suite_setting};
use crate::{IDLE, kubectl_with, rank_pods, script_job};

/// Runs the job before and after `install`, and returns what `inspect` sees while it is queued.
fn queued<T>(cluster: &OnCluster, crd: &str, install: impl FnOnce(), inspect: impl FnOnce() -> T) -> T {
    cluster.kubectl(&format!("delete crd {crd} --ignore-not-found"));
    let group = crd.split_once('.').unwrap().1;
    eventually("the group's removal", || (!cluster.kubectl("api-versions").contains(group)).then_some(()));
    cluster.run("run").exits(1).says("which is not installed");
    install();
    eventually("the group", || cluster.kubectl("api-versions").contains(group).then_some(()));
    let mut running = cluster.spawn("run");
    running.wait_for(": 2 ranks");
    let seen = inspect();
    let run = cluster.summary("status").0["runs"][0]["run"].as_str().unwrap().to_owned();
    cluster.run(&format!("cancel {run}")).ok();
    running.finish().exits(1).says("was cancelled");
    assert!(rank_pods(cluster).iter().all(|pod| pod["metadata"]["deletionTimestamp"].is_string()));
    assert_eq!(cluster.objects(crd).len(), 0);
    seen
}

#[test]
#[ignore = "needs the test cluster and the schedulers' CRDs"]
fn volcano_and_coscheduling_get_a_pod_group_that_their_crds_accept() {
    for (gang, crd, spec, link, name) in [
        (
            json!({"scheduler": "volcano", "queue": "q"}),
            "podgroups.scheduling.volcano.sh",
            json!({"minMember": 2, "queue": "q"}),
            "/annotations/scheduling.k8s.io~1group-name",
            "volcano",
        ),
        (
            json!({"scheduler": "coscheduling", "schedulerName": "mine"}),
            "podgroups.scheduling.x-k8s.io",
            json!({"minMember": 2}),
            "/labels/scheduling.x-k8s.io~1pod-group",
            "mine",
        ),
    ] {
        let cluster = script_job(json!({"gang": gang}), json!({"replicas": 2}), IDLE);
        let file = format!("{}/crds/{}-podgroups.yaml", suite_setting("SHARED"), gang["scheduler"].as_str().unwrap());
        let install = || drop(cluster.kubectl(&format!("create -f {file}")));
        let (group, pods) = queued(&cluster, crd, install, || (cluster.objects(crd).remove(0), rank_pods(&cluster)));
        assert_eq!(group["spec"], spec);
        assert!(pods.iter().all(|pod| pod["metadata"].pointer(link) == Some(&group["metadata"]["name"])
            && pod["spec"]["schedulerName"] == name));
    }
}

#[test]
#[ignore = "needs the test cluster"]
fn a_gang_queued_in_kueue_is_cancelled_with_its_workload() {
    const CRD: &str = "workloads.kueue.x-k8s.io";
    // What Kueue's webhook would add to each pod.
    let pod = json!({"metadata": {"finalizers": ["kueue.x-k8s.io/managed"]}, "spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}});
    let cluster =
        script_job(json!({"gang": {"scheduler": "kueue", "queue": "q"}}), json!({"replicas": 2, "pod": pod}), IDLE);
    let stand_in = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": CRD, "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": "kueue.x-k8s.io",
            "scope": "Namespaced",
            "names": {"kind": "Workload", "plural": "workloads"},
            "versions": [{"name": "v1beta2", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}}],
        },
    });
    let install = || drop(kubectl_with(&cluster, "create -f -", &stand_in.to_string()));
    queued(&cluster, CRD, install, || {
        let metadata = rank_pods(&cluster).remove(0)["metadata"].take();
        assert_eq!(
            [
                &metadata["labels"]["kueue.x-k8s.io/queue-name"],
                &metadata["annotations"]["kueue.x-k8s.io/pod-group-total-count"]
            ],
            ["q", "2"]
        );
        let workload = json!({"apiVersion": "kueue.x-k8s.io/v1beta2", "kind": "Workload", "metadata": {"name": metadata["labels"]["kueue.x-k8s.io/pod-group-name"]}});
        kubectl_with(&cluster, "create -f -", &workload.to_string());
    });
    // Kueue would now take its finalizers away.
    for pod in cluster.kubectl("get pods -o name").lines() {
        cluster.kubectl(&format!(r#"patch {pod} --type=merge -p {{"metadata":{{"finalizers":null}}}}"#));
    }
}
