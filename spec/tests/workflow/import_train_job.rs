//! Kubeflow's TrainJob with its runtime, converted and read back.

use podwright_spec::{Framework, Restarts, Workflow, import_kubeflow};
use serde_json::{Value, json};

use crate::{command, env, read, shape, source};

fn replicated_job(name: &str, step: Option<&str>, container: Value) -> Value {
    let mut job = json!({"name": name, "template": {"spec": {"template": {"spec": {"containers": [container]}}}}});
    if let Some(step) = step {
        job["template"]["metadata"] = json!({"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": step}});
    }
    job
}

fn node() -> Value {
    let env = json!([{"name": "A", "value": "runtime"}, {"name": "B", "value": "runtime"}]);
    replicated_job(
        "node",
        Some("trainer"),
        json!({"name": "node", "image": "base", "command": ["torchrun"], "env": env}),
    )
}

fn runtime(ml_policy: Value, jobs: &[Value]) -> Value {
    let spec = json!({"mlPolicy": ml_policy, "template": {"spec": {"replicatedJobs": jobs}}});
    json!({"kind": "ClusterTrainingRuntime", "metadata": {"name": "rt"}, "spec": spec})
}

fn file(mut spec: Value, runtime: &Value) -> String {
    spec["runtimeRef"]["name"] = json!("rt");
    format!("{}\n---\n{runtime}", json!({"kind": "TrainJob", "metadata": {"name": "demo"}, "spec": spec}))
}

/// The workflow, and the notes.
#[track_caller]
fn convert(spec: Value, runtime: &Value) -> (Workflow, String) {
    let imported =
        import_kubeflow(&source(file(spec, runtime)).unwrap()).unwrap_or_else(|problems| panic!("{problems}"));
    (read(&imported.workflow), imported.notes.to_string())
}

#[test]
fn the_trainers_settings_go_over_the_runtimes() {
    let trainer = json!({
        "image": "mine", "args": ["a.py"], "numNodes": 3, "env": [{"name": "B", "value": "job"}],
        "resourcesPerNode": {"limits": {"nvidia.com/gpu": 4}},
    });
    let mut runtime = runtime(json!({"numNodes": 1, "torch": {}}), &[node()]);
    runtime["spec"]["template"]["spec"]["failurePolicy"] = json!({"maxRestarts": 2});
    let (workflow, notes) =
        convert(json!({"trainer": trainer, "activeDeadlineSeconds": 60, "suspend": false}), &runtime);
    let [job] = &workflow.jobs[..] else { panic!("{:?}", workflow.jobs) };
    let last = shape(job, 2);
    assert_eq!((job.policy.framework, job.ranks.len(), last.settings.processes), (Framework::Torch, 3, 4));
    assert_eq!(last.image.base.to_string(), "mine");
    assert_eq!(command(&last.settings), ["torchrun", "a.py"]);
    assert_eq!(env(&last.settings), ["A=runtime", "B=job", "JOB_COMPLETION_INDEX=<Index>"]);
    assert!(matches!(job.policy.restarts, Restarts::ByKind { failures: 2, .. }));
    assert_eq!((job.policy.timeout_seconds, &*notes), (Some(60), ""));
}

#[test]
fn torchs_processes_are_counted_as_the_controller_counts_them() {
    let runtime = runtime(json!({"torch": {"numProcPerNode": "auto"}}), &[node()]);
    for (trainer, processes) in [
        (json!({}), 1),
        (json!({"resourcesPerNode": {"requests": {"cpu": "2500m"}}}), 3),
        (json!({"resourcesPerNode": {"limits": {"cpu": 16, "amd.com/gpu": 2}}}), 2),
        (json!({"resourcesPerNode": {"limits": {"cpu": 16, "nvidia.com/gpu": 2}}, "numProcPerNode": "cpu"}), 16),
        (json!({"numProcPerNode": 5}), 5),
    ] {
        let (workflow, _) = convert(json!({"trainer": trainer}), &runtime);
        assert_eq!(shape(&workflow.jobs[0], 0).settings.processes, processes, "{trainer}");
    }
}

