//! The stated limits: real sizes pass, and what lies beyond is refused before it is expanded.

use crate::{job, read, read_with, refused, with_job};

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
    refused(text.replace("0.10", &"x".repeat(500_000)), "exceeds the limit of 16 MiB");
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

/// Jobs `j0`, `j1` and so on. `keys` gives each one's settings besides its role, and `command` its command.
fn many_jobs(count: usize, keys: impl Fn(usize) -> String, command: impl Fn(usize) -> String) -> String {
    let mut text = "version: 1\nname: w\njobs:\n".to_owned();
    for n in 0..count {
        text += &format!(" j{n}: {{{}roles: [{{name: x, image: i, command: '{}'}}]}}\n", keys(n), command(n));
    }
    text
}

#[test]
fn thousands_of_misspelt_needs_give_a_hundred_hints() {
    let problems = read_with(many_jobs(12_000, |n| format!("needs: k{n}, "), |_| "c".into()), &[]).unwrap_err();
    assert_eq!(problems.list.len(), 100);
    assert_eq!(problems.list[99].hint, "did you mean `j99`?");
}

#[test]
fn a_long_chain_is_ordered_selected_and_checked() {
    const LAST: usize = 9_999;
    // Each job needs the next in the file, and reads the output of one that is far down the chain.
    let needs = |n: usize| if n < LAST { format!("needs: j{}, ", n + 1) } else { String::new() };
    let reads = |n: usize| {
        if n < LAST { format!("${{{{ jobs.j{}.output }}}}", LAST - n % 300 % (LAST - n)) } else { "c".into() }
    };
    let text = many_jobs(LAST + 1, needs, reads);
    let workflow = read(&text);
    assert!(workflow.jobs.iter().zip((0..=LAST).rev()).all(|(job, n)| job.name == format!("j{n}")));
    assert_eq!(workflow.select(&["j1".to_owned()]).unwrap().len(), LAST);

    refused(
        text.replace("'c'", "'${{ jobs.j5.output }}'"),
        "\"j9999\" reads the output of \"j5\", which it does not need",
    );
    refused(text.replace("j9999: {", "j9999: {needs: j0, "), "j19 -> (9980 more) -> j0");
}

#[test]
fn jobs_keep_the_files_order_where_their_needs_allow() {
    let needs = |n: usize| ["needs: j2, ", "", "needs: j1, ", "needs: j0, ", ""][n].to_owned();
    let workflow = read(many_jobs(5, needs, |_| "c".into()));
    assert_eq!(workflow.jobs.iter().map(|job| job.name.as_str()).collect::<Vec<_>>(), ["j1", "j2", "j4", "j0", "j3"]);
}

#[test]
fn roles_cannot_multiply_a_list_of_workspaces_without_bound() {
    let roles: Vec<String> = (0..5_000).map(|n| format!("{{name: r{n}}}")).collect();
    let name = "w".repeat(60);
    let keys = format!(
        "defaults: {{image: i, workspaces: [{}]}}\nroles: [{}]",
        vec![&*name; 1_000].join(","),
        roles.join(",")
    );
    refused(with_job(&keys).replace("{a: {path", &format!("{{{name}: {{path")), "exceeds the limit of 16 MiB");
}
