//! Writes a first workflow, from what is in the folder.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use podwright_engine::Failure;
use podwright_spec::tidy_name;
use serde_json::{Value, json};

use crate::invocation::{FILE_NAMES, Invocation};
use crate::terminal::Terminal;

/// A workspace, and the role that runs it.
struct Found {
    name: String,
    path: String,
    builder: Option<String>,
    image: String,
    command: String,
    uses_torch: bool,
}

pub(super) fn init(invocation: &Invocation) -> Result<(), Failure> {
    let file = invocation.file();
    let root = std::path::absolute(&file).ok().and_then(|file| file.parent()?.canonicalize().ok()).unwrap_or_default();
    let name = name_of(&root);
    let mut found: Vec<Found> = look_at(&root, ".", &invocation.terminal).into_iter().collect();
    if found.is_empty() {
        let folders = listing(&root).into_iter().filter(|path| path.is_dir());
        found.extend(folders.filter_map(|folder| {
            look_at(&folder, folder.file_name()?.to_str().filter(|name| !name.starts_with('.'))?, &invocation.terminal)
        }));
        found.sort_by(|a, b| a.name.cmp(&b.name));
        found.dedup_by(|a, b| a.name == b.name);
    }
    if found.is_empty() {
        found.push(Found {
            command: "echo \"rank $PODWRIGHT_RANK of $PODWRIGHT_SIZE\"".to_owned(),
            ..Found::plain(&root, ".")
        });
    }
    let written = fs::File::create_new(&file).and_then(|mut out| out.write_all(workflow(&name, &found).as_bytes()));
    written.map_err(|error| match error.kind() {
        std::io::ErrorKind::AlreadyExists => {
            Failure::misuse(format!("{} exists already", file.display()), "edit it, or name another file with -f")
        }
        _ => Failure::new(format!("cannot write {}: {error}", file.display()), "check the folder and its permissions"),
    })?;
    let flag = if file == Path::new(FILE_NAMES[0]) { String::new() } else { format!(" -f {}", file.display()) };
    invocation.terminal.progress(&format!("wrote {}; next: podwright run{flag}", file.display()));
    Ok(())
}

fn workflow(name: &str, found: &[Found]) -> String {
    let mut text = format!(
        "version: 1\nname: {name}\n# registry: ghcr.io/YOU/{name}    # needed for --backend kubernetes\n\nworkspaces:\n"
    );
    for Found { name, path, builder, .. } in found {
        text += &format!("  {name}:\n    path: {}\n", quoted(path));
        builder.iter().for_each(|builder| text += &format!("    {builder}\n"));
    }
    text += "\njobs:\n";
    for Found { name, image, command, uses_torch, .. } in found {
        let framework =
            if *uses_torch { "framework: torch" } else { "# framework: torch    # or tensorflow, jax, mpi" };
        text += &format!("  {name}:\n    {framework}\n    roles:\n      - name: worker\n        replicas: 1\n");
        text += &format!("        image: {image}\n        workspaces: [{name}]\n        command: {command}\n");
    }
    text
}

fn quoted(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) && text != "null";
    if is_plain { text.to_owned() } else { json!(text.replace("${{", "$${{")).to_string() }
}

fn name_of(folder: &Path) -> String {
    tidy_name(&folder.file_name().unwrap_or_default().to_string_lossy()).unwrap_or_else(|| "main".to_owned())
}

fn listing(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

impl Found {
    fn plain(folder: &Path, path: &str) -> Self {
        let (name, image) = (name_of(folder), "debian:stable-slim".to_owned());
        Self { name, path: path.to_owned(), builder: None, image, command: String::new(), uses_torch: false }
    }
}

fn look_at(folder: &Path, path: &str, terminal: &Terminal) -> Option<Found> {
    let plain = || Found::plain(folder, path);
    let has_manifest = folder.join("Cargo.toml").exists();
    let program = has_manifest.then(|| cargo(folder, plain())).flatten();
    if has_manifest && program.is_none() {
        terminal.warning(&format!("{path}/Cargo.toml is left out: `cargo metadata` fails there, or lists no program"));
    }
    program.or_else(|| python(folder, plain())).or_else(|| nix(folder, plain()))
}

fn cargo(folder: &Path, plain: Found) -> Option<Found> {
    let output = Command::new("cargo")
        .args(["metadata", "--no-deps", "--offline", "--format-version=1"])
        .current_dir(folder)
        .output()
        .ok()?;
    let metadata: Value = serde_json::from_slice(&output.stdout).ok()?;
    let mut packages = metadata["packages"]
        .as_array()?
        .iter()
        .filter(|package| package["manifest_path"].as_str().is_some_and(|path| Path::new(path).starts_with(folder)));
    let (package, program) = packages.find_map(|package| {
        let first = package["targets"].as_array()?.iter().find(|target| target["kind"][0] == "bin")?;
        Some((package["name"].as_str()?, package["default_run"].as_str().or(first["name"].as_str())?))
    })?;
    let builder =
        format!("cargo: {{package: {package}, bins: [{program}]}}    # with `static: true` it runs on any base");
    Some(Found { builder: Some(builder), command: format!("[{program}]"), ..plain })
}

fn python(folder: &Path, plain: Found) -> Option<Found> {
    let scripts = listing(folder).into_iter().filter_map(|path| Some(path.file_name()?.to_str()?.to_owned()));
    let scripts: Vec<String> = scripts
        .filter(|name| name.ends_with(".py") && !["setup.py", "conftest.py", "__init__.py"].contains(&name.as_str()))
        .collect();
    let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap_or_default();
    let usual = ["train.py", "main.py", "run.py", "app.py"]
        .into_iter()
        .find(|name| scripts.iter().any(|script| script == name));
    let script = usual.or_else(|| {
        scripts.iter().find(|name| read(name).contains("__main__")).or(scripts.first()).map(String::as_str)
    });
    let has_packages = folder.join("requirements.txt").exists() || read("pyproject.toml").contains("[project]");
    (script.is_some() || has_packages).then_some(())?;
    let version = read(".python-version").trim().split('.').take(2).collect::<Vec<_>>().join(".");
    let version = if version.starts_with("3.") && version[2..].parse::<u8>().is_ok() { &version } else { "3.12" };
    let environments: Vec<String> = listing(folder)
        .iter()
        .filter(|path| path.join("pyvenv.cfg").exists())
        .filter_map(|path| Some(quoted(path.file_name()?.to_str()?)))
        .collect();
    let lines = [
        has_packages.then(|| "python: {}    # installs the dependencies".to_owned()),
        (!environments.is_empty()).then(|| format!("exclude: [{}]", environments.join(", "))),
    ];
    Some(Found {
        builder: lines.into_iter().flatten().reduce(|first, second| format!("{first}\n    {second}")),
        image: format!("python:{version}-slim"),
        command: script.map_or_else(
            || "[python3, --version]    # name your program here".to_owned(),
            |script| format!("[python3, {}]", quoted(script)),
        ),
        uses_torch: script.is_some_and(|script| read(script).contains("init_process_group")),
        ..plain
    })
}

fn nix(folder: &Path, plain: Found) -> Option<Found> {
    let builder = match (folder.join("flake.nix").exists(), folder.join("default.nix").exists()) {
        (true, _) => "nix: {flake: \".#default\"}",
        (_, true) => "nix: {file: default.nix}",
        _ => return None,
    };
    let command = "'set -- bin/*; if [ -x \"$1\" ]; then exec \"$1\"; else ls -l; fi'    # name your program here";
    Some(Found { builder: Some(builder.to_owned()), command: command.to_owned(), ..plain })
}
