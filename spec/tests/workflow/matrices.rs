//! `matrix`, and the needs and expressions between swept jobs.

use podwright_spec::{MatrixKey, Options, Workflow, load};

use crate::{command, options, read, refused, source, with_job};

const ROLES: &str = "roles: [{name: r, image: scratch, command: [x]}]";

/// Each job's keys, by its name. A job gets a role unless it has one.
fn with_jobs(jobs: &[(&str, &str)]) -> String {
    let mut text = "version: 1\nname: w\nparams: {n: 2}\njobs:\n".to_owned();
    for (name, keys) in jobs {
        text += &format!("  {name}: {{{keys}, {}}}\n", if keys.contains("roles") { "" } else { ROLES });
    }
    text
}

fn names(workflow: &Workflow) -> Vec<&str> {
    workflow.jobs.iter().map(|job| job.name.as_str()).collect()
}

fn numbers(count: usize) -> String {
    format!("{:?}", Vec::from_iter(0..count))
}

#[test]
fn a_matrix_works_wherever_a_param_does() {
    let workflow = read(with_job(
        r#"
matrix: {size: [1, "${{ params.n }}"], lr: [1e-3, "$${{ rank }}, b"]}
timeout: ${{ matrix.size }}h
roles: [{name: r, replicas: "${{ matrix.size }}", image: "base:${{ matrix.size }}", command: ["${{ matrix.lr }}"]}]
"#,
    ));
    let odd = r#"j[lr="${{ rank }}, b",size="#;
    assert_eq!(names(&workflow), ["j[lr=1e-3,size=1]", &format!("{odd}1]"), "j[lr=1e-3,size=2]", &format!("{odd}2]")]);
    let last = &workflow.jobs[3];
    assert_eq!((last.ranks.len(), last.policy.timeout_seconds), (2, Some(7200)));
    assert_eq!(command(&last.shapes[0].settings), ["${{ rank }}, b"]);
}

#[test]
fn a_replacement_reaches_every_matrix_with_its_key_and_both_forms() {
    let text = with_jobs(&[
        ("a", "matrix: {lr: null}"),
        ("b", "matrix: [{lr: 1, net: x}, {lr: 2, net: x}, {lr: 2, net: y}]"),
        ("c", "matrix: {seed: 1}"),
    ]);
    let matrix = vec![MatrixKey { name: "lr".to_owned(), values: vec!["7".to_owned(), "8".to_owned()] }];
    let workflow = load(source(text).unwrap(), &Options { matrix, ..options(&[]) }).unwrap();
    let expected = "a[lr=7] a[lr=8] b[lr=7,net=x] b[lr=8,net=x] b[lr=7,net=y] b[lr=8,net=y] c[seed=1]";
    assert_eq!(names(&workflow).join(" "), expected);
}

#[test]
fn a_cell_needs_the_cells_that_agree_on_the_shared_keys() {
    let workflow = read(with_jobs(&[
        ("report", "needs: eval"),
        ("eval", "needs: [train, data], matrix: {lr: [2, 1], set: a}"),
        ("train", "matrix: {lr: [1, 2, 3], seed: [2, 1]}"),
        ("data", "cache: true"),
    ]));
    let needs = |name: &str| workflow.jobs.iter().find(|job| job.name == name).unwrap().needs.join(" ");
    assert_eq!(needs("eval[lr=2,set=a]"), "train[lr=2,seed=1] train[lr=2,seed=2] data");
    assert_eq!(needs("report"), "eval[lr=1,set=a] eval[lr=2,set=a]");
    assert_eq!(workflow.select(&["eval[set=a,lr=1]".to_owned()]).unwrap().len(), 4);
    assert_eq!(workflow.select(&["eval".to_owned()]).unwrap().len(), 7);
}

#[test]
fn an_expression_for_one_run_is_refused_where_several_cells_are_needed() {
    let reading = |matrix: &str, expression: &str| {
        let role = format!("{{name: r, image: scratch, command: [x, '${{{{ jobs.train.{expression} }}}}']}}");
        let last = format!("needs: eval, {matrix} roles: [{role}]");
        with_jobs(&[
            ("train", "matrix: {lr: [1, 2]}"),
            ("eval", "needs: train, matrix: {lr: [1, 2], set: [a, b]}"),
            ("last", &last),
        ])
    };
    read(reading("", "cells"));
    read(reading("matrix: {lr: [1, 2]},", "values.val/loss"));
    refused(reading("", "output"), "reads the output of \"train\", and needs more than one of its cells");
    refused(reading("matrix: {set: [a, b]},", "values.loss"), "reads the values of \"train\", and needs more than one");
}

#[test]
fn each_fault_is_reported_once_however_many_cells_have_it() {
    let role = |keys: &str| format!("matrix: {{lr: {}}}, roles: [{{name: r, image: scratch, {keys}}}]", numbers(200));
    for (keys, expected) in [
        ("matrix: {}", "this matrix has no keys"),
        ("matrix: lr", "this matrix has no keys"),
        ("matrix: {lr: []}", "no values for `lr`"),
        ("matrix: {lr: [1, 1]}", "has the value \"1\" twice"),
        ("matrix: {lr: [[1, 2]]}", "expected a single value"),
        ("matrix: {lr: [1, null]}", "expected a single value"),
        ("matrix: {'a b': 1}", "not a key of a matrix"),
        ("matrix: [{a: 1}, {b: 1}]", "other keys than the first"),
        ("matrix: [{a: 1}, {a: 1}]", "listed twice"),
        ("matrix: {a: '${{ matrix.a }}'}", "`matrix.a` has no value here"),
        ("maxParallel: 2", "this job has no `matrix`"),
        ("matrix: {a: 1}, maxParallel: 0", "1 or more"),
        ("matrix: {lr: [1, 1.0]}, needs: first", "needs \"first\", which has no cell with lr=\"1.0\""),
        ("matrix: {lr: [1, 2]}, needs: j", "jobs need each other"),
        (&role("command: ['${{ matrix.rl }}']"), "did you mean `lr`?"),
        (&role("command: ['${{ jobs.first.cells }}']"), "reads the cells of \"first\", which it does not need"),
        (
            "matrix: {lr: 1}, needs: first, roles: [{name: r, image: a, command: 'a ${{ jobs.first.values.x }}'}]",
            "in `env`",
        ),
    ] {
        refused(with_jobs(&[("first", "matrix: {lr: [1, 2]}"), ("j", keys)]), expected);
    }
}

#[test]
fn the_limits_are_checked_before_the_cells_are_made() {
    let sweep = |sizes: &[usize]| {
        let keys: Vec<String> =
            sizes.iter().zip(0..).map(|(size, key)| format!("k{key}: {}", numbers(*size))).collect();
        format!("matrix: {{{}}}", keys.join(", "))
    };
    assert_eq!(read(with_jobs(&[("a", &sweep(&[100, 100]))])).jobs.len(), 10_000);
    refused(with_jobs(&[("a", &sweep(&[100, 101]))]), "limit of 10000 cells: this matrix has 10100");
    refused(with_jobs(&[("a", &sweep(&[100; 40]))]), "too many to count");
    refused(with_jobs(&[("a", &sweep(&[6000])), ("b", &sweep(&[6000]))]), "limit of 10000 cells");
    let unrelated = format!("needs: a, matrix: {{other: {}}}", numbers(501));
    refused(with_jobs(&[("a", &sweep(&[500])), ("b", &unrelated)]), "limit of 250000 needs");
}
