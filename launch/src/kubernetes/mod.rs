//! Runs on Kubernetes: a Pod for each rank, and a ConfigMap that is the run's record and owns all else.

mod api;
mod detach;
mod gang_scheduler;
mod logs;
mod objects;
mod pod;
mod rank_state;
mod record;
mod site;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{DeleteParams, ListParams, Preconditions};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

pub use self::api::Cluster;
use crate::backend::{Backend, Filter, RankId, Site};
use crate::error::Error;
use crate::framework::STORAGE_MOUNT;
use crate::logs::Lines;
use crate::record::{Record, Run};

/// The objects of a run's first attempt, in the order in which they are created.
pub fn render(run: &Run) -> Result<Vec<Value>, Error> {
    gang_scheduler::check_shapes(run)?;
    let addresses = objects::addresses(run, 1);
    let mut objects = objects::attempt(run, &addresses)?;
    objects.extend((0..run.gang.ranks.len()).map(|rank| pod::pod(run, rank, &addresses)));
    Ok(objects)
}

#[async_trait]
impl Backend for Cluster {
    async fn list(&self, filter: Filter<'_>) -> Result<Vec<Record>, Error> {
        let mut selector = vec![filter.key.map_or(record::KEY.to_owned(), |key| format!("{}={key:.32}", record::KEY))];
        selector.extend(
            filter.job.map(|(workflow, job)| format!("podwright.io/workflow={workflow},podwright.io/job={job}")),
        );
        let is_wanted = |record: &Record| filter.key.is_none_or(|key| key == record.run.key);
        let params = ListParams::default().labels(&selector.join(","));
        self.list_all(params, |map: ConfigMap| record::read(&map).ok().filter(is_wanted)).await
    }

    async fn load(&self, name: &str) -> Result<Option<Record>, Error> {
        self.record_object(name).await?.map(|map| record::read(&map)).transpose()
    }

    async fn check(&self, run: &Run) -> Result<Vec<String>, Error> {
        objects::attempt(run, &objects::addresses(run, 1))?;
        let warning = gang_scheduler::check_shapes(run)?;
        gang_scheduler::check_installed(self, run).await?;
        Ok(warning.into_iter().collect())
    }

    async fn insert(&self, record: &Record) -> Result<bool, Error> {
        Ok(self.create::<ConfigMap>(&record::object(record)?, None).await?.is_some())
    }

    async fn remove(&self, record: &Record) -> Result<(), Error> {
        let is_same = |map: &ConfigMap| record::read(map).is_ok_and(|stored| stored.run.id == record.run.id);
        let Some(map) = self.record_object(&record.run.name).await?.filter(is_same) else { return Ok(()) };
        let params =
            DeleteParams::background().preconditions(Preconditions { uid: map.metadata.uid, resource_version: None });
        self.delete("v1", "ConfigMap", &record.run.name, &params).await
    }

    fn output_folder(&self, run: &Run) -> Option<String> {
        run.gang.storage.as_ref().map(|_| format!("{STORAGE_MOUNT}/{}", run.output))
    }

    fn has_output(&self, _run: &Run) -> bool {
        true
    }

    async fn detach(&self, record: &Record, image: Option<(&str, Option<&str>)>) -> Result<(), Error> {
        let (image, architecture) = image
            .ok_or_else(|| Error::misuse("there is no image for the supervisor", "set kubernetes.supervisorImage"))?;
        detach::leave_supervisor(self, &record.run, image, architecture).await
    }

    async fn open(&self, record: Record) -> Result<Box<dyn Site>, Error> {
        Ok(Box::new(site::ClusterSite::open(self.clone(), record).await?))
    }

    async fn read_log(&self, run: &Run, id: RankId, ended: &CancellationToken, lines: &mut Lines) -> Result<(), Error> {
        logs::read(self, &run.rank_name(id.attempt, id.rank), ended, lines).await
    }

    async fn log_tail(&self, run: &Run, id: RankId) -> Vec<u8> {
        logs::tail(self, &run.rank_name(id.attempt, id.rank), 40, false).await
    }
}
