//! Params and `${{ }}`.

use podwright_spec::BackendNeeds;
use serde_json::json;

use crate::{command, env, job, read, read_with, refused, shape, with_job};

#[test]
fn a_param_works_in_any_value_and_can_be_replaced() {
    let text = with_job(
        r#"
timeout: ${{ params.n }}m
roles:
  - name: x${{ params.n }}
    replicas: ${{ params.n }}
    image: base:${{params.lr}}
    resources: {gpu: "${{ params.n }}"}
    pod: {spec: {priority: "${{ params.n }}"}}
"#,
    );
    for (params, n) in [(&[][..], 2), (&[("n", "9"), ("n", "3")], 3)] {
        let job = read_with(&text, params).unwrap().jobs.remove(0);
        assert_eq!((job.ranks.len(), job.policy.timeout_seconds), (n, Some(60 * n as u64)));
        assert_eq!((&job.ranks[0].role, &*shape(&job, 0).image.base.to_string()), (&format!("x{n}"), "base:0.10"));
        assert_eq!(shape(&job, 0).settings.resources["nvidia.com/gpu"], n.to_string());
        assert_eq!(shape(&job, 0).settings.pod, [json!({"spec": {"priority": n}})]);
    }
}

#[test]
fn a_replaced_param_is_text_and_never_yaml_or_an_expression() {
    let text = with_job("roles: [{name: x, image: i, env: {A: '${{ params.lr }}'}}]");
    for value in ["null", "", "007", "a: [b", "${{ rank }}", "x=y, z"] {
        let job = read_with(&text, &[("lr", value)]).unwrap().jobs.remove(0);
        assert_eq!(env(&shape(&job, 0).settings), [format!("A={value}")]);
    }
}

#[test]
fn a_param_without_a_default_must_be_set() {
    let text = with_job("roles: [{name: x, image: i, replicas: '${{ params.n }}'}]").replace("n: 2", "n: null");
    refused(&text, "the param `n` has no value (pass --set n=VALUE");
    assert_eq!(read_with(&text, &[("n", "4")]).unwrap().jobs[0].ranks.len(), 4);
}

#[test]
fn launch_values_wait_and_all_else_stays_as_typed() {
    let words =
        "['${{rank}}/${{ size }}', '${{ role }}-${{ index }}', '${{ leader }}:${{ port }}', '$$ $(a) $${{ b }}']";
    let job = job(&format!("roles: [{{name: x, image: i, command: {words}, env: {{O: '${{{{ output }}}}'}}}}]"));
    let settings = &shape(&job, 0).settings;
    assert_eq!(command(settings), ["<Rank>/<Size>", "<Role>-<Index>", "<Leader>:<Port>", "$$ $(a) ${{ b }}"]);
    assert_eq!(env(settings), ["O=<Output>"]);
}

#[test]
fn a_wrong_expression_is_explained() {
    for (setting, expected) in [
        ("command: '${{ rnak }}'", "`rnak` is not an expression (did you mean `rank`?)"),
        ("command: '${{ params.LR }}'", "there is no param `LR` (did you mean `lr`?)"),
        ("command: '${{ rank }'", "is never closed"),
        ("node: 'n${{ rank }}'", "only `params` expressions work here"),
        ("command: [${{ rank }}]", "needs quotes"),
        ("command: '${{ jobs.k.output }}'", "add `needs: [k]`"),
    ] {
        refused(with_job(&format!("roles: [{{name: x, image: i, {setting}}}]")), expected);
    }
}

#[test]
fn the_output_of_any_job_before_can_be_read_but_on_kubernetes_only_with_storage() {
    let text = with_job("roles: [{name: x, image: i, command: p}]")
        + "  k: {needs: j, roles: [{name: x, image: i, command: p}]}\n"
        + "  l: {needs: k, roles: [{name: x, image: i, command: '${{ jobs.j.output }}'}]}\n";
    let check = |text: &str, backend| {
        let workflow = read(text);
        workflow.check_for(backend, &workflow.jobs).map_err(|problems| problems.to_string())
    };
    let cluster = BackendNeeds { storage_for_outputs: true, ..BackendNeeds::default() };
    assert_eq!(check(&text, BackendNeeds::default()), Ok(()));
    assert!(check(&text, cluster).unwrap_err().contains("needs `storage`"));
    assert_eq!(check(&(text + "storage: {hostPath: {path: /runs}}\n"), cluster), Ok(()));
}
