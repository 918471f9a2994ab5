//! What the user is told of a run that has not succeeded.

use podwright_engine::Failure;
use podwright_launch::{Cause, Fault, FaultKind, Gang, RunRecord, RunState, capabilities};
use podwright_spec::Restarts;

/// `None` for a run that has succeeded. Each command in a hint ends with `flags_to_find_runs`.
pub fn failure_of(RunRecord { run, status }: &RunRecord, flags_to_find_runs: &str) -> Option<Failure> {
    let name = &run.name;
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
                hints.push(format!("its whole log: podwright logs {name} --rank {rank}{flags_to_find_runs}"));
            }
            Some(Failure::new(message, hints.join("; ")))
        }
        (RunState::Pending | RunState::Running, _) => Some(Failure::new(
            format!("run {name} is still running"),
            format!("`podwright wait {name}{flags_to_find_runs}` follows it, and `podwright cancel` ends it"),
        )),
        (RunState::Failed, None) => Some(Failure::new(
            format!("run {name} failed"),
            format!("`podwright logs {name}{flags_to_find_runs}` shows its output"),
        )),
        (RunState::Cancelled, _) => Some(Failure::new(format!("run {name} was cancelled"), "")),
    }
}

fn setting_to_change(fault: Fault) -> Option<&'static str> {
    match fault {
        Fault::OutOfMemory => Some("raise `memory` in the role's `resources`, or have the program use less"),
        Fault::StorageLimit => Some("raise `ephemeral-storage` in the role's `resources`, or write to a volume"),
        Fault::Stalled => Some("if it was at work in silence, raise `stallTimeout`, or have it print its progress"),
        Fault::CannotStart => {
            Some("check the role's `image` and `command`, and what it mounts or takes variables from")
        }
        Fault::StartTimeout => Some("check that a node can run the role, or raise the job's `startTimeout`"),
        Fault::Timeout => Some("raise the job's `timeout`; --resume RUN goes on in that run's output folder"),
        _ => None,
    }
}

fn remedy(gang: &Gang, cause: &Cause) -> Option<String> {
    if cause.fault == Fault::InvalidValues {
        return Some("write `name=value` lines there, and keep anything larger in $PODWRIGHT_OUTPUT".to_owned());
    }
    // On Slurm, each reason why a rank cannot start comes with its own remedy.
    if gang.dev.is_some() || (cause.fault == Fault::CannotStart && capabilities(gang.backend).has_batch_jobs) {
        return None;
    }
    if gang.is_fatal(cause.fault, cause.exit_code) {
        return Some("`fatalExitCodes` has this code, so the gang does not restart".to_owned());
    }
    if cause.fault.kind() != FaultKind::Disruption {
        return setting_to_change(cause.fault).map(str::to_owned);
    }
    Some(match gang.policy.restarts {
        Restarts::Total(_) => "`restarts: {disruptions: 10}` restarts the gang after a disruption like this".to_owned(),
        Restarts::ByKind { disruptions, .. } => format!("the job's `disruptions: {disruptions}` are used up"),
    })
}
