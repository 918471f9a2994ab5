//! Finds the ranks that an earlier `dev` has left, and remembers what new ranks start with, for a later one.

use std::sync::Arc;

use podwright_engine::{Digest, Failure, Hasher, Store};
use podwright_launch::{Backend, Gang, ImageState, Payload, RunFilter, RunRecord};

use super::pass::WarmBuild;
use crate::explain::Explain;
use crate::request::Request;

/// Tells this checkout's `dev` of the job from every other, and from every run of `run`.
pub(super) fn run_key(request: &Request, job: &str) -> String {
    let mut hasher = Hasher::default();
    hasher.field("dev").field(&request.workflow.name).field(job);
    hasher.field(rustix::system::uname().nodename().to_bytes());
    hasher.field(request.workflow.root.as_os_str().as_encoded_bytes());
    hasher.field(request.state_dir.as_os_str().as_encoded_bytes());
    hasher.finish().to_string()
}

pub(super) async fn find_left_run(
    backend: &dyn Backend,
    request: &Request,
    job: &str,
) -> Result<Option<RunRecord>, Failure> {
    let key = run_key(request, job);
    let records =
        backend.list(RunFilter { workflow: Some(&request.workflow.name), job: Some(job) }).await.explained()?;
    let live = records.into_iter().filter(|record| record.run.key == key && !record.status.is_finished());
    Ok(live.max_by_key(|record| record.run.created))
}

fn record_name(payload: &Payload) -> Digest {
    let name = match payload {
        Payload::Image { name, .. } => name,
        Payload::Files(files) => &files.id,
    };
    Hasher::default().field("warm image").field(ImageState::REVISION).field(name).finish()
}

/// `build` is for a launch.
pub(super) fn remember_images(store: &Store, build: &WarmBuild) -> Arc<Vec<ImageState>> {
    let images: Vec<ImageState> = build.code.iter().map(ImageState::of).collect();
    for (shape, image) in build.plan.gang.shapes.iter().zip(&images) {
        _ = store.put_bytes(record_name(&shape.payload), &image.encode());
    }
    Arc::new(images)
}

pub(super) fn recall_images(store: &Store, gang: &Gang) -> Option<Arc<Vec<ImageState>>> {
    let images = gang.shapes.iter().map(|shape| ImageState::decode(&store.get_bytes(record_name(&shape.payload))?));
    images.collect::<Option<_>>().map(Arc::new)
}
