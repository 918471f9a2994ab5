//! Files as people type and save them.

use serde_json::{Value, json};

use crate::{command, env, job, read, refused, shape, with_job};

const CLEAN: &str = "\
version: 1
name: w
jobs:
  j:
    roles:
      - name: x
        image: i
        env: {A: é}
        command: |
          one
          two
";

fn meaning(bytes: impl AsRef<[u8]>) -> Value {
    let workflow = read(bytes);
    let job = &workflow.jobs[0];
    let shapes: Vec<Value> =
        job.shapes.iter().map(|shape| json!([shape.image.base.to_string(), format!("{:?}", shape.settings)])).collect();
    json!([workflow.name, job.name, format!("{:?}", job.ranks), shapes])
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn every_encoding_and_line_ending_gives_the_clean_files_result() {
    for text in [CLEAN.to_owned(), CLEAN.replace('\n', "\r\n"), CLEAN.replace('\n', "\r")] {
        for text in [format!("\u{feff}{text}"), text] {
            for bytes in [utf16(&text, u16::to_le_bytes), utf16(&text, u16::to_be_bytes), text.into_bytes()] {
                assert_eq!(meaning(bytes), meaning(CLEAN));
            }
        }
    }
}

#[test]
fn markers_comments_and_json_give_the_clean_files_result() {
    let role = json!({"name": "x", "image": "i", "env": {"A": "é"}, "command": "one\ntwo\n"});
    let json = json!({"version": 1, "name": "w", "jobs": {"j": {"roles": [role]}}});
    for text in [
        format!("%YAML 1.2\n---\n{CLEAN}...\n"),
        format!("# note\n\n---\n{CLEAN}---\n"),
        CLEAN.replace("version: 1", "\"version\": '1'   # note"),
        json.to_string().replace('é', "\\u00e9"),
        format!("{json:#}").replace("  ", "\t"),
    ] {
        assert_eq!(meaning(&text), meaning(CLEAN), "{text}");
    }
}

#[test]
fn a_file_in_an_old_code_page_is_refused_at_the_character() {
    let latin: Vec<u8> = CLEAN.chars().map(|c| c as u8).collect();
    refused(latin, ":8: this is not valid UTF-8 text (save the file as UTF-8)");
}

#[test]
fn anchors_and_merge_keys_are_expanded_and_own_keys_win() {
    let job = job("
roles:
  - &first {name: x, image: i, env: &env {A: 1, B: 2}}
  - <<: *first
    name: y
    env: {B: 3, <<: [*env, {A: 4, C: 5}]}
");
    assert_eq!((&*job.ranks[1].role, &*shape(&job, 1).image.base.to_string()), ("y", "i"));
    assert_eq!(env(&shape(&job, 1).settings), ["A=1", "B=3", "C=5"]);
}

#[test]
fn scalars_are_kept_as_typed() {
    for typed in ["007", "no", "1e3", "3.10", "0x1F", "1_000", "True", "2024-01-02", "12:30", ".inf", "+1"] {
        let role = format!("name: x, image: i, command: [{typed}], env: {{A: {typed}, B: '${{{{ params.lr }}}}'}}");
        let rest = format!("annotations: {{a: {typed}}}, tolerations: [{{value: {typed}}}]");
        let job = read(with_job(&format!("roles: [{{{role}, {rest}}}]")).replace("0.10", typed)).jobs.remove(0);
        let settings = &shape(&job, 0).settings;
        assert_eq!(command(settings), [typed]);
        assert_eq!(env(settings), [format!("A={typed}"), format!("B={typed}")]);
        assert_eq!((&*settings.annotations["a"], &settings.tolerations[0]["value"]), (typed, &json!(typed)));
    }
}

#[test]
fn a_misspelt_key_is_one_fault_with_the_right_spelling() {
    for (right, typed) in [("version", "Version"), ("roles", "role"), ("image", "imgae"), ("command", "COMMAND")] {
        refused(CLEAN.replace(right, typed), &format!("has no key `{typed}` (did you mean `{right}`?)"));
    }
    refused(CLEAN.replace("env:", "node_selector:").replace('é', "e"), "did you mean `nodeSelector`?");
}

#[test]
fn tabs_and_other_slips_are_named() {
    refused(CLEAN.replace("    roles", "\troles"), ":5: ");
    refused(CLEAN.replace("    roles", "\troles"), "indent with spaces, not tabs");
    refused(CLEAN.replace("    roles", "\u{a0}\u{a0}\u{a0}\u{a0}roles"), "no-break space");
    refused(CLEAN.replace("name: w", "name:\u{a0}w"), ":2: this is a no-break space");
    refused(format!("```yaml\n{CLEAN}```\n"), "remove the ``` lines");
    refused(CLEAN.replace("{A: é}", "{A:1}"), "a space after");
    refused(CLEAN.replace("image: i", "image: a: b"), ":7: this is not valid YAML: mapping values are not allowed");
    refused(CLEAN.replace("image: i", "image: !env I"), "the tag !env has no meaning");
}

#[test]
fn a_key_at_the_wrong_level_is_sent_to_its_place() {
    let in_role = |keys: &str| with_job(&format!("roles: [{{name: x, image: i, {keys}}}]"));
    refused(in_role("stallTimeout: 5m"), "it belongs in a job, beside `roles`");
    refused(in_role("apt: [git]"), "it belongs in a role's `image`");
    refused(in_role("qos: high"), "it belongs in `slurm.options` or in a role's `slurm`");
    refused(in_role("replicas: 1") + "\nslurm: {partition: batch}", "it belongs in `slurm.options`");
    refused(in_role("restarts: {failures: 2}"), "go in the job's `restarts`");
    refused(with_job("passEnv: [A]\nroles: [{name: x, image: i}]"), "it belongs in a role, or in the job's `defaults`");
    assert!(read(in_role("env: {A: 1, passEnv: TOKEN}")).warnings[0].message.contains("`passEnv` is inside `env`"));
}

#[test]
fn memory_whose_unit_was_forgotten_gets_a_warning() {
    let warnings = |memory: &str| {
        read(with_job(&format!("roles: [{{name: x, image: i, resources: {{memory: {memory}}}}}]"))).warnings
    };
    assert!(warnings("512")[0].message.contains("512 bytes"));
    assert!(warnings("512Mi").is_empty() && warnings("536870912").is_empty());
}
