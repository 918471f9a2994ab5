//! The storage pod as an object: who it runs as, and where.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Toleration;
use serde_json::{Value, json};

use super::super::objects::{MAIN_CONTAINER, object};
use super::super::pod;
use super::super::pod_facts::PodFacts;
use crate::backend::INTERNAL_COMMAND;
use crate::framework::STORAGE_MOUNT;
use crate::plan::SupervisorImage;
use crate::record::Run;
use crate::storage::{HOLD_TASK, task_arguments};

pub(super) const LABEL: &str = "podwright.io/storage";
/// For a pod that never starts. A client that outlasts this starts another.
const DEADLINE_SECONDS: u64 = 12 * 3600;
const NOBODY: i64 = 65532;

pub(super) struct Manifest<'a> {
    pub run: &'a Run,
    pub name: &'a str,
    pub image: &'a SupervisorImage,
    pub volume: &'a Value,
    pub is_writable: bool,
    pub ranks: &'a [PodFacts],
    pub placement: &'a Placement,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct User {
    id: i64,
    group: Option<i64>,
}

pub(super) const ROOT: User = User { id: 0, group: None };

/// The node that the pod must be on, and what let another pod be there.
#[derive(Default)]
pub(super) struct Placement {
    pub node: Option<String>,
    pub tolerations: Vec<Toleration>,
}

pub(super) fn command(task: &str) -> Vec<String> {
    [vec!["podwright".to_owned(), INTERNAL_COMMAND.to_owned()], task_arguments(task)].concat()
}

/// `None` if that is left to an image, and the node does not say.
fn user_of(pod: &PodFacts) -> Option<User> {
    let main = pod.spec.containers.iter().find(|container| container.name == MAIN_CONTAINER)?;
    let (own, shared) = (main.security_context.as_ref(), pod.spec.security_context.as_ref());
    let status = pod.containers().find(|container| container.name == MAIN_CONTAINER);
    let reported = status.and_then(|status| status.user.as_ref()?.linux.as_ref());
    let id = own.and_then(|it| it.run_as_user).or(shared.and_then(|it| it.run_as_user));
    let group = own.and_then(|it| it.run_as_group).or(shared.and_then(|it| it.run_as_group));
    Some(User { id: id.or(reported.map(|user| user.uid))?, group: group.or(reported.map(|user| user.gid)) })
}

/// In the order in which they are tried. Root reads everything, unless the namespace forbids it or an NFS server
/// distrusts it, so where all ranks had one user, that is better.
pub(super) fn users_to_try(ranks: &[PodFacts]) -> Vec<User> {
    let users: BTreeSet<Option<User>> = ranks.iter().map(user_of).collect();
    match users.iter().flatten().find(|user| user.id != 0) {
        Some(&user) if users.len() == 1 => vec![user],
        Some(&user) => vec![ROOT, user],
        None => vec![ROOT, User { id: NOBODY, group: None }],
    }
}

fn groups_of(ranks: &[PodFacts]) -> BTreeSet<i64> {
    let mut groups = BTreeSet::new();
    for context in ranks.iter().filter_map(|pod| pod.spec.security_context.as_ref()) {
        groups.extend(context.fs_group.iter().chain(context.supplemental_groups.iter().flatten()));
    }
    groups
}

pub(super) fn beside(pod: &PodFacts) -> Placement {
    Placement { node: pod.spec.node_name.clone(), tolerations: pod.spec.tolerations.clone().unwrap_or_default() }
}

impl Manifest<'_> {
    pub(super) fn object(&self, user: User) -> Value {
        let Self { run, name, image, placement, .. } = *self;
        let mut volume = self.volume.clone();
        volume["name"] = json!("storage");
        let mut tolerations = placement.tolerations.clone();
        let mut affinity = Value::Null;
        if let Some(node) = &placement.node {
            let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
            let required = json!({"nodeSelectorTerms": [term]});
            affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}});
            let cordon = Some("node.kubernetes.io/unschedulable".to_owned());
            tolerations.push(Toleration { key: cordon, operator: Some("Exists".to_owned()), ..Toleration::default() });
        }
        let added_capabilities: &[&str] = if user == ROOT { &["DAC_OVERRIDE"] } else { &[] };
        // `fsGroup` is not set, since the kubelet would change the group of every file.
        let spec = json!({
            "restartPolicy": "Never",
            "activeDeadlineSeconds": DEADLINE_SECONDS,
            "terminationGracePeriodSeconds": 1,
            "serviceAccountName": run.gang().service_account,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "imagePullSecrets": pod::pull_secrets(run),
            "nodeSelector": image.architecture.as_ref().map(|architecture| json!({"kubernetes.io/arch": architecture})),
            "affinity": affinity,
            "tolerations": tolerations,
            "securityContext": {
                "runAsNonRoot": user != ROOT,
                "runAsUser": user.id,
                "runAsGroup": user.group,
                "supplementalGroups": groups_of(self.ranks),
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "containers": [{
                "name": MAIN_CONTAINER,
                "image": image.name,
                "command": command(HOLD_TASK),
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"cpu": "1", "memory": "512Mi"}},
                "securityContext": {
                    "allowPrivilegeEscalation": false,
                    "readOnlyRootFilesystem": true,
                    "capabilities": {"drop": ["ALL"], "add": added_capabilities},
                },
                "volumeMounts": [{"name": "storage", "mountPath": STORAGE_MOUNT, "readOnly": !self.is_writable}],
            }],
            "volumes": [volume],
        });
        let mut pod = object(run, "v1", "Pod", name, json!({"spec": spec}));
        pod["metadata"]["labels"][LABEL] = json!(run.id);
        pod["metadata"]["annotations"] = json!({"sidecar.istio.io/inject": "false"});
        pod
    }
}
