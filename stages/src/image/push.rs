//! The stage that makes sure the registry has an image. Only the registry says whether it does: what this stage stores
//! is just a guess at what to check first next time.

use std::collections::HashSet;
use std::sync::Arc;

use podwright_engine::{Digest, Failure, Handle, Hasher, Key, Lookup, Planned, Produced, Stage, StageKey};
use podwright_oci::Image;

use super::patch::Patched;
use super::upload::{Part, Uploader, content_tag};
use crate::context::Context;

pub(crate) struct Push {
    context: Arc<Context>,
    patched: Handle<Patched>,
    /// The parts of the image that this stage had last time.
    last_parts: Vec<Part>,
    /// Their name in the store.
    last_parts_name: Digest,
}

pub(crate) struct PushFacts {
    patched: Arc<Patched>,
    /// The image's name in the registry, by digest.
    reference: String,
    /// What the lookup did not find in the registry.
    missing: HashSet<Part>,
}

impl Push {
    /// Most of an image is as it was last time, so those parts are checked while the files are still being read.
    pub(crate) fn new(context: Arc<Context>, user: &str, patched: Handle<Patched>) -> Self {
        let repository = context.request.registry.as_deref().unwrap_or_default();
        let last_parts_name =
            Hasher::default().field("last push").field(context.scope()).field(repository).field(user).finish();
        let last_parts: Vec<Part> = context.store.get(last_parts_name).unwrap_or_default();
        if let Some(uploader) = &context.uploader
            && !context.store.is_read_only()
        {
            uploader.check_early(last_parts.clone());
        }
        Self { context, patched, last_parts, last_parts_name }
    }

    fn uploader(&self) -> Result<&Uploader, Failure> {
        self.context.uploader.as_ref().ok_or_else(|| Failure::misuse("there is no registry", "pass --registry"))
    }

    /// A failure here only makes the next push a little slower.
    fn remember_parts(&self, image: &Image) {
        let parts = Part::all_of(image);
        if parts != self.last_parts {
            _ = self.context.store.put(self.last_parts_name, &parts);
        }
    }
}

impl Stage for Push {
    type Facts = PushFacts;
    type Record = ();
    /// The image's reference, by digest.
    type Output = String;
    const KIND: &'static str = "push";
    const REVISION: u32 = 1;

    async fn observe(&self, key: &mut Key) -> Result<PushFacts, Failure> {
        let patched = self.patched.get()?;
        let reference = format!("{}@{}", self.uploader()?.remote.repository(), patched.image.digest());
        key.add("the image", &reference);
        Ok(PushFacts { patched, reference, missing: HashSet::new() })
    }

    async fn lookup(&self, _: StageKey, facts: &mut PushFacts, _: Option<()>) -> Result<Lookup<String>, Failure> {
        let image = &facts.patched.image;
        facts.missing = self.uploader()?.find_missing(&Part::all_of(image)).await?;
        if facts.missing.is_empty() {
            return Ok(Lookup::Hit(facts.reference.clone()));
        }
        let reason = if facts.missing.contains(&Part::Manifest(image.digest())) {
            "the registry does not have this image"
        } else {
            "the registry has lost a part of this image"
        };
        Ok(Lookup::MissBecause(reason.to_owned()))
    }

    async fn after_hit(&self, _: StageKey, facts: PushFacts, _: &String) -> Result<(), Failure> {
        self.remember_parts(&facts.patched.image);
        Ok(())
    }

    async fn run(&self, _: StageKey, facts: PushFacts) -> Result<Produced<String, ()>, Failure> {
        let image = &facts.patched.image;
        self.remember_parts(image);
        self.uploader()?.push_missing(&content_tag(image), image, &*facts.patched, &facts.missing).await?;
        Ok(Produced::new(facts.reference, None))
    }

    async fn plan(&self, _: StageKey, facts: PushFacts) -> Result<Planned<String>, Failure> {
        Ok(Planned { output: Some(facts.reference), found: None })
    }
}
