//! Errors as people read them: the cause, the place, then the remedy.

use codespan_reporting::diagnostic::{Diagnostic, Label};
use codespan_reporting::files::SimpleFile;
use codespan_reporting::term::{self, Config};
use console::style;
use podwright_engine::Failure;
use podwright_spec::{Problem, Problems};

use super::printable;

/// A longer line is not worth showing: its number says enough.
const LONGEST_SHOWN: usize = 400;

fn message(is_error: bool, text: &str, place: &str, hint: Option<&str>) -> String {
    let heading = if is_error { style("error:").red() } else { style("warning:").yellow() };
    let hint = hint.map(|hint| format!("{} {}\n", style("hint:").cyan().bold().for_stderr(), printable(hint)));
    format!("{} {}\n{place}{}", heading.bold().for_stderr(), printable(text), hint.unwrap_or_default())
}

pub(super) fn failure(failure: &Failure) -> String {
    message(true, &failure.message, "", failure.hint.as_deref())
}

pub(super) fn problems(problems: &Problems, are_errors: bool) -> String {
    let show = |problem: &Problem| {
        message(are_errors, &problem.message, &place(problems, problem).unwrap_or_default(), Some(&problem.hint))
    };
    problems.list.iter().map(show).collect::<Vec<_>>().join("\n")
}

fn place(problems: &Problems, problem: &Problem) -> Option<String> {
    let (text, span) = (&*problems.source.text, problem.span?);
    let start = text.floor_char_boundary(span.start);
    let line_end = text[start..].find('\n').map_or(text.len(), |length| start + length);
    let is_long = line_end - text[..start].rfind('\n').unwrap_or(0) > LONGEST_SHOWN;
    let file = SimpleFile::new(problems.source.path.display().to_string(), text);
    let label = Label::primary((), start..text.floor_char_boundary(span.end).clamp(start, line_end));
    let drawn = term::emit_into_string(&Config::default(), &file, &Diagnostic::error().with_label(label)).ok()?;
    // The first line is an empty heading, and the third an empty margin.
    let lines = drawn.lines().enumerate().filter(|(row, line)| *row == 1 || (*row > 2 && !is_long && !line.is_empty()));
    Some(lines.map(|(_, line)| printable(line) + "\n").collect())
}
