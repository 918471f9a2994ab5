//! Gives a test a real engine with a store of its own, or a machine with no engine.

use std::fs;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;

use podwright_registry_mock::Registry;

use crate::harness::{Project, shell, suite_setting};

/// The engines that every step is tried with. Docker is tried only where a daemon is set aside for the tests.
pub(crate) fn engines() -> Vec<&'static str> {
    let mut engines = vec!["podman", "buildah"];
    if std::env::var_os("PODWRIGHT_TEST_DOCKER_HOST").is_some() {
        engines.push("docker");
    }
    engines
}

pub(crate) fn real_base(name: &str) -> String {
    format!("{}/base/{name}:1", suite_setting("REGISTRY"))
}

/// A project that builds with an engine, and whose images can be run with Podman.
pub(crate) struct WithEngine(Project);

impl WithEngine {
    pub(crate) fn new(mut project: Project, engine: &str) -> Self {
        use_engine(&mut project, engine);
        Self(project)
    }

    /// What the shell command prints in the image, which Podman pulls from the registry.
    #[track_caller]
    pub(crate) fn printed_in(&self, image: &str, script: &str) -> String {
        let options = ["run", "--rm", "--quiet", "--tls-verify=false", "--network=none", "--entrypoint=/bin/sh"];
        shell(self.tool("podman").args(options).args([image, "-ec", script]))
    }

    /// Builds, and runs the shell command in the result.
    #[track_caller]
    pub(crate) fn built_image_prints(&self, script: &str) -> String {
        self.printed_in(&self.summary("build").images("job")[0], script)
    }
}

pub(crate) fn use_engine(project: &mut Project, engine: &str) {
    let store = project.outside("engine");
    // Podman's default limits may be above what this machine lets it set. Its temporary folder holds its locks.
    let containers =
        format!("[containers]\ndefault_ulimits = []\nnetns = \"host\"\n[engine]\ntmp_dir = {:?}\n", store.join("tmp"));
    let storage = format!(
        "[storage]\ndriver = \"overlay\"\ngraphroot = {:?}\nrunroot = {:?}\n\
         [storage.options.overlay]\nskip_mount_home = \"true\"\n",
        store.join("graph"),
        store.join("run")
    );
    for (variable, name, text) in
        [("CONTAINERS_CONF", "containers.conf", containers), ("CONTAINERS_STORAGE_CONF", "storage.conf", storage)]
    {
        let path = project.outside(name);
        fs::write(&path, text).unwrap();
        project.set(variable, path.display());
    }
    if engine == "docker" {
        project.set("DOCKER_HOST", suite_setting("DOCKER_HOST"));
    }
    project.set("PODWRIGHT_ENGINE", engine);
}

impl Deref for WithEngine {
    type Target = Project;

    fn deref(&self) -> &Project {
        &self.0
    }
}

impl DerefMut for WithEngine {
    fn deref_mut(&mut self) -> &mut Project {
        &mut self.0
    }
}

/// The same project with an empty cache, and no program at all on its `PATH`.
pub(crate) fn machine_without_engine(project: &Project) -> Project {
    let mut other = project.on_another_machine();
    remove_engines(&mut other);
    other
}

pub(crate) fn remove_engines(project: &mut Project) {
    let empty: PathBuf = project.outside("no-programs");
    fs::create_dir_all(&empty).unwrap();
    project.env.remove("PODWRIGHT_ENGINE");
    project.set("PATH", empty.display());
}

/// Copies a real base into the mock as `NAME:1`, with changes to its configuration as `crane mutate` takes them.
pub(crate) fn copy_busybox(registry: &Registry, name: &str, changes: &[&str]) -> String {
    let copy = format!("{}/{name}:1", registry.host());
    shell(Project::empty().tool("crane").args(["mutate", &real_base("busybox"), "--tag", &copy]).args(changes));
    copy
}
