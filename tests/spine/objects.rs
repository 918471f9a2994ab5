//! The Kubernetes objects, as `render` makes them without a cluster.

use podwright_registry_mock::Registry;
use serde_json::{Value, json};

use crate::harness::{Output, PROGRAM, Project, shell};

fn render(top: &str, job: &str) -> Output {
    let registry = Registry::start();
    let project = Project::new(&format!(
        "{{version: 1, name: 9-lives, {top} jobs: {{j: {{defaults: {{image: scratch, command: [x]}}, {job}}}}}}}"
    ));
    project.run(&format!("render --json --registry {}/images", registry.host()))
}

fn of_kind(output: &Output, kind: &str) -> Vec<Value> {
    output.summary().0["objects"].as_array().unwrap().iter().filter(|object| object["kind"] == kind).cloned().collect()
}

#[test]
fn every_setting_reaches_the_pod() {
    let role = "{name: r, platform: linux/arm64, workingDir: /w, labels: {a: 1}, annotations: {b: x y}, nodeSelector: {disk: ssd}, secrets: [s],
        resources: {gpu: 2, memory: 1Gi}, volumes: [{mountPath: /d, readOnly: true, persistentVolumeClaim: {claimName: runs}}],
        pod: {spec: {priorityClassName: high, containers: [{name: main, resources: {requests: {memory: 1Mi}}}]}}}";
    let top = "storage: {persistentVolumeClaim: {claimName: runs}}, kubernetes: {serviceAccount: sa, imagePullSecrets: [pull]},";
    let pod = of_kind(&render(top, &format!("timeout: 1h, roles: [{role}]")).ok(), "Pod").remove(0);
    for (pointer, value) in [
        ("/metadata/labels/a", json!("1")),
        ("/metadata/labels/podwright.io~1rank", json!("0")),
        ("/metadata/annotations/b", json!("x y")),
        ("/spec/nodeSelector", json!({"disk": "ssd", "kubernetes.io/arch": "arm64"})),
        ("/spec/activeDeadlineSeconds", json!(3600)),
        ("/spec/priorityClassName", json!("high")),
        ("/spec/serviceAccountName", json!("sa")),
        ("/spec/imagePullSecrets", json!([{"name": "pull"}])),
        ("/spec/containers/0/workingDir", json!("/w")),
        ("/spec/containers/0/envFrom", json!([{"secretRef": {"name": "s"}}])),
        ("/spec/containers/0/resources/limits", json!({"memory": "1Gi", "nvidia.com/gpu": "2"})),
        ("/spec/containers/0/resources/requests", json!({"memory": "1Mi", "nvidia.com/gpu": "2"})),
        (
            "/spec/containers/0/volumeMounts/4",
            json!({"name": "podwright-storage", "mountPath": "/d", "readOnly": true}),
        ),
    ] {
        assert_eq!(pod.pointer(pointer), Some(&value), "{pointer}");
    }
    assert_eq!((pod["spec"]["containers"].as_array().unwrap().len(), pod["spec"].get("initContainers")), (1, None));
}

#[test]
fn services_stand_before_the_ranks_that_are_looked_up_at_the_start() {
    for (framework, count) in [("torch", 2), ("tensorflow", 4), ("mpi", 4)] {
        let services = of_kind(
            &render("", &format!("framework: {framework}, roles: [{{name: worker, replicas: 3}}]")).ok(),
            "Service",
        );
        assert_eq!(services.len(), count, "{framework}");
        assert!(services.iter().all(|service| service["metadata"]["name"].as_str().unwrap().starts_with("r9-lives")));
    }
}

#[test]
fn more_shapes_than_kueue_takes_are_refused() {
    let job = |count: usize| {
        format!(
            "gang: {{scheduler: kueue, queue: q}}, roles: [{{name: r, nodes: {}}}]",
            json!((0..count).map(|node| format!("n{node}")).collect::<Vec<_>>())
        )
    };
    render("", &job(18)).ok();
    render("", &job(19)).exits(2).says("19 pod shapes, and Kueue takes at most 18");
}

#[test]
fn an_output_without_storage_is_refused() {
    render("", "roles: [{name: r, env: {OUT: '${{ output }}'}}]").exits(2).says("needs `storage`");
}

#[test]
fn a_kept_entrypoint_gets_the_command_as_its_arguments() {
    let pods = of_kind(&render("", "roles: [{name: a}, {name: b, entrypoint: image}]").ok(), "Pod");
    let words = |rank: usize| ["command", "args"].map(|field| pods[rank]["spec"]["containers"][0][field].clone());
    assert_eq!([words(0), words(1)], [[json!(["x"]), Value::Null], [Value::Null, json!(["x"])]]);
}

/// All the objects together would take many times the limit, so any output at all shows that they are streamed.
#[test]
fn the_objects_of_100_000_ranks_are_printed_as_they_are_made() {
    let registry = Registry::start();
    let job = "{roles: [{name: r, replicas: 10000, image: scratch, command: [x]}]}";
    let jobs: Vec<String> = (0..10).map(|number| format!("j{number}: {job}")).collect();
    let project = Project::new(&format!("{{version: 1, name: w, jobs: {{{}}}}}", jobs.join(", ")));
    for flags in ["", "--json"] {
        let line = format!("\"$0\" render {flags} --registry {}/images", registry.host());
        let script = format!("ulimit -d 1000000 && {line} | grep -m1 PODWRIGHT_RANK");
        assert!(shell(project.tool("sh").args(["-c", &script, PROGRAM])).contains("PODWRIGHT_RANK"));
    }
}

#[test]
fn a_tensorflow_cluster_that_no_variable_can_hold_is_refused() {
    let job = "framework: tensorflow, roles: [{name: worker, replicas: 5000}]";
    render("", job).exits(2).says("the TF_CONFIG of job j is longer than");
}
