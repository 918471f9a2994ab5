//! What each warm rank runs now, which may differ from what it was launched with.

use std::sync::Arc;

use super::code::ShapeCode;
use super::protocol::Program;
use crate::backend::Backend;
use crate::caller_variables::CallerVariables;
use crate::error::Error;
use crate::plan::JobPlan;
use crate::record::{Run, RunRecord};

/// One for each rank. A variable is sent only if it has changed, so that a pod's own settings keep their effect.
pub(super) fn programs(
    backend: &dyn Backend,
    RunRecord { run, status }: &RunRecord,
    plan: &Arc<JobPlan>,
    code: &[ShapeCode],
    leader_address: &str,
    variables: &CallerVariables,
) -> Result<Vec<Program>, Error> {
    let variables = variables.passed_to(plan)?;
    let at_launch = backend.processes(run, status.attempt, leader_address)?;
    let now = backend.processes(&Run { plan: Arc::clone(plan), ..Run::clone(run) }, status.attempt, leader_address)?;
    let mut programs = Vec::new();
    for (rank, (mut process, at_launch)) in now.into_iter().zip(at_launch).enumerate() {
        process.env.retain(|name, value| at_launch.env.get(name) != Some(value));
        // The caller's may be newer than those of the `dev` that launched the rank.
        let passed =
            variables.expose().filter(|(name, _)| plan.gang.shape(rank).settings.pass_env.iter().any(|it| it == name));
        process.env.extend(passed.map(|(name, value)| (name.to_owned(), value.to_owned())));
        let image = &code[plan.gang.ranks[rank].shape];
        let command = match process.command {
            None => image.image_command.clone(),
            Some(words) if plan.gang.shape(rank).settings.keeps_entrypoint => {
                [&image.image_entrypoint[..], &words].concat()
            }
            Some(words) => words,
        };
        let stop_grace_seconds = plan.gang.policy.stop_grace_seconds;
        programs.push(Program { command, variables: process.env, stop_grace_seconds, has_terminal: false });
    }
    Ok(programs)
}
