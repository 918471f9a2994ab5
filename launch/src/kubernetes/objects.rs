//! What an attempt has besides its pods: Services, shared files, keys and a PodGroup. All exist before the pods do.
//!
//! A pod's name under a headless Service stays unresolvable for 30 s if it is looked up before the pod has an address.
//! A ClusterIP Service resolves at once, so one stands before each rank that a framework looks up at its start.

use podwright_spec::Framework;
use serde_json::{Value, json};

use super::gang_scheduler;
use crate::error::Error;
use crate::framework::{self, Addresses, LEADER_PORT, PEER_PORT, SHARED_MOUNT, STORAGE_MOUNT, mpi};
use crate::record::Run;

pub(super) const CONFIG_MAP_LIMIT: usize = 1 << 20;
/// Stands for the pod's own address until the text is escaped. No user's text holds a NUL.
pub(super) const OWN_ADDRESS: &str = "\0";

/// The parts of object names. A rank's host name ends in a digit, so it is none of these.
pub(super) const HEADLESS: &str = "all";
pub(super) const SHARED: &str = "files";
pub(super) const KEYS: &str = "ssh";
pub(super) const GROUP: &str = "gang";

pub(super) fn labels(run: &Run) -> Value {
    json!({
        "app.kubernetes.io/managed-by": "podwright",
        "podwright.io/workflow": run.workflow,
        "podwright.io/job": run.job,
        "podwright.io/run": run.name,
        "podwright.io/id": run.id,
    })
}

/// Matches the pods of one attempt.
pub(super) fn selector(run: &Run, attempt: u32) -> Value {
    json!({"podwright.io/run": run.name, "podwright.io/id": run.id, "podwright.io/attempt": attempt.to_string()})
}

/// An object of the run, with the fields of `body`.
pub(super) fn object(run: &Run, api_version: &str, kind: &str, name: &str, mut body: Value) -> Value {
    body["apiVersion"] = json!(api_version);
    body["kind"] = json!(kind);
    body["metadata"] = json!({"name": name, "labels": labels(run)});
    body
}

pub(super) fn addresses(run: &Run, attempt: u32) -> Addresses {
    let (ranks, headless) = (0..run.gang.ranks.len(), run.object_name(attempt, HEADLESS));
    Addresses {
        attempt,
        leader: run.rank_name(attempt, 0),
        leader_at_home: OWN_ADDRESS.to_owned(),
        port: LEADER_PORT,
        hosts: ranks.clone().map(|rank| format!("{}.{headless}", run.host_name(rank))).collect(),
        peers: ranks.map(|rank| (run.rank_name(attempt, rank), PEER_PORT)).collect(),
        shared: SHARED_MOUNT.to_owned(),
        storage: run.gang.storage.as_ref().map(|_| STORAGE_MOUNT.to_owned()),
        is_local: false,
    }
}

pub(super) fn attempt(run: &Run, addresses: &Addresses) -> Result<Vec<Value>, Error> {
    let (attempt, framework) = (addresses.attempt, run.gang.policy.framework);
    let service = |name: &str, mut spec: Value| {
        spec["publishNotReadyAddresses"] = json!(true);
        object(run, "v1", "Service", name, json!({"spec": spec}))
    };
    let mut objects = vec![service(
        &run.object_name(attempt, HEADLESS),
        json!({"clusterIP": "None", "selector": selector(run, attempt)}),
    )];
    let has_peers = matches!(framework, Framework::Tensorflow | Framework::Mpi);
    for (rank, (name, _)) in addresses.peers.iter().enumerate().take(if has_peers { usize::MAX } else { 1 }) {
        let mut pods = selector(run, attempt);
        pods["podwright.io/rank"] = json!(rank.to_string());
        let ports = [(rank == 0).then_some(("leader", LEADER_PORT)), has_peers.then_some(("peer", PEER_PORT))];
        let ports: Vec<Value> =
            ports.into_iter().flatten().map(|(name, port)| json!({"name": name, "port": port})).collect();
        objects.push(service(name, json!({"selector": pods, "ports": ports})));
    }
    let files = framework::shared_files(run, addresses);
    if files.values().map(String::len).sum::<usize>() > CONFIG_MAP_LIMIT - 1024 {
        let message = format!("the host list of job {} does not fit a ConfigMap", run.job);
        return Err(Error::misuse(message, "use shorter names, or fewer pods with more `processes`"));
    }
    objects.push(object(
        run,
        "v1",
        "ConfigMap",
        &run.object_name(attempt, SHARED),
        json!({"immutable": true, "data": files}),
    ));
    if framework == Framework::Mpi {
        let keys = std::collections::BTreeMap::from(mpi::keys()?);
        objects.push(object(
            run,
            "v1",
            "Secret",
            &run.object_name(attempt, KEYS),
            json!({"immutable": true, "stringData": keys}),
        ));
    }
    objects.extend(gang_scheduler::pod_group(run, attempt));
    Ok(objects)
}
