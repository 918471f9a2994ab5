//! Bases as they are: nothing of theirs is lost or broken by the layers on top.

use serde_json::{Value, json};
use tar::EntryType;

use crate::images::{Draft, OCI_GZIP, layer, put_document, put_index};
use crate::site::{Site, noise, requests};

const DOCKER_GZIP: &str = "application/vnd.docker.image.rootfs.diff.tar.gzip";
const ZSTD: &str = "application/vnd.oci.image.layer.v1.tar+zstd";

/// One frame with one stored block.
fn zstd(bytes: &[u8]) -> Vec<u8> {
    let size = bytes.len() as u32;
    [&[0x28, 0xb5, 0x2f, 0xfd, 0xa0], &size.to_le_bytes()[..], &((size << 3) | 1).to_le_bytes()[..3], bytes].concat()
}

fn on_layers(layers: &[&[&str]], workspace: &str) -> Site {
    let site = Site::new();
    layers.iter().fold(Draft::new(&site.registry), |draft, lines| draft.layer(OCI_GZIP, lines)).put("1");
    site.describe("{host}/base:1", workspace, "");
    site
}

#[test]
fn the_whole_configuration_survives() {
    let site = Site::new();
    let mut draft = Draft::new(&site.registry).layer(OCI_GZIP, &["a = b"]);
    draft.config["config"] = json!({
        "User": "1000:1000", "Env": ["B=é", "A=x=y"], "Entrypoint": ["/init"], "Cmd": null, "WorkingDir": "/home", "StopSignal": "SIGINT",
        "Labels": {"z": "1", "a": "2"}, "Volumes": {"/data": {}}, "Healthcheck": {"Test": ["NONE"], "Interval": 30_000_000_000u64},
    });
    draft.config["created"] = "2020-01-02T03:04:05.123456789Z".into();
    draft.config["x-unknown"] = json!({"nested": [1, 0.5, u64::MAX, null]});
    draft.manifest["layers"][0]["annotations"] = json!({"kept": "too"});
    let (config, first_layer) = (draft.config.clone(), draft.manifest["layers"][0].clone());
    draft.put("1");
    let image = site.image();
    for (key, value) in config.as_object().unwrap().iter().filter(|(key, _)| *key != "rootfs") {
        assert_eq!(&image.config[key], value, "{key}");
    }
    assert_eq!(image.manifest["layers"][0], first_layer);
}

#[test]
fn null_fields_and_a_miscounted_history_are_taken() {
    for history in [json!(null), json!([]), json!([{}, {}, {"created_by": "x"}]), json!([{"empty_layer": true}, null])]
    {
        let site = Site::new();
        let mut draft = Draft::new(&site.registry).layer(OCI_GZIP, &["a = b"]);
        (draft.config["history"], draft.config["config"], draft.config["variant"]) =
            (history, Value::Null, Value::Null);
        draft.manifest["annotations"] = Value::Null;
        draft.manifest.as_object_mut().unwrap().remove("mediaType");
        draft.put("1");
        assert_eq!(site.image().names(), ["train.py"]);
    }
}

#[test]
fn media_types_follow_the_bases_family_and_never_mix() {
    let uncompressed = "application/vnd.docker.image.rootfs.diff.tar";
    for (is_docker, layer_type, expected) in [
        (true, DOCKER_GZIP, [DOCKER_GZIP; 2]),
        (true, OCI_GZIP, [DOCKER_GZIP; 2]),
        (false, DOCKER_GZIP, [OCI_GZIP; 2]),
        (true, uncompressed, ["application/vnd.oci.image.layer.v1.tar", OCI_GZIP]),
    ] {
        let site = Site::new();
        let draft = Draft::new(&site.registry).layer(layer_type, &["a = b"]);
        if is_docker { draft.docker() } else { draft }.put("1");
        assert_eq!(site.image().layer_fields("mediaType"), expected);
    }
}

#[test]
fn a_zstd_layer_is_read_and_kept() {
    let (site, tar) = (Site::new(), layer(&["tmp/ 1777 0"]));
    Draft::new(&site.registry).docker().layer(DOCKER_GZIP, &["a = b"]).blob(ZSTD, &zstd(&tar), &tar).put("1");
    let image = site.describe("{host}/base:1", "dest: /tmp/code", "").image();
    assert_eq!(image.layer_fields("mediaType"), [OCI_GZIP, ZSTD, OCI_GZIP]);
    assert_eq!(image.entry("tmp").mode, 0o1777);
}

