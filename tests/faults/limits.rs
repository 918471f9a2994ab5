//! Past the limits on what a registry sends comes a refusal, in bounded memory.

use podwright_registry_mock::{Auth, Bearer, Fault, gzip};
use serde_json::json;

use crate::images::{Draft, OCI_GZIP, layer, put_index};
use crate::site::Site;

#[test]
fn an_endless_reply_is_cut_off() {
    for (step, status, cause) in [
        ("GET manifests", 200, "limit of 8 MiB"),
        ("GET /token", 200, "limit of 1 MiB"),
        ("PUT manifests", 400, "400"),
        ("GET blobs", 200, "do not match"),
    ] {
        let site = Site::new();
        site.registry.set_auth(Auth::Bearer(Bearer::default()));
        site.registry.inject(step, usize::MAX, Fault::Endless(status));
        site.attempt_in_little_memory().exits(1).says(cause);
    }
}

#[test]
fn an_oversized_or_deeply_nested_configuration_is_refused() {
    let site = Site::new();
    let mut draft = Draft::new(&site.registry);
    draft.config["padding"] = "x".repeat(9 << 20).into();
    draft.put("1");
    site.attempt_in_little_memory().exits(1).says("limit of 8 MiB");
    site.registry.put_manifest("base", "1", crate::images::OCI_MANIFEST, "[".repeat(1 << 20).as_bytes());
    site.attempt_in_little_memory().exits(1).says("recursion limit");
}

#[test]
fn indexes_that_multiply_are_refused_after_few_requests() {
    let site = Site::new();
    (0..30).fold(Draft::new(&site.registry).put("1"), |inner, _| put_index(&site.registry, "1", &vec![inner; 10]));
    site.attempt_in_little_memory().exits(1).says("limit of 64 documents");
    assert!(site.registry.requests().len() < 80);
}

#[test]
fn a_loop_of_redirects_ends() {
    let site = Site::new();
    site.registry.inject("HEAD base/manifests", usize::MAX, Fault::Redirect("/v2/base/manifests/1".to_owned()));
    site.refusal().says("redirects too often");
}

#[test]
fn a_digest_from_a_registry_is_not_a_path() {
    let site = Site::new();
    let mut draft = Draft::new(&site.registry).layer(OCI_GZIP, &["a = b"]);
    draft.manifest["layers"][0]["digest"] = json!("sha256:../../../../escaped");
    draft.put("1");
    site.run("build --oci-layout images").exits(1).says("hex digits");
    assert!(site.registry.requests().iter().all(|request| !request.path.contains("escaped")));
}

#[test]
fn names_in_a_layer_that_would_fill_the_memory_are_refused() {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::GNULongName);
    header.set_size(1 << 30);
    header.set_cksum();
    let endless_name = [gzip(header.as_bytes()), gzip(&vec![b'a'; 1 << 20]).repeat(1 << 10)].concat();
    let deep_name = layer(&[&format!("{}end/ 755 0", "a/".repeat(100_000))]);
    for blob in [endless_name, gzip(&deep_name)] {
        let site = Site::new();
        Draft::new(&site.registry).blob(OCI_GZIP, &blob, b"").put("1");
        site.describe("{host}/base:1", "dest: /opt/code", "")
            .attempt_in_little_memory()
            .exits(1)
            .says("exceeds the limit");
    }
}

#[test]
fn a_link_in_the_base_leads_no_higher_than_the_root() {
    let site = Site::new();
    Draft::new(&site.registry).layer(OCI_GZIP, &["up -> ../../../etc"]).put("1");
    assert!(
        site.describe("{host}/base:1", "dest: /up/code", "").image().added().keys().all(|path| path.starts_with("etc"))
    );
}

#[test]
fn folders_nested_past_the_longest_path_are_refused() {
    let site = Site::new();
    // Wrapped from the outside, since no call takes the whole path.
    std::fs::create_dir(site.path("code/d")).unwrap();
    for _ in 0..2100 {
        std::fs::create_dir(site.path("code/outer")).unwrap();
        std::fs::rename(site.path("code/d"), site.path("code/outer/d")).unwrap();
        std::fs::rename(site.path("code/outer"), site.path("code/d")).unwrap();
    }
    site.refusal().says("too long");
}
