//! Docker's ignore rules. Unlike git's, every pattern starts at the top, and `!` can bring back a file of an ignored folder.

use std::path::{Component, Path};

use glob::{MatchOptions, Pattern, PatternError};

const OPTIONS: MatchOptions =
    MatchOptions { case_sensitive: true, require_literal_separator: true, require_literal_leading_dot: false };

/// A pattern for paths below the context, as in `.dockerignore` and in `COPY`.
pub(super) struct PathPattern {
    /// One for each name in the path. With none, it stands for the whole context.
    parts: Vec<Part>,
}

enum Part {
    Name(Pattern),
    /// `**`: any number of folders.
    AnyFolders,
}

impl PathPattern {
    pub(super) fn everything() -> Self {
        Self { parts: Vec::new() }
    }

    pub(super) fn parse(text: &str) -> Result<Self, PatternError> {
        let mut parts = Vec::new();
        for component in Path::new(text).components() {
            match component {
                Component::Normal(name) => {
                    let name = name.to_string_lossy();
                    // `**.pyc` reaches into folders as `**/*.pyc` does.
                    if name.starts_with("**") {
                        parts.push(Part::AnyFolders);
                    }
                    if name != "**" {
                        parts.push(Part::Name(Pattern::new(&in_glob_syntax(&name))?));
                    }
                }
                Component::ParentDir => _ = parts.pop(),
                _ => {}
            }
        }
        // `folder/**` means all that the folder holds, and not the folder.
        if matches!(parts.last(), Some(Part::AnyFolders)) {
            parts.push(Part::Name(Pattern::new("*")?));
        }
        Ok(Self { parts })
    }

    /// Whether it matches this path or a folder above it.
    pub(super) fn covers(&self, path: &Path) -> bool {
        self.follow(path).is_matched
    }

    /// Whether it could match something inside this folder.
    pub(super) fn reaches_into(&self, folder: &Path) -> bool {
        let progress = self.follow(folder);
        progress.is_matched || progress.can_go_on
    }

    /// Matches name by name. `**` makes several positions in the pattern possible at once.
    fn follow(&self, path: &Path) -> Progress {
        let end = self.parts.len();
        let mut is_possible = vec![false; end + 1];
        is_possible[0] = true;
        for name in path {
            if is_possible[end] {
                break;
            }
            let mut next = vec![false; end + 1];
            for (position, part) in self.parts.iter().enumerate() {
                match part {
                    _ if !is_possible[position] => {}
                    Part::AnyFolders => {
                        next[position] = true;
                        is_possible[position + 1] = true;
                    }
                    Part::Name(pattern) => next[position + 1] |= pattern.matches_with(&name.to_string_lossy(), OPTIONS),
                }
            }
            is_possible = next;
        }
        Progress { is_matched: is_possible[end], can_go_on: is_possible[..end].contains(&true) }
    }
}

struct Progress {
    is_matched: bool,
    can_go_on: bool,
}

/// Go writes `[^a]` and `\*`, where the glob crate writes `[!a]` and `[*]`.
fn in_glob_syntax(name: &str) -> String {
    let mut result = String::new();
    let mut input = name.chars().peekable();
    while let Some(c) = input.next() {
        match c {
            '\\' => result += &Pattern::escape(&input.next().unwrap_or('\\').to_string()),
            '[' if input.next_if_eq(&'^').is_some() => result += "[!",
            '*' if input.peek() == Some(&'*') => {}
            _ => result.push(c),
        }
    }
    result
}

struct Rule {
    pattern: PathPattern,
    /// The line begins with `!`.
    is_exception: bool,
}

#[derive(Default)]
pub(super) struct IgnoreRules(Vec<Rule>);

impl IgnoreRules {
    /// An error holds the line's number and the problem.
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let mut rules = Vec::new();
        for (index, line) in text.lines().enumerate() {
            if line.starts_with('#') {
                continue;
            }
            let (text, is_exception) = match line.trim().strip_prefix('!') {
                Some(rest) => (rest.trim(), true),
                None => (line.trim(), false),
            };
            let pattern = PathPattern::parse(text).map_err(|error| format!("{}: {}", index + 1, error.msg))?;
            // Docker takes neither an empty line nor `.` for the whole context.
            if !pattern.parts.is_empty() {
                rules.push(Rule { pattern, is_exception });
            }
        }
        Ok(Self(rules))
    }

    /// The last rule that covers the path decides.
    pub(super) fn ignores(&self, path: &Path) -> bool {
        self.0.iter().rfind(|rule| rule.pattern.covers(path)).is_some_and(|rule| !rule.is_exception)
    }

    pub(super) fn has_exception_inside(&self, folder: &Path) -> bool {
        self.0.iter().any(|rule| rule.is_exception && rule.pattern.reaches_into(folder))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rules_mean_what_they_do_to_docker() {
        let text = "# comment\r\n\r\n*.md\r\n!README.md\r\n /data/ \r\n!data/keep\r\n**/tmp\r\n**.pyc\r\nlogs/**\r\nv[^1]\r\na\\*\r\n.\r\n";
        let rules = IgnoreRules::parse(text).unwrap();
        for path in ["a.md", "data", "data/big/file", "tmp", "a/b/tmp/c", "x.pyc", "a/x.pyc", "logs/a", "v2", "a*"] {
            assert!(rules.ignores(Path::new(path)), "{path}");
        }
        for path in ["docs/a.md", "README.md", "data/keep/file", "src/data", "tmpx", "logs", "v1", "ab", "# comment"] {
            assert!(!rules.ignores(Path::new(path)), "{path}");
        }
        assert!(rules.has_exception_inside(Path::new("data")) && !rules.has_exception_inside(Path::new("data/big")));
    }

    #[test]
    fn a_broken_pattern_is_named_by_its_line() {
        assert!(IgnoreRules::parse("fine\n[open\n").err().unwrap().starts_with("2: "));
    }
}
