//! Adds two stages for each job: one that makes its plan, and one that launches the plan.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use podwright_engine::{Failure, Graph, Handle, Outcome, Report, StageIndex};
use podwright_launch::{CallerVariables, GcGuard, LaunchOptions, RunRecord, StateFolder, Submitted, capabilities};
use podwright_spec::Job;

use super::images::ImageStages;
use crate::context::Context;
use crate::explain::Explain;
use crate::launch::{
    JobBuilds, PLAN_KIND, Plan, PlanSource, Schedule, ScheduledJob, ShapeBuild, Snapshot, StagedPayloads, Submit,
    SupervisorSource, ask_git, no_git,
};
use crate::request::{Goal, Launching, Request};

/// Until this is dropped, `gc` leaves alone the files and the finished runs that jobs to come will need.
pub(super) struct LaunchStages {
    schedule: Schedule,
    submitted: Option<Handle<Submitted>>,
    staged: Arc<StagedPayloads>,
    _workflow_hold: Option<GcGuard>,
}

fn needed_jobs(jobs: &[Job]) -> HashSet<&String> {
    jobs.iter().flat_map(|job| &job.needs).collect()
}

impl LaunchStages {
    pub(super) fn add(
        context: &Arc<Context>,
        launching: &Arc<Launching>,
        graph: &mut Graph,
        images: &mut ImageStages,
        jobs: &[Arc<JobBuilds>],
    ) -> Result<Self, Failure> {
        let request = &context.request;
        let capabilities = capabilities(launching.kind);
        let needed_in_workflow = needed_jobs(&request.workflow.jobs);
        let needed_now = needed_jobs(&request.jobs);
        let git = if request.only_plan { no_git() } else { ask_git(&request.workflow.root) };
        let mut hold = None;
        if !needed_now.is_empty() && !request.only_plan {
            let held = StateFolder::new(request.state_dir.clone()).hold_workflow(&request.workflow.name);
            // A launch on a cluster works without a state folder.
            hold = if capabilities.is_cluster { held.ok() } else { Some(held.explained()?) };
        }
        let variables = CallerVariables::new(&request.environment);
        let options = LaunchOptions {
            observer: Arc::clone(&request.reporter) as _,
            detach: false,
            interrupt: request.cancel.clone(),
            variables: variables.clone(),
        };
        let schedule = Schedule::with_git_answer(Arc::clone(launching), options.clone(), git.clone());
        let mut stages = Self { schedule, submitted: None, staged: Arc::default(), _workflow_hold: hold };

        let submits = matches!(request.goal, Goal::Submit(_));
        let mut plans = Vec::new();
        let mut supervisor_source = None;
        if (launching.detach || submits) && capabilities.needs_supervisor_image {
            supervisor_source = Some(match &request.workflow.kubernetes.supervisor_image {
                Some(name) => SupervisorSource::Named(name.clone()),
                None => SupervisorSource::OwnProgram(images.own_program(graph)?),
            });
        }
        for builds in jobs {
            let job = &builds.job;
            let detach = launching.detach && !needed_now.contains(&job.name);
            let supervisor = if detach || submits { supervisor_source.clone() } else { None };
            let mut built = builds.last_stages();
            if let Some(SupervisorSource::OwnProgram(image)) = &supervisor {
                built.push(image.last_stage());
            }
            built.extend(add_snapshots(context, graph, builds));
            let plan = Plan {
                context: Arc::clone(context),
                backend: launching.kind,
                builds: Arc::clone(builds),
                has_dependents: needed_in_workflow.contains(&job.name),
                supervisor,
                staged: Arc::clone(&stages.staged),
            };
            let plan = graph.add(format!("launch:{} (plan)", job.name), built, plan);
            if submits {
                plans.push(plan);
                continue;
            }
            warn_of_unset_variables(request, job, &variables);

            let scheduled = ScheduledJob { name: &job.name, needs: &job.needs, cell: job.cell.as_ref(), detach };
            stages.schedule.add(graph, &scheduled, PlanSource::Stage(plan))?;
        }
        if submits {
            let workflow = request.workflow.name.clone();
            let after: Vec<StageIndex> = plans.iter().map(Handle::index).collect();
            let id = format!("submit:{workflow}");
            let stage = Submit { workflow, plans, launching: Arc::clone(launching), options, git };
            stages.submitted = Some(graph.add(id, after, stage));
        }
        Ok(stages)
    }

