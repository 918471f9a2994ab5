//! Makes small bases in the registry mock, and reads the images that were pushed to it.

use std::collections::BTreeMap;
use std::io::Read;

use podwright_registry_mock::Registry;
use serde_json::{Value, json};

pub(crate) const LOADERS: [(&str, &str); 2] = [("lib64/ld-linux-x86-64.so.2", ""), ("lib/ld-linux-aarch64.so.1", "")];

pub(crate) fn tar(files: &[(&str, impl AsRef<[u8]>)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, contents) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.as_ref().len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, path, contents.as_ref()).unwrap();
    }
    archive.into_inner().unwrap()
}

/// This machine's platform, and another.
pub(crate) fn platforms() -> [&'static str; 2] {
    if cfg!(target_arch = "aarch64") { ["linux/arm64", "linux/amd64"] } else { ["linux/amd64", "linux/arm64"] }
}

/// Tags a base for this machine as `NAME:1`, and returns its reference.
pub(crate) fn base(registry: &Registry, name: &str, files: &[(&str, &str)]) -> String {
    registry.put_image(name, "1", platforms()[0], &[tar(files)]);
    format!("{}/{name}:1", registry.host())
}

/// A base for amd64 and arm64, whose file `variant` tells which it is.
pub(crate) fn two_platform_base(registry: &Registry, layers: &[Vec<u8>]) -> String {
    let manifests = ["amd64", "arm64"].map(|architecture| {
        let layers = [layers, &[tar(&[("variant", architecture)])]].concat();
        let digest = registry.put_image("both", architecture, &format!("linux/{architecture}"), &layers);
        json!({
            "mediaType": "application/vnd.oci.image.manifest.v1+json",
            "size": registry.manifest("both", &digest).unwrap().len(),
            "digest": digest,
            "platform": {"os": "linux", "architecture": architecture},
        })
    });
    let media_type = "application/vnd.oci.image.index.v1+json";
    let index = json!({"schemaVersion": 2, "mediaType": media_type, "manifests": manifests});
    registry.put_manifest("both", "1", media_type, index.to_string().as_bytes());
    format!("{}/both:1", registry.host())
}

/// The layer of a base that looks as if it had this Python, with these `.dist-info` folders.
pub(crate) fn python_layer(version: &str, packages: &[&str]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut add = |kind: tar::EntryType, path: String, target: Option<String>| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(0);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        target.iter().for_each(|target| header.set_link_name(target).unwrap());
        archive.append_data(&mut header, path, std::io::empty()).unwrap();
    };
    add(tar::EntryType::Regular, format!("bin/python{version}"), None);
    add(tar::EntryType::Symlink, "bin/python3".to_owned(), Some(format!("python{version}")));
    for package in packages {
        add(tar::EntryType::Directory, format!("lib/python{version}/site-packages/{package}.dist-info"), None);
    }
    archive.into_inner().unwrap()
}

pub(crate) struct Image {
    pub layers: Vec<String>,
    pub config: Value,
    /// All but the folders. A link's contents are its target.
    pub files: BTreeMap<String, Vec<u8>>,
}

impl Image {
    /// `name` is `HOST/REPOSITORY@DIGEST`.
    pub(crate) fn pull(registry: &Registry, name: &str) -> Self {
        let (repository, digest) = name.split_once('/').unwrap().1.split_once('@').unwrap();
        let manifest: Value = serde_json::from_slice(&registry.manifest(repository, digest).unwrap()).unwrap();
        let digest = |descriptor: &Value| descriptor["digest"].as_str().unwrap().to_owned();
        let layers: Vec<String> = manifest["layers"].as_array().unwrap().iter().map(digest).collect();
        let mut files = BTreeMap::new();
        for blob in layers.iter().map(|layer| registry.blob(layer).unwrap()) {
            let mut plain = Vec::new();
            match blob.starts_with(&[0x1f, 0x8b]) {
                true => _ = flate2::read::MultiGzDecoder::new(&blob[..]).read_to_end(&mut plain).unwrap(),
                false => plain = blob,
            }
            for entry in tar::Archive::new(&plain[..]).entries().unwrap() {
                let mut entry = entry.unwrap();
                let mut contents = entry.link_name_bytes().unwrap_or_default().into_owned();
                entry.read_to_end(&mut contents).unwrap();
                if !entry.header().entry_type().is_dir() {
                    files.insert(entry.path().unwrap().display().to_string(), contents);
                }
            }
        }
        let config = serde_json::from_slice(&registry.blob(&digest(&manifest["config"])).unwrap()).unwrap();
        Self { layers, config, files }
    }

    #[track_caller]
    pub(crate) fn text(&self, path: &str) -> String {
        let contents = self.files.get(path).unwrap_or_else(|| panic!("no {path} in {:?}", self.files.keys()));
        String::from_utf8_lossy(contents).trim_end().to_owned()
    }

    pub(crate) fn below(&self, folder: &str) -> Vec<&str> {
        self.files.keys().filter_map(|path| path.strip_prefix(folder)).collect()
    }
}

/// The bytes of blobs and manifests that the registry has received since its log was cleared.
pub(crate) fn received(registry: &Registry) -> u64 {
    registry.requests().iter().map(|request| request.bytes_in).sum()
}

/// The requests that could change the registry.
pub(crate) fn writes(registry: &Registry) -> Vec<String> {
    let requests = registry.requests().into_iter().filter(|request| !matches!(&*request.method, "GET" | "HEAD"));
    requests.map(|request| format!("{} {}", request.method, request.path)).collect()
}

/// Text that no compression makes much smaller than half.
pub(crate) fn noise(length: usize) -> String {
    let mut random = fastrand::Rng::with_seed(1);
    (0..length).map(|_| random.alphanumeric()).collect()
}
