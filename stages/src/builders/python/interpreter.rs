//! The Python that is to import the packages: a base's, or this machine's.

use pep508_rs::pep440_rs::{Version, VersionSpecifiers};
use pep508_rs::{MarkerEnvironment, MarkerEnvironmentBuilder};
use podwright_engine::Failure;
use podwright_oci::GlibcVersion;
use podwright_spec::Python;
use serde::Deserialize;

use super::{InstalledPackages, package_name};
use crate::base::{Base, System};
use crate::builders::Target;
use crate::builders::cached::WorkspaceBuild;
use crate::builders::tool::{self, Tool};

/// The minor versions of glibc that uv has a manylinux platform for.
const MANYLINUX: [u32; 12] = [17, 28, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40];
/// Assumed of a base that was not read.
const USUAL_GLIBC: GlibcVersion = GlibcVersion(2, 28);
/// Assumed of a base that does not tell. With 0, a package that needs 3.9.2 would give way to an older release.
const UNKNOWN_PATCH: &str = "99";

pub(super) struct Interpreter {
    /// As `3.11.9`.
    pub version: String,
    /// All that decides which packages fit, for the key and for messages.
    pub description: String,
    pub uv_options: Vec<String>,
    pub markers: MarkerEnvironment,
    pub installed: InstalledPackages,
}

/// What `describe_python.py` prints.
#[derive(Deserialize)]
struct LocalPython {
    version: String,
    implementation: String,
    machine: String,
    libc: String,
    packages: InstalledPackages,
}

impl Interpreter {
    pub(super) async fn find(build: &WorkspaceBuild, python: &Python) -> Result<Self, Failure> {
        match &build.target {
            Target::ThisMachine => Self::of_this_machine(build, python).await,
            Target::Image(base) => Self::of_base(build, python, &*base.get()?).await,
        }
    }

    async fn of_this_machine(build: &WorkspaceBuild, python: &Python) -> Result<Self, Failure> {
        let printed = Tool::new(build, "python3", &build.workspace.path, "install Python 3")
            .args(["-E", "-c", include_str!("describe_python.py")])
            .args(&python.provided)
            .ask()
            .await?;
        let local: LocalPython = serde_json::from_str(printed.lines().last().unwrap_or_default()).map_err(|error| {
            Failure::new(format!("`python3` gave no description of itself: {error}"), "check what it is on PATH")
        })?;
        let minor_version = without_patch(&local.version);
        if let Some(wanted) = python.version.as_ref().filter(|wanted| **wanted != minor_version) {
            build.context.warn(format!(
                "workspace {:?} asks for Python {wanted}; a local run uses this machine's {minor_version}",
                build.workspace.name
            ));
        }
        let LocalPython { version, implementation, machine, libc, packages } = local;
        Ok(Self {
            description: format!("{implementation} {version} on {machine} {libc}").trim_end().to_owned(),
            uv_options: vec![python_option(build)],
            markers: markers(&version, std::env::consts::OS, &machine)?,
            installed: packages.into_iter().map(|(name, version)| (package_name(&name), version)).collect(),
            version,
        })
    }

    async fn of_base(build: &WorkspaceBuild, python: &Python, base: &Base) -> Result<Self, Failure> {
        let system = base.system(&build.context).await?;
        let minor_version = base_version(build, python, base, system.as_ref())?;
        if system.is_none() {
            build.context.warn(base.too_large_to_check("its Python, and whether shipped packages hide its own,"));
        }
        let known_version = system.as_ref().and_then(|system| system.python_with_patch.clone());
        let shown_version = known_version.clone().unwrap_or_else(|| minor_version.clone());
        let version = known_version.unwrap_or_else(|| format!("{minor_version}.{UNKNOWN_PATCH}"));
        let machine = match base.image.platform().architecture.as_str() {
            "amd64" => "x86_64",
            "arm64" => "aarch64",
            other => {
                let hint = "install the packages in the base with `run` steps, and remove `python`";
                return Err(Failure::new(format!("uv cannot choose wheels for {other}"), hint));
            }
        };
        let platform = format!("{machine}-{}", wheel_platform(system.as_ref()));
        Ok(Self {
            description: format!("Python {shown_version} on {platform}"),
            uv_options: vec![
                python_option(build),
                format!("--python-version={version}"),
                format!("--python-platform={platform}"),
            ],
            markers: markers(&version, "linux", machine)?,
            installed: system.map(|system| system.packages).unwrap_or_default(),
            version,
        })
    }

