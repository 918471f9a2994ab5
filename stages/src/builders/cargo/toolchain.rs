//! Chooses Cargo's target and linker for a platform, and identifies the compiler, the linker and the C library.

use std::path::Path;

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
    /// Each with its label in the key.
    versions: Vec<(&'static str, String)>,
}

/// Comes with Rust, so the toolchain's version covers it.
const RUST_LLD: &str = "rust-lld";

/// What tools call a Linux platform.
struct PlatformNames {
    gnu_target: String,
    musl_target: String,
    /// The start of the names of Debian's cross compiler.
    gcc_prefix: String,
}

impl PlatformNames {
    fn of(platform: &Platform) -> Self {
        let (rust_processor, gcc_processor) = match (platform.architecture.as_str(), platform.variant.as_deref()) {
            ("amd64", _) => ("x86_64", "x86_64"),
            ("arm64", _) => ("aarch64", "aarch64"),
            ("arm", Some("v7" | "v8")) => ("armv7", "arm"),
            ("386", _) => ("i686", "i686"),
            ("ppc64le", _) => ("powerpc64le", "powerpc64le"),
            ("riscv64", _) => ("riscv64gc", "riscv64"),
            ("loong64", _) => ("loongarch64", "loongarch64"),
            (other, _) => (other, other),
        };
        let abi = if platform.architecture == "arm" { "eabihf" } else { "" };
        Self {
            gnu_target: format!("{rust_processor}-unknown-linux-gnu{abi}"),
            musl_target: format!("{rust_processor}-unknown-linux-musl{abi}"),
            gcc_prefix: format!("{gcc_processor}-linux-gnu{abi}"),
        }
    }

    /// The targets that would do for an image, the best first. Linking musl needs no cross compiler.
    fn targets(&self, host: &str, link_statically: bool) -> Vec<String> {
        if link_statically && host != self.gnu_target {
            vec![self.musl_target.clone(), self.gnu_target.clone()]
        } else {
            vec![self.gnu_target.clone()]
        }
    }

    /// `None` if Cargo's default will do.
    fn linker(&self, host: &str, target: &str) -> Option<String> {
        if target == host {
            None
        } else if target.contains("musl") {
            Some(RUST_LLD.to_owned())
        } else {
            Some(format!("{}-gcc", self.gcc_prefix))
        }
    }
}

impl Toolchain {
    pub(super) async fn find(build: &WorkspaceBuild, cargo: &Cargo, config: &Config) -> Result<Self, Failure> {
        let variables = build.variables();
        // A variable overrides Cargo's configuration.
        let setting = |variable: &str, path: &[&str]| variables.get(variable).map(String::as_str).or(config.text(path));
        let tool = |program: &str| Tool::new(build, program, &build.workspace.path, INSTALL);
        let rustc = setting("RUSTC", &["build", "rustc"]).unwrap_or("rustc");
        let (cargo_version, rustc_version, sysroot) = tokio::try_join!(
            tool("cargo").args(["--version"]).ask(),
            tool(rustc).args(["-vV"]).ask(),
            tool(rustc).args(["--print", "sysroot"]).ask(),
        )?;
        let host = rustc_version.lines().find_map(|line| line.strip_prefix("host: ")).unwrap_or_default().to_owned();

        let platform = build.target.platform()?;
        let names = PlatformNames::of(&platform);
        let candidates = match (&build.target, &cargo.target) {
            (Target::ThisMachine, _) => vec![host.clone()],
            (_, Some(target)) => vec![target.clone()],
            _ => names.targets(&host, cargo.link_statically),
        };
        let is_installed = |target: &&String| Path::new(sysroot.trim()).join("lib/rustlib").join(target).exists();
        let Some(target) = candidates.iter().find(is_installed).cloned() else {
            let (workspace, best) = (&build.workspace.name, &candidates[0]);
            let message =
                format!("workspace {workspace:?} is built for {platform}, and Rust's target {best} is not installed");
            return Err(Failure::new(message, format!("run `rustup target add {best}`")));
        };

        let variable = format!("CARGO_TARGET_{}_LINKER", target.to_uppercase().replace('-', "_"));
        let configured = setting(&variable, &["target", &target, "linker"]);
        let linker = if configured.is_some() { None } else { names.linker(&host, &target) };
        let program = configured.or(linker.as_deref()).unwrap_or("cc");
        // Cargo may find a configured linker that is not on PATH, such as one relative to its configuration file.
        let is_out_of_reach = configured.is_some() && tool::which(build, program).is_none();

        let mut versions = vec![("Cargo's version", cargo_version), ("the Rust toolchain", rustc_version)];
        if program != RUST_LLD && !is_out_of_reach {
            let install = format!(
                "install a C compiler for {platform} (on Debian: gcc or gcc-{}), or set `static: true` and add Rust's \
                 musl target",
                names.gcc_prefix
            );
            let library = if cargo.link_statically { "libc.a" } else { "libc.so.6" };
            let ask =
                |argument: &str| Tool::new(build, program, &build.workspace.path, &install).args([argument]).ask();
            let (version, library_path) = tokio::join!(ask("--version"), ask(&format!("-print-file-name={library}")));
            versions.push(("the linker", version?));
            versions.push(("the C library", file_digest(library_path.unwrap_or_default().trim()).unwrap_or_default()));
        }
        Ok(Self { target, linker, versions })
    }

    pub(super) fn add_to(&self, key: &mut Key) {
        key.add_list("the target", self.arguments());
        for (label, version) in &self.versions {
            key.add(*label, version);
        }
    }

    /// The target is always named, so that flags for static linking do not reach macros and build scripts.
    pub(super) fn arguments(&self) -> Vec<String> {
        let mut arguments = Vec::new();
        if let Some(linker) = &self.linker {
            arguments.push(format!("--config=target.{}.linker={}", self.target, toml::Value::from(linker.as_str())));
        }
        arguments.push(format!("--target={}", self.target));
        arguments
    }
}

fn file_digest(path: &str) -> Option<String> {
    Some(Digest::of_reader(&mut std::fs::File::open(path).ok()?).ok()?.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: &str = "x86_64-unknown-linux-gnu";

    fn best_arguments(platform: &str, link_statically: bool) -> String {
        let names = PlatformNames::of(&Platform::parse(platform));
        let target = names.targets(HOST, link_statically).remove(0);
        Toolchain { linker: names.linker(HOST, &target), target, versions: Vec::new() }.arguments().join(" ")
    }

    #[test]
    fn another_platform_gets_a_cross_compiler_or_musl() {
        assert_eq!(best_arguments("linux/amd64", true), format!("--target={HOST}"));
        for (platform, link_statically, target, linker) in [
            ("linux/arm64", false, "aarch64-unknown-linux-gnu", "aarch64-linux-gnu-gcc"),
            ("linux/arm64", true, "aarch64-unknown-linux-musl", "rust-lld"),
            ("linux/arm/v7", false, "armv7-unknown-linux-gnueabihf", "arm-linux-gnueabihf-gcc"),
        ] {
            let expected = format!("--config=target.{target}.linker=\"{linker}\" --target={target}");
            assert_eq!(best_arguments(platform, link_statically), expected);
        }
    }
}
