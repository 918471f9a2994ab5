//! The user's jobs, from one `squeue` for all runs. It is asked less and less often, since files say when ranks start
//! and end, and only a job that waits or is lost needs Slurm's word.

use std::collections::HashMap;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::backends::slurm::scheduler::{self, Job, JobEnd, JobState};
use crate::error::Error;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Queue(Mutex<Listing>);

#[derive(Default)]
struct Listing {
    jobs: HashMap<u64, Job>,
    /// When the last `squeue` that succeeded began.
    read_at: Option<Instant>,
    asked_at: Option<Instant>,
    pause: Duration,
}

impl Queue {
    /// For a job that is known to have been submitted.
    pub(super) async fn job(&self, id: u64) -> Result<Job, Error> {
        let known_at = Instant::now();
        let mut listing = self.0.lock().await;
        if listing.asked_at.is_none_or(|at| at.elapsed() >= listing.pause) {
            let result = listing.read().await;
            // The controller may be restarting, while the jobs run on.
            if !listing.jobs.contains_key(&id) {
                result?;
            }
        }
        // That a job is missing means something only in a listing that is younger than the job.
        if !listing.jobs.contains_key(&id) && listing.read_at.is_none_or(|at| at < known_at) {
            sleep_until(listing.asked_at.unwrap_or(known_at) + FIRST_PAUSE).await;
            listing.read().await?;
        }
        Ok(listing.jobs.entry(id).or_insert(Job::new(id, JobState::Ended(JobEnd::Forgotten))).clone())
    }

    pub(super) async fn note_submitted(&self, id: u64) {
        let mut listing = self.0.lock().await;
        listing.jobs.insert(id, Job::new(id, JobState::Pending));
        listing.asked_at.get_or_insert_with(Instant::now);
        listing.pause = FIRST_PAUSE;
    }

    /// For when a job is about to change.
    pub(super) async fn look_soon(&self) {
        self.0.lock().await.pause = FIRST_PAUSE;
    }
}

impl Listing {
    async fn read(&mut self) -> Result<(), Error> {
        let began = Instant::now();
        let result = scheduler::jobs("--me").await;
        self.asked_at = Some(Instant::now());
        self.pause = self.pause.mul_f32(1.5).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        let mut jobs = result?;
        for (id, old) in self.jobs.drain() {
            let end = if let JobState::Ended(end) = old.state { end } else { JobEnd::Forgotten };
            jobs.entry(id).or_insert(Job { state: JobState::Ended(end), ..old });
        }
        self.jobs = jobs;
        self.read_at = Some(began);
        Ok(())
    }
}
