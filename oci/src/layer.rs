//! Writes layers whose bytes depend only on what is put in them.

use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tar::{EntryType, Header};

use crate::digest::{DiffId, Digest, Hashing};
use crate::gzip::Gzip;

/// 2 January 1980: Python's `zipfile` refuses anything before that year, in any time zone.
const EPOCH: u64 = 315_619_200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    pub digest: Digest,
    pub diff_id: DiffId,
    pub size: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    pub mode: u32,
    pub owner: (u32, u32),
}

pub struct LayerWriter<W: Write>(tar::Builder<Hashing<Gzip<Hashing<W>>>>);

pub(crate) fn header(kind: EntryType, attributes: Attributes, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(attributes.mode);
    header.set_uid(attributes.owner.0.into());
    header.set_gid(attributes.owner.1.into());
    header.set_mtime(EPOCH);
    header.set_size(size);
    header
}

/// Paths are relative to the image's root.
impl<W: Write> LayerWriter<W> {
    pub fn new(out: W) -> io::Result<Self> {
        Ok(Self(tar::Builder::new(Hashing::new(Gzip::new(Hashing::new(out))?))))
    }

    pub fn folder(&mut self, path: &Path, attributes: Attributes) -> io::Result<()> {
        self.0.append_data(&mut header(EntryType::Directory, attributes, 0), path.join(""), io::empty())
    }

    /// `contents` must yield exactly `size` bytes. The mtime is a fixed date plus `later` seconds.
    pub fn file(
        &mut self,
        path: &Path,
        attributes: Attributes,
        later: u32,
        size: u64,
        contents: impl Read,
    ) -> io::Result<()> {
        let mut header = header(EntryType::Regular, attributes, size);
        header.set_mtime(EPOCH + u64::from(later));
        self.0.append_data(&mut header, path, contents)
    }

    pub fn link(&mut self, path: &Path, owner: (u32, u32), target: &Path) -> io::Result<()> {
        let mut header = header(EntryType::Symlink, Attributes { mode: 0o777, owner }, 0);
        // `append_link` would tidy a short target.
        match header.set_link_name_literal(target.as_os_str().as_encoded_bytes()) {
            Ok(()) => self.0.append_data(&mut header, path, io::empty()),
            Err(_) => self.0.append_link(&mut header, path, target),
        }
    }

    pub fn finish(self) -> io::Result<(Layer, W)> {
        let (gzip, diff_id, _) = self.0.into_inner()?.finish();
        let (out, digest, size) = gzip.finish()?.finish();
        Ok((Layer { digest, diff_id: DiffId(diff_id), size }, out))
    }
}

/// Goes by the first bytes, since media types are sometimes wrong.
pub fn decompress<'a>(mut reader: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    reader.by_ref().take(4).read_to_end(&mut magic)?;
    let reader = BufReader::with_capacity(1 << 17, io::Cursor::new(magic.clone()).chain(reader));
    Ok(match magic[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(reader)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(reader)?)
        }
        _ => Box::new(reader),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compression_is_recognised_however_the_bytes_arrive() {
        let packed = zstd::encode_all(&b"text"[..], 1).unwrap();
        assert_eq!(io::read_to_string(decompress(packed[..1].chain(&packed[1..])).unwrap()).unwrap(), "text");
    }

    #[test]
    fn a_size_past_the_octal_field_is_kept() {
        let size = (8 << 30) + 1;
        assert_eq!(header(EntryType::Regular, Attributes { mode: 0o644, owner: (0, 0) }, size).size().unwrap(), size);
    }
}
