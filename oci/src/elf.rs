//! What an executable needs from the system that runs it.

use std::fmt;
use std::fs::File;

use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, ReadCache, elf};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GlibcVersion(pub u32, pub u32);

impl GlibcVersion {
    /// From bytes that begin with a symbol version, such as `GLIBC_2.34`.
    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let digits = bytes.strip_prefix(b"GLIBC_")?.split(|byte| !byte.is_ascii_digit() && *byte != b'.').next()?;
        let mut numbers = str::from_utf8(digits).ok()?.split('.').map(str::parse);
        Some(Self(numbers.next()?.ok()?, numbers.next()?.ok()?))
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
                if !version.vna_flags.get(endian).contains(elf::VER_FLG_WEAK) {
                    executable.glibc =
                        executable.glibc.max(version.name(endian, strings).ok().and_then(GlibcVersion::parse));
                }
            }
        }
    }
    Some(executable)
}
