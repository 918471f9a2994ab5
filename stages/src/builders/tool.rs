//! Runs a builder's programs, with only the variables that are in the key or that say how to reach the network.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use podwright_engine::{At, Failure, Folder};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio_util::sync::CancellationToken;

use super::cached::WorkspaceBuild;

/// A name that ends in `_` stands for all that begin with it.
const PASSED: &str = "PATH HOME USER TMPDIR XDG_CACHE_HOME XDG_CONFIG_HOME SSH_AUTH_SOCK NETRC \
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy \
    SSL_CERT_FILE SSL_CERT_DIR CURL_CA_BUNDLE REQUESTS_CA_BUNDLE GIT_SSL_CAINFO NODE_EXTRA_CA_CERTS NIX_SSL_CERT_FILE \
    CARGO_HOME RUSTUP_ CARGO_HTTP_ CARGO_NET_ CARGO_REGISTRY_ CARGO_REGISTRIES_ \
    PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_CERT UV_INDEX UV_INDEX_ UV_DEFAULT_INDEX UV_EXTRA_INDEX_URL UV_FIND_LINKS \
    UV_NATIVE_TLS UV_SYSTEM_CERTS UV_HTTP_ UV_OFFLINE UV_CACHE_DIR UV_KEYRING_PROVIDER PYENV_ROOT \
    NIX_CONFIG NIX_REMOTE";
const FIXED: [(&str, &str); 3] = [("LANG", "C.UTF-8"), ("TZ", "UTC"), ("SOURCE_DATE_EPOCH", "315619200")];
/// The lines of a failed builder's output that its error holds.
const LINES_KEPT: usize = 200;
const LONGEST_LINE: u64 = 1 << 20;
const DRAIN_WITHIN: std::time::Duration = std::time::Duration::from_secs(3);
const SHORTEST_SECRET: usize = 8;

/// All that a builder's programs get.
pub(super) fn environment(build: &WorkspaceBuild) -> BTreeMap<String, String> {
    let is_passed = |name: &str| {
        PASSED.split(' ').any(|passed| name == passed || (passed.ends_with('_') && name.starts_with(passed)))
    };
    let passed = build
        .context
        .request
        .environment
        .iter()
        .filter(|(name, _)| is_passed(name))
        .map(|(name, value)| (name.clone(), value.clone()));
    FIXED
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .chain(passed)
        .chain(build.variables())
        .collect()
}

pub(super) fn which(build: &WorkspaceBuild, program: &str) -> Option<PathBuf> {
    let is_program = |path: &PathBuf| {
        path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
    };
    if program.contains('/') {
        return Some(PathBuf::from(program)).filter(|path| path.is_absolute() && is_program(path));
    }
    std::env::split_paths(environment(build).get("PATH")?)
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.join(program))
        .find(is_program)
}

pub(super) struct Tool<'a> {
    build: &'a WorkspaceBuild,
    name: String,
    install: &'a str,
    pub command: Command,
    /// Paths in the copy, and the user's own that are shown in their place.
    shown_as: Option<(String, String)>,
}

/// Ends all that a builder started, also when its stage is interrupted.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        self.0.into_iter().for_each(|group| _ = kill_process_group(group, Signal::KILL));
    }
}

impl<'a> Tool<'a> {
    /// `install` says how to get the program.
    pub(super) fn new(build: &'a WorkspaceBuild, program: &str, folder: &Path, install: &'a str) -> Self {
        let mut command = Command::new(if program.contains('/') { folder.join(program) } else { program.into() });
        command
            .env_clear()
            .envs(environment(build))
            .current_dir(folder)
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command.process_group(0);
        Self { build, name: program.to_owned(), install, command, shown_as: None }
    }

    pub(super) fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    /// The program shares the folder's lock, so that if Podwright is killed, no later build works beside it.
    pub(super) fn working_in(mut self, work: &Folder, (copy, original): (PathBuf, &Path)) -> Result<Self, Failure> {
        if !self.build.context.store.is_read_only() {
            self.command.stdin(work.lock().file().try_clone().at("lock", work.path())?);
        }
        Ok(Self { shown_as: Some((copy.display().to_string(), original.display().to_string())), ..self })
    }

    /// Returns the standard output, and shows only the rest.
    pub(super) async fn ask(self) -> Result<String, Failure> {
        self.execute(true, "").await
    }

