//! The script builder, and through it what all builders do alike.

use std::fs;

use podwright_registry_mock::Registry;

use crate::harness::Project;
use crate::images::Image;
use crate::workspace::{Change, check_changes, printed, pushing_to, stand_in, touch, workflow};

fn project(settings: &str, script: &str) -> Project {
    let settings = format!("script: {{command: [sh, make.sh], outputs: [dist]}}, {settings}");
    let project = Project::new(&workflow(&settings, "[cat, dist/made]"));
    project.write("app/make.sh", script);
    project
}

#[test]
fn only_the_outputs_ship_with_their_paths_even_if_ignored() {
    let registry = Registry::start();
    let script = "mkdir -p dist/deep dist/__pycache__; echo yes > dist/deep/made; touch scrap dist/__pycache__/a.pyc";
    let project = pushing_to(&registry, project("", script));
    project.write("app/.gitignore", "dist\n").write("app/dist/by-hand", "");
    let image = Image::pull(&registry, &project.summary("build").images("job")[0]);
    assert_eq!(image.below(""), ["ws/app/dist/deep/made"]);
    assert!(!project.path("app/scrap").exists() && !project.path("app/dist/deep").exists());
}

#[test]
#[ignore = "needs the test cluster"]
fn an_output_is_in_its_place_in_a_pod() {
    let project = project("dest: /opt/assets", "mkdir dist; echo made for $PODWRIGHT_PLATFORM > dist/made");
    project.replace("podwright.yaml", "scratch", "\"{bases}/busybox:1\"");
    project.replace("podwright.yaml", "dist/made", "/opt/assets/dist/made");
    assert!(printed(&project.on_cluster()).starts_with("made for linux/"));
}

#[test]
fn a_failure_shows_the_output_and_is_not_cached() {
    for (ending, error) in [("mkdir dist; exit 3", "exit status: 3"), ("true", "did not make its output dist")] {
        let mut project =
            project("passEnv: [COUNT]", &format!("echo >> \"$COUNT\"; echo out; echo no flour >&2; {ending}"));
        project.set("COUNT", project.outside("count").display());
        for _ in 0..2 {
            project.run("build").exits(1).says(error).says("no flour").says("\"app\"");
        }
        assert_eq!(fs::read_to_string(project.outside("count")).unwrap(), "\n\n");
    }
}

#[test]
fn an_earlier_builds_output_does_not_pass_for_a_new_one() {
    let registry = Registry::start();
    let project = pushing_to(&registry, project("", "mkdir -p dist; touch dist/old"));
    project.summary("build");
    project.write("app/make.sh", "mkdir -p dist; touch dist/new");
    assert_eq!(Image::pull(&registry, &project.summary("build").images("job")[0]).below("ws/app/"), ["dist/new"]);
    project.write("app/make.sh", "true").run("build").exits(1).says("did not make its output dist");
}

#[test]
fn a_file_that_was_built_by_hand_never_seems_newer_than_its_edited_source() {
    let script = "if [ source -nt middle ]; then cp source middle; fi; mkdir dist; cp middle dist/made";
    let project = project("", script);
    project.write("app/middle", "1").set_age("app/middle", 100);
    for version in ["2", "3", "4"] {
        project.write("app/source", version).set_age("app/source", 50);
        assert_eq!(printed(&project), version);
    }
}

#[test]
fn a_source_among_the_outputs_is_not_lost_in_silence() {
    let project = project("", "echo yes > dist/made");
    project.write("app/dist/made", "by hand").write("app/dist/model.py", "");
    project.run("run").exits(1).says("copy lacks what is in `outputs`");
    project.write("app/make.sh", "mkdir dist; echo yes > dist/made");
    for _ in 0..2 {
        project.run("run").ok().says("they do not ship: dist/model.py;");
    }
    project.write("app/.gitignore", "model.py").run("run").ok().never_says("warning");
    project.replace("podwright.yaml", "[dist]", "[.]").write("app/make.sh", "true");
    project.run("run").ok().never_says("warning");
    assert_eq!(printed(&project), "by hand");
}

