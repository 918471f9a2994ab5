//! What a gang asks of Slurm. Ranks that ask for the same are one component; with several, the job is heterogeneous,
//! and Slurm gives each component nodes of its own.

use std::collections::BTreeMap;

use podwright_spec::{GPU, Settings, parse_quantity};

use crate::plan::Gang;

pub(super) const AMD_GPU: &str = "amd.com/gpu";
/// Slurm has no word for any other.
pub(super) const KNOWN_RESOURCES: [&str; 4] = ["cpu", "memory", GPU, AMD_GPU];
/// The user's option takes the place of Podwright's own from the same group.
const RIVAL_OPTIONS: [&[&str]; 4] = [
    &["cpus-per-task", "cpus-per-gpu"],
    &["mem", "mem-per-cpu", "mem-per-gpu"],
    &["gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"],
    &["exclusive", "oversubscribe"],
];
/// Beyond `timeout` and `stopGrace`, for setting the ranks up.
const SPARE_SECONDS: u64 = 120;

/// By name, without dashes. An empty value is a flag.
pub(super) type Options = BTreeMap<String, String>;

pub(super) struct Component {
    pub ranks: Vec<usize>,
    pub options: Options,
}

/// 0 leaves it to the site.
#[derive(Clone, Copy, Default, PartialEq)]
struct Size {
    cpus: u64,
    mebibytes: u64,
    gpus: u64,
}

