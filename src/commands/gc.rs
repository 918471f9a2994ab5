//! Trims the cache, and removes finished runs and submissions by age and size. What is in use, and what runs wrote, stays.

use std::collections::HashMap;
use std::time::Duration;

use bytesize::ByteSize;
use podwright_engine::{Failure, Store, blocking, disk_usage};
use podwright_launch::{
    Backend, RunFilter, RunRecord, StateFolder, SubmissionRecord, SweepOptions, Swept, WorkflowLock, capabilities,
    connect, now, runs_still_needed,
};
use podwright_spec::Backend as BackendKind;
use podwright_stages::Explain;
use serde_json::json;

use crate::arguments::GcFlags;
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::summary::Summary;
use crate::terminal::counted;

#[derive(Clone, Copy)]
struct Limits {
    age: Duration,
    bytes: u64,
}

struct Collector<'a> {
    invocation: &'a Invocation,
    flags: &'a GcFlags,
    limits: Limits,
    removed_runs: Vec<String>,
    removed_submissions: Vec<String>,
    removed_outputs: Vec<String>,
    /// Runs that were due, and that a live workflow still needs.
    spared_runs: usize,
}

pub(super) async fn gc(invocation: &Invocation, flags: &GcFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let location = invocation.run_location();
    let kind = invocation.runs_backend_kind(&location)?;
    let is_cluster = capabilities(kind).is_cluster;
    // Going on without the name of a workflow that is there would remove other workflows' runs.
    let workflow = if is_cluster { invocation.workflow_name()? } else { None };
    let limits = if flags.all {
        Limits { age: Duration::ZERO, bytes: 0 }
    } else {
        Limits { age: flags.older_than.value, bytes: flags.max_size.value }
    };
    for warning in flags.older_than.warning.iter().chain(&flags.max_size.warning) {
        invocation.terminal.warning(warning);
    }
    let mut collector = Collector {
        invocation,
        flags,
        limits,
        removed_runs: Vec::new(),
        removed_submissions: Vec::new(),
        removed_outputs: Vec::new(),
        spared_runs: 0,
    };

    // This machine's runs go first: on a full disk, the cache may not open until they have.
    let state = StateFolder::new(invocation.state_dir()?);
    collector.remove_local_runs(&state).await?;
    collector.report_sweep(state.sweep(&collector.sweep_options()), summary);
    collector.trim_cache(summary).await?;
    if is_cluster {
        let cluster = invocation.backend(kind, &location).await?;
        // A namespace may be shared, so beside a workflow only its own runs go.
        collector.remove_runs(&*cluster, RunFilter { workflow: workflow.as_deref(), job: None }, &state, |_| 0).await?;
        collector.report_sweep(cluster.sweep(&collector.sweep_options()).await, summary);
    }

    let terminal = &invocation.terminal;
    terminal.progress(&format!("{} {}", collector.verb(), counted(collector.removed_runs.len(), "finished run")));
    if collector.spared_runs > 0 {
        terminal.progress(&format!("kept {} that live workflows need", counted(collector.spared_runs, "finished run")));
    }
    if !collector.removed_submissions.is_empty() {
        let removed = counted(collector.removed_submissions.len(), "finished submission");
        terminal.progress(&format!("{} {removed}", collector.verb()));
    }
    summary.more.insert("removedSubmissions", json!(collector.removed_submissions));
    summary.more.insert("removedRuns", json!(collector.removed_runs));
    Ok(())
}

/// Locks each workflow whose jobs build on each other, unless a command on this machine is launching it.
fn lock_workflows(state: &StateFolder, records: &[RunRecord]) -> HashMap<String, WorkflowLock> {
    let mut locks = HashMap::new();
    for plan in records.iter().map(|record| &record.run.plan).filter(|plan| plan.has_dependents) {
        if !locks.contains_key(&plan.workflow)
            && let Some(lock) = state.lock_workflow(&plan.workflow)
        {
            locks.insert(plan.workflow.clone(), lock);
        }
    }
    locks
}

