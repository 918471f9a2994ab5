//! The command line: arguments, progress and messages. This is the only code that prints.

mod arguments;
mod commands;
mod invocation;
mod summary;
mod terminal;

use std::sync::Arc;

use clap::Parser;
use podwright_engine::Failure;
use podwright_launch::{INTERNAL_COMMAND, State, run_internal};
use podwright_stages::Explain;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::arguments::Arguments;
use crate::invocation::{Fatal, Invocation};
use crate::summary::Summary;
use crate::terminal::{Terminal, Verbosity};

const FAILED: i32 = 1;
const MISUSED: i32 = 2;
const INTERRUPTED: i32 = 130;
/// Unoptimised, a push that reads from another registry needs more than the usual 2 MiB.
const STACK: usize = 32 << 20;
/// A walk takes a few frames for each folder of a path, and a path may have 2,000.
const WALK_STACK: usize = 16 << 20;

fn main() {
    raise_file_limit();
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    keep_freed_memory();
    let words: Vec<_> = std::env::args_os().collect();
    if words.get(1).is_some_and(|word| word == INTERNAL_COMMAND) {
        let terminal = Terminal::new(Verbosity::Normal, false);
        let result = run_internal(invocation::own_program(), &words[2..], Arc::clone(&terminal) as _).explained();
        std::process::exit(result.map_or_else(|failure| report(&terminal, &failure.into()), |()| 0));
    }
    let arguments = Arguments::try_parse_from(&words).unwrap_or_else(|error| {
        if error.use_stderr() && words.iter().any(|word| word == "--json") {
            let summary = Summary { status: State::Failed, error: Some(error.to_string()), ..Summary::default() };
            Terminal::new(Verbosity::Quiet, true).print(&summary.to_json());
        }
        error.exit()
    });
    let invocation = Invocation::new(arguments.common);
    let mut summary = Summary::default();
    let runtime = start_threads().map_err(|error| Failure::new(format!("cannot start: {error}"), "check `ulimit -a`"));
    let result = match &runtime {
        Ok(runtime) => runtime.block_on(async {
            handle_signals(&invocation.terminal, &invocation.interrupt);
            commands::dispatch(arguments.command, &invocation, &mut summary).await
        }),
        Err(failure) => Err(failure.clone().into()),
    };
    // Exits without dropping the runtime, which would wait for work that an interrupt has made pointless.
    std::process::exit(conclude(&invocation, summary, result));
}

fn start_threads() -> std::io::Result<tokio::runtime::Runtime> {
    rayon::ThreadPoolBuilder::new().stack_size(WALK_STACK).build_global().map_err(std::io::Error::other)?;
    tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(STACK).build()
}

fn conclude(invocation: &Invocation, mut summary: Summary, result: Result<(), Fatal>) -> i32 {
    let terminal = &invocation.terminal;
    terminal.close();
    let mut code = 0;
    if let Err(fatal) = &result {
        code = report(terminal, fatal);
        summary.error = Some(fatal.to_string());
        if !matches!(summary.status, State::Cancelled) {
            summary.status = State::Failed;
        }
    }
    if invocation.interrupt.is_cancelled() {
        let is_left_running =
            summary.jobs.values().any(|job| job.run.is_some() && matches!(job.state, State::Running | State::Pending));
        (code, summary.status) = (INTERRUPTED, if is_left_running { State::Running } else { State::Cancelled });
    }
    if invocation.json {
        terminal.print(&summary.to_json());
    }
    if let Some(path) = invocation.variable("GITHUB_STEP_SUMMARY").filter(|_| summary.is_worth_a_page)
        && let Err(error) = terminal::append_step_summary(path.as_ref(), &summary)
    {
        terminal.warning(&format!("cannot write the step summary to {path}: {error}"));
    }
    code
}

fn report(terminal: &Terminal, fatal: &Fatal) -> i32 {
    terminal.fatal(fatal);
    match fatal {
        Fatal::Failures(failures) if !failures.iter().any(|failure| failure.is_misuse) => FAILED,
        _ => MISUSED,
    }
}

fn handle_signals(terminal: &Arc<Terminal>, interrupt: &CancellationToken) {
    let (Ok(mut int), Ok(mut term)) = (signal(SignalKind::interrupt()), signal(SignalKind::terminate())) else {
        return;
    };
    let (terminal, interrupt) = (Arc::clone(terminal), interrupt.clone());
    tokio::spawn(async move {
        loop {
            // CI systems follow SIGINT with SIGTERM, which must not cut the clean-up short.
            let is_from_keyboard = tokio::select! { _ = int.recv() => true, _ = term.recv() => false };
            if !interrupt.is_cancelled() {
                interrupt.cancel();
                terminal.progress("interrupted; another Ctrl-C leaves without cleaning up");
            } else if is_from_keyboard {
                terminal.close();
                std::process::exit(INTERRUPTED);
            }
        }
    });
}

/// Each rank's log is a connection or a file of its own.
fn raise_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.current.map(|current| current.max(limit.maximum.unwrap_or(u64::MAX).min(10_240)));
    _ = setrlimit(Resource::Nofile, limit);
}

/// By default glibc returns each block's buffers to the system, and faulting them in again takes a sixth of a build.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
fn keep_freed_memory() {
    for (option, bytes) in
        [(libc::M_TOP_PAD, 16 << 20), (libc::M_MMAP_THRESHOLD, 32 << 20), (libc::M_TRIM_THRESHOLD, 64 << 20)]
    {
        // SAFETY: this only sets a number in the allocator, and no other thread exists yet.
        unsafe { libc::mallopt(option, bytes) };
    }
}
