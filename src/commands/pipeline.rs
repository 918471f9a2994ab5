//! The commands that run or plan the workflow's stages.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::sync::Arc;

use podwright_engine::{Failure, Outcome as StageOutcome, Report};
use podwright_launch::{RunState, capabilities};
use podwright_spec::{Backend as BackendKind, declared_name};
use podwright_stages::{Goal, Outcome, Request, Session, execute};

use super::request::{build_request, launch_request};
use super::{latest, show, submissions};
use crate::arguments::{BuildFlags, GraphFormat, RunFlags};
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::summary::{JobSummary, RenderedObjects, Summary};
use crate::terminal::{cell_of_stage, counted, draw_graph, fold_graph, fold_stages, stage_table};

/// Runs the stages and puts their results in the summary.
async fn perform(request: Request, summary: &mut Summary) -> Result<Outcome, Fatal> {
    let backend = if let Goal::Launch(launching) = &request.goal { Some(Arc::clone(&launching.backend)) } else { None };
    summary.is_worth_a_page = !request.only_plan;
    if let Goal::Launch(launching) = &request.goal {
        for (job, record) in &launching.stand_ins {
            summary
                .jobs
                .insert(job.clone(), JobSummary { stood_in: true, ..JobSummary::of_run(record, &*launching.backend) });
        }
    }
    let outcome = execute(&Session::open(&request)?, request).await?;
    summary.uploaded_bytes = outcome.uploaded_bytes;
    summary.stages = outcome.stages.iter().map(Into::into).collect();
    for result in &outcome.jobs {
        let mut job = JobSummary::unlaunched(&result.job, &result.images);
        if let (Some(record), Some(backend)) = (&result.record, &backend) {
            job = JobSummary::of_run(record, &**backend);
            // A local run's record names no images, but this call may have exported some.
            for (summary, rank) in job.ranks.iter_mut().zip(&result.job.ranks) {
                if summary.image.is_none() {
                    summary.image = result.images[rank.shape].clone();
                }
            }
        }
        if job.run.is_some() && job.state != RunState::Succeeded && summary.status != RunState::Cancelled {
            summary.status = job.state;
        }
        summary.jobs.insert(result.job.name.clone(), job);
    }
    Ok(outcome)
}

/// Stages that fail in the same words are reported once, and of a sweep's failed cells only the first few.
fn failures(stages: &[Report]) -> Result<(), Fatal> {
    const MOST_CELLS_EXPLAINED: usize = 3;
    let mut messages = HashSet::new();
    let mut failures = Vec::new();
    let mut failed_cells: BTreeMap<&str, usize> = BTreeMap::new();
    for stage in stages {
        let Some(failure) = stage.failure.as_ref().filter(|failure| messages.insert(&failure.message)) else {
            continue;
        };
        if let Some(cell) = cell_of_stage(&stage.id) {
            let count = failed_cells.entry(declared_name(cell)).or_default();
            *count += 1;
            if *count > MOST_CELLS_EXPLAINED {
                continue;
            }
        }
        failures.push(failure.clone());
    }
    for (job, count) in failed_cells.into_iter().filter(|(_, count)| *count > MOST_CELLS_EXPLAINED) {
        let message = format!("{} of {job} failed", counted(count - MOST_CELLS_EXPLAINED, "more cell"));
        failures.push(Failure::new(
            message,
            "`podwright status RUN` says why a run failed, and --json does so for every cell",
        ));
    }
    if failures.is_empty() { Ok(()) } else { Err(Fatal::Failures(failures)) }
}

async fn perform_and_report(
    invocation: &Invocation,
    request: Request,
    summary: &mut Summary,
) -> Result<Outcome, Fatal> {
    if matches!(request.goal, Goal::Launch(_)) {
        invocation.terminal.expect_cells(&request.jobs);
    }
    let outcome = perform(request, summary).await?;
    latest::note(invocation, &Vec::from_iter(outcome.jobs.iter().filter_map(|job| job.record.as_ref())));
    invocation.terminal.closing_table(summary);
    failures(&outcome.stages).map(|()| outcome)
}

pub(super) async fn run(invocation: &Invocation, flags: RunFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let request = launch_request(invocation, flags, summary).await?;
    perform_and_report(invocation, request, summary).await.map(drop)
}

