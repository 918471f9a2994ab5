//! Runs a builder's programs, with only the variables that are in the key or that say how to reach the network.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};

use podwright_engine::{At, Failure, Folder};
use tokio::process::{Child, Command};

use super::cached::WorkspaceBuild;
use crate::process::{self, Ended, Interrupt, Secrets};
pub(super) use crate::process::{Stdout, without_logins};

/// The caller's variables that every builder gets. A name that ends in `_` is a prefix.
const INHERITED: &str = "PATH HOME USER TMPDIR XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME SSH_AUTH_SOCK NETRC \
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy \
    SSL_CERT_FILE SSL_CERT_DIR CURL_CA_BUNDLE REQUESTS_CA_BUNDLE GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS NIX_SSL_CERT_FILE \
    CARGO_HOME RUSTUP_ CARGO_HTTP_ CARGO_NET_ CARGO_REGISTRY_ CARGO_REGISTRIES_ \
    PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_CERT UV_INDEX UV_INDEX_ UV_DEFAULT_INDEX UV_EXTRA_INDEX_URL UV_FIND_LINKS \
    UV_NATIVE_TLS UV_SYSTEM_CERTS UV_INSECURE_HOST UV_HTTP_ UV_OFFLINE UV_CACHE_DIR UV_KEYRING_PROVIDER \
    UV_PYTHON_DOWNLOADS UV_PYTHON_INSTALL_ PYENV_ROOT NIX_CONFIG NIX_REMOTE";
/// The same on every machine, so that results are too.
const FIXED: [(&str, &str); 3] = [("LANG", "C.UTF-8"), ("TZ", "UTC"), ("SOURCE_DATE_EPOCH", "315619200")];

/// All the variables that a builder's programs get.
pub(super) fn environment(build: &WorkspaceBuild) -> BTreeMap<String, String> {
    let mut variables = BTreeMap::new();
    for (name, value) in FIXED {
        variables.insert(name.to_owned(), value.to_owned());
    }
    for (name, value) in &build.context.request.environment {
        if is_inherited(name) {
            variables.insert(name.clone(), value.clone());
        }
    }
    variables.extend(build.variables());
    variables
}

fn is_inherited(name: &str) -> bool {
    INHERITED.split(' ').any(|listed| name == listed || (listed.ends_with('_') && name.starts_with(listed)))
}

/// Finds a program on the builder's `PATH`.
pub(super) fn which(build: &WorkspaceBuild, program: &str) -> Option<PathBuf> {
    if program.contains('/') {
        return Some(PathBuf::from(program)).filter(|path| path.is_absolute() && is_program(path));
    }
    std::env::split_paths(environment(build).get("PATH")?)
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(program))
        .find(|path| is_program(path))
}

fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
}

/// One call of a builder's program.
pub(super) struct Tool<'a> {
    build: &'a WorkspaceBuild,
    name: String,
    install_hint: &'a str,
    pub command: Command,
    copy: Option<CopiedFolder>,
}

/// Messages show the user's own paths in place of those in the copy.
struct CopiedFolder {
    copy: String,
    original: String,
}

/// A program that has ended, well or badly.
pub(super) struct Finished {
    pub status: ExitStatus,
    /// Empty unless it was `Stdout::Captured`.
    pub stdout: String,
    /// The last lines that were shown.
    pub messages: String,
    program: String,
    workspace: String,
}

impl Finished {
    pub(super) fn failure(&self, hint: &str) -> Failure {
        let Self { program, workspace, status, messages, .. } = self;
        Failure::new(format!("`{program}` failed for workspace {workspace:?} ({status})\n{messages}").trim_end(), hint)
    }

    pub(super) fn or_fail(self, hint: &str) -> Result<Self, Failure> {
        if self.status.success() { Ok(self) } else { Err(self.failure(hint)) }
    }
}

impl<'a> Tool<'a> {
    pub(super) fn new(build: &'a WorkspaceBuild, program: &str, folder: &Path, install_hint: &'a str) -> Self {
        let mut command = Command::new(if program.contains('/') { folder.join(program) } else { program.into() });
        command.env_clear().envs(environment(build)).current_dir(folder).stdin(Stdio::null());
        Self { build, name: program.to_owned(), install_hint, command, copy: None }
    }

    pub(super) fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    /// The program shares the folder's lock, so that if Podwright is killed, no later build works beside it.
    pub(super) fn working_in(mut self, work: &Folder, (copy, original): (PathBuf, &Path)) -> Result<Self, Failure> {
        // A temporary folder is its own lock, which Python refuses as its input. No later build uses such a folder.
        let lock = work.lock().file();
        if lock.metadata().at("lock", work.path())?.is_file() {
            self.command.stdin(lock.try_clone().at("lock", work.path())?);
        }
        self.copy = Some(CopiedFolder { copy: copy.display().to_string(), original: original.display().to_string() });
        Ok(self)
    }

    /// Runs a program that must succeed, and returns its standard output.
    pub(super) async fn ask(self) -> Result<String, Failure> {
        Ok(self.run(Stdout::Captured).await?.or_fail("")?.stdout)
    }

    /// Fails only if the program cannot be started.
    pub(super) async fn run(mut self, stdout_is: Stdout) -> Result<Finished, Failure> {
        let child = self.spawn()?;
        let secrets = Secrets::among(&environment(self.build));
        let show = |line: String| {
            let line = self.for_display(&line, &secrets);
            self.build.context.request.reporter.builder_said(&self.build.id, &line);
            line
        };
        let ended = process::watch(child, stdout_is, Interrupt::Kill, show).await;
        let Ended { status, stdout, messages } = ended.at("wait for", Path::new(&self.name))?;
        Ok(Finished { status, stdout, messages, program: self.name, workspace: self.build.workspace.name.clone() })
    }

    fn spawn(&mut self) -> Result<Child, Failure> {
        let (workspace, program) = (&self.build.workspace.name, &self.name);
        process::spawn(&mut self.command).map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => Failure::new(
                format!("workspace {workspace:?} needs `{program}`, which is not installed"),
                self.install_hint,
            ),
            _ => Failure::new(
                format!("cannot run `{program}` for workspace {workspace:?}: {error}"),
                "check that it is executable",
            ),
        })
    }

    fn for_display(&self, line: &str, secrets: &Secrets) -> String {
        let line = secrets.hide_in(line);
        match &self.copy {
            Some(folder) => line.replace(&folder.copy, &folder.original),
            None => line,
        }
    }
}
