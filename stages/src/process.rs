//! Runs another program to its end and reads its output, with credentials hidden.

use std::collections::VecDeque;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;
use std::{fs, io};

use rustix::process::{Pid, Signal, getpgid, kill_process, kill_process_group};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio_util::sync::CancellationToken;

/// How many of a program's last lines its error shows.
const LINES_KEPT: usize = 200;
const LONGEST_LINE: u64 = 1 << 20;
/// How long output is still read after the program has ended.
const DRAIN_WITHIN: Duration = Duration::from_secs(3);
/// Hiding a shorter value would also hide ordinary words.
const SHORTEST_SECRET: usize = 8;
const CREDENTIAL_WORDS: [&str; 5] = ["TOKEN", "SECRET", "PASSWORD", "KEY", "CREDENTIAL"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stdout {
    /// The program's answer, which is kept for the caller.
    Captured,
    /// Progress, which is shown like standard error.
    Shown,
}

/// How the program and all that it started are stopped, when it ends or its stage is interrupted.
#[derive(Clone, Copy)]
pub(crate) enum Interrupt {
    Kill,
    /// For a program that has to clean up outside its own processes, as a container engine does.
    Terminate,
}

pub(crate) struct Ended {
    pub status: ExitStatus,
    /// Empty unless it was `Stdout::Captured`.
    pub stdout: String,
    /// The last lines that were shown.
    pub messages: String,
}

/// Dropping it stops the whole group.
struct ProcessGroup {
    id: Option<Pid>,
    interrupt: Interrupt,
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        let Some(id) = self.id else { return };
        match self.interrupt {
            Interrupt::Kill => _ = kill_process_group(id, Signal::KILL),
            Interrupt::Terminate => {
                // Podman ends without stopping its container, which has a process group of its own.
                for process in descendants(id) {
                    if getpgid(Some(process)).is_ok_and(|group| group != id) {
                        _ = kill_process(process, Signal::KILL);
                    }
                }
                _ = kill_process_group(id, Signal::TERM);
            }
        }
    }
}

/// Empty but on Linux. Elsewhere containers run in a virtual machine.
fn descendants(parent: Pid) -> Vec<Pid> {
    let mut found = Vec::new();
    let mut pending = vec![parent];
    while let Some(process) = pending.pop() {
        let Ok(threads) = fs::read_dir(format!("/proc/{}/task", process.as_raw_nonzero())) else { continue };
        for thread in threads.flatten() {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            for child in children.split_whitespace().filter_map(|id| Pid::from_raw(id.parse().ok()?)) {
                found.push(child);
                pending.push(child);
            }
        }
    }
    found
}

/// Starts it in a process group of its own, for [`watch`].
pub(crate) fn spawn(command: &mut Command) -> io::Result<Child> {
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).spawn()
}

/// `show` gets each line of progress, and returns it as it is to be kept.
pub(crate) async fn watch(
    mut child: Child,
    stdout_is: Stdout,
    interrupt: Interrupt,
    show: impl Fn(String) -> String,
) -> io::Result<Ended> {
    let group = ProcessGroup { id: child.id().and_then(|id| Pid::from_raw(id as i32)), interrupt };
    let (stdout_pipe, stderr_pipe) = (child.stdout.take(), child.stderr.take());

    let last_lines = parking_lot::Mutex::new(VecDeque::new());
    let on_message = |line: String| {
        let line = show(line);
        let mut last_lines = last_lines.lock();
        if last_lines.len() == LINES_KEPT {
            last_lines.pop_front();
        }
        last_lines.push_back(line);
    };
    let mut stdout = String::new();
    let on_stdout = |line: String| match stdout_is {
        Stdout::Captured => stdout += &(line + "\n"),
        Stdout::Shown => on_message(line),
    };

    let stop_reading = CancellationToken::new();
    let read = async {
        let both = async { tokio::join!(each_line(stdout_pipe, on_stdout), each_line(stderr_pipe, on_message)) };
        stop_reading.run_until_cancelled(both).await;
        stop_reading.cancel();
    };
    // Processes that the program leaves behind hold the pipes open. Its group is stopped; a daemon is not waited for.
    let exit = async {
        let status = child.wait().await;
        drop(group);
        stop_reading.run_until_cancelled(tokio::time::sleep(DRAIN_WITHIN)).await;
        stop_reading.cancel();
        status
    };
    let (status, ()) = tokio::join!(exit, read);
    Ok(Ended { status: status?, stdout, messages: Vec::from(last_lines.into_inner()).join("\n") })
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

/// The values of variables that are named like credentials, and the passwords inside URLs.
pub(crate) struct Secrets(Vec<String>);

impl Secrets {
    pub(crate) fn among<'a>(variables: impl IntoIterator<Item = (&'a String, &'a String)>) -> Self {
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
        Self(secrets)
    }

    /// Hides these, and the login of any URL.
    pub(crate) fn hide_in(&self, text: &str) -> String {
        let mut text = without_logins(text);
        for secret in &self.0 {
            text = text.replace(secret, "[hidden]");
        }
        text
    }
}

fn password_in_url(url: &str) -> Option<&str> {
    let (_scheme, rest) = url.split_once("://")?;
    let (login, _host) = rest.split_once('@')?;
    let (_user, password) = login.split_once(':')?;
    Some(password)
}

/// Hides what stands between `://` and `@` in each URL.
pub(crate) fn without_logins(text: &str) -> String {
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
        let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned()));
        assert_eq!(Secrets::among(variables.iter().map(|(name, value)| (name, value))).0, ["long-enough", "also-long"]);
    }
}
