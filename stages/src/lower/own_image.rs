//! Makes an image of Podwright's own program by itself, for a command about a run that needs it where the ranks are.

use std::sync::Arc;

use podwright_engine::{Failure, Graph};
use podwright_launch::{ContainerEngine, Run, SupervisorImage};

use super::execution;
use super::images::ImageStages;
use crate::base::Architecture;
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
    let architecture = run.gang().shape(0).payload.architecture().unwrap_or_default().to_owned();
    let image = ImageStages::new(&context)?.own_program_for(&mut graph, Architecture::Named(architecture))?;
    if let Some(failure) = execution(&context).run(graph).await?.into_iter().find_map(|stage| stage.failure) {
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
