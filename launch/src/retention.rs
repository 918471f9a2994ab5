//! Which finished runs `gc` must keep. If one that a live run builds on were removed, the next `run` would repeat it,
//! and then launch a second copy of the live run.

use std::collections::HashSet;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::record::{RunRecord, RunState};
use crate::submission::SubmissionRecord;

#[derive(Clone, Serialize, Deserialize)]
pub struct SweepOptions {
    /// Also remove output folders that have something in them.
    pub outputs: bool,
    /// For a dry run, the runs that would have been removed. Nothing is changed then.
    pub dry_run: Option<HashSet<String>>,
}

/// The output folders that no run names and that have something in them.
#[derive(Default, Serialize, Deserialize)]
pub struct Swept {
    pub removed_outputs: Vec<PathBuf>,
    pub kept_outputs: Vec<PathBuf>,
    pub failures: Vec<(PathBuf, String)>,
}

/// The names of those runs. `is_being_launched` says whether a command still has jobs of a workflow to launch.
pub fn runs_still_needed(
    records: &[RunRecord],
    submissions: &[SubmissionRecord],
    is_being_launched: impl Fn(&str) -> bool,
) -> HashSet<String> {
    let mut outputs_in_use = HashSet::new();
    let mut unfinished_workflows = HashSet::new();
    for RunRecord { run, .. } in records.iter().filter(|record| !record.status.is_finished()) {
        outputs_in_use.insert(&run.output);
        outputs_in_use.extend(run.inputs.values());
        if run.plan.has_dependents {
            unfinished_workflows.insert(&run.plan.workflow);
        }
    }
    for RunRecord { run, status } in records {
        // Which successes the jobs to come will need is not known here, so all that could serve them stay.
        if run.plan.has_dependents
            && status.state() == RunState::Succeeded
            && (unfinished_workflows.contains(&run.plan.workflow) || is_being_launched(&run.plan.workflow))
        {
            outputs_in_use.insert(&run.output);
        }
    }
    for submission in submissions.iter().filter(|record| !record.status.is_finished()) {
        for RunRecord { run, .. } in runs_of_submission(submission, records) {
            outputs_in_use.insert(&run.output);
            outputs_in_use.extend(run.inputs.values());
        }
    }
    // A folder's runs stay together: only a later one's record shows that it wrote over an earlier one's success.
    let mut needed = HashSet::new();
    for RunRecord { run, status } in records {
        if status.is_finished() && outputs_in_use.contains(&run.output) {
            needed.insert(run.name.clone());
        }
    }
    needed
}

/// Those that serve its jobs, failed ones too, those that it was given, and the successes that a job to come may reuse.
fn runs_of_submission<'a>(record: &SubmissionRecord, records: &'a [RunRecord]) -> Vec<&'a RunRecord> {
    let SubmissionRecord { submission, status } = record;
    let given = submission.resume.iter().chain(submission.stand_ins.values()).map(String::as_str);
    let named: HashSet<&str> = status.runs().chain(given).collect();
    let to_come: HashSet<&String> = submission.jobs.iter().filter(|job| !status.jobs.contains_key(*job)).collect();
    let may_be_reused = |RunRecord { run, status }: &RunRecord| {
        run.plan.workflow == submission.workflow
            && to_come.contains(&run.plan.job)
            && status.state() == RunState::Succeeded
    };
    records.iter().filter(|record| named.contains(record.run.name.as_str()) || may_be_reused(record)).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::needed::NeededRuns;
    use crate::plan::JobPlan;
    use crate::record::{Phase, RunStatus};
    use crate::request::RunRequest;

    const SUCCEEDED: Phase = Phase::Finished(RunState::Succeeded);

    fn record(job: &str, needs: Option<&RunRecord>, phase: Phase) -> RunRecord {
        let plan = JobPlan { job: job.to_owned(), has_dependents: job != "train", ..JobPlan::example(1, 0) };
        let mut needed = NeededRuns::default();
        if let Some(need) = needs {
            needed.add(need);
        }
        let run = RunRequest::new(Arc::new(plan), "key".to_owned(), needed).to_run(1, "id");
        RunRecord { run: Arc::new(run), status: RunStatus { phase, ..RunStatus::new(0) } }
    }

    fn names(records: &[&RunRecord]) -> HashSet<String> {
        records.iter().map(|record| record.run.name.clone()).collect()
    }

    #[test]
    fn everything_upstream_of_a_live_run_stays_until_it_ends() {
        let fetch = record("fetch", None, SUCCEEDED);
        let prepare = record("prepare", Some(&fetch), SUCCEEDED);
        let with_training = |phase| {
            [fetch.clone(), prepare.clone(), record("unused", None, SUCCEEDED), record("train", Some(&prepare), phase)]
        };
        assert_eq!(runs_still_needed(&with_training(Phase::Launched), &[], |_| false), names(&[&fetch, &prepare]));
        assert_eq!(runs_still_needed(&with_training(SUCCEEDED), &[], |_| false), names(&[]));
    }

    #[test]
    fn a_success_stays_while_the_job_that_needs_it_waits_for_something_else() {
        let fetch = record("fetch", None, SUCCEEDED);
        let beside_a_live_job = [fetch.clone(), record("prepare", None, Phase::Launched)];
        assert_eq!(runs_still_needed(&beside_a_live_job, &[], |_| false), names(&[&fetch]));
        assert_eq!(runs_still_needed(std::slice::from_ref(&fetch), &[], |_| true), names(&[&fetch]));
    }

    #[test]
    fn the_runs_of_an_output_folder_stay_together() {
        let first = record("prepare", None, SUCCEEDED);
        let resumed = |phase| {
            let request =
                RunRequest { resume_output: Some(first.run.output.clone()), ..RunRequest::repeat(&first.run) };
            RunRecord { run: Arc::new(request.to_run(2, "id")), status: RunStatus { phase, ..RunStatus::new(0) } }
        };
        let failed = resumed(Phase::Finished(RunState::Failed));
        assert_eq!(runs_still_needed(&[first.clone(), failed.clone()], &[], |_| true), names(&[&first, &failed]));

        let failed_first = record("prepare", None, Phase::Finished(RunState::Failed));
        assert_eq!(runs_still_needed(&[failed_first, resumed(Phase::Launched)], &[], |_| false), names(&[&first]));
    }
}
