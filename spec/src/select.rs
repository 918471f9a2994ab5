//! Chooses the jobs that a command names.

use std::collections::HashSet;

use crate::limits;
use crate::model::{Job, Workflow};
use crate::problem::{Problem, Problems};
use crate::suggestions::suggest;

impl Workflow {
    /// The named jobs, or all when none is named, with the jobs that they need.
    pub fn select(&self, names: &[String]) -> Result<Vec<&Job>, Problems> {
        if names.is_empty() {
            return Ok(self.jobs.iter().collect());
        }
        let known: HashSet<&String> = self.jobs.iter().map(|job| &job.name).collect();
        let mut problems = Vec::new();
        for name in names.iter().filter(|name| !known.contains(name)).take(limits::PROBLEMS) {
            let hint = suggest(name, self.jobs.iter().map(|job| job.name.as_str()));
            problems.push(Problem::general(format!("there is no job {name:?}"), hint));
        }
        if !problems.is_empty() {
            return Err(self.source.problems(problems));
        }

        // Each job comes after those that it needs, so one pass backwards finds them all.
        let mut wanted: HashSet<&String> = names.iter().collect();
        let mut jobs = Vec::new();
        for job in self.jobs.iter().rev() {
            if wanted.contains(&job.name) {
                wanted.extend(&job.needs);
                jobs.push(job);
            }
        }
        jobs.reverse();
        Ok(jobs)
    }
}
