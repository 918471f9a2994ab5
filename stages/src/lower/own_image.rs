//! Pushes Podwright's own program by itself, for a command about a run that needs it in the cluster.

use std::sync::Arc;

use podwright_engine::{Execution, Failure, Graph};
use podwright_launch::{Run, SupervisorImage};

use super::STAGES_AT_ONCE;
use super::images::ImageStages;
use crate::context::Context;
use crate::launch::repository_of;
use crate::request::Request;
use crate::session::Session;

/// To the request's registry, or else to where the run's images were pushed.
pub async fn push_own_program(mut request: Request, run: &Run) -> Result<SupervisorImage, Failure> {
    if request.registry.is_none() {
        request.registry = Some(repository_of(&*Session::open(&request)?, run).await?.to_string());
    }
    let context = Arc::new(Context::new(&Session::open(&request)?, request));
    let mut graph = Graph::default();
    let image = ImageStages::new(&context)?.own_program(&mut graph)?;
    let execution = Execution {
        store: context.store.clone(),
        scope: context.scope(),
        parallelism: STAGES_AT_ONCE,
        progress: Arc::clone(&context.request.reporter) as _,
        cancel: context.request.cancel.clone(),
    };
    if let Some(failure) = execution.run(graph).await?.into_iter().find_map(|stage| stage.failure) {
        return Err(failure);
    }
    let architecture = image.patched.get()?.image.platform().architecture;
    Ok(SupervisorImage { name: image.name(&context)?, architecture: Some(architecture) })
}
