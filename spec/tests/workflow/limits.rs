//! The stated limits: real sizes pass, and what lies beyond is refused before it is expanded.

use crate::{job, read_with, refused, with_job};

#[test]
fn a_file_past_one_mebibyte_is_refused() {
    let mut text = with_job("roles: [{name: x, image: i}]");
    text += &"#".repeat((1 << 20) - text.len());
    assert!(read_with(&text, &[]).is_ok());
    refused(text + "#", "the limit of 1 MiB");
}

#[test]
fn deep_nesting_is_refused() {
    for opening in ["[", "{a: ", "- ", "? "] {
        refused(opening.repeat(100_000), "limit");
    }
    refused(format!("{}{}", "[".repeat(70), "]".repeat(70)), "nested deeper than the limit of 64");
}

#[test]
fn aliases_cannot_multiply_without_bound() {
    let level = |n: usize| format!("a{}: &a{} [{}]\n", n + 1, n + 1, vec![format!("*a{n}"); 10].join(", "));
    refused(format!("a0: &a0 x\n{}", (0..30).map(level).collect::<String>()), "with its aliases expanded");
    refused(format!("a: &a {}\nb: [{}]", "x".repeat(500_000), ["*a"; 50].join(", ")), "with its aliases expanded");
    refused("a: &a [*a]", "alias");
}

#[test]
fn params_cannot_multiply_without_bound() {
    let text = with_job(&format!("roles: [{{name: x, image: i, command: '{}'}}]", "${{ params.lr }}".repeat(100)));
    refused(text.replace("0.10", &"x".repeat(500_000)), "passes the limit of 16 MiB");
}

#[test]
fn ten_thousand_ranks_share_one_shape_and_more_are_refused() {
    let largest = job("roles: [{name: x, image: i, replicas: 10000}]");
    assert_eq!((largest.ranks.len(), largest.shapes.len()), (10_000, 1));
    for roles in ["{name: x, replicas: 4000000000}", "{name: x, replicas: 10000}, {name: y}"] {
        refused(with_job(&format!("defaults: {{image: i}}\nroles: [{roles}]")), "the limit of 10000 ranks");
    }
    let jobs = (0..11).map(|n| format!("  j{n}: {{roles: [{{name: x, image: i, replicas: 10000}}]}}\n"));
    refused(format!("version: 1\nname: w\njobs:\n{}", jobs.collect::<String>()), "the limit of 100000 ranks");
}

#[test]
fn overrides_and_reported_faults_are_bounded() {
    let role =
        |over: &str, count| with_job(&format!("roles: [{{name: x, image: i, overrides: [{}]}}]", over.repeat(count)));
    refused(role("{index: 0}, ", 1001), "the limit of 1000 overrides");
    assert_eq!(read_with(role("{index: 1}, ", 500), &[]).unwrap_err().list.len(), 100);
}
