//! Converts a base for Apptainer. This happens before a job is submitted, so that no allocation waits for it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Output;

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Server, blocking};
use crate::backends::slurm::root::{io_error, publish};
use crate::backends::slurm::{scheduler, script};
use crate::bundle::BundleBase;
use crate::error::Error;
use crate::last_lines::last_lines;

async fn after_setup(setup: &[String], line: &str, folder: &Path) -> Result<Output, Error> {
    let mut bash = scheduler::command("bash");
    // `setup` may change the folder.
    let text = format!("{}cd \"$1\" && {line}", script::setup(setup));
    let failed = io_error("run", Path::new("bash"));
    let child = bash.args(["-c", &text, "bash"]).arg(folder).spawn().map_err(&failed)?;
    let _group = child.id().and_then(|id| Pid::from_raw(id as i32)).map(ProcessGroup);
    child.wait_with_output().await.map_err(&failed)
}

/// Is killed when it is dropped, so that a conversion ends with its caller.
struct ProcessGroup(Pid);

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        _ = kill_process_group(self.0, Signal::KILL);
    }
}

impl Server {
    pub(super) async fn check_apptainer(&self, setup: &[String]) -> Result<(), Error> {
        let mut working_setups = self.working_setups.lock().await;
        if working_setups.iter().any(|known| known == setup) {
            return Ok(());
        }
        const MISSING: i32 = 3;
        let output = after_setup(setup, &format!("command -v apptainer || exit {MISSING}"), Path::new("/")).await?;
        match output.status.code() {
            Some(0) => {
                working_setups.push(setup.to_vec());
                Ok(())
            }
            Some(MISSING) => Err(Error::misuse(
                format!("there is no apptainer on the PATH of {}", scheduler::host_name()),
                "add `setup: [module load apptainer]` to the `slurm` section, or use `runtime: none`",
            )),
            _ => Err(Error::misuse(last_lines(&output.stderr).join("; "), "try the line on the login node")),
        }
    }

    pub(super) async fn convert(&self, base: &BundleBase, setup: &[String]) -> Result<(), Error> {
        let place = self.root.bases().join(&base.digest);
        if place.exists() {
            return Ok(());
        }
        let _turn = self.converting.lock().await;
        // Where locks work, this spares a second caller the same work.
        let lock_path = self.root.drafts().join(format!("{}.lock", base.digest));
        let _lock = blocking(move || Ok(File::create(lock_path).inspect(|file| _ = file.lock()).ok())).await?;
        if place.exists() {
            return Ok(());
        }
        let draft = self.root.new_draft()?;
        self.write_layout(base, &draft.0.join("image")).map_err(io_error("write to", &draft.0))?;
        // The login node's /tmp may be small. But Apptainer's shell would read the quotes in the root's path.
        let place_to_build = if script::is_plain(&draft.0.to_string_lossy()) { "$PWD" } else { "${TMPDIR:-/tmp}" };
        let build = format!(
            r#"work=$(mktemp -d -p "{place_to_build}") && export APPTAINER_TMPDIR=$work && trap 'rm -rf "$work"' EXIT &&
            apptainer --silent build --disable-cache --fix-perms --sandbox "$work/base" oci:image && mv "$work/base" ."#
        );
        let output = after_setup(setup, &build, &draft.0).await?;
        if !output.status.success() {
            return Err(Error::new(
                format!("Apptainer cannot convert the base: {}", last_lines(&output.stderr).join("; ")),
                "check your quota of space and of files under `slurm.root`",
            ));
        }
        blocking(move || publish(&draft.0.join("base"), &place).map(drop)).await
    }

    /// Without the base's own configuration: each rank is given its image's variables as it starts.
    fn write_layout(&self, base: &BundleBase, folder: &Path) -> io::Result<()> {
        let blobs = folder.join("blobs/sha256");
        fs::create_dir_all(&blobs)?;
        let descriptor = |kind: &str, digest: &str, size: u64| {
            let media_type = format!("application/vnd.oci.image.{kind}");
            json!({"mediaType": media_type, "digest": format!("sha256:{digest}"), "size": size})
        };
        let write_blob = |kind: &str, bytes: &[u8]| -> io::Result<Value> {
            let digest = hex::encode(Sha256::digest(bytes));
            fs::write(blobs.join(&digest), bytes)?;
            Ok(descriptor(kind, &digest, bytes.len() as u64))
        };
        let write_document = |kind: &str, document: Value| write_blob(kind, document.to_string().as_bytes());
        let mut layers = Vec::new();
        for digest in &base.layers {
            let (layer, link) = (self.root.layers().join(digest), blobs.join(digest));
            if !link.exists() {
                symlink(&layer, link)?;
            }
            layers.push(descriptor(layer_kind(&layer)?, digest, layer.metadata()?.len()));
        }
        let mut diff_ids: Vec<Value> = base.diff_ids.iter().map(|digest| format!("sha256:{digest}").into()).collect();
        // Apptainer refuses `scratch`, and takes an empty archive.
        if layers.is_empty() {
            layers.push(write_blob("layer.v1.tar", &[0; 1024])?);
            diff_ids.push(layers[0]["digest"].clone());
        }
        let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
        let config = json!({"architecture": base.architecture, "os": "linux", "config": {}, "rootfs": rootfs});
        let config = write_document("config.v1+json", config)?;
        let manifest =
            write_document("manifest.v1+json", json!({"schemaVersion": 2, "config": config, "layers": layers}))?;
        fs::write(folder.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)?;
        fs::write(folder.join("index.json"), json!({"schemaVersion": 2, "manifests": [manifest]}).to_string())
    }
}

fn layer_kind(layer: &Path) -> io::Result<&'static str> {
    let mut magic = [0; 2];
    io::Read::read_exact(&mut File::open(layer)?, &mut magic)?;
    Ok(match magic {
        [0x1f, 0x8b] => "layer.v1.tar+gzip",
        [0x28, 0xb5] => "layer.v1.tar+zstd",
        _ => "layer.v1.tar",
    })
}
