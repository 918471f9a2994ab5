//! A run's record as a ConfigMap. Both parts are compressed, so that thousands of ranks fit.

use std::io::{Read, Write};
use std::sync::Arc;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

use super::api::Cluster;
use super::objects::{CONFIG_MAP_LIMIT, labels};
use crate::error::Error;
use crate::names::is_name;
use crate::record::{RunRecord, RunStatus};
use crate::stored::{decode_run, decode_status, encode_run, encode_status};

/// Only records have this label.
pub(super) const KEY_LABEL: &str = "podwright.io/key";
const RUN: &str = "run.json.gz";
const STATUS: &str = "status.json.gz";
pub(super) const UNPACKED_LIMIT: u64 = 64 << 20;

pub(super) fn compress(bytes: &[u8]) -> ByteString {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    // Writing to memory does not fail.
    ByteString(encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap_or_default())
}

/// What is missing or damaged comes out as bytes that do not parse.
pub(super) fn decompress(map: &ConfigMap, part: &str) -> Vec<u8> {
    map.binary_data.as_ref().and_then(|data| data.get(part)).map(|packed| unpack(&packed.0)).unwrap_or_default()
}

pub(super) fn unpack(packed: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    _ = flate2::read::GzDecoder::new(packed).take(UNPACKED_LIMIT).read_to_end(&mut bytes);
    bytes
}

fn is_record(map: &ConfigMap) -> bool {
    map.metadata.labels.as_ref().is_some_and(|labels| labels.contains_key(KEY_LABEL))
}

pub(super) fn object(record: &RunRecord) -> Result<Value, Error> {
    let packed = compress(&encode_run(&record.run));
    if packed.0.len() > CONFIG_MAP_LIMIT * 3 / 4 {
        let upstream_values = record.run.upstream.values().flat_map(|upstream| &upstream.values);
        if upstream_values.map(|(name, value)| name.len() + value.len()).sum::<usize>() > CONFIG_MAP_LIMIT / 2 {
            let message =
                format!("the values of the runs that job {} needs do not fit a ConfigMap", record.run.plan.job);
            return Err(Error::misuse(message, "sweep fewer cells, or have each write fewer values"));
        }
        let message = format!("the settings of job {} do not fit a ConfigMap", record.run.plan.job);
        return Err(Error::misuse(message, "move long commands and variables into a workspace's files"));
    }
    let mut object = status_change(&record.status, None);
    object["apiVersion"] = json!("v1");
    object["kind"] = json!("ConfigMap");
    object["metadata"] = json!({"name": record.run.name, "labels": labels(&record.run)});
    object["metadata"]["labels"][KEY_LABEL] = json!(format!("{:.32}", record.run.key));
    object["binaryData"][RUN] = json!(packed);
    Ok(object)
}

/// A merge patch that applies only to this version. `state` is for people who use kubectl.
pub(super) fn status_change(status: &RunStatus, version: Option<&str>) -> Value {
    json!({"metadata": {"resourceVersion": version}, "data": {"state": status.state().to_string()}, "binaryData": {STATUS: compress(&encode_status(status))}})
}

fn name(map: &ConfigMap) -> &str {
    map.metadata.name.as_deref().unwrap_or_default()
}

pub(super) fn read_status(map: &ConfigMap) -> Result<RunStatus, Error> {
    decode_status(name(map), &decompress(map, STATUS))
}

pub(super) fn read(map: &ConfigMap) -> Result<RunRecord, Error> {
    Ok(RunRecord { run: Arc::new(decode_run(name(map), &decompress(map, RUN))?), status: read_status(map)? })
}

/// The ConfigMap of the record with this name.
pub(super) async fn fetch(cluster: &Cluster, name: &str) -> Result<Option<ConfigMap>, Error> {
    if !is_name(name) {
        return Ok(None);
    }
    let api = cluster.api::<ConfigMap>();
    Ok(cluster.call("read the run's record", || api.get_opt(name)).await?.filter(is_record))
}
