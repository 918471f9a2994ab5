//! What is printed, and what a rank's output cannot break.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::harness::{Running, shell};
use crate::running;

#[test]
fn ranks_have_stdout_and_the_closing_table_says_what_ran_and_why() {
    let project = running("cat note; echo aside >&2");
    let first = project.run("run").ok();
    assert_eq!(first.stdout, "[j/x-0] one\n[j/x-0] aside\n");
    first.never_says("\x1b").says("run w-j-").says(" succeeded");

    let row = |table: &str, start: &str| {
        let rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "));
        rows.into_iter().find(|row| row.starts_with(start)).unwrap_or_else(|| panic!("no {start:?} in {table}"))
    };
    row(&project.run("run").ok().stderr, "cached launch:j");
    let edited = project.write("code/note", "two\n").run("run").ok();
    assert!(row(&edited.stderr, "ran build:code").ends_with("note changed"), "{}", edited.stderr);
}

#[test]
fn quiet_leaves_only_ranks_output_and_errors() {
    let output = running("echo hello").run("run -q").ok();
    assert_eq!((&*output.stdout, &*output.stderr), ("[j/x-0] hello\n", ""));
    assert!(running("exit 1").run("run -q").exits(1).stderr.starts_with("error: job j failed"));
}

#[test]
fn verbose_adds_what_builders_say() {
    let mut project = running("true");
    project.replace("podwright.yaml", "path: code", "path: code, script: {command: 'echo busy; touch o', outputs: o}");
    project.run("build").ok().never_says("busy");
    project.run("build --rebuild -v").ok().says("build:code: busy");
    project.set("PODWRIGHT_VERBOSE", 1).run("build --rebuild -q").ok().never_says("busy");
}

#[test]
fn progress_bars_and_binary_output_keep_their_prefix_and_their_bytes() {
    let output = running(r"printf '1%%\r2%%\r\n\377\000\033[2J\nlast'").command("run -q").output().unwrap();
    assert!(output.status.success());
    assert_eq!(output.stdout, b"[j/x-0] 1%\n[j/x-0] 2%\n[j/x-0] \xff\0\x1b[2J\n[j/x-0] last\n");
}

#[test]
fn a_flood_arrives_whole_and_in_order() {
    let output = running("seq 200000; head -c 3000000 /dev/zero | tr '\\0' x").run("run -q").ok();
    let lines = output.log("j/x-0");
    assert!(lines[..200_000].iter().zip(1..).all(|(line, number)| line.parse() == Ok(number)));
    assert_eq!(lines[200_000..].concat().len(), 3_000_000);
}

#[test]
fn a_reader_that_leaves_early_changes_neither_the_job_nor_the_exit_status() {
    for (ending, code) in [("exit 0", 0), ("exit 5", 1)] {
        let project = running(&format!("seq 100000; {ending}"));
        let mut child = project.command("run").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let first = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!((&*first, output.status.code()), ("[j/x-0] 1", Some(code)));
        assert!(!String::from_utf8_lossy(&output.stderr).contains("pipe"));
    }
}

#[test]
fn no_command_minds_that_nobody_reads_either_stream() {
    let project = running("echo hello");
    for line in ["run", "build", "plan", "graph", "status", "schema", "completions bash", "validate --json", "--help"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let status = project.command(line).stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap();
        assert_eq!(status.code(), Some(0), "{line}");
    }
}

#[test]
#[ignore = "needs util-linux's script, for a terminal"]
fn a_terminal_gets_colours_unless_no_color_is_set_and_lines_that_fit() {
    let mut project = running("printf '\\033[31mred\\033[0m\\n'; exit 1");
    project.set("TERM", "xterm").replace("podwright.yaml", "\"x\"", &format!("\"{}\"", "x".repeat(50)));
    let line = format!("stty cols 80 rows 24; {} run", crate::harness::PROGRAM);
    let on_terminal = |no_color: &str| {
        let mut script = project.tool("script");
        script.args(["--quiet", "--return", "--command", &line, "/dev/null"]);
        script.envs((!no_color.is_empty()).then_some(("NO_COLOR", no_color)));
        Running::start(&mut script).finish().exits(1).stdout
    };
    let has_colour = |text: &str| {
        text.split("\x1b[").skip(1).any(|code| code.trim_start_matches(|c: char| !c.is_alphabetic()).starts_with('m'))
    };
    let (coloured, plain) = (on_terminal(""), on_terminal("1"));
    assert!(has_colour(&coloured) && !has_colour(&plain), "{plain:?}");
    assert!(plain[plain.find("error:").unwrap()..].lines().next().unwrap().len() <= 80, "{plain}");
}

#[test]
fn json_can_be_asked_for_by_its_variable() {
    let mut project = running("echo hello");
    let printed = shell(&mut project.set("PODWRIGHT_JSON", "true").command("run"));
    assert_eq!(serde_json::from_str::<serde_json::Value>(&printed).unwrap()["status"], "succeeded");
}
