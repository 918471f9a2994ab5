//! Files that pass for Podwright's static Linux programs, which take too long to build in a test.

/// An ELF file that has no code, only the section that states its version. As in a real one, the table of sections is last.
pub(crate) fn stand_in_program(architecture: &str, version: &str) -> Vec<u8> {
    const HEADER_SIZE: usize = 64;
    const NAMES: &[u8] = b"\0.podwright.version\0";
    let put = |header: &mut [u8], offset: usize, value: usize| {
        header[offset..offset + 2].copy_from_slice(&u16::try_from(value).unwrap().to_le_bytes());
    };
    let section = |name: usize, kind: usize, start: usize, size: usize| {
        let mut header = [0; HEADER_SIZE];
        put(&mut header, 0, name);
        put(&mut header, 4, kind);
        put(&mut header, 24, start);
        put(&mut header, 32, size);
        header
    };

    let mut header = [0; HEADER_SIZE];
    header[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    put(&mut header, 18, if architecture == "amd64" { 62 } else { 183 }); // e_machine
    put(&mut header, 40, HEADER_SIZE + NAMES.len() + version.len()); // e_shoff
    put(&mut header, 58, HEADER_SIZE); // e_shentsize
    put(&mut header, 60, 3); // e_shnum
    put(&mut header, 62, 1); // e_shstrndx
    let names_section = section(0, 3, HEADER_SIZE, NAMES.len());
    let version_section = section(1, 1, HEADER_SIZE + NAMES.len(), version.len());
    [&header, NAMES, version.as_bytes(), &[0; HEADER_SIZE], &names_section, &version_section].concat()
}
