//! Hands the terminal to a program elsewhere: each key goes to it as typed, and it is told the window's size.

use std::io::stdin;

use podwright_launch::TerminalSize;
use rustix::termios::{LocalModes, OptionalActions, SpecialCodeIndex, Termios, tcgetattr, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

/// The terminal is as it was once this is dropped.
pub(crate) struct RawMode {
    original: Option<Termios>,
}

impl RawMode {
    pub(crate) fn enter() -> Self {
        Self::with(Termios::make_raw)
    }

    /// Keys come at once and unseen, but Ctrl-C still interrupts this command, and its own lines still print well.
    pub(crate) fn enter_for_keys() -> Self {
        Self::with(|settings| {
            settings.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            settings.special_codes[SpecialCodeIndex::VMIN] = 1;
            settings.special_codes[SpecialCodeIndex::VTIME] = 0;
        })
    }

    fn with(change: impl FnOnce(&mut Termios)) -> Self {
        let original = tcgetattr(stdin()).ok();
        if let Some(mut settings) = original.clone() {
            change(&mut settings);
            _ = tcsetattr(stdin(), OptionalActions::Now, &settings);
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
