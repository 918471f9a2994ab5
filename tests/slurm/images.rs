//! Images without a registry: what is sent, what is converted, and what a rank sees.

use std::path::Path;
use std::process::Command;

use crate::harness::{Project, shell, suite_setting};
use crate::site::OnSlurm;

const WORKFLOW: &str = r#"
version: 1
name: images
workspaces: {code: {path: code}}
jobs:
  job:
    roles: [{name: rank, image: "{bases}/busybox:1", workspaces: [code], command: [sh, main.sh]}]
"#;

fn count(folder: &Path) -> usize {
    std::fs::read_dir(folder).map_or(0, Iterator::count)
}

#[test]
#[ignore = "needs the test Slurm"]
fn racing_runs_convert_a_base_once_and_an_edit_sends_only_itself_and_gc_frees_it_all() {
    let mut site = OnSlurm::new(WORKFLOW).with_own_root("");
    let wrappers = site.wrap("apptainer", "echo \"$*\" >>$here/calls; PATH=${PATH#*:} exec apptainer \"$@\"");
    let conversions = || std::fs::read_to_string(wrappers.join("calls")).unwrap().matches(" build ").count();
    let weights: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(5 << 20).collect();
    site.write("code/weights.bin", weights)
        .write("code/main.sh", "echo first $(wc -c <weights.bin); echo spoilt >weights.bin");
    let other = site.on_another_machine();
    other.write("code/main.sh", "echo other");
    let (mut one, mut two) = (site.spawn("run"), other.spawn("run"));
    one.finish().ok().says("first 5242880");
    two.finish().ok().says("] other");
    assert_eq!((conversions(), count(&site.root.join("bases"))), (1, 1));

    site.write("code/main.sh", "echo second $(wc -c <weights.bin); touch $PODWRIGHT_OUTPUT/kept");
    let uploaded = site.run("run --json").ok().says("] second 5242880").summary().uploaded();
    assert!((1..2000).contains(&uploaded), "{uploaded}");
    assert_eq!(conversions(), 1);

    // What was used in the last hour stays, so the files are made older.
    let age = || {
        shell(Command::new("find").arg(&site.root).args([
            "-maxdepth",
            "2",
            "-exec",
            "touch",
            "-d",
            "2 hours ago",
            "{}",
            "+",
        ]))
    };
    age();
    assert_eq!(count(&site.root.join("unpacked")), 1);
    site.run("gc").ok();
    assert_eq!(count(&site.root.join("unpacked")), 0);
    site.run("rerun job").ok().says("] second 5242880");
    site.assert_no_job_is_left();
    assert_eq!(site.summary("gc --all").0["removedRuns"].as_array().unwrap().len(), 4);
    assert_eq!((count(&site.root.join("bases")), count(&site.root.join("outputs"))), (1, 2));
    age();
    site.run("gc --outputs").ok();
    for folder in ["runs", "outputs", "bases", "layers", "bundles", "unpacked", "drafts"] {
        assert_eq!(count(&site.root.join(folder)), 0, "{folder}");
    }
}

/// busybox, with more in its configuration.
fn configured_base(project: &Project) {
    let base = format!("docker://{}/base/busybox:1", suite_setting("REGISTRY"));
    let script = r#"
        buildah() { command buildah --root "$PWD/../storage" --storage-driver vfs "$@"; }
        container=$(buildah from -q --tls-verify=false "$1")
        buildah config --env 'OWN=a b "c"' --env PATH=/opt/bin:/bin --workingdir /etc \
          --entrypoint '["sh", "-c", "echo $PWD $0"]' --cmd default "$container"
        buildah commit -q "$container" oci:base"#;
    shell(project.tool("bash").args(["-ec", script, "bash", &base]));
}

#[test]
#[ignore = "needs the test Slurm"]
fn a_rank_has_its_images_variables_and_command_and_files_of_its_own() {
    let site = OnSlurm::new(
        r#"
version: 1
name: images
slurm: {setup: [export OF_HOST=1 APPTAINERENV_FORCED=1]}
workspaces:
  code: {path: code}
  tools: {path: tools, dest: /bin}
jobs:
  job:
    defaults: {image: "oci:base"}
    roles:
      - {name: rank, replicas: 2, workspaces: [code, tools], command: [sh, main.sh]}
      - {name: bare}
      - {name: kept, entrypoint: image, command: [given]}
"#,
    );
    configured_base(&site);
    site.write_program("tools/greet", "#!/bin/sh\necho hello");
    site.write(
        "code/main.sh",
        r#"
        for file in notes /etc/notes /tmp/notes ~/notes; do echo $PODWRIGHT_RANK >>$file; done
        touch $PODWRIGHT_OUTPUT/$PODWRIGHT_RANK
        until [ -e $PODWRIGHT_OUTPUT/0 ] && [ -e $PODWRIGHT_OUTPUT/1 ]; do sleep 0.1; done
        echo $PWD $(cat notes /etc/notes /tmp/notes ~/notes) $(ls -A ~) $(greet)
        echo "$OWN" $PATH $(env | grep -E '^(SLURM|OF_HOST|FORCED|SSH_)')"#,
    );
    let output = site.run("run").ok();
    for rank in 0..2 {
        let files = format!("/ws/code {rank} {rank} {rank} {rank} notes hello");
        assert_eq!(output.log(&format!("job/rank-{rank}")), [&files, "a b \"c\" /opt/bin:/bin"]);
    }
    assert_eq!(output.log("job/bare-0"), ["/etc default"]);
    assert_eq!(output.log("job/kept-0"), ["/etc given"]);
}

#[test]
#[ignore = "needs the test Slurm, and uv"]
fn python_packages_are_unpacked_once_and_no_rank_can_spoil_them() {
    let workflow = r#"
version: 1
name: python
workspaces: {code: {path: code, python: {}}}
jobs:
  job:
    roles:
      - name: rank
        image: "{bases}/mpi:1"
        workspaces: [code]
        command: python3 -c 'import editables; print("imported")' && (echo broken >.python/editables/__init__.py; true)
"#;
    for mut site in [OnSlurm::new(workflow), OnSlurm::new(workflow).without_images()] {
        // With no image, the packages are built for the Python that the nodes have.
        let path = format!("{}/bin:/usr/bin:{}", suite_setting("SLURM"), site.env["PATH"]);
        site.project.set("PATH", path);
        site.write("code/requirements.txt", "--no-index\n--find-links wheels\neditables\n")
            .write("code/wheels/.keep", "");
        shell(site.tool("sh").args(["-c", "cp \"$0\"/editables-* code/wheels", &suite_setting("WHEELS")]));
        site.run("run").ok().says("] imported");
        let uploaded = site.write("code/edit", "").run("run --json").ok().says("] imported").summary().uploaded();
        assert!(uploaded < 10_000, "{uploaded}");
    }
}
