//! `image: {dockerfile}`, with real engines.

use podwright_registry_mock::Registry;
use serde_json::json;

use crate::engines::{WithEngine, copy_busybox, engines, machine_without_engine, real_base};
use crate::harness::Project;
use crate::images::{Image, base};
use crate::project;

#[test]
#[ignore = "needs Podman, Buildah and the test registry"]
fn a_target_is_built_from_its_stages_arguments_and_files() {
    for engine in engines() {
        let registry = Registry::start();
        let tools = base(&registry, "tools", &[("tool", "tool\n")]);
        let args = json!({"BASE": real_base("busybox"), "WORD": "a b,c=$d \"e\"", "API_TOKEN": "hunter2hunter2"});
        let image = json!({"dockerfile": "docker/Dockerfile", "context": ".", "target": "train", "args": args});
        let project = WithEngine::new(project(&registry, &image.to_string(), ""), engine);
        let dockerfile = format!(
            "ARG BASE\nFROM {host}/absent:1 AS docs\nRUN false\n\
             FROM $BASE AS maker\nARG WORD\nRUN echo \"$WORD\" > /word\n\
             FROM ${{BASE}} AS train\nARG API_TOKEN\nCOPY --from=1 /word /word\nCOPY --from={tools} /tool /tool\n\
             COPY conf /conf\nRUN echo $API_TOKEN\nENV MODE=train\nUSER 1000\nENTRYPOINT [\"/init\"]\n\
             FROM train AS test\nRUN false\n",
            host = registry.host()
        );
        project
            .write("docker/Dockerfile", dockerfile)
            .write("conf/a", "")
            .write("conf/b.log", "")
            .write("conf/keep.log", "");
        project.write(".dockerignore", "conf/a").write("docker/Dockerfile.dockerignore", "**/*.log\n!conf/keep.log\n");
        std::fs::create_dir(project.path("conf/empty")).unwrap();

        let output = project.run("build -v --json").ok().never_says("hunter2");
        let image = output.summary().images("job").remove(0);
        let printed = project.printed_in(&image, "cat /word /tool /ws/app/text; ls /conf; echo $MODE $(id -u)");
        assert_eq!(printed, "a b,c=$d \"e\"\ntool\nfirst\na\nempty\nkeep.log\ntrain 1000", "{engine}");
        let config = Image::pull(&registry, &image).config;
        assert_eq!(config["config"]["Entrypoint"], json!(["/init"]), "{engine}");
        assert!(!config.to_string().contains("hunter2"), "{engine}: {config}");
        assert_eq!(machine_without_engine(&project).summary("build").images("job"), [image]);
    }
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn only_what_the_build_reads_causes_a_rebuild() {
    const STAGE: &str = "build:base Dockerfile";
    let registry = Registry::start();
    let project = WithEngine::new(project(&registry, "{dockerfile: Dockerfile, args: {N: '1'}}", ""), "podman");
    let parent = copy_busybox(&registry, "parent", &[]);
    project.write("Dockerfile", format!("FROM {parent}\nARG N\nCOPY req*.txt conf /in/\n"));
    project.write("req.txt", "").write("conf/a", "").write(".dockerignore", "conf/*.log\n").summary("build");

    /// The change, and a part of the reason for the rebuild, or `None` if there must be none.
    type Change = (fn(&Project) -> &Project, Option<&'static str>);
    let changes: [Change; 8] = [
        (|project| project.write("app/text", "edited").write("notes.md", ""), None),
        (|project| project.write("conf/run.log", ""), None),
        (
            |project| {
                project.write("Dockerfile", format!("\u{feff}{}", project.read("Dockerfile").replace('\n', "\r\n")))
            },
            None,
        ),
        (|project| project.write("req.txt", "torch"), Some("req.txt")),
        (|project| project.write("req-gpu.txt", ""), Some("req-gpu.txt")),
        (|project| project.write(".dockerignore", ""), Some("conf/run.log")),
        (|project| project.replace("podwright.yaml", "N: '1'", "N: '2'"), Some("argument N")),
        (|project| project.replace("Dockerfile", "/in/", "/out/"), Some("the Dockerfile")),
    ];
    for (position, (change, reason)) in changes.into_iter().enumerate() {
        let summary = change(&project).summary("build");
        assert_eq!(summary.ran().contains(&STAGE), reason.is_some(), "{position}: {summary:?}");
        assert!(summary.reason(STAGE).contains(reason.unwrap_or("unchanged")), "{position}: {summary:?}");
    }
    assert_eq!(project.built_image_prints("ls /out; cat /out/req.txt"), "a\nreq-gpu.txt\nreq.txt\nrun.log\ntorch");
}

#[test]
#[ignore = "needs Podman, Buildah and the test registry"]
fn the_build_uses_the_pinned_images_and_not_what_their_tags_name_now() {
    for engine in engines() {
        let registry = Registry::start();
        let put_images = |mark: &str| {
            (
                copy_busybox(&registry, "parent", &[&format!("--env=MARK={mark}")]),
                base(&registry, "tools", &[("tool", mark)]),
            )
        };
        let (parent, tools) = put_images("old");
        let project = WithEngine::new(project(&registry, "{dockerfile: Dockerfile}", ""), engine);
        project.write("Dockerfile", format!("FROM {parent}\nCOPY --from={tools} /tool /tool\n")).run("lock").ok();
        put_images("new");
        assert_eq!(project.built_image_prints("echo $MARK $(cat /tool)"), "old old", "{engine}");
        project.run("lock --update").ok();
        assert_eq!(project.built_image_prints("echo $MARK $(cat /tool)"), "new new", "{engine}");
    }
}

#[test]
#[ignore = "needs Podman and Buildah"]
fn a_dockerfile_may_start_from_scratch() {
    for engine in engines() {
        let registry = Registry::start();
        let project = WithEngine::new(project(&registry, "{dockerfile: Dockerfile}", ""), engine);
        project.write("Dockerfile", "FROM scratch\nCOPY link /data\n").write("real/data", "behind the link");
        std::os::unix::fs::symlink("real/data", project.path("link")).unwrap();
        assert_eq!(Image::pull(&registry, &project.summary("build").images("job")[0]).text("data"), "behind the link");
    }
}

#[test]
#[ignore = "needs Podman, Buildah and the test registry"]
fn an_engines_own_cache_does_not_hide_a_change() {
    for engine in engines() {
        let registry = Registry::start();
        let project = WithEngine::new(project(&registry, "{dockerfile: Dockerfile, args: {N: one}}", ""), engine);
        let start = format!("FROM {}\nARG N\nRUN echo $N > /argument\n", real_base("busybox"));
        let mounting = "RUN --mount=type=bind,source=word,target=/mounted cp /mounted /word";
        // Docker's classic builder has no mounts.
        for step in ["COPY word /word", mounting].iter().take(if engine == "docker" { 1 } else { 2 }) {
            project.write("Dockerfile", format!("{start}{step}\n"));
            for word in ["old", "new"] {
                project.write("word", word);
                assert_eq!(project.built_image_prints("cat /word"), word, "{engine}: {step}");
            }
        }
        project.replace("podwright.yaml", "N: one", "N: two");
        assert_eq!(project.built_image_prints("cat /argument"), "two");
    }
}
