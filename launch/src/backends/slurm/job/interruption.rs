//! Why Slurm takes an allocation away, and when its time limit will.

use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::backends::slurm::scheduler::{self, Job, JobState};
use crate::rank::Fault;

/// Slurm kills what is left some 30 s after its signal, and the cause must be stored by then.
const ANSWER_WITHIN: Duration = Duration::from_secs(8);
/// Beyond `stopGrace`, for storing the outcome and requeueing.
const SPARE_TIME: Duration = Duration::from_secs(10);
/// Spares the controller a question from each short job. The shortest limit is a minute.
const FIRST_LOOK_AFTER: Duration = Duration::from_secs(5);
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Disruption {
    pub fault: Fault,
    pub detail: String,
    /// Whether Slurm has put the job back in the queue already.
    pub is_requeued: bool,
}

#[derive(Debug, PartialEq)]
pub(super) enum SignalCause {
    Disruption(Disruption),
    /// `scancel`.
    Cancellation,
    /// The job goes on, so the signal was for single processes.
    Stray,
}

impl Disruption {
    pub(super) fn new(fault: Fault, detail: String) -> Self {
        Self { fault, detail, is_requeued: false }
    }

    pub(super) fn time_limit(job: u64) -> Self {
        Self::new(Fault::Evicted, format!("Slurm job {job} reached its time limit"))
    }
}

/// A SIGTERM says nothing of its cause.
pub(super) async fn cause_of_signal(id: u64, own_requeues: u32) -> SignalCause {
    // Slurm signals the steps and then this process with its children, so it may well kill the first squeue.
    let ask = async {
        loop {
            match scheduler::job(id).await {
                Ok(job) => return job,
                Err(_) => sleep(Duration::from_millis(500)).await,
            }
        }
    };
    match timeout(ANSWER_WITHIN, ask).await {
        Ok(job) => explain(&job, own_requeues),
        Err(_) => SignalCause::Disruption(Disruption::new(Fault::Evicted, format!("Slurm signalled job {id}"))),
    }
}

fn explain(job: &Job, own_requeues: u32) -> SignalCause {
    let id = job.id;
    let is_requeued = job.requeues > own_requeues || job.state == JobState::Pending;
    let disruption = if job.is_preempted {
        Disruption::new(Fault::Preempted, format!("Slurm gave the nodes of job {id} to another job"))
    } else if job.is_past_time_limit() {
        Disruption::time_limit(id)
    } else if job.has_lost_a_node() {
        Disruption::new(Fault::Evicted, format!("Slurm job {id} lost a node"))
    } else if is_requeued {
        Disruption::new(Fault::Evicted, format!("Slurm requeued job {id}"))
    } else if job.state == JobState::Running {
        return SignalCause::Stray;
    } else {
        return SignalCause::Cancellation;
    };
    SignalCause::Disruption(Disruption { is_requeued, ..disruption })
}

/// Returns when the ranks must be told to stop, so that they have their grace before the job's time limit. With a
/// limit that is too short for that, they get half of it.
pub(super) async fn time_limit_nears(id: u64, grace: Duration) {
    let began = Instant::now();
    sleep(FIRST_LOOK_AFTER).await;
    let mut planned = None;
    loop {
        // It is asked again when the time has come, since an administrator may have raised the limit.
        let due = match timeout(ANSWER_WITHIN, scheduler::job(id)).await {
            Ok(Ok(Job { time_left: Some(left), is_preempted: false, .. })) => {
                let limit = began.elapsed() + left;
                *planned.insert(began + limit - (grace + SPARE_TIME).min(limit / 2))
            }
            Ok(Ok(_)) => return std::future::pending().await,
            _ => planned.unwrap_or(Instant::now() + ASK_AGAIN_AFTER),
        };
        if due <= Instant::now() + Duration::from_secs(2) {
            return;
        }
        sleep_until(due).await;
    }
}

/// For a job that can begin again at any time, and must outlast any limit.
pub(in crate::backends::slurm) async fn requeue_before_time_limit(id: u64) {
    time_limit_nears(id, Duration::from_secs(20)).await;
    while scheduler::requeue(id).await.is_err() {
        sleep(Duration::from_secs(5)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_job_that_ends_for_no_other_reason_was_cancelled() {
        let completing = Job::new(7, JobState::Completing);
        let fault = |job: Job| match explain(&job, 1) {
            SignalCause::Disruption(disruption) => Some((disruption.fault, disruption.is_requeued)),
            _ => None,
        };
        assert_eq!(explain(&Job { requeues: 1, ..completing.clone() }, 1), SignalCause::Cancellation);
        assert_eq!(explain(&Job::new(7, JobState::Running), 0), SignalCause::Stray);
        assert_eq!(fault(Job { requeues: 2, ..completing.clone() }), Some((Fault::Evicted, true)));
        assert_eq!(fault(Job { is_preempted: true, ..completing.clone() }), Some((Fault::Preempted, false)));
        assert_eq!(fault(Job { reason: "TimeLimit".to_owned(), ..completing }), Some((Fault::Evicted, false)));
    }
}
