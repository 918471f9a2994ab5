//! Splits a Dockerfile's text into words and expands build arguments in them, as far as the names of images need it.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::Chars;

type Input<'a> = Peekable<Chars<'a>>;

/// Bounds the stack, and the memory that arguments made of each other can take.
const MAX_NESTING: usize = 16;
const MAX_WORD_BYTES: usize = 64 << 10;

pub(super) struct Expander {
    pub variables: BTreeMap<String, String>,
    /// A backslash, unless the Dockerfile chooses another.
    pub escape: char,
}

impl Expander {
    /// Splits at spaces outside quotes. A variable's value is never split.
    pub(super) fn words(&self, text: &str) -> Result<Vec<String>, String> {
        let mut input = text.chars().peekable();
        let mut words = Vec::new();
        loop {
            while input.next_if(|c| c.is_whitespace()).is_some() {}
            if input.peek().is_none() {
                return Ok(words);
            }
            words.push(self.read_until(&mut input, char::is_whitespace, 0)?);
        }
    }

    /// The whole text as one word.
    pub(super) fn word(&self, text: &str) -> Result<String, String> {
        self.read_until(&mut text.chars().peekable(), |_| false, 0)
    }

    /// Stops before the first character outside quotes that `is_end` accepts.
    fn read_until(&self, input: &mut Input, is_end: fn(char) -> bool, depth: usize) -> Result<String, String> {
        let mut word = String::new();
        let mut quote = None;
        while let Some(c) = input.next_if(|c| quote.is_some() || !is_end(*c)) {
            match (quote, c) {
                (None, '\'' | '"') => quote = Some(c),
                (Some(open), _) if open == c => quote = None,
                (Some('\''), _) => word.push(c),
                _ if c == self.escape => word.extend(input.next()),
                (_, '$') => word += &self.read_variable(input, depth)?,
                _ => word.push(c),
            }
            if word.len() > MAX_WORD_BYTES {
                return Err("a value is longer than 64 KiB".to_owned());
            }
        }
        match quote {
            Some(open) => Err(format!("the quote {open} is not closed")),
            None => Ok(word),
        }
    }

    /// Reads what follows a `$`.
    fn read_variable(&self, input: &mut Input, depth: usize) -> Result<String, String> {
        let has_braces = input.next_if_eq(&'{').is_some();
        let mut name = String::new();
        while let Some(c) = input.next_if(|c| c.is_ascii_alphanumeric() || *c == '_') {
            name.push(c);
        }
        if name.is_empty() && !has_braces {
            return Ok("$".to_owned());
        }
        let mut value = self.variables.get(&name).cloned();
        if !has_braces || input.next_if_eq(&'}').is_some() {
            return Ok(value.unwrap_or_default());
        }
        if depth == MAX_NESTING {
            return Err(format!("variables are nested more than {MAX_NESTING} deep"));
        }
        // With a colon, an empty value counts as none.
        if input.next_if_eq(&':').is_some() {
            value = value.filter(|value| !value.is_empty());
        }
        let operator = input.next();
        let operand = self.read_until(input, |c| c == '}', depth + 1)?;
        if input.next().is_none() {
            return Err(format!("${{{name} is not closed"));
        }
        match (operator, value) {
            (Some('-' | '?'), Some(value)) => Ok(value),
            (Some('-'), None) | (Some('+'), Some(_)) => Ok(operand),
            (Some('+'), None) => Ok(String::new()),
            (Some('?'), None) => Err(format!("{name} has no value")),
            _ => Err(format!("only the forms ${{{name}}}, ${{{name}:-WORD}} and ${{{name}:+WORD}} are supported here")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expander() -> Expander {
        let variables = [("A", "1 2"), ("EMPTY", "")].map(|(name, value)| (name.to_owned(), value.to_owned()));
        Expander { variables: variables.into(), escape: '\\' }
    }

    #[test]
    fn words_are_expanded_as_docker_does() {
        let words = expander().words(r#" x=$A y="a ${A}" z='$A' \$A ${EMPTY:-${NONE:-d}} ${EMPTY-d}. ${A:+b}$NONE $ "#);
        assert_eq!(words.unwrap(), ["x=1 2", "y=a 1 2", "z=$A", "$A", "d", ".", "b", "$"]);
    }

    #[test]
    fn what_cannot_be_expanded_is_an_error() {
        for text in ["${A", "${A%2}", "\"open", "${NONE:?}", &"${A:-".repeat(100_000)] {
            assert!(expander().word(text).is_err(), "{text:.20}");
        }
    }
}
