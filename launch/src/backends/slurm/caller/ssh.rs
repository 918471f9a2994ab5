//! Starts the server on the login node, through the user's own ssh and with its configuration.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use sha2::{Digest, Sha256};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::backend::{INTERNAL_COMMAND, ProgramFinder};
use crate::backends::slurm::login::program_id;
use crate::backends::slurm::protocol::{GREETING, RELEASE};
use crate::backends::slurm::root::Root;
use crate::backends::slurm::{SERVE_TASK, script};
use crate::error::Error;
use crate::last_lines::last_lines;

/// Begins the line with which the login node asks for the program. Its architecture follows.
const WANTED: &str = "podwright-wanted";
/// As `uname -m` says it, and as images do.
pub(super) const ARCHITECTURES: [(&str, &str); 2] = [("x86_64", "amd64"), ("aarch64", "arm64")];
/// Leaves room for the suffix that ssh adds, within the shortest limit on a socket's path.
const LONGEST_SOCKET_PATH: usize = 84;
/// What ssh exits with for a failure of its own.
const SSH_FAILED: i32 = 255;

pub(super) struct Ssh {
    host: String,
    root: Root,
    options: Vec<String>,
    find_program: ProgramFinder,
}

pub(super) struct Session {
    pub child: Child,
    pub input: ChildStdin,
    pub output: BufReader<ChildStdout>,
    /// With the user's home filled in.
    pub root: Root,
}

impl Ssh {
    pub(super) async fn new(
        host: &str,
        root: Root,
        state_dir: &Path,
        find_program: ProgramFinder,
    ) -> Result<Self, Error> {
        let mut command = Command::new("ssh");
        let printed = command.args(["-G", "--", host]).stdin(Stdio::null()).output().await.map_err(cannot_run)?;
        let options = own_options(&String::from_utf8_lossy(&printed.stdout), state_dir);
        Ok(Self { host: host.to_owned(), root, options, find_program })
    }

    pub(super) fn host(&self) -> &str {
        &self.host
    }

