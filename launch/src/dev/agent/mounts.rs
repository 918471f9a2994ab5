//! Finds the volumes in a container. A volume hides the image's files, and what it holds is not an update's to change.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

#[derive(Default)]
pub(super) struct Mounts {
    /// The deepest first.
    points: Vec<PathBuf>,
    /// The root, and the volumes with copies of workspaces.
    own: Vec<PathBuf>,
}

impl Mounts {
    pub(super) fn read(copies: &[OsString]) -> io::Result<Self> {
        Ok(Self::parse(&std::fs::read("/proc/self/mountinfo")?, copies))
    }

    fn parse(table: &[u8], copies: &[OsString]) -> Self {
        let rows = table.split(|byte| *byte == b'\n');
        let mut points: Vec<PathBuf> =
            rows.filter_map(|row| row.split(|byte| *byte == b' ').nth(4)).map(unescape).collect();
        points.sort_by_key(|point| std::cmp::Reverse(point.as_os_str().len()));
        Self { points, own: copies.iter().map(PathBuf::from).chain(["/".into()]).collect() }
    }

    pub(super) fn is_on_a_volume(&self, path: &Path) -> bool {
        self.points.iter().find(|point| path.starts_with(point)).is_some_and(|point| !self.own.contains(point))
    }
}

/// The kernel writes white space and backslashes as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_mount_decides() {
        let table = b"1 0 0:1 / / rw\n2 1 8:1 /x /ws/code rw\n3 2 8:1 /y /ws/code/my\\040data rw\n4 1 8:1 /z /app rw\n";
        let mounts = Mounts::parse(table, &["/ws/code".into()]);
        let paths = ["/opt/a", "/ws/code/a", "/ws/code/my data", "/ws/code/my data/a", "/app/a", "/apple"];
        assert_eq!(paths.map(|path| mounts.is_on_a_volume(Path::new(path))), [false, false, true, true, true, false]);
    }
}
