//! The stage that builds a base from steps or from a Dockerfile.
//!
//! The engine sees only what is in the key: Podwright hands it the parents that it resolved, and a copy of the files.
//! The result is shared through the registry, so only the first machine of a team needs an engine.

mod build_context;
mod dockerfile;
mod dockerignore;
mod engine;
mod shared;
mod steps;
mod words;

use std::fs;
use std::sync::Arc;

use podwright_engine::{At, Digest, Failure, Handle, Key, Lookup, Planned, Produced, Stage, StageKey, Tree, blocking};
use podwright_oci::{EngineImage, Image, ImageLayout, Platform};
use podwright_spec::Steps;
use serde::{Deserialize, Serialize};

use self::build_context::BuildContext;
use self::dockerfile::Dockerfile;
use self::engine::{BuildRequest, Engine};
use super::{Base, Source};
use crate::context::Context;
use crate::explain::Explain;
use crate::process::Secrets;

const IN_REGISTRY: &str = "found in the registry";

/// How a base is built.
pub(crate) enum Instructions {
    Steps(Steps),
    Dockerfile(Dockerfile),
}

/// An image that a build starts from or copies from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Parent {
    pub name: String,
    /// From `FROM --platform`. Without it, the role's platform counts.
    pub platform: Option<String>,
}

impl Instructions {
    /// `None` for a base that is only named. `platform` is what a Dockerfile sees in `TARGETPLATFORM`.
    pub(crate) fn of(base: &podwright_spec::Base, platform: &Platform) -> Result<Option<Self>, Failure> {
        Ok(match base {
            podwright_spec::Base::Named(_) => None,
            podwright_spec::Base::Steps(steps) => Some(Self::Steps(steps.clone())),
            podwright_spec::Base::Dockerfile(settings) => Some(Self::Dockerfile(Dockerfile::read(settings, platform)?)),
        })
    }

    /// The first is the one whose layers the result begins with.
    pub(crate) fn parents(&self) -> Vec<Parent> {
        match self {
            Self::Steps(steps) => vec![Parent { name: steps.from.clone(), platform: None }],
            Self::Dockerfile(dockerfile) => dockerfile.parents.clone(),
        }
    }
}

pub(crate) struct BuildBase {
    pub context: Arc<Context>,
    pub id: String,
    /// As it is shown.
    pub name: String,
    pub instructions: Instructions,
    /// In the order of [`Instructions::parents`].
    pub parents: Vec<Handle<Base>>,
}

pub(crate) struct Inputs {
    parents: Vec<Arc<Base>>,
    /// Steps have none.
    files: Option<Arc<BuildContext>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    image: Image,
    /// The stored tree that holds the added layers. `None` if only the registry has them.
    layers: Option<Digest>,
}

impl Inputs {
    fn first_parent(&self) -> &Arc<Base> {
        &self.parents[0]
    }
}

impl BuildBase {
    fn base(&self, inputs: &Inputs, image: Image, added_layers: Source) -> Base {
        let source = Source::Built { parent: Arc::clone(inputs.first_parent()), added_layers: Box::new(added_layers) };
        Base::new(self.name.clone(), image, source)
    }

    async fn find_shared(&self, key: StageKey, inputs: &Inputs) -> Result<Option<Base>, Failure> {
        let Some(remote) = shared::remote(&self.context) else { return Ok(None) };
        let image = shared::fetch(&remote, key, &inputs.first_parent().image).await?;
        Ok(image.map(|image| self.base(inputs, image, Source::Registry(remote))))
    }

    /// A failure costs others only a build, so it is a warning.
    async fn share(&self, key: StageKey, base: &Base, existing: shared::Existing) {
        if let Err(failure) = shared::publish(&self.context, key, base, existing).await {
            self.context.warn(format!("base {} is not shared: {failure}", self.name));
        }
    }

    /// Returns the image, and a stored tree with its added layers.
    async fn build(&self, key: StageKey, inputs: &Inputs) -> Result<(Image, Tree), Failure> {
        let (context, store) = (&self.context, &self.context.store);
        let engine = Engine::find(context, &self.id, &self.name).await?;
        let work = store.new_folder()?;
        let parent = &inputs.first_parent().image;

        let mut local_names = Vec::new();
        for base in &inputs.parents {
            let image = match &self.instructions {
                Instructions::Steps(_) => base.image.without_build_triggers().explained()?,
                Instructions::Dockerfile(_) => base.image.clone(),
            };
            local_names.push(engine.load(base, image, work.path()).await?);
        }
        let files_folder = work.path().join("context");
        fs::create_dir(&files_folder).at("create", &files_folder)?;
        if let Some(files) = inputs.files.clone() {
            let (store, folder) = (store.clone(), files_folder.clone());
            blocking(move || files.copy_to(&store, &folder)).await?;
        }
        let (text, arguments) = match &self.instructions {
            Instructions::Steps(steps) => (steps::dockerfile(steps, &local_names[0]), Default::default()),
            Instructions::Dockerfile(file) => (file.with_parents_named(&local_names), file.settings.args.clone()),
        };
        let secrets = Secrets::among(context.request.environment.iter().chain(&arguments));
        let request = BuildRequest {
            key,
            dockerfile: text,
            files_folder,
            arguments,
            platform: parent.platform(),
            mounts_files: matches!(&self.instructions, Instructions::Dockerfile(file) if file.mounts_files),
            secrets: &secrets,
        };
        let archive = engine.build(&request, work.path()).await?;

        let (store, parent_image) = (store.clone(), parent.clone());
        let (built, layers) = blocking(move || {
            let folder = store.new_folder()?;
            let built =
                EngineImage::read(&archive, &parent_image, &ImageLayout(folder.path().to_owned())).explained()?;
            drop(work);
            Ok((built, store.put_tree(folder)?))
        })
        .await?;
        let image = match &self.instructions {
            Instructions::Steps(steps) => steps::image(steps, parent, &built.added_layers, &secrets),
            Instructions::Dockerfile(_) => built.into_image(parent, |command| secrets.hide_in(command)),
        };
        Ok((image.explained()?, layers))
    }
}

