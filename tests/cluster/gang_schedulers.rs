//! Gang schedulers' objects, checked by the real API server. No scheduler runs, so the gangs stay queued.

use serde_json::json;

use crate::harness::{OnCluster, eventually, suite_setting};
use crate::{IDLE, create_cluster_wide, rank_pods, script_job};

/// Runs the job before and after `install`, and returns what `inspect` sees while it is queued.
pub(crate) fn queued<T>(cluster: &OnCluster, crd: &str, install: impl FnOnce(), inspect: impl FnOnce() -> T) -> T {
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
    for (gang, crd, mut spec, link, name) in [
        (
            json!({"scheduler": "volcano", "queue": "q"}),
            "podgroups.scheduling.volcano.sh",
            json!({"minMember": 2, "queue": "q", "minResources": {"cpu": "1500m", "memory": "2147483648"}}),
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
        let over = json!({"index": 1, "resources": {"cpu": "500m"}});
        let role = json!({"replicas": 2, "resources": {"cpu": 1, "memory": "1Gi"}, "overrides": [over]});
        let cluster = script_job(json!({"gang": gang, "priorityClass": "CLASS"}), role, IDLE);
        cluster.replace("podwright.yaml", "CLASS", &cluster.namespace);
        create_cluster_wide(
            &cluster,
            json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": -5}),
        );
        if name == "volcano" {
            spec["priorityClassName"] = json!(cluster.namespace);
        }
        let file = format!("{}/crds/{}-podgroups.yaml", suite_setting("SHARED"), gang["scheduler"].as_str().unwrap());
        let install = || drop(cluster.kubectl(&format!("create -f {file}")));
        let (group, pods) = queued(&cluster, crd, install, || (cluster.objects(crd).remove(0), rank_pods(&cluster)));
        assert_eq!(group["spec"], spec);
        assert!(pods.iter().all(|pod| pod["metadata"].pointer(link) == Some(&group["metadata"]["name"])
            && pod["spec"]["schedulerName"] == name));
    }
}
