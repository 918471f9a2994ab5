//! A resolved base: where its layers are, and what is in them. Each layer is read at most once, for any cache.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use podwright_engine::{At, Failure, Hasher, Store, blocking};
use podwright_oci::{
    BlobStream, Contents, Descriptor, GlibcVersion, Image, ImageLayout, Item, LayerContents, Remote, checked_stream,
    file_stream,
};
use podwright_spec::parse_quantity;
use serde::{Deserialize, Serialize};

use super::{blob_name, blocking_reader};
use crate::context::Context;
use crate::explain::Explain;

/// The most that is downloaded only for a check.
const CHECK_LIMIT: f64 = (2u64 << 30) as f64;
const LIMIT_VARIABLE: &str = "PODWRIGHT_INSPECT_LIMIT";

pub(crate) struct Base {
    /// As the user wrote it.
    pub name: String,
    pub image: Image,
    pub(super) source: Source,
}

pub(super) enum Source {
    Nothing,
    Registry(Remote),
    Layout(ImageLayout),
    Archive(PathBuf),
}

/// What Python packages must suit.
#[derive(Serialize, Deserialize)]
pub(crate) struct System {
    pub python: Option<String>,
    pub glibc: Option<GlibcVersion>,
    pub is_musl: bool,
    /// The `.dist-info` folders of that Python.
    pub packages: Vec<String>,
}

pub(super) async fn import_archive(store: &Store, path: &Path) -> Result<Image, Failure> {
    let (store, path) = (store.clone(), path.to_owned());
    blocking(move || {
        let (image, blobs) =
            podwright_oci::read_archive(&path, || store.new_file().map_err(io::Error::other)).explained()?;
        blobs.into_iter().try_for_each(|(digest, file)| store.put_blob(file, blob_name(digest)))?;
        Ok(image)
    })
    .await
}

async fn stored(store: &Store, layer: &Descriptor) -> Result<Option<File>, Failure> {
    let (store, name) = (store.clone(), blob_name(layer.digest));
    blocking(move || Ok(store.get_blob(name))).await
}

impl Base {
    pub(super) fn remote(&self) -> Option<&Remote> {
        if let Source::Registry(remote) = &self.source { Some(remote) } else { None }
    }

    pub(super) async fn stream(&self, context: &Context, layer: &Descriptor) -> Result<BlobStream, Failure> {
        let gone = || Failure::new(format!("base {} no longer has the layer {}", self.name, layer.digest), "run again");
        let file = match (stored(&context.store, layer).await?, &self.source) {
            (Some(file), _) => file,
            (None, Source::Registry(remote)) => {
                return Ok(context.shown(format!("pull {}", self.name), layer.size, remote.blob(layer)));
            }
            (None, Source::Layout(layout)) => {
                let path = layout.blob_path(layer.digest);
                let fault = |what: String| {
                    podwright_oci::Error::new(
                        format!("base {}: {} {what}", self.name, path.display()),
                        "write the folder anew",
                    )
                };
                let file = File::open(&path).map_err(|error| fault(format!("cannot be read: {error}"))).explained()?;
                return Ok(checked_stream(
                    file_stream(Arc::new(file)),
                    layer,
                    fault("does not match its digest".to_owned()),
                ));
            }
            (None, Source::Archive(path)) => {
                import_archive(&context.store, path).await?;
                stored(&context.store, layer).await?.ok_or_else(gone)?
            }
            (None, Source::Nothing) => return Err(gone()),
        };
        Ok(file_stream(Arc::new(file)))
    }

    /// The layer as a file, which is kept in the store.
    pub(super) async fn download(&self, context: &Context, layer: &Descriptor) -> Result<File, Failure> {
        if let Some(file) = stored(&context.store, layer).await? {
            return Ok(file);
        }
        let (store, name, mut reader) =
            (context.store.clone(), blob_name(layer.digest), blocking_reader(self.stream(context, layer).await?));
        blocking(move || {
            let mut file = store.new_file()?;
            io::copy(&mut reader, &mut file).at("write", file.path())?;
            store.put_blob(file, name)
        })
        .await?;
        stored(&context.store, layer)
            .await?
            .ok_or_else(|| Failure::new(format!("base {} has a damaged layer", self.name), "make it anew"))
    }

