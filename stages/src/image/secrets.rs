//! Recognises files that their owner would not want in a registry.

use std::path::Path;

use memchr::memmem;

const LARGEST_KEY_FILE: usize = 16 << 10;
const KEY_HEADER_END: &[u8] = b"PRIVATE KEY-----";

pub(super) fn looks_secret(path: &Path, contents: &[u8]) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_sample = ["example", "sample", "template"].iter().any(|word| name.contains(word));
    let is_env = name == ".env" || name.starts_with(".env.");
    let is_login = matches!(&*name, ".netrc" | ".pypirc" | ".git-credentials") || path.ends_with(".aws/credentials");
    if (is_env || is_login) && !is_sample {
        return true;
    }
    contents.len() <= LARGEST_KEY_FILE && holds_private_key(contents, name.ends_with(".json"))
}

/// In a key the header ends its line, and in code that handles keys it does not. JSON has the line's end escaped.
fn holds_private_key(contents: &[u8], is_json: bool) -> bool {
    memmem::find_iter(contents, KEY_HEADER_END).any(|start| {
        let rest = &contents[start + KEY_HEADER_END.len()..];
        rest.starts_with(b"\n") || rest.starts_with(b"\r") || (is_json && rest.starts_with(b"\\n"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_and_logins_are_told_from_samples_and_code() {
        for (path, contents, expected) in [
            ("deploy/.env.production", "", true),
            (".env.sample", "", false),
            (".aws/credentials", "", true),
            ("docs/credentials", "", false),
            ("id", "-----BEGIN PRIVATE KEY-----\r\nAAAA", true),
            ("account.json", r#""-----BEGIN PRIVATE KEY-----\nAAAA""#, true),
            ("parse.py", r#""-----BEGIN PRIVATE KEY-----\n" + body"#, false),
        ] {
            assert_eq!(looks_secret(Path::new(path), contents.as_bytes()), expected, "{path}");
        }
    }
}
