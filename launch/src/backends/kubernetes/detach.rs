//! The supervisor that stays in the cluster: a small Job, with only the rights that its run needs.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use podwright_spec::{Framework, Scheduler};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::api::Cluster;
use super::gang_scheduler::api_group;
use super::objects::{labels, object};
use super::{pod, record};
use crate::backend::INTERNAL_COMMAND;
use crate::error::Error;
use crate::plan::SupervisorImage;
use crate::record::Run;

pub(crate) const SUPERVISOR_TASK: &str = "supervise-cluster";
const START_WITHIN: Duration = Duration::from_secs(120);
const LABEL: &str = "podwright.io/supervisor";

/// Returns once the supervisor runs, or the run has ended.
pub(super) async fn start_supervisor(cluster: &Cluster, run: &Run, image: &SupervisorImage) -> Result<(), Error> {
    let Some(owner) = record::fetch(cluster, &run.name).await? else { return Ok(()) };
    for object in objects(run, &cluster.namespace, image) {
        cluster.create::<IgnoredAny>(object, Some(&owner)).await?;
    }
    let began = Instant::now();
    let params = ListParams::default().labels(&format!("{LABEL}={}", run.id));
    loop {
        let phases = cluster.list_all(params.clone(), |pod: Pod| pod.status?.phase).await?;
        if phases.iter().any(|phase| phase == "Running" || phase == "Succeeded") {
            return Ok(());
        }
        let map = record::fetch(cluster, &run.name).await?;
        if map.is_none_or(|map| record::read_status(&map).is_ok_and(|status| status.is_finished())) {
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

/// The objects that a dry run can judge. A RoleBinding is refused for as long as its Role does not exist.
pub(super) fn samples(run: &Run, namespace: &str, image: &SupervisorImage) -> Vec<Value> {
    objects(run, namespace, image).into_iter().filter(|object| object["kind"] != "RoleBinding").collect()
}

fn rule(group: &str, resource: &str, verbs: &[&str]) -> Value {
    json!({"apiGroups": [group], "resources": [resource], "verbs": verbs})
}

fn rules(run: &Run) -> Vec<Value> {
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
    let policy = &run.gang().policy;
    if policy.framework == Framework::Mpi {
        rules.push(rule("", "secrets", &["create", "delete"]));
    }
    if let Some(gang) = &policy.gang {
        let group = api_group(gang.scheduler);
        rules.push(match gang.scheduler {
            Scheduler::Volcano | Scheduler::Coscheduling => rule(group, "podgroups", &["create", "delete"]),
            Scheduler::Kueue => rule(group, "workloads", &["delete"]),
        });
    }
    rules
}

fn objects(run: &Run, namespace: &str, image: &SupervisorImage) -> [Value; 4] {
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
        "nodeSelector": image.architecture.as_ref().map(|architecture| json!({"kubernetes.io/arch": architecture})),
        "tolerations": [leave_soon("node.kubernetes.io/not-ready"), leave_soon("node.kubernetes.io/unreachable")],
        "securityContext": {"runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{
            "name": "supervisor",
            "image": image.name,
            "command": ["podwright", INTERNAL_COMMAND, SUPERVISOR_TASK, namespace, run.name],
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
