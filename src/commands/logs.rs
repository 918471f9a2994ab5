//! Prints the logs of runs.

use podwright_engine::Failure;
use podwright_launch::{LogFilter, LogView, RunRecord, SuperviseOptions, print_logs, supervise};
use podwright_spec::suggest;
use podwright_stages::Explain;

use super::find::find;
use super::runs::supervise_options;
use crate::arguments::LogFlags;
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::summary::Summary;
use crate::terminal::counted;

pub(super) async fn logs(invocation: &Invocation, flags: LogFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let (backend, record) = find(invocation, &flags.name.run).await?;
    check_filter(&record, &flags)?;
    summary.describe_run(&record, &*backend);
    let view = LogView { tail: flags.tail, timestamps: flags.timestamps, with_archive: true };
    let filter = LogFilter { ranks: flags.rank, roles: flags.role, attempt: flags.attempt, view };
    // The ranks of an attempt that is over may be gone, and then only their saved logs are left.
    let is_over = record.status.is_finished() || flags.attempt.is_some_and(|attempt| attempt < record.status.attempt);
    let options = SuperviseOptions { read_only: true, logs: Some(filter.clone()), ..supervise_options(invocation) };
    invocation.terminal.close();
    let read = async {
        if flags.follow && !is_over {
            supervise(&backend, record, &options).await.map(|record| summary.describe_run(&record, &*backend))
        } else {
            print_logs(&backend, record, &filter, &options.observer).await
        }
    };
    Ok(invocation.terminal.output_closed.run_until_cancelled(read).await.unwrap_or(Ok(())).explained()?)
}

fn check_filter(RunRecord { run, status }: &RunRecord, flags: &LogFlags) -> Result<(), Failure> {
    let ranks = &run.gang().ranks;
    if let Some(rank) = flags.rank.iter().find(|rank| **rank >= ranks.len()) {
        return Err(Failure::misuse(
            format!("run {} has no rank {rank}", run.name),
            format!("its ranks run from 0 to {}", ranks.len() - 1),
        ));
    }
    if let Some(role) = flags.role.iter().find(|role| !ranks.iter().any(|rank| rank.role == **role)) {
        let roles = ranks.iter().filter(|rank| rank.index == 0).map(|rank| rank.role.as_str());
        return Err(Failure::misuse(format!("run {} has no role {role:?}", run.name), suggest(role, roles)));
    }
    match flags.attempt.filter(|attempt| !(1..=status.attempt).contains(attempt)) {
        Some(attempt) => Err(Failure::misuse(
            format!("run {} has no attempt {attempt}", run.name),
            format!("it has had {}", counted(status.attempt as usize, "attempt")),
        )),
        None => Ok(()),
    }
}