    /// A failure of ssh itself is transient.
    pub(super) async fn start_server(&self) -> Result<Session, Error> {
        let mut command = Command::new("ssh");
        // The script comes on the standard input, so the user's login shell, which may be csh, reads none of it.
        command.arg("-T").args(&self.options).args(["--", &self.host, "bash"]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut child = command.spawn().map_err(cannot_run)?;
        let (Some(mut input), Some(output), Some(mut errors)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(Error::new("ssh has no pipes", "report this"));
        };
        let complaints = tokio::spawn(async move {
            let mut said = Vec::new();
            _ = errors.read_to_end(&mut said).await;
            said
        });
        let mut output = BufReader::new(output);
        // If ssh has ended, its own message says why.
        _ = input.write_all(self.script()?.as_bytes()).await;
        let mut line = Vec::new();
        // The user's profile may print anything first.
        while output.read_until(b'\n', &mut line).await.is_ok_and(|count| count > 0) {
            let text = String::from_utf8_lossy(&line);
            match text.trim_end_matches('\n').splitn(3, ' ').collect::<Vec<_>>()[..] {
                [WANTED, machine] => {
                    let path = self.program_for(machine)?;
                    let mut program = tokio::fs::File::open(&path).await.map_err(Error::io("read", &path))?;
                    _ = tokio::io::copy(&mut program, &mut input).await;
                }
                [GREETING, RELEASE, root] => return Ok(Session { child, input, output, root: Root::new(root.into()) }),
                [GREETING, other, _] => {
                    let message =
                        format!("the Podwright for {} is of release {other}, and this is {RELEASE}", self.host);
                    return Err(Error::misuse(message, "replace it with the one from this release's archive"));
                }
                _ => {}
            }
            line.clear();
        }
        let code = child.wait().await.ok().and_then(|status| status.code());
        let said = tokio::time::timeout(std::time::Duration::from_secs(1), complaints).await;
        Err(self.failure(code, &said.ok().and_then(Result::ok).unwrap_or_default()))
    }

    fn failure(&self, code: Option<i32>, said: &[u8]) -> Error {
        let (host, said) = (&self.host, last_lines(said).join("; "));
        if code.is_none_or(|code| code == SSH_FAILED) {
            return Error::transient(format!("cannot reach {host}: {said}"), format!("check that `ssh {host}` works"));
        }
        Error::new(
            format!("Podwright cannot start under {} on {host}: {said}", self.root.path().display()),
            "check your quota and permissions there; a Podwright that is not static also needs this machine's glibc",
        )
    }

    fn program_for(&self, machine: &str) -> Result<PathBuf, Error> {
        match ARCHITECTURES.iter().find(|(name, _)| *name == machine) {
            Some((_, architecture)) => (self.find_program)(architecture),
            None => {
                Err(Error::misuse(format!("{} is a {machine} machine", self.host), "Podwright runs on amd64 and arm64"))
            }
        }
    }

    /// One block, so that bash has read all of it before the program's bytes follow.
    fn script(&self) -> Result<String, Error> {
        let mut cases = String::new();
        for (machine, architecture) in ARCHITECTURES {
            if let Ok(path) = (self.find_program)(architecture) {
                let size = path.metadata().map_err(Error::io("read", &path))?.len();
                cases += &format!("{machine}) id={} size={size} ;; ", program_id(&path)?);
            }
        }
        Ok(format!(
            r#"{{
command -v sbatch >/dev/null || {profile}
root={root} machine=$(uname -m) id=none size=1
case $machine in {cases}esac
program=$root/programs/$id/podwright
if [ ! -x "$program" ]; then
  (umask 077 && mkdir -p "$root/drafts" "$root/programs") && draft=$(mktemp -d "$root/drafts/program-XXXXXX") || exit 1
  printf '\n{WANTED} %s\n' "$machine"
  head -c "$size" >"$draft/podwright" && [ "$(wc -c <"$draft/podwright")" = "$size" ] &&
    chmod 755 "$draft/podwright" && {{ mv -T "$draft" "${{program%/*}}" 2>/dev/null || [ -x "$program" ]; }}
  sent=$?
  rm -rf "$draft"
  [ $sent = 0 ] || exit 1
fi
exec "$program" {INTERNAL_COMMAND} {SERVE_TASK} "$root"
exit 1
}}
"#,
            profile = script::READ_PROFILE,
            root = script::quote_path(self.root.path()),
        ))
    }
}

fn cannot_run(error: std::io::Error) -> Error {
    Error::new(format!("cannot run ssh: {error}"), "install OpenSSH, or run on the login node without `slurm.host`")
}

/// `configuration` is what `ssh -G` prints. The user's own choices stand, where they can work.
fn own_options(configuration: &str, state_dir: &Path) -> Vec<String> {
    let value = |key: &str| configuration.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
    let mut options = vec!["-oRemoteCommand=none".to_owned(), "-oClearAllForwardings=yes".to_owned()];
    if value("serveraliveinterval").is_none_or(|seconds| seconds == "0") {
        options.push("-oServerAliveInterval=15".to_owned());
    }
    if value("connecttimeout").is_none_or(|seconds| seconds == "none") {
        options.push("-oConnectTimeout=30".to_owned());
    }
    let socket = state_dir.join(format!("ssh-{}", hex::encode(&Sha256::digest(configuration)[..4])));
    let can_share = socket.as_os_str().len() <= LONGEST_SOCKET_PATH
        && DirBuilder::new().recursive(true).mode(0o700).create(state_dir).is_ok();
    // One connection serves the commands that follow, so that a second factor is asked for once.
    if can_share && value("controlpath").is_none_or(|path| path == "none") {
        let path = socket.to_string_lossy().replace('%', "%%");
        options.extend(["-oControlMaster=auto", "-oControlPersist=30m", "-S", &path].map(str::to_owned));
    }
    options
}