impl Collector<'_> {
    fn verb(&self) -> &'static str {
        if self.flags.dry_run { "would remove" } else { "removed" }
    }

    async fn trim_cache(&self, summary: &mut Summary) -> Result<(), Failure> {
        let cache = self.invocation.cache_dir()?;
        let store = if self.flags.dry_run { Store::read_only(&cache) } else { Store::open(&cache)? };
        let limits = self.limits;
        let trimmed = blocking(move || Ok(store.trim(limits.age, limits.bytes))).await?;
        self.invocation.terminal.progress(&format!(
            "{} {} from the cache; {} are left",
            self.verb(),
            ByteSize(trimmed.bytes),
            ByteSize(trimmed.kept_bytes)
        ));
        summary.more.insert("removedBytes", json!(trimmed.bytes));
        Ok(())
    }

    async fn remove_local_runs(&mut self, state: &StateFolder) -> Result<(), Failure> {
        let backend = connect(BackendKind::DEFAULT, self.invocation.machine_settings()?).await.explained()?;
        self.remove_runs(&*backend, RunFilter::default(), state, |record| {
            disk_usage(&state.run_folder(&record.run.name))
        })
        .await
    }

    /// The oldest first, until the rest are within the limits.
    async fn remove_runs(
        &mut self,
        backend: &dyn Backend,
        filter: RunFilter<'_>,
        state: &StateFolder,
        size_of: impl Fn(&RunRecord) -> u64,
    ) -> Result<(), Failure> {
        let mut records = backend.list(filter).await.explained()?;
        let locks = lock_workflows(state, &records);
        if !locks.is_empty() {
            // A command may have launched a job and ended before the locks were taken.
            records = backend.list(filter).await.explained()?;
        }
        // Read after the runs: a submission names a run before that is stored.
        let submissions = backend.submissions().list(filter.workflow).await.explained()?;
        self.remove_submissions(backend, &submissions).await?;
        let needed = runs_still_needed(&records, &submissions, |workflow| !locks.contains_key(workflow));
        records.sort_by_key(|record| record.status.finished);
        let sizes: Vec<u64> = records.iter().map(size_of).collect();
        let mut total: u64 = sizes.iter().sum();
        for (record, size) in records.iter().zip(sizes) {
            let Some(finished) = record.status.finished else { continue };
            let age = Duration::from_millis(now().saturating_sub(finished));
            if age < self.limits.age && total <= self.limits.bytes {
                continue;
            }
            if needed.contains(&record.run.name) {
                self.spared_runs += 1;
                continue;
            }
            if !self.flags.dry_run {
                backend.remove(record).await.explained()?;
            }
            total -= size;
            self.removed_runs.push(record.run.name.clone());
        }
        Ok(())
    }

    /// They are small, so only their age counts.
    async fn remove_submissions(&mut self, backend: &dyn Backend, records: &[SubmissionRecord]) -> Result<(), Failure> {
        for SubmissionRecord { submission, status } in records {
            let Some(finished) = status.finished else { continue };
            if Duration::from_millis(now().saturating_sub(finished)) >= self.limits.age {
                if !self.flags.dry_run {
                    backend.submissions().remove(submission).await.explained()?;
                }
                self.removed_submissions.push(submission.name.clone());
            }
        }
        Ok(())
    }

    fn sweep_options(&self) -> SweepOptions {
        let dry_run = self.flags.dry_run.then(|| self.removed_runs.iter().cloned().collect());
        SweepOptions { outputs: self.flags.outputs, dry_run }
    }

    fn report_sweep(&mut self, swept: Result<Swept, podwright_launch::Error>, summary: &mut Summary) {
        let terminal = &self.invocation.terminal;
        let swept = swept.unwrap_or_else(|error| {
            terminal.warning(&format!("no output folder is removed, since {error}"));
            Default::default()
        });
        let removed: Vec<String> = swept.removed_outputs.iter().map(|folder| folder.display().to_string()).collect();
        for folder in &removed {
            terminal.progress(&format!("{} the output folder {folder}", self.verb()));
        }
        self.removed_outputs.extend(removed);
        summary.more.insert("removedOutputs", json!(self.removed_outputs));
        for (folder, error) in &swept.failures {
            terminal.warning(&format!("cannot remove the output folder {}: {error}", folder.display()));
        }
        if !swept.kept_outputs.is_empty() {
            let kept = counted(swept.kept_outputs.len(), "output folder");
            let verb = if self.flags.dry_run { "would keep" } else { "kept" };
            terminal.progress(&format!("{verb} {kept} of removed runs; --outputs removes those too"));
        }
    }
}
