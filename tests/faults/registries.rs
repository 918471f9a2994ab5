//! Registries as they are: their quirks, and the faults between them and us.

use std::ops::Range;

use podwright_registry_mock::{Auth, Bearer, Fault, Quirks, Registry};
use serde_json::json;

use crate::images::Pulled;
use crate::site::{Site, digest, put_base, requests};

fn quirky(change: impl FnOnce(&mut Quirks)) -> Site {
    let (site, mut quirks) = (Site::new(), Quirks::default());
    change(&mut quirks);
    site.registry.set_quirks(quirks);
    site
}

#[test]
fn each_known_quirk_gives_the_clean_digest_and_then_a_cached_push() {
    let changes: [fn(&mut Quirks); 12] = [
        |quirks| quirks.mount_status = Some(202),
        |quirks| quirks.mount_status = Some(400),
        |quirks| quirks.mount_status = Some(401),
        |quirks| quirks.mount_status = Some(403),
        |quirks| quirks.relative_locations = true,
        |quirks| quirks.absolute_locations = true,
        |quirks| quirks.storage_host = Some("localhost".to_owned()),
        |quirks| quirks.refuses_chunks = true,
        |quirks| quirks.chunk_limit = Some(16),
        |quirks| quirks.terse_replies = true,
        |quirks| quirks.missing_manifest = Some((403, "DENIED")),
        |quirks| quirks.missing_manifest = Some((404, "NOT_FOUND")),
    ];
    for change in changes {
        let site = quirky(change);
        site.builds_cleanly();
        assert_eq!(site.summary("build").results("push"), ["cached"]);
    }
}

#[test]
fn a_mount_that_always_breaks_falls_back_to_a_copy() {
    quirky(|quirks| quirks.mount_status = Some(500)).builds_cleanly();
}

#[test]
fn a_redirected_upload_is_sent_again() {
    let site = Site::new();
    site.registry.inject("POST uploads", 1, Fault::Redirect("/v2/app/blobs/uploads/".to_owned()));
    let tag = format!("image-{}", &Site::clean_digest()[7..39]);
    site.registry.inject("PUT manifests", 1, Fault::Redirect(format!("http://{}/v2/app/manifests/{tag}", site.host())));
    site.builds_cleanly();
}

#[test]
fn a_repeated_push_to_an_immutable_tag_succeeds() {
    let changes: [fn(&mut Quirks); 2] =
        [|quirks| quirks.immutable_tags = true, |quirks| quirks.refuses_known_manifests = true];
    for change in changes {
        let site = quirky(change);
        site.registry.inject("PUT manifests", 1, Fault::LostReply);
        site.builds_cleanly();
        assert_eq!(requests(&site.registry, "PUT", "manifests").last().unwrap().status, 400);
    }
}

#[test]
fn a_repository_that_must_be_created_first_is_explained() {
    quirky(|quirks| quirks.repositories_must_exist = true).refusal().says("NAME_UNKNOWN").says("created first");
}

#[test]
fn each_passing_fault_is_survived_at_each_step() {
    let statuses = [408, 499, 500, 502, 503, 504, 522].map(Fault::Status);
    let others = [
        Fault::Reset,
        Fault::LostReply,
        Fault::ResetMidBody,
        Fault::RetryAfter("Wed, 21 Oct 2015 07:28:00 GMT".to_owned()),
    ];
    for fault in statuses.into_iter().chain(others) {
        let site = Site::new();
        site.registry.set_auth(Auth::Bearer(Bearer::default()));
        let reads =
            ["HEAD base/manifests", "GET /token", "GET manifests", "GET blobs", "HEAD app/manifests", "HEAD blobs"];
        for step in reads.iter().chain(&["POST uploads", "PUT uploads", "PUT manifests"]) {
            site.registry.inject(step, 1, fault.clone());
        }
        site.builds_cleanly();
    }
}

#[test]
fn retry_after_sets_the_pause_and_a_long_one_ends_the_build() {
    let site = Site::new();
    site.registry.inject("PUT manifests", 1, Fault::RetryAfter("1".to_owned()));
    site.run("build -v").ok().says("trying again in 1.0s");
    for wait in ["21600", "18446744073709551615"] {
        site.registry.inject("HEAD base/manifests", 1, Fault::RetryAfter(wait.to_owned()));
        site.refusal().says(&format!("asks to wait {wait}s"));
    }
}

