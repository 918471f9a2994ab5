//! Runs a command, or a shell, beside a rank.

use std::io::{IsTerminal, stderr, stdin, stdout};
use std::sync::Arc;

use futures::future::join_all;
use futures::{StreamExt, stream};
use podwright_engine::Failure;
use podwright_launch::{
    Backend, ByteReader, ByteWriter, ExecRequest, ExecSession, NOT_FOUND, NOT_RUNNABLE, RankId, Run, RunRecord,
    show_lines,
};
use podwright_stages::Explain;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::find::find;
use crate::arguments::ExecFlags;
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::summary::Summary;
use crate::terminal::{RawMode, follow_size};

const SHELL: &str = "/bin/sh";
const BEST_SHELL: &str = "command -v bash >/dev/null && exec bash; exec /bin/sh";
const OPENED_AT_ONCE: usize = 16;
/// As a shell reports a program that wrote to a closed pipe.
const BROKEN_PIPE: i32 = 128 + libc::SIGPIPE;

pub(super) async fn exec(invocation: &Invocation, flags: ExecFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, record) = find(invocation, &flags.name.run).await?;
    summary.describe_run(&record, &*backend);
    invocation.terminal.close();
    let id = live_rank(&record, flags.rank)?;
    let exit_code = if flags.all {
        on_all_ranks(invocation, &*backend, &record, &flags.command).await?
    } else {
        on_one_rank(invocation, &*backend, &record, id, flags.command).await?
    };
    summary.exit_code = Some(exit_code);
    Ok(())
}

/// The instance of this rank that counts now, in a run that has not ended.
pub(super) fn live_rank(RunRecord { run, status }: &RunRecord, rank: usize) -> Result<RankId, Failure> {
    let size = run.gang().ranks.len();
    if rank >= size {
        let hint = format!("its ranks run from 0 to {}", size - 1);
        return Err(Failure::misuse(format!("run {} has no rank {rank}", run.name), hint));
    }
    if status.is_finished() {
        let hint = "`podwright logs` and `podwright download` still work on it";
        return Err(Failure::new(format!("run {} is not running: its state is {}", run.name, status.state()), hint));
    }
    Ok(status.rank_id(rank))
}

/// Under `dev`, an edit may have changed the variables since the rank began.
fn request_on(run: &Run, rank: usize, command: Vec<String>) -> ExecRequest {
    ExecRequest::new(match &run.gang().dev {
        Some(dev) => dev.enter_command(run.gang().ranks[rank].shape, command),
        None => command,
    })
}

async fn shell(backend: &dyn Backend, record: &RunRecord, id: RankId) -> Result<Vec<String>, Failure> {
    let script = |text: &str| [SHELL, "-c", text].map(str::to_owned).to_vec();
    // On a terminal, a shell that is missing could not be told from one whose last command was.
    let probe = backend.exec(&record.run, id, ExecRequest::new(script(":"))).await.explained()?;
    if matches!(probe.exit.await.explained()?, NOT_FOUND | NOT_RUNNABLE) {
        let message = format!("the image of rank {} has no shell at {SHELL}", id.rank);
        let hint = format!("name a program that it has: podwright exec {} -- PROGRAM", record.run.name);
        return Err(Failure::new(message, hint));
    }
    Ok(script(BEST_SHELL))
}

async fn on_one_rank(
    invocation: &Invocation,
    backend: &dyn Backend,
    record: &RunRecord,
    id: RankId,
    command: Vec<String>,
) -> Result<i32, Failure> {
    // A terminal joins the two outputs and changes line ends, which is wrong for what goes to a file.
    let is_interactive = stdin().is_terminal() && stdout().is_terminal() && stderr().is_terminal() && !invocation.json;
    let command = if command.is_empty() { shell(backend, record, id).await? } else { command };
    let request =
        ExecRequest { terminal: is_interactive.then(follow_size), ..request_on(&record.run, id.rank, command) };
    let session = backend.exec(&record.run, id, request).await.explained()?;
    let _raw_mode = is_interactive.then(RawMode::enter);
    let output: ByteWriter =
        if invocation.json { Box::new(tokio::io::stderr()) } else { Box::new(tokio::io::stdout()) };
    let running = async {
        let exit = async { Ok(session.exit.await) };
        tokio::try_join!(exit, copy(session.stdout, output), copy(session.stderr, Box::new(tokio::io::stderr())))
    };
    match with_input(vec![session.stdin], running).await {
        Ok((exit_code, (), ())) => exit_code.explained(),
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(BROKEN_PIPE),
        Err(error) => {
            Err(Failure::new(format!("cannot write the command's output: {error}"), "check where it is redirected to"))
        }
    }
}

async fn copy(mut from: ByteReader, mut to: ByteWriter) -> std::io::Result<()> {
    let mut buffer = vec![0; 256 << 10];
    while let Ok(count @ 1..) = from.read(&mut buffer).await {
        to.write_all(&buffer[..count]).await?;
        to.flush().await?;
    }
    Ok(())
}

/// Gives each process this one's input, for as long as `work` lasts.
async fn with_input<T>(mut inputs: Vec<ByteWriter>, work: impl Future<Output = T>) -> T {
    let sending = async move {
        let mut source = tokio::io::stdin();
        let mut buffer = vec![0; 256 << 10];
        while !inputs.is_empty()
            && let Ok(count @ 1..) = source.read(&mut buffer).await
        {
            let mut still_open = Vec::new();
            for mut input in inputs {
                if input.write_all(&buffer[..count]).await.is_ok() {
                    still_open.push(input);
                }
            }
            inputs = still_open;
        }
        drop(inputs);
        std::future::pending().await
    };
    tokio::select! {
        result = work => result,
        never = sending => never,
    }
}

/// The exit code is that of the lowest rank on which the command failed.
async fn on_all_ranks(
    invocation: &Invocation,
    backend: &dyn Backend,
    RunRecord { run, status }: &RunRecord,
    command: &[String],
) -> Result<i32, Fatal> {
    let open =
        async |rank| (rank, backend.exec(run, status.rank_id(rank), request_on(run, rank, command.to_vec())).await);
    let mut opening = stream::iter(0..run.gang().ranks.len()).map(open).buffered(OPENED_AT_ONCE);
    let mut failures = Vec::new();
    let mut inputs = Vec::new();
    let mut endings = Vec::new();
    while let Some((rank, session)) = opening.next().await {
        match session.explained() {
            Ok(ExecSession { stdin, stdout, stderr, exit }) => {
                let show = |stream| show_lines(stream, Arc::clone(&invocation.terminal) as _, Arc::clone(run), rank);
                let outputs = join_all([show(stdout), show(stderr)]);
                inputs.push(stdin);
                endings.push(async move { (rank, tokio::join!(exit, outputs).0) });
            }
            Err(failure) if failure.is_misuse => return Err(failure.into()),
            Err(failure) => failures.push(failure),
        }
    }
    if stdin().is_terminal() {
        inputs.clear();
    }
    let running = with_input(inputs, join_all(endings));
    let Some(results) = invocation.terminal.output_closed.run_until_cancelled(running).await else {
        return Ok(BROKEN_PIPE);
    };
    let mut first_failure = None;
    for (rank, result) in results {
        match result.explained() {
            Ok(0) => {}
            Ok(code) => {
                let label = run.gang().label(rank);
                invocation.terminal.warning(&format!("the command exited with {code} on rank {rank} ({label})"));
                first_failure.get_or_insert(code);
            }
            Err(failure) => failures.push(failure),
        }
    }
    if failures.is_empty() { Ok(first_failure.unwrap_or(0)) } else { Err(Fatal::Failures(failures)) }
}
