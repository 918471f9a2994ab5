//! Runs the real program in a folder of its own, with a cleared environment and its own home.
#![allow(dead_code, unreachable_pub, reason = "each test program uses a part of this")]

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_podwright");
pub const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

/// What tools need in order to be found, and to reach their package indexes.
const INHERITED: &str = "PATH CARGO_HOME RUSTUP_HOME RUSTUP_TOOLCHAIN PYENV_ROOT SSL_CERT_FILE SSL_CERT_DIR NIX_CONFIG \
    HTTPS_PROXY https_proxy NO_PROXY no_proxy UV_DEFAULT_INDEX";

/// `project/` holds the workflow; the home, and so the cache and the run records, lie beside it.
pub struct Project {
    folder: TempDir,
    pub env: BTreeMap<String, String>,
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
        Self { folder, env }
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

pub struct Running {
    child: Child,
    streams: [Arc<Mutex<Vec<u8>>>; 2],
    readers: Vec<std::thread::JoinHandle<()>>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let streams = [Arc::<Mutex<Vec<u8>>>::default(), Arc::default()];
        let pipes: [Box<dyn Read + Send>; 2] =
            [Box::new(child.stdout.take().unwrap()), Box::new(child.stderr.take().unwrap())];
        let read = |(pipe, stream): (Box<dyn Read + Send>, Arc<Mutex<Vec<u8>>>)| {
            std::thread::spawn(move || {
                let (mut pipe, mut line) = (BufReader::new(pipe), Vec::new());
                while pipe.read_until(b'\n', &mut line).unwrap() > 0 {
                    stream.lock().unwrap().append(&mut line);
                }
            })
        };
        Self { child, readers: pipes.into_iter().zip(streams.clone()).map(read).collect(), streams }
    }

    fn text(&self, stream: usize) -> String {
        String::from_utf8_lossy(&self.streams[stream].lock().unwrap()).into_owned()
    }

    pub fn printed(&self) -> String {
        self.text(0) + &self.text(1)
    }

    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> &mut Self {
        let is_there = eventually(text, || {
            let has_ended = self.readers.iter().all(|reader| reader.is_finished());
            Some(self.printed().contains(text)).filter(|is_there| *is_there || has_ended)
        });
        assert!(is_there, "it ended without printing {text:?}:\n{}", self.printed());
        self
    }

    /// `INT`, `TERM` or `KILL`.
    pub fn signal(&mut self, name: &str) -> &mut Self {
        shell(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.child.id())]));
        self
    }

    #[track_caller]
    pub fn finish(&mut self) -> Output {
        let status = eventually("the program's end", || self.child.try_wait().unwrap());
        self.readers.drain(..).for_each(|reader| reader.join().unwrap());
        let output = Output { code: status.code().unwrap_or(-1), stdout: self.text(0), stderr: self.text(1) };
        assert!(!output.stderr.contains("panicked at") || output.stderr.contains("] thread"), "{}", output.stderr);
        output
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("it had printed:\n{}", self.printed());
        }
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    /// Expects the text on either stream.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no {text:?} in\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    #[track_caller]
    pub fn never_says(self, text: &str) -> Self {
        assert!(
            !self.stdout.contains(text) && !self.stderr.contains(text),
            "{text:?} in\n{}\n{}",
            self.stdout,
            self.stderr
        );
        self
    }

    /// What the rank `job/role-index` wrote, without the prefix.
    pub fn log(&self, rank: &str) -> Vec<&str> {
        let prefix = format!("[{rank}] ");
        self.stdout.lines().chain(self.stderr.lines()).filter_map(|line| line.strip_prefix(&prefix)).collect()
    }

    #[track_caller]
    pub fn summary(&self) -> Summary {
        Summary(
            serde_json::from_str(&self.stdout)
                .unwrap_or_else(|error| panic!("{error}:\n{}\n{}", self.stdout, self.stderr)),
        )
    }
}

#[derive(Debug)]
pub struct Summary(pub Value);

impl Summary {
    pub fn stages(&self, kind: &str) -> Vec<&Value> {
        self.0["stages"].as_array().unwrap().iter().filter(|stage| stage["kind"] == kind).collect()
    }

    /// The result of each stage of this kind.
    pub fn results(&self, kind: &str) -> Vec<&str> {
        self.stages(kind).iter().map(|stage| stage["result"].as_str().unwrap()).collect()
    }

    /// The ids of the stages that ran.
    pub fn ran(&self) -> Vec<&str> {
        let stages = self.0["stages"].as_array().unwrap().iter();
        stages.filter(|stage| stage["result"] == "ran").map(|stage| stage["id"].as_str().unwrap()).collect()
    }

