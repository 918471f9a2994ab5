//! Each framework's example does real collective work, on the cluster and locally.

use std::collections::HashSet;

use podwright_registry_mock::Registry;
use serde_json::{Value, json};

use crate::harness::torch::{LIGHTNING, assert_each_launcher_trains, assert_same_weights, training_project};
use crate::harness::{Output, PROGRAM, Project, Running, shell, suite_setting};
use crate::{assert_all_ended, base, script_job};

/// Runs the workflow locally, with the framework from the base's own layer as this machine's.
fn run_locally(project: &Project, layer: &str, line: &str) -> Output {
    let root = project.outside("root");
    std::fs::create_dir(&root).unwrap();
    for layer in if layer == "mpi" { vec![layer] } else { vec!["debian", layer] } {
        shell(
            project
                .tool("tar")
                .arg("-xf")
                .arg(format!("{}/{layer}.tar.gz", suite_setting("BASE_LAYERS")))
                .arg("-C")
                .arg(&root),
        );
    }
    let script = r#"for folder in /dev /proc /sys "$PWD" "$HOME"; do mkdir -p "$0$folder" && mount --rbind $folder "$0$folder"; done
        cp "$PROGRAM" "$0/podwright" && cp /etc/hosts "$0/etc/" && exec chroot "$0" sh -c "cd $PWD && PATH=/usr/bin:/bin exec /podwright $1""#;
    let mut command = project.tool("unshare");
    command.args(["--mount", "sh", "-c", script]).arg(root).arg(line).env("PROGRAM", PROGRAM);
    Running::start(&mut command).finish()
}

#[track_caller]
fn assert_trained_together(output: Output, processes: &[(&str, &[usize])]) {
    assert_same_weights(&output.ok().says("held-out loss 0.0000"), processes);
}

#[test]
#[ignore = "needs the test cluster"]
fn torchrun_with_uneven_processes_on_two_images_trains_together() {
    let cluster = Project::example("torch").on_cluster();
    let output = cluster.run(&format!("run --json --set processes=2 --set base={}", base("torch")));
    let images = output.summary().images("train");
    assert!(images[0] != images[1] && images[1] == images[2]);
    assert_trained_together(output, &[("master-0", &[0]), ("worker-0", &[1, 2]), ("worker-1", &[3, 4])]);
    assert_all_ended(&cluster);
}

#[test]
#[ignore = "needs the torch layer of the test bases"]
fn the_same_torch_workflow_runs_locally() {
    let mut project = Project::example("torch");
    shell(
        project
            .tool("tar")
            .arg("-xf")
            .arg(format!("{}/torch.tar.gz", suite_setting("BASE_LAYERS")))
            .arg("-C")
            .arg(project.outside("")),
    );
    let bin = project.outside("opt/conda/bin");
    project.write_program(
        "../bin/torchrun",
        format!("#!/bin/sh\nexec {}/python -m torch.distributed.run \"$@\"\n", bin.display()),
    );
    let path = format!("{}:{}", project.outside("bin").display(), project.env["PATH"]);
    let output = project.set("PATH", path).run("run");
    assert_trained_together(output, &[("master-0", &[0]), ("worker-0", &[1]), ("worker-1", &[2])]);
}

