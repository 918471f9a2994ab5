//! `include` ships what is ignored.

use crate::site::Site;

#[test]
fn include_beats_ignore_files_and_exclude_beats_include() {
    let site = Site::new("");
    site.write("code/.gitignore", "gen/\ndata/\n*.so\n.*").write("code/.podwrightignore", "notes.md");
    for path in ["src/gen/a.py", "src/gen/tmp/b", "src/fast.so", "data/vocab.txt", "data/raw/c.so", "notes.md"] {
        site.write(format!("code/{path}"), "");
    }
    site.write("code/src/gen/__pycache__/a.pyc", "");
    for (settings, added) in [
        ("", "src"),
        ("include: [src/gen/]", "src/gen/a.py src/gen/tmp/b"),
        ("include: [src/gen/], exclude: [tmp/]", "src/gen/a.py"),
        ("include: [src/gen/, '!src/gen/tmp']", "src/gen/a.py"),
        ("include: [./data/vocab.txt]", "data/vocab.txt src"),
        ("include: ['*.so']", "data/raw/c.so src/fast.so"),
        ("include: ['src/**/*.so', notes.md]", "notes.md src/fast.so"),
    ] {
        assert_eq!(site.describe(settings).shipped(), format!("{added} train.py"), "{settings}");
    }
}

#[test]
fn an_edit_to_an_included_file_rebuilds() {
    let site = Site::new("include: [gen/]");
    site.write("code/gen/.gitignore", "*").write("code/gen/a.py", "one").summary("build");
    assert_eq!(site.write("code/gen/a.py", "two").summary("build").reason("build:code"), "gen/a.py changed");
}

#[test]
fn a_pattern_that_matches_nothing_or_is_malformed_is_named() {
    let site = Site::new("include: [code/gen/, train.py]");
    site.warnings().says("no file for \"code/gen/\" in `include`").never_says("train.py");
    site.describe("include: ['[z-a]']").run("build").exits(2).says("`include`");
}
