//! Errors as people read them: the cause, the place, then the remedy.

use codespan_reporting::diagnostic::{Diagnostic, Label};
use codespan_reporting::files::SimpleFile;
use codespan_reporting::term::{self, Config};
use console::{Term, measure_text_width, style};
use podwright_engine::Failure;
use podwright_spec::{Problem, Problems};

use super::printable;
use super::wrap::{width_of, wrap};

/// A longer line is not worth showing: its number says enough.
const LONGEST_SHOWN: usize = 400;

fn message(is_error: bool, text: &str, place: &str, hint: Option<&str>) -> String {
    let heading = if is_error { style("error:").red() } else { style("warning:").yellow() };
    let hint = hint.map(|hint| format!("{} {}\n", style("hint:").cyan().bold().for_stderr(), printable(hint)));
    let (heading, text) = (heading.bold().for_stderr().to_string(), printable(text));
    // What follows the first line is a program's own output, and a hint may hold a command to copy.
    let (first, rest) = text.split_at(text.find('\n').unwrap_or(text.len()));
    let first = wrap(first, measure_text_width(&heading) + 1, width_of(&Term::stderr()));
    format!("{heading} {first}{rest}\n{place}{}", hint.unwrap_or_default())
}

pub(super) fn warning(text: &str) -> String {
    message(false, text, "", None)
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
