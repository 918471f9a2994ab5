//! `graph`, `schema`, `completions` and `--help`.

use std::path::Path;

use insta::assert_snapshot;
use serde_json::Value;

use crate::harness::{Project, REPOSITORY, shell};
use crate::running;

/// Job `j` has run, and `k`, which needs it, has not.
fn half_run() -> Project {
    let project = running("true");
    let second = "  k: {needs: j, roles: [{name: x, image: scratch, workspaces: code, command: 'true'}]}\n";
    project.write("podwright.yaml", project.read("podwright.yaml") + second).run("run j").ok();
    project
}

pub(super) fn command_names() -> Vec<String> {
    let help = Project::empty().run("--help").ok().stdout;
    let listed = help.split("Commands:\n").nth(1).unwrap().lines().take_while(|line| !line.starts_with("  help"));
    listed.filter_map(|line| line[2..].split(' ').next().filter(|name| !name.is_empty())).map(str::to_owned).collect()
}

#[test]
fn the_graph_marks_what_is_cached_in_each_format() {
    let project = half_run();
    assert_snapshot!(project.run("graph").ok().stdout, @r"
    launch:k [will run]
    ├─ build:code [cached]
    └─ launch:j [cached]
       └─ build:code [cached]
    ");
    assert_snapshot!(project.run("graph --format dot").ok().stdout, @r#"
    digraph podwright {
      rankdir=LR
      node [shape=box]
      s0 [label="build:code\ncached", style=dashed]
      s1 [label="launch:j\ncached", style=dashed]
      s2 [label="launch:k\nwill run", style=bold]
      s0 -> s1
      s0 -> s2
      s1 -> s2
    }
    "#);
    assert_snapshot!(project.run("graph --format mermaid").ok().stdout, @r#"
    flowchart LR
      classDef cached stroke-dasharray: 4 4
      s0["build:code<br>cached"]:::cached
      s1["launch:j<br>cached"]:::cached
      s2["launch:k<br>will run"]
      s0 --> s1
      s0 --> s2
      s1 --> s2
    "#);
}

#[test]
fn the_graph_of_a_long_chain_grows_with_its_length() {
    const JOBS: usize = 2_000;
    let mut workflow = "version: 1\nname: w\njobs:\n".to_owned();
    for n in 0..JOBS {
        let needs = if n == 0 { String::new() } else { format!("j{}", n - 1) };
        workflow += &format!("  j{n}: {{needs: [{needs}], roles: [{{name: x, image: scratch, command: c}}]}}\n");
    }
    let graph = Project::new(&workflow).run("graph").ok().stdout;
    assert!(graph.lines().all(|line| line.chars().count() < 120));
    let mut names: Vec<&str> = graph.split_whitespace().filter(|word| word.starts_with("launch:")).collect();
    assert_eq!(names.len(), JOBS + graph.matches("(continued below)").count());
    names.dedup();
    assert!(names.into_iter().eq((0..JOBS).rev().map(|n| format!("launch:j{n}"))));
}

/// Every key that the schema knows, with what it says of it.
pub(super) fn schema_keys() -> Vec<(String, Value)> {
    let mut unread = vec![serde_json::from_str::<Value>(&Project::empty().run("schema").ok().stdout).unwrap()];
    let mut keys = Vec::new();
    while let Some(schema) = unread.pop() {
        let properties = schema["properties"].as_object().cloned().unwrap_or_default();
        let inner = [&schema["items"], &schema["additionalProperties"]].into_iter().filter(|inner| inner.is_object());
        unread.extend(inner.chain(properties.values()).cloned());
        keys.extend(properties);
    }
    keys
}

#[test]
fn the_schema_describes_every_key() {
    let keys = schema_keys();
    assert!(["overrides", "index", "bins"].iter().all(|name| keys.iter().any(|(key, _)| key == name)));
    for (key, schema) in keys {
        assert!(schema["description"].as_str().is_some_and(|text| text.ends_with('.')), "{key}");
    }
}

#[test]
#[ignore = "needs Python's jsonschema and PyYAML"]
fn a_schema_validator_takes_every_example_and_refuses_a_misspelt_key() {
    const CHECK: &str = "
import json, sys, jsonschema, yaml
schema = json.load(open('schema.json'))
jsonschema.Draft7Validator.check_schema(schema)
for path in sys.argv[1:]:
    print(jsonschema.Draft7Validator(schema).is_valid(yaml.safe_load(open(path))))
";
    let project = running("true");
    project.write("schema.json", project.run("schema").ok().stdout).replace("podwright.yaml", "image", "imgae");
    let check = |path: &Path| shell(project.tool("python3").args(["-c", CHECK]).arg(path));
    assert_eq!(check(&project.path("podwright.yaml")), "False");
    let examples = Path::new(REPOSITORY).join("workflows").read_dir().unwrap();
    for path in examples.map(|entry| entry.unwrap().path().join("podwright.yaml")).filter(|path| path.exists()) {
        assert_eq!(check(&path), "True", "{}", path.display());
    }
}

#[test]
fn completions_know_the_commands_and_flags() {
    for shell in ["bash", "zsh", "fish"] {
        Project::empty().run(&format!("completions {shell}")).ok().says("render").says("oci-layout");
    }
}

#[test]
fn every_commands_help_has_an_example_of_it() {
    let (project, names) = (Project::empty(), command_names());
    assert_eq!((names[0].as_str(), names.len()), ("run", 22));
    for name in names {
        let help = project.run(&format!("{name} --help")).ok().stdout;
        assert!(help.split("Example").nth(1).is_some_and(|text| text.contains(&format!("podwright {name}"))), "{help}");
    }
}
