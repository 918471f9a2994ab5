//! What `init` has found, and its text as a workflow file. The text is written by hand, so that it can have comments.

use std::fs;
use std::path::{Path, PathBuf};

use podwright_spec::tidy_name;
use serde_json::json;

/// A workspace, and the job that runs it. `settings`, `image` and `command` are YAML, and may end in a comment.
pub(super) struct Draft {
    pub name: String,
    pub path: String,
    /// The workspace's other lines.
    pub settings: Vec<String>,
    pub framework: Option<&'static str>,
    pub image: String,
    pub command: String,
    /// What the user should check.
    pub doubts: Vec<String>,
}

impl Draft {
    /// `root` is the workflow's folder.
    pub(super) fn new(root: &Path, folder: &Path, command: &str) -> Self {
        Self {
            name: name_of(folder),
            path: relative(root, folder),
            settings: Vec::new(),
            framework: None,
            image: "debian:stable-slim".to_owned(),
            command: command.to_owned(),
            doubts: Vec::new(),
        }
    }
}

pub(super) fn workflow(name: &str, drafts: &[Draft]) -> String {
    let mut text = format!("version: 1\nname: {name}\n");
    text += &format!("# registry: ghcr.io/YOU/{name}    # needed for --backend kubernetes\n\nworkspaces:\n");
    for Draft { name, path, settings, .. } in drafts {
        text += &format!("  {name}:\n    path: {}\n", quoted(path));
        for setting in settings {
            text += &format!("    {setting}\n");
        }
    }
    text += "\njobs:\n";
    for Draft { name, framework, image, command, .. } in drafts {
        let framework = match framework {
            Some(framework) => format!("framework: {framework}"),
            None => "# framework: torch    # or tensorflow, jax, mpi".to_owned(),
        };
        text += &format!("  {name}:\n    {framework}\n    roles:\n      - name: worker\n        replicas: 1\n");
        text += &format!("        image: {image}\n        workspaces: [{name}]\n        command: {command}\n");
    }
    text
}

/// Text as a YAML value that means exactly that text.
pub(super) fn quoted(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/".contains(c)) && text != "null";
    if is_plain { text.to_owned() } else { json!(text.replace("${{", "$${{")).to_string() }
}

pub(super) fn list(items: &[impl AsRef<str>]) -> String {
    format!("[{}]", items.iter().map(|item| quoted(item.as_ref())).collect::<Vec<_>>().join(", "))
}

pub(super) fn name_of(folder: &Path) -> String {
    tidy_name(&folder.file_name().unwrap_or_default().to_string_lossy()).unwrap_or_else(|| "main".to_owned())
}

pub(super) fn relative(root: &Path, path: &Path) -> String {
    if path == root { ".".to_owned() } else { path.strip_prefix(root).unwrap_or(path).display().to_string() }
}

/// Sorted, so that the same folder always gives the same workflow.
pub(super) fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
