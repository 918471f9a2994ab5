//! Prefixes a rank's lines. Off a terminal the bytes stay as they are; on one, nothing but colours may act on it.

use console::{Color, Style};

const CLEAR_LINE: &[u8] = b"\x1b[2K";
const RESET: &str = "\x1b[0m";

pub(super) fn coloured(prefix: &str, rank: usize, to_stderr: bool) -> String {
    let colours = [Color::Cyan, Color::Green, Color::Magenta, Color::Blue, Color::Yellow];
    let style = Style::new().fg(colours[rank % colours.len()]);
    if to_stderr { style.for_stderr() } else { style }.apply_to(prefix).to_string()
}

/// A progress bar's `\r` redraws its line on a terminal, and ends a line elsewhere.
pub(super) fn format(prefix: &str, lines: &[u8], is_terminal: bool) -> Vec<u8> {
    let mut out = Vec::with_capacity(lines.len() * 2);
    for line in lines.split_inclusive(|byte| *byte == b'\n') {
        let (text, ends_line) = line.strip_suffix(b"\n").map_or((line, false), |text| (text, true));
        let mut draws: Vec<&[u8]> = text.split(|byte| *byte == b'\r').filter(|draw| !draw.is_empty()).collect();
        if draws.is_empty() && ends_line {
            draws.push(b"");
        }
        for (position, draw) in draws.iter().enumerate() {
            out.extend_from_slice(if is_terminal { CLEAR_LINE } else { b"" });
            out.extend_from_slice(prefix.as_bytes());
            out.push(b' ');
            if is_terminal {
                out.extend_from_slice(only_colours(&String::from_utf8_lossy(draw)).as_bytes());
            } else {
                out.extend_from_slice(draw);
            }
            let is_last_draw = ends_line && position + 1 == draws.len();
            out.push(if is_terminal && !is_last_draw { b'\r' } else { b'\n' });
        }
    }
    out
}

fn only_colours(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for (piece, is_code) in console::AnsiCodeIterator::new(text) {
        if !is_code {
            let harmless = |c: char| if c.is_control() && c != '\t' { char::REPLACEMENT_CHARACTER } else { c };
            out.extend(piece.chars().map(harmless));
        } else if piece.starts_with("\x1b[") && piece.ends_with('m') && console::colors_enabled() {
            out.push_str(piece);
        }
    }
    if out.contains('\x1b') { out + RESET } else { out }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_and_redraw_has_the_prefix() {
        assert_eq!(
            format("[a]", b"one\r\n\n\r10%\r99%\n\xff\n", false),
            b"[a] one\n[a] \n[a] 10%\n[a] 99%\n[a] \xff\n"
        );
        assert_eq!(format("[a]", b"10%\r99%\n", true), b"\x1b[2K[a] 10%\r\x1b[2K[a] 99%\n");
    }

    #[test]
    fn nothing_a_rank_writes_can_move_the_cursor() {
        let shown = String::from_utf8(format("[a]", b"x\x1b[2J\x1b[3A\x07\x0e\xffy\n", true)).unwrap();
        assert_eq!(shown, "\x1b[2K[a] x\u{fffd}\u{fffd}\u{fffd}y\n");
    }
}
