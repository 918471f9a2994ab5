//! Joins a job's settings with what was built for it, into the gang that is launched and keyed.

use std::collections::BTreeMap;
use std::sync::Arc;

use podwright_engine::{Digest, Failure, Handle, Hasher, Key, StageIndex};
use podwright_launch::{Files, Gang, Request, Shape};
use podwright_spec::{Backend, Job};
use serde_json::{Value, json};

use crate::builders::{Built, search_paths};
use crate::context::Context;
use crate::explain::Explain;
use crate::image::{Patched, content_tag};

#[derive(Clone)]
pub(crate) struct RankImage {
    pub patched: Handle<Patched>,
    pub pushed: Option<Handle<String>>,
}

impl RankImage {
    pub(crate) fn last_stage(&self) -> StageIndex {
        self.pushed.as_ref().map_or(self.patched.index(), Handle::index)
    }

    pub(crate) fn name(&self, context: &Context) -> Result<String, Failure> {
        let (patched, request) = (self.patched.get()?, &context.request);
        let unpushed = || format!("localhost/podwright/{}", request.workflow.name);
        Ok(match (&self.pushed, patched.published_in()) {
            (Some(pushed), _) => String::clone(&*pushed.get()?),
            // An engine knows an image that it has loaded only by a tag.
            _ if context.runs_on(Backend::Container) => format!("{}:{}", unpushed(), content_tag(&patched.image)),
            (_, Some(repository)) => format!("{repository}@{}", patched.image.digest()),
            _ => format!("{}@{}", unpushed(), patched.image.digest()),
        })
    }
}

/// A job, and for each of its shapes the stages that make what it runs.
pub(crate) struct Wiring {
    pub job: Job,
    pub images: Vec<Option<RankImage>>,
    /// For a local run.
    pub files: Vec<Vec<Handle<Built>>>,
}

pub(super) fn files_id(builds: &[Arc<Built>]) -> Digest {
    let mut hasher = Hasher::default();
    builds.iter().flat_map(|built| &built.pieces).for_each(|piece| _ = hasher.field(piece.identity()));
    hasher.finish()
}

impl Wiring {
    pub(super) fn builds(&self, shape: usize) -> Result<Vec<Arc<Built>>, Failure> {
        self.files[shape].iter().map(Handle::get).collect()
    }

    pub(super) fn gang(
        &self,
        context: &Context,
        backend: Backend,
        inputs: BTreeMap<String, String>,
    ) -> Result<Gang, Failure> {
        let mut shapes = Vec::new();
        for (position, (shape, image)) in self.job.shapes.iter().zip(&self.images).enumerate() {
            let mut launched = Shape { settings: shape.settings.clone(), image: None, architecture: None, files: None };
            match image.as_ref().filter(|_| backend != Backend::Local) {
                Some(image) => {
                    launched.image = Some(image.name(context)?);
                    launched.architecture = Some(image.patched.get()?.image.platform().architecture);
                }
                None => {
                    let builds = self.builds(position)?;
                    launched.files =
                        Some(Files { id: files_id(&builds).to_string(), search_paths: search_paths(&builds) });
                }
            }
            shapes.push(launched);
        }
        let cluster = Some(&context.request.workflow).filter(|_| backend == Backend::Kubernetes);
        Ok(Gang {
            backend,
            policy: self.job.policy.clone(),
            ranks: self.job.ranks.clone(),
            shapes,
            inputs,
            storage: cluster.and_then(|workflow| workflow.storage.clone()),
            service_account: cluster.and_then(|workflow| workflow.kubernetes.service_account.clone()),
            image_pull_secrets: cluster
                .map(|workflow| workflow.kubernetes.image_pull_secrets.clone())
                .unwrap_or_default(),
            engine: None,
        })
    }
}

/// Walks the gang as it is recorded, so that no field can be left out of the key.
pub(super) fn add_to_key(gang: &Gang, key: &mut Key) {
    let fields = |value: Value| if let Value::Object(fields) = value { fields } else { Default::default() };
    let mut own = fields(json!(gang));
    own.remove("shapes");
    // These follow from the runs that the job needs, which are keyed under their own names.
    own.remove("inputs");
    let policy = fields(own.remove("policy").unwrap_or_default());
    own.into_iter().chain(policy).for_each(|(name, value)| key.add(format!("the job's {name}"), value.to_string()));
    let mut keyed = vec![false; gang.shapes.len()];
    for number in (0..gang.ranks.len()).filter(|&number| !std::mem::replace(&mut keyed[gang.ranks[number].shape], true))
    {
        let mut own = fields(json!(gang.shape(number)));
        let settings = fields(own.remove("settings").unwrap_or_default());
        own.into_iter()
            .chain(settings)
            .for_each(|(name, value)| key.add(format!("{}'s {name}", gang.label(number)), value.to_string()));
    }
}

/// The Kubernetes objects of every job.
pub(crate) fn render(context: &Context, wirings: &[Arc<Wiring>]) -> Result<Vec<Value>, Failure> {
    let (mut objects, mut outputs) = (Vec::new(), BTreeMap::new());
    for wiring in wirings {
        let gang = wiring.gang(context, Backend::Kubernetes, outputs.clone())?;
        let request = Request {
            workflow: context.request.workflow.name.clone(),
            job: wiring.job.name.clone(),
            key: Digest::of(json!(gang).to_string()).to_string(),
            gang,
            git: None,
            output: None,
            reuse_finished: false,
            reuse_live: false,
        };
        let run = request.preview();
        objects.extend(podwright_launch::render(&run).explained()?);
        outputs.insert(run.job, run.output);
    }
    Ok(objects)
}
