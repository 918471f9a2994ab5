//! The Cargo builder's settings, and what it leaves as Cargo has it.

use podwright_registry_mock::Registry;

use crate::harness::Project;
use crate::images::{Image, LOADERS, base, received};
use crate::workspace::{printed, pushing_to, workflow};

const QUIET: &str = "fn main() {}\n";

fn project(settings: &str, main: &str) -> Project {
    let project = Project::new(&workflow(settings, "[app]"));
    project.cargo_program("app", main);
    project
}

#[test]
fn bins_chooses_the_programs_and_the_default_is_all() {
    let registry = Registry::start();
    let project = pushing_to(&registry, project("cargo: {bins: [second], static: true}", QUIET));
    project.write("app/src/bin/second.rs", QUIET);
    let image = || Image::pull(&registry, &project.summary("build").images("job")[0]);
    let chosen = image();
    assert_eq!(chosen.below(""), ["ws/app/bin/second"]);
    assert!(chosen.config["config"]["Env"].to_string().contains("PATH=/ws/app/bin"));
    project.replace("podwright.yaml", "bins: [second], ", "");
    assert_eq!(image().below("ws/app/bin/"), ["app", "second"]);
}

#[test]
fn package_features_and_profile_reach_cargo() {
    let settings = "cargo: {package: tool, features: [loud], defaultFeatures: false, profile: dev}";
    let project = Project::new(&workflow(settings, "[tool]"));
    let main = r#"fn main() {
        println!("{} {} {}", cfg!(feature = "loud"), cfg!(feature = "usual"), cfg!(debug_assertions));
    }"#;
    project.cargo_program("app/tool", main).cargo_program("app/broken", "not Rust");
    project.write("app/Cargo.toml", "[workspace]\nmembers = [\"tool\", \"broken\"]\nresolver = \"2\"\n");
    let features = "[features]\ndefault = [\"usual\"]\nusual = []\nloud = []\n";
    project.write("app/tool/Cargo.toml", project.read("app/tool/Cargo.toml") + features);
    assert_eq!(printed(&project), "true false true");
    project.replace("podwright.yaml", ", features: [loud], defaultFeatures: false, profile: dev", "");
    assert_eq!(printed(&project), "false true false");
    assert!(!project.path("app/target").exists() && !project.path("app/Cargo.lock").exists());
}

#[test]
fn compiler_errors_look_as_cargo_shows_them() {
    let project = project("cargo: {}", "fn main() {\n    let _: u8 = \"eight\";\n}\n");
    let output = project.run("build").exits(1).says("error[E0308]: mismatched types").says("--> src/main.rs:2:17");
    output.says("2 |     let _: u8 = \"eight\";").never_says("\"reason\"").never_says("package/source");
}

#[test]
fn a_stale_lock_file_is_refused_and_left_alone() {
    let project = project("cargo: {}", QUIET);
    let lock = project.replace("app/Cargo.toml", "0.1.0", "0.2.0").read("app/Cargo.lock");
    project.run("build").exits(1).says("Cargo.lock").says("cargo check");
    assert_eq!(project.read("app/Cargo.lock"), lock);
}

#[test]
fn the_users_rustflags_survive() {
    let main = r#"fn main() { println!("{} {}", cfg!(mine), cfg!(target_feature = "crt-static")); }"#;
    let configured = project("cargo: {static: true}", main);
    configured.write(".cargo/config.toml", "[build]\nrustflags = [\"--cfg\", \"mine\"]\n");
    assert_eq!(printed(&configured), "true true");
    assert_eq!(printed(&project("cargo: {static: true}, env: {RUSTFLAGS: --cfg mine}", main)), "true true");
}

#[test]
fn the_callers_rustflags_are_not_dropped_in_silence() {
    let mut project = project("cargo: {}", r#"fn main() { println!("{}", cfg!(mine)); }"#);
    project.set("RUSTFLAGS", "--cfg mine");
    assert_eq!(project.run("run").ok().says("passEnv: [RUSTFLAGS]").log("job/main-0"), ["false"]);
    project.replace("podwright.yaml", "cargo: {}", "cargo: {}, passEnv: [RUSTFLAGS]");
    assert_eq!(project.run("run").ok().never_says("passEnv").log("job/main-0"), ["true"]);
}

#[test]
fn a_comment_at_the_end_recompiles_and_then_patches_nothing() {
    let registry = Registry::start();
    let project = pushing_to(&registry, project("cargo: {static: true}", "fn main() { println!(\"hi\"); }\n"));
    let first = project.summary("build");
    project.write("app/src/main.rs", project.read("app/src/main.rs") + "// A comment.\n");
    registry.clear_log();
    let second = project.summary("build");
    assert_eq!((second.ran(), second.images("job")), (vec!["build:app"], first.images("job")));
    // Only the new key's entry in the shared cache goes up, and it names the layer that is already there.
    let layer = Image::pull(&registry, &first.images("job")[0]).layers.remove(0);
    assert!(registry.requests().iter().all(|request| !request.query.contains(&layer[7..])));
    assert!(received(&registry) < 2000, "{:?}", registry.requests());
}

#[test]
fn a_program_that_could_not_start_on_its_base_is_refused_with_the_remedy() {
    let registry = Registry::start();
    let project = pushing_to(&registry, project("cargo: {}", QUIET));
    let build = |name: &str, glibc: &str, more: &[(&str, &str)]| {
        let base = base(&registry, name, &[&[("lib/libc.so.6", glibc)], more].concat());
        project.run(&format!("build --set base={base}"))
    };
    let whole = [&LOADERS[..], &[("lib/libgcc_s.so.1", "")]].concat();
    project.run("build").exits(1).says("bin/app of workspace \"app\"").says("the loader").says("`static: true`");
    build("no-loader", "GLIBC_2.99", &[]).exits(1).says("the loader").says("`static: true`");
    build("old", "GLIBC_2.2", &whole).exits(1).says("needs glibc 2.").says("the base has 2.2").says("choose a base");
    build("no-gcc", "GLIBC_2.99", &LOADERS).exits(1).says("libgcc_s.so.1");
    build("new", "GLIBC_2.99", &whole).ok().never_says("warning");
}

#[test]
fn a_base_is_read_once_for_the_check_and_one_too_large_gets_a_warning() {
    let registry = Registry::start();
    let mut project = pushing_to(&registry, project("cargo: {}", QUIET));
    let files = [&LOADERS[..], &[("lib/libgcc_s.so.1", ""), ("lib/libc.so.6", "GLIBC_2.99")]].concat();
    let line = format!("build --json --set base={}", base(&registry, "glibc", &files));
    let output = project.set("PODWRIGHT_INSPECT_LIMIT", 1).run(&line).ok().says("too large to read");
    let layer = Image::pull(&registry, &output.summary().images("job")[0]).layers.remove(0);
    let downloads = || registry.requests().iter().filter(|r| r.method == "GET" && r.path.ends_with(&layer)).count();
    assert_eq!(downloads(), 0);
    project.env.remove("PODWRIGHT_INSPECT_LIMIT");
    project.run(&line).ok().never_says("too large");
    project.write("app/src/main.rs", "fn main() { println!(); }").run(&line).ok();
    assert_eq!(downloads(), 1);
}
