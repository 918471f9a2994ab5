//! `runtime: none`: a rank is a process with the job's variables, in a copy of its workspaces.

use std::fs;
use std::process::Command;

use podwright_spec::Framework;

use super::{Prepared, Setting};
use crate::backends::local::below;
use crate::backends::machine::{Task, link_contents};
use crate::backends::slurm::entrance::Entrance;
use crate::backends::slurm::root::io_error;
use crate::backends::slurm::scheduler::is_slurms_own;
use crate::dev::commands::FOLDER_VARIABLE;
use crate::error::Error;
use crate::framework::mpi;
use crate::values::VALUES_VARIABLE;

pub(super) fn prepare(Setting { root, run, id, bundle, process, scratch }: Setting) -> Result<Prepared, Error> {
    let shape = run.gang().shape(id.rank);
    let files = scratch.join("root");
    root.unpack_layers(&bundle.own_layers, &files)?;
    let values = scratch.join("values");
    fs::write(&values, "").map_err(io_error("write", &values))?;
    let mut task = Task {
        command: process.command.unwrap_or_default(),
        env: process.env,
        working_dir: below(&files, shape.settings.working_dir.as_deref().unwrap_or_default()),
        ..Task::default()
    };
    fs::create_dir_all(&task.working_dir).map_err(io_error("create", &task.working_dir))?;
    task.env.entry(VALUES_VARIABLE.to_owned()).or_insert(values.display().to_string());
    if run.gang().policy.framework == Framework::Mpi {
        task.env.insert(mpi::HOME_VARIABLE.to_owned(), scratch.join("ssh").display().to_string());
    }
    if let Some(dev) = &run.gang().dev {
        task.command = dev.agent_command(run.gang().ranks[id.rank].shape, &files.display().to_string(), &[]);
        task.env.insert(FOLDER_VARIABLE.to_owned(), scratch.join("agent").display().to_string());
    }
    if let Some(described) = shape.payload.files() {
        for (name, folders) in &described.search_paths {
            task.search_paths.insert(name.clone(), folders.iter().map(|path| below(&files, path)).collect());
        }
        for packages in &described.packages {
            let target = below(&files, &packages.path);
            fs::create_dir_all(&target).map_err(io_error("create", &target))?;
            let shared = root.packages_of(&bundle).map(|folder| below(&folder.join("upper"), &packages.path));
            if let Some(shared) = shared.filter(|folder| folder.exists()) {
                link_contents(&shared, &target).map_err(io_error("link", &shared))?;
            }
        }
    }
    let (program, arguments) =
        task.command.split_first().ok_or_else(|| Error::new("it has no command", "give it one"))?;
    let mut command = Command::new(program);
    // To Lightning and JAX, a step's variables would say that this is the only task.
    let inherited = std::env::vars_os().filter(|(name, _)| !is_slurms_own(name)).collect();
    task.set_environment(command.args(arguments), inherited, scratch);
    Ok(Prepared { entrance: Entrance::beside(&command), command, values })
}
