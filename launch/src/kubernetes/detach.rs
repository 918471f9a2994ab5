//! The supervisor that stays in the cluster: a small Job, with only the rights that its run needs.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use podwright_spec::{Framework, Scheduler};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::api::Cluster;
use super::objects::{labels, object};
use super::{pod, record};
use crate::error::Error;
use crate::internal::{INTERNAL_COMMAND, SUPERVISE_CLUSTER};
use crate::record::Run;

const START_WITHIN: Duration = Duration::from_secs(120);
const LABEL: &str = "podwright.io/supervisor";

/// Returns once the supervisor runs, or the run has no more need of one.
pub(super) async fn leave_supervisor(
    cluster: &Cluster,
    run: &Run,
    image: &str,
    architecture: Option<&str>,
) -> Result<(), Error> {
    let Some(owner) = cluster.record_object(&run.name).await? else { return Ok(()) };
    for object in objects(run, &cluster.namespace, image, architecture) {
        cluster.create::<IgnoredAny>(&object, Some(&owner)).await?;
    }
    let (began, params) = (Instant::now(), ListParams::default().labels(&format!("{LABEL}={}", run.id)));
    loop {
        let statuses = cluster.list_all(params.clone(), |pod: Pod| pod.status).await?;
        let is_over = cluster
            .record_object(&run.name)
            .await?
            .is_none_or(|map| record::read_status(&map).is_ok_and(|status| status.is_finished()));
        if is_over || statuses.iter().any(|status| matches!(status.phase.as_deref(), Some("Running" | "Succeeded"))) {
            return Ok(());
        }
        if began.elapsed() > START_WITHIN {
            let name = run.object_name(0, "supervisor");
            let message = format!("the supervisor of run {} has not started", run.name);
            return Err(Error::new(message, format!("see why with `kubectl describe job {name}`")));
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
}

fn rules(run: &Run) -> Vec<Value> {
    let rule = |group: &str, resource: &str, verbs: &[&str]| json!({"apiGroups": [group], "resources": [resource], "verbs": verbs});
    let mut own_record = rule("", "configmaps", &["get", "list", "watch", "patch"]);
    own_record["resourceNames"] = json!([run.name]);
    let mut rules = vec![
        own_record,
        rule("", "pods", &["create", "get", "list", "watch", "patch", "delete"]),
        rule("", "pods/log", &["get"]),
        rule("", "events", &["list"]),
        rule("", "services", &["create", "delete"]),
        rule("", "configmaps", &["create", "delete"]),
    ];
    rules.extend((run.gang.policy.framework == Framework::Mpi).then(|| rule("", "secrets", &["create", "delete"])));
    rules.extend(run.gang.policy.gang.as_ref().map(|gang| match gang.scheduler {
        Scheduler::Volcano => rule("scheduling.volcano.sh", "podgroups", &["create", "delete"]),
        Scheduler::Coscheduling => rule("scheduling.x-k8s.io", "podgroups", &["create", "delete"]),
        Scheduler::Kueue => rule("kueue.x-k8s.io", "workloads", &["delete"]),
    }));
    rules
}

fn objects(run: &Run, namespace: &str, image: &str, architecture: Option<&str>) -> [Value; 4] {
    const RBAC: &str = "rbac.authorization.k8s.io";
    let name = run.object_name(0, "supervisor");
    let mut pod_labels = labels(run);
    pod_labels[LABEL] = json!(run.id);
    // Kubernetes would leave it on a dead node for five minutes, and the gang with it.
    let leave_soon =
        |key: &str| json!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5});
    let spec = json!({
        "serviceAccountName": name,
        "restartPolicy": "OnFailure",
        "enableServiceLinks": false,
        "terminationGracePeriodSeconds": 1,
        "imagePullSecrets": pod::pull_secrets(run),
        "nodeSelector": architecture.map(|architecture| json!({"kubernetes.io/arch": architecture})),
        "tolerations": [leave_soon("node.kubernetes.io/not-ready"), leave_soon("node.kubernetes.io/unreachable")],
        "securityContext": {"runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{
            "name": "supervisor",
            "image": image,
            "command": ["podwright", INTERNAL_COMMAND, SUPERVISE_CLUSTER, namespace, run.name],
            "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}},
            "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
        }],
    });
    let template =
        json!({"metadata": {"labels": pod_labels, "annotations": {"sidecar.istio.io/inject": "false"}}, "spec": spec});
    let binding = json!({
        "roleRef": {"apiGroup": RBAC, "kind": "Role", "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
    });
    [
        object(run, "v1", "ServiceAccount", &name, json!({})),
        object(run, &format!("{RBAC}/v1"), "Role", &name, json!({"rules": rules(run)})),
        object(run, &format!("{RBAC}/v1"), "RoleBinding", &name, binding),
        object(
            run,
            "batch/v1",
            "Job",
            &name,
            json!({"spec": {"backoffLimit": 1000, "ttlSecondsAfterFinished": 600, "template": template}}),
        ),
    ]
}