    /// `None` if that would take a large download and it is not `needed`.
    pub(super) async fn contents(&self, context: &Context, needed: bool) -> Result<Option<Arc<Contents>>, Failure> {
        let name = |layer: &Descriptor| Hasher::default().field("layer contents 1").field(layer.digest.0).finish();
        let layers = || self.image.layers().iter().filter(|layer| !layer.is_foreign());
        let unread: u64 = layers().filter(|layer| !context.store.has(name(layer))).map(|layer| layer.size).sum();
        let limit = context.variable(LIMIT_VARIABLE).and_then(parse_quantity).unwrap_or(CHECK_LIMIT);
        if !needed && self.remote().is_some() && unread as f64 > limit {
            return Ok(None);
        }
        let read_layer = async |layer: Descriptor| {
            let _lock = if context.store.is_read_only() { None } else { Some(context.store.lock(name(&layer)).await?) };
            if let Some(known) = context.store.get::<LayerContents>(name(&layer)) {
                return Ok(known);
            }
            let (reader, place) = (
                blocking_reader(self.stream(context, &layer).await?),
                format!("layer {} of base {}", layer.digest, self.name),
            );
            let contents = blocking(move || list_layer(reader, &place)).await?;
            context.store.put(name(&layer), &contents).map(|()| contents)
        };
        let stack = async {
            let mut contents = Contents::default();
            let mut read = stream::iter(layers().cloned().collect::<Vec<_>>()).map(read_layer).buffered(4);
            while let Some(layer) = read.try_next().await? {
                contents.stack(layer);
            }
            Ok(Some(Arc::new(contents)))
        };
        context.base_contents.get(self.image.digest(), stack).await
    }

    /// The warning for a check that `contents` would not pay for.
    pub(crate) fn too_large_to_check(&self, what: &str) -> String {
        format!(
            "base {} is too large to read, so {what} is not checked; {LIMIT_VARIABLE}=20Gi reads it once",
            self.name
        )
    }

    pub(crate) async fn system(&self, context: &Context) -> Result<Option<System>, Failure> {
        let name = Hasher::default().field("base system 1").field(self.image.digest().0).finish();
        if let Some(known) = context.store.get(name) {
            return Ok(Some(known));
        }
        let Some(contents) = self.contents(context, false).await? else { return Ok(None) };
        let python = python_version(&contents, self.image.program_path());
        let is_package = |path: &&str| {
            let (folder, name) = path.rsplit_once('/').unwrap_or_default();
            let is_own = |version: &String| {
                folder.ends_with("/python3/dist-packages") || folder.contains(&format!("/python{version}/"))
            };
            (name.ends_with(".dist-info") || name.ends_with(".egg-info"))
                && folder.ends_with("-packages")
                && python.as_ref().is_some_and(is_own)
        };
        let system = System {
            packages: contents
                .iter()
                .map(|(path, _)| path)
                .filter(is_package)
                .filter_map(|path| Some(path.rsplit('/').next()?.to_owned()))
                .collect(),
            glibc: glibc(&contents),
            is_musl: contents.iter().any(|(path, _)| path.contains("lib/ld-musl-")),
            python,
        };
        context.store.put(name, &system).map(|()| Some(system))
    }
}

fn list_layer(mut blob: impl Read, place: &str) -> Result<LayerContents, Failure> {
    LayerContents::read(&mut blob).map_err(|error| {
        // Bytes that cannot be unpacked may be the wrong bytes, which only their digest can tell.
        let error = if error.get_ref().is_some_and(|cause| cause.is::<Failure>()) {
            error
        } else {
            io::copy(&mut blob, &mut io::sink()).err().unwrap_or(error)
        };
        let unusable = |error: io::Error| {
            Failure::new(
                format!("cannot unpack {place}: {}", error.to_string().escape_debug()),
                "check the base with `crane validate`, or choose another",
            )
        };
        error.downcast().unwrap_or_else(unusable)
    })
}

/// The system's own glibc, not one in a toolchain's folder.
pub(super) fn glibc(contents: &Contents) -> Option<GlibcVersion> {
    let own = contents.iter().filter(|(path, _)| path.starts_with("lib") || path.starts_with("usr/lib"));
    own.filter_map(|(_, item)| if let Item::Glibc(version) = item { Some(*version) } else { None }).max()
}

/// Of the first `python3` or `python` on the path: from the name that its links lead to, or from its library's folder.
fn python_version(contents: &Contents, program_path: &str) -> Option<String> {
    let candidates =
        program_path.split(':').flat_map(|folder| ["python3", "python"].map(|name| Path::new(folder).join(name)));
    let program = candidates.filter_map(|path| contents.resolve(&path)).find(|path| contents.get(path).is_some())?;
    let version = |name: &str| Some(format!("3.{}", name.strip_prefix("python3.")?.parse::<u8>().ok()?));
    let libraries = format!("{}/", program.parent()?.parent()?.join("lib").display());
    version(program.file_name()?.to_str()?).or_else(|| {
        contents
            .iter()
            .filter(|(_, item)| matches!(item, Item::Folder(_)))
            .find_map(|(path, _)| version(path.strip_prefix(&libraries)?))
    })
}
