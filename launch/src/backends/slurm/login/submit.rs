//! Gives a run one live job, however many callers ask and whichever reply is lost.
//!
//! `sbatch` has no key that makes it safe to repeat. So the right to call it is claimed first, a job whose id was never
//! stored is found by its name, and a job that is not the claim's ends before it starts a rank.

use super::Server;
use crate::backends::slurm::components::{Options, components};
use crate::backends::slurm::ledger::{Claims, JobClaim};
use crate::backends::slurm::{scheduler, script};
use crate::error::Error;
use crate::rank::Millis;
use crate::record::{Run, now};

/// How long the holder of a claim has to store its job's id.
const CLAIM_LASTS: Millis = 120_000;
/// Until then, the holder is not even suspected.
const LOOK_FOR_JOB_AFTER: Millis = 3_000;

pub(super) fn all_options(run: &Run) -> Options {
    components(run.gang()).into_iter().flat_map(|component| component.options).collect()
}

pub(super) enum JobSearch {
    Live(u64),
    /// The claim's holder may still store an id.
    BeingSubmitted,
    /// In the queue, and not yet in the claim.
    Unrecorded(u64),
    /// A new one may be claimed.
    Missing {
        next_serial: u64,
    },
}

impl Server {
    pub(super) async fn find_job(&self, claims: &Claims, job_name: &str) -> Result<JobSearch, Error> {
        let earlier = claims.read()?;
        match &earlier {
            Some(JobClaim { id: Some(id), .. }) if !self.queue.job(*id).await?.has_ended() => {
                return Ok(JobSearch::Live(*id));
            }
            Some(JobClaim { id: None, claimed_at, .. }) => {
                let age = now().saturating_sub(*claimed_at);
                if age < LOOK_FOR_JOB_AFTER {
                    return Ok(JobSearch::BeingSubmitted);
                }
                if let Some(id) = scheduler::live_job_named(job_name).await? {
                    return Ok(JobSearch::Unrecorded(id));
                }
                if age < CLAIM_LASTS {
                    tokio::time::sleep(std::time::Duration::from_millis(LOOK_FOR_JOB_AFTER)).await;
                    return Ok(JobSearch::BeingSubmitted);
                }
            }
            _ => {}
        }
        Ok(JobSearch::Missing { next_serial: earlier.map_or(0, |claim| claim.serial + 1) })
    }

    /// False if another caller was first.
    pub(super) fn claim(&self, claims: &Claims, serial: u64) -> Result<bool, Error> {
        claims.write(&JobClaim { serial, id: None, claimed_at: now(), program: self.program.clone() })
    }

    pub(super) async fn submit(&self, run: &Run) -> Result<(), Error> {
        let _submitting = self.submitting.read().await;
        let name = &run.name;
        let claims = self.root.claims(name);
        let serial = match self.find_job(&claims, &script::job_name(run)).await? {
            JobSearch::Live(_) | JobSearch::BeingSubmitted => return Ok(()),
            JobSearch::Unrecorded(id) => return self.adopt(run, id).await,
            JobSearch::Missing { next_serial } => next_serial,
        };
        let status = self.root.read_status(name)?;
        if status.is_finished() || status.phase.is_stopping() {
            return Ok(());
        }
        if !run.gang().passed_names().is_empty() && !self.root.variables_file(name).exists() {
            return Err(Error::transient("the values of `passEnv` have not arrived", "run the same command again"));
        }
        if !self.claim(&claims, serial)? {
            return Ok(());
        }
        match scheduler::submit(&script::batch_script(run, &self.root, &self.program), &all_options(run), &[]).await? {
            Some(id) => self.adopt(run, id).await,
            None => Err(Error::transient("sbatch printed no job id", "look for the job with `squeue --me`")),
        }
    }

    async fn adopt(&self, run: &Run, id: u64) -> Result<(), Error> {
        self.queue.note_submitted(id).await;
        let is_wanted = || {
            let is_own = self.root.confirm_job(&run.name, id)?;
            let status = self.root.read_status(&run.name)?;
            // A job that has had a supervisor ends by itself.
            let has_started = self.root.read_table(&run.name)?.is_some_and(|table| table.job == id);
            Ok(is_own && (has_started || !(status.is_finished() || status.phase.is_stopping())))
        };
        let is_wanted = is_wanted();
        if !matches!(is_wanted, Ok(true)) {
            scheduler::cancel(id).await?;
        }
        is_wanted.map(drop)
    }

    pub(super) async fn cancel_job(&self, run: &Run) -> Result<(), Error> {
        let id = match self.root.read_claim(&run.name)? {
            Some(JobClaim { id: Some(id), .. }) => Some(id),
            // Without Slurm's word, the job ends by itself as soon as it starts.
            Some(_) => scheduler::live_job_named(&script::job_name(run)).await.unwrap_or(None),
            None => None,
        };
        if let Some(id) = id
            && !self.queue.job(id).await?.has_ended()
        {
            scheduler::cancel(id).await?;
            self.queue.look_soon().await;
        }
        Ok(())
    }
}
