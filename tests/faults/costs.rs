//! What a build costs, counted and not timed.

use std::collections::BTreeSet;

use crate::harness::{PROGRAM, Running, eventually};
use crate::site::{Site, digest, noise, requests};

const FILES: u64 = 300;
const FILE_SIZE: usize = 16 << 10;

fn source(n: u64) -> String {
    format!("code/package{}/module{n}.txt", n % 60)
}

/// About 10 MB that do not compress: source files, and one large file.
fn large_site() -> Site {
    let site = Site::new();
    (0..FILES).for_each(|n| _ = site.write(source(n), noise(n, FILE_SIZE)));
    site.write("code/weights", noise(0, 5 << 20));
    site
}

fn bytes_sent(site: &Site) -> u64 {
    site.registry.requests().iter().map(|request| request.bytes_in).sum()
}

#[test]
fn a_first_build_mounts_the_base_and_reports_the_bytes_that_it_sent() {
    let site = large_site();
    assert_eq!(site.summary("build").uploaded(), bytes_sent(&site));
    let base_layer = site.image().layer_digests().remove(0);
    assert!(requests(&site.registry, "GET", &base_layer).is_empty());
}

#[test]
fn with_no_change_each_part_is_asked_about_once_and_nothing_moves() {
    let site = large_site();
    let layers = site.image().layer_digests().len();
    site.registry.clear_log();
    let summary = site.summary("build");
    assert_eq!((summary.ran().len(), summary.uploaded()), (0, 0));
    // Besides the layers: the base's tag, the manifest and the configuration.
    assert_eq!(
        site.registry.requests().iter().map(|request| &*request.method).collect::<Vec<_>>(),
        vec!["HEAD"; layers + 3]
    );
}

#[test]
fn an_edit_sends_one_layer_in_proportion_to_it() {
    let site = large_site();
    site.build();
    for (file, size, most) in
        [("code/train.py".to_owned(), 100, 20_000), (source(7), FILE_SIZE, FILES * FILE_SIZE as u64 / 5)]
    {
        site.write(&file, noise(FILES, size));
        site.registry.clear_log();
        let layers = site.image().layer_digests().len();
        assert!(bytes_sent(&site) < most, "{file}: {} bytes", bytes_sent(&site));
        assert_eq!(requests(&site.registry, "PUT", "").len(), 3, "a layer, the configuration and the manifest");
        // The questions of a build with no change, one more for each new part, and five requests that send those.
        assert_eq!(site.registry.requests().len(), layers + 3 + 3 + 5);
    }
}

#[test]
fn the_registry_is_asked_while_a_builder_still_runs() {
    let site = Site::new();
    let gate = site.write("../gate", "").outside("gate");
    let script = format!("until test -e {}; do sleep 0.01; done; cp train.py out", gate.display());
    site.describe("{host}/base:1", &format!("script: {{command: '{script}', outputs: [out]}}"), "");
    let layer = site.image().layer_digests().remove(0);
    std::fs::remove_file(&gate).unwrap();
    site.registry.clear_log();

    let mut build = site.write("code/train.py", "edited").spawn("build");
    eventually("the question", || requests(&site.registry, "HEAD", &layer).pop());
    site.write("../gate", "");
    build.finish().ok();
}

#[test]
fn a_folder_that_grows_moves_few_layers() {
    let site = large_site();
    (0..20).for_each(|n| _ = site.write(format!("code/growing/{n}"), noise(n, 100)));
    for size in [0, 1, 2, 3, 4, 5].map(|step| step * 25_000) {
        site.write("code/growing/0", noise(0, size)).summary("build");
        assert!(size == 0 || requests(&site.registry, "PUT", "").len() <= 4, "{size}");
        site.registry.clear_log();
    }
}

#[test]
fn an_empty_cache_or_an_undone_edit_sends_nothing() {
    let site = large_site();
    site.build();
    site.write("code/train.py", "edited").summary("build");
    assert_eq!(site.write("code/train.py", "print('train')\n").summary("build").uploaded(), 0);
    assert_eq!(site.on_another_machine().summary("build").uploaded(), 0);
}

#[test]
fn the_digest_does_not_depend_on_the_number_of_threads() {
    let site = large_site();
    let [one, four] =
        [1, 4].map(|threads| digest(site.on_another_machine().set("RAYON_NUM_THREADS", threads).run("build --json")));
    assert_eq!(one, four);
}

/// Enough text for a layer to have several blocks.
fn wordy_site() -> Site {
    let site = Site::new();
    for n in 0..100 {
        let lines = (0..20_000u64).map(|line| format!("line {}\n", line * n % 9973));
        site.write(format!("code/package{}/module{n}.py", n % 2), lines.collect::<String>());
    }
    site
}

#[test]
fn blocks_that_an_edit_takes_over_leave_no_trace_in_the_digest() {
    let site = wordy_site();
    site.build();
    let edited = site.replace("code/package1/module7.py", "line 0\n", "another line\n");
    assert_eq!(site.build(), digest(edited.on_another_machine().run("build --json")));
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs qemu"]
fn the_digest_does_not_depend_on_the_processors_instructions() {
    let site = wordy_site();
    let other = site.on_another_machine();
    // That model has neither AVX2 nor the instructions for SHA and CRC.
    let mut old = other.tool("qemu-x86_64-static");
    assert_eq!(
        digest(Running::start(old.args(["-cpu", "Nehalem", PROGRAM, "build", "--json"])).finish()),
        site.build()
    );
}

fn edit_and_build(edits: u64) {
    let (site, mut random) = (Site::new(), fastrand::Rng::with_seed(5));
    (0..FILES).for_each(|n| _ = site.write(source(n), noise(n, 1000)));
    let mut counts = BTreeSet::from([site.image().layer_digests().len()]);
    for edit in 0..edits {
        site.write(source(random.u64(..FILES)), noise(FILES + edit, 1000));
        counts.insert(site.image().layer_digests().len());
    }
    assert_eq!(counts.len(), 1, "{counts:?}");
    assert_eq!(site.build(), digest(site.on_another_machine().run("build --json")));
}

#[test]
fn edits_add_no_layers_and_leave_no_trace_in_the_digest() {
    edit_and_build(10);
}

#[test]
#[ignore = "slow"]
fn slow_500_edits_add_no_layers_and_leave_no_trace_in_the_digest() {
    edit_and_build(500);
}

#[test]
#[ignore = "needs strace"]
fn with_no_change_no_file_of_the_workspace_is_opened() {
    let site = large_site();
    let opened = || {
        Running::start(site.tool("strace").args(["-f", "-o", "../trace", "-e", "trace=/^open", PROGRAM, "build"]))
            .finish()
            .ok();
        site.read("../trace").lines().filter(|line| line.contains("/code/") && !line.contains("O_DIRECTORY")).count()
    };
    assert_eq!(opened() as u64, FILES + 2, "a first build opens each file once");
    // Files are remembered once they are a few seconds old.
    let is_old =
        || std::fs::metadata(site.path("code/weights")).unwrap().modified().unwrap().elapsed().unwrap().as_secs() >= 3;
    eventually("the files' settling", || is_old().then_some(()));
    site.build();
    assert_eq!(opened(), 0);
}
