//! The one-CPU job that supervises a submission. It is claimed as a run's job is.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use super::Server;
use super::snapshot::why_broken;
use super::submission_folder::SubmissionFolder;
use super::submit::JobSearch;
use super::variables::write_variables;
use crate::backends::machine::log_reader;
use crate::backends::slurm::components::{Options, components, gpus_of};
use crate::backends::slurm::files::{read_file, replace_file};
use crate::backends::slurm::protocol::SupervisorJob;
use crate::backends::slurm::scheduler::{JobEnd, JobState};
use crate::backends::slurm::{scheduler, script};
use crate::error::Error;
use crate::last_lines::last_lines;
use crate::record::{RunState, now};
use crate::submission::{SubmissionPhase, SubmissionRecord, Work};

/// The options that say where a user may run, and nothing of what the work needs.
const INHERITED_OPTIONS: [&str; 5] = ["account", "partition", "qos", "reservation", "wckey"];
const OWN_OPTIONS: [(&str, &str); 4] = [("nodes", "1"), ("ntasks", "1"), ("cpus-per-task", "1"), ("mem", "1G")];

/// Holds the id of the last job in which a supervisor began.
fn began_file(folder: &SubmissionFolder) -> PathBuf {
    folder.path.join("began")
}

/// The supervisor's first act.
pub(super) fn note_beginning(folder: &SubmissionFolder, job: u64) -> Result<(), Error> {
    // One that is not the claim's does no harm, since a submission's supervisors all come to the same runs.
    if folder.claims().confirm(job)? {
        replace_file(&began_file(folder), job.to_string().as_bytes())?;
    }
    Ok(())
}

impl Server {
    pub(super) async fn is_supervised(&self, folder: &SubmissionFolder) -> Result<bool, Error> {
        let Some(id) = folder.claims().read()?.and_then(|claim| claim.id) else { return Ok(false) };
        let job = self.queue.job(id).await?;
        Ok(!job.has_ended() && !job.can_never_start())
    }

    /// Without `variables`, the earlier ones stay.
    pub(super) async fn start_supervisor(
        &self,
        folder: &SubmissionFolder,
        SubmissionRecord { submission, status }: SubmissionRecord,
        variables: BTreeMap<String, String>,
    ) -> Result<SupervisorJob, Error> {
        let _submitting = self.submitting.read().await;
        if !variables.is_empty() && !status.is_finished() {
            write_variables(&folder.variables_file(), variables)?;
        }
        if folder.read_record()?.is_none_or(|record| record.status.is_finished()) {
            _ = fs::remove_file(folder.variables_file());
            return Ok(SupervisorJob::NotNeeded);
        }
        if let Some(reason) = self.why_it_cannot_begin(folder).await? {
            let reason = format!("its supervisor cannot start: {reason}");
            fail(folder, &reason).await?;
            let message = format!("submission {} failed: {reason}", submission.name);
            return Err(Error::new(message, "mend that, and submit it again"));
        }
        let (claims, job_name) = (folder.claims(), format!("{}.{}", submission.name, submission.id));
        let id = match self.find_job(&claims, &job_name).await? {
            JobSearch::Live(id) => return Ok(SupervisorJob::Live(id)),
            JobSearch::BeingSubmitted => return Ok(SupervisorJob::BeingSubmitted),
            JobSearch::Unrecorded(id) => id,
            JobSearch::Missing { next_serial } => {
                let options = supervisor_options(&folder.read_work()?).await?;
                if !self.claim(&claims, next_serial)? {
                    return Ok(SupervisorJob::BeingSubmitted);
                }
                let script =
                    script::supervisor_script(&submission.name, &job_name, &folder.log(), &self.root, &self.program);
                submit(&script, &options).await?
            }
        };
        self.queue.note_submitted(id).await;
        if !claims.confirm(id)? {
            scheduler::cancel(id).await?;
            return Ok(SupervisorJob::BeingSubmitted);
        }
        Ok(SupervisorJob::Live(id))
    }