#[derive(PartialEq)]
enum Group<'a> {
    OnNode(&'a str),
    Alike { size: Size, options: &'a Options },
}

fn amount(settings: &Settings, resource: &str) -> f64 {
    settings.resources.get(resource).and_then(|text| parse_quantity(text)).unwrap_or(0.0)
}

pub(super) fn gpus_of(settings: &Settings) -> u64 {
    (amount(settings, GPU) + amount(settings, AMD_GPU)) as u64
}

impl Size {
    fn of(settings: &Settings) -> Self {
        let mut cpus = amount(settings, "cpu").ceil() as u64;
        // Slurm's default of one CPU would hold all the processes to it.
        if cpus == 0 && settings.processes > 1 {
            cpus = settings.processes.into();
        }
        Self {
            cpus,
            mebibytes: (amount(settings, "memory") / f64::from(1 << 20)).ceil() as u64,
            gpus: gpus_of(settings),
        }
    }
}

/// Those with a named node come first, so that no other takes it.
pub(super) fn components(gang: &Gang) -> Vec<Component> {
    let mut groups: Vec<(Group, Vec<usize>)> = Vec::new();
    for (number, rank) in gang.ranks.iter().enumerate() {
        let settings = &gang.shape(number).settings;
        let group = match &rank.node {
            Some(node) => Group::OnNode(node),
            None => Group::Alike { size: Size::of(settings), options: &settings.slurm },
        };
        match groups.iter_mut().find(|(known, _)| *known == group) {
            Some((_, ranks)) => ranks.push(number),
            None => groups.push((group, vec![number])),
        }
    }
    groups.sort_by_key(|(group, _)| !matches!(group, Group::OnNode(_)));
    let mut components = Vec::new();
    for (group, ranks) in groups {
        let mut options = own_options(gang, &group, &ranks);
        let users: Options = ranks.iter().flat_map(|&rank| gang.shape(rank).settings.slurm.clone()).collect();
        add_users_options(&mut options, users);
        components.push(Component { ranks, options });
    }
    components
}

fn own_options(gang: &Gang, group: &Group, ranks: &[usize]) -> Options {
    let policy = &gang.policy;
    let mut options = Options::new();
    let mut set = |name: &str, value: &dyn ToString| _ = options.insert(name.to_owned(), value.to_string());
    let (tasks, size) = match group {
        Group::OnNode(node) => {
            set("nodelist", node);
            (1, total_size(gang, ranks))
        }
        Group::Alike { size, .. } => (ranks.len(), *size),
    };
    set("ntasks", &tasks);
    let has_node_each = tasks == 1 || policy.spread || policy.exclusive;
    if has_node_each {
        set("nodes", &tasks);
        set("ntasks-per-node", &1);
    }
    if size.cpus > 0 {
        set("cpus-per-task", &size.cpus);
    }
    match (size.mebibytes, has_node_each) {
        (0, _) => {}
        (mebibytes, true) => set("mem", &format!("{mebibytes}M")),
        (mebibytes, false) => set("mem-per-cpu", &format!("{}M", mebibytes.div_ceil(size.cpus.max(1)))),
    }
    match (size.gpus, has_node_each) {
        (0, _) => {}
        (gpus, true) => set("gres", &format!("gpu:{gpus}")),
        (gpus, false) => set("gpus-per-task", &gpus),
    }
    if policy.exclusive {
        set("exclusive", &"");
    }
    if let Some(seconds) = policy.timeout_seconds {
        set("time", &seconds.saturating_add(policy.stop_grace_seconds).saturating_add(SPARE_SECONDS).div_ceil(60));
    }
    options
}

fn total_size(gang: &Gang, ranks: &[usize]) -> Size {
    let mut total = Size::default();
    for &rank in ranks {
        let size = Size::of(&gang.shape(rank).settings);
        total.cpus += if ranks.len() > 1 { size.cpus.max(1) } else { size.cpus };
        total.mebibytes += size.mebibytes;
        total.gpus += size.gpus;
    }
    total
}

fn add_users_options(options: &mut Options, users: Options) {
    for (name, value) in &users {
        // A `gres` may name something else, and then the GPUs are still wanted.
        if name == "gres" && !value.split(',').any(|item| item.starts_with("gpu")) {
            continue;
        }
        for rivals in RIVAL_OPTIONS.iter().filter(|rivals| rivals.contains(&name.as_str())) {
            options.retain(|own, _| !rivals.contains(&own.as_str()));
        }
    }
    for (name, mut value) in users {
        match value.as_str() {
            "false" => continue,
            "true" => value.clear(),
            _ => {}
        }
        if let Some(gpus) = options.get("gres").filter(|_| name == "gres") {
            value = format!("{gpus},{value}");
        }
        options.insert(name, value);
    }
}

/// Ranks on one named node are one component, so they cannot differ in an option.
pub(super) fn find_conflict(gang: &Gang) -> Option<String> {
    let mut values = BTreeMap::new();
    for (number, rank) in gang.ranks.iter().enumerate() {
        let Some(node) = &rank.node else { continue };
        for (name, value) in &gang.shape(number).settings.slurm {
            let first = *values.entry((node, name)).or_insert(value);
            if first != value {
                return Some(format!("ranks on node {node} have both {name}: {first:?} and {name}: {value:?}"));
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::JobPlan;

    fn pairs(text: &str) -> Options {
        let pairs = text.split_whitespace().map(|pair| pair.split_once('=').unwrap());
        pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    }

    fn gang(ranks: usize, resources: &str, options: &str) -> Gang {
        let mut gang = JobPlan::example(ranks, 0).gang;
        gang.shapes[0].settings.resources = pairs(resources);
        gang.shapes[0].settings.slurm = pairs(options);
        gang
    }

    fn asked(gang: &Gang) -> Vec<(Vec<usize>, Options)> {
        components(gang).into_iter().map(|component| (component.ranks, component.options)).collect()
    }

    #[test]
    fn equal_ranks_are_one_component_that_slurm_may_pack_unless_they_are_spread() {
        let mut gang = gang(3, "cpu=1500m memory=1Gi nvidia.com/gpu=2", "");
        assert_eq!(asked(&gang), [(vec![0, 1, 2], pairs("ntasks=3 cpus-per-task=2 mem-per-cpu=512M gpus-per-task=2"))]);
        gang.policy.exclusive = true;
        gang.policy.timeout_seconds = Some(3600);
        let expected = "ntasks=3 nodes=3 ntasks-per-node=1 cpus-per-task=2 mem=1024M gres=gpu:2 exclusive= time=63";
        assert_eq!(asked(&gang), [(vec![0, 1, 2], pairs(expected))]);
    }

    #[test]
    fn ranks_on_a_named_node_come_first_and_ask_for_their_sum() {
        let mut gang = gang(4, "memory=1Gi nvidia.com/gpu=1", "");
        for rank in [1, 3] {
            gang.ranks[rank].node = Some("n7".to_owned());
        }
        let pinned = pairs("nodelist=n7 ntasks=1 nodes=1 ntasks-per-node=1 cpus-per-task=2 mem=2048M gres=gpu:2");
        let others = pairs("ntasks=2 mem-per-cpu=1024M gpus-per-task=1");
        assert_eq!(asked(&gang), [(vec![1, 3], pinned), (vec![0, 2], others)]);
    }

    #[test]
    fn an_option_of_the_user_replaces_its_rivals_and_nothing_else() {
        for (options, expected) in [
            ("mem-per-gpu=9G gpus-per-node=h100:2", "mem-per-gpu=9G gpus-per-node=h100:2"),
            ("gres=gpu:a100:2 hold=false contiguous=true", "mem=1024M gres=gpu:a100:2 contiguous="),
            ("gres=lscratch:50", "mem=1024M gres=gpu:2,lscratch:50"),
        ] {
            let expected = pairs(&format!("ntasks=1 nodes=1 ntasks-per-node=1 {expected}"));
            assert_eq!(asked(&gang(1, "memory=1Gi nvidia.com/gpu=2", options)), [(vec![0], expected)]);
        }
    }
}
