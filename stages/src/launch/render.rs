//! The Kubernetes objects or the batch script of every job, for `render`.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use podwright_engine::Failure;
use podwright_launch::{JobPlan, Manifests, NeededRuns, Run, RunRequest, UpstreamRun};
use podwright_spec::{Backend as BackendKind, Template, Variable, declared_name};

use super::job_builds::JobBuilds;
use super::key::preview_key;
use crate::context::Context;
use crate::explain::Explain;

pub(crate) fn render(
    context: &Context,
    backend: BackendKind,
    jobs: &[Arc<JobBuilds>],
) -> Result<Vec<Box<dyn Manifests>>, Failure> {
    let mut manifests = Vec::new();
    let mut earlier_outputs = BTreeMap::new();
    let mut earlier_runs = HashMap::new();
    for builds in jobs {
        let plan = builds.plan(context, backend)?;
        let needed = runs_read_by(&plan, &earlier_runs);
        // Cells may differ in nothing but their names.
        let inputs = match plan.cell {
            Some(_) => serde_json::to_string(&BTreeMap::from([(&plan.job, &needed.outputs)])),
            None => serde_json::to_string(&earlier_outputs),
        };
        let key = preview_key(&plan.gang, &inputs.map_err(Failure::internal)?);
        let run = RunRequest::new(Arc::new(plan), key, needed).preview();
        earlier_outputs.insert(run.plan.job.clone(), run.output.clone());
        earlier_runs.insert(run.plan.job.clone(), run.clone());
        manifests.push(podwright_launch::render(run, context.request.workflow.slurm.root.as_deref()).explained()?);
    }
    Ok(manifests)
}

/// Only these are kept, so that the memory does not grow with the square of the number of jobs. A value is not known
/// before its job has run, so its expression stands in its place.
fn runs_read_by(plan: &JobPlan, earlier_runs: &HashMap<String, Run>) -> NeededRuns {
    let mut needed = NeededRuns::default();
    for variable in plan.gang.shapes.iter().flat_map(|shape| shape.settings.templates()).flat_map(Template::variables) {
        let Some(job) = variable.job() else { continue };
        let runs = earlier_runs.get(job).map_or_else(|| needed_cells(plan, job, earlier_runs), |run| vec![run]);
        for run in runs {
            needed.outputs.insert(run.plan.job.clone(), run.output.clone());
            let upstream = needed.upstream.entry(run.plan.job.clone()).or_insert_with(|| UpstreamRun {
                name: run.name.clone(),
                matrix: run.plan.cell.as_ref().map(|cell| cell.matrix.clone()).unwrap_or_default(),
                ..UpstreamRun::default()
            });
            if let Variable::JobValue { name, .. } = variable {
                upstream.values.insert(name.clone(), format!("<jobs.{job}.values.{name}>"));
            }
        }
    }
    needed
}

/// The cells of `job` that the plan needs, directly or through others.
fn needed_cells<'a>(plan: &'a JobPlan, job: &str, earlier_runs: &'a HashMap<String, Run>) -> Vec<&'a Run> {
    let mut cells = Vec::new();
    let mut seen = HashSet::new();
    let mut to_visit: Vec<&String> = plan.needs.iter().collect();
    while let Some(name) = to_visit.pop() {
        let Some(run) = earlier_runs.get(name).filter(|_| seen.insert(name)) else { continue };
        if declared_name(name) == job {
            cells.push(run);
        } else {
            to_visit.extend(&run.plan.needs);
        }
    }
    cells
}
