//! Chooses the jobs that a command names.

use std::collections::HashSet;

use crate::cell::{declared_name, names_job};
use crate::limits;
use crate::model::{Job, Workflow};
use crate::problem::{Problem, Problems};
use crate::suggestions::suggest;

impl Workflow {
    /// The named jobs, or all when none is named, with the jobs that they need.
    pub fn select(&self, names: &[String]) -> Result<Vec<&Job>, Problems> {
        Ok(self.with_needs(&self.named(names)?, |_| false))
    }

    /// The jobs and cells with these names, or all when there are no names. A swept job's name stands for its cells.
    pub fn named(&self, names: &[String]) -> Result<Vec<&Job>, Problems> {
        if names.is_empty() {
            return Ok(self.jobs.iter().collect());
        }
        let mut named = Vec::new();
        let mut problems = Vec::new();
        for name in names {
            let count_before = named.len();
            named.extend(self.jobs.iter().filter(|job| names_job(name, &job.name)));
            if named.len() == count_before && problems.len() < limits::PROBLEMS {
                problems.push(self.unknown_job(name));
            }
        }
        if problems.is_empty() { Ok(named) } else { Err(self.source.problems(problems)) }
    }

    fn unknown_job(&self, name: &str) -> Problem {
        let cells = self.jobs.iter().filter(|job| job.cell.is_some() && job.declared_name() == declared_name(name));
        let cells: Vec<&str> = cells.map(|job| job.name.as_str()).collect();
        if let Some(first) = cells.first() {
            let hint = format!("name one as `{first}`; --matrix gives a key other values");
            return Problem::general(format!("there is no cell {name:?}"), hint);
        }
        let mut seen = HashSet::new();
        let known = self.jobs.iter().map(Job::declared_name).filter(|known| seen.insert(*known));
        Problem::general(format!("there is no job {name:?}"), suggest(name, known))
    }

    /// These jobs with those that they need, each after its needs. A job that `is_replaced` is left out, with what only
    /// it needs.
    pub fn with_needs(&self, jobs: &[&Job], is_replaced: impl Fn(&str) -> bool) -> Vec<&Job> {
        // Each job comes after those that it needs, so one pass backwards finds them all.
        let mut wanted: HashSet<&String> = jobs.iter().map(|job| &job.name).collect();
        let mut selected = Vec::new();
        for job in self.jobs.iter().rev() {
            if wanted.contains(&job.name) && !is_replaced(&job.name) {
                wanted.extend(&job.needs);
                selected.push(job);
            }
        }
        selected.reverse();
        selected
    }
}
