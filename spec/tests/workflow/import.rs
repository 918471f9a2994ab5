//! Kubeflow's jobs, converted and read back.

use podwright_spec::{Framework, Job, Restarts, import_kubeflow};
use serde_json::json;

use crate::{command, env, read, shape, source};

fn manifest(kind: &str, key: &str, more: &str, replicas: &[String]) -> String {
    let head = format!("apiVersion: kubeflow.org/v1\nkind: {kind}\nmetadata: {{name: demo}}\n");
    format!("{head}spec:\n  {more}\n  {key}ReplicaSpecs:\n{}", replicas.concat())
}

fn replica(name: &str, count: u32, container: &str, pod: &str) -> String {
    format!("    {name}: {{replicas: {count}, template: {{spec: {{containers: [{{{container}}}], {pod}}}}}}}\n")
}

fn torch(container: &str, pod: &str) -> String {
    manifest("PyTorchJob", "pytorch", "", &[replica("Master", 1, &format!("image: i, {container}"), pod)])
}

/// The job, and the notes.
#[track_caller]
fn convert(manifest: &str) -> (Job, String) {
    let imported = import_kubeflow(&source(manifest).unwrap()).unwrap_or_else(|problems| panic!("{problems}"));
    (read(&imported.workflow).jobs.remove(0), imported.notes.to_string())
}

fn names(job: &Job) -> Vec<String> {
    job.ranks.iter().map(|rank| format!("{}-{}", rank.role, rank.index)).collect()
}

#[test]
fn variables_resources_volumes_and_placement_carry_over() {
    let (job, notes) = convert(&torch(
        "command: [python], args: [a.py], env: [{name: A, value: '007'}], envFrom: [{secretRef: {name: s}}], \
         resources: {limits: {nvidia.com/gpu: 1, cpu: 4}, requests: {cpu: 2}}, \
         volumeMounts: [{name: v, mountPath: /data, readOnly: true}]",
        "volumes: [{name: v, nfs: {server: h, path: /}}], nodeName: n1, nodeSelector: {zone: a}, \
         tolerations: [{key: k}], runtimeClassName: nvidia",
    ));
    let settings = &shape(&job, 0).settings;
    assert_eq!(
        (command(settings), env(settings)),
        (vec!["python".into(), "a.py".into()], vec!["A=007".into(), "MASTER_PORT=23456".into()])
    );
    assert_eq!(json!(settings.resources), json!({"nvidia.com/gpu": "1"}));
    assert_eq!(
        settings.volumes,
        [json!({"nfs": {"server": "h", "path": "/"}, "mountPath": "/data", "readOnly": true})]
    );
    assert_eq!(
        json!([job.ranks[0].node, settings.node_selector, settings.tolerations, settings.secrets]),
        json!(["n1", {"zone": "a"}, [{"key": "k"}], ["s"]])
    );
    let main = json!({"name": "main", "resources": {"limits": {"cpu": "4"}, "requests": {"cpu": "2"}}});
    assert_eq!(settings.pod, [json!({"spec": {"runtimeClassName": "nvidia", "containers": [main]}})]);
    assert_eq!(notes, "");
}

#[test]
fn any_text_in_a_command_reads_back_the_same() {
    let scripts = ["a\n\n  b # c\n", "a\nb", " a\nb", "a \nb\n", "a\n\n", "\n", "a\r\nb", "a\n\tb\n---\n"];
    for text in ["", "null", "~", "-", "1.0", "a: b", "[x]", "'\"", "é", "*a", "${{ rank }}"].iter().chain(&scripts) {
        let quoted = json!(text);
        let (job, _) = convert(&torch(&format!("command: [sh, {quoted}], env: [{{name: A, value: {quoted}}}]"), ""));
        assert_eq!(command(&shape(&job, 0).settings), ["sh", text]);
        assert_eq!(env(&shape(&job, 0).settings)[0], format!("A={text}"));
    }
}

