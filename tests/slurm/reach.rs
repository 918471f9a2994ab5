//! `exec`, `forward` and `download`.

use std::io::{Read, Write};

use serde_json::json;

use crate::disruptions::Restore;
use crate::harness::reach::{self, exec, launch, web_server};
use crate::harness::{Running, eventually};
use crate::site::{OnSlurm, WAIT_FOR_GO, control, login, script_job};

fn spread(server: &str) -> OnSlurm {
    let site = OnSlurm::of(reach::project("{bases}/busybox:1", server));
    site.edit(|workflow| workflow["jobs"]["job"]["spread"] = json!(true));
    site
}

fn assert_no_step_is_left(site: &OnSlurm) {
    eventually("the steps' end", || (site.reaching_steps() == 0).then_some(()));
}

fn check_download(site: &OnSlurm, mut run: Running) {
    site.run("download job --to live").ok();
    reach::assert_output_arrived(site, "live");
    run.signal("INT").finish();
    site.run("exec job -- true").exits(1).says("is not running");
    let other = site.on_another_machine();
    other.run("download job --to ended").ok();
    reach::assert_output_arrived(&other, "ended");
    reach::check_code(&other);
    site.assert_no_job_is_left();
}

#[test]
#[ignore = "needs the test Slurm and tmux"]
fn all_three_work_under_apptainer() {
    let site = spread(&web_server("httpd -p 127.0.0.1:8000"));
    let mut run = launch(&site);
    reach::check_exec(&site);
    reach::check_unread_input(&site, 12 << 20);
    reach::check_shell_in_terminal(&site);
    reach::check_forward(&site, &mut run);
    assert_no_step_is_left(&site);
    check_download(&site, run);
}

#[test]
#[ignore = "needs the test Slurm"]
fn exec_and_download_work_without_images() {
    let site = spread("").without_images();
    let run = launch(&site);
    reach::check_exec(&site);
    reach::check_unread_input(&site, 12 << 20);

    // On the login node, with the program that the job runs.
    let name = site.status()["run"].as_str().unwrap().to_owned();
    let claim = std::fs::read(site.root.join("runs").join(&name).join("job.1")).unwrap();
    let program = serde_json::from_slice::<serde_json::Value>(&claim).unwrap()["program"].to_string();
    assert_eq!(login(&format!("{program} exec {name} --backend slurm --rank 1 -- printenv PODWRIGHT_RANK")), "1");
    assert_no_step_is_left(&site);
    check_download(&site, run);
}

#[test]
#[ignore = "needs the test Slurm"]
fn a_command_has_the_variables_files_and_gpus_of_its_rank_in_a_heterogeneous_job() {
    let script = format!("env >/tmp/variables; echo up; {WAIT_FOR_GO}");
    let mut site = script_job(json!({}), json!({"resources": {"gpu": 1}, "replicas": 2, "passEnv": ["KEY"]}), &script);
    site.project.set("KEY", "a \"$(secret)\", %j");
    let own = json!({"name": "own", "node": "node3", "env": {"HOME": "/mine", "LD_LIBRARY_PATH": "/libs"}});
    site.edit(|workflow| workflow["jobs"]["job"]["roles"].as_array_mut().unwrap().push(own));
    let mut run = site.spawn("run");
    run.wait_for("rank-0] up").wait_for("rank-1] up").wait_for("own-0] up");

    site.project.env.remove("KEY");
    for rank in 0..3 {
        let variables = |script: &str| {
            let printed = exec(&site, &format!("--rank {rank}"), script).ok().stdout;
            // Apptainer's notes on itself, and what each shell sets anew.
            let left_out = ["APPTAINER_", "SINGULARITY_", "PROMPT_COMMAND=", "PS1=", "SHLVL=", "LANG=", "_="];
            let mut lines: Vec<String> = printed.lines().map(str::to_owned).collect();
            lines.retain(|line| !left_out.iter().any(|start| line.starts_with(start)));
            lines.sort();
            lines
        };
        let of_command = variables("env");
        assert_eq!(of_command, variables("cat /tmp/variables"));
        assert_eq!(of_command.contains(&"KEY=a \"$(secret)\", %j".to_owned()), rank < 2, "{of_command:?}");
    }
    assert_eq!(exec(&site, "--rank 2", "hostname; ls /usr/bin/srun 2>/dev/null; id -u").ok().stdout, "node3\n2345\n");
    site.go();
    run.finish().ok();
}

#[test]
#[ignore = "needs the test Slurm"]
fn many_connections_share_one_step_and_a_command_ends_with_its_caller_or_its_rank() {
    let site = script_job(json!({}), json!({}), &format!("nc -ll -p 8002 -e cat & echo up; {WAIT_FOR_GO}"));
    let mut run = site.spawn("run");
    run.wait_for("] up");
    let (mut forwarding, port) = reach::forward(&site, "8002");
    eventually("the server", || (reach::ask(reach::connect(port), "hello") == "hello").then_some(()));
    // More than an ssh connection has sessions.
    let mut connections: Vec<_> = (0..30).map(|_| reach::connect(port)).collect();
    for (number, connection) in (0u8..).zip(&mut connections) {
        let mut echo = [0];
        connection.write_all(&[number]).unwrap();
        connection.read_exact(&mut echo).unwrap();
        assert_eq!(echo, [number]);
    }
    assert_eq!(site.reaching_steps(), 1);
    forwarding.signal("INT").finish().exits(130);

    let sleeper = || {
        let mut command = site.command("exec job -- sh -c");
        let mut running = Running::start(command.arg("echo $$ >/tmp/pid; echo asleep; exec sleep 600"));
        running.wait_for("asleep");
        running
    };
    sleeper().signal("KILL").finish();
    eventually("the command's end", || (exec(&site, "", "[ -e /proc/$(cat /tmp/pid) ]").code == 1).then_some(()));
    assert_no_step_is_left(&site);

    let mut last = sleeper();
    site.go();
    run.finish().ok();
    assert_ne!(last.finish().code, 0);
}

#[test]
#[ignore = "needs the test Slurm"]
fn a_rank_that_waits_in_the_queue_cannot_be_entered() {
    let site = script_job(json!({}), json!({"slurm": {"hold": true}}), "true").without_images();
    site.run("run --detach").ok();
    site.run("exec job -- true").exits(1).says("has not started");
    site.run("cancel job").ok();
}

#[test]
#[ignore = "needs the test Slurm"]
fn slow_a_cut_of_ssh_ends_a_command_without_repeating_it_and_forward_goes_on() {
    let site = script_job(json!({}), json!({}), &format!("nc -ll -p 8003 -e cat & echo up; {WAIT_FOR_GO}"));
    let mut run = site.spawn("run");
    run.wait_for("] up");
    let (mut forwarding, port) = reach::forward(&site, "8003");
    let wait_for_echo = || eventually("an echo", || (reach::ask(reach::connect(port), "a") == "a").then_some(()));
    wait_for_echo();
    let mut command = Running::start(site.command("exec job -- sh -c").arg("echo ran | tee -a /tmp/runs; sleep 600"));
    command.wait_for("ran");

    let restore = Restore("start-login".to_owned());
    control("stop-login");
    let output = command.finish();
    drop(restore);
    output.exits(1).says("the connection to login was cut");
    wait_for_echo();
    assert_eq!(exec(&site, "", "cat /tmp/runs").ok().stdout, "ran\n");
    site.go();
    run.finish().ok();
    forwarding.finish().ok();
}
