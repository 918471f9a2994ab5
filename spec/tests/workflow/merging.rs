//! How `defaults`, a role and its overrides make ranks.

use podwright_spec::{Job, merge_fragment};
use serde_json::{Value, json};

use crate::{command, env, job, read, shape, with_job};

/// The two ways to put `upper` over `lower`. In each, rank 0 has only `lower`, and rank 1 has both.
fn layered(lower: &str, upper: &str) -> [Job; 2] {
    [
        job(&format!("defaults: {{{lower}}}\nroles: [{{name: x}}, {{name: y, {upper}}}]")),
        job(&format!("roles: [{{name: x, replicas: 2, {lower}, overrides: [{{index: 1, {upper}}}]}}]")),
    ]
}

fn nodes(job: &Job) -> Vec<&str> {
    job.ranks.iter().map(|rank| rank.node.as_deref().unwrap_or("-")).collect()
}

#[test]
fn single_values_and_lists_are_replaced() {
    for job in layered(
        "image: one, platform: linux/amd64, workspaces: [a], command: [p, q], workingDir: /1, processes: 2, node: n1",
        "image: two, platform: linux/arm64, workspaces: [b], command: [r], workingDir: /2, processes: 3, node: n2",
    ) {
        let seen = [0, 1].map(|rank| {
            let (image, settings) = (&shape(&job, rank).image, &shape(&job, rank).settings);
            let (words, folder) = (command(settings), &settings.working_dir);
            json!([image.base.to_string(), image.platform, image.workspaces, words, folder, settings.processes])
        });
        assert_eq!(seen[0], json!(["one", "linux/amd64", ["a"], ["p", "q"], "/1", 2]));
        assert_eq!(seen[1], json!(["two", "linux/arm64", ["b"], ["r"], "/2", 3]));
        assert_eq!(nodes(&job), ["n1", "n2"]);
    }
}

#[test]
fn null_takes_a_replaced_value_back_to_its_default() {
    let upper = "command: null, node: null, processes: null, workspaces: null";
    for job in layered("image: i, command: [p], node: n1, processes: 2, workspaces: [a]", upper) {
        let shape = shape(&job, 1);
        assert_eq!((&shape.settings.command, shape.settings.processes, shape.image.workspaces.len()), (&None, 1, 0));
        assert_eq!(nodes(&job), ["n1", "-"]);
    }
}

#[test]
fn maps_merge_by_key_and_null_removes() {
    for key in ["labels", "annotations", "nodeSelector"] {
        for job in layered(&format!("image: i, {key}: {{a: 1, b: 2, c: 3}}"), &format!("{key}: {{b: 4, c: ~, d: 5}}")) {
            let map_of = |rank| {
                let it = &shape(&job, rank).settings;
                json!({"labels": it.labels, "annotations": it.annotations, "nodeSelector": it.node_selector})[key]
                    .clone()
            };
            assert_eq!(map_of(0), json!({"a": "1", "b": "2", "c": "3"}));
            assert_eq!(map_of(1), json!({"a": "1", "b": "4", "d": "5"}));
        }
    }
    for job in layered("image: i, env: {A: 1, B: 2, C: 3}", "env: {B: '', C: null, D: 'null'}") {
        assert_eq!(env(&shape(&job, 1).settings), ["A=1", "B=", "D=null"]);
    }
}

#[test]
fn resources_merge_and_gpu_is_another_name_for_nvidias() {
    let upper = "resources: {cpu: 500m, nvidia.com/gpu: null, example.com/fpga: 1}";
    for job in layered("image: i, resources: {cpu: 2, memory: 1Gi, gpu: 8}", upper) {
        let resources = |rank| json!(shape(&job, rank).settings.resources);
        assert_eq!(resources(0), json!({"cpu": "2", "memory": "1Gi", "nvidia.com/gpu": "8"}));
        assert_eq!(resources(1), json!({"cpu": "500m", "memory": "1Gi", "example.com/fpga": "1"}));
    }
}

