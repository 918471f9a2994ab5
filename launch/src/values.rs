//! Reads the `name=value` lines that rank 0 leaves in `$PODWRIGHT_VALUES`. They are taken whole or not at all.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use podwright_spec::is_value_name;

pub type Values = BTreeMap<String, String>;

pub(crate) const VALUES_VARIABLE: &str = "PODWRIGHT_VALUES";
/// The file's place in a container.
pub(crate) const VALUES_MOUNT: &str = "/podwright/values";
/// All that a kubelet reads of a termination message.
pub(crate) const MOST_VALUES_BYTES: usize = 4096;

/// What is wrong with the file, as the end of a sentence about its rank.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct InvalidValues(pub String);

pub(crate) fn read_values(path: &Path) -> Result<Values, InvalidValues> {
    let mut bytes = Vec::new();
    let read = match path.metadata() {
        // An earlier release started this rank, or the rank has removed the file.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
        Ok(metadata) if !metadata.is_file() => Err(io::Error::other("it is not a plain file")),
        _ => File::open(path).and_then(|file| file.take(MOST_VALUES_BYTES as u64 + 1).read_to_end(&mut bytes)),
    };
    read.map_err(|error| InvalidValues(format!("the file cannot be read: {error}")))?;
    parse_values(&bytes)
}

pub(crate) fn parse_values(bytes: &[u8]) -> Result<Values, InvalidValues> {
    let text = String::from_utf8_lossy(bytes);
    if bytes.len() > MOST_VALUES_BYTES {
        let start = &text[..text.floor_char_boundary(MOST_VALUES_BYTES)];
        let last_line = start.lines().last().unwrap_or_default();
        let place = last_line.split_once('=').map_or_else(String::new, |(name, _)| format!(", at {:?}", excerpt(name)));
        return Err(InvalidValues(format!("the file exceeds the limit of 4 KiB{place}")));
    }
    let mut values = Values::new();
    for (line, number) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
        let line = line.trim_start_matches('\u{feff}').trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let fault = |what: String| Err(InvalidValues(format!("line {number} {what}")));
        // Kubernetes has replaced bytes that are not UTF-8 by the time they arrive, so no backend takes the replacement.
        if line.contains(['\0', char::REPLACEMENT_CHARACTER]) {
            return fault(format!("is not UTF-8 text: {:?}", excerpt(line)));
        }
        let Some((typed_name, value)) = line.split_once('=') else {
            return fault(format!("has no `=`: {:?}", excerpt(line)));
        };
        let name = typed_name.trim_end();
        if !is_value_name(name) {
            return fault(format!("has the name {:?}; use letters, digits and any of _ - . / @", excerpt(name)));
        }
        // Only in `name = value` is a space after the `=` no part of the value.
        let value = if name == typed_name { value } else { value.trim_start() };
        values.insert(name.to_owned(), value.to_owned());
    }
    Ok(values)
}

fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(60)]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(pairs: &[(&str, &str)]) -> Result<Values, InvalidValues> {
        Ok(pairs.iter().map(|(name, value)| ((*name).to_owned(), (*value).to_owned())).collect())
    }

    #[test]
    fn the_file_may_be_written_as_any_program_or_editor_would() {
        for text in [
            "loss=0.10\nval/acc=1e-3\n",
            "loss=0.10\nval/acc=1e-3",
            "\u{feff}loss=0.10\r\n\r\n\u{feff}val/acc=1e-3\r\n",
            "loss=0.10\rval/acc=1e-3\r",
            "\n  \n# epoch 2\n  loss = 0.10\nval/acc\t=\t1e-3\n\n",
            "loss=9\nval/acc=1e-3\nloss=0.10\n",
        ] {
            assert_eq!(parse_values(text.as_bytes()), values(&[("loss", "0.10"), ("val/acc", "1e-3")]), "{text:?}");
        }
        assert_eq!(parse_values(b""), values(&[]));
    }

    #[test]
    fn a_value_stays_the_text_that_was_written() {
        for value in ["", " padded ", "a=b=c", "\"quoted\"", "$(date) ${{ rank }} # no comment", "né 日本"] {
            assert_eq!(parse_values(format!("x={value}\n").as_bytes()), values(&[("x", value)]));
        }
    }

    #[test]
    fn a_fault_names_its_line_or_its_key() {
        let fills_the_file = format!("a=1\nbig={}", "x".repeat(MOST_VALUES_BYTES - 8));
        assert!(parse_values(fills_the_file.as_bytes()).is_ok());
        let cases: [(&[u8], &str); 6] = [
            (b"a=1\r\nloss: 3\n", "line 2 has no `=`: \"loss: 3\""),
            (b"val loss=1", "line 1 has the name \"val loss\""),
            (b"=1", "line 1 has the name \"\""),
            (b"a=1\nb=\xe9", "line 2 is not UTF-8 text: \"b="),
            (b"\xff\xfea\0=\x001\0", "line 1 is not UTF-8"),
            (&[fills_the_file.as_bytes(), b"x"].concat(), "exceeds the limit of 4 KiB, at \"big\""),
        ];
        for (bytes, expected) in cases {
            let InvalidValues(fault) = parse_values(bytes).unwrap_err();
            assert!(fault.contains(expected), "{fault}");
        }
    }
}
