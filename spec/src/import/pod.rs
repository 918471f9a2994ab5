//! Turns a pod template into a role's settings. What has no setting of its own goes into `pod`.

use super::references;
use super::unread::{Notes, UnreadKeys};
use super::write::{Map, Yaml};
use crate::problem::Problem;
use crate::values::{GPU, parse_quantity};
use crate::yaml::Node;

/// What becomes of the container's command.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CommandUse {
    AsWritten,
    /// Podwright's script runs it, so the image's entrypoint does not.
    Wrapped,
    /// Podwright runs its own.
    Replaced,
}

pub(super) struct PodRules<'a> {
    /// The name of the container that is the rank.
    pub container: &'a str,
    pub command_use: CommandUse,
    /// The keys of the pod's `spec` that the job has taken over.
    pub moved_keys: &'a [&'a str],
    /// The variables that the operator sets over the template's own.
    pub operator_variables: &'a [&'a str],
}

/// The container of that name, or else the first.
pub(super) fn main_container<'a>(template: &'a Node, name: &str) -> Option<&'a Node> {
    let containers = template.get("spec")?.get("containers")?.items();
    containers.iter().find(|node| name_of(node) == Some(name)).or(containers.first())
}

pub(super) fn convert(template: &Node, rules: &PodRules, role: &mut Map, notes: &mut Notes) -> Result<(), Problem> {
    let missing = |what: &str| Problem::at(template.span, format!("this pod template has no {what}"), "add it");
    let mut parts = UnreadKeys::new(template);
    let mut spec = UnreadKeys::new(parts.take("spec").ok_or_else(|| missing("`spec`"))?);
    let containers = spec.items("containers");
    let main_node = main_container(template, rules.container).ok_or_else(|| missing("container"))?;
    let mut container = UnreadKeys::new(main_node);
    // The rest of the container, which stays in Kubernetes' own words.
    let mut main = Map::default();

    references::note_broken(template, name_of(main_node), notes);
    spec.skip(rules.moved_keys);
    container.skip(&["name"]);
    role.set("image", Yaml::copy(container.take("image").ok_or_else(|| missing("image"))?));
    command(&mut container, rules.command_use, role, &mut main, notes);
    copy(&mut container, "workingDir", role);
    variables(&mut container, rules.operator_variables, role, &mut main, notes);
    if let Some(node) = container.take("resources") {
        resources(node, role, &mut main);
    }
    if let Some(node) = spec.take("nodeName") {
        role.set("node", Yaml::copy(node));
    }
    copy(&mut spec, "nodeSelector", role);
    copy(&mut spec, "tolerations", role);
    if containers.len() == 1 && template.get("spec").and_then(|spec| spec.get("initContainers")).is_none() {
        volumes(&mut spec, &mut container, role, notes);
    }
    if let Some(node) = parts.take("metadata") {
        let mut metadata = UnreadKeys::new(node);
        copy(&mut metadata, "labels", role);
        copy(&mut metadata, "annotations", role);
        metadata.report_rest(notes);
    }
    parts.report_rest(notes);
    if let Some(policy) = container.take("imagePullPolicy") {
        notes.add(
            policy.span,
            "`imagePullPolicy` is not needed",
            "each run looks the tag up, and pods name the digest",
        );
    }
    if let Some(policy) = spec.take("restartPolicy").filter(|policy| policy.text() != Some("Never")) {
        notes.add(policy.span, "a pod's own `restartPolicy` does not carry over", "`restarts` restarts the whole gang");
    }

    main.copy_entries(&container.rest());
    let mut kept_containers = Vec::new();
    if !main.is_empty() {
        kept_containers.push(Yaml::Map(main.named("main")));
    }
    for node in containers {
        if std::ptr::eq(node, main_node) {
            continue;
        }
        if name_of(node) == Some("main") {
            let hint = "give it another name in the workflow, or its settings go to the rank";
            notes.add(node.span, "this container has the name that Podwright gives the rank's own", hint);
        }
        kept_containers.push(Yaml::copy(node));
    }
    let mut rest = Map::default();
    rest.copy_entries(&spec.rest());
    rest.set_unless_empty("containers", Yaml::List(kept_containers));
    if !rest.is_empty() {
        role.child("pod").set("spec", Yaml::Map(rest));
    }
    Ok(())
}

fn name_of(node: &Node) -> Option<&str> {
    node.get("name")?.text()
}

fn copy(from: &mut UnreadKeys, key: &str, to: &mut Map) {
    if let Some(node) = from.take(key) {
        to.set_unless_empty(key, Yaml::copy(node));
    }
}

/// Whether Kubernetes would rewrite this text. It does so only inside `pod`, so such text must stay there.
fn is_expanded(node: &Node) -> bool {
    node.text().is_some_and(|text| text.contains("$(") || text.contains("$$"))
}

