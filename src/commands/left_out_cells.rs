//! `--replace` cancels only the runs of the cells that are launched. Users are told of the others, which may hold GPUs.

use std::collections::{BTreeSet, HashSet};

use podwright_engine::Failure;
use podwright_launch::{Backend, RunFilter};
use podwright_spec::Job;
use podwright_stages::Explain;

use crate::terminal::{Terminal, counted};

pub(super) async fn warn_of_left_out_cells(
    workflow: &str,
    jobs: &[Job],
    backend: &dyn Backend,
    terminal: &Terminal,
) -> Result<(), Failure> {
    let launched: HashSet<&String> = jobs.iter().map(|job| &job.name).collect();
    let swept: BTreeSet<&str> = jobs.iter().filter(|job| job.cell.is_some()).map(Job::declared_name).collect();
    for job in swept {
        let mut records = backend.list(RunFilter { workflow: Some(workflow), job: Some(job) }).await.explained()?;
        records.retain(|record| !record.status.is_finished() && !launched.contains(&record.run.plan.job));
        if let Some(first) = records.iter().map(|record| &record.run.plan.job).min() {
            terminal.warning(&format!(
                "--replace leaves {} of other cells alone, such as {first}; `podwright cancel {job}` ends every cell",
                counted(records.len(), "live run")
            ));
        }
    }
    Ok(())
}
