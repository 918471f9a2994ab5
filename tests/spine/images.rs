//! What is built and uploaded, and what is not.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use podwright_registry_mock::Registry;

use crate::harness::{PROGRAM, Project, Running};

const WORKFLOW: &str = "
version: 1
name: test
registry: HOST/images
params: {lr: 1}
workspaces: {a: {path: a}, b: {path: b}}
jobs:
  job:
    defaults: {image: HOST/base:1, command: [run, '${{ params.lr }}']}
    roles:
      - {name: first, workspaces: [a]}
      - {name: second, workspaces: [a], env: {ONLY: here}}
      - {name: third, workspaces: [b]}
";

fn set_up() -> (Registry, Project) {
    let registry = Registry::start();
    registry.put_image("base", "1", "linux/amd64", &[vec![0; 1024], vec![0; 2048]]);
    let project = Project::new(&WORKFLOW.replace("HOST", &registry.host()));
    project.write("a/main.py", "one").write("a/lib/util.py", "two").write("b/data.txt", "three");
    (registry, project)
}

#[test]
fn the_quick_start_runs_and_is_then_cached() {
    let project = Project::example("quickstart");
    let first = project
        .run("run --oci-layout images --json")
        .ok()
        .says("[count/leader-0] 2 workers counted 23 words")
        .summary();
    assert_eq!(first.results("patch"), ["ran", "ran"]);
    first
        .digests("count")
        .iter()
        .for_each(|digest| assert!(project.path("images/blobs").join(digest.replace(':', "/")).exists()));
    assert_eq!(project.summary("run --oci-layout images").ran(), [""; 0]);

    let plain = project.summary("run");
    assert_eq!((plain.stages("patch").len(), plain.stages("resolve").len()), (0, 0));
    assert!(plain.ranks("count", "image").iter().all(|image| image.is_null()));
}

#[test]
fn roles_with_the_same_base_and_workspaces_share_one_patch_and_push() {
    let (_registry, project) = set_up();
    let summary = project.summary("build");
    assert_eq!([summary.results("patch"), summary.results("push")], [["ran", "ran"]; 2]);
    let images = summary.images("job");
    assert!(images[0] == images[1] && images[0] != images[2]);
}

#[test]
fn base_layers_are_mounted_and_never_downloaded() {
    let (registry, project) = set_up();
    project.summary("build");
    let base: serde_json::Value = serde_json::from_slice(&registry.manifest("base", "1").unwrap()).unwrap();
    for layer in base["layers"].as_array().unwrap() {
        let hex = &layer["digest"].as_str().unwrap()[7..];
        let requests =
            registry.requests().into_iter().filter(|request| request.path.contains(hex) || request.query.contains(hex));
        let moves: Vec<_> = requests
            .filter(|request| request.method != "HEAD")
            .map(|request| (request.method, request.status))
            .collect();
        assert_eq!(moves, [("POST".to_owned(), 201)]);
    }
}

#[test]
fn editing_one_workspace_keeps_the_other_image() {
    let (_registry, project) = set_up();
    let before = project.summary("build").images("job");
    let summary = project.write("b/data.txt", "four").summary("build");
    assert_eq!(summary.ran(), ["build:b", "patch:job/third", "push:job/third"]);
    assert_eq!(summary.reason("build:b"), "data.txt changed");
    let after = summary.images("job");
    assert!(after[..2] == before[..2] && after[2] != before[2]);
}

#[test]
fn a_command_a_param_or_an_mtime_builds_and_uploads_nothing() {
    let (registry, project) = set_up();
    let before = project.summary("build").images("job");
    registry.clear_log();
    project.replace("podwright.yaml", "[run,", "[walk,").replace("podwright.yaml", "name: third", "name: renamed");
    project.set_age("a/main.py", 999);
    let summary = project.summary("build --set lr=2");
    assert_eq!((summary.ran(), summary.uploaded(), summary.images("job")), (vec![], 0, before));
    assert!(registry.requests().iter().all(|request| request.method == "HEAD"));
}

#[test]
fn an_edit_that_keeps_size_and_mtime_is_noticed() {
    let (_registry, project) = set_up();
    // The stat cache remembers only files that are some seconds old.
    std::thread::sleep(Duration::from_secs(3));
    let before = project.summary("build").images("job");
    let modified = project.path("a/main.py").metadata().unwrap().modified().unwrap();
    fs::File::open(project.write("a/main.py", "uno").path("a/main.py")).unwrap().set_modified(modified).unwrap();
    assert_ne!(project.summary("build").images("job")[0], before[0]);
}

