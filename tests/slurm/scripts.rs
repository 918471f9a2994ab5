//! The `slurm` keys and the batch script, which need no cluster.

use crate::harness::Project;

const WORKFLOW: &str = r#"
version: 1
name: script
slurm:
  root: ~/my runs
  runtime: none
  setup: [module load python]
  options: {partition: batch, account: lab}
jobs:
  train:
    timeout: 1h
    defaults: {image: scratch, command: [train]}
    roles:
      - name: learner
        replicas: 3
        resources: {cpu: 8, memory: 64Gi, gpu: 2}
        slurm: {constraint: "h100|a100", account: null}
        overrides: [{index: 0, node: gpu7, slurm: {--mail_type: END}}]
"#;

#[test]
fn render_prints_the_batch_script() {
    let script = Project::new(WORKFLOW).run("render --backend slurm").ok().stdout;
    let name = script.split("--job-name=").nth(1).unwrap().split('.').next().unwrap();
    insta::assert_snapshot!(script.replace(name, "NAME"));
}

#[test]
fn options_count_only_on_slurm() {
    let project = Project::new(&WORKFLOW.replace(", gpu: 2", "").replace("[train]", "[\"true\"]"));
    let scripts = |project: &Project| project.summary("render --backend slurm").0["scripts"].to_string();
    let name = |script: String| script.split("--job-name=").nth(1).unwrap().split('.').next().unwrap().to_owned();
    let before = name(scripts(&project));
    project.run("run").ok();
    project.replace("podwright.yaml", "partition: batch", "partition: other");
    assert_eq!(project.summary("run").results("launch"), ["cached"]);
    assert_ne!(name(scripts(&project)), before);
}

#[test]
fn a_faulty_key_is_refused_with_its_remedy() {
    for (old, new, expected) in [
        ("account: lab", "nodes: 2", "use `replicas` and `spread`"),
        ("account: lab", "A: lab", "write its long name"),
        ("account: lab", "comment: \"a\\n#SBATCH -N9\"", "one line of text"),
        ("root: ~/my runs", "root: $SCRATCH/runs", "variables are not expanded"),
        ("runtime: none", "host: login -p 2222", "~/.ssh/config"),
        ("runtime: none", "runtime: aptainer", "apptainer"),
    ] {
        Project::new(&WORKFLOW.replace(old, new)).run("validate").exits(2).says(expected);
    }
}