    /// Returns the last lines that it printed, or with `keep_output` its standard output. `hint` is for its failure.
    pub(super) async fn execute(mut self, keep_output: bool, hint: &str) -> Result<String, Failure> {
        let workspace = &self.build.workspace.name;
        let mut child = self.command.spawn().map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => Failure::new(
                format!("workspace {workspace:?} needs `{}`, which is not installed", self.name),
                self.install,
            ),
            _ => Failure::new(
                format!("cannot run `{}` for workspace {workspace:?}: {error}", self.name),
                "check that it is executable",
            ),
        })?;
        let group = Group(child.id().and_then(|id| Pid::from_raw(id as i32)));
        let (out, errors) = (child.stdout.take(), child.stderr.take());
        let (mut output, said) = (String::new(), parking_lot::Mutex::new(VecDeque::new()));
        let hidden = self.hidden_values();
        let show = |line: String| {
            let line = hidden.iter().fold(without_logins(&line), |line, value| line.replace(value, "[hidden]"));
            let line =
                self.shown_as.as_ref().map_or_else(|| line.clone(), |(copy, original)| line.replace(copy, original));
            self.build.context.request.reporter.builder_said(&self.build.id, &line);
            let mut said = said.lock();
            let excess = said.len().saturating_sub(LINES_KEPT - 1);
            said.drain(..excess);
            said.push_back(line);
        };
        let on_output = |line: String| if keep_output { output += &(line + "\n") } else { show(line) };
        let stop_reading = CancellationToken::new();
        let read = async {
            stop_reading
                .run_until_cancelled(async { tokio::join!(each_line(out, on_output), each_line(errors, show)) })
                .await;
            stop_reading.cancel();
        };
        // What the program leaves behind holds the pipes open: its group is ended, and a daemon is not waited for.
        let exit = async {
            let status = child.wait().await;
            drop(group);
            stop_reading.run_until_cancelled(tokio::time::sleep(DRAIN_WITHIN)).await;
            stop_reading.cancel();
            status
        };
        let (status, ()) = tokio::join!(exit, read);
        let said = Vec::from(std::mem::take(&mut *said.lock())).join("\n");
        match status.at("wait for", Path::new(&self.name))? {
            status if status.success() => Ok(if keep_output { output } else { said }),
            status => Err(Failure::new(
                format!("`{}` failed for workspace {workspace:?} ({status})\n{said}", self.name).trim_end(),
                hint,
            )),
        }
    }

    /// The values that were passed from the caller and look like credentials, and passwords inside URLs.
    fn hidden_values(&self) -> Vec<String> {
        let is_credential = |name: &str| {
            ["TOKEN", "SECRET", "PASSWORD", "KEY", "CREDENTIAL"].iter().any(|word| name.to_uppercase().contains(word))
        };
        let secret = |(name, value): (String, String)| match value
            .split_once("://")
            .and_then(|(_, rest)| rest.split_once('@')?.0.split_once(':'))
        {
            Some((_, password)) => Some(password.to_owned()),
            None => is_credential(&name).then_some(value),
        };
        environment(self.build).into_iter().filter_map(secret).filter(|value| value.len() >= SHORTEST_SECRET).collect()
    }
}

/// Hides what stands between `://` and `@` in each URL.
pub(super) fn without_logins(text: &str) -> String {
    let hide = |(position, rest): (usize, &str)| {
        let authority = rest.split(|c: char| c == '/' || c.is_whitespace()).next().unwrap_or_default();
        authority
            .rfind('@')
            .filter(|_| position > 0)
            .map_or_else(|| rest.to_owned(), |end| format!("[hidden]{}", &rest[end..]))
    };
    text.split("://").enumerate().map(hide).collect::<Vec<_>>().join("://")
}

async fn each_line(pipe: Option<impl AsyncRead + Unpin>, mut take: impl FnMut(String)) {
    let Some(pipe) = pipe else { return };
    let (mut reader, mut line) = (BufReader::new(pipe), Vec::new());
    while (&mut reader).take(LONGEST_LINE).read_until(b'\n', &mut line).await.is_ok_and(|count| count > 0) {
        take(String::from_utf8_lossy(&line).trim_end().to_owned());
        line.clear();
    }
}
