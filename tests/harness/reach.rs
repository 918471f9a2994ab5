//! What `exec`, `forward` and `download` must do on every backend.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::{Output, PROGRAM, Project, Running, eventually, shell};

/// Two ranks that have written their output and wait. Attempt N fails once the output has a file `fail-N`.
pub fn project(image: &str, server: &str) -> Project {
    let script = format!(
        "cd \"$PODWRIGHT_OUTPUT\"; if [ $PODWRIGHT_RANK = 0 ]; then mkdir -p 'step 1' empty; head -c 3000000 /dev/urandom > 'step 1/weights';
        chmod 600 'step 1/weights'; ln -sfn 'step 1' latest; ln -sfn /etc outside; echo odd > \"$(printf 'a\\033b')\";
        sha256sum 'step 1/weights' > sum; fi; {server}
        echo up $PODWRIGHT_ATTEMPT; until [ -e fail-$PODWRIGHT_ATTEMPT ]; do sleep 0.2; done; exit 1"
    );
    let role = serde_json::json!({
        "name": "rank", "replicas": 2, "image": image, "workspaces": ["code"], "env": {"OWN": "a b"}, "command": script,
    });
    let workflow = serde_json::json!({
        "version": 1, "name": "test", "workspaces": {"code": {"path": "code"}},
        "jobs": {"job": {"restarts": 1, "roles": [role]}},
    });
    let project = Project::new(&workflow.to_string());
    project.write("code/main.txt", "as launched\n").write("code/copy/main.txt", "as launched\n");
    project.write_program("code/start", "#!/bin/sh\n");
    project
}

pub fn launch(project: &Project) -> Running {
    let mut running = project.spawn("run");
    running.wait_for("rank-0] up 1").wait_for("rank-1] up 1");
    running
}

/// Runs a shell's script through `exec`.
pub fn exec(project: &Project, flags: &str, script: &str) -> Output {
    Running::start(project.command(&format!("exec job {flags} -- sh -c")).arg(script)).finish()
}

pub fn check_exec(project: &Project) {
    let output = exec(project, "--rank 1", "echo \"$PODWRIGHT_RANK $OWN\"; cat main.txt; echo trouble >&2; exit 7");
    assert_eq!((output.code, output.stdout.as_str()), (7, "1 a b\nas launched\n"), "{}", output.stderr);
    assert!(output.stderr.ends_with("trouble\n"));

    // Far more than any buffer holds, in both directions at once, with every byte that a terminal would act on.
    let mut random = fastrand::Rng::with_seed(1);
    let bytes: Vec<u8> = (0..12 << 20).map(|_| random.u8(..)).collect();
    project.write("../input", &bytes);
    let input = |name: &str| fs::File::open(project.outside(name)).unwrap();
    let echoed = project.command("exec job -- cat").stdin(input("input")).output().unwrap();
    assert!(echoed.status.success() && echoed.stdout == bytes, "{}", String::from_utf8_lossy(&echoed.stderr));
    check_unread_input(project, 50_000);

    project.write("../script", "echo from $PODWRIGHT_RANK; exit $((PODWRIGHT_RANK * 5))");
    assert_eq!(Running::start(project.command("exec job").stdin(input("script"))).finish().ok().stdout, "from 0\n");
    let all = Running::start(project.command("exec job --all -- sh").stdin(input("script"))).finish();
    let all = all.exits(5).says("exited with 5 on rank 1");
    assert_eq!((all.log("job/rank-0"), all.log("job/rank-1")), (vec!["from 0"], vec!["from 1"]));

    project.run("exec job -- no-such-program").exits(127).says("no-such-program");
    project.run("exec job --rank 2 -- true").exits(2).says("has no rank 2");
}

/// Kubernetes keeps the exit code only if the input fits in a pipe, for kubectl too.
pub fn check_unread_input(project: &Project, bytes: usize) {
    let input = fs::File::open(project.write("../unread", vec![0; bytes]).outside("unread")).unwrap();
    Running::start(project.command("exec job -- sh -c").arg("exit 3").stdin(input)).finish().exits(3);
}

pub struct Tmux<'a>(pub &'a Project);

impl Tmux<'_> {
    pub fn run(&self, words: &[&str]) -> String {
        shell(self.0.tool("tmux").arg("-S").arg(self.0.outside("tmux")).args(words))
    }

    /// Types the line again until the screen has the answer, since a new size takes a moment to arrive.
    fn type_until(&self, line: &str, answer: &str) {
        eventually(answer, || {
            self.run(&["send-keys", line, "Enter"]);
            std::thread::sleep(std::time::Duration::from_millis(300));
            self.run(&["capture-pane", "-p"]).contains(answer).then_some(())
        });
    }

    pub fn wait_for(&self, text: &str) {
        eventually(text, || self.run(&["capture-pane", "-p"]).contains(text).then_some(()));
    }
}

impl Drop for Tmux<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.run(&["capture-pane", "-p"]));
        }
        _ = self.0.tool("tmux").arg("-S").arg(self.0.outside("tmux")).arg("kill-server").output();
    }
}

