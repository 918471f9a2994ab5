//! Large files with equal contents are stored once.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::harness::suite_setting;
use crate::site::Site;

const NAMES: [&str; 4] = ["weights", "a/one", "b/two", "c/d/three"];
const MAKE_LINKS: &str = "mkdir -p a b c/d; ln weights a/one; ln weights b/two; ln weights c/d/three";

fn noise(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn site_with_links(size: usize) -> Site {
    let site = Site::new("");
    site.write("code/weights", noise(1, size));
    site.sh(&format!("cd code; {MAKE_LINKS}"));
    site
}

#[test]
fn hard_links_are_uploaded_once_and_give_the_digest_of_copies() {
    for size in [1 << 20, 5 << 20] {
        let site = site_with_links(size);
        let first = site.summary("build");
        assert!(first.uploaded() < size as u64 + 20_000, "{}", first.uploaded());
        let code = site.unpacked();
        for name in NAMES {
            assert!(fs::read(code.join(name)).unwrap() == noise(1, size), "{name}");
        }
        let copy = site.on_another_machine();
        assert_eq!(copy.path("code/weights").metadata().unwrap().nlink(), 1);
        assert_eq!(copy.summary("build").digests("train"), first.digests("train"));
    }
}

#[test]
fn files_that_differ_in_a_byte_or_a_mode_stay_apart() {
    let site = site_with_links(1 << 20);
    site.summary("build");
    site.sh("cd code; cp weights program; chmod +x program; rm a/one").write("code/a/one", noise(2, 1 << 20));
    let code = site.unpacked();
    let links = |name: &str| code.join(name).metadata().unwrap().nlink();
    assert_eq!((links("weights"), links("a/one"), links("program")), (3, 1, 1));
    assert!(fs::read(code.join("a/one")).unwrap() == noise(2, 1 << 20));
    assert_eq!(site.summary("build").digests("train"), site.on_another_machine().summary("build").digests("train"));
}

#[test]
fn a_shared_build_with_hard_links_is_taken_whole() {
    let site = Site::new(&format!("share: true, script: {{command: '{MAKE_LINKS}', outputs: [weights, a, b, c]}}"));
    let first = site.write("code/seed", noise(1, 1 << 20)).replace("podwright.yaml", "mkdir", "cp seed weights; mkdir");
    let first = first.summary("build");
    let other = site.on_another_machine().summary("build");
    assert_eq!(other.reason("build:code"), "found in the registry");
    assert_eq!(other.digests("train"), first.digests("train"));
}

#[test]
#[ignore = "needs the test cluster"]
fn in_a_pod_every_name_has_the_contents_and_the_owner_can_write_beside_them() {
    let mut site = site_with_links(5 << 20);
    let image = format!("image: {}/base/busybox:1", suite_setting("REGISTRY"));
    let role = format!("{image}, pod: {{spec: {{securityContext: {{runAsUser: 1000}}}}}}");
    site.describe_with_role("owner: '1000:1000'", &role);
    let command = format!("'mkdir checkpoints && cmp weights c/d/three && stat -c %h:%u:%s {}'", NAMES.join(" "));
    site.replace("podwright.yaml", "[ls]", &command);
    site.project.env.remove("PODWRIGHT_REGISTRY");
    let output = site.project.on_cluster().run("run").ok();
    assert_eq!(output.log("train/worker-0"), ["4:1000:5242880"; 4]);
}
