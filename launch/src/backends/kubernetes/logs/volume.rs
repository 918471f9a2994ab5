//! Long logs on a run's `storage`, below its output folder. A short-lived pod of Podwright's reaches them.
//!
//! A small ConfigMap marks each attempt that has any, and names that pod's image. So a reader needs no registry, and
//! starts no pod for an ordinary run.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::cursor::Cursor;
use super::replay::replay;
use super::spool::{Segment, is_last_segment};
use crate::backend::{BackendSettings, OwnImageSource};
use crate::backends::kubernetes::api::Cluster;
use crate::backends::kubernetes::objects::object;
use crate::backends::kubernetes::record::UNPACKED_LIMIT;
use crate::backends::kubernetes::storage_pod;
use crate::error::Error;
use crate::observer::LineBuffer;
use crate::plan::SupervisorImage;
use crate::rank::RankId;
use crate::record::Run;
use crate::storage::{Storage, StorageOptions};

fn folder(run: &Run, id: RankId) -> PathBuf {
    let RankId { attempt, rank, restart } = id;
    format!("{}/.podwright-logs/{}-{}/attempt-{attempt}/rank-{rank}-{restart}", run.output, run.name, run.id).into()
}

fn marker_name(run: &Run, attempt: u32) -> String {
    format!("{}.on-volume", run.object_name(attempt, "saved"))
}

/// Where a supervisor gets the image of the pod.
#[derive(Clone)]
pub(super) struct ImageFinder {
    /// A supervisor that has none is in the cluster itself.
    source: Option<OwnImageSource>,
}

impl ImageFinder {
    pub(super) fn new(settings: &BackendSettings) -> Self {
        Self { source: settings.own_image.clone() }
    }

    pub(super) async fn find(&self, cluster: &Cluster, run: &Arc<Run>) -> Result<SupervisorImage, Error> {
        if let Some(image) = &run.plan.supervisor_image {
            return Ok(image.clone());
        }
        let image = match &self.source {
            Some(source) => source(Arc::clone(run)).await,
            None => image_of_own_pod(cluster).await.ok_or_else(|| "its pod is unknown".to_owned()),
        };
        image.map_err(|cause| Error::new(format!("there is no image of Podwright: {cause}"), "check --registry"))
    }
}

async fn image_of_own_pod(cluster: &Cluster) -> Option<SupervisorImage> {
    let name = std::env::var("HOSTNAME").ok()?;
    let api = cluster.api::<Pod>();
    let spec = cluster.call("read the supervisor's Pod", || api.get(&name)).await.ok()?.spec?;
    let architecture = spec.node_selector.and_then(|mut selector| selector.remove("kubernetes.io/arch"));
    Some(SupervisorImage { name: spec.containers.into_iter().next()?.image?, architecture })
}

/// What a supervisor's Role needs in order to write the run's long logs. An account can pass on only the rights that it
/// has, and the run can do without this one.
pub(crate) async fn supervisor_rule(cluster: &Cluster, run: &Run) -> Option<Value> {
    run.gang().storage.as_ref()?;
    let rule = json!({"apiGroups": [""], "resources": ["pods/exec"], "verbs": ["get", "create"]});
    let role =
        object(run, "rbac.authorization.k8s.io/v1", "Role", &run.object_name(0, "logs"), json!({"rules": [rule]}));
    cluster.dry_run_create(&role).await.is_ok().then_some(rule)
}

/// Takes up a file that a broken write has left.
pub(super) async fn write(storage: &mut Storage, run: &Run, id: RankId, segment: &Segment) -> Result<(), Error> {
    let path = folder(run, id).join(&segment.name);
    let size = storage.append(&path, 0, &segment.packed).await?;
    if let Some(rest) = segment.packed.get(size as usize..).filter(|rest| !rest.is_empty()) {
        storage.append(&path, size, rest).await?;
    }
    Ok(())
}

pub(super) async fn mark(
    cluster: &Cluster,
    run: &Run,
    attempt: u32,
    image: &SupervisorImage,
    owner: &ConfigMap,
) -> Result<(), Error> {
    let mut data = BTreeMap::from([("image", &image.name)]);
    data.extend(image.architecture.as_ref().map(|architecture| ("architecture", architecture)));
    let marker = object(run, "v1", "ConfigMap", &marker_name(run, attempt), json!({"immutable": true, "data": data}));
    cluster.create::<IgnoredAny>(marker, Some(owner)).await.map(drop)
}