#[test]
fn each_releases_way_to_change_the_pods_gives_the_same_role() {
    let changes = json!({
        "nodeSelector": {"zone": "a"},
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "c"}}],
        "containers": [{"name": "node", "volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
    });
    let mut flat = changes.clone();
    flat["targetJobs"] = json!([{"name": "node"}]);
    let patch = json!({"name": "node", "template": {"spec": {"template": {"spec": changes}}}});
    let other = json!({"targetJobs": [{"name": "other"}], "spec": {"nodeSelector": {"zone": "b"}}});
    for spec in [
        json!({"podSpecOverrides": [flat]}),
        json!({"podTemplateOverrides": [{"targetJobs": [{"name": "node"}], "spec": changes}, other]}),
        json!({"runtimePatches": [{"manager": "m", "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [patch]}}}}]}),
    ] {
        let (workflow, notes) = convert(spec, &runtime(json!({"jax": {}}), &[node()]));
        let settings = &shape(&workflow.jobs[0], 0).settings;
        assert_eq!(settings.volumes, [json!({"persistentVolumeClaim": {"claimName": "c"}, "mountPath": "/data"})]);
        assert_eq!((&*settings.node_selector["zone"], &*notes), ("a", ""));
        assert_eq!((workflow.jobs[0].policy.framework, command(settings).len()), (Framework::Jax, 1));
    }
}

#[test]
fn an_mpi_runtimes_launcher_is_rank_zero_and_may_count_as_a_node() {
    let worker = replicated_job("node", None, json!({"name": "node", "image": "i", "command": ["/usr/sbin/sshd"]}));
    let launcher = replicated_job("launcher", Some("trainer"), json!({"name": "node", "image": "i"}));
    let trainer =
        json!({"command": ["mpirun", "a"], "numNodes": 3, "resourcesPerNode": {"limits": {"nvidia.com/gpu": 2}}});
    for (is_node, slots) in [(true, vec![2, 2, 2]), (false, vec![0, 2, 2, 2])] {
        let policy = json!({"mpi": {"numProcPerNode": 1, "runLauncherAsNode": is_node, "sshAuthMountPath": "/x"}});
        let (workflow, _) = convert(json!({"trainer": trainer}), &runtime(policy, &[worker.clone(), launcher.clone()]));
        let job = &workflow.jobs[0];
        assert_eq!((0..job.ranks.len()).map(|rank| shape(job, rank).settings.processes).collect::<Vec<_>>(), slots);
        assert_eq!(command(&shape(job, 0).settings), ["mpirun", "a"]);
        assert_eq!(shape(job, 0).settings.resources.is_empty(), !is_node);
        assert!(shape(job, 1).settings.command.is_none());
    }
}

#[test]
fn initializers_become_jobs_that_the_trainer_needs() {
    let container =
        json!({"name": "model-initializer", "image": "fetch", "env": [{"name": "STORAGE_URI", "value": "hf://old"}]});
    let mut trainer = node();
    trainer["dependsOn"] = json!([{"name": "fetch", "status": "Complete"}]);
    let extra = replicated_job("cache", None, json!({"image": "i"}));
    let runtime = runtime(json!({}), &[replicated_job("fetch", Some("model-initializer"), container), extra, trainer]);
    let initializer =
        json!({"model": {"storageUri": "hf://new", "secretRef": {"name": "token"}}, "dataset": {"storageUri": "s"}});
    let (workflow, notes) = convert(json!({"initializer": initializer}), &runtime);
    let [fetch, train] = &workflow.jobs[..] else { panic!("{:?}", workflow.jobs) };
    assert_eq!((&*fetch.name, &*train.name), ("model-initializer", "train"));
    assert_eq!(train.needs, ["model-initializer"]);
    assert_eq!(env(&shape(fetch, 0).settings), ["STORAGE_URI=hf://new"]);
    assert_eq!(shape(fetch, 0).settings.secrets, ["token"]);
    assert!(notes.contains("`cache` is not converted") && notes.contains("has no dataset-initializer"), "{notes}");
}

#[test]
fn what_only_the_controller_provides_is_named() {
    let mut runtime = runtime(json!({"torch": {}}), &[node()]);
    runtime["spec"]["podGroupPolicy"] = json!({"volcano": {}});
    let trainer = json!({"command": ["tune", "run"], "args": ["demo-node-0-0.demo"]});
    let (_, notes) = convert(json!({"trainer": trainer, "suspend": true}), &runtime);
    for expected in ["`podGroupPolicy`", "torchtune", "host names", "`suspend`"] {
        assert!(notes.contains(expected), "no {expected} in {notes}");
    }
}

#[test]
fn a_train_job_that_cannot_be_converted_is_refused_with_the_reason() {
    let torch = runtime(json!({"torch": {}}), &[node()]);
    for (spec, runtime, expected) in [
        (json!({}), json!({"kind": "Pod"}), "kubectl get clustertrainingruntime rt -o yaml"),
        (json!({"runtimeRef": {"kind": "TrainingRuntime"}}), torch.clone(), "the TrainingRuntime \"rt\" is not in"),
        (json!({"trainer": {"numNodes": "two"}}), torch, "`numNodes` is not a whole number"),
        (json!({}), runtime(json!({"flux": {}}), &[node()]), "a runtime for `flux`"),
        (json!({}), runtime(json!({"torch": {"elasticPolicy": {}}}), &[node()]), "`elasticPolicy`"),
        (json!({}), runtime(json!({}), &[]), "has no trainer"),
    ] {
        let refusal = import_kubeflow(&source(file(spec, &runtime)).unwrap()).err().unwrap().to_string();
        assert!(refusal.contains(expected), "{refusal}");
    }
}
