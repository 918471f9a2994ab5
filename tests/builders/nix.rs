//! The Nix builder, with bare derivations, which build offline.

use podwright_registry_mock::Registry;

use crate::harness::{Project, suite_setting};
use crate::images::{Image, received};
use crate::plan::plan;
use crate::workspace::{Change, check_changes, printed, pushing_to, stand_in, touch, workflow};

/// `app` prints a file of `middle`, which alone refers to `bulk`. `scaffold` is needed only to build.
const PACKAGES: &str = r#"
{ system ? builtins.currentSystem }:
let make = name: script: derivation {
  inherit name system; builder = "/bin/sh"; args = [ "-ec" script ]; PATH = "/usr/bin:/bin";
};
in rec {
  bulk = make "bulk" "seq 100000 > $out";
  scaffold = make "scaffold" "touch $out";
  middle = make "middle" "mkdir $out; echo deep > $out/word; ln -s ${bulk} $out/bulk";
  app = make "app" ''
    mkdir -p $out/bin; cat ${scaffold}
    printf '#!/bin/sh\necho %s $(cat ${middle}/word)\n' "$(cat ${./text})${builtins.getEnv "MODE"}" > $out/bin/app
    chmod +x $out/bin/app
  '';
}"#;
const FLAKE: &str = r#"{
  outputs = { self }: {
    packages.x86_64-linux = import ./packages.nix { system = "x86_64-linux"; };
    packages.aarch64-linux = import ./packages.nix { system = "aarch64-linux"; };
  };
}"#;
const FILE: &str = "nix: {file: packages.nix, attr: app}";

fn project(settings: &str) -> Project {
    let project = Project::new(&workflow(settings, "[app]"));
    project.write("app/packages.nix", PACKAGES).write("app/flake.nix", FLAKE).write("app/text", "one");
    project
}

#[test]
#[ignore = "needs Nix and the test cluster"]
fn the_example_reads_its_closure_in_a_pod_on_a_base_without_nix() {
    let line = format!("run --set base={}/base/busybox:1", suite_setting("REGISTRY"));
    let output = Project::example("nix").on_cluster().run(&line).ok();
    assert_eq!(output.log("greet/greeter-0"), ["rank 0: hello from the closure"]);
}

#[test]
#[ignore = "needs Nix"]
fn a_file_and_a_flake_run_locally_and_follow_an_edit() {
    for settings in [FILE, "nix: {flake: '.#app'}"] {
        let project = project(settings);
        assert_eq!(printed(&project), "one deep");
        assert_eq!(printed(project.write("app/text", "two")), "two deep");
        assert!(!project.path("app/result").exists() && !project.path("app/flake.lock").exists());
    }
}

#[test]
#[ignore = "needs Nix"]
fn the_runtime_closure_ships_and_an_edit_uploads_none_of_it_again() {
    let registry = Registry::start();
    let project = pushing_to(&registry, project(FILE));
    let image = Image::pull(&registry, &project.summary("build").images("job")[0]);
    let mut closure: Vec<&str> = image.below("nix/store/").iter().map(|path| &path[33..]).collect();
    closure.sort_unstable();
    assert_eq!(closure, ["app/bin/app", "bulk", "middle/bulk", "middle/word"]);
    assert!(image.files.contains_key(&image.text("ws/app/bin/app")[1..]) && received(&registry) > 100_000);

    registry.clear_log();
    let edited = project.write("app/text", "two").summary("build");
    assert!(edited.uploaded() > 0 && received(&registry) < 10_000, "{}", received(&registry));
}

#[test]
#[ignore = "needs Nix"]
fn another_machine_takes_the_closure_from_the_registry() {
    let registry = Registry::start();
    let project = pushing_to(&registry, project(FILE));
    let first = project.summary("build");
    let mut other = project.on_another_machine();
    stand_in(&mut other, "nix-store", "exit 1");
    assert_eq!(other.summary("build").images("job"), first.images("job"));
    assert_eq!(other.summary("build").ran(), [""; 0]);
}

#[test]
#[ignore = "needs Nix"]
fn a_mistake_is_shown_in_the_users_own_file() {
    let project = project(FILE);
    project.replace("app/packages.nix", "${scaffold}", "${absent}");
    project.run("build").exits(1).says("undefined variable").says(&project.path("app/packages.nix").to_string_lossy());
    project.replace("app/packages.nix", "cat ${absent}", "echo no flour; false");
    project.run("build").exits(1).says("no flour").never_says("remote builder");
}

#[test]
#[ignore = "needs Nix"]
fn the_platform_chooses_the_system() {
    let project = project(FILE);
    project.write("podwright.yaml", project.read("podwright.yaml") + "        platform: linux/s390x\n");
    project.run("build").exits(1).says("s390x-linux").says("remote builder");
}

#[test]
#[ignore = "needs Nix"]
fn plan_knows_whether_the_derivation_changed() {
    let project = project(FILE);
    project.summary("run");
    assert_eq!(plan(&project, "").results("build"), ["cached"]);
    assert_eq!(plan(project.write("app/text", "planned"), "").reason("build:app"), "the derivation changed");
}

#[test]
#[ignore = "needs Nix"]
fn each_input_rebuilds_and_nothing_else_does() {
    const REASON: Option<&str> = Some("the derivation changed");
    let changes: &[Change] = &[
        ("a source", |p| _ = p.write("app/text", "two"), REASON),
        ("a dependency", |p| _ = p.replace("app/packages.nix", "echo deep", "echo deeper"), REASON),
        ("the toolchain", |p| _ = p.replace("app/packages.nix", "touch $out", "true > $out"), REASON),
        ("a variable", |p| _ = p.replace("podwright.yaml", "MODE: a", "MODE: b"), Some("variable MODE changed")),
        ("attr", |p| _ = p.replace("podwright.yaml", "attr: app", "attr: middle"), REASON),
        ("a comment", |p| _ = p.replace("app/packages.nix", "in rec {", "in rec { # packages"), None),
        ("a file that is not read", |p| _ = p.write("app/notes", ""), None),
        ("another variable", |p| _ = p.set("OTHER", "1"), None),
        ("an mtime", |p| touch(p, "app/text"), None),
    ];
    check_changes(&mut project(&format!("{FILE}, env: {{MODE: a}}")), "build", "build:app", changes);
}
