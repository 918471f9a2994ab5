//! Turns a workflow into a graph of stages, runs it, and gathers the results.

mod images;

use std::collections::HashMap;
use std::sync::Arc;

use podwright_engine::{Execution, Failure, Graph, Handle, StageIndex};
use podwright_spec::{Backend, Job};

use self::images::ImageStages;
use crate::context::Context;
use crate::launch::{self, Launch, Launched, RankImage, Supervisor, Wiring};
use crate::request::{Goal, JobResult, Outcome, Request};

/// Builders use all cores themselves, and most other stages wait for the network.
const STAGES_AT_ONCE: usize = 8;

pub async fn execute(request: Request) -> Result<Outcome, Failure> {
    let context = Arc::new(Context::new(request)?);
    let request = &context.request;
    let mut lowering = Lowering {
        context: &context,
        graph: Graph::default(),
        images: ImageStages::new(&context)?,
        launches: HashMap::new(),
        supervisor: None,
    };
    let wirings: Vec<Arc<Wiring>> =
        request.jobs.iter().map(|job| lowering.job(job).map(Arc::new)).collect::<Result<_, _>>()?;
    if context.launching().is_some() {
        let git = launch::ask_git(&context);
        wirings.iter().try_for_each(|wiring| lowering.launch(wiring, git.clone()))?;
    }
    if context.runs_on(Backend::Local) {
        request
            .reporter
            .note("local run: ranks are processes on this machine, and base images are not used".to_owned());
    }

    let execution = Execution {
        store: context.store.clone(),
        scope: context.scope(),
        parallelism: STAGES_AT_ONCE,
        progress: Arc::clone(&request.reporter) as _,
        cancel: request.cancel.clone(),
    };
    let stages = execution.run(lowering.graph).await?;
    let is_whole = stages.iter().all(|stage| stage.failure.is_none()) && !request.cancel.is_cancelled();
    let objects =
        if matches!(request.goal, Goal::Render) && is_whole { launch::render(&context, &wirings)? } else { Vec::new() };
    let jobs = wirings.iter().map(|wiring| JobResult {
        job: wiring.job.clone(),
        images: wiring.images.iter().map(|image| image.as_ref()?.name(&context).ok()).collect(),
        record: context.records.lock().remove(&wiring.job.name),
    });
    let uploaded_bytes = context.uploader.as_ref().map_or(0, |uploader| uploader.uploaded_bytes());
    let outcome = Outcome { jobs: jobs.collect(), stages, uploaded_bytes, objects };
    // Freeing a large workspace's entries takes a while, and the caller need not wait for it.
    let results = (wirings, lowering.images.into_results());
    tokio::spawn(async move { drop(results) });
    Ok(outcome)
}

struct Lowering<'a> {
    context: &'a Arc<Context>,
    graph: Graph,
    images: ImageStages<'a>,
    launches: HashMap<String, Handle<Launched>>,
    supervisor: Option<Supervisor>,
}

impl Lowering<'_> {
    fn job(&mut self, job: &Job) -> Result<Wiring, Failure> {
        let mut wiring = Wiring { job: job.clone(), images: Vec::new(), files: Vec::new() };
        for (position, shape) in job.shapes.iter().enumerate() {
            // An image is known by the first rank that has it.
            let user = job.ranks.iter().find(|rank| rank.shape == position).map_or_else(String::new, |rank| match rank
                .index
            {
                0 => format!("{}/{}", job.name, rank.role),
                index => format!("{}/{}[{index}]", job.name, rank.role),
            });
            let is_local = self.context.runs_on(Backend::Local);
            wiring.files.push(if is_local {
                self.images.local_files(&mut self.graph, &shape.image)
            } else {
                Vec::new()
            });
            wiring.images.push(if self.context.makes_images() {
                Some(self.images.image(&mut self.graph, &shape.image, &user)?)
            } else {
                None
            });
        }
        Ok(wiring)
    }

    fn supervisor(&mut self) -> Result<Supervisor, Failure> {
        if let Some(image) = &self.context.request.workflow.kubernetes.supervisor_image {
            return Ok(Supervisor::Named(image.clone()));
        }
        if let Some(known) = &self.supervisor {
            return Ok(known.clone());
        }
        let image = self.images.own_program(&mut self.graph)?;
        Ok(self.supervisor.insert(Supervisor::Own(image)).clone())
    }

    fn launch(&mut self, wiring: &Arc<Wiring>, git: launch::GitAnswer) -> Result<(), Failure> {
        let (context, job) = (Arc::clone(self.context), &wiring.job);
        let is_last = !context.request.jobs.iter().any(|other| other.needs.contains(&job.name));
        let detach = is_last && context.launching().is_some_and(|launching| launching.detach);
        let supervisor = if detach && context.runs_on(Backend::Kubernetes) { Some(self.supervisor()?) } else { None };
        let needs: Vec<Handle<Launched>> =
            job.needs.iter().filter_map(|need| self.launches.get(need).cloned()).collect();
        let own_image = supervisor
            .iter()
            .filter_map(|supervisor| if let Supervisor::Own(image) = supervisor { Some(image) } else { None });
        let images = wiring.images.iter().flatten().chain(own_image).map(RankImage::last_stage);
        let after: Vec<StageIndex> = images
            .chain(wiring.files.iter().flatten().map(Handle::index))
            .chain(needs.iter().map(Handle::index))
            .collect();
        let stage = Launch { context, wiring: Arc::clone(wiring), needs, detach, supervisor, git };
        self.launches.insert(job.name.clone(), self.graph.add(format!("launch:{}", job.name), after, stage));
        Ok(())
    }
}
