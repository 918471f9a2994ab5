//! What comes from a registry or an archive. Each input is tried as a name, as a layer, and as documents, one on each line.
#![no_main]

use std::path::Path;

use podwright_oci::{
    Additions, BaseName, Contents, Descriptor, DiffId, Digest, Documents, Error, Layer, LayerContents, Platform,
    Reference, select_image,
};

/// In each document, `@` stands for the digest of the one before, which no fuzzer could guess.
struct Lines(Vec<String>);

impl Documents for Lines {
    async fn manifest(&self, digest: Digest) -> Result<Vec<u8>, Error> {
        let found = self.0.iter().find(|document| Digest::of(document) == digest);
        found.map(|document| document.clone().into_bytes()).ok_or_else(|| Error::new("missing", ""))
    }

    async fn config(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        self.manifest(descriptor.digest).await
    }
}

fn name(text: &str) {
    if let Ok(BaseName::Registry(reference)) = text.parse() {
        assert!(!reference.repository.path.split('/').any(|part| matches!(part, "" | "." | "..")));
        let again: Reference = reference.to_string().parse().expect("a printed name parses");
        assert_eq!((again.repository, again.digest), (reference.repository, reference.digest));
    }
}

fn documents(text: &str) {
    let mut lines = Lines(Vec::new());
    for line in text.lines() {
        lines.0.push(line.replace('@', &Digest::of(lines.0.last().map_or("", String::as_str)).to_string()));
    }
    let top = lines.0.last().cloned().unwrap_or_default().into_bytes();
    let Ok(image) = futures::executor::block_on(select_image(&lines, top, None, &Platform::parse("linux/amd64")))
    else {
        return;
    };
    let additions = Additions {
        layers: vec![(
            Layer { digest: Digest::of("a"), diff_id: DiffId(Digest::of("b")), size: 1 },
            "added".to_owned(),
        )],
        search_paths: [("PATH".to_owned(), vec!["/ws/bin".to_owned()])].into(),
        ..Additions::default()
    };
    let patched = image.patch(&additions).expect("an image that was read can be patched");
    let config: serde_json::Value = serde_json::from_slice(patched.config()).unwrap();
    let paired = config["history"].as_array().unwrap().iter().filter(|entry| entry["empty_layer"] != true);
    assert_eq!(paired.count(), image.layers().len() + 1);
    assert!(patched.program_path().starts_with("/ws/bin"));
}

/// Makes each block that looks like a tar header pass its checksum.
fn with_checksums(bytes: &[u8]) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for block in bytes.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        block[148..156].fill(b' ');
        let sum: u32 = block.iter().map(|byte| u32::from(*byte)).sum();
        block[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
    }
    bytes
}

fn layer(bytes: &[u8]) {
    let mut contents = Contents::default();
    for _ in 0..2 {
        let Ok(layer) = LayerContents::read(bytes) else { return };
        contents.stack(layer);
    }
    for resolved in contents.iter().filter_map(|(path, _)| contents.resolve(Path::new(path))) {
        assert!(resolved.is_relative() && resolved.iter().all(|name| name != ".."));
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(text) = str::from_utf8(bytes) {
        name(text);
        documents(text);
    }
    layer(&with_checksums(bytes));
});
