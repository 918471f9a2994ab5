//! Tips for command lines that are right in other tools.

use std::ffi::OsString;

use clap::CommandFactory;
use clap::error::{ContextKind, ContextValue, ErrorKind};

use super::Arguments;

pub(super) fn add_tip(mut error: clap::Error, words: &[OsString]) -> clap::Error {
    let matches = Arguments::command().ignore_errors(true).try_get_matches_from(words).ok();
    let tip = match (matches.as_ref().and_then(|matches| matches.subcommand_name()), error.kind()) {
        (Some("exec"), ErrorKind::UnknownArgument) => {
            "write `--` before the command, as in `podwright exec RUN -- ls -l`"
        }
        (Some("logs"), ErrorKind::MissingRequiredArgument | ErrorKind::InvalidValue)
            if words.iter().any(|word| word == "-f") =>
        {
            "-f names the workflow file; to keep printing, write --follow"
        }
        _ => return error,
    };
    if error.get(ContextKind::Suggested).is_none() {
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}
