//! Patterns in gitignore syntax, from a setting or from a folder's ignore files.

use std::fs;
use std::path::Path;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::failure::{At, Failure};

pub(super) struct Patterns<'a> {
    own: Gitignore,
    /// The patterns of the folders above, which apply where these match nothing.
    outer: Option<&'a Patterns<'a>>,
}

impl<'a> Patterns<'a> {
    /// Matches relative paths. `key` names the setting in errors.
    pub(super) fn from_setting(key: &str, patterns: &[String]) -> Result<Self, Failure> {
        let place = format!("`{key}`");
        let mut builder = GitignoreBuilder::new(".");
        for pattern in patterns {
            builder.add_line(None, &normalize(pattern)).map_err(|error| bad_pattern(&place, &error))?;
        }
        Ok(Self { own: builder.build().map_err(|error| bad_pattern(&place, &error))?, outer: None })
    }

    /// Matches absolute paths.
    pub(super) fn from_files(folder: &Path, names: &[&str], outer: Option<&'a Self>) -> Result<Self, Failure> {
        let mut builder = GitignoreBuilder::new(folder);
        for path in names.iter().map(|name| folder.join(name)).filter(|path| path.is_file()) {
            let text = decode(&fs::read(&path).at("read", &path)?);
            for (index, line) in text.split(['\n', '\r']).enumerate() {
                if line.starts_with('#') {
                    continue;
                }
                let place = format!("{}, line {}", path.display(), index + 1);
                // Dropping the line would ship what it was meant to hold back.
                if line.contains([char::REPLACEMENT_CHARACTER, '\0']) {
                    return Err(Failure::misuse(format!("{place} is not valid text"), "save the file as UTF-8"));
                }
                builder.add_line(None, &normalize(line)).map_err(|error| bad_pattern(&place, &error))?;
            }
        }
        let own = builder.build().map_err(|error| bad_pattern(&folder.display().to_string(), &error))?;
        Ok(Self { own, outer })
    }

    /// `Some(false)` if the last matching pattern is negated, and `None` if no pattern matches.
    pub(super) fn matches(&self, path: &Path, is_folder: bool) -> Option<bool> {
        let matched = self.own.matched(path, is_folder);
        if matched.is_none() { self.outer?.matches(path, is_folder) } else { Some(matched.is_ignore()) }
    }
}

/// Reads UTF-8, or the UTF-16 that PowerShell writes.
fn decode(bytes: &[u8]) -> String {
    let encoding = match bytes {
        [0, ..] => encoding_rs::UTF_16BE,
        [_, 0, ..] => encoding_rs::UTF_16LE,
        _ => encoding_rs::UTF_8,
    };
    encoding.decode(bytes).0.replace("\r\n", "\n")
}

/// Rewrites a line so that the `ignore` crate reads it as its author meant it.
fn normalize(line: &str) -> String {
    let (negation, mut line) = match line.strip_prefix('!') {
        Some(rest) => ("!", rest),
        None => ("", line),
    };
    // Git gives `./notebooks` no meaning, but whoever writes it means the top-level one.
    if line.starts_with("./") {
        line = &line[1..];
    }
    // A trailing tab cannot be seen, so it is a mistake.
    if line.trim_end_matches(' ').ends_with('\t') {
        line = line.trim_end();
    }
    // To git, braces are plain characters; the crate would read them as alternatives.
    let mut normalized = negation.to_owned();
    let mut is_escaped = false;
    let mut is_in_brackets = false;
    for character in line.chars() {
        match character {
            _ if is_escaped => {}
            '[' | ']' => is_in_brackets = character == '[',
            '{' | '}' if !is_in_brackets => normalized.push('\\'),
            _ => {}
        }
        is_escaped = character == '\\' && !is_escaped;
        normalized.push(character);
    }
    normalized
}

/// False only if the pattern cannot match anything inside `folder`, which then need not be listed.
pub(super) fn can_match_below(pattern: &str, folder: &Path) -> bool {
    if pattern.starts_with('!') {
        return false;
    }
    let pattern = pattern.trim_end().trim_end_matches('/');
    // A bare name matches at any depth.
    if !pattern.contains('/') {
        return true;
    }
    let mut parts = pattern.split('/').filter(|part| !matches!(*part, "" | "."));
    for name in folder {
        match parts.next() {
            None => return false,
            Some("**") => return true,
            Some(part) if name == part || part.contains(['*', '?', '[', '\\']) => {}
            Some(_) => return false,
        }
    }
    parts.next().is_some()
}

fn bad_pattern(place: &str, error: &ignore::Error) -> Failure {
    Failure::misuse(format!("{place}: {error}"), "put `\\` before a character that is meant as itself")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_folders_that_a_pattern_can_reach_are_searched() {
        for (pattern, folder, expected) in [
            ("*.so", "a/b", true),
            ("gen/", "a", true),
            ("data/vocab.txt", "data", true),
            ("./data/vocab.txt", "data", true),
            ("data/vocab.txt", "data/raw", false),
            ("data/vocab.txt", ".venv", false),
            ("/gen/", "a", false),
            ("src/*/gen", "src/model", true),
            ("src/**/*.so", "src/a/b/c", true),
            ("src/**/*.so", "wandb", false),
            ("!data/raw", "data", false),
        ] {
            assert_eq!(can_match_below(pattern, Path::new(folder)), expected, "{pattern} below {folder}");
        }
    }
}
