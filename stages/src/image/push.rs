//! The stage that makes sure the registry has an image. Only the registry's word counts: what is stored says no more
//! than what to ask early.

use std::sync::Arc;

use podwright_engine::{Digest, Failure, Handle, Hasher, Key, Lookup, Planned, Produced, Stage, StageKey};
use podwright_oci::Image;

use super::patch::Patched;
use super::upload::{Part, Uploader, ask_early};
use crate::context::Context;

/// Not `sha256-…`, which registries keep for an image's signatures.
pub(crate) fn content_tag(image: &Image) -> String {
    format!("image-{:.32}", image.digest().hex())
}

pub(crate) struct Push {
    context: Arc<Context>,
    patched: Handle<Patched>,
    /// The parts of the image that this stage had last time, and their name in the store.
    last_parts: (Digest, Vec<Part>),
}

impl Push {
    /// Most of an image is as it was last time, so the registry is asked about those parts while the files are read.
    pub(crate) fn new(context: Arc<Context>, user: &str, patched: Handle<Patched>) -> Self {
        let repository = context.request.registry.as_deref().unwrap_or_default();
        let name = Hasher::default().field("last push").field(context.scope()).field(repository).field(user).finish();
        let parts: Vec<Part> = context.store.get(name).unwrap_or_default();
        if !context.request.only_plan {
            ask_early(&context, parts.clone());
        }
        Self { context, patched, last_parts: (name, parts) }
    }

    fn uploader(&self) -> Result<&Uploader, Failure> {
        self.context.uploader.as_ref().ok_or_else(|| Failure::misuse("there is no registry", "pass --registry"))
    }

    fn reference(&self, patched: &Patched) -> Result<String, Failure> {
        Ok(format!("{}@{}", self.uploader()?.remote.repository(), patched.image.digest()))
    }
}

impl Stage for Push {
    type Facts = Arc<Patched>;
    type Record = ();
    /// The image's reference, by digest.
    type Output = String;
    const KIND: &'static str = "push";
    const REVISION: u32 = 1;

    async fn observe(&self, key: &mut Key) -> Result<Arc<Patched>, Failure> {
        let patched = self.patched.get()?;
        key.add("the image", self.reference(&patched)?);
        Ok(patched)
    }

    async fn lookup(&self, _: StageKey, patched: &mut Arc<Patched>, _: Option<()>) -> Result<Lookup<String>, Failure> {
        let (parts, (name, last)) = (Part::all_of(&patched.image), &self.last_parts);
        if parts != *last {
            _ = self.context.store.put(*name, &parts);
        }
        let lack = match self.uploader()?.had_each(&parts).await?.iter().position(|had| !had) {
            None => return self.reference(patched).map(Lookup::Hit),
            Some(0) => "the registry does not have this image",
            Some(_) => "the registry has lost a part of this image",
        };
        Ok(Lookup::MissBecause(lack.to_owned()))
    }

    async fn run(&self, _: StageKey, patched: Arc<Patched>) -> Result<Produced<String, ()>, Failure> {
        self.uploader()?.push(&self.context, &content_tag(&patched.image), &patched.image, &*patched).await?;
        Ok(Produced::new(self.reference(&patched)?, None))
    }

    async fn plan(&self, _: StageKey, patched: Arc<Patched>) -> Result<Planned<String>, Failure> {
        Ok(Planned { output: Some(self.reference(&patched)?), found: None })
    }
}
