//! Finds what a pod template says of names and labels that the converted pod does not have.

use super::unread::Notes;
use crate::yaml::Node;

const OPERATORS_LABELS: [&str; 2] = ["training.kubeflow.org/", "jobset.sigs.k8s.io/"];
const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";
const APPARMOR: &str = "container.apparmor.security.beta.kubernetes.io/";
const RENAMED: &str = "the rank's container is now named `main`";

/// `old_name` is that of the rank's container.
pub(super) fn note_broken(template: &Node, old_name: Option<&str>, notes: &mut Notes) {
    let old_name = old_name.filter(|name| *name != "main");
    let annotations = template.get("metadata").and_then(|metadata| metadata.get("annotations"));
    for entry in annotations.map_or(&[][..], Node::entries) {
        let named = if entry.key == DEFAULT_CONTAINER { entry.node.text() } else { entry.key.strip_prefix(APPARMOR) };
        if named.is_some() && named == old_name {
            notes.add(entry.key_span, RENAMED, "write that name in this annotation");
        }
    }
    if let Some(spec) = template.get("spec") {
        search(spec, old_name, notes);
    }
}

fn search(node: &Node, old_name: Option<&str>, notes: &mut Notes) {
    let names_label = |text: &str| OPERATORS_LABELS.iter().any(|prefix| text.contains(prefix));
    let label_hint = "use Podwright's labels, or its variables such as PODWRIGHT_INDEX; `spread` keeps ranks apart";
    if node.text().is_some_and(names_label) {
        notes.add(node.span, "the pods do not get this label of Kubeflow's", label_hint);
    }
    for item in node.items() {
        search(item, old_name, notes);
    }
    for entry in node.entries() {
        if names_label(&entry.key) {
            notes.add(entry.key_span, "the pods do not get this label of Kubeflow's", label_hint);
        } else if entry.key == "containerName" && old_name.is_some() && entry.node.text() == old_name {
            notes.add(entry.node.span, RENAMED, "write that name here");
        }
        search(&entry.node, old_name, notes);
    }
}