#[test]
fn what_kubernetes_expands_or_passes_to_the_entrypoint_stays_in_the_pod() {
    for (container, words) in [("command: [p], args: ['$(RANK)']", 1), ("args: ['$(RANK)']", 0)] {
        let (job, _) = convert(&torch(container, ""));
        let settings = &shape(&job, 0).settings;
        assert_eq!(command(settings).len(), words);
        assert_eq!(settings.pod[0]["spec"]["containers"], json!([{"name": "main", "args": ["$(RANK)"]}]));
    }
}

#[test]
fn a_worker_written_twice_becomes_two_roles_after_the_master() {
    let replicas = [
        replica("Worker", 2, "image: a", ""),
        replica("Worker", 1, "image: b", ""),
        replica("Master", 1, "image: a", ""),
    ];
    let (job, _) = convert(&manifest("PyTorchJob", "pytorch", "nprocPerNode: '4'", &replicas));
    assert_eq!(names(&job), ["master-0", "worker-0", "worker-1", "worker-2-0"]);
    assert_eq!([0, 1, 2, 3].map(|rank| shape(&job, rank).image.base.to_string()), ["a", "a", "a", "b"]);
    assert_eq!((job.policy.framework, shape(&job, 3).settings.processes), (Framework::Torch, 4));
}

#[test]
fn tensorflow_keeps_its_task_types_and_its_servers_become_helpers() {
    let replicas = [("PS", "a"), ("Master", "a"), ("Worker", "a"), ("Worker", "b")]
        .map(|(name, image)| replica(name, 1, &format!("image: {image}"), ""));
    let (job, notes) = convert(&manifest("TFJob", "tf", "", &replicas));
    assert_eq!(names(&job), ["chief-0", "worker-0", "worker-1", "ps-0"]);
    assert_eq!((job.ranks[3].helper, &*shape(&job, 2).image.base.to_string()), (true, "b"));
    assert!(notes.contains("the second `worker` became an override"), "{notes}");
}

#[test]
fn an_mpi_launcher_only_launches_and_the_workers_sshd_is_left_to_podwright() {
    for launcher in ["command: [mpirun], args: [./pi]", "args: [mpirun, ./pi]"] {
        let worker = replica("Worker", 2, "image: i, args: [/usr/sbin/sshd, -De]", "");
        let replicas = [worker, replica("Launcher", 1, &format!("image: i, {launcher}"), "")];
        let (job, notes) = convert(&manifest("MPIJob", "mpi", "slotsPerWorker: 4", &replicas));
        assert_eq!(command(&shape(&job, 0).settings), ["mpirun", "./pi"]);
        assert_eq!([0, 1].map(|rank| shape(&job, rank).settings.processes), [0, 4]);
        assert!(shape(&job, 1).settings.command.is_none() && shape(&job, 1).settings.pod.is_empty());
        assert_eq!(notes.contains("entrypoint does not run"), launcher.starts_with("args"), "{notes}");
    }
}

#[test]
fn a_jax_script_keeps_the_variables_that_it_reads() {
    let (job, _) = convert(&manifest("JAXJob", "jax", "", &[replica("Worker", 2, "image: i", "")]));
    assert_eq!(
        env(&shape(&job, 1).settings),
        ["COORDINATOR_ADDRESS=<Leader>", "COORDINATOR_PORT=6666", "NUM_PROCESSES=<Size>", "PROCESS_ID=<Rank>"]
    );
}

#[test]
fn the_run_policy_is_read_in_its_old_place_and_its_new_one() {
    for policy in
        ["runPolicy: {backoffLimit: 5, activeDeadlineSeconds: 90}", "backoffLimit: 5\n  activeDeadlineSeconds: 90"]
    {
        let (job, notes) = convert(&manifest("TFJob", "tf", policy, &[replica("Worker", 1, "image: i", "")]));
        assert!(matches!(job.policy.restarts, Restarts::ByKind { failures: 5, disruptions: 10, .. }));
        assert_eq!((job.policy.timeout_seconds, &*notes), (Some(90), ""));
    }
}

