//! `import`, from a manifest to a running job.

use std::fs::{self, File};
use std::path::Path;

use insta::assert_snapshot;

use crate::harness::{Project, shell, suite_setting};

const MANIFEST: &str = r#"
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: sum}
spec:
  runPolicy: {cleanPodPolicy: All}
  pytorchReplicaSpecs:
    Master:
      template: &template
        spec:
          containers:
            - name: pytorch
              image: acme/sum:1
              command: [python3, -c]
              args:
                - |
                  import torch, torch.distributed as dist

                  dist.init_process_group("gloo")
                  total = torch.tensor([dist.get_rank()])
                  dist.all_reduce(total)
                  print("sum", total.item())
                  dist.destroy_process_group()
              env:
                - {name: OMP_NUM_THREADS, value: "1"}
    Worker:
      replicas: 2
      template: *template
"#;

#[test]
fn the_workflow_is_short_and_goes_to_stdout_and_the_notes_to_stderr() {
    let project = Project::empty();
    let output = project.write("job.yaml", MANIFEST).run("import job.yaml").ok();
    assert_snapshot!(output.stdout, @r#"
    version: 1
    name: sum
    backend: kubernetes
    jobs:
      train:
        framework: torch
        defaults:
          image: acme/sum:1
          command:
            - python3
            - -c
            - |
              import torch, torch.distributed as dist

              dist.init_process_group("gloo")
              total = torch.tensor([dist.get_rank()])
              dist.all_reduce(total)
              print("sum", total.item())
              dist.destroy_process_group()
          env: {OMP_NUM_THREADS: "1", MASTER_PORT: "23456"}
        roles:
          - name: master
          - name: worker
            replicas: 2
    "#);
    assert!(output.stderr.contains("`cleanPodPolicy` does not carry over") && output.stderr.contains("job.yaml:6:"));
    let from_stdin = shell(project.command("import -").stdin(File::open(project.path("job.yaml")).unwrap()));
    assert_eq!(from_stdin, output.stdout.trim_end());
}

#[test]
#[ignore = "needs Kubeflow's examples"]
fn every_kubeflow_example_without_an_elastic_policy_converts_and_validates() {
    let (project, folder) = (Project::empty(), Path::new(&suite_setting("SHARED")).join("kubeflow-examples"));
    let mut converted = 0;
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().is_none_or(|extension| extension != "yaml") {
            continue;
        }
        let manifest = fs::read_to_string(&path).unwrap();
        let output = project.write("job.yaml", &manifest).run("import job.yaml");
        if manifest.contains("elasticPolicy") {
            output.exits(2).says("`elasticPolicy` cannot be imported");
            continue;
        }
        let workflow = output.ok().stdout;
        project.write("podwright.yaml", &workflow).run("validate").ok();
        assert!(workflow.lines().count() <= manifest.lines().count(), "{workflow}");
        for (_, image) in manifest.lines().filter_map(|line| line.split_once(" image: ")) {
            assert!(workflow.contains(image), "no {image} in {workflow}");
        }
        converted += 1;
    }
    assert!(converted >= 10, "{converted}");
}

#[test]
#[ignore = "needs the test cluster"]
fn an_imported_pytorch_job_with_only_its_image_changed_runs_on_the_cluster() {
    let project = Project::empty();
    let workflow = project.write("job.yaml", MANIFEST).run("import job.yaml").ok().stdout;
    let mut cluster = Project::new(&workflow.replace("acme/sum:1", "{bases}/torch:1")).on_cluster();
    // With no workspace there is nothing to push.
    cluster.project.env.remove("PODWRIGHT_REGISTRY");
    cluster.run("run").ok().says("[train/master-0] sum 3").says("[train/worker-1] sum 3");
}

#[test]
fn a_command_that_only_kubernetes_would_run_whole_is_never_cut_short_in_silence() {
    let project = Project::empty();
    let container = "{name: pytorch, image: scratch, command: [echo], args: ['$(NAME)']}";
    let replicas = format!("{{Master: {{template: {{spec: {{containers: [{container}]}}}}}}}}");
    let head = "apiVersion: kubeflow.org/v1\nkind: PyTorchJob\nmetadata: {name: demo}";
    project.write("job.yaml", format!("{head}\nspec: {{pytorchReplicaSpecs: {replicas}}}"));
    project.write("podwright.yaml", project.run("import job.yaml").ok().stdout);
    project.run("validate").ok().never_says("warning");
    for command in ["validate", "run", "run"] {
        project.run(&format!("{command} --backend local")).ok().says("runs without the words that `pod` gives");
    }
}
