//! The owner of a resumed output folder, as a ConfigMap. It goes when its owner's record does.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams};
use serde::de::IgnoredAny;
use serde_json::json;

use super::api::{Cluster, none_on_status, owned_by};
use super::{objects, record};
use crate::error::Error;
use crate::record::Run;

const OWNER_FIELD: &str = "owner";

/// A run's name has no dot, so this is none.
fn object_name(output: &str) -> String {
    format!("{output}.owner")
}

async fn fetch(cluster: &Cluster, output: &str) -> Result<Option<ConfigMap>, Error> {
    let api = cluster.api::<ConfigMap>();
    let name = object_name(output);
    cluster.call("read the owner of an output folder", || api.get_opt(&name)).await
}

fn owner_in(map: &ConfigMap) -> Option<&str> {
    map.data.as_ref()?.get(OWNER_FIELD).map(String::as_str)
}

pub(super) async fn read(cluster: &Cluster, output: &str) -> Result<Option<String>, Error> {
    Ok(fetch(cluster, output).await?.as_ref().and_then(owner_in).map(str::to_owned))
}

pub(super) async fn swap(cluster: &Cluster, run: &Run, expected: Option<&str>) -> Result<bool, Error> {
    let Some(record) = record::fetch(cluster, &run.name).await? else {
        return Err(Error::new(format!("run {} was deleted from the cluster", run.name), "launch it again"));
    };
    let name = object_name(&run.output);
    let mut object = objects::object(run, "v1", "ConfigMap", &name, json!({"data": {OWNER_FIELD: run.identity()}}));
    object["metadata"]["ownerReferences"] = owned_by(&record);
    let Some(current) = fetch(cluster, &run.output).await? else {
        return Ok(expected.is_none() && cluster.create::<IgnoredAny>(object, None).await?.is_some());
    };
    if owner_in(&current) != expected {
        return Ok(false);
    }
    // The server refuses the patch if the object has changed since this version.
    object["metadata"]["resourceVersion"] = json!(current.metadata.resource_version);
    let api = cluster.api::<ConfigMap>();
    let patch = Patch::Merge(object);
    let send = async || {
        let patched = api.patch(&name, &PatchParams::default(), &patch).await;
        none_on_status(404, none_on_status(409, patched)).map(Option::flatten)
    };
    Ok(cluster.call("claim an output folder", send).await?.is_some())
}
