//! Runs the real program in a folder of its own, with a cleared environment and its own home.
#![allow(dead_code, unreachable_pub, reason = "each test program uses a part of this")]

mod awkward_text;
mod cluster;
pub mod dev;
pub mod manual;
pub mod reach;
mod running;
mod summary;
pub mod torch;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use tempfile::TempDir;

#[allow(unused_imports, reason = "each test program uses some of these")]
pub use self::{
    awkward_text::{AWKWARD_TEXT_JOB, assert_awkward_text_arrived},
    cluster::{OnCluster, suite_setting},
    running::{Output, Running},
    summary::Summary,
};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_podwright");
pub const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// What tools need in order to be found, and to reach their package indexes.
const INHERITED: &str = "PATH CARGO_HOME RUSTUP_HOME RUSTUP_TOOLCHAIN PYENV_ROOT SSL_CERT_FILE SSL_CERT_DIR NIX_CONFIG \
    HTTPS_PROXY https_proxy NO_PROXY no_proxy UV_DEFAULT_INDEX";

/// `project/` holds the workflow; the home, and so the cache and the run records, lie beside it.
pub struct Project {
    folder: TempDir,
    pub env: BTreeMap<String, String>,
    /// The user and group that programs run as, if not the test's own.
    user: Option<u32>,
}

impl Project {
    pub fn new(workflow: &str) -> Self {
        let project = Self::empty();
        project.write("podwright.yaml", workflow);
        project
    }

    pub fn empty() -> Self {
        let folder = tempfile::Builder::new().prefix("podwright-test-").tempdir().unwrap();
        let real_home = std::env::var("HOME").unwrap_or_default();
        let mut env = BTreeMap::from([
            ("HOME".to_owned(), folder.path().join("home").display().to_string()),
            ("CARGO_HOME".to_owned(), format!("{real_home}/.cargo")),
            ("RUSTUP_HOME".to_owned(), format!("{real_home}/.rustup")),
        ]);
        env.extend(INHERITED.split(' ').filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?))));
        ["home", "project"].iter().for_each(|name| fs::create_dir(folder.path().join(name)).unwrap());
        Self { folder, env, user: None }
    }

    /// A copy of a folder of `workflows/`.
    pub fn example(name: &str) -> Self {
        Self::copy_of(&Path::new(REPOSITORY).join("workflows").join(name))
    }

    fn copy_of(folder: &Path) -> Self {
        let project = Self::empty();
        shell(Command::new("cp").arg("-RP").arg(folder.join(".")).arg(project.root()));
        project
    }

    /// The same files and variables in another folder, with an empty cache.
    pub fn on_another_machine(&self) -> Self {
        let mut other = Self::copy_of(&self.root());
        other.env.extend(self.env.clone().into_iter().filter(|(name, _)| name != "HOME"));
        other
    }

    pub fn root(&self) -> PathBuf {
        self.outside("project")
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.root().join(relative)
    }

    /// A path beside the project.
    pub fn outside(&self, relative: &str) -> PathBuf {
        self.folder.path().canonicalize().unwrap().join(relative)
    }

    pub fn cache(&self) -> PathBuf {
        self.outside("home/.cache/podwright")
    }

    pub fn state(&self) -> PathBuf {
        self.outside("home/.local/state/podwright")
    }

    pub fn set(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.env.insert(name.to_owned(), value.to_string());
        self
    }

    /// Gives this user the files that are here so far, and runs all later programs as that user. Needs root.
    pub fn hand_to(&mut self, user: u32) {
        shell(Command::new("chown").args(["-R", &format!("{user}:{user}")]).arg(self.folder.path()));
        self.user = Some(user);
    }

    pub fn write(&self, relative: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> &Self {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
        self
    }

    pub fn write_program(&self, relative: &str, contents: impl AsRef<[u8]>) -> &Self {
        fs::set_permissions(self.write(relative, contents).path(relative), fs::Permissions::from_mode(0o755)).unwrap();
        self
    }

    pub fn set_age(&self, relative: &str, seconds: u64) -> &Self {
        let file = fs::File::open(self.path(relative)).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(seconds)).unwrap();
        self
    }

    pub fn read(&self, relative: &str) -> String {
        fs::read_to_string(self.path(relative)).unwrap()
    }

    pub fn replace(&self, relative: &str, old: &str, new: &str) -> &Self {
        let text = self.read(relative);
        assert!(text.contains(old), "{relative} does not hold {old:?}");
        self.write(relative, text.replace(old, new))
    }

    /// A Cargo package in `folder`, named after it, with a lock file.
    pub fn cargo_program(&self, folder: &str, main: &str) -> &Self {
        let name = folder.rsplit('/').next().unwrap();
        self.write(
            format!("{folder}/Cargo.toml"),
            format!("[package]\nname = \"{name}\"\nversion = \"0.1.0\"\nedition = \"2021\"\n"),
        )
        .write(
            format!("{folder}/Cargo.lock"),
            format!("version = 4\n\n[[package]]\nname = \"{name}\"\nversion = \"0.1.0\"\n"),
        )
        .write(format!("{folder}/src/main.rs"), main)
    }

    /// Another program, in the project's folder and environment.
    pub fn tool(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.env).current_dir(self.root()).stdin(Stdio::null());
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }

    /// `line` is split at spaces.
    pub fn command(&self, line: &str) -> Command {
        let mut command = self.tool(PROGRAM);
        command.args(line.split_whitespace());
        command
    }

    pub fn run(&self, line: &str) -> Output {
        self.spawn(line).finish()
    }

    /// Runs with `--json`, and expects success.
    #[track_caller]
    pub fn summary(&self, line: &str) -> Summary {
        self.run(&format!("{line} --json")).ok().summary()
    }

    pub fn spawn(&self, line: &str) -> Running {
        Running::start(&mut self.command(line))
    }
}

/// Runs a command that must succeed, and returns its output.
#[track_caller]
pub fn shell(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}

/// Waits for something that is sure to come; the limit only keeps a broken test from hanging.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(began.elapsed() < Duration::from_secs(420), "never happened: {what}");
        std::thread::sleep((began.elapsed() / 20).clamp(Duration::from_millis(2), Duration::from_millis(300)));
    }
}
