//! Bases that lie on the disk.

use podwright_registry_mock::{Registry, digest_of};
use serde_json::json;

use crate::harness::Project;
use crate::images::{Image, tar};
use crate::workspace::{pushing_to, workflow};

fn project(registry: &Registry) -> Project {
    let project = pushing_to(registry, Project::new(&workflow("", "[cat, text]")));
    project.write("app/text", "mine");
    project
}

/// As `docker save` writes it.
fn docker_archive(marker: &str) -> Vec<u8> {
    let layer = tar(&[("marker", marker)]);
    let rootfs = json!({"type": "layers", "diff_ids": [digest_of(&layer)]});
    let config = json!({"os": "linux", "architecture": "amd64", "config": {"Env": ["FROM=base"]}, "rootfs": rootfs});
    let manifest = json!([{"Config": "config.json", "RepoTags": ["base:1"], "Layers": ["one/layer.tar"]}]);
    let [config, manifest] = [config, manifest].map(|document| document.to_string().into_bytes());
    tar(&[("one/layer.tar", layer), ("config.json", config), ("manifest.json", manifest)])
}

#[test]
fn a_docker_archive_is_a_base_and_a_change_to_it_is_noticed() {
    let registry = Registry::start();
    let project = project(&registry);
    for marker in ["one", "two"] {
        project.write("base.tar", docker_archive(marker));
        let summary = project.summary("build --locked --set base=docker-archive:base.tar");
        let image = Image::pull(&registry, &summary.images("job")[0]);
        assert_eq!([image.text("marker"), image.text("ws/app/text")], [marker, "mine"]);
        assert!(image.config["config"]["Env"].to_string().contains("FROM=base"));
    }
}

#[test]
fn an_oci_folder_is_a_base_and_a_change_to_it_is_noticed() {
    let registry = Registry::start();
    let (project, maker) = (project(&registry), Project::new(&workflow("dest: /base", "[none]")));
    for marker in ["one", "two"] {
        _ = std::fs::remove_dir_all(project.path("base"));
        maker.write("app/marker", marker).summary(&format!("build --oci-layout {}", project.path("base").display()));
        let image = Image::pull(&registry, &project.summary("build --locked --set base=oci:base").images("job")[0]);
        assert_eq!([image.text("base/marker"), image.text("ws/app/text")], [marker, "mine"]);
    }
}

#[test]
fn a_base_that_is_missing_or_not_an_image_is_named() {
    let registry = Registry::start();
    let project = project(&registry);
    project.write("junk.tar", "junk");
    for (kind, name) in [("oci", "absent"), ("docker-archive", "absent.tar"), ("docker-archive", "junk.tar")] {
        project.run(&format!("build --set base={kind}:{name}")).exits(1).says(name);
    }
}
