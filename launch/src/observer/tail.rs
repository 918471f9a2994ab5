//! Holds the last lines of a log until its end is reached. A progress bar's redraw counts as a line.

use std::collections::VecDeque;

pub(super) struct Tail {
    pub limit: usize,
    lines: VecDeque<Vec<u8>>,
}

impl Tail {
    pub(super) fn new(limit: usize) -> Self {
        Self { limit, lines: VecDeque::new() }
    }

    /// Takes whole lines.
    pub(super) fn add(&mut self, text: &[u8]) {
        for piece in text.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            match self.lines.back_mut() {
                _ if piece == b"\r" => {}
                Some(last) if piece == b"\n" && last.ends_with(b"\r") => last.push(b'\n'),
                _ => self.lines.push_back(piece.to_vec()),
            }
            if self.lines.len() > self.limit {
                self.lines.pop_front();
            }
        }
    }

    pub(super) fn is_full(&self) -> bool {
        self.lines.len() == self.limit
    }

    pub(super) fn into_text(self) -> Vec<u8> {
        self.lines.into_iter().flatten().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_last_lines_as_the_terminal_counts_them() {
        let last = |limit| {
            let mut tail = Tail::new(limit);
            tail.add(b"one\r\n\n\r10%\r99%\r\n");
            String::from_utf8(tail.into_text()).unwrap()
        };
        assert_eq!(
            [0, 1, 2, 3, 9].map(last),
            ["", "99%\r\n", "10%\r99%\r\n", "\n10%\r99%\r\n", "one\r\n\n10%\r99%\r\n"]
        );
    }
}
