//! Trims the cache, and removes finished runs by age and size. What is in use, and what runs wrote, stays.

use std::time::Duration;

use bytesize::ByteSize;
use podwright_engine::{Store, blocking, disk_usage};
use podwright_launch::{Backend, Filter, Record, now};
use podwright_spec::Backend as Kind;
use podwright_stages::Explain;
use serde_json::json;

use crate::arguments::GcFlags;
use crate::invocation::{Fatal, Invocation};
use crate::summary::Summary;
use crate::terminal::counted;

/// The finished runs to remove, the oldest first.
fn choose(mut records: Vec<Record>, age: Duration, size: u64, usage: impl Fn(&Record) -> u64) -> Vec<Record> {
    records.sort_by_key(|record| record.status.finished);
    let sized: Vec<(u64, Record)> = records.into_iter().map(|record| (usage(&record), record)).collect();
    let mut total: u64 = sized.iter().map(|(bytes, _)| bytes).sum();
    let is_chosen = |(bytes, record): &(u64, Record)| {
        let is_chosen = record
            .status
            .finished
            .is_some_and(|at| total > size || Duration::from_millis(now().saturating_sub(at)) >= age);
        total -= if is_chosen { *bytes } else { 0 };
        is_chosen
    };
    sized.into_iter().filter(is_chosen).map(|(_, record)| record).collect()
}

pub(super) async fn gc(invocation: &Invocation, flags: &GcFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let (age, size) = if flags.all { (Duration::ZERO, 0) } else { (flags.older_than, flags.max_size) };
    let (terminal, verb) = (&invocation.terminal, if flags.dry_run { "would remove" } else { "removed" });
    let location = invocation.run_location();
    let on_cluster = invocation.runs_backend_kind(&location)? == Kind::Kubernetes;
    // Going on without the name of a workflow that is there would remove other workflows' runs.
    let workflow = if on_cluster { invocation.workflow_name()? } else { None };
    let cache = invocation.cache_dir()?;
    let store = if flags.dry_run { Store::read_only(&cache) } else { Store::open(&cache)? };
    let trimmed = blocking(move || Ok(store.trim(age, size))).await?;
    terminal.progress(&format!(
        "{verb} {} from the cache; {} are left",
        ByteSize(trimmed.bytes),
        ByteSize(trimmed.kept_bytes)
    ));
    summary.more.insert("removedBytes", json!(trimmed.bytes));

    let machine = invocation.machine()?;
    let local = choose(machine.list(Filter::default()).await.explained()?, age, size, |record| {
        disk_usage(&machine.run_folder(&record.run.name))
    });
    let mut removals: Vec<(&dyn Backend, Record)> =
        local.into_iter().map(|record| (&machine as &dyn Backend, record)).collect();
    let cluster = &mut None;
    if on_cluster {
        let cluster = &**cluster.insert(invocation.backend(Kind::Kubernetes, &location).await?);
        let mut records = cluster.list(Filter::default()).await.explained()?;
        // A namespace may be shared, so beside a workflow only its own runs go.
        records.retain(|record| workflow.as_ref().is_none_or(|name| *name == record.run.workflow));
        removals.extend(choose(records, age, u64::MAX, |_| 0).into_iter().map(|record| (cluster, record)));
    }
    for (backend, record) in removals.iter().filter(|_| !flags.dry_run) {
        backend.remove(record).await.explained()?;
    }
    terminal.progress(&format!("{verb} {}", counted(removals.len(), "finished run")));
    summary.more.insert("removedRuns", removals.iter().map(|(_, record)| record.run.name.clone()).collect());
    match if flags.dry_run { 0 } else { machine.sweep(flags.outputs) } {
        0 => {}
        kept => terminal
            .progress(&format!("kept {} of removed runs; --outputs removes those too", counted(kept, "output folder"))),
    }
    Ok(())
}
