//! What a run's key is made of. A run is named after its key, so the key must not change from release to release:
//! a retried CI job would not find its live run, and would start a second one.
//!
//! The names, order and JSON of the parts below are therefore fixed. A new setting goes at the end of its list, and only
//! when it differs from its default. Each struct is taken apart in full, so that a new field cannot be overlooked.

use std::collections::BTreeMap;

use podwright_engine::{Digest, Hasher, Key};
use podwright_launch::{Gang, JobPlan, NeededRuns, Payload, SlurmSetup};
use podwright_spec::{
    DEFAULT_STOP_GRACE_SECONDS, GangScheduling, Policy, Rank, Restarts, Settings, Template, TemplatePart, Variable,
};
use serde_json::{Value, json};

struct Part {
    name: &'static str,
    value: Value,
}

fn part(name: &'static str, value: Value) -> Part {
    Part { name, value }
}

pub(super) fn add_to_key(plan: &JobPlan, needed: &NeededRuns, key: &mut Key) {
    for job in &plan.needs {
        key.add(format!("the run of job {job}"), needed.identities.get(job).map_or("", String::as_str));
    }
    key.add_list("the job's name", [&plan.workflow, &plan.job]);
    for (label, value) in labelled_parts(&plan.gang, |shape| payload_parts(&plan.gang.shapes[shape].payload)) {
        key.add(label, value.to_string());
    }
}

/// Like the key, but with what each shape's image or files were made from in their place. `sources` is by shape.
pub(super) fn fingerprint(gang: &Gang, sources: &[Digest]) -> String {
    let mut hasher = Hasher::default();
    for (label, value) in labelled_parts(gang, |shape| vec![part("sources", json!(sources[shape].to_string()))]) {
        hasher.field(label).field(value.to_string());
    }
    hasher.finish().to_string()
}

/// The key of a run that is only rendered, for which no needed runs exist. `inputs` is a JSON object.
pub(super) fn preview_key(gang: &Gang, inputs: &str) -> String {
    let object = |parts: Vec<Part>| -> Value { parts.into_iter().map(|part| (part.name, part.value)).collect() };
    let mut shapes = Vec::new();
    for shape in &gang.shapes {
        let mut fields = object(payload_parts(&shape.payload));
        fields["settings"] = object(settings_parts(&shape.settings));
        shapes.push(fields);
    }
    let mut fields = BTreeMap::new();
    for Part { name, value } in gang_parts(gang) {
        fields.insert(name, value.to_string());
    }
    fields.insert("inputs", inputs.to_owned());
    fields.insert("policy", object(policy_parts(&gang.policy)).to_string());
    fields.insert("shapes", Value::from(shapes).to_string());
    let fields: Vec<String> = fields.iter().map(|(name, value)| format!("\"{name}\":{value}")).collect();
    Digest::of(format!("{{{}}}", fields.join(","))).to_string()
}

/// Each label is the subject of a sentence such as "worker-0's command changed".
fn labelled_parts(gang: &Gang, code_of_shape: impl Fn(usize) -> Vec<Part>) -> Vec<(String, Value)> {
    let mut parts = Vec::new();
    for Part { name, value } in gang_parts(gang).into_iter().chain(policy_parts(&gang.policy)) {
        parts.push((format!("the job's {name}"), value));
    }
    for rank in gang.first_rank_of_each_shape() {
        let code = code_of_shape(gang.ranks[rank].shape);
        for Part { name, value } in code.into_iter().chain(settings_parts(&gang.shape(rank).settings)) {
            parts.push((format!("{}'s {name}", gang.label(rank)), value));
        }
    }
    parts
}

