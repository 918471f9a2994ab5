//! Learns what a base holds. A layer is read only if neither the store nor the team's registry has its listing.
//!
//! Only complete answers are stored. Nothing here writes to a registry but `share_contents`.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};
use std::sync::Arc;

use bytesize::ByteSize;
use futures::{StreamExt, TryStreamExt, stream};
use podwright_engine::{Digest, Failure, Hasher, blocking};
use podwright_oci::{Contents, Descriptor, GlibcVersion, LayerContents};
use podwright_spec::parse_quantity;
use serde::{Deserialize, Serialize};

use super::python::{Interpreter, Pyenv, Settings, overridable_pyenv};
use super::{Base, Source, shared_listings};
use crate::blobs::blocking_reader;
use crate::context::Context;

const LIMIT_VARIABLE: &str = "PODWRIGHT_INSPECT_LIMIT";
/// The most that is downloaded, by default, for a check that the build can do without.
const DEFAULT_CHECK_LIMIT: u64 = 2 << 30;
/// From this size on, the user is told why the base is downloaded.
const LARGE_DOWNLOAD: u64 = 100 << 20;
const LAYERS_AT_ONCE: usize = 4;
/// Raised whenever the same contents would give another [`System`].
const SYSTEM_FORMAT: u32 = 3;

/// What Python packages must suit.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct System {
    /// The Python that `python3` starts, as `3.11`.
    pub python: Option<String>,
    /// The same as `3.11.9`, if the base tells.
    pub python_with_patch: Option<String>,
    /// The packages that this Python sees, by normalized name, with their versions where they state one.
    pub packages: BTreeMap<String, Option<String>>,
    pub glibc: Option<GlibcVersion>,
    pub is_musl: bool,
    /// Present if `python3` is a pyenv shim that obeys a `.python-version` in the working directory.
    pub pyenv: Option<Pyenv>,
}

/// Listings that were fetched from the registry, by their layer's digest.
type Listings = HashMap<podwright_oci::Digest, LayerContents>;

impl Base {
    /// The base's files. Layers that have no cached or shared listing are downloaded, however large.
    pub(crate) async fn contents(&self, context: &Context) -> Result<Arc<Contents>, Failure> {
        let read = async || self.stack_layers(context, self.fetch_shared_listings(context).await).await;
        self.contents.get_or_try_init(read).await.cloned()
    }

    /// For a check that may be skipped. `None` if too much would be downloaded.
    pub(crate) async fn contents_for_check(&self, context: &Context) -> Result<Option<Arc<Contents>>, Failure> {
        self.contents_within(context, configured_limit(context)?.unwrap_or(DEFAULT_CHECK_LIMIT)).await
    }

    /// `None` only if the user has set a limit that the download would pass. Nothing is then known of the base.
    pub(crate) async fn system(&self, context: &Context) -> Result<Option<System>, Failure> {
        let name = self.record_name("base system").field(SYSTEM_FORMAT.to_le_bytes()).finish();
        if let Some(known) = context.store.get(name) {
            return Ok(Some(known));
        }
        let limit = configured_limit(context)?.unwrap_or(u64::MAX);
        let Some(contents) = self.contents_within(context, limit).await? else { return Ok(None) };
        let settings = Settings::of(&self.image);
        let interpreter = Interpreter::find(&contents, &settings);
        let system = System {
            python: interpreter.as_ref().map(Interpreter::version),
            python_with_patch: interpreter.as_ref().and_then(Interpreter::version_with_patch),
            packages: interpreter.as_ref().map(Interpreter::packages).unwrap_or_default(),
            glibc: contents.glibc(),
            is_musl: contents.has_musl(),
            pyenv: overridable_pyenv(&contents, &settings),
        };
        context.store.put(name, &system)?;
        Ok(Some(system))
    }

    /// Whether `system` would download more than a plan should, since a plan cannot keep what it learns.
    pub(super) async fn is_too_large_for_a_plan(&self, context: &Context) -> Result<bool, Failure> {
        if configured_limit(context)?.is_some()
            || self.bytes_to_download(context, &Listings::new()) <= DEFAULT_CHECK_LIMIT
        {
            return Ok(false);
        }
        Ok(self.contents_within(context, DEFAULT_CHECK_LIMIT).await?.is_none())
    }

    /// The warning for something that stays unknown because of the limit.
    pub(crate) fn too_large_to_check(&self, what: &str) -> String {
        format!(
            "base {} is too large to read, so {what} is not checked; a higher {LIMIT_VARIABLE}, such as 20Gi, reads it once",
            self.name
        )
    }

    /// Gives the registry the listings, if the store has them all. A failure costs others only time, so it is a warning.
    pub(crate) async fn share_contents(&self, context: &Context) {
        let Some(repository) = shared_listings::repository(context) else { return };
        let shared_mark = self.record_name("shared base listings").field(repository.to_string()).finish();
        // Other machines find the layers that were built here in the registry too.
        let is_worth_sharing =
            self.has_stored_layers() || self.readable_layers().any(|layer| self.is_downloaded(layer));
        if !is_worth_sharing || context.store.has(shared_mark) {
            return;
        }
        let mut listings = Vec::new();
        // From the top, where a base that was never read differs from one that was.
        for layer in self.readable_layers().rev() {
            let Some(listing) = context.store.get(listing_name(layer)) else { return };
            listings.push((layer.digest, listing));
        }
        match shared_listings::publish(context, self.image.digest(), listings).await {
            Ok(()) => _ = context.store.put(shared_mark, &()),
            Err(failure) => context.warn(format!("cannot share the listing of base {}: {failure}", self.name)),
        }
    }

