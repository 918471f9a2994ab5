//! Faults that depend on where the jobs are to run.

use crate::model::{Backend, Job, Workflow};
use crate::problem::{Problem, Problems};
use crate::template::Variable;

impl Workflow {
    pub fn check_for(&self, backend: Backend, jobs: &[Job]) -> Result<(), Problems> {
        let mut problems = Vec::new();
        for shape in jobs.iter().flat_map(|job| &job.shapes) {
            if backend == Backend::Local && shape.settings.command.is_none() {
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
