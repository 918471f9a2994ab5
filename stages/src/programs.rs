//! Finds the Podwright to run on a Linux machine, which may differ from this one.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use podwright_engine::{At, Failure};
use podwright_oci::{Executable, Platform};

use crate::request::Request;

const FOLDER_VARIABLE: &str = "PODWRIGHT_PROGRAMS";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const VERSION_SECTION: &str = ".podwright.version";

/// A program for another system cannot be asked for its version, so each Linux program has it in a section.
#[cfg(target_os = "linux")]
#[allow(unsafe_code, reason = "the name is not that of a section which the loader acts on")]
#[unsafe(link_section = ".podwright.version")]
#[used]
static VERSION_BYTES: [u8; VERSION.len()] = *VERSION.as_bytes().first_chunk().unwrap();

/// Where to look, without a request.
pub struct ProgramSearch {
    executable: PathBuf,
    folder: Option<String>,
}

impl ProgramSearch {
    pub fn new(executable: PathBuf, environment: &BTreeMap<String, String>) -> Self {
        Self { executable, folder: environment.get(FOLDER_VARIABLE).filter(|folder| !folder.is_empty()).cloned() }
    }

    fn of(request: &Request) -> Self {
        Self::new(request.program.clone(), &request.environment)
    }

    pub fn find(&self, architecture: &str) -> Result<PathBuf, Failure> {
        find(self, architecture)
    }
}

/// As `look_for_program`, for a caller that cannot do without one.
pub(crate) fn find_program(request: &Request, architecture: &str) -> Result<PathBuf, Failure> {
    find(&ProgramSearch::of(request), architecture)
}

fn find(search: &ProgramSearch, architecture: &str) -> Result<PathBuf, Failure> {
    if let Some(program) = look_for(search, architecture)? {
        return Ok(program);
    }
    let name = file_name(architecture);
    let folders: Vec<String> = folders(search)?.iter().map(|folder| folder.display().to_string()).collect();
    Err(Failure::misuse(
        format!(
            "this needs Podwright itself on linux/{architecture}, and there is no {name} in {}",
            folders.join(" or ")
        ),
        format!("install Podwright's wheel or archive, which carry that file, or name its folder in {FOLDER_VARIABLE}"),
    ))
}

/// A static program in `$PODWRIGHT_PROGRAMS` or beside the executable, or else the executable itself where it fits.
/// A file that has the name and does not fit is an error, not a reason to look further.
pub(crate) fn look_for_program(request: &Request, architecture: &str) -> Result<Option<PathBuf>, Failure> {
    look_for(&ProgramSearch::of(request), architecture)
}

fn look_for(search: &ProgramSearch, architecture: &str) -> Result<Option<PathBuf>, Failure> {
    for folder in folders(search)? {
        let path = folder.join(file_name(architecture));
        if path.exists() || path.is_symlink() {
            check_program(&path, architecture)?;
            return Ok(Some(path));
        }
    }
    if cfg!(target_os = "linux") && Platform::of_this_machine().architecture == architecture {
        return executable(search).map(Some);
    }
    Ok(None)
}

fn file_name(architecture: &str) -> String {
    format!("podwright-linux-{architecture}")
}

/// An installer may put only a link to the executable on the PATH.
fn executable(search: &ProgramSearch) -> Result<PathBuf, Failure> {
    search.executable.canonicalize().at("find", &search.executable)
}

fn folders(search: &ProgramSearch) -> Result<Vec<PathBuf>, Failure> {
    let mut folders = Vec::new();
    if let Some(folder) = &search.folder {
        if !Path::new(folder).is_dir() {
            return Err(Failure::misuse(
                format!("{FOLDER_VARIABLE} is {folder:?}, which is not a folder"),
                "name the folder that holds podwright-linux-amd64 and podwright-linux-arm64, or unset it",
            ));
        }
        folders.push(folder.into());
    }
    folders.extend(executable(search)?.parent().map(Path::to_owned));
    Ok(folders)
}

fn check_program(path: &Path, architecture: &str) -> Result<(), Failure> {
    let unfit = |fault: String| {
        let hint = format!("replace it with the file from the wheel or archive of Podwright {VERSION}, or remove it");
        Failure::misuse(format!("{} {fault}", path.display()), hint)
    };
    let open = || File::open(path).map_err(|error| unfit(format!("cannot be read: {error}")));

    let Some(found) = Executable::read(open()?) else {
        return Err(unfit("is not a Linux program".to_owned()));
    };
    if found.architecture != architecture {
        return Err(unfit(format!("is a program for {}, not for linux/{architecture}", found.architecture)));
    }
    let Some(version) = Executable::section(open()?, VERSION_SECTION) else {
        return Err(unfit(
            "states no version of Podwright: it is an older one, another program, or cut short".to_owned(),
        ));
    };
    let version = String::from_utf8_lossy(&version);
    if version != VERSION {
        return Err(unfit(format!("is Podwright {}, and this is {VERSION}", version.escape_debug())));
    }
    if let Some(loader) = found.loader {
        return Err(unfit(format!("is not a static program: it needs {loader}")));
    }
    Ok(())
}
