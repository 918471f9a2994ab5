//! Reaches into a rank's container with the engine's `exec`.

use std::process::Command;
use std::time::{Duration, Instant};

use super::engine::ContainerEngine;
use crate::error::Error;
use crate::exec::{ExecRequest, not_running};
use crate::rank::RankId;
use crate::record::Run;

const START_WITHIN: Duration = Duration::from_secs(20);

/// A rank counts as running once the engine's client does, which is a moment before its container.
pub(super) async fn wait_for_container(run: &Run, id: RankId, is_alive: impl Fn() -> bool) -> Result<(), Error> {
    let engine = ContainerEngine::of(run);
    let name = run.instance_name(id);
    let began = Instant::now();
    loop {
        let answer = engine.run(&["container", "inspect", "--format={{.State.Running}}", &name]).await;
        if answer.is_ok_and(|is_running| is_running == "true") {
            return Ok(());
        }
        if !is_alive() {
            return Err(not_running(run, id, "has ended"));
        }
        if began.elapsed() > START_WITHIN {
            return Err(not_running(run, id, &format!("has no container in {}", engine.program)));
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

pub(super) fn command(run: &Run, id: RankId, request: &ExecRequest) -> Command {
    let engine = ContainerEngine::of(run);
    let mut command = Command::new(&engine.program);
    command.args(["exec", "--interactive"]).args(engine.piping_options());
    if request.terminal.is_some() {
        command.arg("--tty");
    }
    if request.as_root {
        command.arg("--user=0");
    }
    command.arg(run.instance_name(id)).args(&request.command);
    command
}
