//! Learning what a base holds, and building one from steps or a Dockerfile.

#[path = "../harness/mod.rs"]
mod harness;
#[path = "../builders/images.rs"]
#[allow(dead_code, reason = "the builders' tests use the rest")]
mod images;

mod dockerfiles;
mod engines;
mod inspection;
mod steps;
mod without_engine;

use podwright_registry_mock::Registry;

use crate::harness::Project;

/// The workspace `app` with these settings, and the rank `job/main-0` on this image. It pushes to the repository `team`.
fn project(registry: &Registry, image: &str, workspace: &str) -> Project {
    let mut project = Project::new(&format!(
        "version: 1\nname: test\nworkspaces:\n  app: {{path: app, {workspace}}}\njobs:\n  job:\n    roles:\n      \
         - name: main\n        workspaces: [app]\n        command: [cat, text]\n        image: {image}\n"
    ));
    project.set("PODWRIGHT_REGISTRY", format!("{}/team", registry.host()));
    project.write("app/text", "first\n");
    project
}

/// How often the blob was downloaded since the registry's log was cleared.
fn downloads(registry: &Registry, digest: &str) -> usize {
    registry.requests().iter().filter(|request| request.method == "GET" && request.path.ends_with(digest)).count()
}