    /// For a job in which no supervisor has begun or will. Another would fare no better.
    async fn why_it_cannot_begin(&self, folder: &SubmissionFolder) -> Result<Option<String>, Error> {
        let Some(id) = folder.claims().read()?.and_then(|claim| claim.id) else { return Ok(None) };
        let job = self.queue.job(id).await?;
        if job.can_never_start() {
            return Ok(Some(format!("Slurm would never start job {id} ({})", job.reason)));
        }
        let JobState::Ended(end @ (JobEnd::Exited | JobEnd::Forgotten)) = job.state else { return Ok(None) };
        if read_file(&began_file(folder))?.is_some_and(|began| began == id.to_string().as_bytes()) {
            return Ok(None);
        }
        Ok(Some(why_broken(id, end, &last_lines(&log_reader::tail(&folder.log())))))
    }
}

/// Ends the submission, so that the next `submit` makes a new one.
async fn fail(folder: &SubmissionFolder, reason: &str) -> Result<(), Error> {
    while let Some(SubmissionRecord { mut status, .. }) = folder.read_record()?
        && !status.is_finished()
    {
        status.serial += 1;
        status.phase = SubmissionPhase::Finished(RunState::Failed);
        status.finished = Some(now());
        status.error = Some(reason.to_owned());
        folder.swap_status(&status).await?;
    }
    Ok(())
}

/// As flags, which beat the user's `SBATCH_` defaults. So those stay set, for the jobs that the supervisor submits.
async fn submit(script: &str, options: &Options) -> Result<u64, Error> {
    let flags: Vec<String> = options.iter().map(|(name, value)| format!("--{name}={value}")).collect();
    let flags: Vec<&str> = flags.iter().map(String::as_str).collect();
    match scheduler::submit(script, &Options::new(), &flags).await {
        Ok(Some(id)) => Ok(id),
        Ok(None) => Err(Error::transient("sbatch printed no job id", "look for the job with `squeue --me`")),
        Err(error) if error.is_transient() => Err(error),
        Err(error) => Err(Error::new(
            format!("Slurm refuses the supervisor's job ({}): {error}", flags.join(" ")),
            "it takes the partition and account of the first role with the fewest GPUs; `podwright run` needs no such job",
        )),
    }
}

async fn supervisor_options(work: &Work) -> Result<Options, Error> {
    let mut options = Options::from(OWN_OPTIONS.map(|(name, value)| (name.to_owned(), value.to_owned())));
    // Its partition is the likeliest to take a job with no GPU.
    let settings = work.plans.iter().flat_map(|plan| &plan.gang.shapes).map(|shape| &shape.settings);
    if let Some(smallest) = settings.min_by_key(|settings| gpus_of(settings)) {
        for (name, value) in &smallest.slurm {
            if INHERITED_OPTIONS.contains(&name.as_str()) && value != "false" {
                options.insert(name.clone(), value.clone());
            }
        }
    }
    let avoided = nodes_to_avoid(work).await?;
    if !avoided.is_empty() {
        options.insert("exclude".to_owned(), Vec::from_iter(avoided).join(","));
    }
    Ok(options)
}

/// An exclusive job would wait for ever for the node that its own supervisor is on.
async fn nodes_to_avoid(work: &Work) -> Result<BTreeSet<String>, Error> {
    let mut named = BTreeSet::new();
    let mut most_nodes = 0;
    let mut largest_job = "";
    for plan in &work.plans {
        let mut nodes = 0;
        for component in components(&plan.gang) {
            // With a value, it keeps only other users away.
            if component.options.get("exclusive").is_some_and(String::is_empty) {
                named.extend(component.options.get("nodelist").cloned());
                nodes += component.options.get("nodes").and_then(|count| count.parse().ok()).unwrap_or(1);
            }
        }
        if nodes > most_nodes {
            (most_nodes, largest_job) = (nodes, &plan.job);
        }
    }
    if most_nodes > 0 && scheduler::node_count().await.is_ok_and(|present| present == most_nodes) {
        return Err(Error::misuse(
            format!("job {largest_job} needs every node for itself, and a submission's supervisor needs one too"),
            "use `podwright run`, which has no such supervisor",
        ));
    }
    Ok(named)
}
