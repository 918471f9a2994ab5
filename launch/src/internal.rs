//! What the program does when Podwright itself starts it. A supervisor's image may be of another release, so these
//! arguments stay as they are.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::backend::{Backend, Observer};
use crate::error::Error;
use crate::kubernetes::Cluster;
use crate::machine::{self, Machine};
use crate::supervisor::{Attendance, attend};

pub const INTERNAL_COMMAND: &str = "internal";
pub(crate) const KEEP: &str = "keep";
pub(crate) const SUPERVISE_HERE: &str = "supervise-here";
pub(crate) const SUPERVISE_CLUSTER: &str = "supervise-cluster";

/// `program` is this executable, and `arguments` are those after [`INTERNAL_COMMAND`].
pub fn run_internal(program: PathBuf, arguments: &[OsString], observer: Arc<dyn Observer>) -> Result<(), Error> {
    let [task, place, subject] = arguments else { return Err(not_for_people()) };
    // Leaves the terminal, whose Ctrl-C and hang-up are not meant for this process.
    _ = rustix::process::setsid();
    let machine = || Machine::new(place.into(), program.clone(), None);
    if task == KEEP {
        return machine::keep(&machine(), Path::new(subject));
    }
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::io("start", &program))?;
    runtime.block_on(async {
        let backend: Arc<dyn Backend> = match task.to_str() {
            Some(SUPERVISE_HERE) => Arc::new(machine()),
            Some(SUPERVISE_CLUSTER) => Arc::new(Cluster::connect(None, place.to_str()).await?),
            _ => return Err(not_for_people()),
        };
        let Some(record) = backend.load(&subject.to_string_lossy()).await? else { return Ok(()) };
        attend(&backend, record, &Attendance::new(observer)).await.map(drop)
    })
}

fn not_for_people() -> Error {
    Error::misuse("this command is Podwright's own", "see `podwright --help`")
}
