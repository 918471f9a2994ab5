//! Follows a page of the manual as its reader would, so that the page itself is the test.
//!
//! | a block that opens with | is |
//! | --- | --- |
//! | `python file=NAME`, or another language | saved as that file |
//! | `diff file=NAME` | applied to that file |
//! | `console` | typed line by line after each `$`; the other lines must be among those that the command prints |
//!
//! A `console` block that ends in a line of `…` leaves its command running, and one that begins so returns to it.
//! A command must succeed, unless the page shows a line of `error:` or `^C` for it.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};
use regex::Regex;

use super::{PROGRAM, Project, REPOSITORY, Running};

const ELLIPSIS: &str = "…";

/// What differs from one run to the next: a run's key, a duration, and a loss with four decimals.
const VARYING: [&str; 3] = [r"\b[0-9a-f]{8}\b", r"\b[0-9][0-9.m]*s\b", r"\b[0-9]+\.[0-9]{4}\b"];

pub struct Page {
    text: String,
    /// The folder of the `podwright` that the commands find.
    programs: PathBuf,
}

pub struct CodeBlock {
    /// The words after the opening fence.
    pub info: String,
    pub text: String,
}

struct Terminal {
    running: Running,
    expected_code: i32,
}

impl Page {
    /// `path` is relative to the repository.
    pub fn read(path: &str) -> Self {
        let text = fs::read_to_string(Path::new(REPOSITORY).join(path)).unwrap();
        Self { text, programs: Path::new(PROGRAM).parent().unwrap().to_owned() }
    }

    /// Puts something of the test's own, such as a base or a registry, in place of what the page names.
    #[track_caller]
    pub fn with(mut self, shown: &str, own: &str) -> Self {
        assert!(self.text.contains(shown), "the page does not have {shown:?}");
        self.text = self.text.replace(shown, own);
        self
    }

    /// Only the part before this heading.
    #[track_caller]
    pub fn before(mut self, heading: &str) -> Self {
        self.text.truncate(self.text.find(heading).expect("the page has this heading"));
        self
    }

    /// Uses the `podwright` in this folder, in place of the one that Cargo built.
    pub fn installed_in(self, programs: PathBuf) -> Self {
        Self { programs, ..self }
    }

    /// Works in `folder` of the project.
    pub fn follow(&self, project: &Project, folder: &str) {
        fs::create_dir_all(project.path(folder)).unwrap();
        let mut left_running = None;
        let mut commands = 0;
        for block in code_blocks(&self.text) {
            match block.info.split_once(" file=") {
                Some(("diff", name)) => apply_diff(project, &format!("{folder}/{name}"), &block.text),
                Some((_, name)) => _ = project.write(format!("{folder}/{name}"), &block.text),
                None if block.info == "console" => {
                    commands += self.follow_console(project, folder, &block.text, &mut left_running);
                }
                None => {}
            }
        }
        assert!(commands > 0, "the page has no command");
        assert!(left_running.is_none(), "the page leaves a command running");
    }

    /// Returns the number of commands.
    fn follow_console(&self, project: &Project, folder: &str, block: &str, left_running: &mut Option<Terminal>) -> u32 {
        let mut current = if block.starts_with(ELLIPSIS) { left_running.take() } else { None };
        let mut commands = 0;
        for line in block.lines().filter(|line| !line.is_empty() && *line != ELLIPSIS) {
            if let Some(command) = line.strip_prefix("$ ") {
                if let Some(previous) = current.take() {
                    previous.finish();
                }
                current = Some(self.start(project, folder, command));
                commands += 1;
            } else {
                current.as_mut().expect("output follows a command").expect(line);
            }
        }
        let last = current.expect("the block has a command");
        if block.trim_end().ends_with(&format!("\n{ELLIPSIS}")) {
            *left_running = Some(last);
        } else {
            last.finish();
        }
        commands
    }

    fn start(&self, project: &Project, folder: &str, command: &str) -> Terminal {
        println!("$ {command}");
        let mut bash = project.tool("bash");
        bash.args(["-c", command]).current_dir(project.path(folder));
        bash.env("PATH", format!("{}:{}", self.programs.display(), project.env["PATH"]));
        Terminal { running: Running::start(&mut bash), expected_code: 0 }
    }
}

impl Terminal {
    fn expect(&mut self, shown: &str) {
        if shown == "^C" {
            self.running.signal("INT");
            self.expected_code = 130;
            return;
        }
        if shown.starts_with("error:") {
            self.expected_code = 1;
        }
        let pattern = line_pattern(shown);
        self.running.wait_until(shown, |printed| pattern.is_match(printed));
    }

    fn finish(mut self) {
        let output = self.running.finish().exits(self.expected_code);
        println!("{}{}", output.stdout, output.stderr);
    }
}

/// Matches a whole line, with any amount of space between its words, and any text for `…`.
fn line_pattern(shown: &str) -> Regex {
    let varying = VARYING.join("|");
    let splitter = Regex::new(&varying).unwrap();
    let mut words = Vec::new();
    for word in shown.split_whitespace() {
        let fixed: Vec<String> = splitter.split(word).map(regex::escape).collect();
        words.push(fixed.join(&format!("(?:{varying})")).replace(ELLIPSIS, ".*"));
    }
    Regex::new(&format!("(?m)^ *{} *$", words.join(" +"))).unwrap()
}

/// Each hunk, up to a line of `@@`, must be found in the file.
fn apply_diff(project: &Project, file: &str, diff: &str) {
    for hunk in diff.split("@@\n") {
        let (mut old, mut new) = (String::new(), String::new());
        for line in hunk.lines() {
            let text = format!("{}\n", line.get(1..).unwrap_or_default());
            if !line.starts_with('+') {
                old += &text;
            }
            if !line.starts_with('-') {
                new += &text;
            }
        }
        project.replace(file, &old, &new);
    }
}

pub fn code_blocks(markdown: &str) -> Vec<CodeBlock> {
    let mut blocks = Vec::new();
    let mut open = None;
    for event in Parser::new(markdown) {
        match (event, &mut open) {
            (Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(info))), _) => {
                open = Some(CodeBlock { info: info.to_string(), text: String::new() });
            }
            (Event::Text(text), Some(block)) => block.text += &text,
            (Event::End(TagEnd::CodeBlock), _) => blocks.extend(open.take()),
            _ => {}
        }
    }
    blocks
}
