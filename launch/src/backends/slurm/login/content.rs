//! Keeps layers, bases and packages under their digests. Each appears by one rename, so two callers may race.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::{Server, blocking};
use crate::backends::machine::make_read_only;
use crate::backends::slurm::protocol::{Answer, ContentRequest, pack};
use crate::backends::slurm::root::{create_parent, encode, io_error, publish, replace_file, touch};
use crate::bundle::{Bundle, Parts};
use crate::error::Error;

impl Server {
    pub(super) async fn answer_about_content(self: Arc<Self>, request: ContentRequest) -> Answer {
        Ok(match request {
            ContentRequest::Missing { id, bundle, setup } => {
                let parts = if self.has_bundle(&id)? { Parts::default() } else { self.missing_parts(&bundle) };
                // Before gigabytes are sent for nothing.
                if parts.conversion {
                    self.check_apptainer(&setup).await?;
                }
                pack(&parts)
            }
            ContentRequest::WriteLayer { digest, upload, offset, bytes, is_last } => {
                pack(&blocking(move || self.write_layer(&digest, upload, offset, &bytes.0, is_last)).await?)
            }
            ContentRequest::Finish { id, bundle, setup } => pack(&self.finish(&id, bundle, &setup).await?),
            ContentRequest::Load { id } => pack(&self.root.read_bundle(&id)?),
        })
    }

    /// With all its parts. `gc` then leaves them alone for a while.
    pub(super) fn has_bundle(&self, id: &str) -> Result<bool, Error> {
        touch(&self.root.bundle_file(id));
        let Some(bundle) = self.root.read_bundle(id).unwrap_or(None) else { return Ok(false) };
        let mut paths: Vec<_> = bundle.own_layers.iter().map(|digest| self.root.layers().join(digest)).collect();
        paths.extend(self.root.base_of(&bundle).into_iter().chain(self.root.packages_of(&bundle)));
        Ok(paths.iter().all(|path| path.exists()))
    }

    fn missing_parts(&self, bundle: &Bundle) -> Parts {
        let mut layers = bundle.own_layers.clone();
        if self.root.packages_of(bundle).is_some_and(|folder| !touch(&folder)) {
            layers.extend(bundle.shared_layers.iter().cloned());
        }
        let conversion = self.root.base_of(bundle).is_some_and(|folder| !touch(&folder));
        if let Some(base) = bundle.base.as_ref().filter(|_| conversion) {
            layers.extend(base.layers.iter().cloned());
        }
        layers.sort();
        layers.dedup();
        layers.retain(|digest| !touch(&self.root.layers().join(digest)));
        Parts { layers, conversion, any: true }
    }

    fn write_layer(&self, digest: &str, upload: u64, offset: u64, bytes: &[u8], is_last: bool) -> Result<(), Error> {
        let place = self.root.layers().join(digest);
        let draft = self.root.drafts().join(format!("layer-{upload:x}"));
        if place.exists() {
            _ = fs::remove_file(&draft);
            return Ok(());
        }
        create_parent(&place)?;
        let write = || -> io::Result<()> {
            let file = File::options().create(true).truncate(false).read(true).write(true).open(&draft)?;
            file.write_all_at(bytes, offset)?;
            if is_last {
                if digest_of(&file)? != digest {
                    return Err(io::Error::other("what arrived does not match its digest"));
                }
                file.sync_data()?;
                fs::rename(&draft, &place)?;
            }
            Ok(())
        };
        write().inspect_err(|_| _ = fs::remove_file(&draft)).map_err(io_error("write", &place))
    }

    async fn finish(self: Arc<Self>, id: &str, bundle: Bundle, setup: &[String]) -> Result<(), Error> {
        if let Some(base) = &bundle.base {
            self.convert(base, setup).await?;
        }
        let path = self.root.bundle_file(id);
        blocking(move || {
            if let Some(place) = self.root.packages_of(&bundle).filter(|place| !place.exists()) {
                self.unpack_packages(&bundle, &place)?;
            }
            create_parent(&path)?;
            replace_file(&path, &encode(&bundle))
        })
        .await
    }

    /// So that a rank's start does not grow with its workspaces, and an edit unpacks one layer once.
    pub(super) fn unpack_large_layers(&self, id: &str) -> Result<(), Error> {
        let Some(bundle) = self.root.read_bundle(id)? else { return Ok(()) };
        for digest in self.root.layers_to_stack(&bundle) {
            let place = self.root.unpacked().join(digest);
            if !touch(&place) {
                let draft = self.root.new_draft()?;
                self.root.unpack_layers(std::slice::from_ref(digest), &draft.0.join("upper"))?;
                publish(&draft.0, &place)?;
            }
        }
        Ok(())
    }

    fn unpack_packages(&self, bundle: &Bundle, place: &Path) -> Result<(), Error> {
        let draft = self.root.new_draft()?;
        let files = draft.0.join("upper");
        self.root.unpack_layers(&bundle.shared_layers, &files)?;
        // Apptainer keeps a rank's writes to itself. Without it, ranks have links to these very files.
        if bundle.base.is_none() {
            make_read_only(&files)?;
        }
        publish(&draft.0, place).map(drop)
    }
}

fn digest_of(mut file: &File) -> io::Result<String> {
    let mut hasher = Sha256::new();
    let mut buffer = vec![0; 1 << 18];
    while let count @ 1.. = file.read(&mut buffer)? {
        hasher.update(&buffer[..count]);
    }
    Ok(hex::encode(hasher.finalize()))
}
