//! Hands the terminal to a program elsewhere: each key goes to it as typed, and it is told the window's size.

use std::io::stdin;

use podwright_launch::TerminalSize;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

/// The terminal is as it was once this is dropped.
pub(crate) struct RawMode {
    original: Option<Termios>,
}

impl RawMode {
    pub(crate) fn enter() -> Self {
        let original = tcgetattr(stdin()).ok();
        if let Some(mut raw) = original.clone() {
            raw.make_raw();
            _ = tcsetattr(stdin(), OptionalActions::Now, &raw);
        }
        Self { original }
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        if let Some(original) = &self.original {
            _ = tcsetattr(stdin(), OptionalActions::Now, original);
        }
    }
}

fn size() -> TerminalSize {
    let (rows, columns) = console::Term::stdout().size();
    TerminalSize { rows, columns }
}

/// Must be called on the runtime.
pub(crate) fn follow_size() -> watch::Receiver<TerminalSize> {
    let changes = signal(SignalKind::window_change());
    let (sender, receiver) = watch::channel(size());
    if let Ok(mut changes) = changes {
        tokio::spawn(async move { while changes.recv().await.is_some() && sender.send(size()).is_ok() {} });
    }
    receiver
}
