//! Makes installed packages the same whichever machine installed them.

use std::fs;
use std::io;
use std::path::Path;

/// For a long path to Python, uv writes three lines that start it through the shell.
const SHELL_HEADER: &str = "#!/bin/sh\n'''exec'";

pub(super) fn make_portable(folder: &Path) -> io::Result<()> {
    _ = fs::remove_file(folder.join(".lock"));
    for script in fs::read_dir(folder.join("bin")).into_iter().flatten() {
        start_with_python3(&script?.path())?;
    }
    let mut has_packages = false;
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "dist-info") {
            has_packages = true;
            drop_script_hashes(&path.join("RECORD"))?;
        }
    }
    if has_packages && !folder.join("sitecustomize.py").exists() {
        fs::write(folder.join("sitecustomize.py"), include_str!("sitecustomize.py"))?;
    }
    remove_bytecode(folder)
}

/// uv names the Python that it ran with, which the image lacks.
fn start_with_python3(script: &Path) -> io::Result<()> {
    let Ok(text) = fs::read_to_string(script) else { return Ok(()) };
    let first_line = text.lines().next().unwrap_or_default();
    let header_lines = if text.starts_with(SHELL_HEADER) {
        3
    } else if first_line.starts_with("#!") && first_line.contains("python") {
        1
    } else {
        return Ok(());
    };
    let body = text.splitn(header_lines + 1, '\n').nth(header_lines).unwrap_or_default();
    fs::write(script, format!("#!/usr/bin/env python3\n{body}"))
}

/// The scripts' hashes are those of their first headers.
fn drop_script_hashes(record: &Path) -> io::Result<()> {
    let mut text = String::new();
    for line in fs::read_to_string(record)?.lines() {
        // A line is `PATH,HASH,SIZE`.
        let file = line.rsplitn(3, ',').last().unwrap_or_default();
        if file.trim_start_matches("../").starts_with("bin/") {
            text += &format!("{file},,\n");
        } else {
            text += &format!("{line}\n");
        }
    }
    fs::write(record, text)
}

/// Some wheels hold `.pyc` files, which Python may take for fresh.
fn remove_bytecode(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if !entry.file_type()?.is_dir() {
            continue;
        }
        if entry.file_name() == "__pycache__" {
            fs::remove_dir_all(entry.path())?;
        } else {
            remove_bytecode(&entry.path())?;
        }
    }
    Ok(())
}
