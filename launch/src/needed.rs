//! What a run takes from the finished runs before it. Each record passes on what it got, so a job that is needed
//! through others is known without reading their records.

use std::collections::BTreeMap;

use podwright_spec::declared_name;

use crate::record::{Run, RunRecord, UpstreamRun};

/// The finished runs that a job builds on. All maps are by the name of a job or cell.
#[derive(Clone, Default)]
pub struct NeededRuns {
    /// The identity of each run that is needed directly.
    pub identities: BTreeMap<String, String>,
    /// The output folders of all jobs upstream.
    pub outputs: BTreeMap<String, String>,
    /// The runs of all jobs upstream. Release 0.1.0 passed none on.
    pub upstream: BTreeMap<String, UpstreamRun>,
}

impl NeededRuns {
    /// Those that a run was launched with.
    pub fn of(run: &Run) -> Self {
        Self { identities: run.needed_runs.clone(), outputs: run.inputs.clone(), upstream: run.upstream.clone() }
    }

    pub fn add(&mut self, record: &RunRecord) {
        self.add_as(&record.run.plan.job, record, false);
    }

    /// Add these first. What a stand-in was built on may be out of date, and gives way to the runs that are added later.
    pub fn add_stand_in(&mut self, job: &str, record: &RunRecord) {
        self.add_as(job, record, true);
    }

    fn add_as(&mut self, job: &str, RunRecord { run, status }: &RunRecord, stood_in: bool) {
        for (earlier_job, output) in &run.inputs {
            if self.identities.contains_key(earlier_job) {
                continue;
            }
            self.outputs.insert(earlier_job.clone(), output.clone());
            match run.upstream.get(earlier_job) {
                Some(earlier) => self.upstream.insert(earlier_job.clone(), earlier.clone()),
                None => self.upstream.remove(earlier_job),
            };
        }
        let matrix = run.plan.cell.as_ref().map(|cell| cell.matrix.clone()).unwrap_or_default();
        let upstream = UpstreamRun { name: run.name.clone(), matrix, values: status.values.clone(), stood_in };
        self.identities.insert(job.to_owned(), run.identity());
        self.outputs.insert(job.to_owned(), run.output.clone());
        self.upstream.insert(job.to_owned(), upstream);
    }
}

/// The entries of a job, or of its cells.
pub(crate) fn entries_of_job<'a, T>(
    map: &'a BTreeMap<String, T>,
    job: &'a str,
) -> impl Iterator<Item = (&'a String, &'a T)> {
    let cells = map.range(format!("{job}[")..).take_while(move |(name, _)| declared_name(name) == job);
    map.get_key_value(job).into_iter().chain(cells)
}
