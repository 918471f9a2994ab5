//! The Kubernetes objects of every job, for `render`.

use std::collections::BTreeMap;
use std::sync::Arc;

use podwright_engine::Failure;
use podwright_launch::{JobPlan, Manifests, NeededRuns, RunRequest};
use podwright_spec::{Backend as BackendKind, Template, Variable};

use super::job_builds::JobBuilds;
use super::key::preview_key;
use crate::context::Context;
use crate::explain::Explain;

pub(crate) fn render(context: &Context, jobs: &[Arc<JobBuilds>]) -> Result<Vec<Box<dyn Manifests>>, Failure> {
    let mut manifests = Vec::new();
    let mut earlier_outputs = BTreeMap::new();
    for builds in jobs {
        let plan = builds.plan(context, BackendKind::CLUSTER)?;
        let key = preview_key(&plan.gang, &serde_json::to_string(&earlier_outputs).map_err(Failure::internal)?);
        let needed = NeededRuns { outputs: outputs_named_by(&plan, &earlier_outputs), ..NeededRuns::default() };
        let run = RunRequest::new(Arc::new(plan), key, needed).preview();
        earlier_outputs.insert(run.plan.job.clone(), run.output.clone());
        manifests.push(podwright_launch::render(run).explained()?);
    }
    Ok(manifests)
}

/// Only these are kept, so that the memory does not grow with the square of the number of jobs.
fn outputs_named_by(plan: &JobPlan, outputs: &BTreeMap<String, String>) -> BTreeMap<String, String> {
    let mut named = BTreeMap::new();
    for shape in &plan.gang.shapes {
        for variable in shape.settings.templates().flat_map(Template::variables) {
            if let Variable::JobOutput(job) = variable
                && let Some(output) = outputs.get(job)
            {
                named.insert(job.clone(), output.clone());
            }
        }
    }
    named
}
