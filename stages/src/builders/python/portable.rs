//! Makes installed packages the same whichever machine installed them.

use std::fs;
use std::path::Path;

use super::package_name;

/// Removes all trace of this machine, and returns the names of the installed packages.
pub(super) fn make_portable(folder: &Path) -> std::io::Result<Vec<String>> {
    _ = fs::remove_file(folder.join(".lock"));
    for script in fs::read_dir(folder.join("bin")).into_iter().flatten() {
        let path = script?.path();
        let Ok(text) = fs::read_to_string(&path) else { continue };
        // For a long path, uv writes three lines that start Python through the shell.
        let header = if text.starts_with("#!/bin/sh\n'''exec'") {
            3
        } else {
            usize::from(text.lines().next().is_some_and(|line| line.starts_with("#!") && line.contains("python")))
        };
        if header > 0 {
            fs::write(
                &path,
                format!("#!/usr/bin/env python3\n{}", text.splitn(header + 1, '\n').nth(header).unwrap_or_default()),
            )?;
        }
    }
    let (mut installed, mut has_hooks) = (Vec::new(), false);
    for entry in fs::read_dir(folder)? {
        let (path, name) = entry.map(|entry| (entry.path(), entry.file_name().to_string_lossy().into_owned()))?;
        has_hooks |= name.ends_with(".pth");
        if name.ends_with(".dist-info") {
            installed.extend(name.split('-').next().map(package_name));
            let unhashed = |line: &str| match line.rsplitn(3, ',').last() {
                Some(file) if file.trim_start_matches("../").starts_with("bin/") => format!("{file},,\n"),
                _ => format!("{line}\n"),
            };
            fs::write(
                path.join("RECORD"),
                fs::read_to_string(path.join("RECORD"))?.lines().map(unhashed).collect::<String>(),
            )?;
        }
    }
    if has_hooks && !folder.join("sitecustomize.py").exists() {
        fs::write(folder.join("sitecustomize.py"), include_str!("sitecustomize.py"))?;
    }
    remove_bytecode(folder).map(|()| installed)
}

/// Some wheels hold `.pyc` files, which Python may take for fresh.
fn remove_bytecode(folder: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            if entry.file_name() == "__pycache__" {
                fs::remove_dir_all(entry.path())
            } else {
                remove_bytecode(&entry.path())
            }?;
        }
    }
    Ok(())
}