#[test]
fn a_foreign_layer_keeps_its_urls_and_is_never_moved() {
    let site = Site::new();
    let mut draft = Draft::new(&site.registry)
        .docker()
        .layer("application/vnd.docker.image.rootfs.foreign.diff.tar.gzip", &["a = b"]);
    draft.manifest["layers"][0]["urls"] = json!([format!("http://{}/foreign", site.host())]);
    let foreign = draft.manifest["layers"][0].clone();
    draft.put("1");
    assert_eq!(site.describe("{host}/base:1", "dest: /opt/code", "").image().manifest["layers"][0], foreign);
    let mentions = |text: &str| text.contains(foreign["digest"].as_str().unwrap()) || text.contains("foreign");
    assert!(!site.registry.requests().iter().any(|request| mentions(&request.path) || mentions(&request.query)));
}

fn for_platform(site: &Site, platform: &str) -> Value {
    let (mut draft, mut stated) = (Draft::new(&site.registry), json!({}));
    for (key, value) in ["os", "architecture", "variant"].into_iter().zip(platform.split('/')) {
        (draft.config[key], stated[key]) = (value.into(), value.into());
    }
    draft.config["marker"] = platform.into();
    let mut entry = draft.put("part");
    entry["platform"] = stated;
    // As crane writes it.
    entry["artifactType"] = "application/vnd.oci.image.config.v1+json".into();
    entry
}

#[test]
fn the_platform_is_found_among_variants_attestations_and_nested_indexes() {
    let site = Site::new();
    let inner = put_index(
        &site.registry,
        "inner",
        &["linux/arm/v5", "linux/arm/v6", "linux/arm64/v8"].map(|name| for_platform(&site, name)),
    );
    let outer =
        ["unknown/unknown", "windows/amd64", "linux/amd64/v3", "linux/amd64"].map(|name| for_platform(&site, name));
    put_index(&site.registry, "1", &[&outer[..], &[inner]].concat());
    for (role, expected) in [
        ("", "linux/amd64"),
        ("platform: linux/amd64/v3", "linux/amd64/v3"),
        ("platform: linux/arm64", "linux/arm64/v8"),
        ("platform: linux/arm/v7", "linux/arm/v6"),
        ("platform: linux/arm/v5", "linux/arm/v5"),
    ] {
        assert_eq!(site.describe("{host}/base:1", "", role).image().config["marker"], expected);
    }
    site.describe("{host}/base:1", "", "platform: linux/s390x")
        .refusal()
        .says("linux/s390x")
        .says("linux/arm64")
        .never_says("unknown");
}

#[test]
fn the_only_platform_beside_an_attestation_is_the_default() {
    let site = Site::new();
    put_index(&site.registry, "1", &["unknown/unknown", "linux/arm64"].map(|name| for_platform(&site, name)));
    assert_eq!(site.image().config["architecture"], "arm64");
}

#[test]
fn what_is_no_usable_image_is_called_what_it_is() {
    let site = Site::new();
    put_document(&site.registry, "1", &json!({"schemaVersion": 1, "fsLayers": []}));
    site.refusal().says("schema 1");
    let mut chart = Draft::new(&site.registry);
    chart.manifest["config"]["mediaType"] = "application/vnd.cncf.helm.config.v1+json".into();
    chart.put("1");
    site.refusal().says("not a container image").says("helm");
    let mut miscounted = Draft::new(&site.registry).layer(OCI_GZIP, &["a = b"]);
    miscounted.config["rootfs"]["diff_ids"] = json!([]);
    miscounted.put("1");
    site.refusal().says("malformed");
    Draft::new(&site.registry).blob(OCI_GZIP, &noise(1, 2000), b"").put("1");
    site.describe("{host}/base:1", "dest: /opt/code", "").refusal().says("cannot unpack").says("base:1");
}

#[test]
fn any_user_can_read_the_files_and_their_owner_can_write() {
    let site = Site::new();
    site.write_program("code/bin/tool", "#!/bin/sh\n");
    crate::harness::shell(site.tool("chmod").args(["-R", "go=", "code"]));
    let entries = site.describe("{host}/base:1", "owner: '1000:1000'", "").image().added();
    let listed: Vec<String> =
        entries.iter().map(|(path, entry)| format!("{} {:o} {}", path.display(), entry.mode, entry.owner)).collect();
    assert_eq!(
        listed,
        [
            "ws 755 0",
            "ws/code 755 1000",
            "ws/code/bin 755 1000",
            "ws/code/bin/tool 755 1000",
            "ws/code/train.py 644 1000"
        ]
    );
}

