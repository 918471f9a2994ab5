//! The command line: arguments, progress and messages. This is the only code that prints.

mod arguments;
mod commands;
mod fatal;
mod invocation;
mod signals;
mod summary;
mod terminal;

use std::ffi::OsString;
use std::sync::Arc;
use std::time::{Duration, Instant};

use podwright_engine::Failure;
use podwright_launch::{INTERNAL_COMMAND, RunState, SubmissionTask, run_internal};
use podwright_stages::{Explain, run_submission_task};
use rustix::process::{Resource, WaitOptions, getrlimit, setrlimit, wait};

use crate::arguments::{Arguments, Command};
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::signals::INTERRUPTED;
use crate::summary::Summary;
use crate::terminal::{SupervisorLog, Terminal, Verbosity};

const FAILED: i32 = 1;
const MISUSED: i32 = 2;
/// After a hang-up, how long work that cannot be stopped is waited for.
const SHUTDOWN_WAIT: Duration = Duration::from_secs(2);
/// Short, since the processes of a local run are children too, and they stay.
const REAP_WAIT: Duration = Duration::from_millis(200);
/// Unoptimised, a push that reads from another registry needs more than the usual 2 MiB.
const STACK: usize = 32 << 20;
/// A walk takes a few frames for each folder of a path, and a path may have 2,000.
const WALK_STACK: usize = 16 << 20;

/// musl's own allocator has one lock for all threads, and returns each large buffer to the system.
#[cfg(feature = "jemalloc")]
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() {
    raise_file_limit();
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    keep_freed_memory();
    let words: Vec<_> = std::env::args_os().collect();
    if words.get(1).is_some_and(|word| word == INTERNAL_COMMAND) {
        std::process::exit(run_internal_command(&words[2..]));
    }
    let arguments = Arguments::from_words(&words).unwrap_or_else(|error| {
        if error.use_stderr() && words.iter().any(|word| word == "--json") {
            let summary = Summary { status: RunState::Failed, error: Some(error.to_string()), ..Summary::default() };
            Terminal::new(Verbosity::Quiet, true).print_summary(&summary);
        }
        error.exit()
    });
    let unused_flags = arguments.unused_flags();
    let invocation = Invocation::new(arguments.common);
    for flag in unused_flags {
        invocation.terminal.warning(&format!("{} has no effect: this command does not use it", flag.name()));
    }
    let code = run_command(arguments.command, &invocation);
    invocation.terminal.flush();
    std::process::exit(code);
}

fn run_internal_command(words: &[OsString]) -> i32 {
    let terminal = Terminal::new(Verbosity::Normal, false);
    let result = match SubmissionTask::parse(invocation::own_program(), words) {
        Some(task) => run_submission_task(&task, &Arc::new(SupervisorLog)),
        None => run_internal(invocation::own_program(), words, Arc::clone(&terminal) as _).explained(),
    };
    let code = match result {
        Ok(()) => 0,
        Err(failure) => report(&terminal, &failure.into()),
    };
    terminal.flush();
    code
}

enum Ending {
    Finished(Result<(), Fatal>),
    HungUp { code: i32 },
}

/// Returns the exit status.
fn run_command(command: Command, invocation: &Invocation) -> i32 {
    let mut summary = Summary::default();
    let runtime = match start_threads() {
        Ok(runtime) => runtime,
        Err(error) => {
            let failure = Failure::new(
                format!("cannot start threads: {error}"),
                "check the limits on processes and memory with `ulimit -a`",
            );
            return conclude(invocation, summary, Err(failure.into()));
        }
    };
    let ending = runtime.block_on(async {
        signals::handle_interrupts(&invocation.terminal, &invocation.interrupt);
        tokio::select! {
            biased;
            code = signals::hang_up(&invocation.terminal) => Ending::HungUp { code },
            result = commands::dispatch(command, invocation, &mut summary) => Ending::Finished(result),
        }
    });
    match ending {
        Ending::Finished(result) => {
            // Dropping the runtime would wait for work that an interrupt has made pointless.
            std::mem::forget(runtime);
            conclude(invocation, summary, result)
        }
        Ending::HungUp { code } => {
            // Drops every stage, and a builder's programs end with their stage.
            runtime.shutdown_timeout(SHUTDOWN_WAIT);
            reap_children();
            invocation.terminal.close();
            code
        }
    }
}

/// In a container whose first process reaps nothing, a killed builder would otherwise stay as a zombie.
fn reap_children() {
    let deadline = Instant::now() + REAP_WAIT;
    while Instant::now() < deadline {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => std::thread::sleep(Duration::from_millis(5)),
            Err(_) => return,
        }
    }
}

fn start_threads() -> std::io::Result<tokio::runtime::Runtime> {
    rayon::ThreadPoolBuilder::new().stack_size(WALK_STACK).build_global().map_err(std::io::Error::other)?;
    tokio::runtime::Builder::new_multi_thread().enable_all().thread_stack_size(STACK).build()
}

fn conclude(invocation: &Invocation, mut summary: Summary, result: Result<(), Fatal>) -> i32 {
    let terminal = &invocation.terminal;
    terminal.close();
    let mut code = summary.exit_code.unwrap_or(0);
    if code != 0 {
        summary.status = RunState::Failed;
    }
    if let Err(fatal) = &result {
        code = report(terminal, fatal);
        summary.error = Some(fatal.to_string());
        if !matches!(summary.status, RunState::Cancelled) {
            summary.status = RunState::Failed;
        }
    }
    if invocation.interrupt.is_cancelled() {
        let is_live = |state: RunState| matches!(state, RunState::Running | RunState::Pending);
        let is_left_running = summary.jobs.values().any(|job| job.run.is_some() && is_live(job.state))
            || (summary.more.contains_key("submission") && is_live(summary.status));
        code = INTERRUPTED;
        summary.status = if is_left_running { RunState::Running } else { RunState::Cancelled };
    }
    if invocation.json {
        terminal.print_summary(&summary);
    }
    if summary.is_worth_a_page
        && let Some(path) = invocation.variable("GITHUB_STEP_SUMMARY")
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
