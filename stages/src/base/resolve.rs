//! The stage that finds which image a base's name stands for now.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use podwright_engine::{At, Failure, Key, Lookup, Planned, Produced, Selection, Stage, StageKey, Tree, blocking};
use podwright_oci::{BaseName, Digest, Documents, Image, ImageLayout, Platform, Reference, select_image};

use super::{Base, Source, import_archive};
use crate::blobs::LAYER_REVISION;
use crate::context::Context;
use crate::explain::Explain;

pub(crate) struct Resolve {
    pub context: Arc<Context>,
    /// As the user wrote it.
    pub text: String,
    pub name: BaseName,
    /// The role's `platform`.
    pub wanted: Option<Platform>,
    /// Taken if none is wanted and the base has several.
    pub preferred: Platform,
    /// Whether later stages need to know its Python.
    pub is_for_python: bool,
}

/// Where the base is, with a digest or document that fixes all the rest of it.
pub(crate) enum Location {
    Scratch,
    Registry { reference: Reference, digest: Digest },
    Layout { layout: ImageLayout, index: Vec<u8> },
    Archive { path: PathBuf, digest: podwright_engine::Digest },
}

/// The role's `platform`, or else the one to prefer where the ranks run.
pub(crate) fn platform_of(context: &Context, wanted: Option<&str>) -> Platform {
    match wanted {
        Some(platform) => Platform::parse(platform),
        None if context.runs_on_this_machine() => Platform::of_this_machine(),
        None => Platform::parse("linux/amd64"),
    }
}

/// A tag can move at any time, so the registry is always asked. `dev` asks once.
pub(crate) async fn look_up(context: &Context, reference: &Reference) -> Result<Digest, Failure> {
    if let Some(digest) = reference.digest {
        return Ok(digest);
    }
    let remembered = context.dev.as_ref().map(|dev| &dev.memory.base_digests);
    if let Some(digest) = remembered.and_then(|digests| digests.lock().get(&reference.to_string()).copied()) {
        return Ok(digest);
    }
    let found = context.client.for_pull(&reference.repository).find_manifest(&reference.tag).await.explained()?;
    let digest =
        found.ok_or_else(|| Failure::new(format!("there is no image {reference}"), "check its name and tag"))?;
    if let Some(digests) = remembered {
        digests.lock().insert(reference.to_string(), digest);
    }
    Ok(digest)
}

impl Resolve {
    fn base(&self, location: &Location, image: Image) -> Base {
        let source = match location {
            Location::Scratch => Source::Scratch,
            Location::Registry { reference, .. } => {
                Source::Registry(self.context.client.for_pull(&reference.repository))
            }
            Location::Layout { layout, .. } => Source::Layout(layout.clone()),
            Location::Archive { path, .. } => Source::Archive(path.clone()),
        };
        Base::new(self.text.clone(), image, source)
    }

    async fn hash_archive(&self, path: &Path) -> Result<podwright_engine::Digest, Failure> {
        let (store, selection) = (self.context.store.clone(), Selection::file(path));
        blocking(move || Ok(Tree::scan(&store, &selection)?.digest())).await
    }

    async fn load(&self, location: &Location) -> Result<Image, Failure> {
        let (wanted, preferred) = (self.wanted.as_ref(), &self.preferred);
        let image = match location {
            Location::Scratch => Image::scratch(wanted.unwrap_or(preferred)).explained(),
            Location::Layout { layout, index } => {
                select_image(layout, index.clone(), wanted, preferred).await.explained()
            }
            Location::Registry { reference, digest } => {
                let remote = self.context.client.for_pull(&reference.repository);
                let manifest = remote.manifest(*digest).await.explained()?;
                select_image(&remote, manifest, wanted, preferred).await.explained()
            }
            Location::Archive { path, .. } => {
                let image = import_archive(&self.context.store, path).await?;
                if wanted.is_none_or(|wanted| *wanted == image.platform()) {
                    Ok(image)
                } else {
                    let hint = "change the role's `platform` or its base";
                    Err(Failure::new(format!("it is for {}", image.platform()), hint))
                }
            }
        };
        image.map_err(|failure| Failure { message: format!("base {}: {}", self.text, failure.message), ..failure })
    }
}

impl Stage for Resolve {
    type Facts = Location;
    type Record = Image;
    type Output = Base;
    const KIND: &'static str = "resolve";
    /// An archive's layers are compressed here, and so change with the layers' revision.
    const REVISION: u32 = 1 + LAYER_REVISION;

    async fn observe(&self, key: &mut Key) -> Result<Location, Failure> {
        let root = &self.context.request.workflow.root;
        key.add("the base's name", &self.text);
        let wanted = self.wanted.as_ref().map(Platform::to_string).unwrap_or_default();
        key.add_list("the platform", [wanted, self.preferred.to_string()]);
        match &self.name {
            BaseName::Scratch => Ok(Location::Scratch),
            BaseName::Registry(reference) => {
                let digest = look_up(&self.context, reference).await?;
                key.add(format!("the image behind {}", self.text), digest.0);
                Ok(Location::Registry { reference: reference.clone(), digest })
            }
            BaseName::Layout { folder, tag } => {
                let layout = ImageLayout(root.join(folder));
                let index = layout.index(tag.as_deref()).explained()?;
                key.add(&self.text, &index);
                Ok(Location::Layout { layout, index })
            }
            BaseName::Archive(file) => {
                let path = root.join(file).canonicalize().at("find", &root.join(file))?;
                let digest = self.hash_archive(&path).await?;
                key.add(&self.text, digest.0);
                Ok(Location::Archive { path, digest })
            }
        }
    }

    async fn lookup(
        &self,
        _: StageKey,
        location: &mut Location,
        record: Option<Image>,
    ) -> Result<Lookup<Base>, Failure> {
        match record {
            Some(image) => Ok(Lookup::Hit(self.base(location, image))),
            None => Ok(Lookup::Miss),
        }
    }

    async fn run(&self, _: StageKey, location: Location) -> Result<Produced<Base, Image>, Failure> {
        let image = self.load(&location).await?;
        // An archive that changed while it was read may not be the one that the key describes.
        let matches_key = match &location {
            Location::Archive { path, digest } => self.hash_archive(path).await? == *digest,
            _ => true,
        };
        let record = matches_key.then(|| image.clone());
        Ok(Produced::new(self.base(&location, image), record))
    }

    async fn plan(&self, _: StageKey, location: Location) -> Result<Planned<Base>, Failure> {
        let base = self.base(&location, self.load(&location).await?);
        if self.is_for_python && base.is_too_large_for_a_plan(&self.context).await? {
            let note = format!("a plan does not read the large base {}; `podwright build` reads it once", self.text);
            self.context.request.reporter.note(note);
            return Ok(Planned { output: None, found: None });
        }
        Ok(Planned { output: Some(base), found: None })
    }
}
