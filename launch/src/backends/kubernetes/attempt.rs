//! An attempt's objects: Services, shared files, keys and a PodGroup, and after those the pods.
//!
//! A pod's name under a headless Service stays unresolvable for 30 s if it is looked up before the pod has an address.
//! A ClusterIP Service resolves at once, so one stands before each rank that a framework looks up at its start.

use std::collections::BTreeMap;
use std::sync::Arc;

use podwright_spec::Framework;
use serde_json::{Value, json};

use super::api::Cluster;
use super::kueue::PriorityKind;
use super::objects::{CONFIG_MAP_LIMIT, HEADLESS, KEYS, OWN_ADDRESS, SHARED, object, selector};
use super::placement::Placement;
use super::{gang_scheduler, pod};
use crate::backend::Manifests;
use crate::error::Error;
use crate::framework::{self, Addresses, LEADER_PORT, PEER_PORT, Peer, Processes, SHARED_MOUNT, STORAGE_MOUNT, mpi};
use crate::rank::RankId;
use crate::record::Run;

pub(super) struct AttemptObjects {
    run: Arc<Run>,
    addresses: Addresses,
    /// The ConfigMap, the Secret and the PodGroup.
    other_than_services: Vec<Value>,
    placement: Placement,
    /// The nodes that the pods prefer to stay off, the most avoided first.
    pub blamed_nodes: Vec<String>,
    priority_kind: PriorityKind,
}

impl AttemptObjects {
    /// Fails if the gang is too large for them.
    pub(super) fn new(run: &Arc<Run>, attempt: u32) -> Result<Self, Error> {
        let addresses = addresses(run, attempt);
        let files = framework::shared_files(run, &addresses);
        if files.values().map(String::len).sum::<usize>() > CONFIG_MAP_LIMIT - 1024 {
            if files.iter().max_by_key(|(_, text)| text.len()).is_some_and(|(name, _)| framework::is_cells_file(name)) {
                let message = format!("the list of cells that job {} reads exceeds a ConfigMap's 1 MiB", run.plan.job);
                return Err(Error::misuse(message, "sweep fewer cells, or have each write fewer values"));
            }
            let message = format!("the host list of job {} does not fit a ConfigMap", run.plan.job);
            return Err(Error::misuse(message, "use shorter names, or fewer pods with more `processes`"));
        }
        if Processes::new(run, &addresses).is_tensorflow_config_too_long() {
            let message = format!("the TF_CONFIG of job {} is longer than the 128 KiB of a variable", run.plan.job);
            return Err(Error::misuse(message, "use shorter names, or fewer ranks"));
        }
        let body = json!({"immutable": true, "data": files});
        let mut objects = vec![object(run, "v1", "ConfigMap", &run.object_name(attempt, SHARED), body)];
        if run.gang().policy.framework == Framework::Mpi {
            let body = json!({"immutable": true, "stringData": BTreeMap::from(mpi::keys()?)});
            objects.push(object(run, "v1", "Secret", &run.object_name(attempt, KEYS), body));
        }
        objects.extend(gang_scheduler::pod_group(run, attempt));
        Ok(Self {
            run: Arc::clone(run),
            addresses,
            other_than_services: objects,
            placement: Placement::new(run.gang()),
            blamed_nodes: Vec::new(),
            priority_kind: if gang_scheduler::is_kueue(run) { PriorityKind::Both } else { PriorityKind::Pod },
        })
    }

    /// Until this is called, pods under Kueue name both kinds of priority class.
    pub(super) async fn find_priority_kind(&mut self, cluster: &Cluster) -> Result<(), Error> {
        if let Some(class) =
            self.run.gang().policy.priority_class.as_ref().filter(|_| gang_scheduler::is_kueue(&self.run))
        {
            self.priority_kind = PriorityKind::Pod;
            let pod = self.first_pods(vec![0]).next().unwrap_or_default();
            self.priority_kind = PriorityKind::find(cluster, class, &pod).await?;
        }
        Ok(())
    }

