//! The values of `passEnv`, in a file that only the user can read.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::backends::slurm::files::{read_file, replace_file};
use crate::backends::slurm::root::{decode, encode};
use crate::error::Error;

#[derive(Serialize, Deserialize)]
struct StoredVariables {
    values: BTreeMap<String, String>,
}

pub(super) fn write_variables(path: &Path, values: BTreeMap<String, String>) -> Result<(), Error> {
    replace_file(path, &encode(&StoredVariables { values }))
}

/// Empty if there is no such file.
pub(super) fn read_variables(path: &Path) -> Result<BTreeMap<String, String>, Error> {
    let Some(bytes) = read_file(path)? else { return Ok(BTreeMap::new()) };
    // The parser's message could quote a value.
    let damaged = |_| Error::new(format!("{} cannot be read", path.display()), "launch the job again");
    Ok(decode::<StoredVariables>(path, &bytes).map_err(damaged)?.values)
}
