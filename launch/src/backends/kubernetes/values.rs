//! Rank 0's values travel as its container's termination message, which needs no storage, no rights and no root.
//!
//! A kubelet cuts a long message without a sign. So one that is as long as it may be counts as cut.

use serde_json::{Value, json};

use super::objects::MAIN_CONTAINER;
use super::pod_facts::PodFacts;
use crate::values::{InvalidValues, MOST_VALUES_BYTES, VALUES_MOUNT, VALUES_VARIABLE, Values, parse_values};

/// A kubelet divides this evenly among a pod's containers, init containers included.
const MOST_BYTES_OF_POD: usize = 12 << 10;
const DEFAULT_MESSAGE_PATH: &str = "/dev/termination-log";

/// Call it once the role's `pod` is merged. A role that names its own message file keeps it, and has no values.
pub(super) fn add_values_file(pod: &mut Value, rank: usize) {
    let mut containers = pod["spec"]["containers"].as_array_mut().into_iter().flatten();
    let Some(main) = containers.find(|container| container["name"] == MAIN_CONTAINER) else { return };
    if main.get("terminationMessagePath").is_some() {
        return;
    }
    // Not the default path, where programs leave messages that are no values. Other ranks' files are never read.
    let mut path = DEFAULT_MESSAGE_PATH;
    if rank == 0 {
        path = VALUES_MOUNT;
        main["terminationMessagePath"] = json!(path);
    }
    if let Some(env) = main.get_mut("env").and_then(Value::as_array_mut)
        && !env.iter().any(|variable| variable["name"] == VALUES_VARIABLE)
    {
        env.push(json!({"name": VALUES_VARIABLE, "value": path}));
    }
}

pub(super) fn read_values(pod: &PodFacts) -> Result<Values, InvalidValues> {
    let main = pod.spec.containers.iter().find(|container| container.name == MAIN_CONTAINER);
    if main.and_then(|main| main.termination_message_path.as_deref()) != Some(VALUES_MOUNT) {
        return Ok(Values::new());
    }
    let message = pod.exit().and_then(|exit| exit.message.as_deref()).unwrap_or_default();
    // Debug containers that were added later take their share too.
    let containers = pod.containers().count() + pod.status.ephemeral_container_statuses.iter().flatten().count();
    let share = MOST_BYTES_OF_POD / containers.max(1);
    if message.len() >= MOST_VALUES_BYTES {
        return Err(InvalidValues("the file reaches the limit of 4 KiB, where Kubernetes cuts it".to_owned()));
    }
    if message.len() >= share {
        let reason = format!("Kubernetes cuts it in a pod with {containers} containers");
        return Err(InvalidValues(format!("the file reaches {share} bytes, where {reason}")));
    }
    parse_values(message.as_bytes())
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;

    use super::*;

    fn read(path: &str, message: &str, sidecars: usize) -> Result<Values, InvalidValues> {
        let status = |name: &str| {
            let state = json!({"terminated": {"exitCode": 0, "message": message}});
            json!({"name": name, "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state})
        };
        let pod = json!({
            "spec": {"containers": [{"name": "main", "terminationMessagePath": path}]},
            "status": {"containerStatuses": [status("main")], "initContainerStatuses": vec![status("side"); sidecars]},
        });
        read_values(&PodFacts::from(serde_json::from_value::<Pod>(pod).unwrap()))
    }

    #[test]
    fn a_message_that_fills_its_share_is_not_taken() {
        let message = |bytes: usize| format!("a={}", "x".repeat(bytes - 2));
        for (sidecars, limit) in [(0, 4096), (2, 4096), (3, 3072), (11, 1024)] {
            assert!(read(VALUES_MOUNT, &message(limit - 1), sidecars).is_ok());
            assert!(read(VALUES_MOUNT, &message(limit), sidecars).is_err(), "{sidecars} sidecars");
        }
    }

    #[test]
    fn the_message_of_a_pod_that_has_no_values_file_is_left_alone() {
        assert_eq!(read(DEFAULT_MESSAGE_PATH, "all done", 0), Ok(Values::new()));
    }
}
