//! One combination of a swept job's matrix, and its name.
//!
//! A cell's name has its keys in alphabetical order, so the order in the file decides nothing but what starts first.

use std::collections::BTreeMap;

/// Each value is the text that was typed.
pub type Matrix = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq)]
pub struct Cell {
    pub matrix: Matrix,
    /// How many of the job's cells may run at once.
    pub max_parallel: Option<u32>,
}

impl Cell {
    /// As `train[lr=0.1,seed=1]`. Cells that differ have different names.
    pub fn name(&self, job: &str) -> String {
        let mut pairs = Vec::new();
        for (key, value) in &self.matrix {
            let is_ambiguous = value.starts_with('"') || value.contains(|c: char| c == ',' || c.is_control());
            pairs.push(if is_ambiguous { format!("{key}={value:?}") } else { format!("{key}={value}") });
        }
        format!("{job}[{}]", pairs.join(","))
    }
}

/// The name under `jobs`, of a job or of one of its cells: `train` for `train[lr=0.1]`.
pub fn declared_name(name: &str) -> &str {
    name.split_once('[').map_or(name, |(job, _)| job)
}

/// Whether what a user typed names this job or cell. A swept job's name names each of its cells, and a cell's keys may
/// be typed in any order.
pub fn names_job(typed: &str, name: &str) -> bool {
    if typed == name || typed == declared_name(name) {
        return true;
    }
    declared_name(typed) == declared_name(name)
        && sorted_pairs(typed).is_some_and(|pairs| Some(pairs) == sorted_pairs(name))
}

/// `None` unless the name is a cell's, with no value in quotes.
fn sorted_pairs(name: &str) -> Option<Vec<&str>> {
    let pairs = name.split_once('[')?.1.strip_suffix(']').filter(|pairs| !pairs.contains('"'))?;
    let mut pairs: Vec<&str> = pairs.split(',').map(str::trim_start).collect();
    pairs.sort_unstable();
    Some(pairs)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::values::tests::seeded;

    fn name(matrix: &Matrix) -> String {
        Cell { matrix: matrix.clone(), max_parallel: None }.name("train")
    }

    #[test]
    fn a_cell_is_named_by_its_job_or_by_its_keys_in_any_order() {
        let cell = "train[lr=0.1,seed=1]";
        for typed in [cell, "train", "train[seed=1,lr=0.1]", "train[lr=0.1, seed=1]"] {
            assert!(names_job(typed, cell), "{typed}");
        }
        for typed in ["trai", "train[lr=0.1]", "train[lr=0.10,seed=1]", "eval[lr=0.1,seed=1]", "train["] {
            assert!(!names_job(typed, cell), "{typed}");
        }
        assert!(!names_job("train[]", "train"));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn different_cells_have_different_names(
            one in prop::collection::btree_map("[ab]", "(,b=|\"|1|\\\\|\\]){0,3}", 1..3),
            other in prop::collection::btree_map("[ab]", "(,b=|\"|1|\\\\|\\]){0,3}", 1..3),
        ) {
            prop_assert_eq!(name(&one) == name(&other), one == other);
        }
    }
}
