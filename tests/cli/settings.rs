//! Where a setting comes from: a flag, then its variable, then the file.

use podwright_registry_mock::Registry;

use crate::harness::Project;
use crate::running;

#[test]
fn a_param_comes_from_the_flag_then_the_variable_then_the_file() {
    let mut project = running("echo ${{ params.word }}");
    assert_eq!(project.run("run").ok().log("j/x-0"), ["file"]);
    project.set("PODWRIGHT_SET", "word=variable");
    assert_eq!(project.run("run").ok().log("j/x-0"), ["variable"]);
    assert_eq!(project.run("run --set word=early --set word=flag").ok().log("j/x-0"), ["flag"]);
}

#[test]
fn set_keeps_its_value_as_typed() {
    let project = running("echo '<${{ params.word }}>'");
    for (typed, value) in
        [("word=007", "007"), ("word=a=b, c", "a=b, c"), ("word=", ""), ("\u{feff}word=3.10\r", "3.10")]
    {
        let printed = crate::harness::shell(project.command("run -q --set").arg(typed));
        assert_eq!(printed, format!("[j/x-0] <{value}>"));
    }
}

#[test]
fn the_registry_comes_from_the_flag_then_the_variable_then_the_file() {
    let (registry, mut project) = (Registry::start(), running("true"));
    let host = registry.host();
    project.replace("podwright.yaml", "name: w\n", &format!("name: w\nregistry: {host}/file\n"));
    // CI systems set a variable that has no value to the empty text.
    project.set("PODWRIGHT_REGISTRY", "").run("build").ok().says(&format!("{host}/file@sha256:"));
    project.set("PODWRIGHT_REGISTRY", format!("{host}/variable")).run("build").ok().says("/variable@sha256:");
    project.run(&format!("build --registry {host}/flag")).ok().says("/flag@sha256:");
}

#[test]
fn the_backend_comes_from_the_flag_then_the_variable_then_the_file() {
    let mut project = running("echo ${{ output }}");
    project.replace("podwright.yaml", "name: w\n", "name: w\nbackend: kubernetes\n");
    project.run("validate").exits(2).says("needs `storage`");
    project.set("PODWRIGHT_BACKEND", "local").run("validate").ok();
    project.run("validate --backend kubernetes").exits(2).says("needs `storage`");
    project.set("PODWRIGHT_BACKEND", "locl").run("validate").exits(2).says("did you mean `local`?");
}

#[test]
fn the_cache_folder_comes_from_the_flag_then_the_variables() {
    let mut project = running("true");
    let [xdg, variable, flag] = ["xdg", "variable", "flag"].map(|name| project.outside(name));
    project.set("XDG_CACHE_HOME", xdg.display()).run("build").ok();
    project.set("PODWRIGHT_CACHE_DIR", variable.display()).run(&format!("build --cache-dir {}", flag.display())).ok();
    assert!(xdg.join("podwright").exists() && flag.exists() && !variable.exists() && !project.cache().exists());
    project.run("build").ok();
    assert!(variable.exists());
}

#[test]
fn the_file_is_found_under_its_other_names_and_its_paths_are_relative_to_it() {
    let mut project = running("cat note");
    std::fs::rename(project.path("podwright.yaml"), project.path("podwright.yml")).unwrap();
    project.run("validate").ok().says("podwright.yml is valid");
    project.write("sub/other.yaml", project.read("podwright.yml")).write("sub/code/note", "two\n");
    assert_eq!(project.set("PODWRIGHT_FILE", "sub/other.yaml").run("run").ok().log("j/x-0"), ["two"]);
    assert_eq!(project.run("run -f .").ok().log("j/x-0"), ["one"]);
}

/// The kubeconfig has no context, so the error shows which one was asked for, and no cluster is contacted.
fn project_for_a_cluster(settings: &str) -> Project {
    let mut project = running("true");
    project.replace("podwright.yaml", "params: {word: file}", &format!("params: {{word: null}}\n{settings}"));
    project.write("../kubeconfig", "apiVersion: v1\nkind: Config\n");
    let kubeconfig = project.outside("kubeconfig");
    project.set("KUBECONFIG", kubeconfig.display());
    project
}

#[test]
fn commands_about_runs_take_the_backend_from_a_file_that_cannot_be_launched() {
    let project = project_for_a_cluster("backend: kubernetes\nkubernetes: {context: in-the-file}");
    project.replace("podwright.yaml", "path: code", "path: deleted").replace("podwright.yaml", "roles", "rolez");
    for line in ["status", "status r", "logs r", "wait r", "cancel r", "rerun r", "gc", "status --set other=1"] {
        let output = project.run(line).says("in-the-file").never_says("on this machine");
        assert_ne!(output.code, 0, "{line}");
    }
}

#[test]
fn a_param_that_says_where_the_runs_are_must_be_set() {
    let project = project_for_a_cluster("backend: kubernetes\nkubernetes: {context: '${{ params.word }}'}");
    project.run("status").exits(2).says("podwright.yaml:5").says("--set word=VALUE").says("--context");
    project.run("status --set word=from-param").says("from-param").never_says("no effect");
    project.run("status --context from-flag").says("from-flag");
    project.run("status --backend local").ok().says("there are no runs");
}

#[test]
fn a_file_that_is_not_yaml_gets_a_warning_from_commands_about_runs() {
    Project::new("backend: [").run("status").ok().says("are not used").says("podwright.yaml:");
}

#[test]
fn a_flag_that_the_command_does_not_use_gets_a_warning() {
    let mut project = running("echo ${{ params.word }}");
    let run = project.summary("run").run("j");
    let output = project.run(&format!("rerun {run} --set word=new")).ok().says("warning: --set word has no effect");
    assert_eq!(output.log("j/x-0"), ["file"]);
    for (line, flag) in [
        ("status --registry example.com/a", "--registry"),
        (&format!("logs {run} --cache-dir other"), "--cache-dir"),
        ("build --backend kubernetes", "--backend"),
        ("validate --context c", "--context"),
        ("run -n team", "--namespace"),
        ("schema -f other.yaml", "--file"),
    ] {
        project.run(line).ok().says(&format!("warning: {flag} has no effect"));
    }
    project.run("run -f . --set word=a --backend local --cache-dir ../cache").ok().never_says("warning");
    project.set("PODWRIGHT_SET", "word=a").set("PODWRIGHT_NAMESPACE", "team");
    project.run("status").ok().never_says("warning");
}

#[test]
#[ignore = "needs the test cluster"]
fn a_cluster_run_is_found_and_cancelled_without_its_required_param() {
    let project = Project::new(
        "version: 1
name: w
backend: kubernetes
kubernetes: {namespace: NAMESPACE}
params: {lr: null}
jobs: {j: {roles: [{name: x, image: '{bases}/debian:1', command: 'echo ${{ params.lr }}; exec sleep 600'}]}}
",
    );
    let mut cluster = project.on_cluster();
    cluster.project.env.retain(|name, _| name != "PODWRIGHT_BACKEND" && name != "PODWRIGHT_NAMESPACE");
    cluster.replace("podwright.yaml", "NAMESPACE", &cluster.namespace);
    let mut launcher = cluster.spawn("run --set lr=0.25");
    launcher.wait_for("] 0.25");

    let run = cluster.summary("status").0["runs"][0]["run"].as_str().unwrap().to_owned();
    assert_eq!(cluster.summary(&format!("cancel {run}")).0["status"], "cancelled");
    launcher.finish().exits(1).says("cancelled");
}
