//! Writes a first workflow, from what is in the folder. It asks no registry or package index.

mod bases;
mod dependencies;
mod draft;
mod python;

use std::collections::HashSet;
use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use podwright_engine::Failure;
use serde_json::Value;

use self::draft::{Draft, children, name_of, workflow};
use crate::invocation::{FILE_NAMES, Invocation};
use crate::terminal::Terminal;

pub(super) fn init(invocation: &Invocation) -> Result<(), Failure> {
    let file = invocation.file();
    let root = std::path::absolute(&file).ok().and_then(|file| file.parent()?.canonicalize().ok()).unwrap_or_default();
    let text = workflow(&name_of(&root), &find_projects(&root, &invocation.terminal));
    let written = fs::File::create_new(&file).and_then(|mut out| out.write_all(text.as_bytes()));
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

/// The project in `root`, else those in the folders directly below it, else a greeting.
fn find_projects(root: &Path, terminal: &Terminal) -> Vec<Draft> {
    let mut drafts = projects_in(root, root, terminal);
    if drafts.is_empty() {
        for folder in children(root).into_iter().filter(|path| path.is_dir()) {
            if folder.file_name().and_then(|name| name.to_str()).is_some_and(|name| !name.starts_with('.')) {
                drafts.extend(projects_in(root, &folder, terminal));
            }
        }
    }
    if drafts.is_empty() {
        drafts.push(Draft::new(root, root, "echo \"rank $PODWRIGHT_RANK of $PODWRIGHT_SIZE\""));
    }
    drafts.sort_by(|a, b| (&a.name, &a.path).cmp(&(&b.name, &b.path)));
    drafts.dedup_by(|a, b| a.path == b.path);
    make_names_distinct(&mut drafts);
    for draft in &mut drafts {
        for doubt in &draft.doubts {
            terminal.warning(&format!("job {}: {doubt}", draft.name));
        }
        if git_sees_files(&root.join(&draft.path)) {
            draft.settings.insert(0, "files: git    # tracked files, and new ones that git does not ignore".to_owned());
        }
    }
    drafts
}

/// Folders such as `a_b` and `a-b` give one name. `drafts` are sorted by name.
fn make_names_distinct(drafts: &mut [Draft]) {
    let mut taken: HashSet<String> = drafts.iter().map(|draft| draft.name.clone()).collect();
    for same in drafts.chunk_by_mut(|a, b| a.name == b.name) {
        for draft in &mut same[1..] {
            let mut number = 2;
            while !taken.insert(format!("{}-{number}", draft.name)) {
                number += 1;
            }
            draft.name = format!("{}-{number}", draft.name);
        }
    }
}

fn projects_in(root: &Path, folder: &Path, terminal: &Terminal) -> Vec<Draft> {
    if folder.join("Cargo.toml").exists() {
        match cargo(root, folder) {
            Some(draft) => return vec![draft],
            None => terminal.warning(&format!(
                "{}/Cargo.toml is left out: `cargo metadata` fails there, or lists no program",
                draft::relative(root, folder)
            )),
        }
    }
    let drafts = python::drafts(root, folder);
    if drafts.is_empty() { nix(root, folder).into_iter().collect() } else { drafts }
}

/// False outside a repository, in an ignored folder, and where git is not installed.
fn git_sees_files(folder: &Path) -> bool {
    let mut git = Command::new("git");
    git.args(["ls-files", "--cached", "--others", "--exclude-standard"]).current_dir(folder);
    git.output().is_ok_and(|output| output.status.success() && !output.stdout.is_empty())
}

fn cargo(root: &Path, folder: &Path) -> Option<Draft> {
    let mut cargo = Command::new("cargo");
    cargo.args(["metadata", "--no-deps", "--offline", "--format-version=1"]).current_dir(folder);
    let metadata: Value = serde_json::from_slice(&cargo.output().ok()?.stdout).ok()?;
    for package in metadata["packages"].as_array()? {
        let is_inside = Path::new(package["manifest_path"].as_str()?).starts_with(folder);
        let first_program = package["targets"].as_array()?.iter().find(|target| target["kind"][0] == "bin");
        if let Some(target) = first_program.filter(|_| is_inside) {
            let name = package["name"].as_str()?;
            let program = package["default_run"].as_str().or(target["name"].as_str())?;
            let builder =
                format!("cargo: {{package: {name}, bins: [{program}]}}    # with `static: true` it runs on any base");
            return Some(Draft { settings: vec![builder], ..Draft::new(root, folder, &format!("[{program}]")) });
        }
    }
    None
}

fn nix(root: &Path, folder: &Path) -> Option<Draft> {
    let builder = if folder.join("flake.nix").exists() {
        "nix: {flake: \".#default\"}"
    } else if folder.join("default.nix").exists() {
        "nix: {file: default.nix}"
    } else {
        return None;
    };
    let command = "'set -- bin/*; if [ -x \"$1\" ]; then exec \"$1\"; else ls -l; fi'    # name your program here";
    Some(Draft { settings: vec![builder.to_owned()], ..Draft::new(root, folder, command) })
}
