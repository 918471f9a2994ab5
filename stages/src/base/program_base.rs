//! The empty base of an image that holds only Podwright.

use std::sync::Arc;

use podwright_engine::{Failure, Handle, Key, Lookup, Produced, Stage, StageIndex, StageKey};
use podwright_oci::{Image, Platform};

use super::{Base, Source};
use crate::context::Context;
use crate::explain::Explain;
use crate::programs::{find_program, look_for_program};

/// The architecture that the nodes are known to have.
pub(crate) enum Architecture {
    Named(String),
    Of(Handle<Base>),
}

impl Architecture {
    pub(crate) fn stage(&self) -> Option<StageIndex> {
        if let Self::Of(base) = self { Some(base.index()) } else { None }
    }
}

pub(crate) struct ProgramBase {
    pub context: Arc<Context>,
    pub wanted: Architecture,
}

/// It follows at once from the stage before it, so the lookup always has it.
impl Stage for ProgramBase {
    type Facts = Platform;
    type Record = ();
    type Output = Base;
    const KIND: &'static str = "resolve";
    const REVISION: u32 = 1;

    async fn observe(&self, key: &mut Key) -> Result<Platform, Failure> {
        let mut architecture = match &self.wanted {
            Architecture::Named(name) => name.clone(),
            Architecture::Of(base) => base.get()?.image.platform().architecture,
        };
        let (request, own_architecture) = (&self.context.request, Platform::of_this_machine().architecture);
        // A cluster may have nodes of this machine's kind as well.
        if look_for_program(request, &architecture)?.is_none()
            && look_for_program(request, &own_architecture)?.is_some()
        {
            architecture = own_architecture;
        }
        find_program(request, &architecture)?;
        key.add("the architecture of Podwright's own image", &architecture);
        Ok(Platform::parse(&format!("linux/{architecture}")))
    }

    async fn lookup(&self, _: StageKey, platform: &mut Platform, _: Option<()>) -> Result<Lookup<Base>, Failure> {
        Ok(Lookup::Hit(Base::new("scratch".to_owned(), Image::scratch(platform).explained()?, Source::Scratch)))
    }

    async fn run(&self, _: StageKey, _: Platform) -> Result<Produced<Base, ()>, Failure> {
        Err(Failure::internal("an empty base was not found by its lookup"))
    }
}
