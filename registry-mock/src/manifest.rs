//! Manifests. One is accepted only if every runtime could use it: all its parts are here, and of one family.

use serde_json::Value;

use crate::message::{Answer, Call, Reply, require};
use crate::state::{State, digest_of};

pub(crate) const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
const INDEXES: [&str; 2] =
    ["application/vnd.oci.image.index.v1+json", "application/vnd.docker.distribution.manifest.list.v2+json"];
const SIZE_LIMIT: usize = 4 << 20;

pub(crate) fn get(state: &State, call: &Call, repo: &str, reference: &str) -> Answer {
    let (status, code) = state.quirks.missing_manifest.unwrap_or((404, "MANIFEST_UNKNOWN"));
    let manifest = state.manifest(repo, reference).ok_or_else(|| Reply::error(status, code, "manifest unknown"))?;
    let mut accepted = call.head.headers.get_all("accept").iter().filter_map(|value| value.to_str().ok());
    let is_known = [OCI_MANIFEST, DOCKER_MANIFEST].iter().chain(&INDEXES).any(|known| *known == manifest.media_type);
    let is_accepted = !is_known || accepted.any(|value| value.contains(&manifest.media_type));
    require(is_accepted, 404, "MANIFEST_UNKNOWN", "the Accept header does not name the manifest's type")?;
    Ok(Reply::new(200)
        .body(&manifest.media_type, manifest.bytes.clone())
        .header("docker-content-digest", digest_of(&manifest.bytes)))
}

pub(crate) fn put(state: &mut State, call: &Call, repo: &str, reference: &str) -> Answer {
    require(call.body.len() <= SIZE_LIMIT, 413, "SIZE_INVALID", "the manifest is too large")?;
    let (digest, media_type) = (digest_of(&call.body), call.header("content-type").unwrap_or_default());
    if reference.contains(':') {
        require(reference == digest, 400, "DIGEST_INVALID", "the digest does not match the content")?;
    } else {
        require(is_tag(reference), 400, "TAG_INVALID", "invalid tag")?;
        let is_taken = state.quirks.immutable_tags && state.manifest(repo, reference).is_some();
        require(
            !is_taken,
            400,
            "TAG_INVALID",
            "the tag exists and cannot be overwritten because the repository is immutable",
        )?;
    }
    let is_update = state.quirks.refuses_known_manifests && state.manifest(repo, &digest).is_some();
    require(!is_update, 400, "DENIED", "the repository does not allow updating assets")?;
    check(state, repo, media_type, &serde_json::from_slice(&call.body).unwrap_or_default())?;
    state.add_manifest(repo, reference, media_type, call.body.clone());
    Ok(Reply::new(201)
        .header("location", format!("/v2/{repo}/manifests/{digest}"))
        .header("docker-content-digest", digest))
}

fn is_tag(tag: &str) -> bool {
    (1..=128).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
}

fn valid(condition: bool, message: &str) -> Answer<()> {
    require(condition, 400, "MANIFEST_INVALID", message)
}

fn check(state: &State, repo: &str, media_type: &str, manifest: &Value) -> Answer<()> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let list = |name: &str| {
        manifest[name].as_array().ok_or_else(|| Reply::error(400, "MANIFEST_INVALID", &format!("no list of {name}")))
    };
    let is_here = |descriptor: &Value, size: Option<usize>| {
        require(
            size.is_some(),
            400,
            "MANIFEST_BLOB_UNKNOWN",
            &format!("{} is unknown to the registry", descriptor["digest"]),
        )?;
        valid(descriptor["size"].as_u64() == size.map(|size| size as u64), "a descriptor has the wrong size")
    };
    valid(manifest["schemaVersion"] == 2, "schemaVersion must be 2")?;
    valid(manifest["mediaType"] == media_type, "mediaType must be there and equal Content-Type")?;
    if INDEXES.contains(&media_type) {
        for entry in list("manifests")? {
            is_here(entry, state.manifest(repo, &text(&entry["digest"])).map(|manifest| manifest.bytes.len()))?;
        }
        return Ok(());
    }
    valid([OCI_MANIFEST, DOCKER_MANIFEST].contains(&media_type), "unknown media type")?;
    let other_family = if media_type == OCI_MANIFEST { "application/vnd.docker." } else { "application/vnd.oci." };
    let blob = |descriptor: &Value| state.blob(repo, &text(&descriptor["digest"]));
    for descriptor in list("layers")?.iter().chain([&manifest["config"]]) {
        let kind = text(&descriptor["mediaType"]);
        valid(!kind.is_empty() && !kind.starts_with(other_family), "Docker and OCI media types are mixed")?;
        if descriptor["urls"].as_array().is_some_and(|urls| !urls.is_empty()) {
            continue;
        }
        is_here(descriptor, blob(descriptor).map(|bytes| bytes.len()))?;
        let is_gzip = blob(descriptor).is_some_and(|bytes| bytes.starts_with(&[0x1f, 0x8b]));
        valid(is_gzip || !kind.ends_with("gzip"), "a gzip layer is not gzip")?;
        // As Quay does.
        valid(kind != "application/vnd.docker.image.rootfs.diff.tar", "a Docker layer must be compressed")?;
    }
    let config: Value =
        blob(&manifest["config"]).and_then(|bytes| serde_json::from_slice(bytes).ok()).unwrap_or_default();
    let layers = list("layers")?.len();
    valid(
        config["rootfs"]["diff_ids"].as_array().is_none_or(|ids| ids.len() == layers),
        "diff_ids and layers differ in number",
    )
}