fn command(container: &mut UnreadKeys, command_use: CommandUse, role: &mut Map, main: &mut Map, notes: &mut Notes) {
    let (program, arguments) = match (command_use, container.items("command"), container.items("args")) {
        (CommandUse::Replaced, ..) => return,
        (CommandUse::Wrapped, [], arguments @ [first, ..]) => {
            let hint = "if the entrypoint sets up MPI's environment, put it at the start of `command`";
            notes.add(first.span, "these `args` became the command, and the image's entrypoint does not run", hint);
            (arguments, &[][..])
        }
        (_, program, arguments) => (program, arguments),
    };
    let words = |nodes: &[Node]| nodes.iter().map(Yaml::copy).collect::<Vec<Yaml>>();
    if program.is_empty() {
        // Arguments alone go to the image's entrypoint, which `command` would replace.
        main.set_unless_empty("args", Yaml::List(words(arguments)));
    } else if program.iter().chain(arguments).any(is_expanded) {
        role.set("command", Yaml::List(words(&program[..1])));
        main.set_unless_empty("args", Yaml::List([words(&program[1..]), words(arguments)].concat()));
    } else {
        role.set("command", Yaml::List([words(program), words(arguments)].concat()));
    }
}

fn variables(
    container: &mut UnreadKeys,
    operator_variables: &[&str],
    role: &mut Map,
    main: &mut Map,
    notes: &mut Notes,
) {
    let mut kept = Vec::new();
    for variable in container.items("env") {
        let value = variable.get("value");
        match name_of(variable) {
            Some(name) if operator_variables.contains(&name) => {
                let hint = "in a role's `env` it would win over Podwright's";
                notes.add(variable.span, format!("this {name} is left out, since Kubeflow sets its own over it"), hint);
            }
            Some(name) if variable.get("valueFrom").is_none() && !value.is_some_and(is_expanded) => {
                role.child("env").set(name, value.map_or_else(|| Yaml::text(""), Yaml::copy));
            }
            _ => kept.push(Yaml::copy(variable)),
        }
    }
    main.set_unless_empty("env", Yaml::List(kept));

    let (mut secrets, mut kept) = (Vec::new(), Vec::new());
    for source in container.items("envFrom") {
        let secret =
            source.get("secretRef").filter(|secret| secret.entries().len() == 1 && source.entries().len() == 1);
        match secret.and_then(|secret| secret.get("name")) {
            Some(name) => secrets.push(Yaml::copy(name)),
            None => kept.push(Yaml::copy(source)),
        }
    }
    role.set_unless_empty("secrets", Yaml::List(secrets));
    main.set_unless_empty("envFrom", Yaml::List(kept));
}

/// `resources` sets request and limit to the same amount, so only such pairs go there.
fn resources(node: &Node, role: &mut Map, main: &mut Map) {
    let amount = |side: &str, name: &str| node.get(side)?.get(name)?.text().and_then(parse_quantity);
    let is_same_amount = |name: &str| {
        amount("limits", name).is_some_and(|limit| amount("requests", name).is_none_or(|request| request == limit))
    };
    for side in node.entries() {
        if !matches!(side.key.as_str(), "limits" | "requests") {
            main.child("resources").set(&side.key, Yaml::copy(&side.node));
        }
        for entry in side.node.entries() {
            if !is_same_amount(&entry.key) {
                main.child("resources").child(&side.key).set(&entry.key, Yaml::copy(&entry.node));
            } else if side.key == "limits" {
                role.child("resources").set(if entry.key == GPU { "gpu" } else { &entry.key }, Yaml::copy(&entry.node));
            }
        }
    }
}

fn volumes(spec: &mut UnreadKeys, container: &mut UnreadKeys, role: &mut Map, notes: &mut Notes) {
    let (sources, mounts) = (spec.items("volumes"), container.items("volumeMounts"));
    let mut volumes = Vec::new();
    for mount in mounts {
        let Some(source) = sources.iter().find(|source| name_of(source) == name_of(mount)) else {
            notes.add(mount.span, "this mount names no volume, and is left out", "add it to the role's `volumes`");
            continue;
        };
        let (mut volume, mut mount) = (Map::default(), UnreadKeys::new(mount));
        // Mounts of one name share one volume.
        let is_shared = mounts.iter().filter(|other| name_of(other) == name_of(source)).count() > 1;
        for entry in source.entries().iter().filter(|entry| entry.key != "name" || is_shared) {
            volume.set(
                &entry.key,
                if entry.node.is_null() { Yaml::Map(Map::default()) } else { Yaml::copy(&entry.node) },
            );
        }
        mount.skip(&["name"]);
        for key in ["mountPath", "subPath", "readOnly"] {
            copy(&mut mount, key, &mut volume);
        }
        mount.report_rest(notes);
        volumes.push(Yaml::Map(volume));
    }
    for source in sources.iter().filter(|source| !mounts.iter().any(|mount| name_of(mount) == name_of(source))) {
        notes.add(
            source.span,
            "this volume is not mounted, and is left out",
            "add it to the role's `volumes` if it is needed",
        );
    }
    role.set_unless_empty("volumes", Yaml::List(volumes));
}
