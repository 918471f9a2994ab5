//! The workflow's `params`, and their replacements from `--set`.

use std::collections::HashSet;

use super::matrix;
use super::matrix_slips::CURLY_QUOTES;
use super::merge::check_has_value;
use super::reader::{self, Reader};
use crate::problem::Problem;
use crate::values;
use crate::yaml::Node;

pub(super) fn read(reader: &mut Reader, node: Option<&Node>, replacements: &[(String, String)]) {
    let replaced: HashSet<&String> = replacements.iter().map(|(name, _)| name).collect();
    for entry in reader.entries(node) {
        if reader.check(entry.key_span, check_has_value(entry)).is_none() {
            continue;
        }
        reader.check(entry.key_span, values::variable_name(&entry.key));
        let default = if entry.node.is_null() { None } else { reader.raw(&entry.node) };
        if default.is_none() && !replaced.contains(&entry.key) {
            reader.unset_params.insert(entry.key.clone());
            if entry.node.is_null() {
                reader.check::<()>(entry.key_span, Err(reader::unset_param(&entry.key)));
            }
        }
        if !entry.node.is_quoted() && default.is_some_and(|text| text.starts_with(CURLY_QUOTES)) {
            reader.warn(entry.node.span, "these curly quotes are part of the value", "use straight quotes");
        }
        reader.params.insert(entry.key.clone(), default.unwrap_or_default().to_owned());
    }
    for (name, value) in replacements {
        if let Some(known) = reader.params.get_mut(name) {
            known.clone_from(value);
        }
    }
}

pub(super) fn report_unknown(reader: &mut Reader, jobs: Option<&Node>, replacements: &[(String, String)]) {
    for (name, _) in replacements {
        if reader.params.contains_key(name) || reader.has_enough_problems() {
            continue;
        }
        let hint = hint_if_swept(jobs, name).unwrap_or_else(|| reader::hint_for_unknown_param(name, &reader.params));
        reader.problems.push(Problem::general(format!("--set names `{name}`, which is not a param"), hint));
    }
}

/// Call it once the whole file has been read. No value is shown, since it may be a credential.
pub(super) fn warn_of_slips(reader: &mut Reader, jobs: Option<&Node>, replacements: &[(String, String)]) {
    for (name, value) in replacements {
        if !reader.used_params.contains(name) {
            let message = format!("--set {name} has no effect, since the workflow never uses that param");
            let hint = hint_if_swept(jobs, name)
                .unwrap_or_else(|| format!("write ${{{{ params.{name} }}}} where its value should go"));
            reader.warnings.push(Problem::general(message, hint));
        }
        let mut assigned = value.split(',').skip(1).filter_map(|part| Some(part.split_once('=')?.0.trim()));
        if let Some(other) = assigned.find(|other| reader.params.contains_key(*other)) {
            let message = format!("--set takes `,{other}=...` as part of the value of `{name}`");
            let hint = format!("each param needs a flag of its own: --set {name}=... --set {other}=...");
            reader.warnings.push(Problem::general(message, hint));
        }
    }
}

fn hint_if_swept(jobs: Option<&Node>, name: &str) -> Option<String> {
    matrix::is_swept(jobs, name).then(|| format!("it is a key of a matrix: write --matrix {name}=VALUE,VALUE"))
}
