//! Installs a workspace's Python packages with uv, as wheels for the image's platform and Python.

mod interpreter;
mod portable;
mod requirements;
mod uv_lock;

use std::fs;
use std::path::Path;

use podwright_engine::{At, Digest, Failure, Key};
use podwright_spec::{Python, Workspace};

use self::portable::make_portable;
use self::requirements::Requirements;
pub(crate) use self::requirements::package_name;
use self::uv_lock::UvLock;
use super::cached::{Builder, Certainty, Product, WorkspaceBuild};
use super::sources::Sources;
use super::tool::{Stdout, Tool};
use super::{PYTHON_PACKAGES, Part, Target};
use crate::explain::some_of;

const INSTALL: &str = "install uv: `pip install uv`, or see docs.astral.sh/uv";

pub(super) struct Facts {
    sources: Sources,
    work: Digest,
    /// uv's options for the Python that is to import the packages.
    interpreter: Vec<String>,
    wanted: Wanted,
}

enum Wanted {
    Listed(Requirements),
    Locked(UvLock),
}

impl Wanted {
    /// `file` is a requirements file or a `pyproject.toml`.
    fn read(build: &WorkspaceBuild, sources: &mut Sources, file: &Path) -> Result<Self, Failure> {
        let (mut requirements, lock) = (Requirements::default(), file.with_file_name("uv.lock"));
        if !file.ends_with("pyproject.toml") {
            return requirements.read(build, sources, file).map(|()| Self::Listed(requirements));
        }
        [file, &lock].into_iter().try_for_each(|path| sources.add_path(build, path))?;
        requirements.has_unpinned = true;
        if lock.exists() {
            UvLock::read(build, sources, &lock).map(Self::Locked)
        } else {
            Ok(Self::Listed(requirements))
        }
    }

    fn pins(&self, installed: &[String]) -> bool {
        match self {
            Self::Listed(listed) => !listed.has_unpinned && installed.iter().all(|name| listed.pinned.contains(name)),
            Self::Locked(_) => true,
        }
    }
}

impl Builder for Python {
    type Facts = Facts;
    const NAME: &'static str = "python";

    async fn observe(&self, build: &WorkspaceBuild, key: &mut Key) -> Result<Facts, Failure> {
        let interpreter = async {
            match &build.target {
                Target::ThisMachine => interpreter::of_this_machine(build, self).await,
                Target::Image(base) => interpreter::of_base(build, self, &*base.get()?)
                    .await
                    .map(|options| (options.clone(), options.join(" "))),
            }
        };
        let file = build.workspace.path.join(&self.requirements);
        let files = build.blocking(move |build, _| {
            let mut sources = Sources::of_inputs(build)?;
            ["uv.toml", "pyproject.toml"]
                .into_iter()
                .try_for_each(|name| sources.add_path(build, &build.workspace.path.join(name)))?;
            Ok((Wanted::read(build, &mut sources, &file)?, sources))
        });
        let uv = Tool::new(build, "uv", &build.workspace.path, INSTALL).args(["--version"]).ask();
        let (uv, (interpreter, description), (wanted, sources)) = tokio::try_join!(uv, interpreter, files)?;
        if let Wanted::Locked(UvLock { folders, .. }) = &wanted
            && !folders.is_empty()
        {
            build.context.warn(format!(
                "workspace {:?} gets the dependencies of the local folders in uv.lock, but not their code: {}; ship each as a workspace",
                build.workspace.name,
                some_of(folders)
            ));
        }
        key.add("uv's version", uv.split_whitespace().nth(1).unwrap_or(&uv));
        key.add("the Python or its platform", description);
        key.add("`requirements`", &self.requirements);
        key.add_list("`provided`", &self.provided);
        Ok(Facts { work: sources.add_to(key), sources, interpreter, wanted })
    }

    fn is_pinned(&self, facts: &Facts) -> bool {
        facts.wanted.pins(&[])
    }

    async fn build(&self, build: &WorkspaceBuild, facts: &Facts) -> Result<Product, Failure> {
        let (work, result) = (build.context.store.work_folder(facts.work).await?, build.context.store.new_folder()?);
        let sources = &facts.sources;
        let folder = sources.copied(build, &work).await?;
        let uv = || Tool::new(build, "uv", &folder, INSTALL).working_in(&work, sources.copy_root(work.path()));
        let (mut file, excludes) = (folder.join(&self.requirements), work.path().join("provided.txt"));
        let mut install = uv()?
            .args(["pip", "install", "--only-binary=:all:", "--link-mode=copy", "--no-progress"])
            .args(&facts.interpreter);
        if let Wanted::Locked(lock) = &facts.wanted {
            // The export's paths are relative to the lock.
            install.command.current_dir(file.parent().unwrap_or(&folder));
            let export = uv()?
                .args(["export", "--locked", "--no-dev", "--no-emit-project", "--no-progress", "--project"])
                .args(file.parent());
            let pins = export
                .args(self.provided.iter().map(|name| format!("--prune={name}")))
                .args(lock.folders.iter().map(|name| format!("--no-emit-package={name}")))
                .run(Stdout::Captured)
                .await?
                .or_fail("`uv lock` brings uv.lock up to date")?
                .stdout;
            file = work.path().join("locked.txt");
            fs::write(&file, pins).at("write", &file)?;
            install = install.args(["--no-deps"]).args(lock.index_options());
        } else if !self.provided.is_empty() {
            fs::write(&excludes, self.provided.join("\n")).at("write", &excludes)?;
            install = install.args([Path::new("--excludes"), &excludes]);
        }
        install
            .command
            .env("UV_NO_INSTALLER_METADATA", "1")
            .arg("--target")
            .arg(result.path())
            .arg("--requirements")
            .arg(&file);
        // uv takes a wheel of a known name and version from its cache, even if the file has changed.
        // `--reinstall` implies `--refresh`, which uv refuses by name when it is offline.
        let is_local =
            sources.entries().any(|entry| entry.path.extension().is_some_and(|extension| extension == "whl"));
        install.command.args((is_local || build.context.request.rebuild).then_some("--reinstall"));
        install
            .run(Stdout::Shown)
            .await?
            .or_fail("if a package has no wheel, build one and list its path, or put it in the base")?;

        let installed = make_portable(result.path()).at("write", result.path())?;
        let is_determined = facts.wanted.pins(&installed);
        let tree = build.blocking(move |_, store| store.put_tree(result)).await?;
        Ok(Product {
            parts: vec![(Part::PythonPackages, tree)],
            certainty: if is_determined { Certainty::Determined } else { Certainty::Local },
            files_read: Vec::new(),
        })
    }

    fn search_paths(&self, Workspace { dest, path, .. }: &Workspace) -> Vec<(&'static str, String)> {
        let packages = format!("{dest}/{PYTHON_PACKAGES}");
        // The project itself is not installed, and many keep their package in `src`.
        let source = (path.join("pyproject.toml").exists() && path.join("src").is_dir()).then(|| format!("{dest}/src"));
        let folders = [Some(dest.clone()), source, Some(packages.clone())].into_iter().flatten();
        folders.map(|folder| ("PYTHONPATH", folder)).chain([("PATH", format!("{packages}/bin"))]).collect()
    }
}
