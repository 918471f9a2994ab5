//! One pass over a workflow: turns it into a graph of stages, runs that, and gathers the results.

mod bases;
mod dev;
mod images;
mod launches;
mod own_image;

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use podwright_engine::{Execution, Failure, Graph, Report};
use podwright_launch::Delivery;
use podwright_spec::Job;

pub(crate) use self::dev::{BuiltShape, build_job};
use self::images::ImageStages;
use self::launches::{LaunchStages, merge_plan_reports};
pub use self::own_image::push_own_program;
use crate::context::Context;
use crate::launch::{self, JobBuilds, ShapeBuild};
use crate::request::{Goal, JobResult, Outcome, Request};
use crate::session::Session;

/// Builders use all cores themselves, and most other stages wait for the network.
const STAGES_AT_ONCE: usize = 8;

pub async fn execute(session: &Arc<Session>, request: Request) -> Result<Outcome, Failure> {
    let context = Arc::new(Context::new(session, request));
    let request = &context.request;
    let mut graph = Graph::default();
    let mut images = ImageStages::new(&context)?;
    let mut jobs = Vec::new();
    let mut declared_names = HashSet::new();
    for job in &request.jobs {
        // A sweep's images are named after the job, apart from those that only its later cells have.
        let label = if declared_names.insert(job.declared_name()) { job.declared_name() } else { &job.name };
        jobs.push(Arc::new(add_builds(&context, &mut graph, &mut images, job, label)?));
    }
    let mut launches = None;
    if let Goal::Launch(launching) | Goal::Submit(launching) = &request.goal {
        launches = Some(LaunchStages::add(&context, launching, &mut graph, &mut images, &jobs)?);
    }
    if context.delivery() == Some(Delivery::Files) && context.runs_on_this_machine() {
        request
            .reporter
            .note("local run: ranks are processes on this machine, and base images are not used".to_owned());
    }

    let mut outcome =
        Outcome { stages: merge_plan_reports(execution(&context).run(graph).await?), ..Outcome::default() };
    let has_succeeded = outcome.stages.iter().all(|stage| stage.failure.is_none()) && !request.cancel.is_cancelled();
    if let Goal::Render(backend) = request.goal
        && has_succeeded
    {
        outcome.manifests = launch::render(&context, backend, &jobs)?;
    }
    for builds in &jobs {
        outcome.jobs.push(JobResult {
            job: builds.job.clone(),
            images: builds.shapes.iter().map(|shape| shape.image()?.name(&context).ok()).collect(),
            record: launches.as_ref().and_then(|launches| launches.record(&builds.job.name)),
        });
    }
    outcome.submitted = launches.as_ref().and_then(LaunchStages::submitted);
    outcome.uploaded_bytes = context.uploader.as_ref().map_or(0, |uploader| uploader.uploaded_bytes());
    outcome.uploaded_bytes += context.sent_bytes.load(Ordering::Relaxed);
    // Freeing a large workspace's entries takes a while, and the caller need not wait for it.
    let results = (jobs, images.into_results());
    tokio::spawn(async move { drop(results) });
    Ok(outcome)
}

fn execution(context: &Context) -> Execution {
    Execution {
        store: context.store.clone(),
        scope: context.scope(),
        parallelism: STAGES_AT_ONCE,
        progress: Arc::clone(&context.request.reporter) as _,
        cancel: context.request.cancel.clone(),
    }
}

/// Stages that fail in the same words are reported once.
pub(crate) fn failures_of(stages: &[Report]) -> Vec<Failure> {
    let mut messages = HashSet::new();
    let failures = stages.iter().filter_map(|stage| stage.failure.as_ref());
    failures.filter(|failure| messages.insert(&failure.message)).cloned().collect()
}

fn add_builds(
    context: &Context,
    graph: &mut Graph,
    images: &mut ImageStages,
    job: &Job,
    label: &str,
) -> Result<JobBuilds, Failure> {
    let mut shapes = Vec::new();
    for (shape, name) in job.shapes.iter().zip(shape_names(job, label)) {
        if context.delivery() == Some(Delivery::Files) {
            let builds = images.local_files(graph, &shape.image);
            let mut exported_image = None;
            if context.makes_images() {
                exported_image = Some(images.image(graph, &shape.image, &name)?);
            }
            shapes.push(ShapeBuild::Files { builds, exported_image });
        } else {
            shapes.push(ShapeBuild::Image(images.image(graph, &shape.image, &name)?));
        }
    }
    Ok(JobBuilds { job: job.clone(), shapes })
}

/// In stage ids, a shape is named after the first rank that has it.
fn shape_names(job: &Job, label: &str) -> Vec<String> {
    let mut names = vec![String::new(); job.shapes.len()];
    for rank in &job.ranks {
        if names[rank.shape].is_empty() {
            names[rank.shape] = match rank.index {
                0 => format!("{label}/{}", rank.role),
                index => format!("{label}/{}[{index}]", rank.role),
            };
        }
    }
    names
}
