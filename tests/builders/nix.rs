//! The Nix builder, with bare derivations, which build offline.

use podwright_registry_mock::Registry;

use crate::harness::{Project, shell, suite_setting};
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
pub(crate) const FILE: &str = "nix: {file: packages.nix, attr: app}";

pub(crate) fn project(settings: &str) -> Project {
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

/// As in nixpkgs, the program is in the output `bin`, and `dev` is not installed.
const SPLIT: &str = r#"
{ system ? builtins.currentSystem }:
let
  script = "mkdir -p $out/share $bin/bin $dev/include; printf '#!/bin/sh\necho split' > $bin/bin/app; chmod +x $bin/bin/app";
  plain = derivation {
    inherit system; name = "split"; outputs = [ "out" "bin" "dev" ];
    builder = "/bin/sh"; args = [ "-ec" script ]; PATH = "/usr/bin:/bin";
  };
  meta.outputsToInstall = [ "bin" ];
in { app = plain // { inherit meta; dev = plain.dev // { inherit meta; outputSpecified = true; }; }; }"#;

fn links_in_dest(registry: &Registry, project: &Project) -> String {
    Image::pull(registry, &project.summary("build").images("job")[0]).below("ws/app/").join(" ")
}

#[test]
#[ignore = "needs Nix"]
fn the_outputs_to_install_ship_unless_one_output_is_named() {
    let registry = Registry::start();
    for (settings, links) in [
        (FILE, "bin/app share"),
        ("nix: {file: packages.nix}", "bin/app share"),
        ("nix: {flake: '.#app'}", "bin/app share"),
        ("nix: {file: packages.nix, attr: app.dev}", "include"),
        ("nix: {flake: '.#app.dev'}", "include"),
    ] {
        let project = pushing_to(&registry, project(settings));
        assert_eq!(links_in_dest(&registry, project.write("app/packages.nix", SPLIT)), links, "{settings}");
    }
    assert_eq!(printed(project(FILE).write("app/packages.nix", SPLIT)), "split");
}

#[test]
#[ignore = "needs Nix"]
fn a_files_derivations_are_found_in_functions_lists_and_sets() {
    let registry = Registry::start();
    let nested = "{ ... }: let p = import ./packages.nix { }; in \
        { \"v1.2\" = [ p.middle p.app ]; text = \"\"; inner = { recurseForDerivations = true; inherit (p) app; }; }";
    for (attr, links) in
        [("", "bin/app"), (", attr: '\"v1.2\"'", "bin/app bulk word"), (", attr: '\"v1.2\".0'", "bulk word")]
    {
        let project = pushing_to(&registry, project(&format!("nix: {{file: default.nix{attr}}}")));
        assert_eq!(links_in_dest(&registry, project.write("app/default.nix", nested)), links, "{attr}");
    }
    project("nix: {file: packages.nix, attr: absent}").run("build").exits(1).says("has no attribute 'absent'");
}

/// A flake whose program prints `text`, which is Nix code.
fn flake_printing(text: &str, config: &str) -> String {
    format!(
        r##"{{
  nixConfig = {{ {config} }};
  outputs = {{ self }}: let make = system: {{ app = derivation {{
    inherit system; name = "app"; builder = "/bin/sh"; PATH = "/usr/bin:/bin";
    args = [ "-ec" "mkdir -p $out/bin; printf '#!/bin/sh\necho %s' {text} > $out/bin/app; chmod +x $out/bin/app" ];
  }}; }}; in {{ packages.x86_64-linux = make "x86_64-linux"; packages.aarch64-linux = make "aarch64-linux"; }};
}}"##
    )
}

#[test]
#[ignore = "needs Nix and git"]
fn a_flake_gets_the_commit_if_it_cannot_do_without() {
    let project = project("nix: {flake: '.#app'}");
    let commit = || {
        let script =
            "git init -q; git add .; git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m a";
        shell(project.tool("sh").args(["-ec", &format!("{script}; git rev-parse HEAD")]))
    };
    project.write("app/flake.nix", flake_printing("${self.shortRev}-${toString self.revCount}", ""));
    project.run("build").exits(1).says("shortRev").says("needs a git commit");
    for count in 1..=2 {
        assert_eq!(format!("{}-{count}", &commit()[..7]), printed(&project));
    }
    project.run("build").ok().never_says("warning").never_says("error");
    project.write("app/text", "edited").run("build").ok().says("uncommitted changes");

    project.write("app/flake.nix", flake_printing("${self.shortRev or \"none\"}", ""));
    commit();
    assert_eq!(printed(&project), "none");
    commit();
    assert_eq!(project.summary("run").ran(), [""; 0]);
}

#[test]
#[ignore = "needs Nix"]
fn a_flakes_substituter_is_used_if_nix_trusts_it_and_named_if_not() {
    let mut project = project("nix: {flake: '.#app'}");
    let (cache, word) = (format!("file://{}", project.outside("cache").display()), project.outside("word"));
    let config = format!("extra-substituters = [ \"{cache}?trusted=1\" ];");
    // The builder reads a file outside the derivation, which tells a new build from the cache's.
    project.write("app/flake.nix", flake_printing(&format!("$(cat {})", word.display()), &config));
    let nix = |project: &Project, line: &str| {
        let features = ["--extra-experimental-features", "nix-command flakes"];
        shell(project.tool("nix").args(features).args(line.split(' ')).current_dir(project.path("app")))
    };
    let output = nix(project.write(&word, "cached"), "eval --raw path:.#app.outPath");
    nix(&project, &format!("copy --to {cache} path:.#app"));
    nix(project.write(&word, "built"), &format!("store delete {output}"));

    let untrusted = project.run("run").ok().says(&format!("does not trust: extra-substituters = {cache}"));
    assert_eq!(untrusted.log("job/main-0"), ["built"]);
    nix(&project, &format!("store delete {output}"));
    let settings = project.env.get("NIX_CONFIG").cloned().unwrap_or_default();
    let trusted = project.set("NIX_CONFIG", settings + "\naccept-flake-config = true").run("run").ok();
    assert_eq!(trusted.never_says("warning").log("job/main-0"), ["cached"]);
}
