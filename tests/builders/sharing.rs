//! The registry as a cache that machines share.

use std::fs;

use podwright_registry_mock::Registry;

use crate::harness::Project;
use crate::images::{Image, writes};
use crate::workspace::{pushing_to, stand_in, workflow};

/// No two runs of this script give the same output.
fn stamping(registry: &Registry, settings: &str) -> Project {
    let script = "script: {command: 'mktemp -u > stamp; ln -s stamp link', outputs: [stamp, link]}";
    let project = Project::new(&workflow(&format!("{script}, {settings}"), "[cat, stamp]"));
    project.write("app/source", "");
    pushing_to(registry, project)
}

#[test]
fn a_machine_with_an_empty_cache_compiles_nothing_and_gets_the_same_digests() {
    let registry = Registry::start();
    let project = pushing_to(&registry, Project::new(&workflow("cargo: {static: true}", "[app]")));
    let first = project.cargo_program("app", "fn main() {}").summary("build");
    let mut other = project.on_another_machine();
    stand_in(&mut other, "cargo", "[ \"$1\" != build ] && exec \"$real\" \"$@\"\necho asked to compile >&2; exit 1");
    registry.clear_log();
    let second = other.summary("build");
    assert_eq!((second.results("build"), second.reason("build:app")), (vec!["cached"], "found in the registry"));
    assert_eq!((second.images("job"), writes(&registry)), (first.images("job"), vec![]));
    other.run("build --rebuild").exits(1).says("asked to compile");

    let refusing = other.replace("podwright.yaml", "cargo:", "share: false, cargo:").on_another_machine();
    refusing.run("build").exits(1).says("asked to compile");
}

#[test]
fn a_cargo_build_without_a_lock_file_is_not_shared() {
    let registry = Registry::start();
    let project = pushing_to(&registry, Project::new(&workflow("cargo: {static: true}", "[app]")));
    fs::remove_file(project.cargo_program("app", "fn main() {}").path("app/Cargo.lock")).unwrap();
    project.summary("build");
    assert!(writes(&registry).iter().all(|request| !request.contains("/build-")));
}

#[test]
fn a_script_is_shared_only_if_asked() {
    for (settings, is_shared) in [("", false), ("share: true", true)] {
        let registry = Registry::start();
        let project = stamping(&registry, settings);
        let first = project.summary("build").images("job");
        assert_eq!(project.on_another_machine().summary("build").images("job") == first, is_shared, "{settings}");
    }
}

#[test]
fn rebuild_replaces_both_the_cached_and_the_shared_result() {
    let registry = Registry::start();
    let project = stamping(&registry, "share: true");
    let (first, rebuilt) = (project.summary("build"), project.summary("build --rebuild"));
    assert_eq!(rebuilt.reason("build:app"), "--rebuild");
    assert_ne!(rebuilt.images("job"), first.images("job"));
    assert_eq!(project.summary("build").images("job"), rebuilt.images("job"));
    assert_eq!(project.on_another_machine().summary("build").images("job"), rebuilt.images("job"));
}

#[test]
fn a_shared_build_that_lost_its_layer_is_built_again_and_replaced() {
    let registry = Registry::start();
    let project = stamping(&registry, "share: true");
    registry.remove("team", &Image::pull(&registry, &project.summary("build").images("job")[0]).layers[0]);
    let second = project.on_another_machine().run("build --json").ok().says("cannot be used").summary();
    assert_eq!(second.results("build"), ["ran"]);
    assert_eq!(project.on_another_machine().summary("build").images("job"), second.images("job"));
}

#[test]
fn a_build_made_before_there_was_a_registry_is_shared_later() {
    let registry = Registry::start();
    let mut project = stamping(&registry, "share: true");
    let repository = project.env.remove("PODWRIGHT_REGISTRY").unwrap();
    let first = project.summary("build");
    project.set("PODWRIGHT_REGISTRY", repository).summary("build");
    assert_eq!(project.on_another_machine().summary("build").digests("job"), first.digests("job"));
}
