//! Writes layers whose bytes depend only on what is put in them.

use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use tar::{EntryType, Header};

use crate::digest::{DiffId, Digest, Hashing};
use crate::gzip::{Blocks, Earlier, Gzip};

/// 2 January 1980: Python's `zipfile` refuses anything before that year, in any time zone.
const EPOCH: u64 = 315_619_200;
/// The size of a header, and what a file's contents are padded to.
const RECORD: u64 = 512;
/// Smaller blocks compress worse, and larger ones make an edit slower.
const USUAL_BLOCK: u64 = 512 << 10;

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

/// Compresses a tar archive, and hashes it before and after.
pub(crate) type Compressor<W> = Hashing<Gzip<Hashing<W>>>;

impl<W: Write> Compressor<W> {
    pub(crate) fn writing_to(out: W, earlier: Option<Earlier>) -> io::Result<Self> {
        Ok(Hashing::new(Gzip::new(Hashing::new(out), earlier)?))
    }

    pub(crate) fn into_layer(self) -> io::Result<(Layer, Blocks, W)> {
        let tar = self.finish();
        let (out, blocks) = tar.inner.finish()?;
        let blob = out.finish();
        Ok((Layer { digest: blob.digest, diff_id: DiffId(tar.digest), size: blob.size }, blocks, blob.inner))
    }
}

pub struct LayerWriter<W: Write>(tar::Builder<Compressor<W>>);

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
    /// What is still as it was in an `earlier` layer is not compressed again.
    pub fn new(out: W, earlier: Option<Earlier>) -> io::Result<Self> {
        Ok(Self(tar::Builder::new(Compressor::writing_to(out, earlier)?)))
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
        mut contents: impl Read,
    ) -> io::Result<()> {
        let mut header = header(EntryType::Regular, attributes, size);
        header.set_mtime(EPOCH + u64::from(later));
        // The builder would pass the contents through a small buffer of its own.
        self.0.append_data(&mut header, path, io::empty())?;
        let out = self.0.get_mut();
        io::copy(&mut contents, out)?;
        out.write_all(&[0; RECORD as usize][..(size.next_multiple_of(RECORD) - size) as usize])?;
        // Whether a file ends a block depends only on its name and size, so after an edit the later blocks are as they
        // were. The chance grows with the size, which gives blocks of about `USUAL_BLOCK` bytes.
        let name_hash = u64::from(crc32fast::hash(path.as_os_str().as_encoded_bytes()));
        if name_hash % USUAL_BLOCK < RECORD + size { out.inner.cut() } else { Ok(()) }
    }

    pub fn link(&mut self, path: &Path, owner: (u32, u32), target: &Path) -> io::Result<()> {
        let mut header = header(EntryType::Symlink, Attributes { mode: 0o777, owner }, 0);
        // `append_link` would tidy a short target.
        match header.set_link_name_literal(target.as_os_str().as_encoded_bytes()) {
            Ok(()) => self.0.append_data(&mut header, path, io::empty()),
            Err(_) => self.0.append_link(&mut header, path, target),
        }
    }

    /// Another name for the file `target` of this layer. Runtimes apply the attributes again, so they must be the file's.
    pub fn hard_link(&mut self, path: &Path, attributes: Attributes, later: u32, target: &Path) -> io::Result<()> {
        let mut header = header(EntryType::Link, attributes, 0);
        header.set_mtime(EPOCH + u64::from(later));
        self.0.append_link(&mut header, path, target)
    }

    pub fn finish(self) -> io::Result<(Layer, Blocks, W)> {
        self.0.into_inner()?.into_layer()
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
    use std::fs::File;

    use super::*;

    #[test]
    fn compression_is_recognised_however_the_bytes_arrive() {
        let packed = zstd::encode_all(&b"text"[..], 1).unwrap();
        assert_eq!(io::read_to_string(decompress(packed[..1].chain(&packed[1..])).unwrap()).unwrap(), "text");
    }

    /// 300 files of text, of which one has a line more.
    fn write(edited: Option<u64>, earlier: Option<Earlier>) -> (Layer, Blocks, File) {
        let mut writer = LayerWriter::new(tempfile::tempfile().unwrap(), earlier).unwrap();
        for number in 0..300 {
            let lines = 2000 + u64::from(edited == Some(number));
            let text: String = (0..lines).map(|line| format!("line {}\n", line * number % 9973)).collect();
            let (path, attributes) = (format!("ws/{number}.py"), Attributes { mode: 0o644, owner: (0, 0) });
            writer.file(Path::new(&path), attributes, 0, text.len() as u64, text.as_bytes()).unwrap();
        }
        writer.finish().unwrap()
    }

    #[test]
    fn an_edit_changes_one_block_and_an_earlier_layer_changes_no_byte() {
        let listed = |blocks: &Blocks| {
            serde_json::from_slice::<Vec<(u128, usize)>>(&serde_json::to_vec(blocks).unwrap()).unwrap()
        };
        let (_, before, blob) = write(None, None);
        let (layer, after, _) = write(Some(7), Some(Earlier::new(blob, &before)));
        let (before, after) = (listed(&before), listed(&after));
        assert!(before.len() > 5, "{before:?}");
        assert_eq!(after.iter().filter(|block| !before.contains(block)).count(), 1);
        assert_eq!(layer, write(Some(7), None).0);
    }

    #[test]
    fn a_size_past_the_octal_field_is_kept() {
        let size = (8 << 30) + 1;
        assert_eq!(header(EntryType::Regular, Attributes { mode: 0o644, owner: (0, 0) }, size).size().unwrap(), size);
    }
}
