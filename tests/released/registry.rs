//! A lock and a shared build, with a registry that holds what the released version saw and wrote.

use std::fs;

use podwright_registry_mock::Registry;
use serde_json::Value;

use crate::fixtures::{self, assert_has_fields, stored_json, stored_text};
use crate::harness::Summary;

/// Serves the one image of an OCI layout.
fn serve(registry: &Registry, layout: &str, repository: &str, tag: &str) {
    let layout = fixtures::path(layout);
    for blob in fs::read_dir(layout.join("blobs/sha256")).unwrap() {
        registry.put_blob(repository, &fs::read(blob.unwrap().path()).unwrap());
    }
    let index: Value = serde_json::from_slice(&fs::read(layout.join("index.json")).unwrap()).unwrap();
    let descriptor = &index["manifests"][0];
    let manifest = registry.blob(descriptor["digest"].as_str().unwrap()).unwrap();
    registry.put_manifest(repository, tag, descriptor["mediaType"].as_str().unwrap(), &manifest);
}

#[test]
fn a_lock_is_obeyed_after_its_tag_has_moved() {
    let registry = Registry::start();
    serve(&registry, "project/base", "released/base", "1");
    registry.put_image("released/base", "1", "linux/amd64", &[vec![0; 1024]]);
    let project = fixtures::project("locked.yaml");
    project.write("podwright.lock", stored_text("lock/podwright.lock"));
    for file in ["podwright.yaml", "podwright.lock"] {
        project.replace(file, "localhost:5001", &registry.host());
    }
    let lock = project.read("podwright.lock");

    let released = Summary(stored_json("lock/summary.json"));
    assert_eq!(project.summary("build --locked --oci-layout ../images").digests("train"), released.digests("train"));
    project.run("lock").ok();
    assert_eq!(project.read("podwright.lock"), lock);
}

#[test]
fn a_shared_build_is_taken_without_building() {
    let registry = Registry::start();
    serve(&registry, "stored/shared/image", "app", stored_text("shared/tag").trim());
    let summary = fixtures::project("shared.yaml").summary(&format!("build --registry {}/app", registry.host()));

    let released = Summary(stored_json("shared/summary.json"));
    assert_eq!(summary.results("build"), ["cached"]);
    // The script draws random bytes, so no build here could give this digest.
    assert_eq!(summary.digests("train"), released.digests("train"));
    assert_has_fields(&summary.0, &released.0, "summary", |_, _| true);
}
