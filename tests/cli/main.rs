//! The command line as a person or a CI system meets it.

#[path = "../harness/mod.rs"]
mod harness;

mod ci;
mod docs;
mod errors;
mod import;
mod init;
mod install;
mod output;
mod reference;
mod settings;
mod signals;

use harness::Project;

/// A project whose one rank, `j/x-0`, runs this shell script beside the file `code/note`.
fn running(script: &str) -> Project {
    let role = serde_json::json!({"name": "x", "image": "scratch", "workspaces": ["code"], "command": script});
    let head = "version: 1\nname: w\nparams: {word: file}\nworkspaces: {code: {path: code}}\n";
    let project = Project::new(&format!("{head}jobs:\n  j:\n    roles: [{role}]\n"));
    project.write("code/note", "one\n");
    project
}
