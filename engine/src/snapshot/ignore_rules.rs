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
            builder.add_line(None, &as_meant(pattern)).map_err(|error| bad_pattern("`exclude`", &error))?;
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
                builder.add_line(None, &as_meant(line)).map_err(|error| bad_pattern(&place, &error))?;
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

/// The line in the matcher's dialect, where braces would list alternatives; to git they are plain characters.
fn as_meant(line: &str) -> String {
    let (negation, line) = line.split_at(usize::from(line.starts_with('!')));
    // Git gives `./notebooks` no meaning, but whoever writes it means the top-level one.
    let line = if line.starts_with("./") { &line[1..] } else { line };
    // Nor does anyone mean a tab that cannot be seen.
    let line = if line.trim_end_matches(' ').ends_with('\t') { line.trim_end() } else { line };
    let (mut meant, mut is_escaped, mut is_in_class) = (negation.to_owned(), false, false);
    for character in line.chars() {
        match character {
            _ if is_escaped => {}
            '[' | ']' => is_in_class = character == '[',
            '{' | '}' if !is_in_class => meant.push('\\'),
            _ => {}
        }
        is_escaped = character == '\\' && !is_escaped;
        meant.push(character);
    }
    meant
}

fn bad_pattern(place: &str, error: &ignore::Error) -> Failure {
    Failure::misuse(format!("{place}: {error}"), "put `\\` before a character that is meant as itself")
}
