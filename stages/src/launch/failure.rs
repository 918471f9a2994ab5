//! What the user is told of a run that has not succeeded.

use podwright_engine::Failure;
use podwright_launch::{RunRecord, RunState, capabilities};

/// `None` for a run that has succeeded.
pub fn failure_of(RunRecord { run, status }: &RunRecord) -> Option<Failure> {
    let name = &run.name;
    let backend = run.gang().backend;
    let backend_flag = if capabilities(backend).is_cluster { format!(" --backend {backend}") } else { String::new() };
    match (status.state(), status.causes.last()) {
        (RunState::Succeeded, _) => None,
        (RunState::Failed, Some(cause)) => {
            let mut message = format!("job {} failed: {}", run.plan.job, cause.describe(run.gang()));
            for line in &cause.last_lines {
                message += &format!("\n  | {line}");
            }
            let hint = match cause.rank {
                Some(rank) if cause.exit_code.is_some() => {
                    format!("its whole log: podwright logs {name} --rank {rank}{backend_flag}")
                }
                _ => String::new(),
            };
            Some(Failure::new(message, hint))
        }
        (RunState::Pending | RunState::Running, _) => Some(Failure::new(
            format!("run {name} is still running"),
            format!("`podwright wait {name}{backend_flag}` follows it, and `podwright cancel` ends it"),
        )),
        (RunState::Failed, None) => Some(Failure::new(format!("run {name} failed"), "")),
        (RunState::Cancelled, _) => Some(Failure::new(format!("run {name} was cancelled"), "")),
    }
}
