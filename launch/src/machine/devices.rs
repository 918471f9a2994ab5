//! Hands out this machine's GPUs, so that no two ranks get the same one while there is another.

use std::collections::HashSet;
use std::path::Path;

use podwright_spec::{GPU, parse_quantity};

use super::disk::children;
use super::{Machine, process};
use crate::backend::Filter;
use crate::error::Error;
use crate::record::Run;

const MOST_GPUS: usize = 1024;

/// For each rank, its devices. Empty if the job asks for none.
pub(super) fn assign(machine: &Machine, run: &Run) -> Result<Vec<Vec<String>>, Error> {
    let gang = &run.gang;
    let count = |rank| {
        gang.shape(rank).settings.resources.get(GPU).and_then(|count| parse_quantity(count)).unwrap_or(0.0) as usize
    };
    let wanted = (0..gang.ranks.len()).map(count).fold(0, usize::saturating_add);
    if wanted == 0 {
        return Ok(Vec::new());
    }
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
    let mut devices: Vec<String> =
        match (&machine.visible_gpus, children(Path::new("/dev")).filter(|(name, _)| is_gpu(name)).count()) {
            (Some(list), _) => {
                list.split(',').map(str::trim).filter(|id| !id.is_empty() && *id != "-1").map(str::to_owned).collect()
            }
            // Where none can be seen, the program is left to say whether it can do without.
            (None, found) => (0..if found == 0 { MOST_GPUS } else { found }).map(|number| number.to_string()).collect(),
        };
    if wanted > devices.len() {
        let message =
            format!("job {} asks for {wanted} GPUs, and {} can be used on this machine", run.job, devices.len());
        return Err(Error::misuse(
            message,
            "ask for fewer, for example through a param; or check CUDA_VISIBLE_DEVICES",
        ));
    }
    let others = machine
        .records(Filter::default())
        .into_iter()
        .filter(|other| !other.status.is_finished() && other.run.name != run.name);
    let taken: HashSet<String> = others
        .filter_map(|other| process::load_plan(machine, &other.run, other.status.attempt))
        .flat_map(|plan| plan.gpus)
        .flatten()
        .collect();
    devices.sort_by_key(|device| taken.contains(device));
    let mut devices = devices.into_iter();
    Ok((0..gang.ranks.len()).map(|rank| devices.by_ref().take(count(rank)).collect()).collect())
}
