//! `podwright.lock`: the digests that base tags stand for. Only `lock` writes it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use futures::future::try_join_all;
use podwright_engine::{At, Failure};
use podwright_oci::{BaseName, Digest, Reference};
use podwright_spec::{Source, Workflow};
use serde::{Deserialize, Serialize};

use crate::base::look_up;
use crate::context::Context;
use crate::request::Request;
use crate::session::Session;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct LockFile {
    version: u32,
    bases: BTreeMap<String, Digest>,
}

pub struct Pin {
    pub base: String,
    pub digest: String,
    pub changed: bool,
}

impl LockFile {
    pub(crate) fn path(workflow: &Workflow) -> PathBuf {
        workflow.root.join("podwright.lock")
    }

    pub(crate) fn read(workflow: &Workflow) -> Result<Self, Failure> {
        let path = Self::path(workflow);
        if !path.exists() {
            return Ok(Self { version: VERSION, bases: BTreeMap::new() });
        }
        let damaged = |fault: String| {
            Failure::misuse(
                format!("{} cannot be read: {fault}", path.display()),
                "restore it, or delete it and run `podwright lock`",
            )
        };
        let text = Source::read(&path).map_err(|problems| damaged(problems.to_string()))?.text;
        match serde_json::from_str::<serde_json::Value>(&text).ok().and_then(|json| json["version"].as_u64()) {
            Some(version) if version > VERSION.into() => Err(Failure::misuse(
                format!("{} has version {version}", path.display()),
                "upgrade Podwright to read it",
            )),
            _ => serde_json::from_str(&text).map_err(|error| damaged(error.to_string())),
        }
    }

    pub(crate) fn pinned(&self, reference: &Reference) -> Option<Digest> {
        reference.digest.or_else(|| self.bases.get(&reference.to_string()).copied())
    }
}

/// Pins of bases that these jobs do not use are kept: other params, or another workflow in the folder, may use them.
pub async fn lock(request: Request, update: bool) -> Result<Vec<Pin>, Failure> {
    let context = Context::new(&Session::open(&request)?, request);
    let mut file = LockFile::read(&context.request.workflow)?;
    let bases = context.request.jobs.iter().flat_map(|job| &job.shapes).filter_map(|shape| {
        match shape.image.base.to_string().parse() {
            Ok(BaseName::Registry(reference)) if reference.digest.is_none() => Some((reference.to_string(), reference)),
            _ => None,
        }
    });
    let pins = try_join_all(bases.collect::<BTreeMap<_, _>>().into_iter().map(async |(name, reference)| {
        let old = file.pinned(&reference);
        let digest = match old.filter(|_| !update) {
            Some(digest) => digest,
            None => look_up(&context, &reference).await?,
        };
        Ok::<_, Failure>((name, digest, old != Some(digest)))
    }));
    let pins = pins.await?;
    file.bases.extend(pins.iter().map(|(name, digest, _)| (name.clone(), *digest)));

    let path = LockFile::path(&context.request.workflow);
    let draft = path.with_extension(format!("lock.{}", std::process::id()));
    let text = serde_json::to_string_pretty(&file).unwrap_or_default() + "\n";
    let written = fs::write(&draft, text)
        .and_then(|()| fs::File::open(&draft)?.sync_data())
        .and_then(|()| fs::rename(&draft, &path));
    written.inspect_err(|_| _ = fs::remove_file(&draft)).at("write", &path)?;
    Ok(pins.into_iter().map(|(base, digest, changed)| Pin { base, digest: digest.to_string(), changed }).collect())
}
