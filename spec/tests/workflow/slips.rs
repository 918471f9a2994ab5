//! Slips that are valid YAML, and that would run something else than was meant.

use crate::{read, read_with, refused, warned, warnings, with_job};

fn in_role(keys: &str) -> String {
    with_job(&format!("roles: [{{name: x, image: i, {keys}}}]"))
}

fn at_top(line: &str) -> String {
    format!("{}{line}\n", in_role("replicas: 1"))
}

fn with_params(params: &str) -> String {
    in_role("replicas: 1").replace("{n: 2, lr: 0.10}", params)
}

#[test]
fn a_value_that_a_comma_cuts_short_is_named() {
    warned(in_role("env: {NIC: eth0,eth1}"), "the comma ends the value of `NIC`, so `eth1` is not part of it");
    warned(in_role("slurm: {partition: gpu, debug}"), "the comma ends the value of `partition`");
    refused(in_role("env: {DEVICES: 0,1}"), "the comma ends the value of `DEVICES`");
    refused(in_role("env: {OPTIONS: a=1,b=2}"), "the comma ends the value of `OPTIONS`");
    refused(in_role("slurm: {mail-type: END,FAIL}"), "the comma ends the value of `mail-type`");
    refused(in_role("command: echo a,b"), "the comma ends the value of `command`");
    refused(with_params("{layers: 64,128}"), "the comma ends the value of `layers`");
    warned(in_role("command: [train, --gpus=0,1]"), "these are two words");
    warned(in_role("command: [train, --sets=a,b]"), "these are two words");
    warned(in_role("command: [train, --gpus, 0,1]"), "these are two words");
}

#[test]
fn a_comma_that_is_meant_to_end_a_value_gets_no_warning() {
    for keys in [
        "env: {A: 1,B: 2}",
        "env: {A: 1, B: null, C: ~, D: , 'E': }",
        "env: {A: 'a,b'}",
        "env: {A}",
        "command: [sleep,1,2]",
        "command: [python,train.py, --lr=1,--fast, '0,1']",
    ] {
        assert_eq!(warnings(in_role(keys)), [""; 0], "{keys}");
    }
    refused(with_params("{n: 1, token}"), "pass --set token=VALUE");
    refused(in_role("env: {A: 1, B:2}"), "a space after the colon");
}

#[test]
fn slips_in_params_are_named() {
    refused(with_params("{lr:0.1}"), "a space after the colon");
    warned(with_params("{model: “bert”}"), "curly quotes");
    assert!(read(with_params("{model: '“bert”'}")).warnings.is_empty());
}

#[test]
fn a_replacement_that_cannot_do_what_was_meant_gets_a_warning() {
    let said = |text: String, name: &str, value: &str| -> Vec<String> {
        let warnings = read_with(text, &[(name, value)]).unwrap().warnings;
        warnings.iter().map(|warning| format!("{} ({})", warning.message, warning.hint)).collect()
    };
    let uses_n = in_role("env: {N: '${{ params.n }}'}");
    assert!(said(uses_n.clone(), "lr", "1")[0].contains("--set lr has no effect"));
    assert!(said(uses_n.clone(), "n", "2,lr=3")[0].contains("--set n=... --set lr=..."));
    assert_eq!(said(uses_n, "n", "a=1,b=2"), [""; 0]);
    assert_eq!(said(at_top("kubernetes: {namespace: 'n${{ params.n }}'}"), "n", "3"), [""; 0]);
    let swept = with_job("matrix: {lr: [1, 2]}\nroles: [{name: x, image: i, env: {LR: '${{ matrix.lr }}'}}]");
    assert!(said(swept, "lr", "3")[0].contains("write --matrix lr="));
}

#[test]
fn a_key_that_is_indented_wrongly_is_named() {
    warned(in_role("env: {A: 1, replicas: 4}"), "`replicas` is inside `env`");
    warned(in_role("env: {stallTimeout: 5m}"), "beside `roles`");
    assert!(read(in_role("env: {name: a, labels: /a.csv, timeout: 5, REPLICAS: 4}")).warnings.is_empty());
    warned(in_role("replicas: 2, overrides: [{index: 1}], env: {A: 1}"), "this override sets nothing");
    refused(at_top("slurm: {options: {host: login}}"), "directly in the workflow's `slurm`");
}

#[test]
fn a_flag_of_sbatch_is_given_or_named() {
    warned(at_top("slurm: {options: {exclusive: }}"), "`true` for a flag");
    let workflow = read(at_top("slurm: {options: {exclusive: True, hold: FALSE}}"));
    assert_eq!(Vec::from_iter(workflow.jobs[0].shapes[0].settings.slurm.values()), ["true", "false"]);
}

#[test]
fn slips_in_storage_and_secrets_are_named() {
    refused(at_top("storage: runs"), "`persistentVolumeClaim: {claimName: NAME}`");
    refused(at_top("storage: {hostPath: {path: /a}, mountPath: /b}"), "$PODWRIGHT_OUTPUT");
    warned(at_top("storage: {persistentVolumeClaim: runs}"), "with no `claimName`");
    warned(in_role("volumes: [{mountPath: /a, hostPath: /a}]"), "with no `path`");
    warned(at_top("storage: {emptyDir: {}}"), "ends with it");
    refused(in_role("secrets: [HF_TOKEN]"), "goes in `passEnv`");
}
