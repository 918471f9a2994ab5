//! Sends an image, or files, to a cluster that has no registry. Only the layers that it lacks travel.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::{StreamExt, TryStreamExt, stream};
use podwright_engine::Failure;
use podwright_launch::{Bundle, BundleBase, BundleStore};
use podwright_oci::{Descriptor, Digest, file_stream};
use tokio_util::io::StreamReader;

use super::job_builds::{ShapeBuild, outputs};
use super::local_files::LocalFiles;
use crate::base::Base;
use crate::builders::{Built, NIX_STORE};
use crate::context::Context;
use crate::explain::Explain;
use crate::image::{Patched, Placement, Recipe, refuse_conflicts};

const LAYERS_AT_ONCE: usize = 4;

enum Source {
    Base(Descriptor),
    Workspace { recipe: Recipe, digest: Digest, size: u64 },
}

#[derive(Default)]
struct Parcel {
    bundle: Bundle,
    /// By digest.
    sources: HashMap<String, Source>,
}

pub(super) async fn send_bundle(
    context: &Arc<Context>,
    store: &dyn BundleStore,
    id: &str,
    build: &ShapeBuild,
) -> Result<(), Failure> {
    match build {
        ShapeBuild::Image(image) => {
            let patched = image.patched.get()?;
            Parcel::of_image(&patched).await?.send(context, store, id, Some(patched.base())).await
        }
        ShapeBuild::Files { builds, .. } => {
            Parcel::of_files(context, &outputs(builds)?).await?.send(context, store, id, None).await
        }
        ShapeBuild::OnlyBase(_) => Ok(()),
    }
}

impl Parcel {
    async fn of_image(patched: &Patched) -> Result<Self, Failure> {
        let (image, base) = (&patched.image, &patched.base().image);
        let mut parcel = Self::default();
        parcel.bundle.base = Some(BundleBase {
            digest: base.digest().hex(),
            architecture: base.platform().architecture,
            layers: base.layers().iter().map(|layer| layer.digest.hex()).collect(),
            diff_ids: base.diff_ids().iter().map(|diff_id| diff_id.0.hex()).collect(),
        });
        for variable in image.variables() {
            if let Some((name, value)) = variable.split_once('=') {
                parcel.bundle.env.insert(name.to_owned(), value.to_owned());
            }
        }
        parcel.bundle.entrypoint = image.entrypoint();
        parcel.bundle.command = image.command();
        parcel.bundle.working_dir = image.working_dir().map(str::to_owned);
        for (position, layer) in image.layers().iter().enumerate() {
            match patched.recipe(position).await? {
                Some(recipe) => parcel.add(recipe.clone(), layer.digest, layer.size, recipe.has_packages()),
                None => _ = parcel.sources.insert(layer.digest.hex(), Source::Base(layer.clone())),
            }
        }
        Ok(parcel)
    }

    async fn of_files(context: &Arc<Context>, builds: &[Arc<Built>]) -> Result<Self, Failure> {
        let files = LocalFiles::new(builds);
        let pieces: Vec<_> = builds.iter().flat_map(|built| &built.pieces).collect();
        if let Some(piece) = pieces.iter().find(|piece| piece.to.dest == NIX_STORE) {
            let message = format!("workspace {:?} needs {NIX_STORE}, which takes an image", piece.to.workspace);
            return Err(Failure::misuse(message, "use `runtime: apptainer`"));
        }
        let placements: Vec<_> = pieces.iter().map(|piece| Arc::new(Placement::plain(&piece.to))).collect();
        refuse_conflicts(&pieces.iter().copied().zip(placements.iter().map(Arc::as_ref)).collect::<Vec<_>>())?;
        let mut parcel = Self::default();
        for (piece, placement) in pieces.into_iter().zip(&placements) {
            let recipes = Recipe::for_piece(piece, placement, 0);
            for (packed, recipe) in Recipe::pack(context, &recipes).await?.into_iter().zip(recipes) {
                parcel.add(recipe, packed.layer.digest, packed.layer.size, files.shares(piece));
            }
        }
        Ok(parcel)
    }

    fn add(&mut self, recipe: Recipe, digest: Digest, size: u64, is_shared: bool) {
        let layers = if is_shared { &mut self.bundle.shared_layers } else { &mut self.bundle.own_layers };
        layers.push(digest.hex());
        self.sources.insert(digest.hex(), Source::Workspace { recipe, digest, size });
    }

    async fn send(
        &self,
        context: &Arc<Context>,
        store: &dyn BundleStore,
        id: &str,
        base: Option<&Base>,
    ) -> Result<(), Failure> {
        let setup = &context.request.workflow.slurm.setup;
        let missing = store.missing_parts(id, &self.bundle, setup).await.explained()?;
        let sends: Vec<_> = missing.layers.iter().map(|digest| self.send_layer(context, store, digest, base)).collect();
        stream::iter(sends).buffer_unordered(LAYERS_AT_ONCE).try_collect::<()>().await?;
        if let Some(base) = base.filter(|base| missing.conversion && !base.image.layers().is_empty()) {
            context.note(&format!("converting {} for Apptainer, which is done once", base.name));
        }
        if missing.any { store.finish(id, &self.bundle, setup).await.explained() } else { Ok(()) }
    }

    async fn send_layer(
        &self,
        context: &Arc<Context>,
        store: &dyn BundleStore,
        digest: &str,
        base: Option<&Base>,
    ) -> Result<(), Failure> {
        let (name, size, bytes) = match (self.sources.get(digest), base) {
            (Some(Source::Base(layer)), Some(base)) => (&base.name, layer.size, base.stream(context, layer).await?),
            (Some(Source::Workspace { recipe, digest, size }), _) => {
                (&recipe.workspace, *size, file_stream(recipe.open(context, *digest).await?))
            }
            _ => return Err(Failure::internal("the cluster asked for a layer that is not in the bundle")),
        };
        let bytes = context.with_progress(format!("send {name}"), size, bytes);
        let reader = StreamReader::new(bytes.map_err(io::Error::other));
        store.send_layer(digest, Box::new(reader)).await.explained()?;
        context.sent_bytes.fetch_add(size, Ordering::Relaxed);
        Ok(())
    }
}
