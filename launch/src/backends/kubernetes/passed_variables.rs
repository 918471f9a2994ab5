//! The Secret that holds the values of a run's `passEnv`. It serves all attempts, and goes when the run ends.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::DeleteParams;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::api::Cluster;
use super::objects::object;
use crate::caller_variables::CallerVariables;
use crate::error::Error;
use crate::record::Run;

/// `None` for a run that passes nothing.
pub(super) fn secret_name(run: &Run) -> Option<String> {
    run.gang().any_settings(|settings| !settings.pass_env.is_empty()).then(|| run.object_name(0, "env"))
}

pub(super) fn secret(run: &Run, variables: &CallerVariables) -> Option<Value> {
    let data: Value = variables.expose().map(|(name, value)| (name, json!(ByteString(value.into())))).collect();
    Some(object(run, "v1", "Secret", &secret_name(run)?, json!({"immutable": true, "data": data})))
}

/// The entries for a container's `env`.
pub(super) fn references(run: &Run, rank: usize) -> Vec<Value> {
    let names = &run.gang().shape(rank).settings.pass_env;
    let reference =
        |name| json!({"name": name, "valueFrom": {"secretKeyRef": {"name": secret_name(run), "key": name}}});
    names.iter().map(reference).collect()
}

/// Of two commands that launch the same run, the first one's values stay.
pub(super) async fn create(
    cluster: &Cluster,
    run: &Run,
    variables: &CallerVariables,
    owner: &ConfigMap,
) -> Result<(), Error> {
    if let Some(secret) = secret(run, variables) {
        cluster.create::<IgnoredAny>(secret, Some(owner)).await?;
    }
    Ok(())
}

/// An account that may not delete it can still end the run. The Secret then goes with the record.
pub(super) async fn delete(cluster: &Cluster, run: &Run) -> Result<(), Error> {
    let Some(name) = secret_name(run) else { return Ok(()) };
    match cluster.delete("v1", "Secret", &name, &DeleteParams::default()).await {
        Err(error) if error.is_transient() => Err(error),
        _ => Ok(()),
    }
}