pub(super) async fn submit(invocation: &Invocation, flags: RunFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let mut request = launch_request(invocation, RunFlags { detach: false, ..flags }, summary).await?;
    let kind = invocation.backend_kind(&request.workflow)?;
    if let Goal::Launch(launching) = request.goal {
        request.goal = Goal::Submit(launching);
    }
    if let Some(submitted) = perform_and_report(invocation, request, summary).await?.submitted {
        submissions::announce(invocation, &submitted, kind, summary);
    }
    Ok(())
}

pub(super) async fn build(invocation: &Invocation, flags: BuildFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let request = build_request(invocation, flags, summary)?;
    let outcome = perform_and_report(invocation, request, summary).await?;
    let mut printed = HashSet::new();
    for image in outcome.jobs.iter().flat_map(|job| job.images.iter().flatten()) {
        if !invocation.json && printed.insert(image) {
            invocation.terminal.print(&format!("{image}\n"));
        }
    }
    Ok(())
}

pub(super) async fn render(invocation: &Invocation, flags: BuildFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let mut request = build_request(invocation, flags, summary)?;
    let named = invocation.backend_kind(&request.workflow).ok();
    let kind = named.filter(|kind| capabilities(*kind).is_cluster).unwrap_or(BackendKind::CLUSTER);
    request.goal = Goal::Render(kind);
    request.workflow.check_for(capabilities(kind).with(&request.workflow).needs(), &request.jobs)?;
    let manifests = perform_and_report(invocation, request, summary).await?.manifests;
    if capabilities(kind).has_batch_jobs {
        let scripts: Vec<&str> = manifests.iter().filter_map(|manifests| manifests.script()).collect();
        if invocation.json {
            summary.more.insert("scripts", scripts.into());
        } else {
            invocation.terminal.print(&scripts.join("\n"));
        }
        return Ok(());
    }
    if invocation.json {
        summary.objects = Some(RenderedObjects(manifests));
        return Ok(());
    }
    let mut stdout = invocation.terminal.buffered_stdout();
    for object in manifests.iter().flat_map(|manifests| manifests.objects()) {
        let yaml = serde_saphyr::to_string(&object)
            .map_err(|error| Failure::new(format!("cannot write YAML: {error}"), "use --json"))?;
        // A reader that has left needs no more.
        if write!(stdout, "---\n{yaml}").is_err() || invocation.interrupt.is_cancelled() {
            break;
        }
    }
    Ok(())
}

async fn plan_stages(invocation: &Invocation, flags: RunFlags, summary: &mut Summary) -> Result<Vec<Report>, Fatal> {
    let request = Request { only_plan: true, ..launch_request(invocation, flags, summary).await? };
    invocation.terminal.close();
    let stages = perform(request, summary).await?.stages;
    if stages.iter().any(|stage| stage.outcome != StageOutcome::Cached) {
        summary.status = RunState::Pending;
    }
    Ok(stages)
}

pub(super) async fn plan(invocation: &Invocation, flags: RunFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let stages = plan_stages(invocation, flags, summary).await?;
    if !invocation.json {
        let rows = if invocation.terminal.shows_every_cell() { &summary.stages } else { &fold_stages(&summary.stages) };
        invocation.terminal.print(&stage_table(rows, true));
    }
    failures(&stages)
}

/// A stage that cannot be looked at, as without a network, is still drawn.
pub(super) async fn graph(
    invocation: &Invocation,
    build: BuildFlags,
    format: GraphFormat,
    summary: &mut Summary,
) -> Result<(), Fatal> {
    let stages = plan_stages(invocation, RunFlags { build, ..RunFlags::default() }, summary).await?;
    for stage in stages.iter().filter(|stage| stage.failure.is_some()) {
        invocation.terminal.warning(&format!("{}: {}", stage.id, stage.reason));
    }
    let stages = if invocation.terminal.shows_every_cell() { stages } else { fold_graph(&stages) };
    show(invocation, summary, draw_graph(&stages, format));
    Ok(())
}

pub(super) async fn lock(invocation: &Invocation, update: bool, summary: &mut Summary) -> Result<(), Fatal> {
    let request = Request { only_plan: true, ..build_request(invocation, BuildFlags::default(), summary)? };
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
