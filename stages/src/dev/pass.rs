//! Builds the job of `dev`, and says what its ranks should hold.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use podwright_engine::{Failure, blocking};
use podwright_launch::{Backend, Dev, DevShape, JobPlan, ShapeCode};
use podwright_spec::{Backend as BackendKind, Base, Builder, Job};

use super::shipped::{self, ShapeLayout};
use crate::builders::{agent_program, snapshot};
use crate::context::Context;
use crate::dev_pass::{DevMemory, DevPass, Inputs};
use crate::explain::Explain;
use crate::image::runs_as_root;
use crate::launch::StagedPayloads;
use crate::lock_file::LockFile;
use crate::lower::build_job;
use crate::request::Request;
use crate::session::Session;

/// What holds for every pass.
pub(super) struct Passes {
    pub session: Arc<Session>,
    pub memory: Arc<DevMemory>,
    pub kind: BackendKind,
    pub backend: Arc<dyn Backend>,
    pub idle: Duration,
    /// A rank has turned out not to be allowed to write to its image's files.
    pub needs_copies: bool,
}

pub(super) struct WarmBuild {
    pub plan: Arc<JobPlan>,
    /// By shape, as are the layouts.
    pub code: Vec<ShapeCode>,
    pub layouts: Vec<ShapeLayout>,
    pub staged: Arc<StagedPayloads>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Update,
    Launch,
}

impl Passes {
    pub(super) async fn build(
        &self,
        request: &Request,
        job: &Job,
        purpose: Purpose,
    ) -> (Result<WarmBuild, Vec<Failure>>, Inputs) {
        let inputs = Mutex::new(named_inputs(request, job));
        let pass = DevPass { memory: Arc::clone(&self.memory), is_for_launch: purpose == Purpose::Launch, inputs };
        let request = Request { jobs: vec![job.clone()], ..request.clone() };
        let context = Arc::new(Context::for_dev(&self.session, request, pass));
        let result = self.build_in(&context, job).await;
        if result.is_err() && !context.request.cancel.is_cancelled() {
            scan_workspaces(&context, job).await;
        }
        (result, context.dev.as_ref().map(|dev| std::mem::take(&mut *dev.inputs.lock())).unwrap_or_default())
    }

    async fn build_in(&self, context: &Arc<Context>, job: &Job) -> Result<WarmBuild, Vec<Failure>> {
        let built = build_job(context, self.kind, job).await?;
        let mut dev = Dev { idle_seconds: self.idle.as_secs(), shapes: Vec::new() };
        let (mut code, mut layouts) = (Vec::new(), Vec::new());
        for shape in &built.shapes {
            let (shape_code, layout) = shipped::list(context, shape).await.map_err(|failure| vec![failure])?;
            dev.shapes.push(match &shape.base {
                None => {
                    let program = self.backend.own_program().await.explained().map_err(|failure| vec![failure])?;
                    let program = program.as_ref().unwrap_or(&context.request.program);
                    DevShape { program: vec![program.display().to_string()], ..DevShape::default() }
                }
                Some(base) => DevShape {
                    program: shape.agent.as_deref().map(agent_program).unwrap_or_default(),
                    folders: shape_code.foundation.folders.clone(),
                    needs_copies: self.needs_copies || !runs_as_root(&base.image),
                },
            });
            code.push(shape_code);
            layouts.push(layout);
        }
        Ok(WarmBuild { plan: Arc::new(built.plan.into_warm(dev)), code, layouts, staged: built.staged })
    }
}

fn workspace_names(job: &Job) -> impl Iterator<Item = &String> {
    job.shapes.iter().flat_map(|shape| &shape.image.workspaces)
}

/// The workflow file, and where it leads if it is a link.
pub(super) fn workflow_files(request: &Request) -> Vec<PathBuf> {
    let workflow = &request.workflow;
    let file = workflow.root.join(workflow.source.path.file_name().unwrap_or_default());
    workflow.source.path.canonicalize().into_iter().chain([file]).collect()
}

/// The inputs that are known before any stage has run.
fn named_inputs(request: &Request, job: &Job) -> Inputs {
    let mut inputs = Inputs { files: workflow_files(request), ..Inputs::default() };
    inputs.files.push(LockFile::path(&request.workflow));
    for shape in &job.shapes {
        if let Base::Dockerfile(dockerfile) = &shape.image.base {
            inputs.files.extend([dockerfile.path.clone(), dockerfile.context.join(".dockerignore")]);
        }
    }
    let workspaces = workspace_names(job).filter_map(|name| request.workflow.workspaces.get(name));
    inputs.folders.extend(workspaces.map(|workspace| workspace.path.clone()));
    inputs
}

/// A builder may have failed before it read its sources, among which is the file that the user will mend.
async fn scan_workspaces(context: &Arc<Context>, job: &Job) {
    for workspace in workspace_names(job).filter_map(|name| context.request.workflow.workspaces.get(name).cloned()) {
        let context = Arc::clone(context);
        let leave_out: &[&str] = if matches!(workspace.builder, Some(Builder::Cargo(_))) { &["target"] } else { &[] };
        _ = blocking(move || snapshot(&context, &workspace, leave_out)).await;
    }
}
