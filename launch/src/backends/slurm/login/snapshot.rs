//! Joins a run's files with Slurm's word on its job.

use std::time::{Duration, Instant};

use super::Server;
use crate::backend::BatchJob;
use crate::backends::machine::log_reader;
use crate::backends::slurm::ledger::RankTable;
use crate::backends::slurm::protocol::{Outlook, Raw, Snapshot};
use crate::backends::slurm::scheduler::{Job, JobEnd, JobState};
use crate::error::Error;
use crate::last_lines::last_lines;
use crate::rank::Fault;
use crate::stored::encode_status;

const LONGEST_WAIT: Duration = Duration::from_millis(900);

/// Files on a shared file system are looked at often only just after a change.
pub(super) fn poll_pause(unchanged_for: Duration) -> Duration {
    (unchanged_for / 20).clamp(Duration::from_millis(5), Duration::from_millis(450))
}

impl Server {
    pub(super) async fn watch(&self, run: &str, unless: Option<u64>) -> Result<Snapshot, Error> {
        let began = Instant::now();
        loop {
            let snapshot = self.snapshot(run).await?;
            if unless != Some(snapshot.digest()) || began.elapsed() >= LONGEST_WAIT {
                return Ok(snapshot);
            }
            let changed_at = self.root.run_folder(run).metadata().and_then(|folder| folder.modified());
            let unchanged_for = changed_at.map_or(Duration::MAX, |at| at.elapsed().unwrap_or(began.elapsed()));
            tokio::time::sleep(poll_pause(unchanged_for).min(LONGEST_WAIT.saturating_sub(began.elapsed()))).await;
        }
    }

    /// Slurm is asked first. So if the job has ended, the files hold all that its supervisor wrote.
    pub(super) async fn snapshot(&self, run: &str) -> Result<Snapshot, Error> {
        let mut job = None;
        if let Some(id) = self.root.read_claim(run)?.and_then(|claim| claim.id) {
            job = Some(match self.root.read_status(run)?.is_finished() {
                true => Job::new(id, JobState::Ended(JobEnd::Forgotten)),
                false => self.queue.job(id).await?,
            });
        }
        let status = self.root.read_status(run)?;
        let mut table = self.root.read_table(run)?.unwrap_or_default();
        let mut outlook = Outlook::NoJob;
        let last_words = || last_lines(&log_reader::tail(&self.root.job_log(run)));
        if let Some(job) = &job {
            outlook = outlook_of(job, &table, last_words);
            // The job has changed since it was read, so there is no knowing what became of the table's.
            if table.job != job.id && self.root.read_claim(run)?.is_some_and(|claim| claim.id == Some(table.job)) {
                return Box::pin(self.snapshot(run)).await;
            }
        }
        if outlook != Outlook::Supervised && table.ranks.iter().any(|rank| rank.is_alive) {
            let (fault, detail) = loss(job.as_ref(), &table, last_words);
            table.end_live_ranks(fault, &detail);
        }
        let is_waiting = matches!(outlook, Outlook::Queued | Outlook::OverLimit);
        let job = job
            .map(|job| BatchJob { id: job.id, waits_for: Some(job.reason).filter(|it| is_waiting && !it.is_empty()) });
        Ok(Snapshot { status: Raw(encode_status(&status)), table, job, outlook })
    }
}

/// `job` may be some seconds old, and the table is not.
fn outlook_of(job: &Job, table: &RankTable, last_words: impl Fn() -> Vec<String>) -> Outlook {
    let had_supervisor = table.job == job.id;
    let is_open = had_supervisor && !table.is_closed;
    match job.state {
        JobState::Ended(JobEnd::Cancelled) => Outlook::Cancelled,
        JobState::Ended(JobEnd::Preempted | JobEnd::NodeFailed) => Outlook::NoJob,
        JobState::Ended(_) if had_supervisor => Outlook::NoJob,
        JobState::Ended(end) => Outlook::Broken(why_broken(job.id, end, &last_words())),
        // Until a job has completed, its ranks may be saving their work.
        JobState::Completing if is_open => Outlook::Supervised,
        _ if is_open && table.requeues >= job.requeues => Outlook::Supervised,
        JobState::Pending if job.can_never_start() => Outlook::OverLimit,
        JobState::Running if !had_supervisor || table.requeues < job.requeues => Outlook::Starting,
        JobState::Pending | JobState::Running | JobState::Completing => Outlook::Queued,
    }
}

pub(super) fn why_broken(id: u64, end: JobEnd, last_words: &[String]) -> String {
    if !last_words.is_empty() {
        return format!("Slurm job {id} ended at once: {}", last_words.join("; "));
    }
    let or_cancelled = if end == JobEnd::Forgotten { ", or it was cancelled in the queue" } else { "" };
    format!(
        "Slurm job {id} ended and wrote nothing: its node cannot write to `slurm.root`, which all nodes must share{or_cancelled}"
    )
}

/// Why the table's supervisor is gone without a word.
fn loss(job: Option<&Job>, table: &RankTable, last_words: impl Fn() -> Vec<String>) -> (Fault, String) {
    let id = table.job;
    let node = &table.supervisor_node;
    match job.filter(|job| job.id == id).map(|job| job.state) {
        Some(JobState::Ended(JobEnd::Preempted)) => (Fault::Preempted, format!("Slurm ended job {id}")),
        Some(JobState::Ended(JobEnd::TimeLimit)) => (Fault::Evicted, format!("Slurm job {id} reached its time limit")),
        Some(JobState::Ended(JobEnd::OutOfMemory)) => (Fault::OutOfMemory, format!("Slurm ended job {id}")),
        Some(JobState::Ended(JobEnd::Exited | JobEnd::Cancelled | JobEnd::Forgotten)) | None => {
            let said = last_words().pop().map_or_else(String::new, |line| format!(": {line}"));
            (Fault::Deleted, format!("Slurm job {id} ended while it ran{said}"))
        }
        // A supervisor that is requeued for any other reason has time to say so.
        Some(_) => (Fault::NodeLost, format!("Slurm job {id} lost {node}, where its supervisor ran")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_supervisor_counts_as_lost_only_once_slurm_has_moved_on() {
        let open = RankTable { job: 7, ..RankTable::default() };
        let closed = RankTable { is_closed: true, ..open.clone() };
        let outlook =
            |state, requeues, table: &RankTable| outlook_of(&Job { requeues, ..Job::new(7, state) }, table, Vec::new);
        // The listing is older than the table.
        assert_eq!(outlook(JobState::Pending, 0, &open), Outlook::Supervised);
        assert_eq!(outlook(JobState::Completing, 1, &open), Outlook::Supervised);
        assert_eq!(outlook(JobState::Pending, 1, &open), Outlook::Queued);
        assert_eq!(outlook(JobState::Running, 1, &open), Outlook::Starting);
        assert_eq!(outlook(JobState::Running, 0, &closed), Outlook::Queued);
        assert_eq!(outlook(JobState::Ended(JobEnd::Forgotten), 0, &open), Outlook::NoJob);
        assert!(matches!(outlook(JobState::Ended(JobEnd::Exited), 0, &RankTable::default()), Outlook::Broken(_)));
    }
}