#[test]
fn existing_folders_keep_their_owners_and_modes() {
    let layers: [&[&str]; 2] =
        [&["home/ 755 0", "home/ada/ 700 7", "home/ada/tmp/ 1777 0"], &["./home/ada/ 2750 1000"]];
    let site = on_layers(&layers, "dest: /home/ada");
    site.write("code/tmp/file", "").write("code/new/file", "");
    let image = site.image();
    let found = ["home", "home/ada", "home/ada/tmp", "home/ada/new"]
        .map(|path| image.entry(path))
        .map(|entry| (entry.mode, entry.owner));
    assert_eq!(found, [(0o755, 0), (0o2750, 1000), (0o1777, 0), (0o755, 0)]);
}

#[test]
fn the_default_dest_is_looked_for_only_in_a_base_that_shows_signs_of_it() {
    for (line, mode) in
        [("RUN mkdir -m 1777 /ws", 0o1777), ("podwright: earlier", 0o1777), ("RUN ls /wsgi /opt/ws", 0o755)]
    {
        let site = Site::new();
        let mut draft =
            Draft::new(&site.registry).layer(OCI_GZIP, &[if mode == 0o755 { "a = b" } else { "ws/ 1777 0" }]);
        draft.config["history"] = json!([{"created_by": line, "empty_layer": true}]);
        draft.put("1");
        let image = site.image();
        let downloads = requests(&site.registry, "GET", &image.layer_digests()[0]).len();
        assert_eq!((image.entry("ws").mode, downloads), (mode, usize::from(mode != 0o755)), "{line}");
    }
}

#[test]
fn a_folder_that_a_later_layer_deleted_is_new() {
    let site = on_layers(&[&["srv/ 700 7"], &[".wh.srv = "]], "dest: /srv/code");
    assert_eq!(site.image().entry("srv").owner, 0);
}

#[test]
fn links_in_the_base_are_written_through_and_not_replaced() {
    let base: &[&str] = &["usr/ 755 0", "usr/bin/ 755 0", "usr/lib/ 750 0", "bin -> usr/bin", "lib -> /usr/lib"];
    assert_eq!(on_layers(&[base], "dest: /lib/code").image().entry("usr/lib/code/train.py").kind, EntryType::Regular);
    let site = on_layers(&[base], "dest: /");
    site.write("code/bin/tool", "same").write("code/usr/bin/tool", "same").write("code/lib/deep/a.so", "");
    let files =
        site.image().added().into_iter().filter(|(_, entry)| entry.kind != EntryType::Directory).map(|(path, _)| path);
    assert_eq!(
        files.collect::<Vec<_>>(),
        ["train.py", "usr/bin/tool", "usr/lib/deep/a.so"].map(std::path::PathBuf::from)
    );
    site.write("code/bin/tool", "other");
    site.attempt().exits(2).says("/usr/bin/tool");
}

#[test]
fn a_dest_below_a_file_or_a_loop_is_refused() {
    for dest in ["/etc/passwd/code", "/loop/code"] {
        on_layers(&[&["etc/passwd = root", "loop -> loop"]], &format!("dest: {dest}"))
            .refusal()
            .says(dest)
            .says("`dest`");
    }
}

#[test]
fn a_bases_layers_are_read_once_for_any_number_of_edits() {
    let site = on_layers(&[&["tmp/ 1777 0"]], "dest: /tmp/code");
    let base_layer = site.image().layer_digests().remove(0);
    site.write("code/train.py", "edited");
    assert_eq!(site.image().entry("tmp").mode, 0o1777);
    assert_eq!(requests(&site.registry, "GET", &base_layer).len(), 1);
}

#[test]
fn layers_are_merged_to_stay_within_the_runtimes_cap() {
    let site = Site::new();
    (0..40).for_each(|n| _ = site.write(format!("code/part{n}/data"), noise(n, 10_000)));
    assert!(site.image().layer_digests().len() > 3);
    let deep =
        |count| (0..count).fold(Draft::new(&site.registry), |draft, _| draft.layer(OCI_GZIP, &["a = b"])).put("1");
    deep(124);
    let image = site.image();
    assert_eq!((image.layer_digests().len(), image.names().len()), (125, 41));
    deep(125);
    site.refusal().says("125").says("flatten");
}
