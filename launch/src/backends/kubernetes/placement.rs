//! Where ranks may go. The scheduler places one pod at a time, so by itself it would give one rank the place that a more
//! constrained rank of the gang needs.
//!
//! Three things prevent that. With `spread` or `exclusive`, no rank may use a node that another is pinned to. A rank
//! prefers nodes that its peers have not asked for. And a scheduling gate holds it back until those with less choice
//! have their nodes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use podwright_spec::merge_fragment;
use serde_json::{Map, Value, json};

use super::objects;
use crate::plan::{Gang, Shape};
use crate::record::Run;

pub(super) const GATE: &str = "podwright.io/placement";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
const HOST_NAME: &str = "kubernetes.io/hostname";
/// Leaving a place to a peer counts for more than avoiding a blamed node, and the latest blamed for most among those.
const PEER_WEIGHT: u32 = 100;
const BLAME_WEIGHTS: [u32; 3] = [40, 30, 20];
const MOST_AVOIDED_LABELS: usize = 16;

/// What limits a rank's choice of node.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Constraints {
    is_pinned: bool,
    selector: BTreeMap<String, String>,
    has_node_affinity: bool,
    /// Its kinds of GPUs and other devices.
    devices: usize,
    tolerations: usize,
    has_requests: bool,
}

impl Constraints {
    fn of(spec: &Value) -> Self {
        let selector: BTreeMap<String, String> =
            serde_json::from_value(spec["nodeSelector"].clone()).unwrap_or_default();
        let requests = requests(spec);
        Self {
            is_pinned: spec["nodeName"].is_string() || selector.contains_key(HOST_NAME),
            selector,
            has_node_affinity: spec["affinity"]["nodeAffinity"][REQUIRED].is_object(),
            devices: requests.iter().filter(|request| request.resource.contains('/')).count(),
            tolerations: spec["tolerations"].as_array().map_or(0, Vec::len),
            has_requests: !requests.is_empty(),
        }
    }

    /// A guess, since Podwright has no right to look at the nodes.
    fn tightness(&self) -> impl Ord + use<> {
        let conditions = self.selector.len() + usize::from(self.has_node_affinity);
        (self.is_pinned, conditions, self.devices, Reverse(self.tolerations))
    }

    fn can_share_a_node_with(&self, other: &Self) -> bool {
        self.selector.iter().all(|(key, value)| other.selector.get(key).is_none_or(|others| others == value))
    }
}

pub(super) struct Placement {
    /// Each distinct one, once.
    groups: Vec<Constraints>,
    group_of_rank: Vec<usize>,
    pinned_nodes: BTreeSet<String>,
    keeps_ranks_apart: bool,
    is_ordered: bool,
}

impl Placement {
    pub(super) fn new(gang: &Gang) -> Self {
        let specs: Vec<Value> = gang.shapes.iter().map(scheduling_spec).collect();
        let of_shape: Vec<Constraints> = specs.iter().map(Constraints::of).collect();
        let mut groups = Vec::new();
        let mut positions = BTreeMap::new();
        let mut group_of_rank = Vec::new();
        for rank in &gang.ranks {
            let mut constraints = of_shape[rank.shape].clone();
            constraints.is_pinned |= rank.node.is_some();
            let position = positions.entry(constraints.clone()).or_insert(groups.len());
            if *position == groups.len() {
                groups.push(constraints);
            }
            group_of_rank.push(*position);
        }
        let mut pinned_nodes: BTreeSet<String> = gang.ranks.iter().filter_map(|rank| rank.node.clone()).collect();
        pinned_nodes.extend(specs.iter().filter_map(|spec| Some(spec["nodeName"].as_str()?.to_owned())));
        // A node's name and its host name label are nearly always the same. Where they are not, a preference remains.
        pinned_nodes.extend(of_shape.iter().filter_map(|constraints| constraints.selector.get(HOST_NAME).cloned()));
        // Another scheduler may need all pods at once, and a rank with a pod affinity may need any other to go first.
        let has_pod_affinity = specs.iter().any(|spec| spec["affinity"]["podAffinity"].is_object());
        let has_own_scheduler =
            specs.iter().any(|spec| spec["schedulerName"].as_str().is_some_and(|name| name != "default-scheduler"));
        Self {
            groups,
            group_of_rank,
            pinned_nodes,
            keeps_ranks_apart: gang.policy.spread || gang.policy.exclusive,
            is_ordered: gang.policy.gang.is_none() && !has_own_scheduler && !has_pod_affinity,
        }
    }

    /// Ranks of one group wait for the same others.
    pub(super) fn group(&self, rank: usize) -> usize {
        self.group_of_rank[rank]
    }

    pub(super) fn waits_for(&self, group: usize, other: usize) -> bool {
        let (own, other) = (&self.groups[group], &self.groups[other]);
        self.is_ordered && self.can_displace(own, other) && other.tightness() > own.tightness()
    }