    pub(super) fn submitted(&self) -> Option<Arc<Submitted>> {
        self.submitted.as_ref()?.get().ok()
    }

    /// The job's run as it was last seen, if it has one.
    pub(super) fn record(&self, job: &str) -> Option<RunRecord> {
        self.schedule.record(job)
    }
}

/// Only a new run needs its variables, so that is where an unset one is an error. For a job that needs others, that may
/// be days away.
fn warn_of_unset_variables(request: &Request, job: &Job, variables: &CallerVariables) {
    if job.needs.is_empty() && !request.only_plan {
        return;
    }
    let names: BTreeSet<&String> = job.shapes.iter().flat_map(|shape| &shape.settings.pass_env).collect();
    for name in names.into_iter().filter(|name| !variables.has(name)) {
        request
            .reporter
            .warn_once(format!("a job's `passEnv` names {name}, which is unset or empty here, so it cannot launch"));
    }
}

/// Only for a local job that needs another, and whose files wait for a second build.
fn add_snapshots(context: &Context, graph: &mut Graph, job_builds: &JobBuilds) -> Vec<StageIndex> {
    let mut snapshots = Vec::new();
    let mut covered = Vec::new();
    for shape in &job_builds.shapes {
        let ShapeBuild::Files { builds, .. } = shape else { continue };
        for build in builds {
            if !job_builds.job.needs.is_empty() && builds.len() > 1 && !covered.contains(&build.index()) {
                covered.push(build.index());
                let id = format!("launch:{} (snapshot {})", job_builds.job.name, covered.len());
                let stage = Snapshot { store: context.store.clone(), build: build.clone(), id: id.clone() };
                snapshots.push(graph.add(id, [build.index()], stage));
            }
        }
    }
    snapshots.iter().map(Handle::index).collect()
}

/// To users, preparing a launch is part of it. The reports of the stages that do so come just before the launch's.
pub(super) fn merge_plan_reports(reports: Vec<Report>) -> Vec<Report> {
    let mut merged: Vec<Report> = Vec::new();
    let mut new_positions = Vec::new();
    let mut preparations: Vec<Report> = Vec::new();
    for mut report in reports {
        new_positions.push(merged.len());
        if report.kind == PLAN_KIND {
            preparations.push(report);
            continue;
        }
        for plan in preparations.drain(..) {
            report.after.extend(plan.after);
            report.elapsed += plan.elapsed;
            if plan.outcome == Outcome::Failed {
                report.outcome = Outcome::Failed;
                report.reason = plan.reason;
                report.failure = plan.failure;
            }
        }
        merged.push(report);
    }
    for (position, report) in merged.iter_mut().enumerate() {
        report.after = report.after.iter().map(|old| new_positions[*old]).filter(|new| *new != position).collect();
        report.after.sort_unstable();
        report.after.dedup();
    }
    merged
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn report(kind: &'static str, outcome: Outcome, after: &[usize]) -> Report {
        Report {
            id: String::new(),
            kind,
            outcome,
            reason: String::new(),
            elapsed: Duration::from_secs(1),
            failure: (outcome == Outcome::Failed).then(|| Failure::new("the disk is full", "")),
            after: after.to_vec(),
        }
    }

    #[test]
    fn a_launch_takes_over_the_edges_and_the_failure_of_its_plan() {
        let merged = merge_plan_reports(vec![
            report("build", Outcome::Ran, &[]),
            report("plan", Outcome::Cached, &[0]),
            report("launch", Outcome::Ran, &[1]),
            report("plan", Outcome::Failed, &[0]),
            report("launch", Outcome::Skipped, &[2, 3]),
        ]);
        let shown: Vec<_> = merged.iter().map(|report| (report.kind, report.outcome, &report.after[..])).collect();
        assert_eq!(
            shown,
            [("build", Outcome::Ran, &[][..]), ("launch", Outcome::Ran, &[0]), ("launch", Outcome::Failed, &[0, 1])]
        );
        assert!(merged[2].failure.is_some());
    }
}
