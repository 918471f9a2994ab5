//! Breaks long lines between words, where a terminal would break them anywhere. Off a terminal nothing is broken.

use console::{Term, measure_text_width};

/// A narrower strip of text is harder to read than a line that runs over.
const NARROWEST: usize = 20;

pub(super) fn width_of(terminal: &Term) -> Option<usize> {
    terminal.size_checked().map(|(_, columns)| columns.into())
}

/// `text` begins at column `indent`, and so do its further lines. A word is never split.
pub(super) fn wrap(text: &str, indent: usize, width: Option<usize>) -> String {
    let Some(room) = width.map(|width| width.saturating_sub(indent + 1)).filter(|room| *room >= NARROWEST) else {
        return text.to_owned();
    };
    let mut lines: Vec<String> = Vec::new();
    for word in text.split(' ') {
        match lines.last_mut().filter(|line| measure_text_width(line) + 1 + measure_text_width(word) <= room) {
            Some(line) => line.extend([" ", word]),
            None => lines.push(word.to_owned()),
        }
    }
    lines.join(&format!("\n{:indent$}", ""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_break_between_words_and_only_on_a_terminal() {
        let text = "the registry does not have this image";
        assert_eq!(wrap(text, 4, Some(26)), "the registry does not\n    have this image");
        assert_eq!([wrap(text, 4, None), wrap(text, 70, Some(80))], [text; 2]);
    }
}