#[test]
fn a_source_that_the_script_changed_is_restored_for_the_next_build() {
    let project = project("", "mkdir dist; echo more >> text; cp text dist/made");
    project.write("app/text", "one\n");
    assert_eq!(printed(&project), "one\nmore");
    assert_eq!(printed(project.write("app/other", "")), "one\nmore");
}

#[test]
fn a_builder_sees_only_what_is_in_its_key() {
    let script = "mkdir dist; { echo \"$SET,$PASSED,$OTHER,$https_proxy\"; ls; ls ..; } > dist/made";
    let mut project = project("env: {SET: a}, passEnv: [PASSED], inputs: [named], exclude: [notes]", script);
    project.write("named", "").write("unnamed", "").write("app/notes", "");
    project.set("PASSED", "b").set("OTHER", "c").set("https_proxy", "proxy.invalid");
    assert_eq!(printed(&project), "a,b,,proxy.invalid\ndist\nmake.sh\napp\nnamed");
}

#[test]
fn a_passed_credential_reaches_no_log() {
    let mut project = project("passEnv: [API_TOKEN]", "echo using $API_TOKEN; exit 1");
    project.set("API_TOKEN", "not-a-real-token");
    project.run("build --verbose").exits(1).says("using [hidden]").never_says("not-a-real-token");
}

#[test]
fn each_input_rebuilds_and_nothing_else_does() {
    let mut project = project("env: {MODE: a}, passEnv: [PASSED], inputs: [data], exclude: [notes]", "mkdir dist");
    project.write("data/table", "1").replace("podwright.yaml", "outputs:", "tools: [maker], outputs:");
    stand_in(&mut project, "maker", "echo 1");
    let changes: &[Change] = &[
        ("a source", |p| _ = p.write("app/make.sh", "mkdir -p dist/a"), Some("make.sh changed")),
        ("an input", |p| _ = p.write("data/table", "2"), Some("../data/table changed")),
        ("env", |p| _ = p.replace("podwright.yaml", "MODE: a", "MODE: b"), Some("variable MODE changed")),
        ("passEnv", |p| _ = p.set("PASSED", ""), Some("variable PASSED added")),
        ("the command", |p| _ = p.replace("podwright.yaml", "[sh,", "[sh, -e,"), Some("the command changed")),
        ("outputs", |p| _ = p.replace("podwright.yaml", "[dist]", "[dist/a]"), Some("the outputs changed")),
        ("a tool", |p| stand_in(p, "maker", "echo 2"), Some("the program maker changed")),
        ("another variable", |p| _ = p.set("OTHER", "1"), None),
        ("a proxy", |p| _ = p.set("no_proxy", "localhost"), None),
        ("an excluded file", |p| _ = p.write("app/notes", "1"), None),
        ("an mtime", |p| touch(p, "app/make.sh"), None),
        ("the rank's command", |p| _ = p.replace("podwright.yaml", "[cat,", "[ls,"), None),
    ];
    check_changes(&mut project, "build", "build:app", changes);
}

#[test]
fn a_missing_tool_is_named_with_the_way_to_install_it() {
    let cases = [
        ("cargo: {}", "rustup.rs"),
        ("nix: {}", "nixos.org/download"),
        ("nix: {flake: .}", "nixos.org/download"),
        ("python: {}", "pip install uv"),
        ("script: {command: [maker], outputs: [dist]}", "package manager"),
        ("script: {command: [/bin/sh], tools: [maker], outputs: [dist]}", "package manager"),
    ];
    for (builder, remedy) in cases {
        let mut project = Project::new(&workflow(builder, "[app]"));
        project.cargo_program("app", "").write("app/default.nix", "").write("app/flake.nix", "");
        project.write("app/requirements.txt", "");
        stand_in(&mut project, "python3", "echo 3.11");
        project.set("PATH", project.outside("tools").display());
        project.run("run").exits(1).says("which is not installed").says(remedy);
    }
}
