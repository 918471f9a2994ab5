//! Chooses Cargo's target and linker for a platform, and identifies the compiler, the linker and the C library.

use std::path::{Path, PathBuf};

use podwright_engine::{Digest, Failure, Key};
use podwright_oci::Platform;
use podwright_spec::Cargo;

use super::config::Config;
use crate::builders::Target;
use crate::builders::cached::WorkspaceBuild;
use crate::builders::tool::{self, Tool};

pub(super) const INSTALL: &str = "install Rust: see rustup.rs";

pub(super) struct Toolchain {
    target: String,
    /// The linker to name, where Cargo's own choice would not do.
    linker: Option<String>,
    versions: Vec<(&'static str, String)>,
}

/// The start and the end of Rust's name for a Linux target, and the prefix of Debian's cross compiler.
fn names(platform: &Platform) -> (&str, &'static str, String) {
    let (processor, abi, gcc) = match (platform.architecture.as_str(), platform.variant.as_deref()) {
        ("amd64", _) => ("x86_64", "", "x86_64"),
        ("arm64", _) => ("aarch64", "", "aarch64"),
        ("arm", Some("v7" | "v8")) => ("armv7", "eabihf", "arm"),
        ("arm", _) => ("arm", "eabihf", "arm"),
        ("386", _) => ("i686", "", "i686"),
        ("ppc64le", _) => ("powerpc64le", "", "powerpc64le"),
        ("riscv64", _) => ("riscv64gc", "", "riscv64"),
        ("loong64", _) => ("loongarch64", "", "loongarch64"),
        (other, _) => (other, "", other),
    };
    (processor, abi, format!("{gcc}-linux-gnu{abi}"))
}

impl Toolchain {
    pub(super) async fn find(build: &WorkspaceBuild, cargo: &Cargo, config: &Config) -> Result<Self, Failure> {
        let (variables, workspace) = (build.variables(), &build.workspace.name);
        let tool = |program: &str, install| Tool::new(build, program, &build.workspace.path, install);
        let rustc = variables.get("RUSTC").map(String::as_str).or(config.text(&["build", "rustc"])).unwrap_or("rustc");
        let (cargo_version, rustc_version, sysroot) = tokio::try_join!(
            tool("cargo", INSTALL).args(["--version"]).ask(),
            tool(rustc, INSTALL).args(["-vV"]).ask(),
            tool(rustc, INSTALL).args(["--print", "sysroot"]).ask(),
        )?;
        let host = rustc_version.lines().find_map(|line| line.strip_prefix("host: ")).unwrap_or_default().to_owned();
        let is_installed = |target: &String| Path::new(sysroot.trim()).join("lib/rustlib").join(target).exists();

        let platform = build.target.platform()?;
        let (processor, abi, gcc) = names(&platform);
        let [gnu, musl] = ["gnu", "musl"].map(|library| format!("{processor}-unknown-linux-{library}{abi}"));
        let candidates = match (&build.target, &cargo.target) {
            (Target::ThisMachine, _) => vec![host.clone()],
            (_, Some(target)) => vec![target.clone()],
            _ if cargo.link_statically && host != gnu => vec![musl, gnu],
            _ => vec![gnu],
        };
        let target = candidates.iter().find(|target| is_installed(target)).cloned().ok_or_else(|| {
            let message = format!(
                "workspace {workspace:?} is built for {platform}, and Rust's target {} is not installed",
                candidates[0]
            );
            Failure::new(message, format!("run `rustup target add {}`", candidates[0]))
        })?;

        let variable = format!("CARGO_TARGET_{}_LINKER", target.to_uppercase().replace('-', "_"));
        let configured = variables.get(&variable).map(String::as_str).or(config.text(&["target", &target, "linker"]));
        let linker = match configured {
            None if target != host && target.contains("musl") => Some("rust-lld".to_owned()),
            None if target != host => Some(format!("{gcc}-gcc")),
            _ => None,
        };
        let mut versions = vec![("Cargo's version", cargo_version), ("the Rust toolchain", rustc_version)];
        match configured.or(linker.as_deref()).unwrap_or("cc") {
            "rust-lld" => {}
            program if configured.is_some() && tool::which(build, program).is_none() => {}
            program => {
                let install = format!(
                    "install a C compiler for {platform} (on Debian: gcc or gcc-{gcc}), or set `static: true` and add Rust's musl target"
                );
                let ask = |argument| Tool::new(build, program, &build.workspace.path, &install).args([argument]).ask();
                let (version, shared, archive) =
                    tokio::join!(ask("--version"), ask("-print-file-name=libc.so.6"), ask("-print-file-name=libc.a"));
                let library =
                    PathBuf::from(if cargo.link_statically { archive } else { shared }.unwrap_or_default().trim());
                let digest = std::fs::File::open(library).and_then(|mut file| Digest::of_reader(&mut file));
                versions.extend([
                    ("the linker", version?),
                    ("the C library", digest.map(|digest| digest.to_string()).unwrap_or_default()),
                ]);
            }
        }
        Ok(Self { target, linker, versions })
    }

    pub(super) fn add_to(&self, key: &mut Key) {
        key.add_list("the target", self.arguments());
        self.versions.iter().for_each(|(label, version)| key.add(*label, version));
    }

    /// The target is always named, which keeps static linking away from macros and build scripts.
    pub(super) fn arguments(&self) -> Vec<String> {
        let linker = self.linker.iter().map(|linker| format!("--config=target.{}.linker={linker:?}", self.target));
        linker.chain([format!("--target={}", self.target)]).collect()
    }
}
