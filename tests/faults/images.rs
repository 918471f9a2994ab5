//! Makes bases and reads images back, with none of the product's code.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use podwright_registry_mock::{Registry, digest_of, gzip};
use serde_json::{Value, json};
use tar::EntryType;

pub(crate) const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub(crate) const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub(crate) const OCI_GZIP: &str = "application/vnd.oci.image.layer.v1.tar+gzip";

/// Each line is `folder/ MODE OWNER`, `link -> TARGET` or `file = TEXT`.
pub(crate) fn layer(lines: &[&str]) -> Vec<u8> {
    let mut tar = tar::Builder::new(Vec::new());
    for line in lines {
        let [name, middle, last] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let (kind, mode, owner, text) = match middle {
            "->" => (EntryType::Symlink, 0o777, 0, ""),
            "=" => (EntryType::Regular, 0o644, 0, last),
            mode => (EntryType::Directory, u32::from_str_radix(mode, 8).unwrap(), last.parse().unwrap(), ""),
        };
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_size(text.len() as u64);
        if kind == EntryType::Symlink {
            tar.append_link(&mut header, name, last)
        } else {
            tar.append_data(&mut header, name, text.as_bytes())
        }
        .unwrap();
    }
    tar.into_inner().unwrap()
}

/// A base that a test can edit before it is put in the repository `base`.
pub(crate) struct Draft<'a> {
    registry: &'a Registry,
    pub manifest: Value,
    pub config: Value,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(registry: &'a Registry) -> Self {
        let config = json!({"mediaType": "application/vnd.oci.image.config.v1+json"});
        Self {
            registry,
            manifest: json!({"schemaVersion": 2, "mediaType": OCI_MANIFEST, "config": config, "layers": []}),
            config: json!({"os": "linux", "architecture": "amd64", "rootfs": {"type": "layers", "diff_ids": []}}),
        }
    }

    pub(crate) fn docker(mut self) -> Self {
        self.manifest["mediaType"] = "application/vnd.docker.distribution.manifest.v2+json".into();
        self.manifest["config"]["mediaType"] = "application/vnd.docker.container.image.v1+json".into();
        self
    }

    pub(crate) fn blob(mut self, media_type: &str, blob: &[u8], tar: &[u8]) -> Self {
        let descriptor =
            json!({"mediaType": media_type, "digest": self.registry.put_blob("base", blob), "size": blob.len()});
        self.manifest["layers"].as_array_mut().unwrap().push(descriptor);
        self.config["rootfs"]["diff_ids"].as_array_mut().unwrap().push(digest_of(tar).into());
        self
    }

    pub(crate) fn layer(self, media_type: &str, lines: &[&str]) -> Self {
        let tar = layer(lines);
        self.blob(media_type, &if media_type.ends_with("gzip") { gzip(&tar) } else { tar.clone() }, &tar)
    }

    /// Returns its entry for an index.
    pub(crate) fn put(mut self, tag: &str) -> Value {
        let config = self.config.to_string();
        self.manifest["config"]["digest"] = self.registry.put_blob("base", config.as_bytes()).into();
        self.manifest["config"]["size"] = config.len().into();
        put_document(self.registry, tag, &self.manifest)
    }
}

pub(crate) fn put_document(registry: &Registry, tag: &str, document: &Value) -> Value {
    let (text, media_type) = (document.to_string(), document["mediaType"].as_str().unwrap_or(OCI_MANIFEST));
    json!({"mediaType": media_type, "digest": registry.put_manifest("base", tag, media_type, text.as_bytes()), "size": text.len()})
}

pub(crate) fn put_index(registry: &Registry, tag: &str, entries: &[Value]) -> Value {
    put_document(registry, tag, &json!({"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": entries}))
}

pub(crate) struct Pulled {
    pub digest: String,
    pub manifest: Value,
    pub config: Value,
    blobs: Vec<Option<Vec<u8>>>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Shipped {
    pub kind: EntryType,
    pub mode: u32,
    pub owner: u64,
    pub mtime: u64,
    /// A file's contents or a link's target.
    pub bytes: Vec<u8>,
}

impl Pulled {
    #[track_caller]
    pub(crate) fn from(registry: &Registry, repo: &str, digest: &str) -> Self {
        let manifest: Value =
            serde_json::from_slice(&registry.manifest(repo, digest).expect("the manifest was pushed")).unwrap();
        let blob = |descriptor: &Value| registry.blob(descriptor["digest"].as_str().unwrap());
        let config = serde_json::from_slice(&blob(&manifest["config"]).unwrap()).unwrap();
        Self {
            digest: digest.to_owned(),
            config,
            blobs: manifest["layers"].as_array().unwrap().iter().map(blob).collect(),
            manifest,
        }
    }

    pub(crate) fn layer_fields(&self, name: &str) -> Vec<&str> {
        self.manifest["layers"].as_array().unwrap().iter().map(|layer| layer[name].as_str().unwrap()).collect()
    }

    pub(crate) fn layer_digests(&self) -> Vec<String> {
        self.layer_fields("digest").into_iter().map(str::to_owned).collect()
    }

    /// The entries of the layers that Podwright added. Also checks what every such layer must keep to.
    pub(crate) fn added(&self) -> BTreeMap<PathBuf, Shipped> {
        let history: Vec<&Value> =
            self.config["history"].as_array().unwrap().iter().filter(|entry| entry["empty_layer"] != true).collect();
        assert_eq!(history.len(), self.blobs.len(), "each layer has one line of history");
        let is_added = |position: &usize| {
            history[*position]["created_by"].as_str().is_some_and(|line| line.starts_with("podwright"))
        };
        let mut entries = BTreeMap::new();
        for position in (0..history.len()).filter(is_added) {
            let (mut tar, mut seen) = (Vec::new(), BTreeSet::from([PathBuf::new()]));
            flate2::read::GzDecoder::new(&self.blobs[position].as_ref().unwrap()[..]).read_to_end(&mut tar).unwrap();
            assert_eq!(self.config["rootfs"]["diff_ids"][position], digest_of(&tar));
            for mut entry in tar::Archive::new(&tar[..]).entries().unwrap().map(Result::unwrap) {
                let path: PathBuf = entry.path().unwrap().components().collect();
                assert!(
                    seen.contains(path.parent().unwrap()) && seen.insert(path.clone()),
                    "{path:?} comes once, after its folder"
                );
                let mut bytes = entry.link_name_bytes().unwrap_or_default().into_owned();
                entry.read_to_end(&mut bytes).unwrap();
                let header = entry.header();
                let (mode, owner, mtime) = (header.mode().unwrap(), header.uid().unwrap(), header.mtime().unwrap());
                entries.insert(path, Shipped { kind: header.entry_type(), mode, owner, mtime, bytes });
            }
        }
        entries
    }

    /// The files and links below the default `dest`.
    pub(crate) fn names(&self) -> Vec<String> {
        let files = self.added().into_iter().filter(|(_, entry)| entry.kind != EntryType::Directory);
        files.map(|(path, _)| path.strip_prefix("ws/code").unwrap().display().to_string()).collect()
    }

    #[track_caller]
    pub(crate) fn entry(&self, path: impl AsRef<Path>) -> Shipped {
        let mut entries = self.added();
        entries.remove(path.as_ref()).unwrap_or_else(|| panic!("no {:?} among {:?}", path.as_ref(), entries.keys()))
    }
}
