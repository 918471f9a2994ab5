//! Finds where a shell script takes further words. It reads only as much of the shell's grammar as that needs.

use std::iter::Peekable;
use std::str::CharIndices;

/// Words after these would not reach the script's program, or would be a syntax error.
const TAKE_NO_WORDS: [&str; 6] = ["fi", "done", "esac", "}", "wait", "exit"];

#[derive(Debug, PartialEq)]
pub(crate) enum Place {
    /// The script reads its own parameters, as `"$@"` does.
    Parameters,
    /// This offset, where its last command ends.
    At(usize),
    /// Its last command is not plainly the one that is meant.
    Unclear,
}

#[derive(Default)]
struct Command {
    words: Vec<String>,
    end: usize,
    follows_pipe: bool,
}

#[derive(Default)]
struct Scan {
    current: Command,
    last: Command,
    word: String,
    /// Within `{ }`, which may be a function with parameters of its own.
    braces: usize,
    reads_parameters: bool,
    /// The words that end the here-documents which begin on this line.
    delimiters: Vec<String>,
}

pub(crate) fn place_for_words(script: &str) -> Place {
    let mut scan = Scan::default();
    let mut rest = script.char_indices().peekable();
    let mut quote = None;
    let mut substitutions = 0_usize;
    while let Some((_, c)) = rest.next() {
        let is_plain = quote.is_none() && substitutions == 0;
        match c {
            '\\' if quote != Some('\'') => match rest.next() {
                Some((_, '\n')) => continue,
                Some((_, escaped)) => scan.word.extend([c, escaped]),
                None => return Place::Unclear,
            },
            '#' if is_plain && scan.word.is_empty() => {
                while rest.next_if(|(_, c)| *c != '\n').is_some() {}
                continue;
            }
            ' ' | '\t' if is_plain => {
                scan.end_word();
                continue;
            }
            '&' if is_plain && scan.word.ends_with(['>', '<']) => scan.word.push(c),
            '\n' | ';' | '&' | '|' | '(' | ')' if is_plain && !(c == '(' && scan.word.ends_with(['$', '<', '>'])) => {
                scan.end_command();
                scan.current.follows_pipe |= c == '|';
                if c == '\n' {
                    scan.skip_here_documents(&mut rest);
                }
                continue;
            }
            _ => {
                match c {
                    '\'' | '"' | '`' if quote.is_none() => quote = Some(c),
                    _ if quote == Some(c) => quote = None,
                    '(' if quote.is_none() => substitutions += 1,
                    ')' if quote.is_none() => substitutions = substitutions.saturating_sub(1),
                    '@' | '*' if quote != Some('\'') && scan.braces == 0 => {
                        scan.reads_parameters |= scan.word.ends_with('$') || scan.word.ends_with("${");
                    }
                    _ => {}
                }
                scan.word.push(c);
            }
        }
        scan.current.end = rest.peek().map_or(script.len(), |(offset, _)| *offset);
    }
    scan.end_command();
    if scan.reads_parameters {
        Place::Parameters
    } else if quote.is_none() && substitutions == 0 && scan.last.takes_words() {
        Place::At(scan.last.end)
    } else {
        Place::Unclear
    }
}

impl Scan {
    fn end_word(&mut self) {
        let word = std::mem::take(&mut self.word);
        match word.as_str() {
            "" => return,
            "{" => self.braces += 1,
            "}" => self.braces = self.braces.saturating_sub(1),
            _ => {}
        }
        let follows_operator = self.current.words.last().is_some_and(|last| last == "<<" || last == "<<-");
        let delimiter = if follows_operator { Some(word.as_str()) } else { word.strip_prefix("<<") };
        let delimiter = delimiter.unwrap_or_default().trim_start_matches('-').replace(['\'', '"', '\\'], "");
        if !delimiter.is_empty() && !delimiter.starts_with('<') {
            self.delimiters.push(delimiter);
        }
        self.current.words.push(word);
    }

    fn end_command(&mut self) {
        self.end_word();
        if !self.current.words.is_empty() {
            self.last = std::mem::take(&mut self.current);
        }
    }

    fn skip_here_documents(&mut self, rest: &mut Peekable<CharIndices>) {
        for delimiter in self.delimiters.drain(..) {
            while rest.peek().is_some() {
                let line: String = rest.by_ref().map(|(_, c)| c).take_while(|c| *c != '\n').collect();
                if line.trim_start_matches('\t') == delimiter {
                    break;
                }
            }
        }
    }
}

impl Command {
    /// After a bare assignment or redirection, the first new word would be run as a program.
    fn takes_words(&self) -> bool {
        let program = self.words.iter().find(|word| !word.contains('='));
        let is_program = |word: &String| !word.contains(['<', '>']) && !TAKE_NO_WORDS.contains(&word.as_str());
        !self.follows_pipe && program.is_some_and(is_program)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_go_where_the_last_command_ends() {
        let scripts = [
            "python train.py^",
            "cd src && A=1 python train.py^\n",
            "python train.py^ # it's $@\n# and more\n",
            "python train.py \\\n  --fast^;",
            "python train.py >log 2>&1^ &",
            "(cd src; python train.py^)",
            "python -c '\nprint(1) # $@; | fi\n'^",
            "python train.py $(ls | head -1) \"a;b\" é^",
            "cat <<'END' >config\nit's done\nEND\npython train.py^",
            "python - << END^\nprint(1)\nEND\n",
            "retry() { \"$@\" || \"$@\"; }; retry python train.py^",
        ];
        for script in scripts {
            assert_eq!(place_for_words(&script.replace('^', "")), Place::At(script.find('^').unwrap()), "{script}");
        }
    }

    #[test]
    fn a_script_that_names_its_parameters_places_them_itself() {
        for script in ["python train.py \"$@\" | tee log", "for word in ${@}; do echo $word; done", "echo $*"] {
            assert_eq!(place_for_words(script), Place::Parameters, "{script}");
        }
    }

    #[test]
    fn words_are_neither_lost_nor_run() {
        let scripts = [
            "python train.py | tee log",
            "python train.py |\n tee log",
            "python train.py || true",
            "python train.py & wait",
            "if true; then python train.py; fi",
            "{ python train.py; }",
            "(python train.py) >log",
            "python train.py; A=1",
            "python 'train.py",
            "python train.py \\",
            "# nothing",
        ];
        for script in scripts {
            assert_eq!(place_for_words(script), Place::Unclear, "{script}");
        }
    }
}