#[test]
#[ignore = "slow"]
fn slow_retries_of_a_broken_registry_are_bounded() {
    let site = Site::new();
    site.registry.inject("PUT manifests", usize::MAX, Fault::Status(502));
    site.refusal().says("502").says(&site.host()).never_says("<html>");
    assert_eq!(requests(&site.registry, "PUT", "manifests").len(), 15);
}

#[test]
fn a_lasting_refusal_is_not_retried() {
    let site = Site::new();
    site.registry.inject("PUT manifests", usize::MAX, Fault::Status(413));
    site.refusal().says("limits the size").never_says("<html>");
    assert_eq!(requests(&site.registry, "PUT", "manifests").len(), 1);
}

#[test]
fn an_outage_that_is_over_does_not_fail_a_later_push() {
    // Both the early check of a layer and its early upload may meet the outage.
    for step in ["* /app/", "POST /app/"] {
        let site = Site::new();
        site.write("slow/input", "").write(
            "podwright.yaml",
            format!(
                "version: 1
name: demo
workspaces:
  code: {{path: code}}
  slow: {{path: slow, script: {{command: 'until [ -e {} ]; do sleep 0.05; done; touch o', outputs: o}}, share: false}}
jobs:
  early: {{roles: [{{name: w, image: scratch, workspaces: [code], command: x}}]}}
  late: {{roles: [{{name: w, image: scratch, workspaces: [code, slow], command: x}}]}}
",
                site.outside("go").display()
            ),
        );
        // A wait that is too long ends the retries at once.
        site.registry.inject(step, usize::MAX, Fault::RetryAfter("21600".to_owned()));
        let mut build = site.spawn("build --json");
        build.wait_for("push:early/w: failed");
        site.registry.clear_faults();
        site.write("../go", "");
        assert_eq!(build.finish().exits(1).summary().results("push"), ["failed", "ran"], "{step}");
    }
}

#[test]
fn a_stall_is_timed_out_and_tried_again() {
    let (mut site, source, layer) = Site::with_distant_base();
    site.project.set("PODWRIGHT_REGISTRY_TIMEOUT", "2s");
    source.inject("GET manifests", 1, Fault::StallMidBody);
    source.inject(&format!("GET {layer}"), 1, Fault::StallMidBody);
    site.registry.inject("PUT uploads", 1, Fault::Stall);
    site.builds_cleanly();
}

#[test]
fn a_registry_that_never_answers_is_given_up_on() {
    let mut site = Site::new();
    site.project.set("PODWRIGHT_REGISTRY_TIMEOUT", "1s");
    site.registry.inject("* ", usize::MAX, Fault::Stall);
    site.refusal().says("timed out").says("PODWRIGHT_REGISTRY_TIMEOUT");
}

#[test]
fn a_base_on_another_registry_crosses_once_and_is_not_kept() {
    let (site, source, layer) = Site::with_distant_base();
    site.builds_cleanly();
    site.write("code/train.py", "edited");
    site.build();
    digest(site.on_another_machine().run("build --json"));
    assert_eq!(requests(&source, "GET", &layer).len(), 1);
    assert!(site.registry.requests().iter().all(|request| !request.query.contains("mount")));
    assert!(!site.cache().join("v1/blobs").join(&layer[7..]).exists());
}

#[test]
fn a_broken_download_resumes_where_it_stopped() {
    for ignores_range in [false, true] {
        let (site, source, layer) = Site::with_distant_base();
        source.set_quirks(Quirks { ignores_range, ..Quirks::default() });
        source.inject(&format!("GET {layer}"), 2, Fault::ResetMidBody);
        site.builds_cleanly();
        assert!(requests(&source, "GET", &layer).last().unwrap().range.is_some());
    }
}

#[test]
fn wrong_bytes_are_never_used_or_remembered() {
    // With a `dest` among the base's own folders, the layer is also read for its listing.
    for (part, dest) in [("manifests", ""), ("blobs", ""), ("{layer}", ""), ("{layer}", "dest: /opt/code")] {
        let (site, source, layer) = Site::with_distant_base();
        site.describe(&format!("{}/base:1", source.host()), dest, "");
        let pattern = format!("GET {}", part.replace("{layer}", &layer));
        source.inject(&pattern, usize::MAX, Fault::WrongBytes);
        site.refusal().says("do not match the digest").says(&source.host());
        assert!(requests(&site.registry, "PUT", "manifests").is_empty());
        source.clear_faults();
        source.inject(&pattern, usize::from(dest.is_empty()), Fault::WrongBytes);
        assert_eq!(site.build(), Site::new().describe("{host}/base:1", dest, "").build());
    }
}

