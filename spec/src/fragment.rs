//! Pieces of Kubernetes objects: how their YAML becomes JSON, and how one merges into another.

use serde_json::Value;

/// Maps whose values are all text in Kubernetes, and fields that are, whatever they look like.
const TEXT_MAPS: [&str; 8] =
    ["labels", "annotations", "nodeSelector", "matchLabels", "limits", "requests", "volumeAttributes", "options"];
const TEXT_FIELDS: [&str; 12] = [
    "name",
    "key",
    "value",
    "values",
    "command",
    "args",
    "path",
    "subPath",
    "claimName",
    "secretName",
    "image",
    "sizeLimit",
];

/// An unquoted scalar, with the type that Kubernetes expects of field `key` within field `parent`.
pub(crate) fn typed(text: &str, key: &str, parent: &str) -> Value {
    if TEXT_FIELDS.contains(&key) || TEXT_MAPS.contains(&parent) {
        return text.into();
    }
    let octal = text.strip_prefix("0o").or(text.strip_prefix('0')).filter(|_| matches!(key, "mode" | "defaultMode"));
    if let Some(mode) = octal.and_then(|digits| i64::from_str_radix(digits, 8).ok()) {
        mode.into()
    } else if let Ok(number) = text.parse::<i64>() {
        number.into()
    } else if let Ok(flag) = text.to_lowercase().parse::<bool>() {
        flag.into()
    } else {
        text.into()
    }
}

/// Maps merge by key and lists of named things by name; a null removes. Tolerations add up, other lists are replaced.
pub fn merge_fragment(target: &mut Value, patch: &Value) {
    match (target, patch) {
        (Value::Object(target), Value::Object(patch)) => {
            for (key, value) in patch {
                match (target.get_mut(key), value) {
                    (_, Value::Null) => drop(target.remove(key)),
                    (Some(Value::Array(old)), Value::Array(new)) => merge_list(key, old, new),
                    _ => merge_fragment(target.entry(key).or_insert(Value::Null), value),
                }
            }
        }
        (target, Value::Object(_)) => {
            *target = Value::Object(serde_json::Map::new());
            merge_fragment(target, patch);
        }
        (target, _) => *target = patch.clone(),
    }
}

fn merge_list(key: &str, old: &mut Vec<Value>, new: &[Value]) {
    // One volume may be mounted at several paths.
    let identity = if key == "volumeMounts" { "mountPath" } else { "name" };
    if key == "tolerations" || key == "envFrom" {
        old.extend_from_slice(new);
    } else if !new.is_empty() && new.iter().all(|item| item.get(identity).is_some()) {
        for item in new {
            match old.iter_mut().find(|known| known.get(identity) == item.get(identity)) {
                // A variable has a value or a source, and a volume one source: two cannot be blended.
                Some(known) if matches!(key, "env" | "volumes" | "volumeMounts") => *known = item.clone(),
                Some(known) => merge_fragment(known, item),
                None => old.push(item.clone()),
            }
        }
    } else {
        *old = new.to_vec();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn lists_merge_by_name_and_null_removes() {
        let mut pod =
            json!({"a": 1, "containers": [{"name": "main", "args": ["x"], "env": [{"name": "A", "value": "1"}]}]});
        let main = json!({"name": "main", "args": ["y"], "env": [{"name": "A", "valueFrom": {}}]});
        merge_fragment(&mut pod, &json!({"a": null, "containers": [main, {"name": "side"}]}));
        assert_eq!(pod, json!({"containers": [main, {"name": "side"}]}));
    }

    #[test]
    fn scalars_take_the_type_of_their_field() {
        assert_eq!(typed("007", "value", "env"), json!("007"));
        assert_eq!(typed("true", "team", "labels"), json!("true"));
        assert_eq!(typed("0644", "defaultMode", "secret"), json!(420));
        assert_eq!(typed("true", "hostNetwork", "spec"), json!(true));
    }
}