#[test]
fn another_folder_umask_and_cache_give_the_same_digests() {
    let (_registry, project) = set_up();
    let other = project.on_another_machine();
    fs::set_permissions(other.path("a/main.py"), fs::Permissions::from_mode(0o600)).unwrap();
    fs::set_permissions(other.path("a/lib"), fs::Permissions::from_mode(0o700)).unwrap();
    let there = Running::start(other.tool("sh").args(["-c", "umask 077 && exec \"$0\" build --json", PROGRAM]))
        .finish()
        .ok()
        .summary();
    assert_eq!(project.summary("build").images("job"), there.images("job"));
}

#[test]
fn a_failure_skips_only_what_depends_on_it() {
    let (_registry, project) = set_up();
    project.replace("podwright.yaml", "b: {path: b}", "b: {path: b, script: {command: exit 3, outputs: [x]}}");
    let summary = project.run("build --json").exits(1).summary();
    assert_eq!(summary.results("push"), ["ran", "skipped"]);
    assert_eq!((summary.reason("push:job/third"), summary.0["status"].as_str()), ("build:b failed", Some("failed")));
}

#[test]
fn two_workspaces_may_not_put_different_files_at_one_path() {
    let (_registry, project) = set_up();
    project.replace("podwright.yaml", "b: {path: b}", "b: {path: b, dest: /ws/a}").replace(
        "podwright.yaml",
        "[b]",
        "[a, b]",
    );
    project.write("b/main.py", "one").summary("build");
    project.write("b/main.py", "other");
    ["build", "run"].iter().for_each(|line| _ = project.run(line).exits(2).says("different files at /ws/a/main.py"));
}

#[test]
fn after_any_edits_a_warm_build_equals_a_cold_one() {
    for seed in 0..4 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let project = Project::new(
            "{version: 1, name: t, workspaces: {w: {path: w}}, jobs: {j: {roles: [{name: r, image: scratch, workspaces: [w], command: [x]}]}}}",
        );
        project.write("w/keep", "");
        for step in 0..15 {
            for _ in 0..rng.usize(1..5) {
                edit_at_random(&project, &mut rng);
            }
            let warm = project.summary("build").digests("j");
            assert_eq!(
                warm,
                project.summary(&format!("build --cache-dir ../cold-{step}")).digests("j"),
                "seed {seed}, step {step}"
            );
        }
    }
}

/// Edits that the file system refuses, such as a folder under a file, are simply not made.
fn edit_at_random(project: &Project, rng: &mut fastrand::Rng) {
    let mut path = || {
        project.path("w").join(
            std::iter::repeat_n(0, rng.usize(1..4))
                .map(|_| ["a", "b", "c.py"][rng.usize(..3)])
                .collect::<std::path::PathBuf>(),
        )
    };
    let (one, other) = (path(), path());
    _ = fs::create_dir_all(one.parent().unwrap());
    _ = match rng.u32(0..9) {
        0 => fs::rename(one, other),
        1 => fs::remove_file(one),
        2 => fs::remove_dir_all(one),
        3 => std::os::unix::fs::symlink("nowhere/at/all", one),
        4 => fs::set_permissions(one, fs::Permissions::from_mode([0o755, 0o744][rng.usize(..2)])),
        5 => fs::write(project.path("w/.gitignore"), ["", "b", "*.py"][rng.usize(..3)]),
        // Sizes on both sides of those at which layers are split.
        _ => fs::write(one, vec![rng.u8(..3); [0, 9, 9, 200 << 10, 200 << 10, 4 << 20][rng.usize(..6)]]),
    };
}

#[test]
fn a_builders_daemon_is_not_waited_for_and_its_logins_are_not_shown() {
    let (_registry, project) = set_up();
    let script = format!(
        "echo https://tok3n@a/ and ssh://me:pw@b; setsid sh -c 'touch $HOME/up; {}' & until [ -e $HOME/up ]; do sleep 0.02; done; exit 1",
        crate::WAIT_FOR_GO
    );
    let builder = serde_json::json!({"path": "b", "script": {"command": script, "outputs": ["x"]}});
    project.replace("podwright.yaml", "{path: b}", &builder.to_string());
    project.run("build").exits(1).says("https://[hidden]@a/ and ssh://[hidden]@b");
    crate::go(&project);
    // Lets the daemon see that before its folder goes.
    std::thread::sleep(Duration::from_millis(200));
}