#[test]
#[ignore = "needs the test cluster"]
fn an_imported_pytorch_job_runs_with_only_its_image_changed() {
    let script = "import torch, torch.distributed as d; d.init_process_group('gloo'); t = torch.ones(1); d.all_reduce(t); print('sum', int(t)); d.destroy_process_group()";
    let replica = json!({"restartPolicy": "OnFailure", "template": {"spec": {"containers": [{"name": "pytorch", "image": "theirs:1", "command": ["python"], "args": ["-c", script]}]}}});
    let spec = json!({"pytorchReplicaSpecs": {"Master": replica, "Worker": replica}});
    let project = Project::empty();
    project.write(
        "job.yaml",
        json!({"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "sum"}, "spec": spec})
            .to_string(),
    );
    project.write("podwright.yaml", project.run("import job.yaml").ok().stdout.replace("theirs:1", &base("torch")));
    project.on_cluster().run("run").ok().says("[train/master-0] sum 2").says("[train/worker-0] sum 2");
}

/// Converts the manifest, and puts the workflow in its place.
fn imported(manifest: &str) -> Project {
    let project = Project::empty();
    project.write("podwright.yaml", project.write("job.yaml", manifest).run("import job.yaml").ok().stdout);
    project.replace("podwright.yaml", "theirs:1", &base("busybox"));
    project
}

#[test]
#[ignore = "needs the test cluster"]
fn an_imported_pytorch_job_has_kubeflows_ranks_and_port() {
    let script = "echo $RANK $WORLD_SIZE $PET_NODE_RANK $PET_NNODES $PET_NPROC_PER_NODE $MASTER_PORT $PET_MASTER_PORT
        if [ $RANK = 0 ]; then echo met | nc -l -p 23456; else until nc -w 2 $MASTER_ADDR 23456 | grep met; do sleep 0.2; done; fi";
    let container = json!({"name": "pytorch", "image": "theirs:1", "command": ["sh", "-c", script]});
    let replica = json!({"template": {"spec": {"containers": [container]}}});
    let spec = json!({"nprocPerNode": "8", "pytorchReplicaSpecs": {"Master": replica, "Worker": replica}});
    let output = imported(&json!({"kind": "PyTorchJob", "spec": spec}).to_string()).on_cluster().run("run").ok();
    assert_eq!(output.log("train/master-0")[0], "0 16 0 2 8 23456 23456");
    assert_eq!(output.log("train/worker-0")[0], "1 16 1 2 8 23456 23456");
    output.says("[train/worker-0] met");
}

#[test]
#[ignore = "needs the test cluster"]
fn an_imported_train_job_runs_its_initializer_and_then_its_trainer() {
    let job = |step: &str, name: &str| {
        let container = json!({"name": name, "image": "theirs:1", "command": ["sh", "-c", "echo got $STORAGE_URI"]});
        let labels = json!({"trainer.kubeflow.org/trainjob-ancestor-step": step});
        json!({"name": name, "template": {"metadata": {"labels": labels}, "spec": {"template": {"spec": {"containers": [container]}}}}})
    };
    let mut node = job("trainer", "node");
    node["dependsOn"] = json!([{"name": "model-initializer", "status": "Complete"}]);
    let jobs = [job("model-initializer", "model-initializer"), node];
    let runtime = json!({"mlPolicy": {"torch": {}}, "template": {"spec": {"replicatedJobs": jobs}}});
    let script = "echo $JOB_COMPLETION_INDEX $PET_NODE_RANK $PET_NNODES $PET_NPROC_PER_NODE $PET_MASTER_PORT";
    let spec = json!({
        "runtimeRef": {"name": "torch"},
        "initializer": {"model": {"storageUri": "hf://small"}},
        "trainer": {"numNodes": 2, "numProcPerNode": 4, "command": ["sh", "-c", script]},
    });
    let runtime = json!({"kind": "ClusterTrainingRuntime", "metadata": {"name": "torch"}, "spec": runtime});
    let output =
        imported(&format!("{runtime}\n---\n{}", json!({"kind": "TrainJob", "spec": spec}))).on_cluster().run("run");
    output.ok().says("[model-initializer/initializer-0] got hf://small").says("[train/node-1] 1 1 2 4 29500");
}

fn rendered(framework: &str, roles: Value) -> Vec<Value> {
    let registry = Registry::start();
    let job = json!({"framework": framework, "defaults": {"image": "scratch", "command": ["x"]}, "roles": roles});
    let project = Project::new(&json!({"version": 1, "name": "w", "jobs": {"j": job}}).to_string());
    project.summary(&format!("render --registry {}/images", registry.host())).0["objects"].as_array().unwrap().clone()
}

/// The variable's value in each pod.
fn values_of(objects: &[Value], name: &str) -> Vec<String> {
    let variables = objects.iter().filter_map(|object| object["spec"]["containers"][0]["env"].as_array()).flatten();
    variables
        .filter(|variable| variable["name"] == name)
        .map(|variable| variable["value"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn torch_ranks_count_their_pods_and_meet_at_one_roles_own_port() {
    let roles = json!([{"name": "a", "processes": 2, "env": {"MASTER_PORT": 1234}}, {"name": "b", "replicas": 2}]);
    let objects = rendered("torch", roles);
    assert_eq!(values_of(&objects, "NODE_RANK"), ["0", "1", "2"]);
    assert_eq!(values_of(&objects, "MASTER_PORT"), ["1234"; 3]);
    assert_eq!(values_of(&objects, "PET_MASTER_PORT"), ["1234"; 3]);
}

#[test]
fn rank_zeros_service_forwards_each_port_that_the_job_expects_there_once() {
    let roles = json!([
        {"name": "a", "env": {"MASTER_PORT": 1001, "URL": "tcp://${{ leader }}:1002", "OTHER_PORT": 9}},
        {"name": "b", "command": ["torchrun", "--master-port", "1003", "--rdzv_endpoint=${{ leader }}:29500"]},
        {"name": "c", "command": "go --master_port=1001 ${MASTER_ADDR}:1004 ${{ leader }}:2222 ${{ leader }}:99999"},
    ]);
    let objects = rendered("mpi", roles);
    let ports = objects.iter().find_map(|object| object["spec"]["ports"].as_array()).unwrap();
    assert_eq!(
        ports.iter().map(|port| port["port"].as_u64().unwrap()).collect::<Vec<_>>(),
        [29500, 1001, 1002, 1003, 1004, 2222]
    );
}

#[test]
fn jaxs_coordinator_address_holds_no_pod_address_that_could_need_brackets() {
    let addresses = values_of(&rendered("jax", json!([{"name": "a", "replicas": 2}])), "JAX_COORDINATOR_ADDRESS");
    assert_eq!(addresses[0], "localhost:29500");
    assert!(addresses[1].starts_with("w-j-") && addresses[1].ends_with(":29500"), "{addresses:?}");
}

#[test]
#[ignore = "needs the test cluster"]
fn torchrun_meets_at_a_roles_own_master_port() {
    let role = json!({
        "name": "rank", "replicas": 2, "image": "{bases}/torch:1", "env": {"MASTER_PORT": 12345},
        "command": ["torchrun", "--no-python", "sh", "-c", "echo $RANK of $WORLD_SIZE at $MASTER_PORT"],
    });
    let workflow = json!({"version": 1, "name": "port", "jobs": {"j": {"framework": "torch", "roles": [role]}}});
    Project::new(&workflow.to_string()).on_cluster().run("run").ok().says("[j/rank-1] 1 of 2 at 12345");
}

const ACCELERATE: &str = r#"
import os, accelerate, torch

accelerator = accelerate.Accelerator(cpu=True)
layer = torch.nn.Linear(2, 1)
data = torch.utils.data.DataLoader(torch.rand(16, 2), batch_size=2)
model, optimizer, data = accelerator.prepare(layer, torch.optim.SGD(layer.parameters(), lr=0.1), data)
for batch in data:
    accelerator.backward((model(batch) - 1).square().mean())
    optimizer.step()
os.write(1, f"process {accelerator.process_index} of {accelerator.num_processes} has weights {layer.weight.tolist()}\n".encode())
accelerator.end_training()
"#;

fn trains_on_two_pods(package: &str, script: &str, launchers: &[(&str, usize)]) {
    assert_each_launcher_trains(&training_project(package, script).on_cluster(), launchers);
}

#[test]
#[ignore = "slow; needs the test cluster, uv and the real package index"]
fn slow_lightning_trains_together_with_and_without_torchrun() {
    trains_on_two_pods("lightning", LIGHTNING, &[("python", 1), ("torchrun", 2)]);
}

#[test]
#[ignore = "slow; needs the test cluster, uv and the real package index"]
fn slow_accelerate_trains_together_with_and_without_torchrun() {
    let own_launcher = "accelerate launch --num_machines $PET_NNODES --num_processes $WORLD_SIZE \
        --machine_rank $NODE_RANK --main_process_ip $MASTER_ADDR --main_process_port $MASTER_PORT";
    trains_on_two_pods("accelerate", ACCELERATE, &[("python", 1), ("torchrun", 2), (own_launcher, 1)]);
}

#[test]
#[ignore = "needs the test cluster"]
fn mpi_computes_on_three_nodes_with_or_without_rank_zero() {
    let cluster = Project::example("mpi").on_cluster();
    cluster.run(&format!("run --set base={}", base("mpi"))).ok().says("sum 150 from 5 processes on 3 hosts");
    cluster
        .run(&format!("run --set slots=0 --set base={}", base("mpi")))
        .ok()
        .says("sum 100 from 4 processes on 2 hosts");
    assert_all_ended(&cluster);
}

#[test]
#[ignore = "needs the test cluster"]
fn an_mpi_image_without_sshd_is_named() {
    let cluster = script_job(
        json!({"framework": "mpi"}),
        json!({"replicas": 2, "overrides": [{"index": 0, "image": "{bases}/mpi:1"}]}),
        "true",
    );
    cluster.run("run").exits(1).says("rank 1 (rank-1)").says("| podwright: this image has no sshd");
}

#[test]
#[ignore = "needs root and the mpi layer of the test bases"]
fn mpi_runs_locally() {
    run_locally(&Project::example("mpi"), "mpi", "run --set base=unused")
        .ok()
        .says("sum 150 from 5 processes on 1 hosts");
}

#[track_caller]
fn assert_sums(output: Output, ranks: &[(&str, &str)]) -> Output {
    ranks.iter().fold(output.ok(), |output, (rank, sum)| output.says(&format!("[{rank}] sum {sum}\n")))
}

const TENSORFLOW_SUMS: [(&str, &str); 3] =
    [("mirrored/worker-0", "6"), ("mirrored/worker-2", "6"), ("served/chief-0", "10")];
const JAX_SUMS: [(&str, &str); 2] = [("sum/worker-0", "6"), ("sum/worker-2", "6")];

fn sums_on_three_nodes(name: &str, job: &str, sums: &[(&str, &str)]) {
    let cluster = Project::example(name).on_cluster();
    let summary = assert_sums(cluster.run(&format!("run --json --set base={}", base(name))), sums).summary();
    assert_eq!(summary.ranks(job, "node").iter().map(ToString::to_string).collect::<HashSet<_>>().len(), 3);
    assert_all_ended(&cluster);
}

#[test]
#[ignore = "slow; needs the test cluster"]
fn slow_tensorflow_sums_on_three_nodes() {
    sums_on_three_nodes("tensorflow", "mirrored", &TENSORFLOW_SUMS);
}

#[test]
#[ignore = "slow; needs the test cluster"]
fn slow_jax_sums_on_three_nodes() {
    sums_on_three_nodes("jax", "sum", &JAX_SUMS);
}

#[test]
#[ignore = "slow; needs root and the layers of the test bases"]
fn slow_tensorflow_and_jax_run_locally() {
    assert_sums(run_locally(&Project::example("tensorflow"), "tensorflow", "run"), &TENSORFLOW_SUMS);
    assert_sums(run_locally(&Project::example("jax"), "jax", "run"), &JAX_SUMS);
}

#[test]
#[ignore = "needs the test cluster, uv, the real package index and a model hub"]
fn slow_a_uv_workspace_fine_tunes_a_model_on_two_pods() {
    let mut project = Project::example("fine-tune");
    project.env.extend(std::env::vars().filter(|(name, _)| name.starts_with("HF_HUB_")));
    let cluster = project.on_cluster();
    let output = cluster.run(&format!("run --set base={}", base("torch"))).ok();
    let after = |rank: usize, start: &str| {
        let log = output.log(&format!("train/worker-{rank}"));
        log.iter().find_map(|line| line.strip_prefix(start)).expect(start).to_owned()
    };
    assert_eq!(after(1, "trainer 0.1.0, "), "process 1 of 2");
    let loss = |when: &str| after(0, &format!("held-out loss {when}: ")).parse::<f64>().unwrap();
    assert!(loss("after") < loss("before") / 2.0, "{} then {}", loss("before"), loss("after"));
    assert_eq!(after(0, "sum of the weights: "), after(1, "sum of the weights: "));
}
