//! The texts that a shell on the cluster reads. Of the user's text, only `setup` is code; all else is quoted.

use std::path::Path;

use super::components::components;
use super::root::Root;
use super::{JOB_TASK, SUBMISSION_TASK, setup_lines};
use crate::backend::INTERNAL_COMMAND;
use crate::record::Run;

/// Defines `module` and the like, which neither ssh nor sbatch does. Debian's profile would drop the user's `PATH`.
pub(super) const READ_PROFILE: &str =
    "{ path=$PATH; . /etc/profile </dev/null >/dev/null 2>&1 || true; export PATH=$path:$PATH; }";

pub(super) fn is_plain(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-:+@".contains(c))
}

/// As one word for a shell. A leading `~/` is the user's home.
pub(super) fn quote_path(path: &Path) -> String {
    let text = path.to_string_lossy();
    let (home, rest) = text.strip_prefix("~/").map_or(("", &*text), |rest| ("\"$HOME\"/", rest));
    if is_plain(rest) { format!("{home}{rest}") } else { format!("{home}'{}'", rest.replace('\'', r"'\''")) }
}

/// sbatch has quotes and backslashes of its own, and expands nothing.
fn directive(name: &str, value: &str) -> String {
    if value.is_empty() {
        format!("#SBATCH --{name}\n")
    } else if is_plain(value) {
        format!("#SBATCH --{name}={value}\n")
    } else {
        format!("#SBATCH --{name}=\"{}\"\n", value.replace('\\', r"\\").replace('"', "\\\""))
    }
}

/// For bash. It ends at the first line that fails.
pub(super) fn setup(lines: &[String]) -> String {
    if lines.is_empty() {
        return String::new();
    }
    let report = r#"trap 'echo "this line of slurm.setup failed: $BASH_COMMAND" >&2; exit 1' ERR"#;
    format!("{READ_PROFILE}\n{report}\n{}\n", lines.join("\n"))
}

/// No other run's job has it.
pub(super) fn job_name(run: &Run) -> String {
    format!("{}.{}", run.name, run.id)
}

/// What every job of Podwright's has.
fn own_directives(job_name: &str) -> String {
    let mut text = directive("job-name", job_name);
    // The script opens its log itself, since sbatch would read a `%` in the path as a pattern.
    for (name, value) in [("output", "/dev/null"), ("chdir", "/"), ("export", "ALL"), ("requeue", "")] {
        text += &directive(name, value);
    }
    text
}

/// It has no `setup`: the jobs that it submits inherit its variables, and run their own.
pub(super) fn supervisor_script(submission: &str, job_name: &str, log: &Path, root: &Root, program: &Path) -> String {
    format!(
        "#!/bin/bash\n{}exec >>{} 2>&1 || exit\nexec {} {INTERNAL_COMMAND} {SUBMISSION_TASK} {} {submission}\n",
        own_directives(job_name),
        quote_path(log),
        quote_path(program),
        quote_path(root.path()),
    )
}

pub(super) fn batch_script(run: &Run, root: &Root, program: &Path) -> String {
    let mut parts = Vec::new();
    for component in components(run.gang()) {
        let mut part = own_directives(&job_name(run));
        for (name, value) in &component.options {
            part += &directive(name, value);
        }
        parts.push(part);
    }
    format!(
        "#!/bin/bash\n{}exec >>{} 2>&1 || exit\n{}exec {} {INTERNAL_COMMAND} {JOB_TASK} {} {}\n",
        parts.join("#SBATCH hetjob\n"),
        quote_path(&root.job_log(&run.name)),
        setup(setup_lines(run.gang())),
        quote_path(program),
        quote_path(root.path()),
        run.name,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_reaches_the_shell_as_one_word() {
        for name in ["plain", "a b,c", "it's \"$(exit 1)\" `x` %j \\ \n *", "~"] {
            for (start, expected) in [("/", "/"), ("~/", "/home/a b/")] {
                let script = format!("printf %s {}", quote_path(Path::new(&format!("{start}{name}"))));
                let output = std::process::Command::new("sh").args(["-c", &script]).env("HOME", "/home/a b").output();
                assert_eq!(String::from_utf8(output.unwrap().stdout).unwrap(), format!("{expected}{name}"));
            }
        }
    }
}
