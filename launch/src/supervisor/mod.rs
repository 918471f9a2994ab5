//! The loop that sees a run to its end. It records, then acts, and keeps nothing that matters in memory: so two of
//! them, or one that dies halfway, do no harm.

mod blame;
mod decide;
#[cfg(test)]
mod simulation;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

pub use self::blame::SLIM_HOPE_WAIT;
use self::decide::{Step, View, decide};
use crate::backend::{Backend, Observer, RankId, Seen, Site};
use crate::error::{Error, Kind};
use crate::logs::{Followers, LogFilter, last_lines};
use crate::record::{Millis, Phase, Record, Status, now};

/// How to take part in a run.
pub struct Attendance {
    pub observer: Arc<dyn Observer>,
    /// Without this, the run is only watched.
    pub supervise: bool,
    pub logs: Option<LogFilter>,
    /// Return as soon as the ranks exist.
    pub only_launch: bool,
    /// Cancels the run.
    pub cancel: CancellationToken,
    /// Returns, and leaves the run as it is.
    pub leave: CancellationToken,
}

impl Attendance {
    pub fn new(observer: Arc<dyn Observer>) -> Self {
        Self {
            observer,
            supervise: true,
            logs: None,
            only_launch: false,
            cancel: CancellationToken::new(),
            leave: CancellationToken::new(),
        }
    }
}

/// Returns the record as it was last seen.
pub async fn attend(backend: &Arc<dyn Backend>, record: Record, how: &Attendance) -> Result<Record, Error> {
    let follow = |filter: &LogFilter| {
        Followers::new(Arc::clone(backend), Arc::clone(&how.observer), filter.clone(), record.status.attempt)
    };
    let followers = how.logs.as_ref().map(follow);
    let mut site = backend.open(record).await?;
    if how.supervise {
        site.announce()?;
    }
    let mut session = Session {
        backend: &**backend,
        site,
        how,
        followers,
        ranks: Vec::new(),
        shown: None,
        memory: Memory::default(),
    };
    if how.leave.run_until_cancelled(session.run()).await.transpose()?.is_some()
        && let Some(followers) = session.followers.take()
    {
        how.leave.run_until_cancelled(followers.finish()).await;
    }
    Ok(session.site.record().clone())
}

/// What this supervisor has just done. Forgetting it only costs a repetition.
#[derive(Default)]
struct Memory {
    fresh: bool,
    released: Option<u32>,
    refusal: Option<(u32, String)>,
}

struct Session<'a> {
    backend: &'a dyn Backend,
    site: Box<dyn Site>,
    how: &'a Attendance,
    followers: Option<Followers>,
    ranks: Vec<Seen>,
    shown: Option<u64>,
    memory: Memory,
}

impl Session<'_> {
    async fn run(&mut self) -> Result<(), Error> {
        let mut is_away = false;
        loop {
            self.observe(now());
            let Record { run, status } = self.site.record();
            let cancel = self.how.cancel.is_cancelled();
            let Memory { fresh, released, refusal } = &self.memory;
            let refusal =
                refusal.as_ref().filter(|(attempt, _)| *attempt == status.attempt).map(|(_, message)| message.as_str());
            let released = *released == Some(status.attempt);
            let view =
                View { ranks: &self.ranks, fresh: *fresh, released, refusal, cancel, lag: self.site.lag(), now: now() };
            let step = match status.phase {
                Phase::Launched if self.how.only_launch && !cancel => Step::Done,
                _ if self.how.supervise => decide(&run.gang, status, &view),
                Phase::Finished(_) if *fresh => Step::Done,
                Phase::Finished(_) => Step::Refresh,
                _ => Step::Wait,
            };
            if step == Step::Done {
                return Ok(());
            }
            match self.take(step).await {
                Ok(()) => is_away = false,
                Err(error) if error.kind == Kind::Passing => {
                    if !std::mem::replace(&mut is_away, true) {
                        self.how.observer.warn(format!("{error}; the run goes on, and Podwright keeps trying"));
                    }
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn observe(&mut self, now: Millis) {
        let record = self.site.record();
        let before: HashMap<RankId, &Seen> = self.ranks.iter().map(|seen| (seen.id, seen)).collect();
        let mut ranks = self.site.ranks();
        ranks.retain(|seen| seen.id.rank < record.run.gang.ranks.len());
        for seen in &mut ranks {
            let same = before.get(&seen.id).filter(|old| old.state == seen.state && old.stopping == seen.stopping);
            seen.since = same.map_or(now, |old| old.since);
        }
        if ranks != self.ranks || self.shown != Some(record.status.serial) {
            self.how.observer.changed(record, &ranks);
            self.followers.iter_mut().for_each(|followers| followers.update(record, &ranks));
        }
        (self.ranks, self.shown) = (ranks, Some(record.status.serial));
    }

    async fn take(&mut self, step: Step) -> Result<(), Error> {
        let attempt = self.site.record().status.attempt;
        let was_fresh = std::mem::take(&mut self.memory.fresh);
        match step {
            Step::Record(mut status) => {
                self.add_last_lines(&mut status).await;
                self.site.store(status).await?;
            }
            Step::Refresh => {
                self.site.refresh().await?;
                self.memory.fresh = true;
            }
            Step::Create(ranks) => match self.site.create(&ranks, &self.how.cancel).await {
                Err(error) if error.kind != Kind::Passing => {
                    self.memory.refusal = Some((attempt, format!("{error} ({})", error.hint)))
                }
                other => other?,
            },
            Step::Stop(ranks) => self.site.stop(&ranks).await?,
            Step::Abandon(ranks) => self.site.abandon(&ranks).await?,
            Step::Release => {
                self.site.release(attempt).await?;
                self.memory = Memory { fresh: was_fresh, released: Some(attempt), refusal: None };
            }
            Step::Wait | Step::Done => self.site.wait().await?,
        }
        Ok(())
    }

    /// The record keeps them, since the log may be gone by the time someone asks.
    async fn add_last_lines(&mut self, status: &mut Status) {
        let Record { run, status: before } = self.site.record().clone();
        let Some(cause) = status.causes.last_mut().filter(|cause| before.causes.last() != Some(cause)) else { return };
        if let Some(rank) = cause.rank {
            cause.last_lines = last_lines(&self.backend.log_tail(&run, RankId { attempt: cause.attempt, rank }).await);
        }
    }
}