#[test]
fn whatever_was_removed_since_the_last_push_is_pushed_again() {
    let site = Site::new();
    let image = site.image();
    let config = image.manifest["config"]["digest"].as_str().unwrap().to_owned();
    for part in image.layer_digests().into_iter().chain([config, image.digest]) {
        site.registry.remove("app", &part);
        assert_eq!(site.summary("build").results("push"), ["ran"]);
        assert_eq!(site.summary("build").results("push"), ["cached"]);
    }
}

#[test]
fn a_blob_removed_during_the_push_is_sent_again() {
    let site = Site::new();
    let layer = site.image().layer_digests().remove(0);
    site.write("code/train.py", "edited");
    site.registry.remove("app", &layer);
    site.registry.inject(&format!("HEAD {layer}"), 1, Fault::Status(200));
    assert!(site.image().layer_digests().contains(&layer));
}

#[test]
fn a_moved_tag_is_followed_and_a_missing_one_is_named() {
    let site = Site::new();
    site.build();
    site.registry.put_image("base", "1", "linux/amd64", &[]);
    assert_eq!(site.image().layer_digests().len(), 1);
    site.describe("{host}/base:2", "", "").refusal().says("there is no image").says("base:2");
}

#[test]
fn a_base_that_lost_its_layer_is_named() {
    let (site, source, layer) = Site::with_distant_base();
    source.remove("base", &layer);
    site.refusal().says(&layer).says(&source.host());
}

#[test]
fn a_full_quota_is_named() {
    let site = Site::new();
    site.registry.inject(
        "PUT uploads",
        usize::MAX,
        Fault::Reply(403, json!({"errors": [{"code": "DENIED", "message": "quota exceeded"}]}).to_string()),
    );
    site.refusal().says("quota exceeded").says(&site.host());
}

/// Half of the seeds copy the base from another registry, and half log in with tokens that expire.
fn build_through_random_faults(seeds: Range<u64>) {
    let build = |seed: u64| {
        let (site, source) = (Site::new(), Registry::start());
        put_base(&source);
        if seed % 2 == 1 {
            site.describe(&format!("{}/base:1", source.host()), "", "");
        }
        for registry in [&site.registry, &source] {
            registry.fail_randomly(0.2, seed);
            registry.set_auth(if seed % 4 < 2 {
                Auth::Open
            } else {
                Auth::Bearer(Bearer { token_uses: Some(6), ..Bearer::default() })
            });
        }
        let built = digest(site.run("build --json -v"));
        assert_eq!(Pulled::from(&site.registry, "app", &built).digest, Site::clean_digest(), "seed {seed}");
        site.registry.requests().iter().filter(|request| matches!(request.status, 0 | 429 | 500..)).count()
    };
    let faults: usize = std::thread::scope(|scope| {
        let lanes: Vec<_> = (0..4)
            .map(|lane| seeds.clone().skip(lane).step_by(4))
            .map(|seeds| scope.spawn(move || seeds.map(build).sum::<usize>()))
            .collect();
        lanes.into_iter().map(|lane| lane.join().unwrap()).sum()
    });
    assert!(faults > seeds.count(), "only {faults} faults were met");
}

#[test]
fn builds_end_in_the_clean_digest_with_a_fifth_of_requests_failing() {
    build_through_random_faults(0..12);
}

#[test]
#[ignore = "slow"]
fn slow_200_builds_end_in_the_clean_digest_with_a_fifth_of_requests_failing() {
    build_through_random_faults(0..200);
}

#[test]
fn a_large_layer_from_another_registry_is_announced_as_it_crosses() {
    let (site, source) = (Site::new(), Registry::start());
    source.put_image("base", "1", "linux/amd64", &[crate::site::noise(1, 33 << 20)]);
    site.describe(&format!("{}/base:1", source.host()), "", "");
    let manifest: serde_json::Value = serde_json::from_slice(&source.manifest("base", "1").unwrap()).unwrap();
    let size = bytesize::ByteSize(manifest["layers"][0]["size"].as_u64().unwrap());
    site.attempt().ok().says(&format!("push {}/base:1: a layer of {size}", source.host()));
}
