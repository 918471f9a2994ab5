//! What Podwright does beside a volume on another machine: serve it, and stay only for as long as a client does.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use super::server::serve;
use crate::error::Error;
use crate::framework::STORAGE_MOUNT;

/// Both take the storage's root, and the path of a file through which servers show that their client is there.
pub(crate) const SERVE_TASK: &str = "serve-storage";
pub(crate) const HOLD_TASK: &str = "hold-storage";
const LONGEST_IDLE: Duration = Duration::from_secs(60);

/// What follows the internal command, for one of these tasks in a container.
pub(crate) fn task_arguments(task: &str) -> Vec<String> {
    // /dev/shm is the one place that any user can write to in a read-only container.
    [task, STORAGE_MOUNT, "/dev/shm/heartbeat"].map(str::to_owned).to_vec()
}

pub(crate) fn serve_standard_streams(root: &Path, heartbeat_file: &Path) -> Result<(), Error> {
    use std::os::fd::AsFd;
    let heartbeat_file = heartbeat_file.to_owned();
    // Past `Stdout`, which would look for line ends.
    let output = fs::File::from(std::io::stdout().as_fd().try_clone_to_owned().map_err(Error::io("serve", root))?);
    serve(root, std::io::stdin(), output, move || _ = fs::write(&heartbeat_file, "")).map_err(Error::io("serve", root))
}

/// A container's first process. Its end ends the servers, which a cut connection may have left waiting.
pub(crate) fn hold(heartbeat_file: &Path) {
    let mut last_heard = Instant::now();
    while last_heard.elapsed() < LONGEST_IDLE {
        std::thread::sleep(Duration::from_secs(1));
        if fs::remove_file(heartbeat_file).is_ok() {
            last_heard = Instant::now();
        }
    }
}
