//! What an executable needs from the system that runs it.

use std::fmt;
use std::fs::File;

use memchr::memmem;
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{Endianness, ReadCache, elf};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GlibcVersion(pub u32, pub u32);

impl GlibcVersion {
    /// The version of a `libc.so.6`, from its bytes.
    pub(crate) fn of_library(library: &[u8]) -> Option<Self> {
        const BANNER: &[u8] = b"release version ";
        // A release that adds no symbol, as 2.31 on amd64, shows only in the banner.
        let in_banner =
            memmem::find_iter(library, BANNER).find_map(|start| Self::parse(&library[start + BANNER.len()..]));
        let symbols = memmem::find_iter(library, b"GLIBC_2.");
        in_banner.or_else(|| symbols.filter_map(|start| Self::of_symbol(&library[start..])).max())
    }

    /// From bytes that begin with a symbol version, such as `GLIBC_2.34`.
    fn of_symbol(bytes: &[u8]) -> Option<Self> {
        Self::parse(bytes.strip_prefix(b"GLIBC_")?)
    }

    /// From bytes that begin with a version, such as `2.34`.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let version = bytes.split(|byte| !byte.is_ascii_digit() && *byte != b'.').next()?;
        let mut numbers = str::from_utf8(version).ok()?.split('.');
        let major = numbers.next()?.parse().ok()?;
        let minor = numbers.next()?.parse().ok()?;
        Some(Self(major, minor))
    }
}

impl fmt::Display for GlibcVersion {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.0, self.1)
    }
}

#[derive(Debug, Default)]
pub struct Executable {
    /// As images name it, or `macOS` for a Mach-O program.
    pub architecture: &'static str,
    pub loader: Option<String>,
    pub libraries: Vec<String>,
    pub glibc: Option<GlibcVersion>,
}

impl Executable {
    /// `None` for what is not machine code, such as a script.
    pub fn read(file: File) -> Option<Self> {
        let data = &ReadCache::new(file);
        match object::ReadRef::read_bytes_at(data, 0, 5).ok()? {
            b"\x7fELF\x01" => parse::<elf::FileHeader32<Endianness>>(data),
            b"\x7fELF\x02" => parse::<elf::FileHeader64<Endianness>>(data),
            [0xcf, 0xfa, 0xed, 0xfe, _] => Some(Self { architecture: "macOS", ..Self::default() }),
            _ => None,
        }
    }

    /// The contents of a section of a 64-bit Linux program.
    pub fn section(file: File, name: &str) -> Option<Vec<u8>> {
        let data = &ReadCache::new(file);
        let header = elf::FileHeader64::<Endianness>::parse(data).ok()?;
        let endian = header.endian().ok()?;
        let (_, section) = header.sections(endian, data).ok()?.section_by_name(endian, name.as_bytes())?;
        section.data(endian, data).ok().map(<[u8]>::to_vec)
    }
}

fn parse<Header: FileHeader<Endian = Endianness>>(data: &ReadCache<File>) -> Option<Executable> {
    let header = Header::parse(data).ok()?;
    let endian = header.endian().ok()?;
    let architecture = match header.e_machine(endian) {
        elf::EM_X86_64 => "amd64",
        elf::EM_AARCH64 => "arm64",
        elf::EM_ARM => "arm",
        elf::EM_386 => "386",
        elf::EM_PPC64 => "ppc64le",
        elf::EM_RISCV => "riscv64",
        elf::EM_S390 => "s390x",
        elf::EM_LOONGARCH => "loong64",
        // Code for a GPU or for the kernel, which no one starts as a program.
        _ => return None,
    };
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let loader =
        header.program_headers(endian, data).ok()?.iter().find_map(|segment| segment.interpreter(endian, data).ok()?);
    let mut executable = Executable { architecture, loader: loader.map(text), ..Executable::default() };

    let Ok(sections) = header.sections(endian, data) else { return Some(executable) };
    if let Ok(table) = sections.dynamic_table(endian, data) {
        let needed = table.iter().filter(|entry| entry.tag == elf::DT_NEEDED);
        executable.libraries.extend(needed.filter_map(|entry| table.string(entry).ok()).map(text));
    }
    if let Ok(Some((mut needs, link))) = sections.gnu_verneed(endian, data)
        && let Ok(strings) = sections.strings(endian, data, link)
    {
        while let Ok(Some((_, mut versions))) = needs.next() {
            while let Ok(Some(version)) = versions.next() {
                // The loader only warns of a weak version, which Rust's library uses for calls it can do without.
                if version.vna_flags.get(endian).contains(elf::VER_FLG_WEAK) {
                    continue;
                }
                let needed = version.name(endian, strings).ok().and_then(GlibcVersion::of_symbol);
                executable.glibc = executable.glibc.max(needed);
            }
        }
    }
    Some(executable)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_banner_wins_over_the_newest_symbol() {
        let symbols = "GLIBC_2.2.5\0GLIBC_2.30\0GLIBC_2.9\0GLIBC_PRIVATE\0";
        let banner = "GNU C Library (Debian GLIBC 2.31-13+deb11u5) stable release version 2.31.\n";
        assert_eq!(GlibcVersion::of_library(format!("{symbols}{banner}").as_bytes()), Some(GlibcVersion(2, 31)));
        assert_eq!(GlibcVersion::of_library(symbols.as_bytes()), Some(GlibcVersion(2, 30)));
    }
}
