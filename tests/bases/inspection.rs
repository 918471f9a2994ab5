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
#[ignore = "needs uv"]
fn a_shipped_python_version_that_would_turn_pyenv_elsewhere_gets_a_warning() {
    let team = Team::new("python: {}");
    let mut files = vec![("pyenv/shims/python3".to_owned(), ""), ("pyenv/version".to_owned(), "3.11.9\n")];
    for (version, minor) in [("3.11.9", "3.11"), ("3.12.4", "3.12")] {
        files.push((format!("pyenv/versions/{version}/bin/python3"), ""));
        files.push((format!("pyenv/versions/{version}/lib/python{minor}/os.py"), ""));
    }
    let files: Vec<(&str, &str)> = files.iter().map(|(path, text)| (path.as_str(), *text)).collect();
    let build = |variables: &[&str], file: &str| {
        put_base(&team.registry, [tar(&files)], variables);
        team.project.write("app/.python-version", file).run("build").ok()
    };
    let path = "PATH=/pyenv/shims";
    build(&[path], "3.12\n")
        .says("names 3.12, which pyenv would start, but the packages are for 3.11.9")
        .says("`exclude`");
    build(&[path], "3.13\n").says("names 3.13, which pyenv does not have").says("PYENV_VERSION");
    build(&[path], "3.11\n").never_says("warning");
    build(&[path, "PYENV_VERSION=3.11"], "3.12\n").never_says("warning");
}

#[test]
#[ignore = "slow; needs uv and 3 GiB of memory"]
fn slow_a_base_over_two_gibibytes_needs_no_setting() {
    let team = Team::new("python: {provided: [torch]}");
    let python = python_layer("3.11", &["torch-2.5.1"]);
    let weights = vec![0u8; 128 << 20];
    let large = (0..17).map(|number| tar(&[(&format!("weights/{number}"), &weights)]));
    let digests = put_base(&team.registry, [python].into_iter().chain(large), &[]);

    let plan = team.project.summary("plan --backend container");
    assert!(plan.reason("build:app:packages").contains("depends on"), "{plan:?}");
    team.project.run("build").ok().says("reading 2.1 GiB").never_says("warning");
    team.project.on_another_machine().run("build").ok().never_says("reading").never_says("warning");
    assert!(digests.iter().all(|digest| downloads(&team.registry, digest) == 1));
}

/// Puts a base of uncompressed layers at `base:1`, and returns their digests.
fn put_base(registry: &Registry, layers: impl IntoIterator<Item = Vec<u8>>, variables: &[&str]) -> Vec<String> {
    let put = |kind: &str, bytes: &[u8]| {
        let media_type = format!("application/vnd.oci.image.{kind}");
        json!({"mediaType": media_type, "digest": registry.put_blob("base", bytes), "size": bytes.len()})
    };
    let layers: Vec<Value> = layers.into_iter().map(|layer| put("layer.v1.tar", &layer)).collect();
    let digests: Vec<String> = layers.iter().map(|layer| layer["digest"].as_str().unwrap().to_owned()).collect();
    let rootfs = json!({"type": "layers", "diff_ids": digests});
    let config = json!({"os": "linux", "architecture": "amd64", "config": {"Env": variables}, "rootfs": rootfs});
    let config = put("config.v1+json", config.to_string().as_bytes());
    let media_type = "application/vnd.oci.image.manifest.v1+json";
    let manifest = json!({"schemaVersion": 2, "mediaType": media_type, "config": config, "layers": layers});
    registry.put_manifest("base", "1", media_type, manifest.to_string().as_bytes());
    digests
}
