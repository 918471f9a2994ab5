//! Local ranks share one copy of their packages, and none can change it for another rank or a later run.

use std::os::unix::fs::MetadataExt;

use crate::harness::{PROGRAM, Project, Running, shell};
use crate::wheels::{Wheel, python_project};

const BULK_BYTES: usize = 4 << 20;

/// Rank 0 tries to overwrite a package and to add one. After that each rank says what it sees.
const MAIN: &str = r#"
import os, pathlib, time
done = pathlib.Path(os.environ["PODWRIGHT_OUTPUT"], "done")
if os.environ["PODWRIGHT_RANK"] == "0":
    pathlib.Path(".python/added.py").touch()
    try:
        pathlib.Path(".python/large/__init__.py").write_text("VERSION = 'changed'")
    except PermissionError:
        pass
    done.touch()
while not done.exists():
    time.sleep(0.02)
import large
print(large.VERSION, os.path.exists(".python/added.py"))
"#;

fn project() -> Project {
    let project =
        python_project("python: {}", "large\n", [Wheel::new("large", "1.0").file("large/bulk", vec![1; BULK_BYTES])]);
    project
        .write("podwright.yaml", project.read("podwright.yaml") + "        replicas: 3\n")
        .write("app/main.py", MAIN);
    project
}

/// `wrapper` is a command that runs its arguments as some user.
#[track_caller]
fn assert_shared_and_safe(wrapper: &[&str]) {
    let project = project();
    for edit in ["# first", "# second"] {
        project.write("app/main.py", format!("{MAIN}{edit}\n"));
        let output = Running::start(project.tool(wrapper[0]).args(&wrapper[1..]).args([PROGRAM, "run"])).finish().ok();
        assert_eq!([output.log("job/main-1"), output.log("job/main-2")], [["1.0 False"], ["1.0 False"]]);
        assert!(output.log("job/main-0")[0].ends_with("True"));
    }
    let copies = shell(project.tool("find").arg(project.state()).args(["-type", "f", "-name", "bulk"]));
    assert_eq!(copies.lines().count(), 1, "{copies}");
    assert_eq!(std::fs::metadata(copies).unwrap().size(), BULK_BYTES as u64);

    let gc = Running::start(project.tool(wrapper[0]).args(&wrapper[1..]).args([PROGRAM, "gc", "--all"])).finish();
    gc.ok().says("removed 2 finished runs");
    assert_eq!(project.state().join("files").read_dir().unwrap().count(), 0);
}

#[test]
#[ignore = "needs uv, Python and user namespaces"]
fn an_ordinary_users_ranks_link_to_read_only_packages() {
    assert_shared_and_safe(&["unshare", "--map-user=1000", "--map-group=1000"]);
}

#[test]
#[ignore = "needs uv, Python and root"]
fn roots_ranks_get_an_overlay() {
    assert_shared_and_safe(&["env"]);
}

#[test]
#[ignore = "needs uv, Python and root"]
fn roots_ranks_get_a_copy_where_mounting_is_not_allowed() {
    let project = project();
    let without_mounts = ["--bounding-set=-sys_admin", PROGRAM, "run"];
    let output = Running::start(project.tool("setpriv").args(without_mounts)).finish().ok();
    assert_eq!([output.log("job/main-0"), output.log("job/main-1")], [["changed True"], ["1.0 False"]]);
}
