//! Faults in a file, each with its place and a remedy.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io::Read};

use crate::limits;

/// A range of bytes in [`Source::text`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span {
    pub start: usize,
    pub end: usize,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Problem {
    pub span: Option<Span>,
    pub message: String,
    pub hint: String,
}

impl Problem {
    pub(crate) fn at(span: Span, message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { span: Some(span), message: message.into(), hint: hint.into() }
    }

    pub(crate) fn general(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { span: None, message: message.into(), hint: hint.into() }
    }
}

/// A file's text, decoded.
#[derive(Clone, Debug)]
pub struct Source {
    pub path: PathBuf,
    pub text: Arc<str>,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self, Problems> {
        let mut bytes = Vec::new();
        let read =
            fs::File::open(path).and_then(|file| file.take(limits::FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
        match read {
            Ok(_) => Self::decode(path, &bytes),
            Err(error) => Err(Self::refuse(path, &format!("cannot be read: {error}"), "check the file's name")),
        }
    }

    /// Accepts UTF-8 and UTF-16, with either kind of line ending.
    pub fn decode(path: &Path, bytes: &[u8]) -> Result<Self, Problems> {
        if bytes.len() > limits::FILE_BYTES {
            let hint = "keep data in a workspace, and repeat settings with `defaults` or anchors";
            return Err(Self::refuse(path, "is larger than the limit of 1 MiB", hint));
        }
        // A byte order mark overrides this. Without one, UTF-16 shows in the zero byte of the first letter.
        let guess = match bytes {
            [0, _, ..] => encoding_rs::UTF_16BE,
            [_, 0, ..] => encoding_rs::UTF_16LE,
            _ => encoding_rs::UTF_8,
        };
        let (text, encoding, malformed) = guess.decode(bytes);
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let fault = text.char_indices().find(|&(_, c)| c == '\0' || (malformed && c == char::REPLACEMENT_CHARACTER));
        let source = Self { path: path.to_owned(), text: text.into() };
        match fault {
            None => Ok(source),
            Some((start, c)) => {
                let span = Span { start, end: start + c.len_utf8() };
                let message = format!("this is not valid {} text", encoding.name());
                Err(source.problems(vec![Problem::at(span, message, "save the file as UTF-8")]))
            }
        }
    }

    fn refuse(path: &Path, fault: &str, hint: &str) -> Problems {
        let source = Self { path: path.to_owned(), text: "".into() };
        source.problems(vec![Problem::general(format!("{} {fault}", path.display()), hint)])
    }

    pub(crate) fn problems(&self, mut list: Vec<Problem>) -> Problems {
        list.sort();
        list.dedup();
        Problems { source: self.clone(), list }
    }

    pub(crate) fn line_of(&self, span: Span) -> usize {
        self.text[..self.text.floor_char_boundary(span.start)].matches('\n').count() + 1
    }
}

/// Every fault found in one file, in the order of their places.
#[derive(Clone, Debug)]
pub struct Problems {
    pub source: Source,
    pub list: Vec<Problem>,
}

impl fmt::Display for Problems {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, problem) in self.list.iter().enumerate() {
            if position > 0 {
                writeln!(out)?;
            }
            if let Some(span) = problem.span {
                write!(out, "{}:{}: ", self.source.path.display(), self.source.line_of(span))?;
            }
            write!(out, "{} ({})", problem.message, problem.hint)?;
        }
        Ok(())
    }
}

impl std::error::Error for Problems {}
