//! Puts a time before each line of a log, and before each redraw of a progress bar.

use std::time::{Duration, UNIX_EPOCH};

use crate::rank::Millis;

#[derive(Default)]
pub(super) struct Stamper {
    last_byte: Option<u8>,
}

impl Stamper {
    pub(super) fn write(&mut self, time: Millis, text: &[u8], out: &mut Vec<u8>) {
        let stamp = format!("{} ", humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(time)));
        for piece in text.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            let begins_line = match self.last_byte {
                None | Some(b'\n') => piece != b"\r",
                Some(b'\r') => piece != b"\r" && piece != b"\n",
                Some(_) => false,
            };
            if begins_line {
                out.extend_from_slice(stamp.as_bytes());
            }
            out.extend_from_slice(piece);
            self.last_byte = piece.last().copied();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_and_redraw_gets_one_stamp_however_the_text_is_cut() {
        let text = b"one\r\n\n\r10%\r99%\nend";
        for size in 1..=text.len() {
            let mut stamper = Stamper::default();
            let mut out = Vec::new();
            for chunk in text.chunks(size) {
                stamper.write(1500, chunk, &mut out);
            }
            let out = String::from_utf8(out).unwrap().replace("1970-01-01T00:00:01.500Z", "T");
            assert_eq!(out, "T one\r\nT \n\rT 10%\rT 99%\nT end");
        }
    }
}
