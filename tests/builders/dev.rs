//! Python and Nix builds reach warm ranks.

use crate::harness::dev::Dev;
use crate::harness::{Project, suite_setting};
use crate::nix;
use crate::wheels::{Wheel, python_project};

fn packages_and_code() -> Project {
    let version = |number: &str| Wheel::new("tool", number).file(&format!("tool/only_{}.py", &number[..1]), "");
    let project = python_project("python: {}", "tool==1.0\n", [version("1.0"), version("2.0")]);
    let main =
        "import os, tool, word\nprint('has', word.WORD, *[n for n in os.listdir(tool.__path__[0]) if 'only' in n])";
    project.write("app/main.py", main).write("app/word.py", "WORD = 0");
    project
}

fn check_python(project: &Project, flags: &str) {
    let mut dev = Dev::start(project, flags);
    dev.wait_for("has 0 only_1.py\n");
    // Of one length, and several in one second, which a .pyc cannot tell apart.
    for number in 1..5 {
        project.write("app/word.py", format!("WORD = {number}"));
        dev.wait_for(&format!("has {number} only_1.py\n"));
    }
    assert_eq!(dev.running.printed().matches("build:app:packages").count(), 1);
    project.write("app/requirements.txt", "tool==2.0\n");
    dev.wait_for("has 4 only_2.py\n").never_said("replacing").interrupt();
}

#[test]
#[ignore = "needs uv and Python"]
fn python_code_and_packages_change_under_a_local_rank() {
    let project = packages_and_code();
    check_python(&project, "");
    project.write("app/requirements.txt", "tool==1.0\n").run("run").ok().says("has 4 only_1.py\n");
}

#[test]
#[ignore = "needs uv, Python and the test cluster"]
fn python_code_and_packages_change_in_a_pod() {
    check_python(&packages_and_code().on_cluster(), &format!("--set base={}/base/debian:1", suite_setting("REGISTRY")));
}

#[test]
#[ignore = "needs Nix and the test cluster"]
fn a_new_nix_closure_reaches_a_pod() {
    let cluster = nix::project(nix::FILE).on_cluster();
    let mut dev = Dev::start(&cluster, &format!("--set base={}/base/busybox:1", suite_setting("REGISTRY")));
    dev.wait_for("one deep");
    cluster.write("app/text", "two").replace("app/packages.nix", "echo deep", "echo deeper");
    dev.wait_for("two deeper").never_said("replacing").interrupt();
}
