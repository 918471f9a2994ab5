//! The stage that finds which image a base's name stands for now.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{At, Failure, Key, Lookup, Planned, Produced, Selection, Stage, StageKey, Tree, blocking};
use podwright_oci::{BaseName, Digest, Documents, Image, ImageLayout, Platform, Reference, select_image};

use super::base::{Base, Source, import_archive};
use super::layer;
use crate::context::Context;
use crate::explain::Explain;

pub(crate) struct Resolve {
    pub context: Arc<Context>,
    /// As the user wrote it.
    pub text: String,
    pub name: BaseName,
    pub wanted: Option<Platform>,
    pub preferred: Platform,
}

/// The top of the base, from which all else follows by digest.
pub(crate) enum Found {
    Scratch,
    Registry(Reference, Digest),
    Layout(ImageLayout, Vec<u8>),
    Archive(PathBuf, podwright_engine::Digest),
}

/// A tag can move at any time, so the registry is always asked.
pub(crate) async fn look_up(context: &Context, reference: &Reference) -> Result<Digest, Failure> {
    if let Some(digest) = reference.digest {
        return Ok(digest);
    }
    let found = context.client.for_pull(&reference.repository).find_manifest(&reference.tag).await.explained()?;
    found.ok_or_else(|| Failure::new(format!("there is no image {reference}"), "check its name and tag"))
}

impl Resolve {
    fn base(&self, found: &Found, image: Image) -> Base {
        let source = match found {
            Found::Scratch => Source::Nothing,
            Found::Registry(reference, _) => Source::Registry(self.context.client.for_pull(&reference.repository)),
            Found::Layout(layout, _) => Source::Layout(layout.clone()),
            Found::Archive(path, _) => Source::Archive(path.clone()),
        };
        Base { name: self.text.clone(), image, source }
    }

    async fn hash_archive(&self, path: &Path) -> Result<podwright_engine::Digest, Failure> {
        let (store, selection) = (self.context.store.clone(), Selection::file(path));
        blocking(move || Ok(Tree::scan(&store, &selection)?.digest())).await
    }

    async fn load(&self, found: &Found) -> Result<Image, Failure> {
        let (wanted, preferred) = (self.wanted.as_ref(), &self.preferred);
        let image = match found {
            Found::Scratch => Image::scratch(wanted.unwrap_or(preferred)).explained(),
            Found::Layout(layout, index) => select_image(layout, index.clone(), wanted, preferred).await.explained(),
            Found::Registry(reference, digest) => {
                let remote = self.context.client.for_pull(&reference.repository);
                select_image(&remote, remote.manifest(*digest).await.explained()?, wanted, preferred).await.explained()
            }
            Found::Archive(path, _) => match import_archive(&self.context.store, path).await? {
                image if wanted.is_none_or(|wanted| *wanted == image.platform()) => Ok(image),
                image => Err(Failure::new(
                    format!("it is for {}", image.platform()),
                    "change the role's `platform` or its base",
                )),
            },
        };
        image.map_err(|failure| Failure { message: format!("base {}: {}", self.text, failure.message), ..failure })
    }
}

impl Stage for Resolve {
    type Facts = Found;
    type Record = Image;
    type Output = Base;
    const KIND: &'static str = "resolve";
    /// An archive's layers are compressed here, and so change with the layers' revision.
    const REVISION: u32 = 1 + layer::REVISION;

    async fn observe(&self, key: &mut Key) -> Result<Found, Failure> {
        let root = &self.context.request.workflow.root;
        key.add("the base's name", &self.text);
        key.add("the platform", format!("{:?} {}", self.wanted.as_ref().map(Platform::to_string), self.preferred));
        Ok(match &self.name {
            BaseName::Scratch => Found::Scratch,
            BaseName::Registry(reference) => {
                let digest = look_up(&self.context, reference).await?;
                key.add(format!("the image behind {}", self.text), digest.0);
                Found::Registry(reference.clone(), digest)
            }
            BaseName::Layout { folder, tag } => {
                let layout = ImageLayout(root.join(folder));
                let index = layout.index(tag.as_deref()).explained()?;
                key.add(self.text.clone(), &index);
                Found::Layout(layout, index)
            }
            BaseName::Archive(file) => {
                let path = root.join(file).canonicalize().at("find", &root.join(file))?;
                let digest = self.hash_archive(&path).await?;
                key.add(self.text.clone(), digest.0);
                Found::Archive(path, digest)
            }
        })
    }

    async fn lookup(&self, _: StageKey, found: &mut Found, record: Option<Image>) -> Result<Lookup<Base>, Failure> {
        Ok(record.map_or(Lookup::Miss, |image| Lookup::Hit(self.base(found, image))))
    }

    async fn run(&self, _: StageKey, found: Found) -> Result<Produced<Base, Image>, Failure> {
        let image = self.load(&found).await?;
        let is_unchanged = match &found {
            Found::Archive(path, digest) => self.hash_archive(path).await? == *digest,
            _ => true,
        };
        Ok(Produced::new(self.base(&found, image.clone()), is_unchanged.then_some(image)))
    }

    async fn plan(&self, _: StageKey, found: Found) -> Result<Planned<Base>, Failure> {
        Ok(Planned { output: Some(self.base(&found, self.load(&found).await?)), found: None })
    }
}
