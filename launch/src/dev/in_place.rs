//! Decides whether warm ranks can take a new plan. Only files, commands and variables can change under them.

use podwright_spec::{Settings, Template, Variable};

use super::code::{Foundation, ImageState, ShapeCode};
use crate::framework::own_leader_ports;
use crate::plan::{Gang, JobPlan};

/// `images` and `code` are by shape. The answer is a sentence such as "worker-0's base changed".
pub fn why_not_in_place(
    launched: &JobPlan,
    images: &[ImageState],
    wanted: &JobPlan,
    code: &[ShapeCode],
) -> Option<String> {
    let read_at_launch = read_from_jobs(&launched.gang);
    if launched.needs != wanted.needs || read_from_jobs(&wanted.gang).iter().any(|it| !read_at_launch.contains(it)) {
        return Some("what the job takes from other jobs changed".to_owned());
    }
    let (launched, wanted) = (&launched.gang, &wanted.gang);
    if launched.ranks.len() != wanted.ranks.len() {
        return Some("the number of ranks changed".to_owned());
    }
    if launched.ranks != wanted.ranks || launched.shapes.len() != wanted.shapes.len() {
        return Some("the roles, or their nodes, changed".to_owned());
    }
    for rank in wanted.first_rank_of_each_shape() {
        let shape = wanted.ranks[rank].shape;
        let what = changed_foundation(&images[shape].foundation, &code[shape].foundation)
            .or_else(|| changed_setting(&launched.shapes[shape].settings, &wanted.shapes[shape].settings));
        if let Some(what) = what {
            return Some(format!("{}'s {what}", wanted.label(rank)));
        }
    }
    if !own_leader_ports(wanted).is_subset(&own_leader_ports(launched)) {
        return Some("rank 0 has a new port".to_owned());
    }
    if launched.dev.as_ref().map(|dev| dev.idle_seconds) != wanted.dev.as_ref().map(|dev| dev.idle_seconds) {
        return Some("--idle changed".to_owned());
    }
    let rest = Gang {
        shapes: launched.shapes.clone(),
        engine: launched.engine.clone(),
        dev: launched.dev.clone(),
        ..wanted.clone()
    };
    (rest != *launched).then(|| "the job's placement, storage or other settings changed".to_owned())
}

/// A launch checks these, and makes the files that they name.
fn read_from_jobs(gang: &Gang) -> Vec<&Variable> {
    let templates = gang.shapes.iter().flat_map(|shape| shape.settings.templates());
    templates.flat_map(Template::variables).filter(|variable| variable.job().is_some()).collect()
}

fn changed_foundation(old: &Foundation, new: &Foundation) -> Option<String> {
    let what = if old.base != new.base {
        "base"
    } else if old.folders != new.folders {
        "workspaces' folders"
    } else if old.search_paths != new.search_paths {
        "search paths"
    } else {
        return None;
    };
    Some(format!("{what} changed"))
}

fn changed_setting(old: &Settings, new: &Settings) -> Option<String> {
    // The rank's first process has the variable, and the image's own value of it is not known there.
    if let Some(name) = old.env.keys().find(|name| !new.env.contains_key(*name)) {
        return Some(format!("variable {name} was removed"));
    }
    let rest = Settings {
        command: old.command.clone(),
        keeps_entrypoint: old.keeps_entrypoint,
        env: old.env.clone(),
        ..new.clone()
    };
    let what = if old.resources != new.resources {
        "`resources`"
    } else if old.node_selector != new.node_selector || old.tolerations != new.tolerations {
        "placement"
    } else if old.volumes != new.volumes {
        "`volumes`"
    } else if old.processes != new.processes {
        "`processes`"
    } else if old.working_dir != new.working_dir {
        "`workingDir`"
    } else if rest != *old {
        "pod settings"
    } else {
        return None;
    };
    Some(format!("{what} changed"))
}
