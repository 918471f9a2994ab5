//! A rank's Pod. Every setting is literal, and nothing of Podwright's runs in it, except under `dev`.

use podwright_spec::{DEFAULT_ANNOTATIONS, Framework, merge_fragment};
use serde_json::{Map, Value, json};

use super::objects::{self, HEADLESS, KEYS, MAIN_CONTAINER, OWN_ADDRESS, RESTART_LABEL, SHARED};
use super::{gang_scheduler, passed_variables, placement, values, warm_pod};
use crate::framework::{Process, SHARED_MOUNT, STORAGE_MOUNT, mpi};
use crate::plan::Shape;
use crate::rank::RankId;
use crate::record::Run;

/// Kubernetes expands `$(NAME)` and turns `$$` into `$`.
fn escape(text: &str) -> String {
    text.replace('$', "$$").replace(OWN_ADDRESS, "$(PODWRIGHT_POD_IP)")
}

/// Drops empty fields, so that the object reads well.
fn compact(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !(value.is_null() || *value == json!([]) || *value == json!({})));
    }
    object
}

pub(super) fn pod(run: &Run, id: RankId, process: Process) -> Value {
    let RankId { attempt, rank: number, restart } = id;
    let gang = run.gang();
    let shape = gang.shape(number);
    let settings = &shape.settings;
    let volumes = Volumes::of_rank(run, attempt, number);
    let spec = json!({
        "restartPolicy": "Never",
        "hostname": run.host_name(number),
        "subdomain": run.object_name(attempt, HEADLESS),
        "enableServiceLinks": false,
        "terminationGracePeriodSeconds": gang.policy.stop_grace_seconds,
        "activeDeadlineSeconds": gang.policy.timeout_seconds,
        "serviceAccountName": gang.service_account,
        "imagePullSecrets": pull_secrets(run),
        "priorityClassName": gang.policy.priority_class,
        "nodeSelector": placement::node_selector(shape),
        "tolerations": settings.tolerations,
        "affinity": placement::affinity(run, attempt, number),
        "containers": [container(shape, process, passed_variables::references(run, number), volumes.mounts)],
        "volumes": volumes.sources,
    });
    let mut pod = objects::object(run, "v1", "Pod", &run.instance_name(id), json!({"spec": compact(spec)}));

    let rank = &gang.ranks[number];
    let labels = json!({
        "podwright.io/attempt": attempt.to_string(),
        "podwright.io/role": rank.role,
        "podwright.io/index": rank.index.to_string(),
        "podwright.io/rank": number.to_string(),
        RESTART_LABEL: (restart > 0).then(|| restart.to_string()),
    });
    let mut annotations = json!({});
    for (key, value) in DEFAULT_ANNOTATIONS {
        if !settings.removed_annotations.contains(key) {
            annotations[key] = json!(value);
        }
    }
    merge_fragment(&mut pod, &json!({"metadata": {"labels": labels, "annotations": annotations}}));
    merge_fragment(&mut pod, &gang_scheduler::pod_fragment(run, attempt));
    merge_fragment(&mut pod, &json!({"metadata": {"labels": settings.labels, "annotations": settings.annotations}}));
    for fragment in &settings.pod {
        merge_fragment(&mut pod, fragment);
    }
    values::add_values_file(&mut pod, number);
    if let Some(spec) = pod["spec"].as_object_mut() {
        add_defaults(spec);
    }
    if let Some(dev) = &gang.dev {
        warm_pod::make_warm(&mut pod, dev, rank.shape, escape);
    }
    pod
}

/// These depend on what the role's `pod` has set, and give way to it.
fn add_defaults(spec: &mut Map<String, Value>) {
    // Linux drops a signal to PID 1 unless it has a handler. With this, PID 1 is the pod's sandbox.
    if spec.get("hostPID") != Some(&json!(true)) {
        spec.entry("shareProcessNamespace").or_insert(json!(true));
    }
    // Such a pod would ask the node's resolver, which knows no Service.
    if spec.get("hostNetwork") == Some(&json!(true)) {
        spec.entry("dnsPolicy").or_insert(json!("ClusterFirstWithHostNet"));
    }
}

