//! `--resume` lets a new run write over an earlier run's output. These tell whoever still counts on the earlier one.

use std::collections::HashMap;

use podwright_engine::Failure;
use podwright_launch::{Backend, Run, RunFilter, RunRecord};
use podwright_stages::Explain;

use crate::terminal::Terminal;

/// The last run that has taken over this run's output folder. `runs` are those of its job.
pub(super) fn successor<'a>(run: &Run, runs: &'a [RunRecord]) -> Option<&'a Run> {
    let others = runs.iter().map(|record| &*record.run);
    others.filter(|other| other.output == run.output && other.created > run.created).max_by_key(|other| other.created)
}

pub(super) async fn warn_if_taken_over(
    record: &RunRecord,
    backend: &dyn Backend,
    terminal: &Terminal,
) -> Result<(), Failure> {
    let run = &record.run;
    if !record.status.is_finished() || backend.output_folder(run).is_none() {
        return Ok(());
    }
    let filter = RunFilter { workflow: Some(&run.plan.workflow), job: Some(run.plan.declared_name()) };
    if let Some(successor) = successor(run, &backend.list(filter).await.explained()?) {
        terminal.warning(&format!(
            "run {} has taken over the output folder of {}, so the files there may be its own",
            successor.name, run.name
        ));
    }
    Ok(())
}

/// For a run that is launched again with the folders that it had.
pub(super) async fn warn_of_changed_inputs(
    run: &Run,
    backend: &dyn Backend,
    terminal: &Terminal,
) -> Result<(), Failure> {
    if run.inputs.is_empty() || backend.output_folder(run).is_none() {
        return Ok(());
    }
    let mut records = backend.list(RunFilter { workflow: Some(&run.plan.workflow), job: None }).await.explained()?;
    records.sort_by_key(|record| record.run.created);
    let last_writers: HashMap<&String, &Run> = records.iter().map(|it| (&it.run.output, &*it.run)).collect();
    for (job, output) in &run.inputs {
        // Release 0.1.0 did not record the runs upstream.
        let is_later = |writer: &Run| match run.upstream.get(job) {
            Some(given) => writer.name != given.name,
            None => writer.created > run.created,
        };
        let change = match last_writers.get(output) {
            Some(writer) if is_later(writer) => format!("has been taken over by run {}", writer.name),
            Some(writer) if !backend.has_output(writer) => "has been removed".to_owned(),
            Some(_) => continue,
            None => "may have been removed with its run".to_owned(),
        };
        terminal.warning(&format!(
            "the output of {job} that {} was given {change}; `podwright run` makes it again",
            run.name
        ));
    }
    Ok(())
}

/// For the run whose folder is about to be taken over.
pub(super) async fn warn_of_live_readers(run: &Run, backend: &dyn Backend, terminal: &Terminal) -> Result<(), Failure> {
    let records = backend.list(RunFilter { workflow: Some(&run.plan.workflow), job: None }).await.explained()?;
    let mut live = records.iter().filter(|record| !record.status.is_finished());
    if let Some(reader) = live.find(|record| record.run.inputs.get(&run.plan.job) == Some(&run.output)) {
        terminal.warning(&format!(
            "run {} is still running, and may read what --resume writes to the output folder of {}",
            reader.run.name, run.name
        ));
    }
    Ok(())
}
