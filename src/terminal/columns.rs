//! Lays rows of text out as a table.

use console::{Term, measure_text_width};

use super::wrap::{width_of, wrap};

/// Pads each column but the last to its widest cell. The last wraps within the terminal that shows it.
pub(super) fn columns(rows: &[Vec<String>], terminal: &Term) -> String {
    const GAP: usize = 2;
    let mut widths = vec![0; rows.first().map_or(0, Vec::len)];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = (*width).max(measure_text_width(cell) + GAP);
        }
    }
    let terminal_width = width_of(terminal);
    let mut text = String::new();
    for row in rows {
        let Some((last, others)) = row.split_last() else { continue };
        let mut line = String::new();
        for (cell, width) in others.iter().zip(&widths) {
            line += cell;
            line += &" ".repeat(width - measure_text_width(cell));
        }
        line += &wrap(last, measure_text_width(&line), terminal_width);
        text += line.trim_end();
        text.push('\n');
    }
    text
}
