//! Builds with Docker, Podman or Buildah. The engine pulls and pushes nothing, so it needs no login.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use podwright_engine::{At, Failure, StageKey, blocking};
use podwright_oci::{Image, Platform, write_archive};
use tokio::process::Command;

use crate::base::Base;
use crate::context::Context;
use crate::explain::Explain;
use crate::process::{self, Ended, Interrupt, Secrets, Stdout};

const PROGRAMS: [&str; 3] = ["docker", "podman", "buildah"];
const ANSWER_WITHIN: Duration = Duration::from_secs(20);
/// Holds the parents and the results in the engine's own store.
const LOCAL_REPOSITORY: &str = "localhost/podwright-base";
const DOWNLOADS_AT_ONCE: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum EngineKind {
    Docker,
    Podman,
    Buildah,
}

impl EngineKind {
    /// An unknown program is taken to have Docker's command line.
    fn of(program: &str) -> Self {
        let name = program.rsplit('/').next().unwrap_or(program);
        if name.starts_with("buildah") {
            Self::Buildah
        } else if name.starts_with("podman") {
            Self::Podman
        } else {
            Self::Docker
        }
    }
}

pub(super) struct Engine<'a> {
    context: &'a Context,
    stage_id: &'a str,
    base_name: &'a str,
    program: &'a str,
    kind: EngineKind,
}

pub(super) struct BuildRequest<'a> {
    pub key: StageKey,
    /// Its text, in which each parent has the name that [`Engine::load`] returned.
    pub dockerfile: String,
    pub files_folder: PathBuf,
    pub arguments: BTreeMap<String, String>,
    pub platform: Platform,
    pub mounts_files: bool,
    pub secrets: &'a Secrets,
}

impl<'a> Engine<'a> {
    /// The one that `PODWRIGHT_ENGINE` names, or else the first that answers.
    pub(super) async fn find(context: &'a Context, stage_id: &'a str, base_name: &'a str) -> Result<Self, Failure> {
        let programs = context.variable("PODWRIGHT_ENGINE").map_or(PROGRAMS.to_vec(), |program| vec![program]);
        let mut problems = String::new();
        for program in programs {
            let engine = Self { context, stage_id, base_name, program, kind: EngineKind::of(program) };
            // Docker's client asks its daemon for the version. The others have none.
            let problem = match tokio::time::timeout(ANSWER_WITHIN, engine.ask(&["version"])).await {
                Ok(Ok(ended)) if ended.status.success() => return Ok(engine),
                Ok(Ok(ended)) => ended.messages.lines().last().unwrap_or("it fails").to_owned(),
                Ok(Err(error)) if error.kind() == io::ErrorKind::NotFound => "not installed".to_owned(),
                Ok(Err(error)) => error.to_string(),
                Err(_) => "it does not answer".to_owned(),
            };
            problems += &format!("\n{program}: {problem}");
        }
        let other_way = match &context.request.registry {
            Some(registry) => {
                format!("or run `podwright build` once where there is one, which shares the base in {registry}")
            }
            None => "or set `registry`, through which a machine that has one shares the base".to_owned(),
        };
        Err(Failure::new(
            format!("base {base_name} must be built, and no container engine works here{problems}"),
            format!("install Docker, Podman or Buildah; {other_way}"),
        ))
    }

    /// Gives the engine `image`, whose layers are those of `base`, and returns its name there.
    pub(super) async fn load(&self, base: &Base, image: Image, work: &Path) -> Result<String, Failure> {
        if base.is_scratch() {
            return Ok("scratch".to_owned());
        }
        let image = image.with_digest_in_history().explained()?;
        let name = format!("{LOCAL_REPOSITORY}:from-{}", image.digest().hex());
        let inspect = if self.kind == EngineKind::Buildah {
            ["inspect", "--type=image", &name]
        } else {
            ["image", "inspect", &name]
        };
        if self.ask(&inspect).await.is_ok_and(|ended| ended.status.success()) {
            return Ok(name);
        }

        let downloads: Vec<_> = image.layers().iter().map(|layer| base.download(self.context, layer)).collect();
        let files: Vec<File> = stream::iter(downloads).buffered(DOWNLOADS_AT_ONCE).try_collect().await?;
        let files: Vec<_> = files.into_iter().map(|file| Some(Arc::new(file))).collect();
        let (archive, tag) = (work.join("parent.tar"), name.clone());
        let archive = blocking(move || {
            let file = File::create(&archive).at("create", &archive)?;
            write_archive(&image, &tag, &files, file).at("write", &archive)?;
            Ok(archive)
        })
        .await?;
        let arguments = match self.kind {
            EngineKind::Buildah => ["pull", "--quiet", "docker-archive:parent.tar"],
            EngineKind::Docker | EngineKind::Podman => ["load", "--input", "parent.tar"],
        };
        self.transfer(&arguments, work).await?;
        fs::remove_file(&archive).at("remove", &archive)?;
        Ok(name)
    }

