//! Bases in folders and archives. Their names lead nowhere outside, and their bytes are checked like a registry's.

use std::fs;

use podwright_registry_mock::digest_of;
use serde_json::json;

use crate::images::layer;
use crate::site::Site;

/// As `docker save` writes it, with `base.tar`'s one layer listed under `listed`.
fn save(site: &Site, listed: &str, change: impl FnOnce(&mut Vec<u8>)) {
    let mut tar = layer(&["tmp/ 1777 0", "file = text"]);
    let config =
        json!({"os": "linux", "architecture": "amd64", "rootfs": {"type": "layers", "diff_ids": [digest_of(&tar)]}});
    site.write("outside.tar", &tar);
    change(&mut tar);
    let listing = json!([{"Config": "config.json", "Layers": [listed]}]);
    let lines = [
        format!("config.json = {config}"),
        format!("manifest.json = {listing}"),
        format!("a/layer.tar = {}", String::from_utf8(tar).unwrap()),
    ];
    let links = ["b/layer.tar -> ../a/layer.tar", "c/layer.tar -> ../../outside.tar"];
    site.write("base.tar", layer(&lines.iter().map(String::as_str).chain(links).collect::<Vec<_>>()));
    site.describe("docker-archive:base.tar", "dest: /tmp/code", "");
}

#[test]
fn an_archive_is_a_base_also_after_gc() {
    let site = Site::new();
    save(&site, "b/layer.tar", |_| {});
    let image = site.image();
    assert_eq!(image.entry("tmp").mode, 0o1777);
    fs::remove_dir_all(site.cache().join("v1/blobs")).unwrap();
    image.layer_digests().iter().for_each(|layer| site.registry.remove("app", layer));
    assert_eq!(site.build(), image.digest);
}

#[test]
fn names_in_an_archive_reach_no_file_outside_it() {
    let site = Site::new();
    for listed in ["outside.tar", "../project/outside.tar", "c/layer.tar", site.path("outside.tar").to_str().unwrap()] {
        save(&site, listed, |_| {});
        site.refusal().says("lacks a layer");
    }
}

#[test]
fn a_damaged_or_cut_archive_is_named() {
    let site = Site::new();
    save(&site, "a/layer.tar", |tar| tar[1024] = b'n');
    site.refusal().says("base.tar").says("damaged");
    site.write("base.tar", &fs::read(site.path("base.tar")).unwrap()[..700]);
    site.refusal().says("base.tar");
}

fn on_layout() -> (Site, String) {
    let site = Site::new();
    let layer = site.image().layer_digests().remove(0);
    site.run("build --oci-layout images").ok();
    site.registry.remove("app", &layer);
    site.describe("oci:images", "dest: /opt/code", "");
    fs::remove_dir_all(site.cache()).unwrap();
    (site, format!("images/blobs/sha256/{}", &layer[7..]))
}

#[test]
fn an_image_that_was_written_to_a_folder_is_a_base() {
    assert_eq!(on_layout().0.image().layer_digests().len(), 3);
}

#[test]
fn a_swapped_blob_in_a_folder_is_named_and_not_remembered() {
    let (site, blob) = on_layout();
    let right = fs::read(site.path(&blob)).unwrap();
    site.write(&blob, layer(&["opt/ 700 7"]));
    site.refusal().says(&blob).says("does not match");
    site.write(&blob, right);
    assert_eq!(site.image().entry("opt").owner, 0);
}

#[test]
fn a_digest_in_a_folders_index_is_not_a_path() {
    let site = Site::new();
    site.write(
        "images/index.json",
        json!({"manifests": [{"digest": "sha256:../../../podwright.yaml", "size": 1}]}).to_string(),
    );
    site.describe("oci:images", "", "").refusal().says("64 lower-case hex digits");
}
