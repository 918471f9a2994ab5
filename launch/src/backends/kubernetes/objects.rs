//! The names and labels that all of a run's objects share.

use podwright_spec::declared_name;
use serde_json::{Value, json};

use crate::names::cell_id;
use crate::record::Run;

pub(super) const CONFIG_MAP_LIMIT: usize = 1 << 20;
pub(super) const MAIN_CONTAINER: &str = "main";
/// Only a helper that has restarted alone has this.
pub(super) const RESTART_LABEL: &str = "podwright.io/restart";
/// Only a cell's objects have this.
pub(super) const CELL_LABEL: &str = "podwright.io/cell";
/// On a pod with a long log: the time of its first line. Nothing else shows that the log has been rotated since.
pub(super) const LOG_START: &str = "podwright.io/log-start";
/// Stands for the pod's own address until the text is escaped. No user's text holds a NUL.
pub(super) const OWN_ADDRESS: &str = "\0";

// The parts of object names. A rank's host name ends in a digit, so it is none of these.
pub(super) const HEADLESS: &str = "all";
pub(super) const SHARED: &str = "files";
pub(super) const KEYS: &str = "ssh";
pub(super) const GROUP: &str = "gang";

pub(super) fn labels(run: &Run) -> Value {
    let mut labels = json!({
        "app.kubernetes.io/managed-by": "podwright",
        "podwright.io/workflow": run.plan.workflow,
        "podwright.io/job": run.plan.declared_name(),
        "podwright.io/run": run.name,
        "podwright.io/id": run.id,
    });
    if run.plan.cell.is_some() {
        labels[CELL_LABEL] = json!(cell_id(&run.plan.job));
    }
    labels
}

/// To append to a label selector, so that it matches the objects of a job or a cell.
pub(super) fn job_selector(name: &str) -> String {
    let job = declared_name(name);
    let cell = if job == name { String::new() } else { format!(",{CELL_LABEL}={}", cell_id(name)) };
    format!(",podwright.io/job={job}{cell}")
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
