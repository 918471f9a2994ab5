//! Puts what ranks run where a backend on this machine finds it: files in the state folder, or images in the engine.

use std::sync::Arc;

use podwright_engine::{At, Digest, Failure, Hasher, Layout, blocking};
use podwright_launch::Engine;
use podwright_oci::write_archive;
use podwright_spec::Backend;

use super::describe::{Wiring, files_id};
use crate::builders::{Built, NIX_STORE, Piece};
use crate::context::Context;
use crate::explain::Explain;
use crate::image::{Patched, Placement, refuse_conflicts};

/// Returns the container engine, if the backend has one.
pub(super) async fn make_available(context: &Arc<Context>, wiring: &Wiring) -> Result<Option<String>, Failure> {
    if context.runs_on(Backend::Local) {
        let mut done = Vec::new();
        for shape in 0..wiring.files.len() {
            let builds = wiring.builds(shape)?;
            if !done.contains(&files_id(&builds)) {
                done.push(files_id(&builds));
                lay_out(context, builds).await?;
            }
        }
    }
    if !context.runs_on(Backend::Container) {
        return Ok(None);
    }
    let engine = Engine::find(context.variable("PODWRIGHT_ENGINE")).await.explained()?;
    let mut done = Vec::new();
    for image in wiring.images.iter().flatten() {
        let name = image.name(context)?;
        if !done.contains(&name) {
            load(context, &engine, &*image.patched.get()?, &name).await?;
            done.push(name);
        }
    }
    Ok(Some(engine.program))
}

async fn lay_out(context: &Context, builds: Vec<Arc<Built>>) -> Result<(), Failure> {
    let Some(launching) = context.launching() else { return Ok(()) };
    let (id, store) = (files_id(&builds), context.store.clone());
    let (_lock, folder) = (store.lock(id).await?, launching.machine.files_folder(&id.to_string()));
    blocking(move || {
        // Nix programs find their closure where it is.
        let pieces: Vec<&Piece> =
            builds.iter().flat_map(|built| &built.pieces).filter(|piece| piece.to.dest != NIX_STORE).collect();
        let placements: Vec<Placement> = pieces.iter().map(|piece| Placement::plain(&piece.to)).collect();
        let placed: Vec<(&Piece, &Placement)> = pieces.into_iter().zip(&placements).collect();
        refuse_conflicts(&placed)?;
        let mut layout = Layout::default();
        placed.iter().for_each(|(piece, placement)| layout.add_tree(placement.root(), &piece.tree));
        layout.write(&store, &folder)?;
        // Tells `gc` that the files are about to be used.
        std::fs::File::open(&folder)
            .and_then(|folder| folder.set_modified(std::time::SystemTime::now()))
            .at("write", &folder)
    })
    .await
}

/// Sends only the layers above those that the engine was given before, and all of them if it turns out to lack any.
async fn load(context: &Context, engine: &Engine, patched: &Patched, name: &str) -> Result<(), Failure> {
    if engine.run(&["image", "inspect", "--format={{.Id}}", name]).await.is_ok() {
        return Ok(());
    }
    let start = Hasher::default().field("loaded layers").field(&engine.program).finish();
    let chain = |below: &mut Digest, diff_id: &podwright_oci::DiffId| {
        *below = Hasher::default().field(below.0).field(diff_id.0.0).finish();
        Some(*below)
    };
    let chains: Vec<Digest> = patched.image.diff_ids().iter().scan(start, chain).collect();
    let known = chains.iter().take_while(|chain| context.store.has(**chain)).count();
    if known == 0 || send(context, engine, patched, name, known).await.is_err() {
        send(context, engine, patched, name, 0).await?;
    }
    chains.into_iter().try_for_each(|chain| context.store.put(chain, &()))
}

async fn send(
    context: &Context,
    engine: &Engine,
    patched: &Patched,
    name: &str,
    skipped: usize,
) -> Result<(), Failure> {
    let mut layers = Vec::new();
    for position in 0..patched.image.layers().len() {
        layers.push(if position < skipped { None } else { Some(patched.layer_file(position).await?) });
    }
    context.request.reporter.trace(format!(
        "loading {} of {} layers into {}",
        layers.len() - skipped,
        layers.len(),
        engine.program
    ));
    let (store, image, tag) = (context.store.clone(), patched.image.clone(), name.to_owned());
    let archive = blocking(move || {
        let archive = store.new_file()?;
        write_archive(&image, &tag, &layers, archive.as_file()).at("write", archive.path()).map(|()| archive)
    });
    engine.run(&["load", "--input", &archive.await?.path().to_string_lossy()]).await.map(drop).explained()
}