    fn record_name(&self, purpose: &str) -> Hasher {
        let mut hasher = Hasher::default();
        hasher.field(purpose).field(LayerContents::FORMAT.to_le_bytes()).field(self.image.digest().0);
        hasher
    }

    fn readable_layers(&self) -> impl DoubleEndedIterator<Item = &Descriptor> {
        self.image.layers().iter().filter(|layer| !layer.is_foreign())
    }

    fn is_downloaded(&self, layer: &Descriptor) -> bool {
        matches!(self.source_of(layer), Source::Registry(_))
    }

    fn bytes_to_download(&self, context: &Context, shared: &Listings) -> u64 {
        let mut bytes = 0u64;
        for layer in self.readable_layers() {
            if self.is_downloaded(layer)
                && !shared.contains_key(&layer.digest)
                && !context.store.has(listing_name(layer))
            {
                bytes = bytes.saturating_add(layer.size);
            }
        }
        bytes
    }

    async fn contents_within(&self, context: &Context, limit: u64) -> Result<Option<Arc<Contents>>, Failure> {
        if let Some(known) = self.contents.get() {
            return Ok(Some(Arc::clone(known)));
        }
        let shared = self.fetch_shared_listings(context).await;
        if self.bytes_to_download(context, &shared) > limit {
            return Ok(None);
        }
        self.contents.get_or_try_init(|| self.stack_layers(context, shared)).await.cloned().map(Some)
    }

    /// Empty if they are not needed, not there, or of no use.
    async fn fetch_shared_listings(&self, context: &Context) -> Listings {
        if self.bytes_to_download(context, &Listings::new()) == 0 {
            return Listings::new();
        }
        match shared_listings::fetch(context, self.image.digest()).await {
            Ok(listings) => listings.into_iter().collect(),
            Err(failure) => {
                context.warn(format!("the shared listing of base {} cannot be used: {failure}", self.name));
                Listings::new()
            }
        }
    }

    async fn stack_layers(&self, context: &Context, mut shared: Listings) -> Result<Arc<Contents>, Failure> {
        let bytes = self.bytes_to_download(context, &shared);
        if bytes >= LARGE_DOWNLOAD {
            let how_often =
                if context.store.is_read_only() { "a plan does not keep the result" } else { "this is done once" };
            let note = format!("reading {} of base {} to learn what it holds; {how_often}", ByteSize(bytes), self.name);
            context.request.reporter.note(note);
        }
        let mut pending = Vec::new();
        for layer in self.readable_layers() {
            pending.push(self.listing_of(context, layer, shared.remove(&layer.digest)));
        }
        let mut listings = stream::iter(pending).buffered(LAYERS_AT_ONCE);
        let mut contents = Contents::default();
        while let Some(listing) = listings.try_next().await? {
            contents.stack(listing);
        }
        Ok(Arc::new(contents))
    }

    async fn listing_of(
        &self,
        context: &Context,
        layer: &Descriptor,
        shared: Option<LayerContents>,
    ) -> Result<LayerContents, Failure> {
        let (store, name) = (&context.store, listing_name(layer));
        // Another process may be reading the same layer.
        let _lock = if store.is_read_only() { None } else { Some(store.lock(name).await?) };
        if let Some(known) = store.get(name) {
            return Ok(known);
        }
        let listing = match shared {
            Some(listing) => listing,
            None => {
                let reader = blocking_reader(self.stream(context, layer).await?);
                let subject = format!("layer {} of base {}", layer.digest, self.name);
                blocking(move || list_layer(reader, &subject)).await?
            }
        };
        store.put(name, &listing)?;
        Ok(listing)
    }
}

fn configured_limit(context: &Context) -> Result<Option<u64>, Failure> {
    let Some(text) = context.variable(LIMIT_VARIABLE) else { return Ok(None) };
    match parse_quantity(text) {
        Some(bytes) => Ok(Some(bytes as u64)),
        None => {
            Err(Failure::misuse(format!("{LIMIT_VARIABLE} is {text:?}, which is not a size"), "write 500Mi or 20Gi"))
        }
    }
}

fn listing_name(layer: &Descriptor) -> Digest {
    Hasher::default().field("layer listing").field(LayerContents::FORMAT.to_le_bytes()).field(layer.digest.0).finish()
}

fn list_layer(mut blob: impl Read, subject: &str) -> Result<LayerContents, Failure> {
    let error = match LayerContents::read(&mut blob) {
        Ok(listing) => return Ok(listing),
        Err(error) => error,
    };
    let unpack_error = match error.downcast::<Failure>() {
        Ok(download_failure) => return Err(download_failure),
        Err(error) => error,
    };
    // Bytes that cannot be unpacked may be the wrong bytes. The digest tells, once all of them are read.
    if let Err(error) = io::copy(&mut blob, &mut io::sink())
        && let Ok(download_failure) = error.downcast::<Failure>()
    {
        return Err(download_failure);
    }
    Err(Failure::new(
        format!("cannot unpack {subject}: {}", unpack_error.to_string().escape_debug()),
        "check the base with `crane validate`, or choose another",
    ))
}
