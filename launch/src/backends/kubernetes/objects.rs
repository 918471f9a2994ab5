//! The names and labels that all of a run's objects share.

use serde_json::{Value, json};

use crate::record::Run;

pub(super) const CONFIG_MAP_LIMIT: usize = 1 << 20;
pub(super) const MAIN_CONTAINER: &str = "main";
/// Only a helper that has restarted alone has this.
pub(super) const RESTART_LABEL: &str = "podwright.io/restart";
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
    json!({
        "app.kubernetes.io/managed-by": "podwright",
        "podwright.io/workflow": run.plan.workflow,
        "podwright.io/job": run.plan.job,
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
