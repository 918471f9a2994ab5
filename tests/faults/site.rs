//! A project with one workspace, and a registry that holds its base and takes its images.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use podwright_registry_mock::{Logged, Registry};

use crate::harness::{Output, PROGRAM, Project, Running, shell};
use crate::images::{Pulled, layer};

pub(crate) struct Site {
    pub project: Project,
    pub registry: Registry,
}

impl std::ops::Deref for Site {
    type Target = Project;

    fn deref(&self) -> &Project {
        &self.project
    }
}

pub(crate) fn noise(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

pub(crate) fn digest(output: Output) -> String {
    output.ok().summary().digests("train").remove(0)
}

/// Puts the usual base at `base:1`, and returns its one layer's digest.
pub(crate) fn put_base(registry: &Registry) -> String {
    let tar = layer(&["bin/ 755 0", &format!("bin/sh = {:?}", noise(0, 40_000))]);
    let manifest = registry.put_image("base", "1", "linux/amd64", &[tar]);
    Pulled::from(registry, "base", &manifest).layer_digests().remove(0)
}

impl Site {
    pub(crate) fn new() -> Self {
        let mut site = Self { project: Project::empty(), registry: Registry::start() };
        put_base(&site.registry);
        site.project.set("PODWRIGHT_REGISTRY", format!("{}/app", site.host()));
        site.write("code/train.py", "print('train')\n");
        site.describe("{host}/base:1", "", "");
        site
    }

    /// The digest of a new site's image, built with nothing in the way.
    pub(crate) fn clean_digest() -> &'static str {
        static DIGEST: std::sync::LazyLock<String> = std::sync::LazyLock::new(|| Site::new().build());
        &DIGEST
    }

    /// A site whose base is on a second registry, with the digest of that base's layer.
    pub(crate) fn with_distant_base() -> (Self, Registry, String) {
        let (site, source) = (Self::new(), Registry::start());
        let layer = put_base(&source);
        site.describe(&format!("{}/base:1", source.host()), "", "");
        (site, source, layer)
    }

    /// `workspace` and `role` are more settings, in flow style.
    pub(crate) fn describe(&self, image: &str, workspace: &str, role: &str) -> &Self {
        let image = image.replace("{host}", &self.host());
        let role = format!("{{name: worker, image: '{image}', workspaces: [code], command: [run], {role}}}");
        let workspace = format!("{{path: code, {workspace}}}");
        self.write(
            "podwright.yaml",
            format!(
                "version: 1\nname: demo\nworkspaces: {{code: {workspace}}}\njobs: {{train: {{roles: [{role}]}}}}\n"
            ),
        );
        self
    }

    pub(crate) fn host(&self) -> String {
        self.registry.host()
    }

    pub(crate) fn attempt(&self) -> Output {
        self.run("build --json")
    }

    #[track_caller]
    pub(crate) fn build(&self) -> String {
        digest(self.attempt().ok())
    }

    #[track_caller]
    pub(crate) fn builds_cleanly(&self) {
        assert_eq!(self.image().digest, Self::clean_digest());
    }

    #[track_caller]
    pub(crate) fn refusal(&self) -> Output {
        self.attempt().exits(1).says("hint")
    }

    /// Builds, and reads the image back from the registry.
    #[track_caller]
    pub(crate) fn image(&self) -> Pulled {
        Pulled::from(&self.registry, "app", &self.build())
    }

    /// Builds in at most 400 MiB of memory.
    pub(crate) fn attempt_in_little_memory(&self) -> Output {
        let mut command = self.tool("sh");
        command.args(["-c", "ulimit -d 409600 && exec \"$0\" build --json", PROGRAM]);
        Running::start(command.env("RAYON_NUM_THREADS", "2").env("TOKIO_WORKER_THREADS", "2")).finish()
    }

    /// Builds as a user whom permissions bind, which root is not.
    pub(crate) fn attempt_unprivileged(&self) -> Output {
        const NOBODY: u32 = 65534;
        if std::fs::metadata(self.outside(".")).unwrap().uid() == 0 && !self.outside("podwright").exists() {
            shell(Command::new("cp").arg(PROGRAM).arg(self.outside("podwright")));
            shell(Command::new("chown").args(["-R", &NOBODY.to_string()]).arg(self.outside(".")));
        }
        match self.outside("podwright") {
            copy if copy.exists() => {
                Running::start(self.tool(copy.to_str().unwrap()).args(["build", "--json"]).uid(NOBODY).gid(NOBODY))
                    .finish()
            }
            _ => self.attempt(),
        }
    }
}

/// The requests with this method whose path holds `part`.
pub(crate) fn requests(registry: &Registry, method: &str, part: &str) -> Vec<Logged> {
    registry.requests().into_iter().filter(|request| request.method == method && request.path.contains(part)).collect()
}