impl Stage for BuildBase {
    type Facts = Inputs;
    type Record = Record;
    type Output = Base;
    const KIND: &'static str = "build";
    const REVISION: u32 = 1;

    async fn observe(&self, key: &mut Key) -> Result<Inputs, Failure> {
        let mut inputs = Inputs { parents: Vec::new(), files: None };
        for handle in &self.parents {
            let parent = handle.get()?;
            key.add(format!("the image behind {}", parent.name), parent.image.digest().0);
            inputs.parents.push(parent);
        }
        key.add("the platform", inputs.first_parent().image.platform().to_string());
        match &self.instructions {
            Instructions::Steps(steps) => {
                key.add_list("`apt`", &steps.apt);
                key.add_list("`run`", &steps.run);
            }
            Instructions::Dockerfile(dockerfile) => {
                key.add("the Dockerfile", &dockerfile.text);
                key.add("`target`", dockerfile.settings.target.as_deref().unwrap_or_default());
                for (name, value) in &dockerfile.settings.args {
                    key.add(format!("argument {name}"), value);
                }
                let mut sources = dockerfile.sources.clone();
                // A parent's ONBUILD instructions may copy anything.
                if inputs.parents.iter().any(|parent| parent.image.has_build_triggers()) {
                    sources.push(".".to_owned());
                } else {
                    for name in &dockerfile.undeclared_args {
                        let file = &dockerfile.settings.name;
                        self.context
                            .warn(format!("{name} in `args` has no effect, since {file} has no line `ARG {name}`"));
                    }
                }
                let (context, settings) = (Arc::clone(&self.context), dockerfile.settings.clone());
                let files = blocking(move || BuildContext::scan(&context, &settings, &sources)).await?;
                files.add_to(key);
                inputs.files = Some(Arc::new(files));
            }
        }
        Ok(inputs)
    }

    async fn lookup(&self, _: StageKey, inputs: &mut Inputs, record: Option<Record>) -> Result<Lookup<Base>, Failure> {
        if self.context.request.rebuild {
            return Ok(Lookup::MissBecause("--rebuild".to_owned()));
        }
        let Some(Record { image, layers }) = record else { return Ok(Lookup::Miss) };
        let store = self.context.store.clone();
        if let Some(tree) = blocking(move || Ok(layers.and_then(|digest| store.get_tree(digest)))).await? {
            return Ok(Lookup::Hit(self.base(inputs, image, Source::Stored(tree))));
        }
        if let Some(remote) = shared::remote(&self.context)
            && shared::has_added_layers(&remote, &image, &inputs.first_parent().image).await?
        {
            return Ok(Lookup::Hit(self.base(inputs, image, Source::Registry(remote))));
        }
        Ok(Lookup::MissBecause("neither the cache nor the registry has its layers any more".to_owned()))
    }

    async fn after_hit(&self, key: StageKey, _: Inputs, base: &Base) -> Result<(), Failure> {
        // A copy that came from the registry was just seen there.
        if base.has_stored_layers() {
            self.share(key, base, shared::Existing::Keep).await;
        }
        Ok(())
    }

    async fn run(&self, key: StageKey, inputs: Inputs) -> Result<Produced<Base, Record>, Failure> {
        let mut existing = shared::Existing::Replace;
        if !self.context.request.rebuild {
            match self.find_shared(key, &inputs).await {
                Ok(Some(base)) => {
                    let record = Record { image: base.image.clone(), layers: None };
                    return Ok(Produced { output: base, record: Some(record), found: Some(IN_REGISTRY.to_owned()) });
                }
                Ok(None) => existing = shared::Existing::Keep,
                Err(failure) => {
                    self.context.warn(format!("the shared copy of base {} cannot be used: {failure}", self.name))
                }
            }
        }
        let (image, layers) = self.build(key, &inputs).await?;
        let record = Record { image: image.clone(), layers: Some(layers.digest()) };
        let base = self.base(&inputs, image, Source::Stored(layers));
        self.share(key, &base, existing).await;
        Ok(Produced::new(base, Some(record)))
    }

    async fn plan(&self, key: StageKey, inputs: Inputs) -> Result<Planned<Base>, Failure> {
        // A shared copy that cannot be used would be built again.
        let shared =
            if self.context.request.rebuild { None } else { self.find_shared(key, &inputs).await.unwrap_or(None) };
        Ok(Planned { found: shared.is_some().then(|| IN_REGISTRY.to_owned()), output: shared })
    }
}