#[test]
fn what_does_not_carry_over_is_named() {
    let more = "runPolicy: {suspend: true, schedulingPolicy: {queue: q}}\n  novelty: 1";
    let replicas = [replica("Master", 1, "image: i", "volumes: [{name: unused, emptyDir: {}}]")];
    let text = manifest("PyTorchJob", "pytorch", more, &replicas).replace("name: demo", "name: demo, labels: {a: b}");
    let (_, notes) = convert(&format!("kind: ConfigMap\n---\n{text}"));
    for name in ["ConfigMap", "`labels`", "`suspend`", "`schedulingPolicy`", "`novelty`", "not mounted"] {
        assert!(notes.contains(name), "no {name} in {notes}");
    }
}

#[test]
fn what_cannot_be_converted_is_refused_with_the_reason() {
    let elastic = manifest("PyTorchJob", "pytorch", "elasticPolicy: {maxReplicas: 2}", &[]);
    for (text, expected) in [(&*elastic, "`elasticPolicy` cannot be imported"), ("kind: Pod", "holds no Kubeflow job")]
    {
        let refusal = import_kubeflow(&source(text).unwrap()).err().unwrap().to_string();
        assert!(refusal.contains(expected), "{refusal}");
    }
}

fn pytorch_job(more: &str, container: &str) -> String {
    let replicas = ["Master", "Worker"].map(|name| replica(name, 1, &format!("image: i, {container}"), ""));
    manifest("PyTorchJob", "pytorch", more, &replicas)
}

#[test]
fn torchrun_keeps_counting_its_own_processes_also_from_a_script() {
    for (more, count) in [("", "auto"), ("nprocPerNode: gpu", "gpu")] {
        let (job, notes) =
            convert(&pytorch_job(more, "command: [bash, go.sh], resources: {limits: {nvidia.com/gpu: 8}}"));
        let settings = &shape(&job, 1).settings;
        assert_eq!(env(settings), ["MASTER_PORT=23456".to_owned(), format!("PET_NPROC_PER_NODE={count}")]);
        assert_eq!((settings.processes, &*notes), (1, ""));
    }
}

#[test]
fn the_masters_named_port_is_kept_and_what_the_operator_overwrote_stays_overwritten() {
    let container = "command: [torchrun], ports: [{name: pytorchjob-port, containerPort: 777}], \
                     env: [{name: MASTER_PORT, value: '1'}, {name: MASTER_ADDR, value: demo-master-0}]";
    let (job, notes) = convert(&pytorch_job("nprocPerNode: '2'", container));
    assert_eq!(env(&shape(&job, 1).settings), ["MASTER_PORT=777", "RANK=<Rank>"]);
    assert!(notes.contains("this MASTER_ADDR is left out") && !notes.contains("host names"), "{notes}");
}

#[test]
fn what_a_program_would_see_differently_is_named() {
    let tensorflow = |names: &[&str], container: &str| {
        let replicas: Vec<String> = names.iter().map(|name| replica(name, 1, container, "")).collect();
        manifest("TFJob", "tf", "", &replicas)
    };
    let mpi = |command: &str| {
        let replicas = [
            replica("Launcher", 1, &format!("image: i, command: {command}"), ""),
            replica("Worker", 1, "image: i", ""),
        ];
        manifest("MPIJob", "mpi", "", &replicas)
    };
    for (text, expected) in [
        (pytorch_job("", "command: [torchrun, '--rdzv_endpoint=demo-worker-0:1']"), "host names do not carry over"),
        (pytorch_job("nprocPerNode: '8'", "command: [python, a.py]"), "LOCAL_RANK"),
        (pytorch_job("", "command: [python, a.py], resources: {limits: {nvidia.com/gpu: 2}}"), "LOCAL_RANK"),
        (tensorflow(&["Master", "Worker"], "image: i"), "calls this task `chief`"),
        (tensorflow(&["Worker", "Evaluator"], "image: i"), "leaves out the evaluator"),
        (tensorflow(&["Chief", "Worker", "PS"], "image: i"), "not with the chief"),
        (tensorflow(&["Chief", "Worker"], "image: i, ports: [{name: tfjob-port, containerPort: 9}]"), "port 2222"),
        (mpi("[deepspeed, -H, /etc/mpi/hostfile]"), "/etc/mpi do not carry over"),
        (mpi("[sh, -c, 'echo $K_MPI_JOB_ROLE']"), "K_MPI_JOB_ROLE is not set"),
    ] {
        let (_, notes) = convert(&text);
        assert!(notes.contains(expected), "no {expected:?} in {notes}");
    }
}

