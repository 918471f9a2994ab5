//! What the `${{ jobs.NAME.… }}` expressions yield. A run for which one has no answer is refused before it is stored.

use std::collections::{BTreeMap, BTreeSet};

use podwright_spec::{Template, Variable, suggest};
use serde_json::{Value, json};

use crate::error::Error;
use crate::needed::entries_of_job;
use crate::record::Run;

fn variables(run: &Run) -> impl Iterator<Item = &Variable> {
    run.gang().shapes.iter().flat_map(|shape| shape.settings.templates()).flat_map(Template::variables)
}

/// The name of the output folder of the job, or of its one cell that the run needs.
pub(crate) fn output<'a>(run: &'a Run, job: &'a str) -> Option<&'a str> {
    entries_of_job(&run.inputs, job).next().map(|(_, folder)| folder.as_str())
}

pub(crate) fn value<'a>(run: &'a Run, job: &'a str, name: &str) -> Option<&'a str> {
    entries_of_job(&run.upstream, job).next()?.1.values.get(name).map(String::as_str)
}

pub(super) fn cells_file_name(job: &str) -> String {
    format!("cells-{job}.json")
}

pub(crate) fn is_cells_file(name: &str) -> bool {
    name.starts_with("cells-")
}

/// The text of each `${{ jobs.NAME.cells }}`, by file name. `storage` is the folder that holds output folders.
pub(super) fn cells_files(run: &Run, storage: Option<&str>) -> BTreeMap<String, String> {
    let mut jobs = BTreeSet::new();
    for variable in variables(run) {
        if let Variable::JobCells(job) = variable {
            jobs.insert(job);
        }
    }
    let mut files = BTreeMap::new();
    for job in jobs {
        let mut cells = Vec::new();
        for (name, folder) in entries_of_job(&run.inputs, job) {
            let upstream = run.upstream.get(name).cloned().unwrap_or_default();
            cells.push(json!({
                "name": name,
                "run": Some(upstream.name).filter(|name| !name.is_empty()),
                "matrix": upstream.matrix,
                "values": upstream.values,
                "output": storage.map(|storage| format!("{storage}/{folder}")),
            }));
        }
        files.insert(cells_file_name(job), format!("{}\n", Value::from(cells)));
    }
    files
}

pub(crate) fn check_upstream(run: &Run) -> Result<(), Error> {
    let reader = &run.plan.job;
    for variable in variables(run) {
        let Some(job) = variable.job() else { continue };
        let found: Vec<&String> = entries_of_job(&run.inputs, job).map(|(name, _)| name).collect();
        // The workflow was checked for both faults, but a run that stands in may have had other needs.
        if found.is_empty() || (found.len() > 1 && !matches!(variable, Variable::JobCells(_))) {
            let message = format!(
                "job {reader} reads from one run of job {job}, but the run that stands in was launched after {} of them",
                found.len()
            );
            return Err(Error::misuse(
                message,
                "give --from a run that was launched with the `needs` that its job has now",
            ));
        }
        if let Variable::JobValue { name, .. } = variable
            && value(run, job, name).is_none()
        {
            let writer = found[0];
            let written = run.upstream.get(writer).map(|upstream| &upstream.values).filter(|values| !values.is_empty());
            let hint = match written {
                Some(values) => suggest(name, values.keys().map(String::as_str)),
                None => format!("have its rank 0 write a line `{name}=VALUE` to the file $PODWRIGHT_VALUES"),
            };
            return Err(Error::new(
                format!("job {reader} reads the value `{name}`, which job {writer} did not write"),
                hint,
            ));
        }
    }
    Ok(())
}
