//! A base is read once for a whole team, and what was not read is not remembered as empty.

use podwright_registry_mock::{Registry, digest_of, gzip};
use serde_json::{Value, json};

use crate::harness::Project;
use crate::images::{platforms, python_layer, tar, writes};
use crate::{downloads, project};

/// A base of one layer, and a workspace whose `dest` makes Podwright read it.
struct Team {
    registry: Registry,
    project: Project,
    base: String,
    layer: String,
}

impl Team {
    fn new(workspace: &str) -> Self {
        let registry = Registry::start();
        let layer = python_layer("3.11", &["torch-2.5.1"]);
        let base = registry.put_image("base", "1", platforms()[0], std::slice::from_ref(&layer));
        let project = project(&registry, &format!("{}/base:1", registry.host()), workspace);
        project.write("app/requirements.txt", "");
        Self { registry, project, base, layer: digest_of(&gzip(&layer)) }
    }

    fn listing_tag(&self) -> String {
        format!("listing-2-{}", self.base.trim_start_matches("sha256:"))
    }

    fn downloads(&self) -> usize {
        downloads(&self.registry, &self.layer)
    }
}

#[test]
fn a_second_machine_downloads_no_layer() {
    let team = Team::new("dest: /lib/app");
    let first = team.project.summary("build").images("job");
    team.registry.clear_log();
    assert_eq!(team.project.on_another_machine().summary("build").images("job"), first);
    assert_eq!((team.downloads(), writes(&team.registry)), (0, vec![]));
}

#[test]
fn an_edit_does_not_ask_for_the_listing_again() {
    let team = Team::new("dest: /lib/app");
    team.project.summary("build");
    team.registry.clear_log();
    team.project.write("app/text", "second").summary("build");
    assert!(team.registry.requests().iter().all(|request| !request.path.contains("listing")));
}

#[test]
fn share_false_neither_gives_nor_takes_a_listing() {
    let team = Team::new("dest: /lib/app, script: {command: 'touch made', outputs: [made]}, share: false");
    team.project.summary("build");
    assert!(team.registry.requests().iter().all(|request| !request.path.contains("listing")));
}

#[test]
fn a_damaged_listing_is_named_and_replaced() {
    for is_wrong_image in [false, true] {
        let team = Team::new("dest: /lib/app");
        let first = team.project.summary("build").images("job");
        if is_wrong_image {
            team.registry.put_image("team", &team.listing_tag(), "linux/amd64", &[tar(&[("listings.json", "[")])]);
        } else {
            let manifest = team.registry.manifest("team", &team.listing_tag()).unwrap();
            let manifest: Value = serde_json::from_slice(&manifest).unwrap();
            team.registry.remove("team", manifest["layers"][0]["digest"].as_str().unwrap());
        }
        let second = team.project.on_another_machine().run("build --json").ok().says("cannot be used");
        assert_eq!((second.summary().images("job"), team.downloads()), (first, 2));
        team.project.on_another_machine().run("build").ok().never_says("warning");
        assert_eq!(team.downloads(), 2);
    }
}

#[test]
#[ignore = "needs uv"]
fn a_skipped_or_failed_reading_is_not_remembered() {
    let mut team = Team::new("python: {version: '3.11', provided: [torch]}");
    team.project.set("PODWRIGHT_INSPECT_LIMIT", "lots").run("build").exits(2).says("PODWRIGHT_INSPECT_LIMIT");
    team.project.set("PODWRIGHT_INSPECT_LIMIT", 1).run("build").says("too large").never_says("does not have it");
    assert_eq!(team.downloads(), 0);

    team.project.env.remove("PODWRIGHT_INSPECT_LIMIT");
    let layer = team.registry.blob(&team.layer).unwrap();
    team.registry.remove("base", &team.layer);
    team.project.run("build").exits(1).says(&team.layer).never_says("does not have it");
    team.registry.put_blob("base", &layer);
    team.project.run("build").ok().never_says("warning");

    // The limit is on downloads, and the shared listing needs none.
    team.project.on_another_machine().set("PODWRIGHT_INSPECT_LIMIT", 1).run("build").ok().never_says("warning");
}

#[test]
#[ignore = "needs uv"]
fn a_plan_publishes_no_listing() {
    let team = Team::new("python: {provided: [torch]}");
    team.project.run("plan --backend container").ok();
    assert_eq!((team.downloads(), writes(&team.registry)), (1, vec![]));
}

#[test]
#[ignore = "slow; needs uv and 3 GiB of memory"]
fn slow_a_base_over_two_gibibytes_needs_no_setting() {
    let team = Team::new("python: {provided: [torch]}");
    let mut layers = vec![add_layer(&team.registry, &python_layer("3.11", &["torch-2.5.1"]))];
    let weights = vec![0u8; 128 << 20];
    for number in 0..17 {
        layers.push(add_layer(&team.registry, &tar(&[(&format!("weights/{number}"), &weights)])));
    }
    let digests: Vec<&Value> = layers.iter().map(|layer| &layer["digest"]).collect();
    let config = json!({"os": "linux", "architecture": "amd64", "rootfs": {"type": "layers", "diff_ids": digests}});
    let mut config = add_layer(&team.registry, config.to_string().as_bytes());
    config["mediaType"] = "application/vnd.oci.image.config.v1+json".into();
    let media_type = "application/vnd.oci.image.manifest.v1+json";
    let manifest = json!({"schemaVersion": 2, "mediaType": media_type, "config": config, "layers": layers});
    team.registry.put_manifest("base", "1", media_type, manifest.to_string().as_bytes());

    let plan = team.project.summary("plan --backend container");
    assert!(plan.reason("build:app:packages").contains("depends on"), "{plan:?}");
    team.project.run("build").ok().says("reading 2.1 GiB").never_says("warning");
    team.project.on_another_machine().run("build").ok().never_says("reading").never_says("warning");
    assert!(digests.iter().all(|digest| downloads(&team.registry, digest.as_str().unwrap()) == 1));
}

/// Uncompressed. Returns its descriptor.
fn add_layer(registry: &Registry, bytes: &[u8]) -> Value {
    let media_type = "application/vnd.oci.image.layer.v1.tar";
    json!({"mediaType": media_type, "digest": registry.put_blob("base", bytes), "size": bytes.len()})
}
