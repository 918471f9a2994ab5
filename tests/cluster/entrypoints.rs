//! `entrypoint: image`, on a base whose entrypoint sets a variable and then runs its arguments.

use serde_json::json;

use crate::base;
use crate::containers::in_containers;
use crate::harness::{Output, Project, shell, suite_setting};

fn project() -> Project {
    let image = format!("{}/entrypoint:{:x}", suite_setting("REGISTRY"), fastrand::u32(..));
    let command = "echo \"set up: ${SET_UP:-no}\"";
    let roles = json!([
        {"name": "replaced", "command": command},
        {"name": "kept", "command": command, "entrypoint": "image"},
    ]);
    let job = json!({"defaults": {"image": image}, "roles": roles});
    let project = Project::new(&json!({"version": 1, "name": "entry", "jobs": {"job": job}}).to_string());
    shell(project.tool("crane").args(["mutate", &base("busybox"), "--entrypoint=env,SET_UP=yes", "--tag", &image]));
    project
}

#[track_caller]
fn assert_only_one_role_is_set_up(output: &Output) {
    assert_eq!([output.log("job/replaced-0"), output.log("job/kept-0")], [["set up: no"], ["set up: yes"]]);
}

#[test]
#[ignore = "needs the test cluster"]
fn a_pod_keeps_the_images_entrypoint_on_request() {
    assert_only_one_role_is_set_up(&project().on_cluster().run("run").ok());
}

#[test]
#[ignore = "needs Podman and the test registry"]
fn a_container_keeps_the_images_entrypoint_on_request() {
    let project = in_containers(project());
    assert_only_one_role_is_set_up(&project.run("run").ok());
    project.run("gc --all").ok();
}

#[test]
#[ignore = "needs the test cluster"]
fn the_words_after_two_hyphens_follow_an_images_own_command() {
    let mut roles = Vec::new();
    let project = Project::empty();
    for (name, options) in [
        ("list", &["--entrypoint=printf,<%s>\\n", "--cmd=own"][..]),
        ("shell", &["--cmd=/bin/sh,-c,printf '<%s>\\n' own"]),
    ] {
        let image = format!("{}/entrypoint:{:x}", suite_setting("REGISTRY"), fastrand::u32(..));
        shell(project.tool("crane").args(["mutate", &base("busybox"), "--tag", &image]).args(options));
        roles.push(json!({"name": name, "image": image}));
    }
    project
        .write("podwright.yaml", json!({"version": 1, "name": "entry", "jobs": {"job": {"roles": roles}}}).to_string());
    let cluster = project.on_cluster();
    let output = cluster.run("run -- $(PODWRIGHT_POD_IP) it's").ok();
    for rank in ["job/list-0", "job/shell-0"] {
        assert_eq!(output.log(rank), ["<own>", "<$(PODWRIGHT_POD_IP)>", "<it's>"]);
    }
}
