//! Puts the fixtures where Podwright looks for them, and compares its answers with the stored ones.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::harness::{OnCluster, Project, REPOSITORY, shell};

/// Part of every cluster run's key, so it cannot differ from test to test.
const REPOSITORY_OF_IMAGES: &str = "localhost:5001/released/app";

pub(crate) fn path(relative: &str) -> PathBuf {
    Path::new(REPOSITORY).join("tests/released").join(relative)
}

pub(crate) fn stored_text(relative: &str) -> String {
    fs::read_to_string(path("stored").join(relative)).unwrap()
}

pub(crate) fn stored_json(relative: &str) -> Value {
    serde_json::from_str(&stored_text(relative)).unwrap()
}

pub(crate) fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    shell(Command::new("cp").arg("-RP").arg(from.join(".")).arg(to));
}

/// A copy of `project/` whose workflow is `file`.
pub(crate) fn project(file: &str) -> Project {
    let mut project = Project::empty();
    copy_folder(&path("project"), &project.root());
    fs::rename(project.path(file), project.path("podwright.yaml")).unwrap();
    project.set("PASSED", "world").set("CUDA_VISIBLE_DEVICES", "0,1");
    project
}

pub(crate) fn in_containers(file: &str) -> Project {
    let mut project = project(file);
    // Podman's default limits on files and processes may be above what this machine lets it set.
    project.write("../containers.conf", "[containers]\ndefault_ulimits = []\n");
    let configuration = project.outside("containers.conf");
    project.set("CONTAINERS_CONF", configuration.display());
    project.set("PODWRIGHT_BACKEND", "container").set("PODWRIGHT_ENGINE", "podman");
    project
}

pub(crate) fn on_cluster(file: &str) -> OnCluster {
    let mut cluster = project(file).on_cluster();
    cluster.project.set("PODWRIGHT_REGISTRY", REPOSITORY_OF_IMAGES);
    cluster
}

/// Today's summary may have more fields than the released one. `is_same` compares the values that both have.
#[track_caller]
pub(crate) fn assert_has_fields(today: &Value, released: &Value, place: &str, is_same: fn(&Value, &Value) -> bool) {
    match (today, released) {
        (Value::Object(today), Value::Object(released)) => {
            for (name, value) in released {
                assert!(today.contains_key(name), "{place}.{name} is gone");
                assert_has_fields(&today[name], value, &format!("{place}.{name}"), is_same);
            }
        }
        (Value::Array(today), Value::Array(released)) => {
            assert_eq!(today.len(), released.len(), "the length of {place}");
            for (index, value) in released.iter().enumerate() {
                assert_has_fields(&today[index], value, &format!("{place}[{index}]"), is_same);
            }
        }
        _ => assert!(is_same(today, released), "{place} is {today}, and was {released}"),
    }
}
