//! Turns a rank's Pod into a warm one, whose first process is the agent.

use serde_json::{Value, json};

use super::objects::MAIN_CONTAINER;
use crate::dev::commands::{FOLDER_MOUNT, FOLDER_VARIABLE};
use crate::error::Error;
use crate::plan::{Dev, Gang};

const AGENT_VOLUME: &str = "podwright-agent";
const COPIES_VOLUME: &str = "podwright-copies";
const COPIES_MOUNT: &str = "/podwright/copies";

fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    pod["spec"]["containers"].as_array().into_iter().flatten()
}

pub(super) fn check(gang: &Gang) -> Result<(), Error> {
    let fragments = gang.shapes.iter().flat_map(|shape| &shape.settings.pod);
    let mut main_containers = fragments.flat_map(containers).filter(|container| container["name"] == MAIN_CONTAINER);
    if gang.dev.is_some() && main_containers.any(|main| main.get("command").or(main.get("args")).is_some()) {
        return Err(Error::misuse(
            "`dev` cannot restart a command that is set in `pod`",
            "move it to the role's `command`",
        ));
    }
    Ok(())
}

fn push(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}

/// `pod` is complete, with the role's own fragments. `escape` keeps Kubernetes from expanding a word.
pub(super) fn make_warm(pod: &mut Value, dev: &Dev, shape: usize, escape: fn(&str) -> String) {
    let words = |command: Vec<String>| -> Value { command.iter().map(|word| escape(word)).collect() };
    let Some(position) = containers(pod).position(|container| container["name"] == MAIN_CONTAINER) else { return };
    let spec = &mut pod["spec"];
    let copies = folders_to_copy(spec, &spec["containers"][position], dev, shape);

    let main = &mut spec["containers"][position];
    main["command"] = words(dev.agent_command(shape, "/", &copies));
    if let Some(fields) = main.as_object_mut() {
        // A probe would end the container whenever no program runs.
        fields.retain(|name, _| !matches!(name.as_str(), "args" | "livenessProbe" | "startupProbe" | "readinessProbe"));
    }
    push(&mut main["env"], json!({"name": FOLDER_VARIABLE, "value": FOLDER_MOUNT}));
    push(&mut main["volumeMounts"], json!({"name": AGENT_VOLUME, "mountPath": FOLDER_MOUNT}));
    for (position, folder) in copies.iter().enumerate() {
        let mount = json!({"name": COPIES_VOLUME, "mountPath": folder, "subPath": position.to_string()});
        push(&mut main["volumeMounts"], mount);
    }
    let copier = json!({
        "name": "podwright-copy",
        "image": main["image"],
        "command": words(dev.copy_command(shape, COPIES_MOUNT, &copies)),
        "securityContext": main["securityContext"],
        // A quota may insist on them. The pod needs no more for it, since the two never run together.
        "resources": main["resources"],
        "volumeMounts": [{"name": COPIES_VOLUME, "mountPath": COPIES_MOUNT}],
    });
    push(&mut spec["volumes"], json!({"name": AGENT_VOLUME, "emptyDir": {}}));
    if !copies.is_empty() {
        push(&mut spec["volumes"], json!({"name": COPIES_VOLUME, "emptyDir": {}}));
        push(&mut spec["initContainers"], copier);
    }
}

/// Copying costs time and disk, so a rank that can write to its image's files does without.
fn folders_to_copy(spec: &Value, main: &Value, dev: &Dev, shape: usize) -> Vec<String> {
    let setting = |name: &str| main["securityContext"].get(name).unwrap_or(&spec["securityContext"][name]);
    let is_confined = setting("readOnlyRootFilesystem") == true
        || setting("runAsNonRoot") == true
        || setting("runAsUser").as_u64().is_some_and(|user| user != 0);
    if !is_confined && !dev.shapes[shape].needs_copies {
        return Vec::new();
    }
    let mounts = main["volumeMounts"].as_array().into_iter().flatten();
    let mount_paths: Vec<&str> = mounts.filter_map(|mount| mount["mountPath"].as_str()).collect();
    let is_hidden = |folder: &String| mount_paths.iter().any(|path| std::path::Path::new(folder).starts_with(path));
    dev.shapes[shape].folders.iter().filter(|folder| !is_hidden(folder)).cloned().collect()
}