#[test]
fn tolerations_volumes_and_secrets_append() {
    let lists = |name: &str| {
        format!("tolerations: [{{key: {name}}}], volumes: [{{emptyDir: {{}}, mountPath: /{name}}}], secrets: [{name}]")
    };
    for job in layered(&format!("image: i, {}", lists("a")), &lists("b")) {
        let (lower, both) = (&shape(&job, 0).settings, &shape(&job, 1).settings);
        assert_eq!([lower.tolerations.len(), lower.volumes.len(), lower.secrets.len()], [1; 3]);
        assert_eq!(both.tolerations, [json!({"key": "a"}), json!({"key": "b"})]);
        assert_eq!(both.volumes, ["/a", "/b"].map(|path| json!({"emptyDir": {}, "mountPath": path})));
        assert_eq!(both.secrets, ["a", "b"]);
    }
}

#[test]
fn pod_fragments_merge_with_lists_by_name() {
    for job in layered(
        "image: i, pod: {spec: {hostIPC: true, priority: 5, containers: [{name: main, tty: true}]}}",
        "pod: {spec: {hostIPC: null, containers: [{name: side, image: s}, {name: main, stdin: true}]}}",
    ) {
        let mut pod = Value::Null;
        for fragment in &shape(&job, 1).settings.pod {
            merge_fragment(&mut pod, fragment);
        }
        let containers = json!([{"name": "main", "tty": true, "stdin": true}, {"name": "side", "image": "s"}]);
        assert_eq!(pod, json!({"spec": {"priority": 5, "containers": containers}}));
    }
}

#[test]
fn an_index_is_a_number_a_range_or_a_list_and_later_overrides_win() {
    let overrides = "[{index: 1-3, image: b}, {index: [2, '4-5'], image: c}, {index: 5, image: d}]";
    let job =
        job(&format!("roles: [{{name: m, image: m}}, {{name: x, replicas: 7, image: a, overrides: {overrides}}}]"));
    let images: String = (0..8).map(|rank| shape(&job, rank).image.base.to_string()).collect();
    assert_eq!(images, "mabcbcda");
}

#[test]
fn an_index_listed_twice_appends_once() {
    let job = job("roles: [{name: x, replicas: 2, image: i, overrides: [{index: [0, 0-1, 1], secrets: [s]}]}]");
    assert_eq!([0, 1].map(|rank| shape(&job, rank).settings.secrets.len()), [1, 1]);
}

#[test]
fn ranks_follow_the_roles_order_with_helpers_last() {
    let job = job("defaults: {image: i}\nroles: [{name: ps, helper: true}, {name: z}, {name: a, replicas: 2}]");
    let ranks: Vec<String> = job.ranks.iter().map(|rank| format!("{}-{}", rank.role, rank.index)).collect();
    assert_eq!(ranks, ["z-0", "a-0", "a-1", "ps-0"]);
}

#[test]
fn nodes_pins_each_replica_and_an_override_wins_over_it() {
    let job = job("roles: [{name: x, image: i, nodes: [n1, n2, n3], overrides: [{index: 1, node: n9}]}]");
    assert_eq!(nodes(&job), ["n1", "n9", "n3"]);
}

#[test]
fn the_working_directory_is_the_first_workspaces_dest() {
    let roles = "[{name: x, workspaces: [a, b]}, {name: y, workspaces: [b, a], workingDir: sub}, {name: z}]";
    let job = job(&format!("defaults: {{image: i}}\nroles: {roles}"));
    let folders = [0, 1, 2].map(|rank| shape(&job, rank).settings.working_dir.as_deref());
    assert_eq!(folders, [Some("/ws/a"), Some("/opt/b/sub"), None]);
}

#[test]
fn a_string_command_goes_to_the_shell() {
    let job = job("roles: [{name: x, image: i, command: echo $HOME}]");
    assert_eq!(command(&shape(&job, 0).settings), ["/bin/sh", "-c", "echo $HOME"]);
}

#[test]
fn a_job_comes_after_those_it_needs_and_selecting_it_takes_them_in() {
    let job = |name: &str, needs: &str| format!("  {name}: {{needs: [{needs}], roles: [{{name: x, image: i}}]}}\n");
    let jobs = [job("eval", "train"), job("train", "j"), job("other", "")].concat();
    let workflow = read(with_job("roles: [{name: x, image: i}]") + &jobs);
    let selected = workflow.select(&["eval".to_owned()]).unwrap();
    assert_eq!(selected.iter().map(|job| &job.name).collect::<Vec<_>>(), ["j", "train", "eval"]);
    assert!(workflow.select(&["evl".to_owned()]).unwrap_err().to_string().contains("did you mean `eval`?"));
}
