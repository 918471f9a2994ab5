//! Workspaces as they are. Each file ships correctly or gets an error that names it.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, symlink};

use podwright_registry_mock::Fault;
use tar::EntryType;

use crate::harness::{eventually, shell};
use crate::images::Pulled;
use crate::site::{Site, digest, put_base, requests};

#[test]
fn links_ship_as_written_and_are_never_followed() {
    let (site, long) = (Site::new(), format!("{}//./end/", "long/".repeat(40)));
    site.write("private/key", "not for the image");
    let links = [
        ("dangling", "nowhere"),
        ("loop", "loop"),
        ("up", ".."),
        ("outside", "../private"),
        ("root", "/"),
        ("odd", "a//b/./"),
        ("long", &long),
    ];
    links.iter().for_each(|(name, target)| symlink(target, site.path("code").join(name)).unwrap());
    let image = site.image();
    assert_eq!(image.names().len(), links.len() + 1);
    for (name, target) in links {
        let entry = image.entry(format!("ws/code/{name}"));
        assert_eq!((entry.kind, &entry.bytes[..]), (EntryType::Symlink, target.as_bytes()));
    }
}

#[test]
fn odd_names_empty_things_and_hard_links_ship() {
    let site = Site::new();
    let deep = format!("{}{}", "folder/".repeat(60), "n".repeat(255));
    let mut names = vec![
        deep,
        "with space".into(),
        "new\nline".into(),
        "-rf".into(),
        "back\\slash".into(),
        "a.wh.b".into(),
        "..dots".into(),
    ];
    // Around the 100 bytes of a tar header, where a cut can split a character or leave `..`.
    names.extend((88..95).flat_map(|length| ["語語", "/..x"].map(|end| format!("{}{end}", "x".repeat(length)))));
    names.iter().for_each(|name| _ = site.write(format!("code/{name}"), name));
    site.write("code/empty", "");
    fs::create_dir_all(site.path("code/hollow/inner")).unwrap();
    fs::hard_link(site.path("code/train.py"), site.path("code/twin.py")).unwrap();
    let image = site.image();
    names.iter().for_each(|name| assert_eq!(image.entry(format!("ws/code/{name}")).bytes, name.as_bytes()));
    assert_eq!(image.entry("ws/code/empty").bytes, b"");
    assert_eq!(image.entry("ws/code/hollow/inner").kind, EntryType::Directory);
    assert_eq!(image.entry("ws/code/twin.py"), image.entry("ws/code/train.py"));
}

#[test]
#[cfg(target_os = "linux")]
fn names_that_are_not_utf8_ship_and_stay_apart() {
    use std::os::unix::ffi::OsStrExt;
    let (site, name) =
        (Site::new(), |bytes: &[u8]| std::path::Path::new("code").join(std::ffi::OsStr::from_bytes(bytes)));
    site.write(name(b"caf\xe9/\xff"), "one");
    site.build();
    fs::rename(site.path(name(b"caf\xe9/\xff")), site.path(name(b"caf\xe9/\xfe"))).unwrap();
    assert_eq!(site.image().entry(std::path::Path::new("ws").join(name(b"caf\xe9/\xfe"))).bytes, b"one");
}

#[test]
fn an_empty_workspace_ships_its_folder() {
    let site = Site::new();
    fs::remove_file(site.path("code/train.py")).unwrap();
    assert_eq!(site.image().entry("ws/code").kind, EntryType::Directory);
}

#[test]
fn times_and_permissions_of_a_checkout_do_not_reach_the_digest() {
    let site = Site::new();
    shell(site.tool("sh").args(["-c", "touch -t 200102030405 code code/train.py && chmod 660 code/train.py"]));
    site.builds_cleanly();
}

#[test]
fn an_edit_of_equal_length_outdates_a_pyc() {
    for size in [10, 5 << 20] {
        let site = Site::new();
        let mtimes = [b'a', b'b'].map(|letter| {
            site.write("code/train.py", vec![letter; size]);
            site.image().entry("ws/code/train.py").mtime
        });
        assert_ne!(mtimes[0], mtimes[1]);
        assert_eq!(site.build(), digest(site.on_another_machine().run("build --json")));
    }
}

#[test]
fn a_whiteouts_name_is_refused() {
    for name in ["code/.wh.train.py", "code/.wh.folder/file"] {
        let site = Site::new();
        site.write(name, "");
        site.refusal().says(name.trim_end_matches("/file"));
    }
    Site::new().describe("{host}/base:1", "dest: /ws/.wh.code", "").attempt().exits(2).says(".wh.code");
}

