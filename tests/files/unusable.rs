//! What ships and cannot work in the image is named before the launch, on cached runs too.

use podwright_registry_mock::digest_of;
use serde_json::json;

use crate::site::Site;

fn lfs_pointer() -> String {
    format!("version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize 12345\n", "4d".repeat(32))
}

/// The header of a 64-bit ELF file for this `e_machine`.
fn elf(machine: u8) -> [u8; 64] {
    let mut header = [0; 64];
    header[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
    header[16..21].copy_from_slice(&[3, 0, machine, 0, 1]);
    header
}

#[test]
fn lfs_pointers_are_named_until_they_are_fetched() {
    let site = Site::new("");
    site.write("code/model.bin", lfs_pointer()).write("code/windows.bin", lfs_pointer().replace('\n', "\r\n"));
    let warning = "Git LFS pointers in place of files: model.bin, windows.bin; run `git lfs pull`";
    site.run("plan").ok().says(warning);
    site.warnings().says(warning);
    site.run("run").ok().says(warning);
    site.write("code/model.bin", [7; 130]).write("code/windows.bin", "weights");
    site.warnings().never_says("warning");
}

#[test]
fn a_builders_result_is_checked_too() {
    let site = Site::new("script: {command: 'cp model.bin out; ln -s gone link', outputs: [out, link]}");
    site.write("code/model.bin", lfs_pointer());
    site.warnings().says("pointers in place of files: out;").says("link -> gone");
}

#[test]
fn scripts_with_windows_line_endings_are_named() {
    let site = Site::new("");
    site.write_program("code/launch", "#!/usr/bin/env python3\r\nprint()\r\n").write("code/setup.sh", "#!/bin/sh\r\n");
    site.write_program("code/fine.sh", "#!/bin/sh\nprintf 'a\r\n'").write("code/module.py", "#!/bin/python\r\n");
    site.warnings().says("which Linux cannot start: launch, setup.sh;");
}

#[test]
fn a_script_that_names_this_machines_python_is_named() {
    let site = Site::new("");
    site.write("../env/pyvenv.cfg", "").write_program("code/portable", "#!/usr/bin/env python3\n");
    for python in [site.outside("env/bin/python"), site.outside("home/miniconda3/bin/python")] {
        site.write_program("code/tool", format!("#!{} -u\n", python.display()));
        site.warnings().says(&format!("on this machine: tool ({});", python.display()));
    }
}

#[test]
fn a_virtualenv_is_named_once_for_all_its_files() {
    let site = Site::new("");
    site.write("code/.venv/pyvenv.cfg", "").write("code/env/conda-meta/history", "");
    site.write_program("code/.venv/bin/pip", format!("#!{}\n", site.path("code/.venv/bin/python").display()));
    let output = site.sh("ln -s /usr/bin/python3 code/.venv/bin/python").warnings();
    assert_eq!(output.says("made for this machine: .venv/, env/;").stderr.matches("warning").count(), 1);
    site.describe("exclude: [.venv, env]").warnings().never_says("warning");
}

#[test]
fn programs_for_another_platform_are_named() {
    let site = Site::new("");
    site.write_program("code/for-amd64", elf(62)).write("code/libarm.so.1", elf(183)).write("code/sample", elf(183));
    site.write("code/mac.so", b"\xcf\xfa\xed\xfe\x0c").write("code/windows.pyd", "MZ\0");
    site.warnings().says("on linux/amd64: libarm.so.1 (arm64), mac.so (macOS), windows.pyd (Windows);");
    site.describe_with_role("", "image: scratch, platform: linux/arm64");
    site.warnings().says("on linux/arm64: for-amd64 (amd64), mac.so");
}

#[test]
fn links_that_lead_nowhere_in_the_image_are_named() {
    let site = Site::new("exclude: [left-out]");
    site.write("code/left-out", "").write("shared/config", "");
    site.sh("cd code; ln -s train.py fine; ln -s left-out latest; ln -s ../shared shared; ln -s /mnt/data/set data");
    let outward = "lead outside it: data -> /mnt/data/set, shared -> ../shared;";
    site.warnings().says("targets do not ship: latest -> left-out;").says(outward).never_says("fine");

    site.describe_with_role("", "image: scratch, volumes: [{mountPath: /mnt/data, emptyDir: {}}]");
    site.replace("podwright.yaml", "workspaces: {", "workspaces: {shared: {path: shared}, ");
    site.replace("podwright.yaml", "[code]", "[code, shared]");
    site.warnings().never_says("warning");
}

/// Returns a role's settings for an empty base with this `USER`.
fn base_with_user(site: &Site, user: &str) -> String {
    let rootfs = json!({"type": "layers", "diff_ids": []});
    let config =
        json!({"os": "linux", "architecture": "amd64", "config": {"User": user}, "rootfs": rootfs}).to_string();
    let config = json!({
        "mediaType": "application/vnd.oci.image.config.v1+json",
        "digest": site.registry.put_blob("base", config.as_bytes()),
        "size": config.len(),
    });
    let media_type = "application/vnd.oci.image.manifest.v1+json";
    let manifest = json!({"schemaVersion": 2, "mediaType": media_type, "config": config, "layers": []}).to_string();
    site.registry.put_manifest("base", "1", media_type, manifest.as_bytes());
    format!("image: '{}/base@{}'", site.registry.host(), digest_of(manifest.as_bytes()))
}

#[test]
fn a_base_whose_user_cannot_write_beside_the_code_names_owner() {
    let site = Site::new("");
    for (user, advice) in [("1000", "\"1000:1000\""), ("1000:100", "\"1000:100\""), ("jovyan", "\"UID:GID\"")] {
        let role = base_with_user(&site, user);
        site.describe_with_role("", &role).warnings().says(&format!("set `owner: {advice}`"));
        site.describe_with_role("owner: '0:0'", &role).warnings().never_says("warning");
    }
    let run_as = |base_user: &str, user: u32| {
        format!("{}, pod: {{spec: {{securityContext: {{runAsUser: {user}}}}}}}", base_with_user(&site, base_user))
    };
    site.describe_with_role("", &run_as("root", 7)).warnings().says("`runAsUser`").says("set `owner: \"7:7\"`");
    site.describe_with_role("", &run_as("1000", 0)).warnings().never_says("warning");
    for root in ["", "root", "0:1000"] {
        site.describe_with_role("", &base_with_user(&site, root)).warnings().never_says("warning");
    }
}
