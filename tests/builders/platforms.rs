//! Jobs whose ranks differ in architecture.

use podwright_registry_mock::Registry;

use crate::harness::{Project, shell, suite_setting};
use crate::images::{Image, platforms, tar, two_platform_base};
use crate::workspace::{pushing_to, workflow};

const MIXED: &str = "
version: 1
name: mixed
params: {base: scratch}
workspaces:
  made: {path: made, script: {command: 'echo $PODWRIGHT_PLATFORM > platform', outputs: [platform]}}
  plain: {path: plain}
jobs:
  job:
    roles:
      - name: worker
        replicas: 3
        image: ${{ params.base }}
        workspaces: [made, plain]
        command: [cat, platform]
        overrides: [{index: 2, platform: linux/arm64}, {index: 1, platform: linux/amd64}]
";

#[test]
fn a_builder_runs_once_for_each_platform_and_plain_files_once() {
    let registry = Registry::start();
    let project = pushing_to(&registry, Project::new(MIXED));
    project.write("made/source", "").write("plain/text", "same");
    let summary = project.summary(&format!("render --set base={}", two_platform_base(&registry, &[])));
    let ran = |stem: &str| summary.ran().iter().filter(|id| id.starts_with(stem)).count();
    assert_eq!((ran("build:made"), ran("build:plain"), ran("patch")), (2, 1, 2), "{summary:?}");

    let pods: Vec<_> = summary.0["objects"].as_array().unwrap().iter().filter(|it| it["kind"] == "Pod").collect();
    for (rank, architecture) in ["amd64", "amd64", "arm64"].into_iter().enumerate() {
        let image = Image::pull(&registry, &summary.images("job")[rank]);
        assert_eq!(image.config["architecture"], architecture);
        assert_eq!(image.text("variant"), architecture);
        assert_eq!(image.text("ws/made/platform"), format!("linux/{architecture}"));
        assert_eq!(pods[rank]["spec"]["nodeSelector"]["kubernetes.io/arch"], architecture);
    }
}

#[test]
fn a_program_for_another_architecture_is_refused() {
    let registry = Registry::start();
    registry.put_image("foreign", "1", platforms()[1], &[tar(&[("file", "")])]);
    let settings = "script: {command: [cp, /bin/cat, tool], outputs: [tool]}";
    let project = pushing_to(&registry, Project::new(&workflow(settings, "[./tool]")));
    let output = project.write("app/source", "").run(&format!("build --json --set base={}/foreign:1", registry.host()));
    assert_eq!(
        (output.summary().results("patch"), output.summary().results("push")),
        (vec!["failed"], vec!["skipped"])
    );
    output.exits(1).says("tool of workspace \"app\" is built for").says(platforms()[1]).says("PODWRIGHT_PLATFORM");
}

#[test]
fn a_missing_rust_target_is_named_with_the_way_to_add_it() {
    let project = Project::new(&(workflow("cargo: {}", "[app]") + "        platform: linux/s390x\n"));
    project.cargo_program("app", "").run("build").exits(1).says("rustup target add s390x-unknown-linux-gnu");
}

#[test]
fn the_mixed_example_runs_on_this_machine() {
    let output = Project::example("mixed-architectures").run("run").ok();
    assert_eq!(output.log("hello/worker-2"), [format!("rank 2 runs on {}", std::env::consts::ARCH)]);
}

#[test]
#[ignore = "needs Rust and gcc for aarch64, and qemu"]
fn the_arm64_image_of_the_mixed_example_runs_under_qemu() {
    let registry = Registry::start();
    let mut project = pushing_to(&registry, Project::example("mixed-architectures"));
    project.set("PATH", format!("{}/bin:{}", suite_setting("CROSS_RUST"), project.env["PATH"]));
    let line = format!("build --set base={}", two_platform_base(&registry, &[]));
    let images = project.summary(&line).images("hello");
    assert_eq!(images[0], images[1]);
    let run = |rank: usize, starter: &str| {
        project.write_program("program", &Image::pull(&registry, &images[rank]).files["ws/hello/bin/hello"]);
        shell(project.tool(starter).arg("./program").env("PODWRIGHT_RANK", rank.to_string()))
    };
    assert_eq!(run(0, "env"), "rank 0 runs on x86_64");
    assert_eq!(run(2, "qemu-aarch64-static"), "rank 2 runs on aarch64");

    project.replace("podwright.yaml", "static: true", "static: true, target: x86_64-unknown-linux-gnu");
    project.run(&line).exits(1).says("is built for amd64").says("is linux/arm64");
}