    pub(super) fn is_gated(&self, rank: usize) -> bool {
        (0..self.groups.len()).any(|other| self.waits_for(self.group(rank), other))
    }

    fn can_displace(&self, own: &Constraints, other: &Constraints) -> bool {
        let competes = self.keeps_ranks_apart || (own.has_requests && other.has_requests);
        competes && !own.is_pinned && own.can_share_a_node_with(other)
    }

    /// Adds to whatever node affinity the pod has. Unless they are pinned, ranks of one shape get the same, so that
    /// Kueue counts no more shapes.
    pub(super) fn steer(&self, pod: &mut Value, rank: usize, blamed_nodes: &[String]) {
        let own = &self.groups[self.group(rank)];
        if own.is_pinned {
            return;
        }
        let mut preferences = Vec::new();
        let mut wanted_by_peers = BTreeSet::new();
        let mut can_displace_pinned = false;
        for other in self.groups.iter().filter(|other| self.can_displace(own, other)) {
            wanted_by_peers.extend(other.selector.iter().filter(|(key, _)| !own.selector.contains_key(*key)));
            can_displace_pinned |= other.is_pinned;
        }
        for (key, value) in wanted_by_peers.into_iter().take(MOST_AVOIDED_LABELS) {
            let elsewhere = json!({"matchExpressions": [{"key": key, "operator": "NotIn", "values": [value]}]});
            preferences.push(json!({"weight": PEER_WEIGHT, "preference": elsewhere}));
        }
        let mut required = Vec::new();
        if can_displace_pinned && !self.pinned_nodes.is_empty() {
            let elsewhere: Vec<Value> = self.pinned_nodes.iter().map(|node| node_name("NotIn", node)).collect();
            if self.keeps_ranks_apart {
                required = elsewhere;
            } else {
                preferences.push(json!({"weight": PEER_WEIGHT, "preference": {"matchFields": elsewhere}}));
            }
        }
        for (node, weight) in blamed_nodes.iter().zip(BLAME_WEIGHTS) {
            preferences.push(json!({"weight": weight, "preference": {"matchFields": [node_name("NotIn", node)]}}));
        }

        if !preferences.is_empty() {
            list_at(pod, &["spec", "affinity", "nodeAffinity", PREFERRED]).extend(preferences);
        }
        if !required.is_empty() {
            // Terms are alternatives, so each must have the condition.
            let terms = list_at(pod, &["spec", "affinity", "nodeAffinity", REQUIRED, "nodeSelectorTerms"]);
            if terms.is_empty() {
                terms.push(json!({}));
            }
            for term in terms {
                list_at(term, &["matchFields"]).extend_from_slice(&required);
            }
        }
    }
}

pub(super) fn add_gate(pod: &mut Value) {
    list_at(pod, &["spec", "schedulingGates"]).push(json!({"name": GATE}));
}

/// The list at this path. Whatever is missing on the way, or of another type, is replaced.
fn list_at<'a>(mut value: &'a mut Value, path: &[&str]) -> &'a mut Vec<Value> {
    for key in path {
        if !value.is_object() {
            *value = Value::Object(Map::new());
        }
        value = &mut value[key];
    }
    if !value.is_array() {
        *value = json!([]);
    }
    value.as_array_mut().expect("it was just made a list")
}

fn node_name(operator: &str, node: &str) -> Value {
    json!({"key": "metadata.name", "operator": operator, "values": [node]})
}

/// What the job's `node`, `spread` and `exclusive` ask for.
pub(super) fn affinity(run: &Run, attempt: u32, rank: usize) -> Value {
    let mut affinity = json!({});
    // An affinity and not `nodeName`, so that the scheduler, taints and quotas still apply.
    if let Some(node) = &run.gang().ranks[rank].node {
        affinity["nodeAffinity"] = json!({REQUIRED: {"nodeSelectorTerms": [{"matchFields": [node_name("In", node)]}]}});
    }
    let policy = &run.gang().policy;
    let avoided_pods = if policy.exclusive {
        json!({"matchExpressions": [{"key": "podwright.io/rank", "operator": "Exists"}]})
    } else if policy.spread {
        json!({"matchLabels": objects::selector(run, attempt)})
    } else {
        return affinity;
    };
    affinity["podAntiAffinity"] = json!({REQUIRED: [{"labelSelector": avoided_pods, "topologyKey": HOST_NAME}]});
    affinity
}

pub(super) fn node_selector(Shape { settings, payload }: &Shape) -> Value {
    let mut selector = json!(settings.node_selector);
    if let Some(architecture) = payload.architecture() {
        selector["kubernetes.io/arch"] = json!(architecture);
    }
    selector
}

