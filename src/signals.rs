//! What signals do.
//!
//! SIGINT and SIGTERM interrupt the command, which then cancels the runs that it created. SIGHUP and SIGQUIT end it at
//! once: builders are stopped, and runs are left alone, since a lost ssh connection must not end a training.

use std::sync::Arc;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::terminal::Terminal;

pub(crate) const INTERRUPTED: i32 = 130;

/// Must be called on the runtime.
pub(crate) fn handle_interrupts(terminal: &Arc<Terminal>, interrupt: &CancellationToken) {
    let (Ok(mut sigint), Ok(mut sigterm)) = (signal(SignalKind::interrupt()), signal(SignalKind::terminate())) else {
        return;
    };
    let (terminal, interrupt) = (Arc::clone(terminal), interrupt.clone());
    tokio::spawn(async move {
        loop {
            // CI systems follow SIGINT with SIGTERM, which must not cut the clean-up short.
            let is_from_keyboard = tokio::select! { _ = sigint.recv() => true, _ = sigterm.recv() => false };
            if !interrupt.is_cancelled() {
                terminal.limit_waits();
                interrupt.cancel();
                terminal.progress("interrupted; another Ctrl-C leaves without cleaning up");
            } else if is_from_keyboard {
                terminal.close();
                std::process::exit(INTERRUPTED);
            }
        }
    });
}

/// Listens from the call on. The future gives the exit status that a shell shows for the signal.
pub(crate) fn hang_up(terminal: &Arc<Terminal>) -> impl Future<Output = i32> + use<> {
    let (sighup, sigquit) = (listen_unless_ignored(libc::SIGHUP), listen_unless_ignored(libc::SIGQUIT));
    let terminal = Arc::clone(terminal);
    // A task of its own, since the caller may be waiting for the terminal.
    let listener = tokio::spawn(async move {
        let number = tokio::select! { () = next(sighup) => libc::SIGHUP, () = next(sigquit) => libc::SIGQUIT };
        terminal.limit_waits();
        128 + number
    });
    async { listener.await.unwrap_or(INTERRUPTED) }
}

async fn next(signal: Option<Signal>) {
    match signal {
        Some(mut signal) => _ = signal.recv().await,
        None => std::future::pending().await,
    }
}

/// Under `nohup` the signal is ignored, and must stay so.
#[allow(unsafe_code)]
fn listen_unless_ignored(number: libc::c_int) -> Option<Signal> {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only reads the current one.
    let is_ignored = unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(number, std::ptr::null(), &mut current) == 0 && current.sa_sigaction == libc::SIG_IGN
    };
    if is_ignored { None } else { signal(SignalKind::from_raw(number)).ok() }
}
