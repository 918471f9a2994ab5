//! Describes to uv the Python that is to import the packages: this machine's, or a base's.

use podwright_engine::Failure;
use podwright_oci::GlibcVersion;
use podwright_spec::Python;

use super::package_name;
use crate::base::{Base, System};
use crate::builders::cached::WorkspaceBuild;
use crate::builders::tool::{self, Tool};

/// The glibc versions that uv has a manylinux platform for, and the one that is assumed of an unread base.
const MANYLINUX: [u32; 12] = [17, 28, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40];
const USUAL_GLIBC: GlibcVersion = GlibcVersion(2, 28);

/// uv's options, and a description for the key.
pub(super) async fn of_this_machine(build: &WorkspaceBuild, python: &Python) -> Result<(Vec<String>, String), Failure> {
    let program = "import platform, sys; print('%d.%d' % sys.version_info[:2], sys.implementation.name, platform.machine(), *platform.libc_ver())";
    let description = Tool::new(build, "python3", &build.workspace.path, "install Python 3")
        .args(["-I", "-c", program])
        .ask()
        .await?;
    let version = description.split(' ').next().unwrap_or_default();
    if let Some(wanted) = python.version.as_ref().filter(|wanted| *wanted != version) {
        build.context.warn(format!(
            "workspace {:?} asks for Python {wanted}; a local run uses this machine's {version}",
            build.workspace.name
        ));
    }
    let path = tool::which(build, "python3").unwrap_or_else(|| "python3".into());
    Ok((vec![format!("--python={}", path.display()), format!("--python-version={version}")], description))
}

pub(super) async fn of_base(build: &WorkspaceBuild, python: &Python, base: &Base) -> Result<Vec<String>, Failure> {
    let (workspace, system) = (&build.workspace.name, base.system(&build.context).await?);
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
        Some(system) => warn_of_absent(build, python, system, base),
        None => build.context.warn(base.too_large_to_check("its Python, and whether shipped packages hide its own,")),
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

fn warn_of_absent(build: &WorkspaceBuild, python: &Python, system: &System, base: &Base) {
    let has = |name: &&String| system.packages.contains_key(&package_name(name));
    for name in python.provided.iter().filter(|name| !has(name)) {
        build.context.warn(format!(
            "workspace {:?} takes {name} as provided, but base {} does not have it",
            build.workspace.name, base.name
        ));
    }
}
