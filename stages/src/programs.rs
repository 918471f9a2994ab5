//! Finds the Podwright to run on a Linux machine, which may differ from this one.

use std::fs::File;
use std::path::{Path, PathBuf};

use podwright_engine::{At, Failure};
use podwright_oci::{Executable, Platform};

use crate::request::Request;

/// A static program in `$PODWRIGHT_PROGRAMS` or beside the executable, or else the executable itself where it fits.
pub(crate) fn find_program(request: &Request, architecture: &str) -> Result<PathBuf, Failure> {
    let name = format!("podwright-linux-{architecture}");
    // An installer may put only a link to the executable on the PATH.
    let executable = request.program.canonicalize().at("find", &request.program)?;
    let folders = request.variable("PODWRIGHT_PROGRAMS").map(Path::new).into_iter().chain(executable.parent());
    if let Some(path) = folders.map(|folder| folder.join(&name)).find(|path| path.exists()) {
        let found = Executable::read(File::open(&path).at("read", &path)?);
        if found.is_none_or(|found| found.architecture != architecture || found.loader.is_some()) {
            let message = format!("{} is not a static Linux program for {architecture}", path.display());
            return Err(Failure::misuse(message, "replace it with the one from this release's archive, or remove it"));
        }
        return Ok(path);
    }
    if cfg!(target_os = "linux") && Platform::of_this_machine().architecture == architecture {
        return Ok(executable);
    }
    Err(Failure::misuse(
        format!("this needs Podwright itself on linux/{architecture}, and there is no {name}"),
        "put that file of this release's archive beside the `podwright` program, or name its folder in PODWRIGHT_PROGRAMS",
    ))
}
