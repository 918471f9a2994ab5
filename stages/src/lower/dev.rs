//! One pass for `dev`, over one job. It stops after the builds, unless new ranks are to be launched.

use std::sync::Arc;

use podwright_engine::{Failure, Graph, Handle};
use podwright_launch::{Delivery, JobPlan};
use podwright_spec::{Backend as BackendKind, Job};

use super::images::ImageStages;
use super::{add_builds, execution, failures_of};
use crate::base::Base;
use crate::builders::Built;
use crate::context::Context;
use crate::launch::{JobBuilds, Plan, ShapeBuild, StagedPayloads};

pub(crate) struct BuiltJob {
    /// Its payloads can be run only after a pass for a launch.
    pub plan: JobPlan,
    pub shapes: Vec<BuiltShape>,
    /// Keeps the payloads from `gc`.
    pub staged: Arc<StagedPayloads>,
}

pub(crate) struct BuiltShape {
    /// `None` without an image.
    pub base: Option<Arc<Base>>,
    pub builds: Vec<Arc<Built>>,
    /// Only in an image for a launch.
    pub agent: Option<Arc<Built>>,
}

struct ShapeStages {
    base: Option<Handle<Base>>,
    builds: Vec<Handle<Built>>,
    agent: Option<Handle<Built>>,
}

pub(crate) async fn build_job(
    context: &Arc<Context>,
    backend: BackendKind,
    job: &Job,
) -> Result<BuiltJob, Vec<Failure>> {
    let one = |failure| vec![failure];
    let is_for_launch = context.dev.as_ref().is_some_and(|dev| dev.is_for_launch);
    let mut graph = Graph::default();
    let mut images = ImageStages::new(context).map_err(one)?;
    let mut shapes = Vec::new();
    for shape in &job.shapes {
        shapes.push(if context.delivery() == Some(Delivery::Files) {
            ShapeStages { base: None, builds: images.local_files(&mut graph, &shape.image), agent: None }
        } else {
            let (base, builds) = images.base_and_builds(&mut graph, &shape.image).map_err(one)?;
            let agent = is_for_launch.then(|| images.agent(&mut graph, &base));
            ShapeStages { base: Some(base), builds, agent }
        });
    }
    let staged = Arc::default();
    let mut plan_stage = None;
    if is_for_launch {
        let builds = Arc::new(add_builds(context, &mut graph, &mut images, job, &job.name).map_err(one)?);
        let after = builds.last_stages();
        let (context, staged) = (Arc::clone(context), Arc::clone(&staged));
        let plan = Plan { context, backend, builds, has_dependents: false, supervisor: None, staged };
        plan_stage = Some(graph.add(format!("launch:{} (plan)", job.name), after, plan));
    }

    let failures = failures_of(&execution(context).run(graph).await.map_err(one)?);
    if !failures.is_empty() || context.request.cancel.is_cancelled() {
        return Err(failures);
    }
    let plan = match plan_stage {
        Some(stage) => JobPlan::clone(&*stage.get().map_err(one)?),
        None => {
            let builds = JobBuilds { job: job.clone(), shapes: shapes.iter().map(ShapeStages::unpacked).collect() };
            builds.plan(context, backend).map_err(one)?
        }
    };
    let shapes = shapes.iter().map(ShapeStages::outputs).collect::<Result<_, _>>().map_err(one)?;
    Ok(BuiltJob { plan, shapes, staged })
}

impl ShapeStages {
    fn unpacked(&self) -> ShapeBuild {
        match &self.base {
            Some(base) => ShapeBuild::OnlyBase(base.clone()),
            None => ShapeBuild::Files { builds: self.builds.clone(), exported_image: None },
        }
    }

    fn outputs(&self) -> Result<BuiltShape, Failure> {
        Ok(BuiltShape {
            base: self.base.as_ref().map(Handle::get).transpose()?,
            builds: self.builds.iter().map(Handle::get).collect::<Result<_, _>>()?,
            agent: self.agent.as_ref().map(Handle::get).transpose()?,
        })
    }
}