    #[track_caller]
    pub fn reason(&self, id: &str) -> &str {
        let stage = self.0["stages"].as_array().unwrap().iter().find(|stage| stage["id"] == id);
        stage.unwrap_or_else(|| panic!("no stage {id} in {self:?}"))["reason"].as_str().unwrap()
    }

    pub fn uploaded(&self) -> u64 {
        self.0["uploadedBytes"].as_u64().unwrap()
    }

    /// One field of each of the job's ranks.
    pub fn ranks(&self, job: &str, field: &str) -> Vec<Value> {
        self.0["jobs"][job]["ranks"].as_array().unwrap().iter().map(|rank| rank[field].clone()).collect()
    }

    pub fn images(&self, job: &str) -> Vec<String> {
        self.ranks(job, "image").iter().map(|image| image.as_str().unwrap().to_owned()).collect()
    }

    pub fn digests(&self, job: &str) -> Vec<String> {
        self.images(job).iter().map(|image| image.rsplit('@').next().unwrap().to_owned()).collect()
    }

    pub fn run(&self, job: &str) -> String {
        self.0["jobs"][job]["run"].as_str().unwrap().to_owned()
    }
}

/// The cluster suite's settings, which `tests/cluster/suite` exports. Tests never use the caller's own kube context.
#[track_caller]
pub fn suite_setting(name: &str) -> String {
    std::env::var(format!("PODWRIGHT_TEST_{name}"))
        .unwrap_or_else(|_| panic!("PODWRIGHT_TEST_{name} is not set: use tests/cluster/suite"))
}

/// A project that runs in a new namespace of the test cluster, and pushes to a repository of its own.
pub struct OnCluster {
    pub project: Project,
    pub namespace: String,
}

impl Project {
    /// `{bases}` in the workflow becomes the folder of the test registry that holds the base images.
    pub fn on_cluster(mut self) -> OnCluster {
        let (registry, namespace) = (suite_setting("REGISTRY"), format!("test-{:x}", fastrand::u32(..)));
        self.write("podwright.yaml", self.read("podwright.yaml").replace("{bases}", &format!("{registry}/base")));
        self.set("KUBECONFIG", suite_setting("KUBECONFIG")).set("PODWRIGHT_BACKEND", "kubernetes");
        self.set("PODWRIGHT_NAMESPACE", &namespace).set("PODWRIGHT_REGISTRY", format!("{registry}/{namespace}"));
        let cluster = OnCluster { project: self, namespace };
        cluster.kubectl(&format!("create namespace {}", cluster.namespace));
        eventually("the namespace's account", || {
            cluster.kubectl("get serviceaccounts -o name").contains("default").then_some(())
        });
        cluster
    }
}

impl OnCluster {
    /// As the cluster's administrator. `line` is split at spaces.
    #[track_caller]
    pub fn kubectl(&self, line: &str) -> String {
        shell(self.kubectl_command().args(line.split_whitespace()))
    }

    pub fn kubectl_command(&self) -> Command {
        let mut command = self.project.tool("kubectl");
        command.env("KUBECONFIG", suite_setting("KUBECONFIG")).args(["--namespace", &self.namespace]);
        command
    }

    pub fn objects(&self, kind: &str) -> Vec<Value> {
        serde_json::from_str::<Value>(&self.kubectl(&format!("get {kind} -o json"))).unwrap()["items"]
            .as_array()
            .unwrap()
            .clone()
    }
}

impl std::ops::Deref for OnCluster {
    type Target = Project;

    fn deref(&self) -> &Project {
        &self.project
    }
}

impl Drop for OnCluster {
    fn drop(&mut self) {
        _ = self.kubectl_command().args(["delete", "namespace", &self.namespace, "--wait=false"]).output();
    }
}

/// Text that a shell, Kubernetes or Podwright itself might take for something else.
pub const AWKWARD_TEXT_JOB: &str = r#"
version: 1
name: text
jobs:
  job:
    roles:
      - name: rank
        image: "{bases}/busybox:1"
        env: {HOME: /nowhere, TEXT: "$$ $(HOME) $(PODWRIGHT_RANK) 'a' \"b\" $${{ rank }}\nsecond line", NUMBER: 007}
        command: [sh, -c, 'printf "%s\n" "$TEXT" "$NUMBER" "$@"', sh, "$$", "$(HOME)", "$$(HOME) $HOME", "it's \"x\"\ny", ""]
"#;

#[track_caller]
pub fn assert_awkward_text_arrived(output: &Output) {
    let variables = ["$$ $(HOME) $(PODWRIGHT_RANK) 'a' \"b\" ${{ rank }}", "second line", "007"];
    let arguments = ["$$", "$(HOME)", "$$(HOME) $HOME", "it's \"x\"", "y", ""];
    assert_eq!(output.log("job/rank-0"), [&variables[..], &arguments].concat());
}
