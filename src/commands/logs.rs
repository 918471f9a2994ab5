//! Prints the logs of runs.

use std::collections::HashSet;
use std::sync::Arc;

use futures::TryStreamExt;
use futures::stream::FuturesUnordered;
use podwright_engine::Failure;
use podwright_launch::{
    Backend, LogFilter, LogView, RunRecord, SubmissionRecord, SuperviseOptions, outlast_outage, print_logs, supervise,
};
use podwright_spec::suggest;
use podwright_stages::Explain;
use tokio::sync::mpsc;

use super::find::{Target, find_all};
use super::runs::supervise_options;
use super::submissions;
use crate::arguments::LogFlags;
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::summary::Summary;
use crate::terminal::counted;

struct LogReader<'a> {
    invocation: &'a Invocation,
    backend: Arc<dyn Backend>,
    flags: LogFlags,
}

pub(super) async fn logs(invocation: &Invocation, flags: LogFlags, summary: &mut Summary) -> Result<(), Fatal> {
    if let Some(number) = invocation.namespace_flag().filter(|name| name.parse::<usize>().is_ok()) {
        invocation.terminal.warning(&format!("-n names a namespace; for the last lines, write --tail {number}"));
    }
    let (backend, target) = find_all(invocation, &flags.name.run).await?;
    let reader = LogReader { invocation, backend, flags };
    invocation.terminal.close();
    let read = async {
        let records = match target {
            Target::Run(record) => vec![record],
            Target::Cells(records) => records,
            Target::Submission(record) => return reader.read_submission(record, summary).await,
        };
        reader.check_any_fits(&records)?;
        summary.describe_runs(&records, &*reader.backend);
        let records = reader.read_all(records).await?;
        summary.describe_runs(&records, &*reader.backend);
        Ok(())
    };
    Ok(invocation.terminal.output_closed.run_until_cancelled(read).await.unwrap_or(Ok(()))?)
}

impl LogReader<'_> {
    /// Of several runs, those that lack the rank, role or attempt are left out.
    fn check_any_fits(&self, records: &[RunRecord]) -> Result<(), Failure> {
        match records.first() {
            Some(first) if records.iter().all(|it| check_filter(it, &self.flags).is_err()) => {
                check_filter(first, &self.flags)
            }
            _ => Ok(()),
        }
    }

    fn follows(&self, RunRecord { status, .. }: &RunRecord) -> bool {
        // The ranks of an attempt that is over may be gone, and then only their saved logs are left.
        let is_over = status.is_finished() || self.flags.attempt.is_some_and(|attempt| attempt < status.attempt);
        self.flags.follow && !is_over
    }

    /// Returns the record as it was last seen.
    async fn read(&self, record: RunRecord) -> Result<RunRecord, Failure> {
        let flags = &self.flags;
        if check_filter(&record, flags).is_err() {
            return Ok(record);
        }
        let view = LogView { tail: flags.tail, timestamps: flags.timestamps, with_archive: true };
        let filter = LogFilter { ranks: flags.rank.clone(), roles: flags.role.clone(), attempt: flags.attempt, view };
        let options = supervise_options(self.invocation);
        if self.follows(&record) {
            let options = SuperviseOptions { read_only: true, logs: Some(filter), ..options };
            return supervise(&self.backend, record, &options).await.explained();
        }
        print_logs(&self.backend, record.clone(), &filter, &options.observer).await.explained()?;
        Ok(record)
    }

    /// Logs that are not followed come one after another, and the others together.
    async fn read_all(&self, records: Vec<RunRecord>) -> Result<Vec<RunRecord>, Failure> {
        let mut seen = Vec::new();
        let followers = FuturesUnordered::new();
        for record in records {
            if self.follows(&record) {
                followers.push(self.read(record));
            } else {
                seen.push(self.read(record).await?);
            }
        }
        seen.extend(followers.try_collect::<Vec<_>>().await?);
        Ok(seen)
    }

    async fn read_submission(&self, mut record: SubmissionRecord, summary: &mut Summary) -> Result<(), Failure> {
        let backend = &*self.backend;
        let runs = submissions::runs_of(backend, &record).await?;
        if self.flags.follow && !record.status.is_finished() {
            submissions::warn_if_unsupervised(self.invocation, backend, &record).await;
            let known = runs.iter().map(|record| record.run.name.clone()).collect();
            let (sender, receiver) = mpsc::unbounded_channel();
            let watch = self.watch_for_runs(record, known, sender);
            (_, record, ()) = tokio::try_join!(self.read_all(runs), watch, self.read_each(receiver))?;
        } else {
            if runs.is_empty() {
                self.invocation.terminal.progress(&format!("submission {} has no runs", record.submission.name));
            }
            self.check_any_fits(&runs)?;
            self.read_all(runs).await?;
        }
        submissions::describe(self.invocation, backend, &record, summary).await.map(drop)
    }

    async fn read_each(&self, mut runs: mpsc::UnboundedReceiver<RunRecord>) -> Result<(), Failure> {
        let runs = futures::stream::poll_fn(|context| runs.poll_recv(context).map(|next| next.map(Ok)));
        runs.try_for_each_concurrent(None, async |record| self.read(record).await.map(drop)).await
    }

    /// Sends each run that is not `known` once it is stored. Returns the submission when that has ended.
    async fn watch_for_runs(
        &self,
        mut record: SubmissionRecord,
        mut known: HashSet<String>,
        runs: mpsc::UnboundedSender<RunRecord>,
    ) -> Result<SubmissionRecord, Failure> {
        let store = self.backend.submissions();
        while !record.status.is_finished() {
            store.pause().await;
            record = submissions::reload(self.invocation, &*self.backend, &record.submission).await?;
            for name in record.status.runs() {
                let load = || self.backend.load(name);
                if !known.contains(name)
                    && let Some(run) = outlast_outage(store, &*self.invocation.terminal, load).await.explained()?
                {
                    known.insert(name.to_owned());
                    _ = runs.send(run);
                }
            }
        }
        Ok(record)
    }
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
            format!("it has had {}, and the first is 1", counted(status.attempt as usize, "attempt")),
        )),
        None => Ok(()),
    }
}
