//! The patterns in force in one folder. Only files inside the snapshot have a say, so every checkout sees the same.

use std::fs;
use std::path::Path;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::failure::{At, Failure};

/// In one folder, the later wins.
pub(super) const IGNORE_FILES: [&str; 2] = [".gitignore", ".podwrightignore"];

pub(super) struct Patterns<'a> {
    own: Gitignore,
    outer: Option<&'a Patterns<'a>>,
}

impl<'a> Patterns<'a> {
    pub(super) fn from_list(root: &Path, patterns: &[String]) -> Result<Self, Failure> {
        let mut builder = GitignoreBuilder::new(root);
        for pattern in patterns {
            // Git gives `./notebooks` no meaning, but whoever writes it means the top-level one.
            let pattern = pattern.strip_prefix("./").map_or_else(|| pattern.clone(), |rest| format!("/{rest}"));
            builder.add_line(None, &pattern).map_err(|error| bad_pattern("`exclude`", &error))?;
        }
        Ok(Self { own: builder.build().map_err(|error| bad_pattern("`exclude`", &error))?, outer: None })
    }

    pub(super) fn from_files(folder: &Path, names: &[&str], outer: Option<&'a Self>) -> Result<Self, Failure> {
        let mut builder = GitignoreBuilder::new(folder);
        for path in names.iter().map(|name| folder.join(name)).filter(|path| path.is_file()) {
            let bytes = fs::read(&path).at("read", &path)?;
            let encoding = match bytes[..] {
                [0, ..] => encoding_rs::UTF_16BE,
                [_, 0, ..] => encoding_rs::UTF_16LE,
                _ => encoding_rs::UTF_8,
            };
            let text = encoding.decode(&bytes).0.replace("\r\n", "\n");
            for (line, number) in text.split(['\n', '\r']).zip(1..).filter(|(line, _)| !line.starts_with('#')) {
                let place = format!("{}, line {number}", path.display());
                // Dropping the line would ship what it was meant to hold back.
                if line.contains([char::REPLACEMENT_CHARACTER, '\0']) {
                    return Err(Failure::misuse(format!("{place} is not valid text"), "save the file as UTF-8"));
                }
                builder.add_line(None, line).map_err(|error| bad_pattern(&place, &error))?;
            }
        }
        Ok(Self { own: builder.build().map_err(|error| bad_pattern(&folder.display().to_string(), &error))?, outer })
    }

    /// `None` if no pattern speaks of the path.
    pub(super) fn ignores(&self, path: &Path, is_folder: bool) -> Option<bool> {
        let matched = self.own.matched(path, is_folder);
        if matched.is_none() { self.outer?.ignores(path, is_folder) } else { Some(matched.is_ignore()) }
    }
}

fn bad_pattern(place: &str, error: &ignore::Error) -> Failure {
    Failure::misuse(format!("{place}: {error}"), "put `\\` before a character that is meant as itself")
}