pub fn check_shell_in_terminal(project: &Project) {
    let tmux = Tmux(project);
    let script =
        "a=$(stty -g); \"$0\" exec job --rank 1; echo code $?; [ $a = $(stty -g) ] && echo restored; sleep 600";
    tmux.run(&["new-session", "-d", "-x", "100", "-y", "30", "sh", "-c", script, PROGRAM]);
    tmux.type_until("echo $PODWRIGHT_RANK is $(stty size)", "1 is 30 100");
    tmux.run(&["resize-window", "-x", "132", "-y", "43"]);
    tmux.type_until("echo $PODWRIGHT_RANK is $(stty size)", "1 is 43 132");
    tmux.run(&["send-keys", "sh -c 'echo asleep $((1 + 1)); exec sleep 600'", "Enter"]);
    tmux.wait_for("asleep 2");
    tmux.run(&["send-keys", "C-c"]);
    tmux.type_until("echo awake $((PODWRIGHT_RANK + 2))", "awake 3");
    tmux.run(&["send-keys", "exit 9", "Enter"]);
    tmux.wait_for("code 9\nrestored");
}

/// Interrupts a download once its progress shows this text.
pub fn interrupt_download_in_terminal(project: &Project, progress: &str) {
    let tmux = Tmux(project);
    let script = "trap : INT; \"$0\" download job --to copy; echo code $?; sleep 600";
    tmux.run(&["new-session", "-d", "-x", "120", "-y", "30", "sh", "-c", script, PROGRAM]);
    tmux.wait_for(progress);
    tmux.run(&["send-keys", "C-c"]);
    tmux.wait_for("code 130");
}

/// Returns the command and the port that it listens on.
pub fn forward(project: &Project, port_and_flags: &str) -> (Running, u16) {
    let mut running = project.spawn(&format!("forward job 0:{port_and_flags}"));
    let printed = running.wait_for(" is forwarded").printed();
    let port = printed.strip_prefix("127.0.0.1:").unwrap().split(' ').next().unwrap().parse().unwrap();
    (running, port)
}

/// Closes its sending side before it reads, as `nc -N` does.
pub fn ask(mut connection: TcpStream, request: &str) -> String {
    let mut answer = String::new();
    _ = connection.write_all(request.as_bytes());
    _ = connection.shutdown(Shutdown::Write);
    _ = connection.read_to_string(&mut answer);
    answer
}

pub fn connect(port: u16) -> TcpStream {
    TcpStream::connect(("127.0.0.1", port)).unwrap()
}

/// For `project`: serves a file that names the rank and its attempt, on the rank's loopback only.
pub fn web_server(command: &str) -> String {
    format!("echo rank $PODWRIGHT_RANK attempt $PODWRIGHT_ATTEMPT > /dev/shm/who; (cd /dev/shm; {command});")
}

/// The ranks run a `web_server` on port 8000. This restarts them.
pub fn check_forward(project: &Project, run: &mut Running) {
    const REQUEST: &str = "GET /who HTTP/1.0\r\n\r\n";
    let (mut forwarding, port) = forward(project, "8000 --rank 1");
    let wait_for = |text: &str| eventually(text, || ask(connect(port), REQUEST).contains(text).then_some(()));
    wait_for("rank 1 attempt 1");
    // The earlier ones are still open when the last is answered.
    let connections: Vec<TcpStream> = (0..5).map(|_| connect(port)).collect();
    for connection in connections.into_iter().rev() {
        assert!(ask(connection, REQUEST).ends_with("rank 1 attempt 1\n"));
    }

    let (mut refused, closed_port) = forward(project, "8001");
    assert_eq!(ask(connect(closed_port), REQUEST), "");
    refused.wait_for("cannot reach port 8001").signal("INT").finish().exits(130);

    exec(project, "", "touch $PODWRIGHT_OUTPUT/fail-1");
    run.wait_for("rank-0] up 2").wait_for("rank-1] up 2");
    wait_for("rank 1 attempt 2");
    forwarding.signal("INT").finish().exits(130);
}

#[track_caller]
pub fn assert_output_arrived(project: &Project, folder: &str) {
    let folder = project.path(folder);
    shell(project.tool("sha256sum").args(["-c", "sum"]).current_dir(&folder));
    assert_eq!(fs::read_link(folder.join("latest")).unwrap(), Path::new("step 1"));
    assert_eq!(fs::read_link(folder.join("outside")).unwrap(), Path::new("/etc"));
    assert_eq!(folder.join("step 1/weights").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(folder.join("empty").is_dir() && folder.join("a\x1bb").is_file());
}

pub fn check_code(project: &Project) {
    project.write("code/main.txt", "edited since\n").run("download job --code --to ran").ok();
    assert_eq!(
        project.read("ran/ws/code/main.txt") + &project.read("ran/ws/code/copy/main.txt"),
        "as launched\n".repeat(2)
    );
    shell(&mut project.tool(project.path("ran/ws/code/start").to_str().unwrap()));
    assert_eq!(project.path("ran").read_dir().unwrap().count(), 1, "the base's files are left out");
}
