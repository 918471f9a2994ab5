//! Signals end the command, whatever it is doing and whether or not its output is read.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command};

use crate::harness::{PROGRAM, Project, Running, eventually, shell};
use crate::running;

fn send(signal: &str, child: &Child) {
    shell(Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]));
}

fn exit_code(child: &mut Child) -> Option<i32> {
    eventually("the command's end", || child.try_wait().unwrap()).code()
}

fn only_run(project: &Project) -> serde_json::Value {
    project.summary("status").0["runs"][0].clone()
}

#[test]
fn a_hang_up_ends_the_builder_and_its_children() {
    for (signal, code) in [("HUP", 129), ("QUIT", 131)] {
        let project = running("true");
        // The builder's child holds the pipe open for as long as it lives.
        let pipe = project.outside("pipe");
        shell(Command::new("mkfifo").arg(&pipe));
        let script = format!("script: {{command: 'sleep 600 > {} & wait', outputs: o}}", pipe.display());
        project.replace("podwright.yaml", "path: code", &format!("path: code, {script}"));

        // A test runner that was started in the background passes on that these signals are ignored.
        let mut command = project.command("run");
        reset_signals(&mut command);
        let mut podwright = Running::start(&mut command);
        let pipe = std::fs::File::open(pipe).unwrap();
        podwright.signal(signal).finish().exits(code);
        let reader = std::thread::spawn(|| std::io::read_to_string(pipe));
        eventually("the builder's end", || reader.is_finished().then_some(()));
    }
}

#[allow(unsafe_code)]
fn reset_signals(command: &mut Command) {
    // SAFETY: `signal` may be called between fork and exec.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(command, || {
            libc::signal(libc::SIGHUP, libc::SIG_DFL);
            libc::signal(libc::SIGQUIT, libc::SIG_DFL);
            Ok(())
        });
    }
}

/// Its rank ends once the file `../go` exists.
fn waiting_project() -> Project {
    let mut project = running("echo ready; until [ -e \"$GO\" ]; do sleep 0.1; done; echo done");
    let go = project.outside("go");
    project.set("GO", go.display());
    project
}

#[test]
fn a_hang_up_leaves_the_run_running() {
    let project = waiting_project();
    let mut command = project.command("run");
    reset_signals(&mut command);
    Running::start(&mut command).wait_for("] ready").signal("HUP").finish().exits(129);
    project.write("../go", "");
    let name = only_run(&project)["run"].as_str().unwrap().to_owned();
    assert_eq!(project.summary(&format!("wait {name}")).0["status"], "succeeded");
}

#[test]
fn under_nohup_a_hang_up_changes_nothing() {
    let project = waiting_project();
    let mut podwright = Running::start(project.tool("nohup").args([PROGRAM, "run"]));
    podwright.wait_for("] ready").signal("HUP");
    project.write("../go", "");
    podwright.finish().ok().says("] done");
}

#[test]
fn sigterm_cancels_the_run_and_ends_the_command_while_nobody_reads() {
    for line in ["run", "run --json"] {
        let project = running("seq 500000; exec sleep 600");
        let (reader, writer) = std::io::pipe().unwrap();
        let mut child = project.command(line).stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
        let mut lines = BufReader::new(reader).lines();
        assert!(lines.any(|line| line.unwrap() == "[j/x-0] 1"));
        send("TERM", &child);
        assert_eq!(exit_code(&mut child), Some(130), "{line}");
        assert_eq!(only_run(&project)["state"], "cancelled");
    }
}

#[test]
fn sigterm_ends_a_command_that_is_printing_its_result_to_nobody() {
    let project = running("true");
    project.replace("podwright.yaml", "\"name\":\"x\"", "\"name\":\"x\",\"replicas\":2000");
    let (reader, writer) = std::io::pipe().unwrap();
    let mut child = project.command("validate -q --json").stdout(writer).spawn().unwrap();
    let mut reader = BufReader::new(reader);
    reader.fill_buf().unwrap();
    send("TERM", &child);
    // The summary, whose start is out, already says that the command succeeded.
    assert_eq!(exit_code(&mut child), Some(0));
}

#[test]
fn a_gang_restarts_and_fails_while_nobody_reads_either_stream() {
    let project = running("seq 500000; sleep 0.5; exit 1");
    project.replace("podwright.yaml", "    roles", "    restarts: 2\n    roles");
    let (reader, writer) = std::io::pipe().unwrap();
    let mut child = project.command("run").stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    eventually("the last attempt's failure", || (only_run(&project)["state"] == "failed").then_some(()));
    assert_eq!(std::io::read_to_string(reader).unwrap().matches("restarting the gang").count(), 2);
    assert_eq!(exit_code(&mut child), Some(1));
}