    /// What must exist before the pods do.
    pub(super) fn shared(&self) -> impl Iterator<Item = Value> + Send {
        let ranks_with_services = if self.has_peer_services() { self.addresses.peers.len() } else { 1 };
        self.shared_with_services(ranks_with_services)
    }

    /// One object of each kind and shape.
    pub(super) fn samples(&self) -> impl Iterator<Item = Value> + Send {
        self.shared_with_services(1).chain(self.first_pods(self.run.gang().first_rank_of_each_shape()))
    }

    pub(super) fn pods(&self, ranks: Vec<RankId>) -> impl Iterator<Item = (RankId, Value)> + Send {
        let processes = Processes::new(&self.run, &self.addresses);
        ranks.into_iter().map(move |id| {
            let mut pod = pod::pod(&self.run, id, processes.of_rank(id.rank));
            self.placement.steer(&mut pod, id.rank, &self.blamed_nodes);
            if let Some(class) = &self.run.gang().policy.priority_class {
                self.priority_kind.apply(&mut pod, class);
            }
            (id, pod)
        })
    }

    fn first_pods(&self, ranks: Vec<usize>) -> impl Iterator<Item = Value> + Send {
        let ids = ranks.into_iter().map(|rank| RankId::new(self.addresses.attempt, rank)).collect();
        self.pods(ids).map(|(_, pod)| pod)
    }

    fn shared_with_services(&self, ranks: usize) -> impl Iterator<Item = Value> + Send {
        let attempt = self.addresses.attempt;
        let spec = json!({"clusterIP": "None", "selector": selector(&self.run, attempt)});
        std::iter::once(self.service(&self.run.object_name(attempt, HEADLESS), spec))
            .chain((0..ranks).map(|rank| self.rank_service(rank)))
            .chain(self.other_than_services.iter().cloned())
    }

    fn has_peer_services(&self) -> bool {
        matches!(self.run.gang().policy.framework, Framework::Tensorflow | Framework::Mpi)
    }

    fn rank_service(&self, rank: usize) -> Value {
        let mut pods = selector(&self.run, self.addresses.attempt);
        pods["podwright.io/rank"] = json!(rank.to_string());
        let mut ports = Vec::new();
        if rank == 0 {
            ports.push(json!({"name": "leader", "port": LEADER_PORT}));
            for port in framework::own_leader_ports(self.run.gang()) {
                if port != PEER_PORT || !self.has_peer_services() {
                    ports.push(json!({"name": format!("own-{port}"), "port": port}));
                }
            }
        }
        if self.has_peer_services() {
            ports.push(json!({"name": "peer", "port": PEER_PORT}));
        }
        self.service(&self.addresses.peers[rank].host, json!({"selector": pods, "ports": ports}))
    }

    fn service(&self, name: &str, mut spec: Value) -> Value {
        spec["publishNotReadyAddresses"] = json!(true);
        object(&self.run, "v1", "Service", name, json!({"spec": spec}))
    }
}

impl Manifests for AttemptObjects {
    fn objects(&self) -> Box<dyn Iterator<Item = Value> + '_> {
        Box::new(self.shared().chain(self.first_pods((0..self.run.gang().ranks.len()).collect())))
    }
}

pub(super) fn addresses(run: &Run, attempt: u32) -> Addresses {
    let ranks = 0..run.gang().ranks.len();
    let headless = run.object_name(attempt, HEADLESS);
    Addresses {
        attempt,
        leader: run.rank_name(attempt, 0),
        leader_for_itself: OWN_ADDRESS.to_owned(),
        port: LEADER_PORT,
        hosts: ranks.clone().map(|rank| format!("{}.{headless}", run.host_name(rank))).collect(),
        peers: ranks.map(|rank| Peer { host: run.rank_name(attempt, rank), port: PEER_PORT }).collect(),
        shared: SHARED_MOUNT.to_owned(),
        storage: run.gang().storage.as_ref().map(|_| STORAGE_MOUNT.to_owned()),
        is_one_host: false,
        has_node_networks: false,
    }
}
