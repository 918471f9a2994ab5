//! Faults that depend on where the jobs are to run.

use crate::model::{Backend, Framework, Job, Rank, Workflow};
use crate::problem::{Problem, Problems};
use crate::template::Variable;

impl Workflow {
    pub fn check_for(&self, backend: Backend, jobs: &[Job]) -> Result<(), Problems> {
        let mut problems = Vec::new();
        for (job, rank) in jobs.iter().flat_map(|job| one_of_each_shape(job).map(move |rank| (job, rank))) {
            let shape = &job.shapes[rank.shape];
            // Of an MPI job's ranks only the first runs a command, and it is known to have one.
            let needs_command = job.policy.framework != Framework::Mpi || rank.helper;
            if backend == Backend::Local && needs_command && shape.settings.command.is_none() {
                let message = "this role has no `command`, and a local run does not use the image's own";
                problems.push(Problem::at(shape.span, message, "give it a `command`, or use --backend container"));
            }
            let mut variables = shape.settings.templates().flat_map(|template| template.variables());
            let uses_output = variables.any(|variable| matches!(variable, Variable::Output | Variable::JobOutput(_)));
            if backend == Backend::Kubernetes && uses_output && self.storage.is_none() {
                let message = "this role uses an output folder, which on Kubernetes needs `storage`";
                let hint = "add `storage: {persistentVolumeClaim: {claimName: NAME}}` at the top level";
                problems.push(Problem::at(shape.span, message, hint));
            }
        }
        if problems.is_empty() { Ok(()) } else { Err(self.source.problems(problems)) }
    }
}

fn one_of_each_shape(job: &Job) -> impl Iterator<Item = &Rank> {
    let mut seen = vec![false; job.shapes.len()];
    job.ranks.iter().filter(move |rank| !std::mem::replace(&mut seen[rank.shape], true))
}
