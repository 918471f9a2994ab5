//! Whatever happened to the last run or to the cache, the next run gives a clean build's digest or says why not.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Instant;

use crate::harness::{PROGRAM, Running, shell};
use crate::images::Pulled;
use crate::site::{Site, digest, noise};

/// Has several layers, a listing of the base, and, as a second workspace, a builder's output.
fn busy_site() -> Site {
    let site = Site::new();
    (0..30).for_each(|n| _ = site.write(format!("code/part{n}/data"), noise(n, 20_000)));
    site.write("made/input", "text");
    let made =
        "made: {path: made, dest: /opt/made, script: {command: 'mkdir -p out && cp input out/copy', outputs: [out]}}";
    site.replace("podwright.yaml", "workspaces: {", &format!("workspaces: {{{made}, ")).replace(
        "podwright.yaml",
        "[code]",
        "[code, made]",
    );
    site
}

/// To a repository of its own, so that every layer's bytes are needed.
fn build_line(site: &Site, repo: &str) -> String {
    format!("build --json --registry {}/{repo}", site.host())
}

fn kill_and_build(kills: usize) {
    let (site, mut random) = (busy_site(), fastrand::Rng::with_seed(9));
    let edit =
        |version: usize| _ = site.write("code/train.py", version.to_string()).write("made/input", version.to_string());
    let began = Instant::now();
    let clean = [0, 1, 2].map(|version| {
        edit(version);
        digest(site.on_another_machine().run(&build_line(&site, &format!("clean{version}"))))
    });
    let mut span = began.elapsed() / 3;
    let mut killed = 0;
    for round in 0.. {
        let (version, repo) = (random.usize(..3), format!("round{round}"));
        edit(version);
        if random.bool() {
            _ = fs::remove_dir_all(site.cache());
        }
        let mut build =
            site.command(&build_line(&site, &repo)).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(span.mul_f64(random.f64()));
        build.kill().unwrap();
        let was_killed = build.wait().unwrap().code().is_none();
        // Keeps the moments spread over a build's length, whatever the machine's load.
        span = span.mul_f64(if was_killed { 1.03 } else { 0.85 });
        killed += usize::from(was_killed);
        let built = digest(site.run(&build_line(&site, &repo)));
        assert_eq!(Pulled::from(&site.registry, &repo, &built).digest, clean[version], "round {round}");
        if killed == kills {
            break;
        }
    }
    site.run("gc --all").ok();
}

#[test]
fn a_build_after_a_kill_gives_the_clean_digest() {
    kill_and_build(10);
}

#[test]
#[ignore = "slow"]
fn slow_200_kills_give_200_clean_digests() {
    kill_and_build(200);
}

fn cached_files(site: &Site) -> Vec<PathBuf> {
    shell(site.tool("find").arg(site.cache()).args(["-type", "f"])).lines().map(PathBuf::from).collect()
}

#[test]
fn any_damage_to_the_cache_is_a_miss() {
    let site = busy_site();
    let clean = site.build();
    type Damage = fn(&PathBuf, Vec<u8>, &[u8]);
    let damages: [Damage; 6] = [
        |path, _, _| fs::write(path, "").unwrap(),
        |path, bytes, _| fs::write(path, &bytes[..bytes.len() / 2]).unwrap(),
        |path, bytes, _| {
            fs::write(path, bytes.iter().map(|byte| if *byte == b'e' { b'f' } else { *byte }).collect::<Vec<_>>())
                .unwrap()
        },
        |path, _, neighbour| fs::write(path, neighbour).unwrap(),
        |path, _, _| fs::remove_file(path).unwrap(),
        |path, _, _| fs::remove_file(path).and_then(|()| fs::create_dir_all(path.join("inner"))).unwrap(),
    ];
    let mut random = fastrand::Rng::with_seed(1);
    // Damage to only some files leaves sound records that point to unsound things.
    for (round, (damage, share)) in damages.iter().flat_map(|damage| [(damage, 0.4), (damage, 1.0)]).enumerate() {
        let mut neighbour = Vec::new();
        for path in cached_files(&site).iter().filter(|_| random.f64() < share) {
            let bytes = fs::read(path).unwrap();
            damage(path, bytes.clone(), &neighbour);
            neighbour = bytes;
        }
        assert_eq!(digest(site.run(&build_line(&site, &format!("round{round}")))), clean, "round {round}");
    }
}

