//! Turns each `needs` of a swept job into the cells that are needed: those that agree on the keys that both jobs have.

use std::collections::HashMap;

use super::order::DeclaredJob;
use super::reader::Reader;
use crate::cell::Matrix;
use crate::limits;

/// The cells of a swept job.
#[derive(Default)]
struct Sweep {
    names: Vec<String>,
    matrices: Vec<Matrix>,
    /// For each set of shared keys, the positions of the cells that have each set of values.
    indexes: HashMap<Vec<String>, HashMap<Vec<String>, Vec<usize>>>,
}

impl Sweep {
    /// The part of a matrix whose keys this job has too.
    fn shared_with(&self, matrix: &Matrix) -> Matrix {
        let mut shared = matrix.clone();
        shared.retain(|key, _| self.matrices[0].contains_key(key));
        shared
    }

    fn cells_that_agree(&mut self, shared: &Matrix) -> Vec<String> {
        let index = self.indexes.entry(shared.keys().cloned().collect()).or_insert_with(|| {
            let mut index: HashMap<Vec<String>, Vec<usize>> = HashMap::new();
            for (position, matrix) in self.matrices.iter().enumerate() {
                index.entry(shared.keys().map(|key| matrix[key].clone()).collect()).or_default().push(position);
            }
            index
        });
        let values: Vec<String> = shared.values().cloned().collect();
        let positions = index.get(&values).map_or(&[][..], Vec::as_slice);
        let mut names: Vec<String> = positions.iter().map(|&position| self.names[position].clone()).collect();
        // The order of a matrix's values must not reach a run's key.
        names.sort();
        names
    }
}

/// `None` once the workflow passes a limit.
pub(super) fn name_needed_cells(reader: &mut Reader, jobs: &mut [DeclaredJob]) -> Option<()> {
    let mut sweeps: HashMap<String, Sweep> = HashMap::new();
    for DeclaredJob { job, .. } in jobs.iter() {
        if let Some(cell) = &job.cell {
            let sweep = sweeps.entry(job.declared_name().to_owned()).or_default();
            sweep.names.push(job.name.clone());
            sweep.matrices.push(cell.matrix.clone());
        }
    }
    // A job with a fault has lost cells, which would be missed here.
    let are_all_cells_read = reader.faults == 0;
    let no_matrix = Matrix::new();
    let mut pairs = 0;
    for DeclaredJob { job, span } in jobs {
        let matrix = job.cell.as_ref().map_or(&no_matrix, |cell| &cell.matrix);
        for need in std::mem::take(&mut job.needs) {
            let Some(sweep) = sweeps.get_mut(&need) else {
                job.needs.push(need);
                continue;
            };
            let shared = sweep.shared_with(matrix);
            let cells = sweep.cells_that_agree(&shared);
            if cells.is_empty() && are_all_cells_read {
                let values: Vec<String> = shared.iter().map(|(key, value)| format!("{key}={value:?}")).collect();
                let message = format!(
                    "job {:?} needs {need:?}, which has no cell with {}",
                    job.declared_name(),
                    values.join(" and ")
                );
                reader.fault(*span, message, "give both jobs the same values, typed the same way: 0.1 is not 0.10");
            }
            pairs += cells.len();
            if pairs > limits::NEEDED_CELLS {
                let message = format!("the workflow exceeds the limit of {} needs between cells", limits::NEEDED_CELLS);
                let hint = "each cell needs every cell that agrees with it; share a key, or put a plain job in between";
                reader.fault(*span, message, hint);
                return None;
            }
            reader.count_size(cells.iter().map(String::len).sum(), *span)?;
            job.needs.extend(cells);
        }
    }
    Some(())
}
