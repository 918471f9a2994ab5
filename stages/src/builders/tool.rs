//! Runs a builder's programs, with only the variables that are in the key or that say how to reach the network.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use podwright_engine::{At, Failure, Folder};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio_util::sync::CancellationToken;

use super::cached::WorkspaceBuild;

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
/// How many of a program's last lines its error shows.
const LINES_KEPT: usize = 200;
const LONGEST_LINE: u64 = 1 << 20;
/// How long output is still read after the program has ended.
const DRAIN_WITHIN: Duration = Duration::from_secs(3);
/// Hiding a shorter value would also hide ordinary words.
const SHORTEST_SECRET: usize = 8;
const CREDENTIAL_WORDS: [&str; 5] = ["TOKEN", "SECRET", "PASSWORD", "KEY", "CREDENTIAL"];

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stdout {
    /// The program's answer, which is kept for the caller.
    Captured,
    /// Progress, which is shown like standard error.
    Shown,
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

/// Dropping it kills all that a builder started, also when its stage is interrupted.
struct ProcessGroup(Option<Pid>);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(group) = self.0 {
            _ = kill_process_group(group, Signal::KILL);
        }
    }
}

impl<'a> Tool<'a> {
    pub(super) fn new(build: &'a WorkspaceBuild, program: &str, folder: &Path, install_hint: &'a str) -> Self {
        let mut command = Command::new(if program.contains('/') { folder.join(program) } else { program.into() });
        command
            .env_clear()
            .envs(environment(build))
            .current_dir(folder)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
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
        let mut child = self.spawn()?;
        let group = ProcessGroup(child.id().and_then(|id| Pid::from_raw(id as i32)));
        let (stdout_pipe, stderr_pipe) = (child.stdout.take(), child.stderr.take());

        let secrets = secrets_in(&environment(self.build));
        let last_lines = parking_lot::Mutex::new(VecDeque::new());
        let show = |line: String| {
            let line = self.for_display(&line, &secrets);
            self.build.context.request.reporter.builder_said(&self.build.id, &line);
            let mut last_lines = last_lines.lock();
            if last_lines.len() == LINES_KEPT {
                last_lines.pop_front();
            }
            last_lines.push_back(line);
        };
        let mut stdout = String::new();
        let on_stdout = |line: String| match stdout_is {
            Stdout::Captured => stdout += &(line + "\n"),
            Stdout::Shown => show(line),
        };

        let stop_reading = CancellationToken::new();
        let read = async {
            let both = async { tokio::join!(each_line(stdout_pipe, on_stdout), each_line(stderr_pipe, show)) };
            stop_reading.run_until_cancelled(both).await;
            stop_reading.cancel();
        };
        // Processes that the program leaves behind hold the pipes open. Its group is killed; a daemon is not waited for.
        let exit = async {
            let status = child.wait().await;
            drop(group);
            stop_reading.run_until_cancelled(tokio::time::sleep(DRAIN_WITHIN)).await;
            stop_reading.cancel();
            status
        };
        let (status, ()) = tokio::join!(exit, read);
        Ok(Finished {
            status: status.at("wait for", Path::new(&self.name))?,
            stdout,
            messages: Vec::from(last_lines.into_inner()).join("\n"),
            program: self.name,
            workspace: self.build.workspace.name.clone(),
        })
    }

    fn spawn(&mut self) -> Result<Child, Failure> {
        let (workspace, program) = (&self.build.workspace.name, &self.name);
        self.command.spawn().map_err(|error| match error.kind() {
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

    fn for_display(&self, line: &str, secrets: &[String]) -> String {
        let mut line = without_logins(line);
        for secret in secrets {
            line = line.replace(secret, "[hidden]");
        }
        match &self.copy {
            Some(folder) => line.replace(&folder.copy, &folder.original),
            None => line,
        }
    }
}

/// The values of variables that are named like credentials, and the passwords inside URLs.
fn secrets_in(variables: &BTreeMap<String, String>) -> Vec<String> {
    let mut secrets = Vec::new();
    for (name, value) in variables {
        let name = name.to_uppercase();
        if let Some(password) = password_in_url(value) {
            secrets.push(password.to_owned());
        } else if CREDENTIAL_WORDS.iter().any(|word| name.contains(word)) {
            secrets.push(value.clone());
        }
    }
    secrets.retain(|secret| secret.len() >= SHORTEST_SECRET);
    secrets
}

fn password_in_url(url: &str) -> Option<&str> {
    let (_scheme, rest) = url.split_once("://")?;
    let (login, _host) = rest.split_once('@')?;
    let (_user, password) = login.split_once(':')?;
    Some(password)
}

/// Hides what stands between `://` and `@` in each URL.
pub(super) fn without_logins(text: &str) -> String {
    let mut parts = text.split("://");
    let mut result = parts.next().unwrap_or_default().to_owned();
    for rest in parts {
        result += "://";
        let authority = rest.split(|c: char| c == '/' || c.is_whitespace()).next().unwrap_or_default();
        match authority.rfind('@') {
            Some(end_of_login) => result += &format!("[hidden]{}", &rest[end_of_login..]),
            None => result += rest,
        }
    }
    result
}

async fn each_line(pipe: Option<impl AsyncRead + Unpin>, mut take: impl FnMut(String)) {
    let Some(pipe) = pipe else { return };
    let mut reader = BufReader::new(pipe);
    let mut line = Vec::new();
    while (&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut line).await.is_ok_and(|count| count > 0) {
        take(String::from_utf8_lossy(&line).trim_end().to_owned());
        line.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_are_hidden_in_every_url_of_a_line() {
        assert_eq!(
            without_logins("me@home: https://me:p@ss@one.test/a@b and git+ssh://git@two.test/x or http://three.test"),
            "me@home: https://[hidden]@one.test/a@b and git+ssh://[hidden]@two.test/x or http://three.test"
        );
    }

    #[test]
    fn secrets_are_found_by_their_variables_name_or_inside_a_url() {
        let variables = [
            ("Api_Token", "long-enough"),
            ("INDEX", "https://me:also-long@one.test"),
            ("MODE", "not-a-secret"),
            ("SHORT_KEY", "abc"),
        ];
        let variables = variables.into_iter().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        assert_eq!(secrets_in(&variables), ["long-enough", "also-long"]);
    }
}