fn container(Shape { settings, payload }: &Shape, process: Process, passed: Vec<Value>, mounts: Vec<Value>) -> Value {
    let mut env = vec![json!({"name": "PODWRIGHT_POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}})];
    for (name, value) in &process.env {
        env.push(json!({"name": name, "value": escape(value)}));
    }
    env.extend(passed);
    let secrets: Vec<Value> = settings.secrets.iter().map(|name| json!({"secretRef": {"name": name}})).collect();
    let words: Vec<String> = process.command.iter().flatten().map(|word| escape(word)).collect();
    // `command` replaces the image's entrypoint, and `args` only what follows it.
    let command_field = if settings.keeps_entrypoint { "args" } else { "command" };
    compact(json!({
        "name": MAIN_CONTAINER,
        "image": payload.image(),
        command_field: words,
        "workingDir": settings.working_dir,
        "env": env,
        "envFrom": secrets,
        "resources": compact(json!({"requests": settings.resources, "limits": settings.resources})),
        "volumeMounts": mounts,
    }))
}

pub(super) fn pull_secrets(run: &Run) -> Vec<Value> {
    run.gang().image_pull_secrets.iter().map(|name| json!({"name": name})).collect()
}

/// A workflow writes a volume and its mount as one map. A Pod has them in two lists.
#[derive(Default)]
struct Volumes {
    sources: Vec<Value>,
    mounts: Vec<Value>,
}

impl Volumes {
    fn of_rank(run: &Run, attempt: u32, number: usize) -> Self {
        let mut wanted = own_volumes(run, attempt);
        for volume in &run.gang().shape(number).settings.volumes {
            wanted.retain(|earlier| earlier["mountPath"] != volume["mountPath"]);
            wanted.push(volume.clone());
        }
        let mut volumes = Self::default();
        for volume in wanted {
            volumes.add(volume);
        }
        volumes
    }

    fn add(&mut self, mut source: Value) {
        let mut mount = json!({});
        for field in ["mountPath", "subPath", "readOnly"] {
            mount[field] = source.as_object_mut().and_then(|fields| fields.remove(field)).unwrap_or_default();
        }
        // A pod that names one claim in two volumes never starts.
        let claim = &source["persistentVolumeClaim"];
        let same_claim =
            self.sources.iter().find(|known| claim.is_object() && known["persistentVolumeClaim"] == *claim);
        if let Some(known) = same_claim {
            source["name"] = known["name"].clone();
        } else if source.get("name").is_none() {
            source["name"] = json!(format!("volume-{}", self.mounts.len()));
        }
        mount["name"] = source["name"].clone();
        self.mounts.push(compact(mount));
        if !self.sources.iter().any(|known| known["name"] == source["name"]) {
            self.sources.push(source);
        }
    }
}

fn own_volumes(run: &Run, attempt: u32) -> Vec<Value> {
    let mut volumes = vec![
        json!({"name": "podwright-run", "mountPath": SHARED_MOUNT, "configMap": {"name": run.object_name(attempt, SHARED)}}),
        // The default 64 MiB is too small for a DataLoader.
        json!({"name": "podwright-shm", "mountPath": "/dev/shm", "emptyDir": {"medium": "Memory"}}),
    ];
    if run.gang().policy.framework == Framework::Mpi {
        let secret = json!({"secretName": run.object_name(attempt, KEYS)});
        volumes.push(json!({"name": "podwright-ssh", "mountPath": mpi::KEYS_MOUNT, "secret": secret}));
    }
    if let Some(storage) = &run.gang().storage {
        // Mounting the run's folder by itself is what makes the kubelet create it.
        let own_folder = json!({"mountPath": "/podwright/output", "subPath": run.output});
        for mut volume in [json!({"mountPath": STORAGE_MOUNT}), own_folder] {
            merge_fragment(&mut volume, storage);
            volume["name"] = json!("podwright-storage");
            volumes.push(volume);
        }
    }
    volumes
}
