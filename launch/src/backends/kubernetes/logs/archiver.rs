//! Moves a supervisor's spools to the volume, in the background, so that neither a restart nor a reader waits for it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use k8s_openapi::api::core::v1::ConfigMap;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::task::JoinSet;

use super::spool::Spool;
use super::volume::{self, ImageFinder};
use crate::backends::kubernetes::api::Cluster;
use crate::backends::kubernetes::storage_pod;
use crate::error::Error;
use crate::observer::Observer;
use crate::plan::SupervisorImage;
use crate::rank::{RankId, RankStatus};
use crate::record::{Run, RunRecord};
use crate::storage::{Storage, StorageOptions};

const FIRST_RETRY_AFTER: Duration = Duration::from_secs(15);
const LONGEST_RETRY_PAUSE: Duration = Duration::from_secs(600);
/// How long a run's end waits for its logs.
const FINISH_WITHIN: Duration = Duration::from_secs(120);

type Spools = BTreeMap<RankId, Arc<Mutex<Spool>>>;

pub(super) struct Archiver {
    writer: Writer,
    spools: Spools,
    /// At most one.
    writes: JoinSet<Result<(), Error>>,
    retry_at: Instant,
    /// Zero unless the last write failed.
    retry_pause: Duration,
}

#[derive(Clone)]
struct Writer {
    cluster: Cluster,
    run: Arc<Run>,
    images: ImageFinder,
    image: Arc<OnceCell<SupervisorImage>>,
}

impl Archiver {
    pub(super) fn new(cluster: Cluster, run: Arc<Run>, images: ImageFinder) -> Self {
        Self {
            writer: Writer { cluster, run, images, image: Arc::default() },
            spools: Spools::new(),
            writes: JoinSet::new(),
            retry_at: Instant::now(),
            retry_pause: Duration::ZERO,
        }
    }

    pub(super) fn add(&mut self, id: RankId, spool: Arc<Mutex<Spool>>) {
        self.spools.insert(id, spool);
    }

    /// Returns the error of a write that has failed, unless the one before it failed too.
    pub(super) fn update(&mut self, attempt: u32, owner: &ConfigMap) -> Option<Error> {
        let mut news = None;
        match self.writes.try_join_next() {
            Some(Ok(Err(error))) => {
                news = Some(error).filter(|_| self.retry_pause.is_zero());
                self.retry_pause = (2 * self.retry_pause).clamp(FIRST_RETRY_AFTER, LONGEST_RETRY_PAUSE);
                self.retry_at = Instant::now() + self.retry_pause;
            }
            Some(_) => self.retry_pause = Duration::ZERO,
            None => {}
        }
        // A volume that keeps failing must not fill the memory.
        let oldest_kept = attempt.saturating_sub(if self.retry_pause.is_zero() { 4 } else { 1 });
        self.spools.retain(|id, spool| id.attempt >= oldest_kept && !spool.lock().is_done());
        if self.writes.is_empty() && Instant::now() >= self.retry_at && is_any_due(&self.spools) {
            self.writes.spawn(self.writer.clone().write(self.spools.clone(), owner.clone()));
        }
        news
    }

    /// For a run that is ending. What cannot be written is given up; the saved end of its log says that it has a gap.
    pub(super) async fn finish(&mut self, owner: &ConfigMap) {
        let spools = std::mem::take(&mut self.spools);
        let write_rest = async {
            self.writes.join_next().await;
            if is_any_due(&spools) {
                _ = self.writer.clone().write(spools, owner.clone()).await;
            }
        };
        _ = tokio::time::timeout(FINISH_WITHIN, write_rest).await;
        self.writes = JoinSet::new();
    }
}

fn is_any_due(spools: &Spools) -> bool {
    spools.values().any(|spool| spool.lock().is_due())
}

impl Writer {
    async fn write(self, spools: Spools, owner: ConfigMap) -> Result<(), Error> {
        let image = self.image.get_or_try_init(|| self.images.find(&self.cluster, &self.run)).await?;
        let options = StorageOptions { image: Some(image.clone()), is_writable: true, observer: Arc::new(Unheard) };
        let mut storage = storage_pod::open(&self.cluster, &self.run, options)?;
        let result = self.write_through(&mut storage, &spools, image, &owner).await;
        storage.close().await;
        result
    }

    async fn write_through(
        &self,
        storage: &mut Storage,
        spools: &Spools,
        image: &SupervisorImage,
        owner: &ConfigMap,
    ) -> Result<(), Error> {
        let mut marked = BTreeSet::new();
        while is_any_due(spools) {
            for (&id, spool) in spools {
                let segments = spool.lock().segments_to_write();
                for segment in segments {
                    volume::write(storage, &self.run, id, &segment).await?;
                    if marked.insert(id.attempt) {
                        volume::mark(&self.cluster, &self.run, id.attempt, image, owner).await?;
                    }
                    spool.lock().note_written(&segment);
                }
            }
        }
        Ok(())
    }
}

/// Why the pod waits matters only if it never starts, and then the error says it.
struct Unheard;

#[async_trait]
impl Observer for Unheard {
    fn changed(&self, _: &RunRecord, _: &[RankStatus]) {}
    fn note(&self, _: String) {}
    fn warn(&self, _: String) {}
    async fn output(&self, _: &Run, _: usize, _: Vec<u8>) {}
}
