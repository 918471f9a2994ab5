//! A rank in Apptainer. Its files are its image's: the base, the packages and large layers that ranks share, and on top
//! a writable overlay of its own with the rest. It has the node's network, devices and user.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use podwright_spec::{Framework, GPU, Settings};

use super::{Prepared, Setting, Volume};
use crate::backends::local::below;
use crate::backends::slurm::components::AMD_GPU;
use crate::backends::slurm::entrance::Entrance;
use crate::backends::slurm::ledger::SHARED_FOLDER;
use crate::backends::slurm::root::io_error;
use crate::bundle::Bundle;
use crate::dev::commands::{FOLDER_MOUNT, FOLDER_VARIABLE};
use crate::error::Error;
use crate::framework::{SHARED_MOUNT, STORAGE_MOUNT, mpi};
use crate::values::{VALUES_MOUNT, VALUES_VARIABLE};

/// Apptainer sets variables with a shell of its own, and after a name that this refuses it sets none at all.
pub(crate) fn is_passed_by_apptainer(name: &str) -> bool {
    let is_identifier =
        name.starts_with(|c: char| !c.is_ascii_digit()) && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_identifier && !["UID", "EUID", "GID"].contains(&name)
}

struct Container<'a> {
    command: Command,
    scratch: &'a Path,
    base: PathBuf,
    /// The top layer of its files.
    own_files: PathBuf,
    links: usize,
}

pub(super) fn prepare(Setting { root, run, id, bundle, mut process, scratch }: Setting) -> Result<Prepared, Error> {
    let settings = &run.gang().shape(id.rank).settings;
    let base = root.base_of(&bundle).ok_or_else(|| Error::new("it has no base", "launch the job again"))?;
    let overlay = scratch.join("overlay");
    let own_files = overlay.join("upper");
    let mut stacked = root.layers_to_stack(&bundle);
    stacked.retain(|digest| root.unpacked().join(digest).exists());
    let others: Vec<String> = bundle.own_layers.iter().filter(|digest| !stacked.contains(digest)).cloned().collect();
    root.unpack_layers(&others, &own_files)?;
    let mut container = Container { command: Command::new("apptainer"), scratch, base, own_files, links: 0 };
    // The user's home would bring `pip install --user` packages with it.
    container.command.args(["--silent", "exec", "--userns", "--cleanenv", "--no-eval", "--no-mount=home,tmp,cwd"]);
    for folder in root.packages_of(&bundle).into_iter().chain(stacked.iter().map(|digest| root.unpacked().join(digest)))
    {
        let link = container.link_to(&folder)?;
        container.command.arg(format!("--overlay={link}:ro"));
    }
    container.command.arg(format!("--overlay={}", overlay.display()));
    container.mount(&root.attempt_folder(&run.name, id.attempt).join(SHARED_FOLDER), SHARED_MOUNT.as_ref(), true)?;
    container.mount(&root.outputs(), STORAGE_MOUNT.as_ref(), false)?;
    for volume in settings.volumes.iter().filter_map(Volume::of) {
        container.add_volume(&volume)?;
    }
    if settings.resources.contains_key(AMD_GPU) {
        container.command.arg("--rocm");
    } else if settings.resources.contains_key(GPU)
        || process.env.get("CUDA_VISIBLE_DEVICES").is_some_and(|it| !it.is_empty())
    {
        container.command.arg("--nv");
    }

    let working_dir = settings.working_dir.as_deref().or(bundle.working_dir.as_deref()).unwrap_or("/");
    container.command.arg(format!("--pwd={working_dir}"));
    for folder in [working_dir, "/tmp", "/podwright"] {
        container.add_folder(folder.as_ref())?;
    }
    let values = below(&container.own_files, VALUES_MOUNT);
    fs::write(&values, "").map_err(io_error("write", &values))?;
    process.env.entry(VALUES_VARIABLE.to_owned()).or_insert(VALUES_MOUNT.to_owned());

    if run.gang().policy.framework == Framework::Mpi {
        process.env.insert(mpi::HOME_VARIABLE.to_owned(), "/podwright/ssh".to_owned());
    }

    let mut words = command_in_image(settings, &bundle, process.command);
    if let Some(dev) = &run.gang().dev {
        container.add_folder(FOLDER_MOUNT.as_ref())?;
        process.env.insert(FOLDER_VARIABLE.to_owned(), FOLDER_MOUNT.to_owned());
        words = dev.agent_command(run.gang().ranks[id.rank].shape, "/", &[]);
    }
    if words.is_empty() {
        return Err(Error::new("neither its role nor its image has a command", "give the role a `command`"));
    }
    let mut env = bundle.env;
    env.extend(process.env);
    let entrance = entrance(env.clone(), working_dir);
    container.set_environment(env)?;
    let base = container.link_to(&container.base.clone())?;
    container.command.arg(base).args(words);
    Ok(Prepared { command: container.command, values, entrance })
}

