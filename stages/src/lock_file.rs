//! `podwright.lock`: the digests that base tags stand for. Only `lock` writes it.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use futures::future::try_join_all;
use podwright_engine::{At, Failure};
use podwright_oci::{BaseName, Digest, Reference};
use podwright_spec::{Source, Workflow};
use serde::{Deserialize, Serialize};

use crate::base::{Instructions, look_up, platform_of};
use crate::context::Context;
use crate::explain::some_of;
use crate::request::Request;
use crate::session::Session;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct LockFile {
    version: u32,
    /// By each tag's full name.
    bases: BTreeMap<String, Digest>,
}

/// What every version of the file has.
#[derive(Deserialize)]
struct Header {
    version: u64,
}

pub struct Pin {
    pub base: String,
    pub digest: String,
    pub changed: bool,
}

/// A tag in a registry that a job's image is made from.
struct Tag {
    as_written: String,
    reference: Reference,
}

impl LockFile {
    pub(crate) fn path(workflow: &Workflow) -> PathBuf {
        workflow.root.join("podwright.lock")
    }

    /// With no file, nothing is pinned.
    pub(crate) fn read(workflow: &Workflow) -> Result<Self, Failure> {
        let path = Self::path(workflow);
        if !path.exists() {
            return Ok(Self { version: VERSION, bases: BTreeMap::new() });
        }
        let damaged = |problem: String| {
            let hint = "restore it, or delete it and run `podwright lock`";
            Failure::misuse(format!("{} cannot be read: {problem}", path.display()), hint)
        };
        let text = Source::read(&path).map_err(|problems| damaged(problems.to_string()))?.text;
        if let Ok(Header { version }) = serde_json::from_str(&text)
            && version > VERSION.into()
        {
            let message = format!("{} has version {version}", path.display());
            return Err(Failure::misuse(message, "upgrade Podwright to read it"));
        }
        serde_json::from_str(&text).map_err(|error| damaged(error.to_string()))
    }

    /// A digest in the reference itself wins.
    pub(crate) fn pinned(&self, reference: &Reference) -> Option<Digest> {
        reference.digest.or_else(|| self.bases.get(&reference.to_string()).copied())
    }

    /// For `--locked`.
    pub(crate) fn require_all_pins(&self, context: &Context) -> Result<(), Failure> {
        let mut unpinned = Vec::new();
        for tag in tags_in_use(context)?.into_values() {
            if self.pinned(&tag.reference).is_none() {
                unpinned.push(tag.as_written);
            }
        }
        if unpinned.is_empty() {
            return Ok(());
        }
        let message = format!("--locked was given, but podwright.lock does not pin {}", some_of(&unpinned));
        Err(Failure::misuse(message, "run `podwright lock`"))
    }

    /// A crash leaves the old file or the new one, never a part of one.
    fn write(&self, path: &Path) -> io::Result<()> {
        let draft = path.with_extension(format!("lock.{}", std::process::id()));
        let write_and_rename = || {
            let mut file = File::create(&draft)?;
            writeln!(file, "{}", serde_json::to_string_pretty(self)?)?;
            file.sync_data()?;
            fs::rename(&draft, path)
        };
        write_and_rename().inspect_err(|_| _ = fs::remove_file(&draft))
    }
}

/// The named bases, the `from` of steps, and the images that Dockerfiles read. By each tag's full name.
fn tags_in_use(context: &Context) -> Result<BTreeMap<String, Tag>, Failure> {
    let mut tags = BTreeMap::new();
    let mut seen = HashSet::new();
    for image in context.request.jobs.iter().flat_map(|job| &job.shapes).map(|shape| &shape.image) {
        if !seen.insert((&image.base, &image.platform)) {
            continue;
        }
        let names = match Instructions::of(&image.base, &platform_of(context, image.platform.as_deref()))? {
            Some(instructions) => instructions.parents().into_iter().map(|parent| parent.name).collect(),
            None => vec![image.base.to_string()],
        };
        for name in names {
            if let Ok(BaseName::Registry(reference)) = name.parse()
                && reference.digest.is_none()
            {
                tags.insert(reference.to_string(), Tag { as_written: name, reference });
            }
        }
    }
    Ok(tags)
}

/// Pins of bases that these jobs do not use are kept: other params, or another workflow in the folder, may use them.
pub async fn lock(request: Request, update: bool) -> Result<Vec<Pin>, Failure> {
    let context = Context::new(&Session::open(&request)?, request);
    let mut file = LockFile::read(&context.request.workflow)?;
    let tags = tags_in_use(&context)?;
    let digest_of = async |tag: &Tag| match file.pinned(&tag.reference) {
        Some(digest) if !update => Ok(digest),
        _ => look_up(&context, &tag.reference).await,
    };
    let digests = try_join_all(tags.values().map(digest_of)).await?;

    let mut pins = Vec::new();
    for (name, digest) in tags.into_keys().zip(digests) {
        let old = file.bases.insert(name.clone(), digest);
        pins.push(Pin { base: name, digest: digest.to_string(), changed: old != Some(digest) });
    }
    let path = LockFile::path(&context.request.workflow);
    file.write(&path).at("write", &path)?;
    Ok(pins)
}
