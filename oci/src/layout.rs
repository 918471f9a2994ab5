//! Images in a folder, in the OCI image layout.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use oci_client::annotations::ORG_OPENCONTAINERS_IMAGE_REF_NAME as NAME;
use serde_json::{Value, json};

use crate::digest::{Digest, Hashing};
use crate::error::{Error, excerpt};
use crate::image::Image;
use crate::index::Documents;
use crate::manifest::{DOCUMENT_LIMIT, Descriptor, OCI};

/// The annotation that says which workflow wrote an image.
const WRITER: &str = "io.podwright.workflow";

#[derive(Clone, Debug)]
pub struct ImageLayout(pub PathBuf);

impl ImageLayout {
    /// The layout's index, narrowed to the images named `tag`.
    pub fn index(&self, tag: Option<&str>) -> Result<Vec<u8>, Error> {
        let mut entries = self.entries()?;
        let mut names: Vec<String> =
            entries.iter().filter_map(|entry| Some(entry["annotations"][NAME].as_str()?.to_owned())).collect();
        names.dedup();
        entries.retain(|entry| tag.is_none_or(|tag| entry["annotations"][NAME] == tag));
        if entries.is_empty() || (tag.is_none() && names.len() > 1) {
            let hint = format!("write oci:DIR:NAME, with one of: {}", excerpt(&names.join(", ")));
            return Err(Error::new(format!("{} does not hold exactly one such image", self.0.display()), hint));
        }
        Ok(json!({"manifests": entries}).to_string().into_bytes())
    }

    /// As raw JSON, since other tools' entries are written back.
    fn entries(&self) -> Result<Vec<Value>, Error> {
        let path = self.0.join("index.json");
        let index: Value = serde_json::from_slice(&read_document(&path)?).unwrap_or_default();
        let entries = index["manifests"].as_array().cloned();
        entries.ok_or_else(|| Error::new(format!("{} is not an OCI index", path.display()), "choose another folder"))
    }

    pub fn blob_path(&self, digest: Digest) -> PathBuf {
        self.0.join("blobs/sha256").join(digest.hex())
    }

    pub fn has_blob(&self, blob: &Descriptor) -> bool {
        fs::metadata(self.blob_path(blob.digest)).is_ok_and(|metadata| metadata.len() == blob.size)
    }

    pub fn write_blob(&self, digest: Digest, contents: impl Read) -> Result<(), Error> {
        write_atomically(&self.blob_path(digest), contents, Some(digest))
    }

    /// Lists an image whose layers are written. Of the images that `writer` listed before, only `keep` stay listed.
    pub fn add(&self, image: &Image, name: &str, writer: &str, keep: &[Digest]) -> Result<(), Error> {
        self.write_blob(image.config_descriptor().digest, image.config())?;
        self.write_blob(image.digest(), image.manifest())?;
        let folder = File::open(&self.0).map_err(Error::io("open", &self.0))?;
        folder.lock().map_err(Error::io("lock", &self.0))?;
        let mut entries = if self.0.join("index.json").exists() { self.entries()? } else { Vec::new() };
        let is_kept = |entry: &Value| keep.iter().any(|digest| entry["digest"] == digest.to_string());
        entries.retain(|entry| {
            entry["annotations"][NAME] != name && (entry["annotations"][WRITER] != writer || is_kept(entry))
        });
        let mut entry = image.descriptor().to_json();
        entry["platform"] = json!(image.platform());
        entry["annotations"] = json!({NAME: name, WRITER: writer});
        entries.push(entry);
        // Other tools' entries stay first and in their order. Ours are sorted, so that the same images give the same file.
        entries.sort_by_key(|entry| (entry["annotations"][WRITER] == writer).then(|| entry["digest"].to_string()));
        let index = json!({"schemaVersion": 2, "mediaType": OCI.index, "manifests": entries});
        write_atomically(&self.0.join("oci-layout"), &br#"{"imageLayoutVersion":"1.0.0"}"#[..], None)?;
        write_atomically(&self.0.join("index.json"), index.to_string().as_bytes(), None)
    }
}

impl Documents for ImageLayout {
    async fn manifest(&self, digest: Digest) -> Result<Vec<u8>, Error> {
        let path = self.blob_path(digest);
        let bytes = read_document(&path)?;
        if Digest::of(&bytes) == digest {
            Ok(bytes)
        } else {
            Err(Error::malformed(format!("{} is damaged", path.display())))
        }
    }

    async fn config(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        self.manifest(descriptor.digest).await
    }
}

fn read_document(path: &Path) -> Result<Vec<u8>, Error> {
    File::open(path).and_then(read_limited).map_err(Error::io("read", path))
}

pub(crate) fn read_limited(reader: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(DOCUMENT_LIMIT + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > DOCUMENT_LIMIT {
        return Err(io::Error::other("a document exceeds the limit of 8 MiB"));
    }
    Ok(bytes)
}

fn write_atomically(path: &Path, mut contents: impl Read, expected: Option<Digest>) -> Result<(), Error> {
    let mut write = || {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let file = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder)?;
        let mut out = Hashing::new(io::BufWriter::with_capacity(1 << 18, file.as_file()));
        io::copy(&mut contents, &mut out)?;
        out.flush()?;
        let digest = out.finish().digest;
        if expected.is_some_and(|expected| expected != digest) {
            return Err(io::Error::other("the source does not match its digest"));
        }
        file.as_file().sync_data()?;
        file.persist(path)?;
        Ok(())
    };
    write().map_err(Error::io("write", path))
}
