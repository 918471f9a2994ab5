//! The stage that ends a job's building with its plan, and puts what the plan names where the backend finds it.
//!
//! It does not wait for the jobs upstream. So an edit made while those run does not reach this launch.

use std::sync::Arc;

use podwright_engine::{Digest, Failure, Key, Lookup, Produced, Stage, StageKey, blocking};
use podwright_launch::{Delivery, GcGuard, JobPlan, StateFolder, SupervisorImage};
use podwright_spec::Backend as BackendKind;

use super::job_builds::{JobBuilds, RankImage, ShapeBuild, outputs};
use super::load::load_image;
use super::local_files::{LocalFiles, StoredTree};
use super::send::send_bundle;
use crate::context::Context;
use crate::explain::Explain;
use crate::once::Once;
use crate::request::Goal;

/// Where a detached run's supervisor gets its image.
#[derive(Clone)]
pub(crate) enum SupervisorSource {
    Named(String),
    OwnProgram(RankImage),
}

/// What the plans of one pass have stored or loaded. `gc` leaves the files alone until this is dropped.
#[derive(Default)]
pub(crate) struct StagedPayloads {
    files: Once<Digest, Arc<GcGuard>>,
    images: Once<String, ()>,
}

pub(crate) struct Plan {
    pub context: Arc<Context>,
    pub backend: BackendKind,
    pub builds: Arc<JobBuilds>,
    pub has_dependents: bool,
    pub supervisor: Option<SupervisorSource>,
    pub staged: Arc<StagedPayloads>,
}

impl Plan {
    async fn make(&self) -> Result<JobPlan, Failure> {
        let context = &self.context;
        let mut plan = self.builds.plan(context, self.backend)?;
        plan.has_dependents = self.has_dependents;
        plan.supervisor_image = match &self.supervisor {
            None => None,
            Some(SupervisorSource::Named(name)) => Some(SupervisorImage { name: name.clone(), architecture: None }),
            Some(SupervisorSource::OwnProgram(image)) => {
                Some(SupervisorImage { name: image.name(context)?, architecture: Some(image.architecture()?) })
            }
        };
        if context.delivery() == Some(Delivery::LoadedImage) && !context.request.only_plan {
            plan.gang.engine = Some(context.session.container_engine().await?.program);
        }
        Ok(plan)
    }

    async fn deliver(&self, plan: &JobPlan) -> Result<(), Failure> {
        let context = &self.context;
        if let Goal::Launch(launching) | Goal::Submit(launching) = &context.request.goal
            && let Some(store) = launching.backend.bundles()
        {
            for (build, shape) in self.builds.shapes.iter().zip(&plan.gang.shapes) {
                let id = shape.payload.bundle_id().to_owned();
                self.staged.images.get(id.clone(), send_bundle(context, store, &id, build)).await?;
            }
            return Ok(());
        }
        for shape in &self.builds.shapes {
            match shape {
                ShapeBuild::Files { builds, .. } => {
                    for tree in LocalFiles::new(&outputs(builds)?).into_trees() {
                        self.staged.files.get(tree.id, self.store_tree(tree)).await?;
                    }
                }
                ShapeBuild::Image(image) if context.delivery() == Some(Delivery::LoadedImage) => {
                    let engine = context.session.container_engine().await?;
                    let name = image.name(context)?;
                    let patched = image.patched.get()?;
                    self.staged.images.get(name.clone(), load_image(context, &engine, &patched, &name)).await?;
                }
                // Its push stage has put it in the registry.
                ShapeBuild::Image(_) | ShapeBuild::OnlyBase(_) => {}
            }
        }
        Ok(())
    }

    async fn store_tree(&self, tree: StoredTree) -> Result<Arc<GcGuard>, Failure> {
        let store = self.context.store.clone();
        let state = StateFolder::new(self.context.request.state_dir.clone());
        let _lock = store.lock(tree.id).await?;
        blocking(move || {
            let id = tree.id.to_string();
            let _while_writing = state.hold_files(&id).explained()?;
            tree.write(&store, &state.files_folder(&id))?;
            // Held again, since repairing a damaged folder replaces it.
            state.hold_files(&id).explained().map(Arc::new)
        })
        .await
    }
}

/// A plan follows at once from the stages before it, so the lookup always has it.
impl Stage for Plan {
    type Facts = ();
    type Record = ();
    type Output = JobPlan;
    const KIND: &'static str = super::PLAN_KIND;
    const REVISION: u32 = 1;

    async fn observe(&self, key: &mut Key) -> Result<(), Failure> {
        key.add("the job", &self.builds.job.name);
        Ok(())
    }

    async fn lookup(&self, _: StageKey, _: &mut (), _: Option<()>) -> Result<Lookup<JobPlan>, Failure> {
        self.make().await.map(Lookup::Hit)
    }

    async fn after_hit(&self, _: StageKey, _: (), plan: &JobPlan) -> Result<(), Failure> {
        self.deliver(plan).await
    }

    async fn run(&self, _: StageKey, _: ()) -> Result<Produced<JobPlan, ()>, Failure> {
        Err(Failure::internal("a plan was not found by its lookup"))
    }
}
