//! The image of Podwright itself, for the pod through which a command reaches a run's `storage`.

use std::path::Path;
use std::sync::Arc;

use podwright_launch::{OwnImageSource, Run, SupervisorImage};
use podwright_spec::{Source, Workflow};
use podwright_stages::{Goal, Request, push_own_program};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::{Invocation, own_program};
use crate::fatal::Fatal;
use crate::terminal::{Terminal, Verbosity};

impl Invocation {
    pub(crate) async fn own_image(&self, run: &Run) -> Result<SupervisorImage, Fatal> {
        let request = self.bare_request(run)?;
        Ok(match request.workflow.kubernetes.supervisor_image.clone() {
            Some(name) => SupervisorImage { name, architecture: None },
            None => push_own_program(request, run).await?,
        })
    }

    /// For a supervisor, which may need the image while it shows a run, or as an interrupt ends one.
    pub(super) fn own_image_source(&self) -> OwnImageSource {
        let this = self.clone();
        Arc::new(move |run| {
            let terminal = Terminal::new(Verbosity::Quiet, this.json);
            let quiet = Self { terminal, interrupt: CancellationToken::new(), ..this.clone() };
            Box::pin(async move { quiet.own_image(&run).await.map_err(|fault| fault.to_string()) })
        })
    }

    /// The stages take their settings from a request, and that needs a workflow, although none of its jobs is built.
    pub(crate) fn bare_request(&self, run: &Run) -> Result<Request, Fatal> {
        let role = json!({"name": "none", "image": "scratch", "command": ["none"]});
        let text = json!({"version": 1, "name": run.plan.workflow, "jobs": {"none": {"roles": [role]}}}).to_string();
        let source = Source::decode(Path::new("/podwright.json"), text.as_bytes())?;
        let mut workflow = podwright_spec::load(source, &Self::load_options(Vec::new()))?;
        if let Some(own) = self.own_workflow() {
            workflow.registry = own.registry;
            workflow.kubernetes = own.kubernetes;
        }
        Ok(Request {
            jobs: Vec::new(),
            goal: Goal::Build,
            only_plan: false,
            registry: self.registry(&workflow)?,
            oci_layout: None,
            locked: false,
            rebuild: false,
            cache_dir: self.cache_dir()?,
            state_dir: self.state_dir()?,
            program: own_program(),
            environment: self.environment.clone(),
            reporter: Arc::clone(&self.terminal) as _,
            cancel: self.interrupt.clone(),
            workflow,
        })
    }

    fn own_workflow(&self) -> Option<Workflow> {
        let file = Some(self.file()).filter(|file| file.exists())?;
        let warn = |_: &Fatal| {
            let message =
                format!("{} has faults, so its `registry` and `supervisorImage` are not used", file.display());
            self.terminal.warning(&message);
        };
        self.workflow().inspect_err(warn).ok()
    }
}
