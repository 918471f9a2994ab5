//! What is in a Cargo build's key, and what is not.

use std::fs::File;

use crate::harness::{PROGRAM, Project, Running, shell};
use crate::workspace::{Change, check_changes, printed, touch, upgrade, workflow};

const MAIN: &str = "fn main() { println!(\"{}\", words::word()); }\n";
const LOCK: &str = "version = 4\n\n\
    [[package]]\nname = \"app\"\nversion = \"0.1.0\"\ndependencies = [\n \"words\",\n]\n\n\
    [[package]]\nname = \"words\"\nversion = \"0.1.0\"\n";

/// `app` uses the library in `libraries/words`, which the workflow does not name.
fn with_path_dependency(settings: &str, library: &str) -> Project {
    let project = Project::new(&workflow(settings, "[app]"));
    project.cargo_program("app", MAIN).write("app/Cargo.lock", LOCK);
    let manifest = project.read("app/Cargo.toml");
    let more = "[features]\nloud = []\n[dependencies]\nwords = { path = \"../libraries/words\" }\n";
    project.write("libraries/words/Cargo.toml", manifest.replace("app", "words"));
    project.write("app/Cargo.toml", manifest + more).write("libraries/words/src/lib.rs", library);
    project
}

fn edit_in_disguise(project: &Project, file: &str, old: &str, new: &str) {
    let before = project.path(file).metadata().unwrap();
    project.replace(file, old, new);
    File::open(project.path(file)).unwrap().set_modified(before.modified().unwrap()).unwrap();
    assert_eq!(project.path(file).metadata().unwrap().len(), before.len());
}

#[test]
fn an_edit_that_keeps_size_and_mtime_is_noticed_in_a_path_dependency() {
    let library = "pub fn word() -> &'static str { concat!(\"old \", include_str!(\"../text\")) }";
    let project = with_path_dependency("cargo: {}", library);
    project.write("libraries/words/text", "one");
    touch(&project, "libraries/words/src/lib.rs");
    assert_eq!(printed(&project), "old one");
    edit_in_disguise(&project, "libraries/words/src/lib.rs", "old", "new");
    assert_eq!(printed(&project), "new one");
    edit_in_disguise(&project, "libraries/words/text", "one", "two");
    assert_eq!(printed(&project), "new two");
}

#[test]
fn another_folder_umask_and_cache_give_the_same_digest() {
    let library = r#"include!(concat!(env!("OUT_DIR"), "/made.rs"));
        #[inline(never)] pub fn word() -> String { format!("{} {}", file!(), made()) }"#;
    let generator = r#"fn main() {
        let file = std::env::var("OUT_DIR").unwrap() + "/made.rs";
        std::fs::write(file, "fn made() -> &'static str { file!() }").unwrap();
    }"#;
    let project = with_path_dependency("cargo: {static: true}", library);
    let other = project.write("libraries/words/build.rs", generator).on_another_machine();
    shell(other.tool("chmod").args(["-R", "go-rwx", "."]));
    let line = "umask 077; exec \"$0\" build --json --cache-dir '../a longer/path to/the cache'";
    let there =
        Running::start(other.tool("sh").args(["-c", line, PROGRAM])).finish().ok().never_says("warning").summary();
    assert!(there.ran().contains(&"build:app"));
    assert_eq!(there.digests("job"), project.summary("build").digests("job"));
}

#[test]
fn editing_a_sibling_in_a_cargo_workspace_rebuilds_nothing() {
    let project = with_path_dependency("cargo: {static: true}", "pub fn word() -> u8 { 1 }");
    project.write("Cargo.toml", "[workspace]\nmembers = [\"app\", \"sibling\", \"libraries/*\"]\nresolver = \"2\"\n");
    project.cargo_program("sibling", "fn main() {}");
    shell(project.tool("cargo").args(["generate-lockfile", "--offline"]));
    project.summary("build");
    project.write("sibling/src/main.rs", "fn main() { println!(); }").write("sibling/src/more.rs", "");
    assert_eq!(project.summary("build").ran(), [""; 0]);
    project.write("libraries/words/src/lib.rs", "pub fn word() -> u8 { 2 }");
    assert_eq!(project.summary("build").reason("build:app"), "../libraries/words/src/lib.rs changed");
}

#[test]
fn a_dependency_at_an_absolute_path_is_refused() {
    let project = with_path_dependency("cargo: {}", "");
    project.replace("app/Cargo.toml", "../libraries", &project.path("libraries").display().to_string());
    project.run("build").exits(2).says("names the absolute path").says("make the path relative");
}

#[test]
fn a_file_read_by_its_absolute_path_is_never_stale() {
    let project = Project::new(&workflow("cargo: {}", "[app]"));
    project.cargo_program("app", &format!("fn main() {{ println!(include_str!({:?})); }}", project.path("text")));
    project.write("text", "one").run("run").ok().says("rebuilt each time");
    assert_eq!(printed(project.write("text", "two")), "two");
}

#[test]
fn each_input_rebuilds_and_nothing_else_does() {
    let mut project = with_path_dependency("cargo: {static: true}, env: {MODE: a}", "pub fn word() -> u8 { 1 }");
    let changes: &[Change] = &[
        ("a source", |p| _ = p.replace("app/src/main.rs", "{}", "{}!"), Some("src/main.rs changed")),
        ("the lock", |p| _ = p.replace("app/Cargo.lock", "= 4", "= 3"), Some("Cargo.lock changed")),
        ("a variable", |p| _ = p.replace("podwright.yaml", "MODE: a", "MODE: b"), Some("variable MODE changed")),
        ("a feature", |p| _ = p.replace("podwright.yaml", "{static", "{features: [loud], static"), Some("`features`")),
        ("a setting", |p| _ = p.write(".cargo/config.toml", "[profile.release]\nopt-level = 1"), Some("configuration")),
        ("the toolchain", |p| upgrade(p, "rustc", "-vV"), Some("the Rust toolchain changed")),
        ("Cargo's own output", |p| _ = p.write("app/target/release/app", ""), None),
        ("another variable", |p| _ = p.set("OTHER", "1"), None),
        ("the network", |p| _ = p.replace(".cargo/config.toml", "[profile", "[net]\nretry = 1\n[profile"), None),
        ("an mtime", |p| touch(p, "app/src/main.rs"), None),
    ];
    check_changes(&mut project, "build", "build:app", changes);
}
