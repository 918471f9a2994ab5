//! Loads an image into the container engine.

use podwright_engine::{At, Digest, Failure, Hasher, blocking};
use podwright_launch::ContainerEngine;
use podwright_oci::write_archive;

use crate::context::Context;
use crate::explain::Explain;
use crate::image::Patched;

/// Sends only the layers above those that the engine was given before, and all of them if it turns out to lack any.
pub(crate) async fn load_image(
    context: &Context,
    engine: &ContainerEngine,
    patched: &Patched,
    name: &str,
) -> Result<(), Failure> {
    if engine.has_image(name).await {
        return Ok(());
    }
    // For each layer, a name for it and all below it, under which the store notes that the engine has them.
    let mut chain_ids: Vec<Digest> = Vec::new();
    let mut below = Hasher::default().field("loaded layers").field(&engine.program).finish();
    for diff_id in patched.image.diff_ids() {
        below = Hasher::default().field(below.0).field(diff_id.0.0).finish();
        chain_ids.push(below);
    }
    let known = chain_ids.iter().take_while(|id| context.store.has(**id)).count();
    if known == 0 || send(context, engine, patched, name, known).await.is_err() {
        send(context, engine, patched, name, 0).await?;
    }
    for id in chain_ids {
        context.store.put(id, &())?;
    }
    Ok(())
}

async fn send(
    context: &Context,
    engine: &ContainerEngine,
    patched: &Patched,
    name: &str,
    skipped_layers: usize,
) -> Result<(), Failure> {
    let total = patched.image.layers().len();
    let mut layers = Vec::new();
    for position in 0..total {
        layers.push(if position < skipped_layers { None } else { Some(patched.layer_file(position).await?) });
    }
    let sent = total - skipped_layers;
    context.request.reporter.trace(format!("loading {sent} of {total} layers into {}", engine.program));

    let archive = context.store.new_file()?;
    let image = patched.image.clone();
    let tag = name.to_owned();
    let archive = blocking(move || {
        write_archive(&image, &tag, &layers, archive.as_file()).at("write", archive.path())?;
        Ok(archive)
    });
    engine.run(&["load", "--input", &archive.await?.path().to_string_lossy()]).await.explained()?;
    Ok(())
}