async fn marked_image(cluster: &Cluster, run: &Run, attempt: u32) -> Result<Option<SupervisorImage>, Error> {
    let api = cluster.api::<ConfigMap>();
    let name = marker_name(run, attempt);
    let mut data =
        cluster.call("read a ConfigMap", || api.get_opt(&name)).await?.and_then(|map| map.data).unwrap_or_default();
    Ok(data.remove("image").map(|name| SupervisorImage { name, architecture: data.remove("architecture") }))
}

/// How much of a log the volume has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Found {
    Nothing,
    Start,
    Whole,
}

/// Reads all of a run's logs through one pod.
#[derive(Default)]
pub(super) struct VolumeReader {
    /// By the run's id. A storage that has failed is not tried again for each rank.
    storages: Mutex<BTreeMap<String, Result<Storage, Error>>>,
    readers: AtomicUsize,
}

impl VolumeReader {
    pub(super) async fn read(
        &self,
        cluster: &Cluster,
        run: &Run,
        id: RankId,
        cursor: &mut Cursor,
        lines: &mut LineBuffer,
    ) -> Found {
        if run.gang().storage.is_none() || !lines.view().with_archive {
            return Found::Nothing;
        }
        self.readers.fetch_add(1, Ordering::Relaxed);
        let found = self.read_segments(cluster, run, id, cursor, lines).await;
        self.readers.fetch_sub(1, Ordering::Relaxed);
        found.unwrap_or_else(|error| {
            lines.warn(&format!("may have a gap: its part on the volume cannot be read: {error} ({})", error.hint));
            if cursor.latest().is_some() { Found::Start } else { Found::Nothing }
        })
    }

    async fn read_segments(
        &self,
        cluster: &Cluster,
        run: &Run,
        id: RankId,
        cursor: &mut Cursor,
        lines: &mut LineBuffer,
    ) -> Result<Found, Error> {
        let Some(image) = marked_image(cluster, run, id.attempt).await? else { return Ok(Found::Nothing) };
        let options = StorageOptions { image: Some(image), is_writable: false, observer: lines.observer() };
        self.storages.lock().await.entry(run.id.clone()).or_insert_with(|| storage_pod::open(cluster, run, options));

        let folder = folder(run, id);
        let entries = self.with_storage(run, async |storage| storage.list(&folder).await).await?;
        let mut names: Vec<String> = Vec::new();
        for entry in entries.unwrap_or_default() {
            names.extend(entry.path.as_path().file_name().and_then(|name| name.to_str()).map(str::to_owned));
        }
        names.retain(|name| name.ends_with(".gz"));
        names.sort();
        let mut found = Found::Nothing;
        for name in names {
            let path = folder.join(&name);
            let packed = self.with_storage(run, async |storage| storage.read(&path, 0, UNPACKED_LIMIT).await).await?;
            let packed = packed.unwrap_or_default();
            let mut text = Vec::new();
            let is_intact =
                flate2::read::GzDecoder::new(&packed[..]).take(UNPACKED_LIMIT).read_to_end(&mut text).is_ok();
            if !is_intact {
                lines.warn(&format!("may have a gap: {} on the volume is damaged", path.display()));
                continue;
            }
            replay(&text, cursor, lines).await;
            found = if found == Found::Whole || is_last_segment(&name) { Found::Whole } else { Found::Start };
        }
        Ok(found)
    }

    async fn with_storage<T>(
        &self,
        run: &Run,
        call: impl AsyncFnOnce(&mut Storage) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut storages = self.storages.lock().await;
        let Some(slot) = storages.get_mut(&run.id) else { return Err(Error::new("it was closed", "try again")) };
        let storage = slot.as_mut().map_err(|error| error.clone())?;
        let result = call(storage).await;
        if let Err(error) = &result {
            storage.close().await;
            *slot = Err(error.clone());
        }
        result
    }

    /// Ends the pods, unless a log is being read. A later read starts them again.
    pub(super) async fn close(&self) {
        let mut storages = self.storages.lock().await;
        if self.readers.load(Ordering::Relaxed) == 0 {
            for storage in storages.values_mut().flatten() {
                storage.close().await;
            }
        }
    }
}
