//! What a run costs the cluster's other users.

use std::process::Command;

use serde_json::json;

use crate::harness::{eventually, shell, suite_setting};
use crate::site::{login, script_job};

#[test]
#[ignore = "needs the test Slurm"]
fn a_sweep_takes_one_login_and_one_squeue_and_leaves_no_process_and_few_files() {
    let job = json!({"matrix": {"n": [1, 2, 3, 4, 5, 6]}});
    let mut site = script_job(job, json!({"slurm": {"hold": true}}), "echo ${{ matrix.n }}").without_images();
    let wrappers = site.wrap("squeue", "echo \"$PPID $(date +%s%3N) $*\" >>$here/calls; exec /usr/bin/squeue \"$@\"");
    let real = format!("{}/bin/ssh", suite_setting("SLURM"));
    // The client's port tells connections apart.
    site.replace("bin/ssh", "'PATH=", &format!("'echo $SSH_CLIENT >>{}/logins; PATH=", wrappers.display()));
    assert!(site.read("bin/ssh").contains(&real));
    let lines = |name: &str| -> Vec<String> {
        std::fs::read_to_string(wrappers.join(name)).unwrap_or_default().lines().map(str::to_owned).collect()
    };

    let mut run = site.spawn("run");
    let held = eventually("all jobs", || Some(site.jobs("pending")).filter(|jobs| jobs.len() == 6));
    let calls = eventually("a few looks at the queue", || Some(lines("calls")).filter(|calls| calls.len() >= 4));
    assert!(calls.iter().all(|call| call.contains("--me")), "{calls:?}");
    let server = calls[0].split(' ').next().unwrap().to_owned();
    let times: Vec<u64> = calls.iter().map(|call| call.split(' ').nth(1).unwrap().parse().unwrap()).collect();
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= 1000), "{calls:?}");
    login(&format!("scontrol release {}", held.iter().map(u64::to_string).collect::<Vec<_>>().join(",")));
    run.finish().ok();
    eventually("the server's end", || {
        login(&format!("ls -d /proc/{server} 2>/dev/null; true")).is_empty().then_some(())
    });

    let cell = site.summary("status job").run("job[n=1]");
    let logins = lines("logins");
    assert_eq!(logins, [logins[0].clone(), logins[0].clone()]);
    let files = shell(Command::new("find").arg(site.root.join("runs").join(cell)).args(["-type", "f"]));
    assert!(files.lines().count() <= 10, "{files}");
}

/// A key's passphrase stands for the second factor: ssh asks for either once for each connection.
#[test]
#[ignore = "needs the test Slurm"]
fn behind_a_jump_host_the_user_is_asked_once_for_several_commands() {
    let mut site = script_job(json!({}), json!({}), "echo arrived").without_images();
    let etc = format!("{}/etc", suite_setting("SLURM"));
    let (key, questions) = (site.outside("locked.key"), site.outside("questions"));
    std::fs::copy(format!("{etc}/user.key"), &key).unwrap();
    shell(site.tool("ssh-keygen").args(["-q", "-p", "-P", "", "-N", "sesame", "-f"]).arg(&key));
    let inner = format!(
        "Host inner\n HostName 127.0.0.1\n HostKeyAlias login\n ProxyJump login\n User trainer\n \
         IdentityFile {}\n UserKnownHostsFile {etc}/known_hosts\n",
        key.display()
    );
    site.write("ssh_config", inner + &std::fs::read_to_string(format!("{etc}/ssh_config")).unwrap());
    let ssh = format!("#!/bin/sh\nexec /usr/bin/ssh -F {} \"$@\"\n", site.path("ssh_config").display());
    site.write_program("bin/ssh", ssh);
    site.write_program("bin/ask", format!("#!/bin/sh\necho asked >>{}\necho sesame\n", questions.display()));
    let (ask, path) = (site.path("bin/ask"), format!("{}:{}", site.path("bin").display(), site.env["PATH"]));
    site.project.set("PATH", path).set("PODWRIGHT_SLURM_HOST", "inner");
    site.project.set("SSH_ASKPASS", ask.display()).set("SSH_ASKPASS_REQUIRE", "force");

    site.run("run").ok().says("arrived");
    site.run("logs job").ok().says("arrived");
    assert_eq!(std::fs::read_to_string(questions).unwrap(), "asked\n");
}