#[test]
fn a_tensorflow_job_of_one_pod_gets_no_tf_config() {
    for (count, framework) in [(1, Framework::None), (2, Framework::Tensorflow)] {
        let (job, _) = convert(&manifest("TFJob", "tf", "", &[replica("Worker", count, "image: i", "")]));
        assert_eq!(job.policy.framework, framework);
    }
}

#[test]
fn an_mpich_launcher_still_passes_its_variables_on_and_sees_no_gpu() {
    let replicas = [replica("Launcher", 1, "image: i, command: [mpirun]", ""), replica("Worker", 1, "image: i", "")];
    let (job, _) = convert(&manifest("MPIJob", "mpi", "mpiImplementation: MPICH", &replicas));
    assert_eq!(env(&shape(&job, 0).settings), ["HYDRA_ENV=all", "NVIDIA_VISIBLE_DEVICES="]);
    assert!(shape(&job, 1).settings.env.is_empty());
}

#[test]
fn priority_classes_and_grace_periods_become_the_jobs() {
    let with_pods = |more: &str, master: &str, worker: &str| {
        let replicas = [replica("Master", 1, "image: i", master), replica("Worker", 1, "image: i", worker)];
        convert(&manifest("PyTorchJob", "pytorch", more, &replicas))
    };
    let (job, _) =
        with_pods("", "priorityClassName: low, terminationGracePeriodSeconds: 120", "priorityClassName: low");
    assert_eq!((job.policy.priority_class.as_deref(), job.policy.stop_grace_seconds), (Some("low"), 120));
    assert!(shape(&job, 0).settings.pod.is_empty());

    let (job, _) = with_pods("", "priorityClassName: high, terminationGracePeriodSeconds: 0", "priorityClassName: low");
    assert_eq!((&job.policy.priority_class, job.policy.stop_grace_seconds), (&None, 30));
    assert_eq!(shape(&job, 1).settings.pod, [json!({"spec": {"priorityClassName": "low"}})]);

    let (job, notes) = with_pods("runPolicy: {schedulingPolicy: {priorityClass: mid}}", "", "");
    assert_eq!((job.policy.priority_class.as_deref(), &*notes), (Some("mid"), ""));
}

#[test]
fn references_to_the_containers_name_and_to_the_operators_labels_are_noted() {
    let from = |source: &str| format!("name: pytorch, env: [{{name: A, valueFrom: {source}}}]");
    let selector = "{labelSelector: {matchLabels: {training.kubeflow.org/job-name: demo}}}";
    let affinity =
        format!("affinity: {{podAntiAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: [{selector}]}}}}");
    let annotated = |annotation: &str| {
        torch("name: pytorch", "")
            .replace("template: {", &format!("template: {{metadata: {{annotations: {{{annotation}}}}}, "))
    };
    for (manifest, expected) in [
        (torch(&from("{resourceFieldRef: {containerName: pytorch}}"), ""), "now named `main`"),
        (annotated("kubectl.kubernetes.io/default-container: pytorch"), "now named `main`"),
        (annotated("container.apparmor.security.beta.kubernetes.io/pytorch: unconfined"), "now named `main`"),
        (
            torch(&from("{fieldRef: {fieldPath: \"metadata.labels['training.kubeflow.org/replica-index']\"}}"), ""),
            "label",
        ),
        (torch("name: pytorch", &affinity), "do not get this label"),
        (torch("name: pytorch}, {name: main, image: other", ""), "give it another name"),
    ] {
        let notes = convert(&manifest).1;
        assert!(notes.contains(expected), "no {expected:?} in {notes:?} for {manifest}");
    }
    assert_eq!(convert(&annotated("team: pytorch")).1, "");
}
