//! Each mistake is one fault, at its line, with a remedy.

use crate::{read_with, refused, with_job};

#[test]
fn a_mistake_in_a_role_is_named() {
    for (settings, expected) in [
        ("replicas: many", "\"many\" is not a whole number"),
        ("replicas: -1, overrides: [{index: 5}]", "\"-1\" is not a whole number"),
        ("replicas: 3, overrides: [{index: 3}]", "so there is no index 3 (indexes run from 0 to 2)"),
        ("replicas: 3, overrides: [{index: 2-1}]", "a rising range"),
        ("overrides: [{node: a}]", "an override needs `index`"),
        ("overrides: [{index: []}]", "this override names no rank"),
        ("overrides: [{index: 0, replicas: 2}]", "an override has no key `replicas`"),
        ("replicas: 3, nodes: [a, b]", "but `nodes` lists 2"),
        ("node: a, nodes: [b]", "`node` or `nodes`, not both"),
        ("workspaces: [c]", "\"c\" is not a workspace"),
        ("platform: arm64", "write linux/amd64"),
        ("command: []", "the command is empty"),
        ("env: [A=1]", "expected a map, but found a list"),
        ("env: {A: [1]}", "expected a single value"),
        ("resources: {memory: 4GB}", "\"4GB\" is not a quantity"),
        ("resources: {memory: 512m}", "write Mi"),
        ("resources: {gpu: 0.5}", "devices cannot be split"),
        ("resources: {gpus: 1}", "did you mean `gpu`?"),
        ("resources: {limits: {cpu: 1}}", "which sets both"),
        ("labels: {podwright.io/rank: 1}", "are Podwright's own"),
        ("tolerations: [{key: a, efect: NoSchedule}]", "did you mean `effect`?"),
        ("volumes: [{emptyDir: {}}]", "has no `mountPath`"),
        ("volumes: [{mountPath: /a}]", "exactly one source"),
        ("pod: {spec: {restartPolicy: OnFailure}}", "set `restarts` on the job"),
        ("pod: {spec: {containers: [{tty: true}]}}", "`name: main`"),
        ("processes: 0", "only for rank 0 of an MPI job"),
    ] {
        let text = with_job(&format!("roles: [{{name: x, image: i, {settings}}}]"));
        refused(&text, expected);
        refused(&text, "podwright.yaml:7: ");
    }
}

#[test]
fn a_mistake_in_a_job_is_named() {
    for (keys, expected) in [
        ("roles: [{name: x}, {name: x}]", "two roles named \"x\" (to give single ranks of a role other settings"),
        ("roles: [{name: x, env: {A: 1, A: 2}}]", "`A` is repeated (keep one; to give single ranks"),
        ("roles: [{name: X}]", "lower-case"),
        ("roles: {worker: {replicas: 2}}", "begin each item with `- `"),
        ("roles: [{name: x, helper: true}]", "no rank whose exit ends it"),
        ("roles: [{name: x, image: null}]", "has no image"),
        ("roles: [{name: x, image: scratch}]", "`scratch` has none"),
        ("spread: true\nroles: [{name: x, replicas: 2, node: n}]", "both pinned to n, which `spread` forbids"),
        ("spread: yes\nroles: [{name: x}]", "write true or false"),
        ("timeout: 60\nroles: [{name: x}]", "give a unit"),
        ("needs: [k]\nroles: [{name: x}]", "\"k\" is not a job"),
        ("needs: [j]\nroles: [{name: x}]", "jobs need each other: j -> j"),
        ("framework: pytorch\nroles: [{name: x}]", "torch"),
        ("framework: tensorflow\nroles: [{name: workers}]", "did you mean `worker`?"),
        ("framework: jax\nroles: [{name: x, processes: 2}]", "one process in each pod"),
        ("framework: mpi\nroles: [{name: x}]", "needs a `command`"),
        ("gang: {scheduler: kueue}\nroles: [{name: x}]", "Kueue needs a `queue`"),
    ] {
        refused(with_job(&format!("defaults: {{image: i}}\n{keys}")), expected);
    }
}

#[test]
fn a_wrong_count_in_defaults_is_not_also_blamed_on_each_override() {
    let keys = "defaults: {image: i, replicas: four}\nroles: [{name: x, overrides: [{index: 3}]}]";
    refused(with_job(keys), "\"four\" is not a whole number");
}

#[test]
fn a_mistake_in_a_workspace_is_named() {
    for (workspace, expected) in [
        ("{path: nowhere}", "cannot open \"nowhere\""),
        ("{path: Cargo.toml}", "is not a folder"),
        ("{path: src, cargo: {}}", "there is no Cargo.toml in"),
        ("{path: ., cargo: {}, nix: {}}", "at most one builder"),
        ("{path: src, env: {A: 1}}", "is for a builder"),
        ("{path: src, owner: alice}", "a numeric owner"),
        ("{path: src, dest: /ws/../etc}", "a plain absolute path"),
        ("{path: src, script: {command: make, outputs: [../up]}}", "a path inside the workspace"),
    ] {
        refused(with_job("roles: [{name: x, image: i, workspaces: a}]").replace("{path: src}", workspace), expected);
    }
}

#[test]
fn names_that_become_paths_cannot_lead_outside() {
    let text = with_job("roles: [{name: x, image: i}]");
    for (old, new) in [("name: w", "name: ../w"), ("  j:", "  ../j:"), ("name: x", "name: x/y"), ("{a: ", "{../a: ")] {
        refused(text.replace(old, new), "is not a valid name");
    }
}

#[test]
fn a_cycle_is_named_without_the_jobs_that_only_wait_for_it() {
    let job = |name: &str, need: &str| format!("  {name}: {{needs: {need}, roles: [{{name: x, image: i}}]}}\n");
    let jobs = [job("a", "b"), job("b", "c"), job("c", "d"), job("d", "b")].concat();
    refused(format!("version: 1\nname: w\njobs:\n{jobs}"), ":5: jobs need each other: b -> c -> d -> b");
}

#[test]
fn a_file_that_is_no_workflow_says_what_it_is() {
    refused("# nothing\n", "is empty (`podwright init`");
    refused("apiVersion: kubeflow.org/v1\nkind: PyTorchJob\n", "`podwright import FILE`");
    refused("version: 2\nsteps: []\n", "reads only version 1");
    refused("version: 1\nname: w\njobs: {}\n", "has no job");
    refused("version: 1\n---\nversion: 1\n", "a second YAML document");
}

#[test]
fn all_faults_come_at_once_in_the_order_of_their_lines() {
    let text = with_job("restarts: x\nroles:\n  - {name: a}\n  - {name: b, image: i, comand: p}") + "backend: k8s\n";
    let problems = read_with(text, &[]).unwrap_err().to_string();
    assert_eq!(
        problems.lines().map(|line| line.split(':').nth(1).unwrap()).collect::<Vec<_>>(),
        ["7", "9", "10", "11"]
    );
}

#[test]
fn a_wrong_path_is_not_also_blamed_on_the_extras() {
    let text = with_job("roles: [{name: x, image: i}]").replace("path: src", "path: absent, python: {extras: [gpu]}");
    refused(text, "cannot open \"absent\"");
}
