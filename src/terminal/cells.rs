//! Cells among stages: many that fare alike are shown as one.

use std::collections::{BTreeSet, HashMap};

use podwright_engine::{Outcome, Report};
use podwright_spec::declared_name;

use super::phrases::outcome_word;
use crate::summary::StageSummary;

/// More cells of one job than this, with one outcome, are shown as one.
const MOST_LISTED: usize = 4;

/// The cell that a stage launches, if it launches one.
pub(crate) fn cell_of_stage(id: &str) -> Option<&str> {
    id.strip_prefix("launch:").filter(|name| name.ends_with(']'))
}

/// Divides stages into those that are shown as one, by their positions and in their order.
fn groups<'a>(stages: impl Iterator<Item = (&'a str, Outcome)>) -> Vec<Vec<usize>> {
    let mut groups = Vec::new();
    let mut alike: HashMap<(&str, &str), Vec<usize>> = HashMap::new();
    for (position, (id, outcome)) in stages.enumerate() {
        match cell_of_stage(id) {
            Some(cell) => alike.entry((declared_name(cell), outcome_word(outcome, false))).or_default().push(position),
            None => groups.push(vec![position]),
        }
    }
    for cells in alike.into_values() {
        if cells.len() > MOST_LISTED {
            groups.push(cells);
        } else {
            groups.extend(cells.into_iter().map(|position| vec![position]));
        }
    }
    groups.sort();
    groups
}

fn group_id(first_id: &str, count: usize) -> String {
    if count == 1 { first_id.to_owned() } else { format!("{} ({count} cells)", declared_name(first_id)) }
}

pub(crate) fn fold_stages(stages: &[StageSummary]) -> Vec<StageSummary> {
    let mut folded = Vec::new();
    for group in groups(stages.iter().map(|stage| (stage.id.as_str(), stage.result))) {
        let members = || group.iter().map(|&position| &stages[position]);
        let first = &stages[group[0]];
        let is_one_reason = members().all(|stage| stage.reason == first.reason);
        folded.push(StageSummary {
            id: group_id(&first.id, group.len()),
            kind: first.kind,
            result: first.result,
            reason: if is_one_reason { first.reason.clone() } else { format!("for the first: {}", first.reason) },
            seconds: members().map(|stage| stage.seconds).fold(0.0, f64::max),
        });
    }
    folded
}

pub(crate) fn fold_graph(stages: &[Report]) -> Vec<Report> {
    let groups = groups(stages.iter().map(|stage| (stage.id.as_str(), stage.outcome)));
    let mut new_positions = vec![0; stages.len()];
    for (new, group) in groups.iter().enumerate() {
        for &old in group {
            new_positions[old] = new;
        }
    }
    let mut folded = Vec::new();
    for group in &groups {
        let after: BTreeSet<usize> =
            group.iter().flat_map(|&old| &stages[old].after).map(|&old| new_positions[old]).collect();
        let first = &stages[group[0]];
        folded.push(Report { id: group_id(&first.id, group.len()), after: Vec::from_iter(after), ..first.clone() });
    }
    folded
}
