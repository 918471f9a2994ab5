//! `exec`, `forward` and `download` on local runs.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::json;

use crate::harness::reach::{self, ask, connect, exec, forward, launch};
use crate::harness::{Project, dev, eventually};
use crate::is_alive;

#[test]
fn exec_runs_a_command_as_the_rank_would() {
    let mut project = reach::project("scratch", "");
    let mut run = launch(project.set("OF_THE_LAUNCH", "kept"));
    project.env.remove("OF_THE_LAUNCH");
    reach::check_exec(&project);
    reach::check_unread_input(&project, 12 << 20);
    assert_eq!(exec(&project, "", "echo $OF_THE_LAUNCH").ok().stdout, "kept\n");
    assert_eq!(exec(&project, "--json", "echo text; exit 4").exits(4).says("text\n").summary().0["exitCode"], 4);
    project.run("exec job --all").exits(2).says("COMMAND");
    project.run("-q exec job ls -l").exits(2).says("write `--` before the command");
    project.run("logs exec ls").exits(2).never_says("write `--`");
    run.signal("INT").finish();
    project.run("exec job -- true").exits(1).says("is not running: its state is cancelled");
}

#[test]
fn a_command_ends_with_an_interrupt_or_with_its_rank() {
    let project = reach::project("scratch", "");
    let mut run = launch(&project);
    project.write("../sleep", "sleep 600 & echo $! sleeps; wait");
    let start = || {
        let mut command = project.spawn(&format!("exec job -q -- sh {}", project.outside("sleep").display()));
        let pid = command.wait_for("sleeps").printed().split(' ').next().unwrap().to_owned();
        (command, pid)
    };
    let [(mut interrupted, first), (mut outlived, second)] = [start(), start()];
    interrupted.signal("INT").finish().exits(130);
    run.signal("INT").finish();
    outlived.finish().exits(137);
    eventually("both commands' end", || (!is_alive(&first) && !is_alive(&second)).then_some(()));
}

#[test]
#[ignore = "needs tmux"]
fn a_shell_has_the_terminal_and_follows_its_size() {
    let project = reach::project("scratch", "");
    let mut run = launch(&project);
    reach::check_shell_in_terminal(&project);
    run.signal("INT").finish();
}

#[test]
fn forward_carries_many_connections_until_the_run_ends() {
    let project = reach::project("scratch", "");
    let mut run = launch(&project);
    // Local ranks share this machine's network, so this stands for a rank's server.
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let server_port = server.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            std::thread::spawn(move || {
                let mut text = String::new();
                client.read_to_string(&mut text).and_then(|_| client.write_all(text.to_uppercase().as_bytes()))
            });
        }
    });
    let (mut forwarding, port) = forward(&project, &server_port.to_string());
    let connections: Vec<TcpStream> = (0..40).map(|_| connect(port)).collect();
    for (number, connection) in connections.into_iter().enumerate().rev() {
        assert_eq!(ask(connection, &format!("a{number}")), format!("A{number}"));
    }
    if cfg!(target_os = "linux") {
        assert!(TcpListener::bind(("127.0.0.2", port)).is_ok(), "it listens on more than 127.0.0.1");
    }
    project.run(&format!("forward job {port}:{server_port}")).exits(1).says("cannot listen on");
    project.run("forward job 80:0").exits(2).says("[LOCAL:]PORT");
    let mut direct = project.spawn(&format!("forward job {server_port}"));
    direct.wait_for("already");

    exec(&project, "", "touch $PODWRIGHT_OUTPUT/fail-1");
    run.wait_for("rank-0] up 2");
    assert_eq!(ask(connect(port), "again"), "AGAIN");
    run.signal("INT").finish();
    forwarding.finish().ok().says("has ended");
    direct.finish().ok();
}

