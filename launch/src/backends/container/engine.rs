//! Docker or Podman, through its command line.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use tokio::process::Command;

use crate::error::Error;
use crate::record::Run;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);
/// Where distributions put the init program that Podman needs, and does not always come with.
const PODMAN_INITS: [&str; 5] = [
    "/usr/libexec/podman/catatonit",
    "/usr/lib/podman/catatonit",
    "/usr/local/libexec/podman/catatonit",
    "/usr/local/lib/podman/catatonit",
    "/usr/bin/catatonit",
];

#[derive(Clone, Debug)]
pub struct ContainerEngine {
    pub program: String,
}

impl ContainerEngine {
    /// The first of Docker and Podman whose engine answers, or only the one that is `named`.
    pub async fn find(named: Option<&str>) -> Result<Self, Error> {
        let mut faults = Vec::new();
        for program in named.map_or(vec!["docker", "podman"], |named| vec![named]) {
            let engine = Self { program: program.to_owned() };
            match tokio::time::timeout(ANSWER_TIMEOUT, engine.run(&["version"])).await {
                Ok(Ok(_)) => return Ok(engine),
                Ok(Err(error)) => faults.push(error.message),
                Err(_) => faults.push(format!("{program} does not answer")),
            }
        }
        Err(Error::new(
            format!("no container engine answers: {}", faults.join("; ")),
            "install or start Docker or Podman, or use --backend local",
        ))
    }

    pub(super) fn of(run: &Run) -> Self {
        Self { program: run.gang().engine.clone().unwrap_or_default() }
    }

    pub(super) fn is_podman(&self) -> bool {
        self.program.ends_with("podman")
    }

    /// A container's first process ignores SIGTERM unless it has a handler, so the engine's init takes that place.
    pub(super) fn init_options(&self) -> Vec<String> {
        if !self.is_podman() || !cfg!(target_os = "linux") {
            return vec!["--init".to_owned()];
        }
        match PODMAN_INITS.iter().find(|path| Path::new(path).exists()) {
            Some(path) => vec!["--init".to_owned(), format!("--init-path={path}")],
            None => Vec::new(),
        }
    }

    /// Podman would look for Ctrl-P Ctrl-Q even in piped bytes. Docker does so only on a terminal.
    pub(super) fn piping_options(&self) -> Option<&'static str> {
        self.is_podman().then_some("--detach-keys=")
    }

    pub async fn has_image(&self, name: &str) -> bool {
        self.run(&["image", "inspect", "--format={{.Id}}", name]).await.is_ok()
    }

    /// Runs the engine's command and returns what it printed.
    pub async fn run(&self, arguments: &[&str]) -> Result<String, Error> {
        let output = Command::new(&self.program).args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await;
        let fault = match output {
            Ok(output) if output.status.success() => {
                return Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned());
            }
            Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
            Err(error) => error.to_string(),
        };
        let message = format!("`{} {}` failed: {fault}", self.program, arguments.first().unwrap_or(&""));
        Err(Error::new(message, format!("check that `{} run` works", self.program)))
    }
}
