//! The `slurm` section, and the options of sbatch that it and the roles give.

use super::merge::{Merge, merge};
use super::reader::{Reader, some_text, word};
use crate::model::{Slurm, SlurmRuntime};
use crate::schema;
use crate::values::{self, Fault};
use crate::yaml::Node;

/// The options that Podwright sets itself, and what to do instead.
const OWN_OPTIONS: [(&[&str], &str); 7] = [
    (&["nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu"], "use `replicas` and `spread`"),
    (&["nodelist", "nodefile"], "use `node` or `nodes`"),
    (&["export", "export-file", "get-user-env"], "use `env`, `passEnv` or `slurm.setup`"),
    (&["requeue", "no-requeue"], "use `restarts`"),
    (&["array"], "use `matrix`"),
    (&["output", "error", "input", "open-mode"], "`podwright logs` prints the ranks' output"),
    (&["job-name", "chdir", "wrap", "wait", "parsable", "test-only", "clusters", "no-kill"], "leave it out"),
];

pub(super) fn read(reader: &mut Reader, node: &Node) -> Slurm {
    let fields = reader.fields(node, schema::SLURM, "`slurm`");
    let runtime = reader.value(fields.get("runtime"), word(SlurmRuntime::WORDS, SlurmRuntime::from_word));
    let options = options(reader, fields.get("options"));
    for entry in fields.get("options").into_iter().flat_map(Node::entries).filter(|entry| entry.node.is_null()) {
        let message = format!("`{}` has no value, so sbatch does not get it", entry.key);
        reader.warn(entry.key_span, message, "give it one, or `true` for a flag");
    }
    Slurm {
        host: reader.value(fields.get("host"), host),
        root: reader.value(fields.get("root"), root),
        runtime: runtime.unwrap_or_default(),
        setup: reader.values(fields.get("setup"), some_text),
        options: options.into_iter().filter_map(|(name, value)| Some((name, value?))).collect(),
    }
}

pub(super) fn options(reader: &mut Reader, node: Option<&Node>) -> Merge<String> {
    merge(reader, node, option_name, |reader, _, node| reader.value(Some(node), option_value))
}

pub(super) fn host(text: &str) -> Result<String, Fault> {
    if text.is_empty() || text.starts_with('-') || text.contains(|c: char| c.is_whitespace() || c.is_control()) {
        let hint = "write HOST or USER@HOST; ports and jump hosts go in ~/.ssh/config";
        return Err(Fault::not(text, "an ssh destination", hint));
    }
    Ok(text.to_owned())
}

pub(super) fn root(text: &str) -> Result<String, Fault> {
    if !(text.starts_with('/') || text.starts_with("~/")) || text.contains(char::is_control) {
        return Err(Fault::not(text, "a folder on the cluster", "begin it with / or ~/; variables are not expanded"));
    }
    Ok(text.to_owned())
}

fn option_name(text: &str) -> Result<String, Fault> {
    let name = text.strip_prefix("--").unwrap_or(text).replace('_', "-");
    let is_word = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    if name.len() < 2 || name.starts_with('-') || !is_word {
        return Err(Fault::not(text, "a long option of sbatch", "write its long name, as `partition: batch`"));
    }
    if schema::keys(schema::SLURM).any(|key| key.name == name) {
        let hint = "it belongs directly in the workflow's `slurm`, at the top level";
        return Err(Fault::not(text, "an option of sbatch", hint));
    }
    match OWN_OPTIONS.iter().find(|(names, _)| names.contains(&name.as_str())) {
        Some((_, hint)) => Err(Fault::new(format!("Podwright sets sbatch's `{name}` itself"), *hint)),
        None => Ok(name),
    }
}

fn option_value(text: &str) -> Result<String, Fault> {
    // A block scalar ends in a line break.
    let text = text.trim_end_matches('\n');
    if text.contains(char::is_control) {
        return Err(Fault::new("an option of sbatch is one line of text", "remove the line break or tab"));
    }
    // A flag is given or left out by these, which YAML also lets one write with capitals.
    if let Ok(is_given) = values::boolean(text) {
        return Ok(is_given.to_string());
    }
    Ok(text.to_owned())
}
