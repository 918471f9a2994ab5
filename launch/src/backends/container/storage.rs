//! Reads output folders from inside a container, as root. A rank's user is seldom this machine's, so what it writes with
//! mode 600, as safetensors does, cannot be read from outside.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use async_trait::async_trait;
use futures::FutureExt;
use tokio::process::Command;

use super::engine::ContainerEngine;
use crate::backend::INTERNAL_COMMAND;
use crate::error::Error;
use crate::exec::ExecSession;
use crate::framework::STORAGE_MOUNT;
use crate::record::Run;
use crate::storage::{SERVE_TASK, Storage, StorageHost, task_arguments};

struct StorageContainer {
    engine: ContainerEngine,
    image: String,
    outputs: PathBuf,
    /// The last one that was started.
    name: Option<String>,
}

/// Whether anything at or below the path belongs to another user, and is not for everyone to read.
pub(super) fn has_private_files(path: &Path) -> bool {
    let Ok(metadata) = path.symlink_metadata() else { return false };
    let public = if metadata.is_dir() { 0o005 } else { 0o004 };
    if metadata.uid() != rustix::process::geteuid().as_raw() && metadata.mode() & public != public {
        return true;
    }
    metadata.is_dir() && fs::read_dir(path).into_iter().flatten().flatten().any(|it| has_private_files(&it.path()))
}

/// `image` has been loaded for this, and is removed afterwards.
pub(super) fn open(run: &Run, outputs: PathBuf, image: String) -> Storage {
    Storage::new(StorageContainer { engine: ContainerEngine::of(run), image, outputs, name: None })
}

#[async_trait]
impl StorageHost for StorageContainer {
    async fn start_server(&mut self) -> Result<ExecSession, Error> {
        let name = self.name.insert(format!("podwright-storage-{:x}", fastrand::u64(..)));
        let mut command = Command::new(&self.engine.program);
        command.args(["run", "--rm", "--interactive", "--pull=never", "--network=none", "--user=0"]);
        // The engine would otherwise keep all that is copied as the container's log.
        command.arg("--log-driver=none").args(self.engine.piping_options()).arg(format!("--name={name}"));
        command.arg(format!("--volume={}:{STORAGE_MOUNT}:ro,z", self.outputs.display()));
        command.args([&self.image, "podwright", INTERNAL_COMMAND]).args(task_arguments(SERVE_TASK));
        // Not killed when dropped: the end of its input ends the container, which the engine's client then removes.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let cannot_run =
            |cause: String| Error::new(format!("cannot run {}: {cause}", self.engine.program), "install it");
        let mut child = command.spawn().map_err(|error| cannot_run(error.to_string()))?;
        let (Some(stdin), Some(stdout), Some(stderr)) = (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            return Err(cannot_run("it has no pipes".to_owned()));
        };
        let exit = async move { Ok(child.wait().await.ok().and_then(|status| status.code()).unwrap_or(1)) }.boxed();
        Ok(ExecSession { stdin: Box::new(stdin), stdout: Box::new(stdout), stderr: Box::new(stderr), exit })
    }

    async fn close(&mut self) {
        if let Some(name) = self.name.take() {
            _ = self.engine.run(&["rm", "--force", &name]).await;
        }
        // This fails while another download uses it.
        _ = self.engine.run(&["rmi", &self.image]).await;
    }
}
