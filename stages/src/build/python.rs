//! Installs a workspace's Python packages with uv, as wheels for the image's platform and Python.

use std::fs;
use std::path::Path;

use podwright_engine::{At, Digest, Failure, Key};
use podwright_oci::GlibcVersion;
use podwright_spec::{Python, Workspace};

use super::cached::{Builder, Certainty, Product, Site};
use super::requirements::{Requirements, package_name};
use super::sources::Sources;
use super::tool::{self, Tool};
use super::uv_lock::UvLock;
use super::{PYTHON_PACKAGES, Part, Target};
use crate::context::some_of;
use crate::image::{Base, System};

const INSTALL: &str = "install uv: `pip install uv`, or see docs.astral.sh/uv";
/// The glibc versions that uv has a manylinux platform for, and the one that is assumed of an unread base.
const MANYLINUX: [u32; 12] = [17, 28, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40];
const USUAL_GLIBC: GlibcVersion = GlibcVersion(2, 28);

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
    fn read(site: &Site, sources: &mut Sources, file: &Path) -> Result<Self, Failure> {
        let (mut requirements, lock) = (Requirements::default(), file.with_file_name("uv.lock"));
        if !file.ends_with("pyproject.toml") {
            return requirements.read(site, sources, file).map(|()| Self::Listed(requirements));
        }
        [file, &lock].into_iter().try_for_each(|path| sources.add_path(site, path))?;
        requirements.has_unpinned = true;
        if lock.exists() {
            UvLock::read(site, sources, &lock).map(Self::Locked)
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

/// uv's options, and a description for the key.
async fn this_machine(site: &Site, python: &Python) -> Result<(Vec<String>, String), Failure> {
    let program = "import platform, sys; print('%d.%d' % sys.version_info[:2], sys.implementation.name, platform.machine(), *platform.libc_ver())";
    let description =
        Tool::new(site, "python3", &site.workspace.path, "install Python 3").args(["-I", "-c", program]).ask().await?;
    let version = description.split(' ').next().unwrap_or_default();
    if let Some(wanted) = python.version.as_ref().filter(|wanted| *wanted != version) {
        site.context.warn(format!(
            "workspace {:?} asks for Python {wanted}; a local run uses this machine's {version}",
            site.workspace.name
        ));
    }
    let path = tool::which(site, "python3").unwrap_or_else(|| "python3".into());
    Ok((vec![format!("--python={}", path.display()), format!("--python-version={version}")], description))
}

async fn image(site: &Site, python: &Python, base: &Base) -> Result<Vec<String>, Failure> {
    let (workspace, system) = (&site.workspace.name, base.system(&site.context).await?);
    let stated =
        base.image.variable("PYTHON_VERSION").map(|version| version.split('.').take(2).collect::<Vec<_>>().join("."));
    let version = match (system.as_ref().map_or(stated, |system| system.python.clone()), &python.version) {
        (Some(found), Some(wanted)) if found != *wanted => {
            let message =
                format!("workspace {workspace:?} asks for Python {wanted}, but base {} has {found}", base.name);
            return Err(Failure::new(
                message,
                format!("set `version: \"{found}\"`, leave it out, or choose another base"),
            ));
        }
        (Some(found), _) => found,
        (None, _) if system.is_some() => {
            return Err(Failure::new(
                format!("workspace {workspace:?} needs Python, and base {} has none on its PATH", base.name),
                "choose a base that has",
            ));
        }
        (None, Some(wanted)) => wanted.clone(),
        (None, None) => {
            return Err(Failure::misuse(
                base.too_large_to_check("its Python version"),
                format!("or set `version` in workspace {workspace:?}"),
            ));
        }
    };
    match &system {
        Some(system) => warn_of_absent(site, python, system, base),
        None => site.context.warn(base.too_large_to_check("its Python, and whether shipped packages hide its own,")),
    }
    let processor = match base.image.platform().architecture.as_str() {
        "amd64" => "x86_64",
        "arm64" => "aarch64",
        other => {
            return Err(Failure::new(
                format!("uv cannot choose wheels for {other}"),
                "put the packages in the base, and ship plain files",
            ));
        }
    };
    let glibc = system.as_ref().and_then(|system| system.glibc);
    let platform = match glibc.unwrap_or(USUAL_GLIBC) {
        _ if glibc.is_none() && system.is_some_and(|system| system.is_musl) => "unknown-linux-musl".to_owned(),
        GlibcVersion(_, minor) => {
            format!("manylinux_2_{}", MANYLINUX.into_iter().rfind(|known| *known <= minor).unwrap_or(MANYLINUX[0]))
        }
    };
    Ok(vec![format!("--python-version={version}"), format!("--python-platform={processor}-{platform}")])
}

fn warn_of_absent(site: &Site, python: &Python, system: &System, base: &Base) {
    let has = |name: &&String| {
        system.packages.iter().any(|folder| folder.split('-').next().map(package_name) == Some(package_name(name)))
    };
    for name in python.provided.iter().filter(|name| !has(name)) {
        site.context.warn(format!(
            "workspace {:?} takes {name} as provided, but base {} does not have it",
            site.workspace.name, base.name
        ));
    }
}

impl Builder for Python {
    type Facts = Facts;
    const NAME: &'static str = "python";

    async fn observe(&self, site: &Site, key: &mut Key) -> Result<Facts, Failure> {
        let interpreter = async {
            match &site.target {
                Target::ThisMachine => this_machine(site, self).await,
                Target::Image(base) => {
                    image(site, self, &*base.get()?).await.map(|options| (options.clone(), options.join(" ")))
                }
            }
        };
        let file = site.workspace.path.join(&self.requirements);
        let files = site.blocking(move |site, _| {
            let mut sources = Sources::of_inputs(site)?;
            ["uv.toml", "pyproject.toml"]
                .into_iter()
                .try_for_each(|name| sources.add_path(site, &site.workspace.path.join(name)))?;
            Ok((Wanted::read(site, &mut sources, &file)?, sources))
        });
        let uv = Tool::new(site, "uv", &site.workspace.path, INSTALL).args(["--version"]).ask();
        let (uv, (interpreter, description), (wanted, sources)) = tokio::try_join!(uv, interpreter, files)?;
        if let Wanted::Locked(UvLock { folders, .. }) = &wanted
            && !folders.is_empty()
        {
            site.context.warn(format!(
                "workspace {:?} gets the dependencies of the local folders in uv.lock, but not their code: {}; ship each as a workspace",
                site.workspace.name,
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

    async fn build(&self, site: &Site, facts: Facts) -> Result<Product, Failure> {
        let (work, result) = (site.context.store.work_folder(facts.work).await?, site.context.store.new_folder()?);
        let (sources, folder) = facts.sources.copied(site, &work).await?;
        let uv = || Tool::new(site, "uv", &folder, INSTALL).working_in(&work, sources.copy_root(work.path()));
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
                .execute(true, "`uv lock` brings uv.lock up to date")
                .await?;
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
        install.command.args((is_local || site.context.request.rebuild).then_some("--reinstall"));
        install.execute(false, "if a package has no wheel, build one and list its path, or put it in the base").await?;

        let installed = make_portable(result.path()).at("write", result.path())?;
        let is_determined = facts.wanted.pins(&installed);
        let tree = site.blocking(move |_, store| store.put_tree(result)).await?;
        Ok(Product {
            parts: vec![(Part::PythonPackages, tree)],
            certainty: if is_determined { Certainty::Determined } else { Certainty::Local },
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

/// Removes all trace of this machine, and returns the names of the installed packages.
fn make_portable(folder: &Path) -> std::io::Result<Vec<String>> {
    _ = fs::remove_file(folder.join(".lock"));
    for script in fs::read_dir(folder.join("bin")).into_iter().flatten() {
        let path = script?.path();
        let Ok(text) = fs::read_to_string(&path) else { continue };
        // For a long path, uv writes three lines that start Python through the shell.
        let header = if text.starts_with("#!/bin/sh\n'''exec'") {
            3
        } else {
            usize::from(text.lines().next().is_some_and(|line| line.starts_with("#!") && line.contains("python")))
        };
        if header > 0 {
            fs::write(
                &path,
                format!("#!/usr/bin/env python3\n{}", text.splitn(header + 1, '\n').nth(header).unwrap_or_default()),
            )?;
        }
    }
    let (mut installed, mut has_hooks) = (Vec::new(), false);
    for entry in fs::read_dir(folder)? {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name().to_string_lossy().into_owned()))?;
        has_hooks |= name.ends_with(".pth");
        if name.ends_with(".dist-info") {
            installed.extend(name.split('-').next().map(package_name));
            let unhashed = |line: &str| match line.rsplitn(3, ',').last() {
                Some(file) if file.trim_start_matches("../").starts_with("bin/") => format!("{file},,\n"),
                _ => format!("{line}\n"),
            };
            fs::write(
                path.join("RECORD"),
                fs::read_to_string(path.join("RECORD"))?.lines().map(unhashed).collect::<String>(),
            )?;
        }
    }
    if has_hooks && !folder.join("sitecustomize.py").exists() {
        fs::write(folder.join("sitecustomize.py"), include_str!("sitecustomize.py"))?;
    }
    remove_bytecode(folder).map(|()| installed)
}

/// Some wheels hold `.pyc` files, which Python may take for fresh.
fn remove_bytecode(folder: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            if entry.file_name() == "__pycache__" {
                fs::remove_dir_all(entry.path())
            } else {
                remove_bytecode(&entry.path())
            }?;
        }
    }
    Ok(())
}