    /// `None` also for a version that uv could not read.
    pub(super) fn installed_version(&self, name: &str) -> Option<&str> {
        self.installed.get(name)?.as_deref().filter(|version| version.parse::<Version>().is_ok())
    }
}

/// The Python that uv runs build backends with. For an image any will do, and asking for one keeps uv from downloading
/// the base's version.
pub(super) fn python_option(build: &WorkspaceBuild) -> String {
    match (&build.target, tool::which(build, "python3")) {
        (Target::ThisMachine, Some(path)) => format!("--python={}", path.display()),
        _ => "--python=3".to_owned(),
    }
}

/// The warning for a project whose `requires-python` excludes this version.
pub(super) fn unmet_requirement(
    build: &WorkspaceBuild,
    version: &str,
    project: &str,
    required: &str,
) -> Option<String> {
    let specifiers: VersionSpecifiers = required.parse().ok()?;
    if specifiers.contains(&version.parse().ok()?) {
        return None;
    }
    let remedy = match build.target {
        Target::ThisMachine => "put another `python3` first on PATH",
        Target::Image(_) => "choose another base",
    };
    let version = version.strip_suffix(&format!(".{UNKNOWN_PATCH}")).unwrap_or(version);
    let workspace = &build.workspace.name;
    Some(format!("{project} needs Python {specifiers}, but workspace {workspace:?} runs on {version}; {remedy}"))
}

fn without_patch(version: &str) -> String {
    version.split('.').take(2).collect::<Vec<_>>().join(".")
}

/// The base's Python as `3.11`, which must be the one that the workspace expects.
fn base_version(
    build: &WorkspaceBuild,
    python: &Python,
    base: &Base,
    system: Option<&System>,
) -> Result<String, Failure> {
    let workspace = &build.workspace.name;
    let found = match system {
        Some(system) => system.python.clone(),
        None => base.image.variable("PYTHON_VERSION").map(without_patch),
    };
    match (found, &python.version) {
        (Some(found), Some(wanted)) if found != *wanted => Err(Failure::new(
            format!("workspace {workspace:?} asks for Python {wanted}, but base {} has {found}", base.name),
            format!("set `version: \"{found}\"`, leave it out, or choose another base"),
        )),
        (Some(found), _) => Ok(found),
        (None, _) if system.is_some() => Err(Failure::new(
            format!("workspace {workspace:?} needs Python, and base {} has none on its PATH", base.name),
            "choose a base that has, or add it with `image: {from: BASE, apt: [python3]}`",
        )),
        (None, Some(wanted)) => Ok(wanted.clone()),
        (None, None) => Err(Failure::misuse(
            base.too_large_to_check("its Python version"),
            format!("or set `version` in workspace {workspace:?}"),
        )),
    }
}

/// uv's name for the newest kind of wheel that the base's C library can load.
fn wheel_platform(system: Option<&System>) -> String {
    let glibc = system.and_then(|system| system.glibc);
    if glibc.is_none() && system.is_some_and(|system| system.is_musl) {
        return "unknown-linux-musl".to_owned();
    }
    let GlibcVersion(_, minor) = glibc.unwrap_or(USUAL_GLIBC);
    format!("manylinux_2_{}", MANYLINUX.into_iter().rfind(|known| *known <= minor).unwrap_or(MANYLINUX[0]))
}

/// `os` is Rust's name for it.
fn markers(version: &str, os: &str, machine: &str) -> Result<MarkerEnvironment, Failure> {
    let is_macos = os == "macos";
    let values = MarkerEnvironmentBuilder {
        implementation_name: "cpython",
        implementation_version: version,
        os_name: "posix",
        platform_machine: machine,
        platform_python_implementation: "CPython",
        platform_release: "",
        platform_system: if is_macos { "Darwin" } else { "Linux" },
        platform_version: "",
        python_full_version: version,
        python_version: &without_patch(version),
        sys_platform: if is_macos { "darwin" } else { "linux" },
    };
    values.try_into().map_err(|_| Failure::new(format!("{version:?} is no Python version"), "write it as \"3.11\""))
}
