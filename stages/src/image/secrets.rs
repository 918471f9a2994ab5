//! Recognises files that their owner would not want in a registry.

use std::path::Path;

use memchr::memmem;

const KEY_FILE_LIMIT: usize = 1 << 14;

/// `contents` is empty for a file that is too large to be a key.
pub(super) fn looks_secret(path: &Path, contents: &[u8]) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_sample = ["example", "sample", "template"].iter().any(|word| name.contains(word));
    let is_env = name == ".env" || name.starts_with(".env.");
    let is_login = matches!(&*name, ".netrc" | ".pypirc" | ".git-credentials") || path.ends_with(".aws/credentials");
    // The line's end tells a key from code that handles keys. JSON key files hold it escaped.
    let holds_key = || {
        let ends = memmem::find_iter(contents, b"PRIVATE KEY-----").map(|start| &contents[start + 16..]);
        ends.into_iter().any(|rest| {
            rest.starts_with(b"\n") || rest.starts_with(b"\r") || (rest.starts_with(b"\\n") && name.ends_with(".json"))
        })
    };
    ((is_env || is_login) && !is_sample) || (contents.len() <= KEY_FILE_LIMIT && holds_key())
}