fn gang_parts(gang: &Gang) -> Vec<Part> {
    // A run of `dev` has a key of another kind.
    let Gang {
        backend,
        policy: _,
        ranks,
        shapes: _,
        storage,
        service_account,
        image_pull_secrets,
        engine: _,
        slurm,
        dev: _,
    } = gang;
    let mut parts = vec![
        part("backend", json!(backend.to_string())),
        // Docker and Podman give the same run.
        part("engine", Value::Null),
        part("imagePullSecrets", json!(image_pull_secrets)),
        part("ranks", ranks.iter().map(rank_json).collect()),
        part("serviceAccount", json!(service_account)),
        part("storage", json!(storage)),
    ];
    if let Some(SlurmSetup { runtime, lines }) = slurm {
        parts.push(part("runtime", json!(runtime.to_string())));
        parts.push(part("setup", json!(lines)));
    }
    parts
}

fn rank_json(Rank { role, index, helper, restarts, node, shape }: &Rank) -> Value {
    let mut rank = json!({"helper": helper, "index": index, "node": node, "role": role, "shape": shape});
    if *restarts > 0 {
        rank["restarts"] = json!(restarts);
    }
    rank
}

fn policy_parts(policy: &Policy) -> Vec<Part> {
    let Policy {
        framework,
        spread,
        exclusive,
        restarts,
        timeout_seconds,
        start_timeout_seconds,
        stop_grace_seconds,
        stall_timeout_seconds,
        priority_class,
        gang,
    } = policy;
    let restarts = match restarts {
        Restarts::Total(count) => json!(count),
        Restarts::ByKind { failures, disruptions, fatal_exit_codes } => {
            json!({"disruptions": disruptions, "failures": failures, "fatalExitCodes": fatal_exit_codes})
        }
    };
    let gang = gang.as_ref().map(|GangScheduling { scheduler, queue, scheduler_name }| {
        json!({"queue": queue, "scheduler": scheduler.to_string(), "schedulerName": scheduler_name})
    });
    let mut parts = vec![
        part("exclusive", json!(exclusive)),
        part("framework", json!(framework.to_string())),
        part("gang", json!(gang)),
        part("restarts", restarts),
        part("spread", json!(spread)),
        part("startTimeoutSeconds", json!(start_timeout_seconds)),
        part("timeoutSeconds", json!(timeout_seconds)),
    ];
    if *stop_grace_seconds != DEFAULT_STOP_GRACE_SECONDS {
        parts.push(part("stopGrace", json!(stop_grace_seconds)));
    }
    if let Some(seconds) = stall_timeout_seconds {
        parts.push(part("stallTimeout", json!(seconds)));
    }
    if let Some(name) = priority_class {
        parts.push(part("priorityClass", json!(name)));
    }
    parts
}

fn payload_parts(payload: &Payload) -> Vec<Part> {
    let files = payload.files().map(|files| json!({"id": files.id, "searchPaths": files.search_paths}));
    vec![
        part("architecture", json!(payload.architecture())),
        part("files", json!(files)),
        part("image", json!(payload.image())),
    ]
}

fn settings_parts(settings: &Settings) -> Vec<Part> {
    let Settings {
        command,
        keeps_entrypoint,
        working_dir,
        processes,
        env,
        pass_env,
        labels,
        annotations,
        // Release 0.1.0 took such a null too, and its runs keep their names. It cannot change a result.
        removed_annotations: _,
        node_selector,
        resources,
        tolerations,
        volumes,
        secrets,
        pod,
        slurm,
    } = settings;
    let mut parts = vec![
        part("annotations", json!(annotations)),
        part("command", command.as_ref().map_or(Value::Null, |words| words.iter().map(template_json).collect())),
        part("env", env.iter().map(|(name, value)| (name, template_json(value))).collect()),
        part("labels", json!(labels)),
        part("nodeSelector", json!(node_selector)),
        part("pod", json!(pod)),
        part("processes", json!(processes)),
        part("resources", json!(resources)),
        part("secrets", json!(secrets)),
        part("tolerations", json!(tolerations)),
        part("volumes", json!(volumes)),
        part("workingDir", json!(working_dir)),
    ];
    if *keeps_entrypoint {
        parts.push(part("entrypoint", json!("image")));
    }
    if !pass_env.is_empty() {
        parts.push(part("passEnv", json!(pass_env)));
    }
    if !slurm.is_empty() {
        parts.push(part("slurm", json!(slurm)));
    }
    parts
}

