//! Faults that depend on where the jobs are to run.

use crate::model::{Framework, Job, Rank, Workflow};
use crate::problem::{Problem, Problems};
use crate::template::{Template, Variable};

/// What a backend needs of a workflow.
#[derive(Clone, Copy, Default)]
pub struct BackendNeeds {
    /// A `command` for each role, since it cannot use the image's own.
    pub command: bool,
    /// `storage`, if a role uses an output folder.
    pub storage_for_outputs: bool,
}

impl Workflow {
    pub fn check_for(&self, needs: BackendNeeds, jobs: &[Job]) -> Result<(), Problems> {
        let mut problems = Vec::new();
        for job in jobs {
            let mut is_checked = vec![false; job.shapes.len()];
            for rank in &job.ranks {
                if !is_checked[rank.shape] {
                    is_checked[rank.shape] = true;
                    self.check_shape(needs, job, rank, &mut problems);
                }
            }
        }
        if problems.is_empty() { Ok(()) } else { Err(self.source.problems(problems)) }
    }

    /// Warnings for a backend that has no pods. `import` puts a part of some commands there.
    pub fn commands_in_pods(&self, jobs: &[Job]) -> Problems {
        let mut problems = Vec::new();
        for shape in jobs.iter().flat_map(|job| &job.shapes) {
            let mut containers =
                shape.settings.pod.iter().filter_map(|pod| pod["spec"]["containers"].as_array()).flatten();
            if containers.any(|it| it["name"] == "main" && it.get("args").or(it.get("command")).is_some()) {
                let message =
                    "this role runs without the words that `pod` gives its command, since only Kubernetes reads those";
                problems.push(Problem::at(shape.span, message, "write the whole command in the role's `command`"));
            }
        }
        self.source.problems(problems)
    }

    fn check_shape(&self, needs: BackendNeeds, job: &Job, rank: &Rank, problems: &mut Vec<Problem>) {
        let shape = &job.shapes[rank.shape];
        // Of an MPI job's ranks only the first runs a command, and it is known to have one.
        let runs_command = job.policy.framework != Framework::Mpi || rank.helper;
        if needs.command && runs_command && shape.settings.command.is_none() {
            let message = "this role has no `command`, and a local run does not use the image's own";
            problems.push(Problem::at(shape.span, message, "give it a `command`, or use --backend container"));
        }
        let mut variables = shape.settings.templates().flat_map(Template::variables);
        let uses_output = variables.any(|variable| matches!(variable, Variable::Output | Variable::JobOutput(_)));
        if needs.storage_for_outputs && uses_output && self.storage.is_none() {
            let message = "this role uses an output folder, which on Kubernetes needs `storage`";
            let hint = "add `storage: {persistentVolumeClaim: {claimName: NAME}}` at the top level";
            problems.push(Problem::at(shape.span, message, hint));
        }
    }
}
