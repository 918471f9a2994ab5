//! Makes an image of Podwright's own program by itself, for a command about a run that needs it where the ranks are.

use std::sync::Arc;

use podwright_engine::{Execution, Failure, Graph};
use podwright_launch::{ContainerEngine, Run, SupervisorImage};

use super::STAGES_AT_ONCE;
use super::images::ImageStages;
use crate::context::Context;
use crate::image::content_tag;
use crate::launch::{load_image, repository_of};
use crate::request::Request;
use crate::session::Session;

/// Pushes it to the request's registry, or else to where the run's images were pushed. If those were loaded into an
/// engine, so is this.
pub async fn push_own_program(mut request: Request, run: &Run) -> Result<SupervisorImage, Failure> {
    let engine = run.gang().engine.clone().map(|program| ContainerEngine { program });
    if engine.is_some() {
        request.registry = None;
    } else if request.registry.is_none() {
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
    let patched = image.patched.get()?;
    let mut name = image.name(&context)?;
    if let Some(engine) = &engine {
        name = format!("localhost/podwright/own:{}", content_tag(&patched.image));
        load_image(&context, engine, &patched, &name).await?;
    }
    Ok(SupervisorImage { name, architecture: Some(patched.image.platform().architecture) })
}