    /// Returns the path of the result, which is an archive as `docker save` writes it.
    pub(super) async fn build(&self, request: &BuildRequest<'_>, work: &Path) -> Result<PathBuf, Failure> {
        // The files were chosen by the user's ignore rules. The empty file keeps the engine from choosing again.
        let (dockerfile, ignore_file) = (work.join("Dockerfile"), work.join("Dockerfile.dockerignore"));
        fs::write(&dockerfile, &request.dockerfile).at("write", &dockerfile)?;
        fs::write(&ignore_file, "# nothing\n").at("write", &ignore_file)?;

        let name = format!("{LOCAL_REPOSITORY}:build-{}", request.key);
        let mut command = self.command();
        command.current_dir(work).args(["build", "--tag", &name, "--platform", &request.platform.to_string()]);
        command.arg("--file").arg(&dockerfile);
        if self.kind != EngineKind::Docker {
            // Only Docker's format keeps SHELL and HEALTHCHECK.
            command
                .args(["--pull=never", "--layers", "--force-rm", "--format=docker", "--ignorefile"])
                .arg(&ignore_file);
        }
        // Podman and Buildah reuse a cached step although the files that it mounts have changed.
        if self.context.request.rebuild || (request.mounts_files && self.kind != EngineKind::Docker) {
            command.arg("--no-cache");
        }
        for (name, value) in &request.arguments {
            command.arg("--build-arg").arg(format!("{name}={value}"));
        }
        command.arg(&request.files_folder);

        let show = |line: String| {
            let line = request.secrets.hide_in(&line);
            self.context.request.reporter.builder_said(self.stage_id, &line);
            line
        };
        let child = process::spawn(&mut command).at("run", Path::new(self.program))?;
        let ended = process::watch(child, Stdout::Shown, Interrupt::Terminate, show).await;
        let ended = ended.at("wait for", Path::new(self.program))?;
        if !ended.status.success() {
            return Err(self.failure("build", &ended, &hint_for_failed_build(&request.platform)));
        }

        let destination = format!("docker-archive:result.tar:{name}");
        match self.kind {
            EngineKind::Buildah => self.transfer(&["push", &name, &destination], work).await?,
            EngineKind::Docker | EngineKind::Podman => {
                self.transfer(&["save", "--output", "result.tar", &name], work).await?
            }
        }
        Ok(work.join("result.tar"))
    }

    /// The caller's variables say where the engine is and how it is set up. The engine gives the steps only the proxies.
    fn command(&self) -> Command {
        let mut command = Command::new(self.program);
        command.env_clear().envs(&self.context.request.environment);
        // Docker's other builders cannot see the images that were loaded, and attestations would make the result an index.
        command.env_remove("BUILDX_BUILDER").env("BUILDX_NO_DEFAULT_ATTESTATIONS", "1");
        command.stdin(std::process::Stdio::null());
        command
    }

    async fn ask(&self, arguments: &[&str]) -> io::Result<Ended> {
        self.run_quietly(self.command().args(arguments)).await
    }

    /// Moves an archive in `work` into or out of the engine. Its name is relative, since Buildah splits a path at `:`.
    async fn transfer(&self, arguments: &[&str], work: &Path) -> Result<(), Failure> {
        let ended = self.run_quietly(self.command().current_dir(work).args(arguments)).await;
        let ended = ended.at("run", Path::new(self.program))?;
        if ended.status.success() {
            return Ok(());
        }
        Err(self.failure(
            arguments[0],
            &ended,
            "check that the engine works and has room; PODWRIGHT_ENGINE chooses another",
        ))
    }

    async fn run_quietly(&self, command: &mut Command) -> io::Result<Ended> {
        let hide_logins = |line: String| process::without_logins(&line);
        process::watch(process::spawn(command)?, Stdout::Captured, Interrupt::Terminate, hide_logins).await
    }

    fn failure(&self, action: &str, ended: &Ended, hint: &str) -> Failure {
        let Ended { status, messages, .. } = ended;
        let message = format!("`{} {action}` failed for base {} ({status})\n{messages}", self.program, self.base_name);
        Failure::new(message.trim_end(), hint)
    }
}

fn hint_for_failed_build(platform: &Platform) -> String {
    let hint = "the output above ends with the step that failed";
    if platform.architecture == Platform::of_this_machine().architecture {
        return hint.to_owned();
    }
    format!(
        "{hint}; steps for {platform} need QEMU here (qemu-user-static), or one `podwright build` on such a machine"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_is_known_by_its_file_name() {
        let kinds = ["/opt/podman/docker", "/usr/bin/buildah", "podman-remote", "nerdctl"].map(EngineKind::of);
        assert_eq!(kinds, [EngineKind::Docker, EngineKind::Buildah, EngineKind::Podman, EngineKind::Docker]);
    }
}