#[test]
fn download_copies_the_output_or_the_code_of_a_run_that_has_ended() {
    let project = reach::project("scratch", "");
    launch(&project).signal("INT").finish();
    let name = project.summary("download job").run("job");
    reach::assert_output_arrived(&project, &name);
    project.run("download job").ok().says("copied 0 files").says("3 more were up to date").never_says("replaced");
    project.write(format!("{name}/sum"), "mine");
    project.run("download job").ok().says("copied 1 file").says("replaced 1 file that differed");
    reach::assert_output_arrived(&project, &name);

    project.run("download job --list").ok().says("2.9 MiB").says("latest -> step 1").says("\"a\\u{1b}b\"");
    assert_eq!(project.summary("download job latest --list").0["entries"][1]["path"], "latest/weights");
    project.run("download job ./latest/ --to part").ok();
    let output = project.summary("status job").0["jobs"]["job"]["output"].as_str().unwrap().to_owned();
    project.run(&format!("download job {output}/sum")).ok();
    assert!(project.path("part/latest/weights").is_file() && project.path("sum").is_file());

    project.run("download job absent").exits(1).says("has no \"absent\"");
    project.run("download job ../other").exits(2).says("not a path inside");
    project.run("download job outside").exits(1).says("leads out of the storage");
    reach::check_code(&project);
}

#[test]
fn download_says_where_a_job_that_left_nothing_should_write() {
    let project = Project::new("{version: 1, name: w, jobs: {job: {roles: [{name: r, image: scratch, command: ls}]}}}");
    project.run("run").ok();
    project.run("download job").ok().says("is empty; it holds what the ranks write to $PODWRIGHT_OUTPUT");
}

#[test]
fn a_jobs_name_stands_for_the_run_that_was_last_reused() {
    let project = dev::project("scratch", json!({"replicas": 1}), "cp word $PODWRIGHT_OUTPUT");
    let downloaded = || {
        project.run("download job word --to ../copy").ok();
        project.read("../copy/word")
    };
    for word in ["one", "two", "one", "two", "one"] {
        project.write("code/word", word).run("run").ok();
        assert_eq!(downloaded(), word);
    }
    for word in ["two", "one"] {
        let submission = project.write("code/word", word).run("submit").ok().stdout;
        project.run(&format!("wait {}", submission.trim())).ok();
        assert_eq!(downloaded(), word);
    }
}

#[test]
fn download_follows_no_link_in_its_destination() {
    let project = reach::project("scratch", "");
    launch(&project).signal("INT").finish();
    project.write("../elsewhere/kept", "kept").write("copy/other", "other");
    std::os::unix::fs::symlink(project.outside("elsewhere"), project.path("copy/step 1")).unwrap();
    std::os::unix::fs::symlink(project.outside("elsewhere/kept"), project.path("copy/sum")).unwrap();
    project.run("download job --to copy").exits(1).says("has a link or a file at \"step 1\"");
    assert_eq!(fs::read_dir(project.outside("elsewhere")).unwrap().count(), 1);
    assert_eq!(project.read("../elsewhere/kept") + &project.read("copy/other"), "keptother");
    assert!(project.read("copy/sum").contains("weights"));
}

#[test]
#[ignore = "needs tmux"]
fn download_shows_its_progress_and_an_interrupt_leaves_no_part_under_a_files_name() {
    let project = reach::project("scratch", "truncate -s 4G large;");
    launch(&project).signal("INT").finish();
    reach::interrupt_download_in_terminal(&project, "MiB of 4.0 GiB at ");
    assert!(project.path("copy/empty").exists() && !project.path("copy/large").exists());
}

#[test]
fn the_code_of_ranks_with_different_workspaces_is_kept_apart() {
    let project = Project::new(
        "{version: 1, name: test, workspaces: {a: {path: a, dest: /app}, b: {path: b, dest: /app}}, jobs: {job: {
          defaults: {image: scratch, command: 'true'},
          roles: [{name: trainer, replicas: 2, workspaces: [a]}, {name: loader, workspaces: [b]}]}}}",
    );
    project.write("a/main", "a").write("b/main", "b").run("run").ok();
    project.run("download job --code --to ran").ok();
    assert_eq!(project.read("ran/trainer-0/app/main") + &project.read("ran/loader-0/app/main"), "ab");
    assert_eq!(project.path("ran").read_dir().unwrap().count(), 2);
}
