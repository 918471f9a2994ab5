//! The summary as Markdown, for the page of a GitHub Actions run.

use std::io::Write;
use std::path::Path;

use bytesize::ByteSize;

use super::cells::fold_stages;
use super::phrases::{counted, outcome_word};
use super::printable;
use crate::summary::Summary;

/// Keeps users' text from being read as Markdown or HTML.
fn escaped(text: &str) -> String {
    let escape = |c: char| if "\\`*_[]<>|&~$".contains(c) { format!("&#{};", u32::from(c)) } else { c.to_string() };
    printable(text).chars().map(escape).collect()
}

pub(crate) fn append_step_summary(path: &Path, summary: &Summary) -> std::io::Result<()> {
    let mut page = format!("### Podwright: {} {}\n\n", summary.workflow.as_deref().unwrap_or_default(), summary.status);
    for (name, job) in &summary.jobs {
        let Some(run) = &job.run else { continue };
        let mut values = String::new();
        for (name, value) in &job.values {
            values += &escaped(&format!(", {name}={value}"));
        }
        let commit = job
            .git
            .as_ref()
            .map(|git| format!(", commit {:.12}{}", git.commit, if git.dirty { " (dirty)" } else { "" }));
        page += &format!(
            "- **{}** {}: run `{run}`, {}{}{values}\n",
            escaped(name),
            job.state,
            counted(job.attempts as usize, "attempt"),
            commit.unwrap_or_default()
        );
    }
    if !summary.stages.is_empty() {
        page += "\n| stage | result | seconds | why |\n| --- | --- | ---: | --- |\n";
        for stage in &fold_stages(&summary.stages) {
            let reason = escaped(&stage.reason).replace('\n', " ");
            page += &format!(
                "| {} | {} | {:.1} | {reason} |\n",
                escaped(&stage.id),
                outcome_word(stage.result, false),
                stage.seconds
            );
        }
        page += &format!("\nUploaded {}.\n", ByteSize(summary.uploaded_bytes));
    }
    if let Some(error) = &summary.error {
        page += &format!("\n<pre>{}</pre>\n", escaped(error));
    }
    std::fs::File::options().create(true).append(true).open(path)?.write_all(page.as_bytes())
}