#[test]
fn sockets_and_pipes_are_named_unless_excluded() {
    let site = Site::new();
    shell(site.tool("mkfifo").arg("code/pipe"));
    site.refusal().says("code/pipe").says("exclude");
    let _socket = std::os::unix::net::UnixListener::bind(site.path("code/s")).unwrap();
    site.describe("{host}/base:1", "exclude: [pipe]", "").refusal().says("code/s ");
    site.describe("{host}/base:1", "exclude: [pipe, s]", "").builds_cleanly();
}

#[test]
fn what_cannot_be_read_is_named() {
    let site = Site::new();
    site.write("code/closed/file", "text");
    for path in ["code/closed/file", "code/closed"] {
        shell(site.tool("chmod").args(["000", path]));
        site.attempt_unprivileged().exits(1).says(path).says("Permission denied").says("exclude");
    }
    site.describe("{host}/base:1", "exclude: [closed/]", "");
    assert_eq!(digest(site.attempt_unprivileged()), Site::clean_digest());
    shell(site.tool("chmod").args(["700", "code/closed"]));
}

#[test]
fn a_file_that_changes_or_vanishes_during_the_build_is_named_and_leaves_nothing_stale() {
    for change in [
        "echo \"print('TRAIN')\" >train.py",
        ": >train.py",
        "rm train.py",
        "rm train.py; mkfifo train.py",
        "rm train.py; mkdir train.py",
    ] {
        let site = Site::new();
        site.describe("{host}/base:1", "dest: /opt/code", "");
        // The base's layer is read after the files are hashed and before they are packed.
        let layer = put_base(&site.registry);
        site.registry.inject(&format!("GET {layer}"), usize::MAX, Fault::Status(503));
        let mut build = site.spawn("build --json");
        eventually("the request for the layer", || requests(&site.registry, "GET", &layer).pop());
        shell(site.tool("sh").args(["-c", change]).current_dir(site.path("code")));
        site.registry.clear_faults();
        build.finish().exits(1).says("code/train.py changed while");
        shell(site.tool("rm").args(["-rf", "code/train.py"]));
        site.write("code/train.py", "print('train')\n");
        assert_eq!(site.image().entry("opt/code/train.py").bytes, b"print('train')\n");
    }
}

#[test]
fn secrets_are_named_before_they_are_pushed_and_on_every_build() {
    let (site, key) = (Site::new(), format!("-----BEGIN {0}-----\nAAAA\n-----END {0}-----\n", "OPENSSH PRIVATE KEY"));
    site.write("code/.env", "A=b").write("code/keys/deploy", key).write("code/.env.example", "A=");
    site.write("code/parse.py", "HEAD = '-----BEGIN PRIVATE KEY-----'\n");
    for _ in 0..2 {
        let output = site.run("build -v").ok().says("secret: .env, keys/deploy;");
        assert!(output.stderr.find("PUT http").is_none_or(|upload| output.stderr.find("secret").unwrap() < upload));
    }
    site.describe("{host}/base:1", "exclude: [.env, keys/]", "").run("build").ok().never_says("secret");
}

#[test]
fn a_surprisingly_large_workspace_is_warned_of_before_anything_is_sent() {
    let site = Site::new();
    File::create(site.path("code/checkpoint.pt")).unwrap().set_len(501 << 20).unwrap();
    let mut build = site.spawn("build -v");
    let printed = build.wait_for("checkpoint.pt").printed();
    assert!(
        printed.contains("exclude") && !printed.split("checkpoint.pt").next().unwrap().contains("PUT http"),
        "{printed}"
    );
}

#[test]
#[ignore = "slow"]
fn slow_a_file_over_8_gib_ships_whole_in_little_memory() {
    let (site, size) = (Site::new(), (8 << 30) + 3);
    File::create(site.path("code/huge")).unwrap().write_all_at(b"end", size - 3).unwrap();
    let image = Pulled::from(&site.registry, "app", &digest(site.attempt_in_little_memory()));
    let blob = site.registry.blob(&image.layer_digests()[1]).unwrap();
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(&blob[..]));
    let mut entry =
        archive.entries().unwrap().map(Result::unwrap).find(|entry| entry.path_bytes().ends_with(b"huge")).unwrap();
    let (mut buffer, mut end) = (vec![0; 1 << 20], String::new());
    (0..8 << 10).for_each(|_| entry.read_exact(&mut buffer).unwrap());
    entry.read_to_string(&mut end).unwrap();
    assert_eq!((entry.size(), end.as_str()), (size, "end"));
}