/// With what Apptainer adds to the rank's variables, where a program depends on that.
fn entrance(mut env: BTreeMap<String, String>, working_dir: &str) -> Entrance {
    const DRIVER_LIBRARIES: &str = "/.singularity.d/libs";
    const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
    env.retain(|name, value| is_passed_by_apptainer(name) && (name != "HOME" || value.starts_with('/')));
    let libraries = env.entry("LD_LIBRARY_PATH".to_owned()).or_default();
    if !libraries.is_empty() {
        libraries.push(':');
    }
    libraries.push_str(DRIVER_LIBRARIES);
    env.entry("PATH".to_owned()).or_insert(DEFAULT_PATH.to_owned());
    if let Some(home) = std::env::home_dir() {
        env.entry("HOME".to_owned()).or_insert(home.display().to_string());
    }
    let variables = env.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    Entrance { variables, working_dir: working_dir.into(), is_container: true }
}

/// By the rules of a pod.
fn command_in_image(settings: &Settings, bundle: &Bundle, command: Option<Vec<String>>) -> Vec<String> {
    match command {
        Some(words) if settings.keeps_entrypoint => [bundle.entrypoint.clone(), words].concat(),
        Some(words) => words,
        None => bundle.command.clone(),
    }
}

impl Container<'_> {
    /// A plain name for a path, since Apptainer splits its options at commas and colons, and its shell reads quotes.
    fn link_to(&mut self, path: &Path) -> Result<String, Error> {
        self.links += 1;
        let link = self.scratch.join(format!("link-{}", self.links));
        symlink(path, &link).map_err(io_error("create", &link))?;
        Ok(link.display().to_string())
    }

    fn mount(&mut self, source: &Path, target: &Path, is_read_only: bool) -> Result<(), Error> {
        let (source, target) = (self.link_to(source)?, target.to_string_lossy().replace('"', "\"\""));
        let mode = if is_read_only { ",ro" } else { "" };
        self.command.arg(format!("--mount=type=bind,source={source},\"destination={target}\"{mode}"));
        Ok(())
    }

    fn add_volume(&mut self, volume: &Volume) -> Result<(), Error> {
        let source = match &volume.source {
            Some(source) => source.clone(),
            // The node's own is there already, and ranks on one node meet in it.
            None if volume.is_in_place() => return Ok(()),
            None => self.scratch.join(format!("empty-{}", self.links)),
        };
        if volume.creates_source || volume.source.is_none() {
            fs::create_dir_all(&source).map_err(io_error("create", &source))?;
        }
        if let Err(error) = source.metadata() {
            return Err(Error::new(
                format!("cannot mount {}: {error}", source.display()),
                "check the role's `volumes`",
            ));
        }
        self.mount(&source, &volume.target, volume.is_read_only)
    }

    /// A folder in the overlay would hide a link of the base's, and what that leads to is there already.
    fn add_folder(&self, path: &Path) -> Result<(), Error> {
        let inside = |root: &Path, path: &Path| below(root, &path.to_string_lossy());
        if path.ancestors().any(|folder| inside(&self.base, folder).is_symlink()) {
            return Ok(());
        }
        let folder = inside(&self.own_files, path);
        fs::create_dir_all(&folder).map_err(io_error("create", &folder))
    }

    /// Through variables, so that no value is on a command line.
    fn set_environment(&mut self, mut env: BTreeMap<String, String>) -> Result<(), Error> {
        for (name, _) in std::env::vars_os() {
            if ["APPTAINERENV_", "SINGULARITYENV_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                self.command.env_remove(name);
            }
        }
        // Apptainer takes this one only as an option. The folder is the rank's own, as all others are.
        let own_home = std::env::home_dir().map(|home| home.display().to_string());
        if let Some(home) = env.remove("HOME").filter(|home| home.starts_with('/')) {
            self.add_folder(home.as_ref())?;
            self.command.arg(format!("--home={home}"));
        } else if let Some(home) = own_home {
            self.add_folder(home.as_ref())?;
        }
        for (name, value) in env.into_iter().filter(|(name, _)| is_passed_by_apptainer(name)) {
            self.command.env(format!("APPTAINERENV_{name}"), value);
        }
        Ok(())
    }
}
