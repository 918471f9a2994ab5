//! What the user is told of a run that has not succeeded.

use podwright_engine::Failure;
use podwright_launch::{Cause, Fault, FaultKind, Gang, RunRecord, RunState, capabilities};
use podwright_spec::Restarts;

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
            let mut hints = Vec::from_iter(remedy(run.gang(), cause));
            if let Some(rank) = cause.rank
                && (cause.exit_code.is_some() || cause.fault.kind() == FaultKind::Stall)
            {
                hints.push(format!("its whole log: podwright logs {name} --rank {rank}{backend_flag}"));
            }
            Some(Failure::new(message, hints.join("; ")))
        }
        (RunState::Pending | RunState::Running, _) => Some(Failure::new(
            format!("run {name} is still running"),
            format!("`podwright wait {name}{backend_flag}` follows it, and `podwright cancel` ends it"),
        )),
        (RunState::Failed, None) => Some(Failure::new(format!("run {name} failed"), "")),
        (RunState::Cancelled, _) => Some(Failure::new(format!("run {name} was cancelled"), "")),
    }
}

fn remedy(gang: &Gang, cause: &Cause) -> Option<String> {
    if cause.fault == Fault::InvalidValues {
        return Some("write `name=value` lines there, and keep anything larger in $PODWRIGHT_OUTPUT".to_owned());
    }
    if gang.dev.is_some() {
        return None;
    }
    if gang.is_fatal(cause.fault, cause.exit_code) {
        return Some("`fatalExitCodes` has this code, so the gang does not restart".to_owned());
    }
    if cause.fault.kind() != FaultKind::Disruption {
        return None;
    }
    Some(match gang.policy.restarts {
        Restarts::Total(_) => "`restarts: {disruptions: 10}` restarts the gang after a disruption like this".to_owned(),
        Restarts::ByKind { disruptions, .. } => format!("the job's `disruptions: {disruptions}` are used up"),
    })
}
