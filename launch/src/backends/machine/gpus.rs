//! Hands out this machine's GPUs. Two ranks get the same one only if no other is free.

use std::collections::HashSet;
use std::path::Path;

use podwright_spec::{GPU, parse_quantity};

use super::allocation::Allocation;
use super::disk::children;
use super::state::StateFolder;
use crate::backend::RunFilter;
use crate::error::Error;
use crate::record::Run;

const MOST_GPUS: usize = 1024;

/// For each rank, its devices. Empty if the job asks for none. `visible` is the caller's `CUDA_VISIBLE_DEVICES`.
pub(super) fn assign(state: &StateFolder, run: &Run, visible: Option<&str>) -> Result<Vec<Vec<String>>, Error> {
    let mut counts = Vec::new();
    for rank in 0..run.gang().ranks.len() {
        let quantity = run.gang().shape(rank).settings.resources.get(GPU);
        counts.push(quantity.and_then(|count| parse_quantity(count)).unwrap_or(0.0) as usize);
    }
    let wanted = counts.iter().copied().fold(0, usize::saturating_add);
    if wanted == 0 {
        return Ok(Vec::new());
    }
    let devices = usable_devices(visible);
    if wanted > devices.len() {
        return Err(Error::misuse(
            format!("job {} asks for {wanted} GPUs, and {} can be used on this machine", run.plan.job, devices.len()),
            "ask for fewer, for example through a param; or check CUDA_VISIBLE_DEVICES",
        ));
    }
    Ok(distribute(devices, &used_by_other_runs(state, run), &counts))
}

fn usable_devices(visible: Option<&str>) -> Vec<String> {
    if let Some(list) = visible {
        return list.split(',').map(str::trim).filter(|id| !id.is_empty() && *id != "-1").map(str::to_owned).collect();
    }
    let is_gpu = |name: &str| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
    let found = children(Path::new("/dev")).iter().filter(|device| is_gpu(&device.name)).count();
    // Where none can be seen, the program is left to say whether it can do without.
    let count = if found == 0 { MOST_GPUS } else { found };
    (0..count).map(|number| number.to_string()).collect()
}

fn used_by_other_runs(state: &StateFolder, run: &Run) -> HashSet<String> {
    let mut used = HashSet::new();
    for other in state.records(RunFilter::default()) {
        // A run keeps its first attempt's GPUs.
        if !other.status.is_finished()
            && other.run.name != run.name
            && let Some(allocation) = Allocation::load(state, &other.run, 1)
        {
            used.extend(allocation.gpus.into_iter().flatten());
        }
    }
    used
}

fn distribute(mut devices: Vec<String>, used: &HashSet<String>, counts: &[usize]) -> Vec<Vec<String>> {
    devices.sort_by_key(|device| used.contains(device));
    counts.iter().map(|count| devices.drain(..count).collect()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn free_devices_are_handed_out_before_those_in_use() {
        let used = HashSet::from(["4".to_owned(), "6".to_owned()]);
        let assigned = distribute(usable_devices(Some("4, 5,6,7,")), &used, &[2, 0, 1]);
        assert_eq!(assigned, [vec!["5", "7"], vec![], vec!["4"]]);
        assert!(usable_devices(Some("-1")).is_empty());
    }
}
