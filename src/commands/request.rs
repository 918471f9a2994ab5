//! Turns a command's flags into a request for the stages, and refuses flags that do not fit the workflow or its runs.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use podwright_engine::Failure;
use podwright_launch::{Backend, RunRecord, capabilities};
use podwright_spec::{Job, RunLocation, Workflow};
use podwright_stages::{Goal, Launching, Request};

use super::left_out_cells::warn_of_left_out_cells;
use super::{runs, stand_ins, takeover};
use crate::arguments::{BuildFlags, RunFlags};
use crate::fatal::Fatal;
use crate::invocation::{Invocation, own_program};
use crate::summary::Summary;

pub(super) fn build_request(
    invocation: &Invocation,
    flags: BuildFlags,
    summary: &mut Summary,
) -> Result<Request, Fatal> {
    request_for(invocation, invocation.workflow()?, flags, summary)
}

fn request_for(
    invocation: &Invocation,
    workflow: Workflow,
    flags: BuildFlags,
    summary: &mut Summary,
) -> Result<Request, Fatal> {
    summary.workflow = Some(workflow.name.clone());
    Ok(Request {
        jobs: workflow.select(&flags.jobs)?.into_iter().cloned().collect(),
        goal: Goal::Build,
        only_plan: false,
        registry: invocation.registry(&workflow)?,
        oci_layout: flags.oci_layout.map(|folder| std::path::absolute(&folder).unwrap_or(folder)),
        locked: flags.locked,
        rebuild: flags.rebuild,
        cache_dir: invocation.cache_dir()?,
        state_dir: invocation.state_dir()?,
        program: own_program(),
        environment: invocation.environment.clone(),
        reporter: Arc::clone(&invocation.terminal) as _,
        cancel: invocation.interrupt.clone(),
        workflow,
    })
}

pub(super) async fn launch_request(
    invocation: &Invocation,
    mut flags: RunFlags,
    summary: &mut Summary,
) -> Result<Request, Fatal> {
    let mut workflow = invocation.workflow()?;
    let named_before = flags.build.jobs.len();
    workflow.append_arguments(&mut flags.build.jobs, &flags.arguments)?;
    if named_before > 0 && flags.build.jobs.len() > named_before {
        invocation
            .terminal
            .warning("every word after `--` names a job, so those are launched too; to pass such a word, use a param");
    }
    let names = flags.build.jobs.clone();
    let mut request = request_for(invocation, workflow, flags.build, summary)?;
    let workflow = &request.workflow;
    let kind = invocation.backend_kind(workflow)?;
    if flags.from.is_empty() {
        workflow.check_for(capabilities(kind).with(workflow).needs(), &request.jobs)?;
    }
    if capabilities(kind).has_batch_jobs && workflow.storage.is_some() {
        invocation
            .terminal
            .warning(&format!("the {kind} backend does not apply `storage`; outputs are under its `root`"));
    }
    let backend = invocation.backend(kind, &RunLocation::of(workflow)).await?;
    let mut stand_ins = BTreeMap::new();
    if !flags.from.is_empty() {
        let selection = stand_ins::select(workflow, &names, &flags.from, &*backend, invocation).await?;
        workflow.check_for(capabilities(kind).with(workflow).needs(), &selection.jobs)?;
        request.jobs = selection.jobs;
        stand_ins = selection.stand_ins;
    }
    if !capabilities(kind).has_pods {
        invocation.terminal.warnings(&workflow.commands_in_pods(&request.jobs));
    }
    let mut resume = None;
    if let Some(name) = &flags.resume {
        let record = runs::load(invocation, &*backend, kind, name).await?;
        check_resume(&record, workflow, &request.jobs, flags.replace, &*backend)?;
        takeover::warn_of_live_readers(&record.run, &*backend, &invocation.terminal).await?;
        resume = Some(record);
    }
    if flags.detach {
        check_detach(&request.jobs)?;
    }
    if flags.replace {
        warn_of_left_out_cells(&workflow.name, &request.jobs, &*backend, &invocation.terminal).await?;
    }
    let mut rerun = HashSet::new();
    if flags.rerun {
        rerun.extend(workflow.named(&names)?.into_iter().map(|job| job.name.clone()));
    }
    let launching = Launching {
        kind,
        backend,
        rerun,
        resume,
        stand_ins,
        replace: flags.replace,
        detach: flags.detach,
        flags_to_find_runs: invocation.flags_to_find_runs(kind),
    };
    Ok(Request { goal: Goal::Launch(Arc::new(launching)), ..request })
}

/// Once the command has returned, nothing would start the cells that wait for a slot.
fn check_detach(jobs: &[Job]) -> Result<(), Failure> {
    let needed: HashSet<&String> = jobs.iter().flat_map(|job| &job.needs).collect();
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    for job in jobs {
        *counts.entry(job.declared_name()).or_default() += 1;
    }
    for job in jobs.iter().filter(|job| !needed.contains(&job.name)) {
        let name = job.declared_name();
        let limit = job.cell.as_ref().and_then(|cell| cell.max_parallel);
        if let Some(limit) = limit.filter(|limit| counts[name] > *limit as usize) {
            let message =
                format!("--detach cannot keep the {} cells of {name} to `maxParallel: {limit}`", counts[name]);
            return Err(Failure::misuse(message, "`podwright submit` starts each in its turn, and returns at once"));
        }
    }
    Ok(())
}

fn check_resume(
    record: &RunRecord,
    workflow: &Workflow,
    jobs: &[Job],
    replaces: bool,
    backend: &dyn Backend,
) -> Result<(), Failure> {
    let run = &record.run;
    let (fault, hint) = if run.plan.workflow != workflow.name || !jobs.iter().any(|job| job.name == run.plan.job) {
        (
            format!("it is a run of {}/{}", run.plan.workflow, run.plan.job),
            "name a run of one of the jobs that are launched",
        )
    } else if backend.output_folder(run).is_none() {
        ("it has no output folder".to_owned(), "on Kubernetes, only runs with `storage` have one")
    } else if record.status.is_finished() && !backend.has_output(run) {
        ("its output folder has been removed".to_owned(), "launch the job without --resume")
    } else if capabilities(run.gang().backend).has_pods && run.gang().storage != workflow.storage {
        ("its output is on another `storage`".to_owned(), "set `storage` back to what that run had")
    } else if !record.status.is_finished() && !replaces {
        ("it is still running".to_owned(), "add --replace to cancel it first")
    } else {
        return Ok(());
    };
    Err(Failure::misuse(format!("cannot resume {}: {fault}", run.name), hint))
}
