//! Ignore files as people type them. Each gives the clean file's result or a message that names the cause.

use crate::site::Site;

const CLEAN: &str = "*.log\n# notes\n\ndäta/\n!keep.log\n/top\n.*ignore\n";

fn with_files() -> Site {
    let site = Site::new();
    ["a.log", "keep.log", "däta/x", "top", "sub/top", "sub/b.log"]
        .iter()
        .for_each(|name| _ = site.write(format!("code/{name}"), ""));
    site
}

#[test]
fn encodings_and_line_ends_do_not_matter() {
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
    let windows = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"));
    let site = with_files();
    for text in [
        CLEAN.into(),
        CLEAN.trim_end().into(),
        CLEAN.replace('\n', "\r").into(),
        CLEAN.replace('\n', "  \n").into(),
        CLEAN.replace('\n', "\t\n").into(),
        CLEAN.replace("/top", "./top").into(),
        [b"# caf\xe9\n", CLEAN.as_bytes()].concat(),
        utf16(&windows, u16::to_le_bytes),
        utf16(&windows, u16::to_be_bytes),
        utf16(CLEAN, u16::to_le_bytes),
        windows.clone().into(),
    ] {
        site.write("code/.podwrightignore", &text);
        assert_eq!(site.image().names(), ["keep.log", "sub/top", "train.py"], "{:?}", String::from_utf8_lossy(&text));
    }
}

#[test]
fn a_line_that_cannot_be_understood_is_named_and_not_dropped() {
    let site = with_files();
    // The second is what PowerShell's `>>` makes of a UTF-8 file.
    for text in [&b"*.log\ncaf\xe9/\n"[..], b"*.log\nt\0o\0p\0\r\0\n\0", b"*.log\n[z-a]\n"] {
        site.write("code/sub/.gitignore", text);
        site.attempt().exits(2).says("sub/.gitignore, line 2");
    }
}

#[test]
fn braces_and_brackets_mean_what_they_do_to_git() {
    let site = Site::new();
    ["a.x", "{{name}}/file", "{open", "[open"].iter().for_each(|name| _ = site.write(format!("code/{name}"), ""));
    site.write("code/.gitignore", ".gitignore\n*.{x,y}\n{{name}}/\n{open\n\\[open\n");
    assert_eq!(site.image().names(), ["a.x", "train.py"]);
}

#[test]
fn nearer_and_later_rules_win() {
    let site = with_files();
    site.write("code/.gitignore", CLEAN)
        .write("code/.podwrightignore", "!a.log\n")
        .write("code/sub/.gitignore", "!b.log\n");
    assert_eq!(site.image().names(), ["a.log", "keep.log", "sub/b.log", "sub/top", "train.py"]);
    assert_eq!(
        site.describe("{host}/base:1", "exclude: ['*.log', '!top', ./sub/top]", "").image().names(),
        ["top", "train.py"]
    );
}

#[test]
fn a_persons_own_ignore_files_have_no_say() {
    let site = Site::new();
    ["../home/.config/git/ignore", "code/.git/info/exclude"].iter().for_each(|file| _ = site.write(file, "*.py\n"));
    site.write("code/__pycache__/train.pyc", "");
    site.builds_cleanly();
}
