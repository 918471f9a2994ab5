//! Hands on text that is at hand: a saved copy, a part on the volume, or the end of a pod's log. Such texts may overlap.

use super::cursor::{Cursor, NOTE, Piece, time_of_line};
use super::excerpt::to_millis;
use crate::observer::LineBuffer;

pub(super) fn add_pieces(pieces: &[Piece], lines: &mut LineBuffer) {
    for piece in pieces {
        lines.add(Some(to_millis(piece.time)), piece.text);
    }
}

/// Leaves out what the cursor has passed, and the notes of gaps there.
pub(super) async fn replay(text: &[u8], cursor: &mut Cursor, lines: &mut LineBuffer) {
    let covered_until = cursor.latest();
    cursor.resume();
    let mut notes = Vec::new();
    for line in text.split_inclusive(|byte| *byte == b'\n') {
        if let Some(note) = line.strip_prefix(NOTE.as_bytes()) {
            notes.push(note);
        } else if !notes.is_empty() {
            if time_of_line(line) > covered_until {
                warn(&notes, lines);
            }
            notes.clear();
        }
    }
    warn(&notes, lines);
    for chunk in text.chunks(1 << 16) {
        add_pieces(&cursor.feed(chunk), lines);
        lines.pass_on().await;
    }
}

fn warn(notes: &[&[u8]], lines: &mut LineBuffer) {
    for note in notes {
        lines.warn(String::from_utf8_lossy(note).trim_end());
    }
}
