//! What the user types, for a command that goes on working meanwhile.

use std::io::{Read, stdin};
use std::time::Duration;

use rustix::process::getpgrp;
use rustix::termios::tcgetpgrp;
use tokio::sync::mpsc;

/// The channel closes at the input's end.
pub(crate) fn typed_input() -> mpsc::UnboundedReceiver<Vec<u8>> {
    let (sender, receiver) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        let mut buffer = [0; 4096];
        loop {
            // A job in a shell's background is stopped if it reads the terminal.
            while tcgetpgrp(stdin()).is_ok_and(|foreground| foreground != getpgrp()) {
                std::thread::sleep(Duration::from_secs(1));
            }
            let Ok(count @ 1..) = stdin().read(&mut buffer) else { return };
            _ = sender.send(buffer[..count].to_vec());
        }
    });
    receiver
}
