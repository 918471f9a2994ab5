//! The commands that run or plan the workflow's stages.

use std::sync::Arc;

use podwright_engine::{Failure, Outcome as StageOutcome, Report};
use podwright_launch::{Record, State};
use podwright_spec::{Backend, Job, RunLocation, Workflow};
use podwright_stages::{Goal, Launching, Outcome, Request, execute};
use serde_json::json;

use super::{runs, show};
use crate::arguments::{BuildFlags, GraphFormat, RunFlags};
use crate::invocation::{Fatal, Invocation, own_program};
use crate::summary::{JobSummary, Summary};
use crate::terminal::{draw_graph, stage_table};

fn request(invocation: &Invocation, flags: BuildFlags, summary: &mut Summary) -> Result<Request, Fatal> {
    let workflow = invocation.workflow()?;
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

async fn launch_request(invocation: &Invocation, flags: RunFlags, summary: &mut Summary) -> Result<Request, Fatal> {
    let named = flags.build.jobs.clone();
    let request = request(invocation, flags.build, summary)?;
    let (workflow, kind) = (&request.workflow, invocation.backend_kind(&request.workflow)?);
    workflow.check_for(kind, &request.jobs)?;
    let backend = invocation.backend(kind, &RunLocation::of(workflow)).await?;
    let mut resume = None;
    if let Some(name) = &flags.resume {
        let record = runs::load(&*backend, kind, name).await?;
        check_resume(&record, workflow, &request.jobs, flags.replace, &*backend)?;
        resume = Some(record);
    }
    let is_named = |job: &&Job| flags.rerun && (named.is_empty() || named.contains(&job.name));
    let rerun = request.jobs.iter().filter(is_named).map(|job| job.name.clone()).collect();
    let launching = Launching {
        kind,
        backend,
        machine: invocation.machine()?,
        rerun,
        resume,
        replace: flags.replace,
        detach: flags.detach,
    };
    Ok(Request { goal: Goal::Launch(Box::new(launching)), ..request })
}

fn check_resume(
    record: &Record,
    workflow: &Workflow,
    jobs: &[Job],
    replaces: bool,
    backend: &dyn podwright_launch::Backend,
) -> Result<(), Failure> {
    let run = &record.run;
    let (fault, hint) = if run.workflow != workflow.name || !jobs.iter().any(|job| job.name == run.job) {
        (format!("it is a run of {}/{}", run.workflow, run.job), "name a run of one of the jobs that are launched")
    } else if backend.output_folder(run).is_none() || (record.status.is_finished() && !backend.has_output(run)) {
        ("it has no output folder".to_owned(), "on Kubernetes, only runs with `storage` have one")
    } else if run.gang.backend == Backend::Kubernetes && run.gang.storage != workflow.storage {
        ("its output is on another `storage`".to_owned(), "use the storage that it had")
    } else if !record.status.is_finished() && !replaces {
        ("it is still running".to_owned(), "add --replace to cancel it first")
    } else {
        return Ok(());
    };
    Err(Failure::misuse(format!("cannot resume {}: {fault}", run.name), hint))
}

/// Runs the stages and puts their results in the summary.
async fn perform(request: Request, summary: &mut Summary) -> Result<Outcome, Fatal> {
    let backend = if let Goal::Launch(launching) = &request.goal { Some(Arc::clone(&launching.backend)) } else { None };
    summary.is_worth_a_page = !request.only_plan;
    let outcome = execute(request).await?;
    summary.uploaded_bytes = outcome.uploaded_bytes;
    summary.stages = outcome.stages.iter().map(Into::into).collect();
    for result in &outcome.jobs {
        let unlaunched = JobSummary::unlaunched(&result.job, &result.images);
        let job = match result.record.as_ref().zip(backend.as_ref()) {
            // A local run has images only if this call wrote them.
            Some((record, backend)) if record.run.gang.backend == Backend::Local => {
                let mut job = JobSummary::of_run(record, &**backend);
                job.ranks.iter_mut().zip(unlaunched.ranks).for_each(|(rank, built)| rank.image = built.image);
                job
            }
            Some((record, backend)) => JobSummary::of_run(record, &**backend),
            None => unlaunched,
        };
        if job.run.is_some() && job.state != State::Succeeded && summary.status != State::Cancelled {
            summary.status = job.state;
        }
        summary.jobs.insert(result.job.name.clone(), job);
    }
    Ok(outcome)
}

fn failures(stages: &[Report]) -> Result<(), Fatal> {
    let mut failures: Vec<Failure> = Vec::new();
    for failure in stages.iter().filter_map(|stage| stage.failure.as_ref()) {
        failures.extend(failures.iter().all(|known| known.message != failure.message).then(|| failure.clone()));
    }
    if failures.is_empty() { Ok(()) } else { Err(Fatal::Failures(failures)) }
}

async fn perform_and_report(
    invocation: &Invocation,
    request: Request,
    summary: &mut Summary,
) -> Result<Outcome, Fatal> {
    let outcome = perform(request, summary).await?;
    invocation.terminal.closing_table(summary);
    failures(&outcome.stages).map(|()| outcome)
}

pub(super) async fn run(invocation: &Invocation, flags: RunFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let request = launch_request(invocation, flags, summary).await?;
    perform_and_report(invocation, request, summary).await.map(drop)
}

pub(super) async fn build(invocation: &Invocation, flags: BuildFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let request = request(invocation, flags, summary)?;
    let outcome = perform_and_report(invocation, request, summary).await?;
    let mut images: Vec<&String> = Vec::new();
    for image in outcome.jobs.iter().flat_map(|job| job.images.iter().flatten()).filter(|_| !invocation.json) {
        if !images.contains(&image) {
            invocation.terminal.print(&format!("{image}\n"));
            images.push(image);
        }
    }
    Ok(())
}

pub(super) async fn render(invocation: &Invocation, flags: BuildFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let request = Request { goal: Goal::Render, ..request(invocation, flags, summary)? };
    request.workflow.check_for(Backend::Kubernetes, &request.jobs)?;
    let objects = perform_and_report(invocation, request, summary).await?.objects;
    if invocation.json {
        summary.more.insert("objects", json!(objects));
        return Ok(());
    }
    for object in objects {
        let yaml = serde_saphyr::to_string(&object)
            .map_err(|error| Failure::new(format!("cannot write YAML: {error}"), "use --json"))?;
        invocation.terminal.print(&format!("---\n{yaml}"));
    }
    Ok(())
}

async fn foresee(invocation: &Invocation, flags: RunFlags, summary: &mut Summary) -> Result<Vec<Report>, Fatal> {
    let request = Request { only_plan: true, ..launch_request(invocation, flags, summary).await? };
    invocation.terminal.close();
    let stages = perform(request, summary).await?.stages;
    if stages.iter().any(|stage| stage.outcome != StageOutcome::Cached) {
        summary.status = State::Pending;
    }
    Ok(stages)
}

pub(super) async fn plan(invocation: &Invocation, flags: RunFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let stages = foresee(invocation, flags, summary).await?;
    if !invocation.json {
        invocation.terminal.print(&stage_table(&summary.stages, true));
    }
    failures(&stages)
}

/// A stage that cannot be looked at, as when the network is away, is still drawn.
pub(super) async fn graph(
    invocation: &Invocation,
    build: BuildFlags,
    format: GraphFormat,
    summary: &mut Summary,
) -> Result<(), Fatal> {
    let stages = foresee(invocation, RunFlags { build, ..RunFlags::default() }, summary).await?;
    stages
        .iter()
        .filter(|stage| stage.failure.is_some())
        .for_each(|stage| invocation.terminal.warning(&format!("{}: {}", stage.id, stage.reason)));
    show(invocation, summary, draw_graph(&stages, format));
    Ok(())
}

pub(super) async fn lock(invocation: &Invocation, update: bool, summary: &mut Summary) -> Result<(), Fatal> {
    let request = Request { only_plan: true, ..request(invocation, BuildFlags::default(), summary)? };
    let pins = podwright_stages::lock(request, update).await?;
    for pin in &pins {
        invocation.terminal.progress(&format!(
            "{} {} at {}",
            if pin.changed { "pinned" } else { "kept" },
            pin.base,
            pin.digest
        ));
    }
    summary.more.insert("bases", pins.into_iter().map(|pin| (pin.base, pin.digest)).collect());
    Ok(())
}
