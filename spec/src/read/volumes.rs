//! A role's `volumes` and the workflow's `storage`, which are Kubernetes volume sources.

use serde_json::Value as Json;

use super::reader::Reader;
use crate::values;
use crate::yaml::{Node, Value};

const MOUNT_KEYS: [&str; 4] = ["mountPath", "subPath", "readOnly", "name"];
const SOURCES: &str = "persistentVolumeClaim hostPath emptyDir nfs configMap secret csi ephemeral projected \
    downwardAPI image cephfs iscsi fc rbd azureFile azureDisk awsElasticBlockStore gcePersistentDisk cinder \
    flexVolume glusterfs portworxVolume vsphereVolume";
const WRITE_A_CLAIM: &str = "write `persistentVolumeClaim: {claimName: NAME}`";

/// One source, and where it is mounted.
pub(super) fn mounted(reader: &mut Reader, node: &Node) -> Json {
    let faults = reader.faults;
    let volume = source(reader, node, &MOUNT_KEYS);
    if reader.faults == faults && node.get("mountPath").is_none() {
        reader.fault(node.span, "this volume has no `mountPath`", "say where it appears, as `mountPath: /data`");
    }
    reader.value(node.get("mountPath"), values::absolute_path);
    volume
}

pub(super) fn storage(reader: &mut Reader, node: &Node) -> Json {
    if let Some(entry) = node.entries().iter().find(|entry| MOUNT_KEYS.contains(&&*entry.key)) {
        let hint = "Podwright mounts it, and each rank finds its folder in $PODWRIGHT_OUTPUT";
        reader.fault(entry.key_span, format!("`storage` has no key `{}`", entry.key), hint);
        return Json::Null;
    }
    if let Some(entry) = node.entries().iter().find(|entry| matches!(&*entry.key, "emptyDir" | "ephemeral")) {
        let message = format!("with `{}`, each pod has its own output folder, which ends with it", entry.key);
        reader.warn(entry.key_span, message, WRITE_A_CLAIM);
    }
    source(reader, node, &[])
}

fn source(reader: &mut Reader, node: &Node, other_keys: &[&str]) -> Json {
    if !matches!(node.value, Value::Map(_)) {
        reader.fault(node.span, format!("expected a volume, but found {}", node.kind()), WRITE_A_CLAIM);
        return Json::Null;
    }
    let faults = reader.faults;
    let sources: Vec<&str> = SOURCES.split(' ').collect();
    reader.refuse_other_keys(node, "a volume", &[other_keys, &sources].concat());
    let volume = reader.fragment(node);
    if reader.faults == faults && sources.iter().filter(|source| node.get(source).is_some()).count() != 1 {
        reader.fault(node.span, "a volume needs exactly one source", WRITE_A_CLAIM);
    }
    // Only warnings, since other backends run the workflow without the volume.
    for (kind, key) in [("persistentVolumeClaim", "claimName"), ("hostPath", "path")] {
        if let Some(source) = node.get(kind).filter(|source| source.get(key).is_none()) {
            let message = format!("Kubernetes refuses a `{kind}` with no `{key}`");
            reader.warn(source.span, message, format!("write `{kind}: {{{key}: ...}}`"));
        }
    }
    volume
}
