//! `logs --tail` and `--timestamps`.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use crate::harness::{Project, shell};
use crate::{WAIT_FOR_GO, go, script_job};

fn files_named(project: &Project, name: &str) -> Vec<PathBuf> {
    shell(project.tool("find").arg(project.state()).args(["-name", name])).lines().map(PathBuf::from).collect()
}

#[test]
fn a_tail_is_each_ranks_last_lines() {
    let project = script_job("", 2, "seq 50000; printf '1%%\\r2%%\\rrank %s' $PODWRIGHT_RANK");
    project.run("run").ok();
    for follow in ["", "--follow"] {
        let output = project.run(&format!("logs job --tail 4 {follow}")).ok();
        assert_eq!(output.log("job/rank-0"), ["50000", "1%", "2%", "rank 0"]);
        assert_eq!(output.log("job/rank-1"), ["50000", "1%", "2%", "rank 1"]);
    }
    assert_eq!(project.run("logs job --tail 0").ok().stdout, "");
    assert_eq!(project.run("logs job --tail 30003").ok().log("job/rank-0")[0], "20001");
    assert_eq!(project.run("logs job --tail 99999").ok().log("job/rank-0").len(), 50003);
}

#[test]
fn a_followed_tail_goes_on_and_shows_a_new_attempt_whole() {
    // Two attempts' logs are read side by side, so the first ends only once its last line has been shown.
    let wait_until_seen = WAIT_FOR_GO.replace("/go", "/seen");
    let script = format!("seq 5; {WAIT_FOR_GO}; echo end; {wait_until_seen}; [ $PODWRIGHT_ATTEMPT = 2 ]");
    let project = script_job("restarts: 1,", 1, &script);
    let mut running = project.spawn("run");
    running.wait_for("] 5");
    let mut logs = project.spawn("logs job --follow --tail 2");
    logs.wait_for("] 5");
    go(&project);
    logs.wait_for("] end");
    std::fs::write(project.outside("home/seen"), "").unwrap();
    assert_eq!(logs.finish().ok().log("job/rank-0"), ["4", "5", "end", "1", "2", "3", "4", "5", "end"]);
    running.finish().ok();
}

#[test]
fn a_line_has_the_time_at_which_it_was_written_and_the_log_stays_raw() {
    // A file's time may lag the clock by a tick.
    const TICK: Duration = Duration::from_millis(50);
    let project = script_job("", 1, &format!("echo early; {WAIT_FOR_GO}; echo late"));
    let began = SystemTime::now();
    let mut running = project.spawn("run");
    running.wait_for("] early");
    crate::harness::eventually("the first line's time", || {
        files_named(&project, "log.times")[0].metadata().ok().filter(|times| times.len() > 0)
    });
    let mut followed = project.spawn("logs job --follow --timestamps");
    followed.wait_for("Z early");
    let between = SystemTime::now();
    std::thread::sleep(2 * TICK);
    go(&project);
    running.finish().ok();

    for output in [followed.finish().ok(), project.run("logs job --timestamps --tail 2").ok()] {
        let lines: Vec<_> = output.log("job/rank-0").iter().map(|line| line.split_once(' ').unwrap()).collect();
        let time = |line: usize| humantime::parse_rfc3339(lines[line].0).unwrap();
        assert_eq!((lines.len(), lines[0].1, lines[1].1), (2, "early", "late"));
        assert!(began - TICK <= time(0) && time(0) <= between && between < time(1), "{lines:?}");
    }
    assert_eq!(std::fs::read_to_string(&files_named(&project, "log")[0]).unwrap(), "early\nlate\n");

    std::fs::remove_file(&files_named(&project, "log.times")[0]).unwrap();
    assert_eq!(project.run("logs job --timestamps").ok().says("has no times").log("job/rank-0"), ["early", "late"]);
}

#[test]
fn the_flags_of_tail_lead_to_those_of_logs() {
    let project = Project::empty();
    project.run("logs -f job").exits(2).says("write --follow");
    project.run("logs job -f").exits(2).says("write --follow");
    project.run("logs job -n 5 --backend local").exits(2).says("write --tail 5");
}
