//! A role's `passEnv`.

use podwright_registry_mock::Registry;

use crate::harness::Project;

const VALUE: &str = "s3cr3t-value";

/// It prints the value's length, so that no log holds the value.
fn project() -> Project {
    Project::new(
        "version: 1\nname: test\njobs:
  job:
    defaults: {image: scratch, passEnv: [TOKEN], command: 'echo ${#TOKEN}'}
    roles: [{name: passed}, {name: own, env: {TOKEN: abc}}]",
    )
}

#[test]
fn the_value_is_in_no_key_or_file_and_a_rerun_takes_its_callers() {
    let mut project = project();
    let output = project.set("TOKEN", VALUE).run("run --json -v").ok().never_says(VALUE);
    assert_eq!([output.log("job/passed-0"), output.log("job/own-0")], [["12"], ["3"]]);
    let found = project.tool("grep").args(["-r", VALUE]).arg(project.outside("home")).output().unwrap();
    assert_eq!((found.status.code(), &found.stdout[..]), (Some(1), &b""[..]));

    assert_eq!(project.set("TOKEN", "other").summary("run").results("launch"), ["cached"]);
    assert_eq!(project.run("rerun job").ok().log("job/passed-0"), ["5"]);
    project.replace("podwright.yaml", "[TOKEN]", "[TOKEN, HOME]");
    assert_eq!(project.summary("run").reason("launch:job"), "passed-0's passEnv changed, own-0's passEnv added");
}

#[test]
fn only_a_new_run_needs_the_variable() {
    let mut project = project();
    let complaint = "job job: `passEnv` names TOKEN, which is unset or empty here";
    project.run("run").exits(2).says(complaint);
    project.run("status").ok().says("there are no runs");
    project.run("plan").ok().says("`passEnv` names TOKEN");
    project.set("TOKEN", VALUE).run("run").ok();
    project.set("TOKEN", "").run("run").ok();
    project.run("rerun job").exits(2).says(complaint);
}

#[test]
fn render_names_a_secret_and_shows_no_value() {
    let mut project = project();
    let registry = Registry::start();
    project.set("PODWRIGHT_REGISTRY", format!("{}/test", registry.host()));
    let objects = project.set("TOKEN", VALUE).run("render --json").ok().never_says(VALUE).summary().0["objects"].take();
    let pods = objects.as_array().unwrap().iter().filter(|object| object["kind"] == "Pod");
    let variables = pods.flat_map(|pod| pod["spec"]["containers"][0]["env"].as_array().unwrap());
    let tokens: Vec<_> = variables.filter(|variable| variable["name"] == "TOKEN").collect();
    assert_eq!(tokens.len(), 2);
    assert_eq!(tokens[0]["valueFrom"]["secretKeyRef"]["key"], "TOKEN");
    assert_eq!(tokens[1]["value"], "abc");
}

#[test]
fn a_variable_cannot_be_both_given_and_passed() {
    let project = project();
    project.replace("podwright.yaml", "name: own,", "name: own, passEnv: [TOKEN],");
    project.run("validate").exits(2).says("TOKEN is in both `env` and `passEnv`");
}
