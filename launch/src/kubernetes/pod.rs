//! A rank's Pod. Every setting is literal, and nothing of Podwright's runs in it.

use podwright_spec::{Framework, merge_fragment};
use serde_json::{Value, json};

use super::gang_scheduler;
use super::objects::{self, HEADLESS, KEYS, OWN_ADDRESS, SHARED};
use crate::backend::GRACE;
use crate::framework::{self, Addresses, SHARED_MOUNT, STORAGE_MOUNT, mpi};
use crate::record::Run;

pub(super) const MAIN: &str = "main";
const HOST_TOPOLOGY: &str = "kubernetes.io/hostname";

/// Kubernetes expands `$(NAME)` and turns `$$` into `$`.
fn escape(text: &str) -> String {
    text.replace('$', "$$").replace(OWN_ADDRESS, "$(PODWRIGHT_POD_IP)")
}

/// Drops what is empty, so that the object reads well.
fn compact(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !(value.is_null() || *value == json!([]) || *value == json!({})));
    }
    object
}

pub(super) fn pod(run: &Run, number: usize, addresses: &Addresses) -> Value {
    let (gang, attempt) = (&run.gang, addresses.attempt);
    let (rank, shape) = (&gang.ranks[number], gang.shape(number));
    let settings = &shape.settings;
    let process = framework::process(run, number, addresses);
    let own_address = json!({"name": "PODWRIGHT_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}});
    let variables = process.env.iter().map(|(name, value)| json!({"name": name, "value": escape(value)}));
    let (volumes, mounts) = volumes(run, number, attempt);
    let container = json!({
        "name": MAIN,
        "image": shape.image,
        "command": process.command.map(|words| words.iter().map(|word| escape(word)).collect::<Vec<_>>()),
        "workingDir": settings.working_dir,
        "env": std::iter::once(own_address).chain(variables).collect::<Vec<_>>(),
        "envFrom": settings.secrets.iter().map(|name| json!({"secretRef": {"name": name}})).collect::<Vec<_>>(),
        "resources": compact(json!({"requests": settings.resources, "limits": settings.resources})),
        "volumeMounts": mounts,
    });
    let mut node_selector = json!(settings.node_selector);
    if let Some(architecture) = &shape.architecture {
        node_selector["kubernetes.io/arch"] = json!(architecture);
    }
    let spec = json!({
        "restartPolicy": "Never",
        "hostname": run.host_name(number),
        "subdomain": run.object_name(attempt, HEADLESS),
        "enableServiceLinks": false,
        "terminationGracePeriodSeconds": GRACE.as_secs(),
        "activeDeadlineSeconds": gang.policy.timeout_seconds,
        "serviceAccountName": gang.service_account,
        "imagePullSecrets": pull_secrets(run),
        "nodeSelector": node_selector,
        "tolerations": settings.tolerations,
        "affinity": affinity(run, number, attempt),
        "containers": [compact(container)],
        "volumes": volumes,
    });
    let mut pod = objects::object(run, "v1", "Pod", &run.rank_name(attempt, number), json!({"spec": compact(spec)}));
    let own = json!({
        "labels": {
            "podwright.io/attempt": attempt.to_string(),
            "podwright.io/role": rank.role,
            "podwright.io/index": rank.index.to_string(),
            "podwright.io/rank": number.to_string(),
        },
        // Moving one rank would end the whole gang.
        "annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"},
    });
    let users = json!({"metadata": {"labels": settings.labels, "annotations": settings.annotations}});
    for fragment in [&json!({"metadata": own}), &gang_scheduler::pod_fragment(run, attempt), &users]
        .into_iter()
        .chain(&settings.pod)
    {
        merge_fragment(&mut pod, fragment);
    }
    pod
}

pub(super) fn pull_secrets(run: &Run) -> Vec<Value> {
    run.gang.image_pull_secrets.iter().map(|name| json!({"name": name})).collect()
}

/// A pin is an affinity and not `nodeName`, so that the scheduler, taints and quotas still apply.
fn affinity(run: &Run, number: usize, attempt: u32) -> Value {
    const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
    let pinned = run.gang.ranks[number].node.as_ref().map(|node| {
        json!({REQUIRED: {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]}})
    });
    let avoided = match (run.gang.policy.exclusive, run.gang.policy.spread) {
        (true, _) => Some(json!({"matchExpressions": [{"key": "podwright.io/rank", "operator": "Exists"}]})),
        (_, true) => Some(json!({"matchLabels": objects::selector(run, attempt)})),
        _ => None,
    };
    let apart = avoided.map(|selector| json!({REQUIRED: [{"labelSelector": selector, "topologyKey": HOST_TOPOLOGY}]}));
    compact(json!({"nodeAffinity": pinned, "podAntiAffinity": apart}))
}

fn volumes(run: &Run, number: usize, attempt: u32) -> (Vec<Value>, Vec<Value>) {
    let mut wanted = vec![
        json!({"name": "podwright-run", "mountPath": SHARED_MOUNT, "configMap": {"name": run.object_name(attempt, SHARED)}}),
        // The default 64 MiB is too small for a DataLoader.
        json!({"name": "podwright-shm", "mountPath": "/dev/shm", "emptyDir": {"medium": "Memory"}}),
    ];
    if run.gang.policy.framework == Framework::Mpi {
        wanted.push(json!({"name": "podwright-ssh", "mountPath": mpi::KEYS_MOUNT, "secret": {"secretName": run.object_name(attempt, KEYS)}}));
    }
    if let Some(storage) = &run.gang.storage {
        // Mounting the run's folder by itself is what makes the kubelet create it.
        for mut mount in
            [json!({"mountPath": STORAGE_MOUNT}), json!({"mountPath": "/podwright/output", "subPath": run.output})]
        {
            merge_fragment(&mut mount, storage);
            mount["name"] = json!("podwright-storage");
            wanted.push(mount);
        }
    }
    for volume in &run.gang.shape(number).settings.volumes {
        wanted.retain(|earlier| earlier["mountPath"] != volume["mountPath"]);
        wanted.push(volume.clone());
    }
    let (mut volumes, mut mounts): (Vec<Value>, Vec<Value>) = (Vec::new(), Vec::new());
    for (position, mut volume) in wanted.into_iter().enumerate() {
        let mut take = |key: &str| volume.as_object_mut().and_then(|fields| fields.remove(key));
        let (name, path, sub_path, read_only) = (take("name"), take("mountPath"), take("subPath"), take("readOnly"));
        // A pod that names one claim in two volumes never starts.
        let same_claim = volumes.iter().find(|known| {
            volume["persistentVolumeClaim"].is_object()
                && known["persistentVolumeClaim"] == volume["persistentVolumeClaim"]
        });
        volume["name"] = same_claim
            .map(|known| known["name"].clone())
            .or(name)
            .unwrap_or_else(|| json!(format!("volume-{position}")));
        mounts.push(compact(
            json!({"name": volume["name"], "mountPath": path, "subPath": sub_path, "readOnly": read_only}),
        ));
        if !volumes.iter().any(|known| known["name"] == volume["name"]) {
            volumes.push(volume);
        }
    }
    (volumes, mounts)
}