#[test]
fn a_file_in_place_of_a_cache_folder_is_replaced() {
    let site = busy_site();
    let clean = site.build();
    for area in fs::read_dir(site.cache().join("v1")).unwrap().map(|area| area.unwrap().path()).collect::<Vec<_>>() {
        fs::remove_dir_all(&area).and_then(|()| fs::write(&area, "")).unwrap();
    }
    assert_eq!(site.build(), clean);
}

#[test]
fn a_read_only_cache_serves_hits_and_explains_misses() {
    let site = Site::new();
    digest(site.attempt_unprivileged());
    shell(site.tool("chmod").args(["-R", "a-w"]).arg(site.cache()));
    assert_eq!(digest(site.attempt_unprivileged()), Site::clean_digest());
    site.write("code/train.py", "edited");
    site.attempt_unprivileged().exits(1).says(site.cache().to_str().unwrap()).says("--cache-dir");
    shell(site.tool("chmod").args(["-R", "u+w"]).arg(site.cache()));
    assert_eq!(digest(site.attempt_unprivileged()), digest(site.on_another_machine().run("build --json")));
}

#[test]
#[ignore = "needs root or user namespaces, to mount a tmpfs"]
fn a_full_disk_is_named_and_harms_no_later_build() {
    let site = busy_site();
    let clean = site.build();
    fs::create_dir(site.outside("small")).unwrap();
    let script = r#"mount -t tmpfs -o "$1" none ../small || exit 9
        "$0" $2 --cache-dir ../small >../first 2>&1
        mount -o remount,size=64m,nr_inodes=9999 ../small && "$0" $2 --cache-dir ../small"#;
    let sizes = [4, 16, 40, 100, 200, 400, 600, 640].map(|size| format!("size={size}k"));
    for (round, limit) in sizes
        .into_iter()
        .chain([3, 9, 12, 16, 20, 25, 30].map(|count| format!("size=64m,nr_inodes={count}")))
        .enumerate()
    {
        let line = build_line(&site, &format!("round{round}"));
        assert_eq!(
            digest(
                Running::start(site.tool("unshare").args(["-rm", "sh", "-c", script, PROGRAM, &limit, &line])).finish()
            ),
            clean
        );
        let first = site.read("../first");
        assert!(first.contains("No space left") && first.contains("hint"), "{limit}: {first}");
    }
}

#[test]
fn four_builds_at_once_agree_and_run_a_builder_once() {
    let site = busy_site();
    let clean = digest(site.on_another_machine().run(&build_line(&site, "clean")));
    let mut builds: Vec<Running> = (0..4).map(|_| site.spawn("build --json")).collect();
    let summaries: Vec<_> = builds.iter_mut().map(|build| build.finish().ok().summary()).collect();
    summaries.iter().for_each(|summary| assert_eq!(summary.digests("train"), [&*clean]));
    assert_eq!(summaries.iter().filter(|summary| summary.ran().contains(&"build:made")).count(), 1);
}

#[test]
fn gc_beside_builds_harms_none() {
    let site = busy_site();
    let clean = site.build();
    std::thread::scope(|scope| {
        let site = &site;
        let build = |name: &'static str| {
            move || (0..4).map(|n| digest(site.run(&build_line(site, &format!("{name}{n}"))))).collect::<Vec<_>>()
        };
        let builders = ["a", "b"].map(|name| scope.spawn(build(name)));
        while !builders.iter().all(|builder| builder.is_finished()) {
            site.run("gc --all").ok();
        }
        builders.into_iter().for_each(|builder| assert_eq!(builder.join().unwrap(), [&*clean; 4]));
    });
    site.run("gc --all").ok();
    assert_eq!(cached_files(&site), [""; 0].map(PathBuf::from));
}