fn template_json(template: &Template) -> Value {
    let part_json = |part: &TemplatePart| match part {
        TemplatePart::Text(text) => json!(text),
        TemplatePart::Variable { of } => json!({"of": variable_json(of)}),
    };
    template.parts().iter().map(part_json).collect()
}

fn variable_json(variable: &Variable) -> Value {
    match variable {
        Variable::Rank => json!("rank"),
        Variable::Index => json!("index"),
        Variable::Role => json!("role"),
        Variable::Size => json!("size"),
        Variable::Leader => json!("leader"),
        Variable::Port => json!("port"),
        Variable::Output => json!("output"),
        Variable::JobOutput(job) => json!({"jobOutput": job}),
        // What these yield follows from the runs that are needed, whose identities are in the key.
        Variable::JobCells(job) => json!({"jobCells": job}),
        Variable::JobValue { job, name } => json!({"jobValue": [job, name]}),
    }
}

#[cfg(test)]
mod tests {
    use podwright_launch::decode_plan;

    use super::*;

    /// From a record that was written before `entrypoint` existed.
    fn released_gang() -> Gang {
        let record: Value = serde_json::from_str(include_str!("../../../tests/spine/record-v1.json")).unwrap();
        decode_plan(record["run"].to_string().as_bytes()).unwrap().gang
    }

    fn names(settings: &Settings) -> String {
        settings_parts(settings).iter().map(|part| part.name).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_new_setting_is_in_the_key_only_when_it_is_not_at_its_default() {
        let released = "annotations command env labels nodeSelector pod processes resources secrets tolerations volumes \
                        workingDir";
        let mut settings = released_gang().shapes.remove(0).settings;
        assert_eq!(names(&settings), released);
        settings.removed_annotations.insert(podwright_spec::DEFAULT_ANNOTATIONS[0].0.to_owned());
        assert_eq!(names(&settings), released);
        settings.keeps_entrypoint = true;
        assert_eq!(names(&settings), format!("{released} entrypoint"));
    }

    #[test]
    fn each_new_policy_gives_another_key() {
        let by_kind = |failures, disruptions, codes: &[i32]| Restarts::ByKind {
            failures,
            disruptions,
            fatal_exit_codes: codes.iter().copied().collect(),
        };
        let changes: [&dyn Fn(&mut Gang); 9] = [
            &|_| {},
            &|gang| gang.policy.restarts = by_kind(0, 0, &[]),
            &|gang| gang.policy.restarts = by_kind(1, 0, &[]),
            &|gang| gang.policy.restarts = by_kind(0, 1, &[]),
            &|gang| gang.policy.restarts = by_kind(0, 0, &[2]),
            &|gang| gang.policy.stop_grace_seconds = 5,
            &|gang| gang.policy.stall_timeout_seconds = Some(5),
            &|gang| gang.policy.priority_class = Some("low".to_owned()),
            &|gang| gang.ranks[0].restarts = 1,
        ];
        let mut keys = std::collections::BTreeSet::new();
        for change in changes {
            let mut gang = released_gang();
            change(&mut gang);
            keys.insert(preview_key(&gang, "{}"));
        }
        assert_eq!(keys.len(), changes.len());
    }

    #[test]
    fn a_fingerprint_follows_the_sources_and_settings_and_not_the_image() {
        let with_image = |name: &str| {
            let mut gang = released_gang();
            gang.shapes[0].payload = Payload::Image { name: name.to_owned(), architecture: "amd64".to_owned() };
            gang
        };
        let sources = [Digest::of("sources")];
        let original = fingerprint(&with_image("app@sha256:01"), &sources);
        assert_eq!(fingerprint(&with_image("app@sha256:02"), &sources), original);
        assert_ne!(fingerprint(&with_image("app@sha256:01"), &[Digest::of("edited")]), original);

        let mut with_more_restarts = with_image("app@sha256:01");
        with_more_restarts.policy.restarts = Restarts::Total(7);
        assert_ne!(fingerprint(&with_more_restarts, &sources), original);
    }
}