/// The part of a pod's spec that a scheduler reads, with the role's `pod` merged in.
pub(super) fn scheduling_spec(shape: &Shape) -> Value {
    let settings = &shape.settings;
    let resources = json!({"requests": settings.resources, "limits": settings.resources});
    let mut pod = json!({"spec": {
        "nodeSelector": node_selector(shape),
        "tolerations": settings.tolerations,
        "containers": [{"name": objects::MAIN_CONTAINER, "resources": resources}],
    }});
    for fragment in &settings.pod {
        merge_fragment(&mut pod, fragment);
    }
    pod["spec"].take()
}

pub(super) struct ResourceRequest {
    pub resource: String,
    pub quantity: String,
}

/// Those of each container. A limit stands for a request that is left out.
pub(super) fn requests(spec: &Value) -> Vec<ResourceRequest> {
    let mut requests = Vec::new();
    for container in spec["containers"].as_array().into_iter().flatten() {
        let mut quantities = BTreeMap::new();
        for field in ["limits", "requests"] {
            quantities.extend(container["resources"][field].as_object().into_iter().flatten());
        }
        for (resource, quantity) in quantities {
            let quantity = quantity.as_str().map_or_else(|| quantity.to_string(), str::to_owned);
            requests.push(ResourceRequest { resource: resource.clone(), quantity });
        }
    }
    requests
}

#[cfg(test)]
mod tests {
    use podwright_spec::{GangScheduling, Scheduler};

    use super::*;
    use crate::plan::JobPlan;

    /// A rank for each fragment of a pod's spec.
    fn gang(spread: bool, specs: &[Value]) -> Gang {
        let mut gang = JobPlan::example(specs.len(), 0).gang;
        gang.policy.spread = spread;
        gang.shapes = vec![gang.shapes[0].clone(); specs.len()];
        for (rank, spec) in specs.iter().enumerate() {
            gang.ranks[rank].shape = rank;
            gang.shapes[rank].settings.pod.push(json!({"spec": spec}));
        }
        gang
    }

    fn gated(gang: &Gang) -> Vec<usize> {
        let placement = Placement::new(gang);
        (0..gang.ranks.len()).filter(|rank| placement.is_gated(*rank)).collect()
    }

    fn asks_for(resource: &str) -> Value {
        json!({"containers": [{"name": "main", "resources": {"limits": {resource: 1}}}]})
    }

    #[test]
    fn a_rank_waits_only_for_a_more_constrained_one_whose_place_it_could_take() {
        let free = json!({});
        let ssd = json!({"nodeSelector": {"disk": "ssd"}});
        let cases = [
            (true, [free.clone(), ssd.clone()], vec![0]),
            (true, [asks_for("nvidia.com/gpu"), free.clone()], vec![1]),
            (true, [json!({"tolerations": [{"key": "storage"}]}), free.clone()], vec![0]),
            (true, [free.clone(), free.clone()], vec![]),
            (true, [ssd.clone(), json!({"nodeSelector": {"disk": "hdd", "zone": "a"}})], vec![]),
            (true, [free.clone(), json!({"nodeSelector": {"disk": "ssd"}, "affinity": {"podAffinity": {}}})], vec![]),
            (true, [json!({"schedulerName": "yunikorn"}), ssd.clone()], vec![]),
            (false, [free, ssd], vec![]),
            (false, [asks_for("cpu"), asks_for("nvidia.com/gpu")], vec![0]),
        ];
        for (spread, specs, expected) in cases {
            assert_eq!(gated(&gang(spread, &specs)), expected, "{specs:?}");
        }
    }

    #[test]
    fn a_host_name_selector_pins_a_rank_as_node_does() {
        let gang = gang(true, &[json!({}), json!({"nodeSelector": {HOST_NAME: "taken"}})]);
        let mut pod = json!({});
        Placement::new(&gang).steer(&mut pod, 0, &[]);
        let terms = &pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"];
        assert_eq!(*terms, json!([{"matchFields": [node_name("NotIn", "taken")]}]));
    }

    #[test]
    fn under_a_gang_scheduler_no_rank_waits_and_each_own_term_leaves_out_pinned_nodes() {
        let mut gang = gang(true, &[json!({}), json!({})]);
        gang.ranks[1].node = Some("taken".to_owned());
        assert_eq!(gated(&gang), [0]);
        gang.policy.gang = Some(GangScheduling { scheduler: Scheduler::Volcano, queue: None, scheduler_name: None });
        assert!(gated(&gang).is_empty());

        let terms = json!([{"matchExpressions": ["a"]}, {"matchFields": ["b"]}]);
        let mut pod = json!({"spec": {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}}});
        Placement::new(&gang).steer(&mut pod, 0, &[]);
        let elsewhere = node_name("NotIn", "taken");
        assert_eq!(
            pod["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"],
            json!([{"matchExpressions": ["a"], "matchFields": [elsewhere]}, {"matchFields": ["b", elsewhere]}])
        );
    }
}
