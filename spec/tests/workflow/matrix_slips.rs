//! Sweeps as people mistype them. Each is refused or gets a warning, and each can be written so that it is taken.

use podwright_spec::{MatrixKey, Options, load};

use crate::{options, read, read_with, refused, source, warned, warnings, with_job};

const ROLES: &str = "roles: [{name: r, image: i, command: [x, '${{ matrix.lr }}']}]";

fn with_matrix(lines: &str) -> String {
    with_job(&format!("{ROLES}\nmatrix:\n  {}", lines.replace('\n', "\n  ")))
}

#[test]
fn several_values_are_never_taken_as_one() {
    for lines in [
        "lr: 0.1, 0.01",
        "lr: '0.1,0.01'",
        "lr: adam sgd",
        "lr: (0.1, 0.01)",
        "lr: [adam sgd]",
        "lr: [0.1, 0.01 1e-3]",
        "lr: [0.1; 0.01]",
        "lr: [adam，sgd, lion]",
        "lr:\n  -0.1\n  -0.01",
        "lr:\n  - adam\n    - sgd\n  - lion",
        "lr:\n  - 0,1\n  - 0.2",
        "- lr: 0.1, 0.01",
    ] {
        refused(with_matrix(lines), "looks like several values");
    }
    let problems = read_with(with_matrix("lr: '${{ params.lr }}'"), &[("lr", "0.1,0.01")]).err().unwrap();
    assert!(problems.to_string().contains("looks like several values"), "{problems}");
}

#[test]
fn other_slips_in_values_are_named() {
    for (lines, expected) in [
        ("lr: 1-5", "looks like a range"),
        ("lr: [1..5]", "looks like a range"),
        ("lr: range(5)", "looks like a range"),
        ("lr: [0.1,\u{a0}0.01]", "no-break space"),
        ("lr: [“adam”]", "curly quotes"),
        ("lr: {values: [1, 2]}", "write `lr: [0.1, 0.01]`"),
        ("lr: [1, 2]\nexclude: [{lr: 1}]", "with a map for each cell"),
        ("- lr: [1, 2]", "write the matrix as a map"),
        ("lr: [1, 2]\nmaxParallel: 1", "write `maxParallel` beside `matrix`"),
        ("lr: [1, 2]\nmax-parallel: 1", "write `maxParallel` beside `matrix`"),
        ("lr: [1, 2]\nneeds: [prepare]", "write `needs` beside `matrix`"),
    ] {
        refused(with_matrix(lines), expected);
    }
    warned(with_matrix("lr: [1,000, 2,500]"), "these are two values");
}

#[test]
fn what_pythons_lists_allow_is_never_taken_in_pieces() {
    refused(with_matrix("lr: [1, 2, ..., 5]"), "looks like a range");
    refused(with_matrix("lr:\n  - 0.1,\n  - 0.2"), "ends in a comma");
    let problems = read_with(with_matrix("lr: [(0.9, 0.99), (0.8, 0.95)]"), &[]).unwrap_err();
    assert!(problems.to_string().contains("\"(0.9\" is only a part of a value"), "{problems}");
    assert_eq!(read(with_matrix("lr: ['(0.9, 0.99)', f(1), ':)']")).jobs.len(), 3);
}

#[test]
fn a_month_is_no_range_and_a_params_slip_keeps_the_param() {
    assert_eq!(read(with_matrix("lr: 2024-01")).jobs.len(), 1);
    let problems = read_with(with_matrix("lr:\n  - ${{ params.n }}"), &[("n", "1,2")]).unwrap_err();
    assert!(problems.to_string().contains("write [\"${{ params.n }}\"]"), "{problems}");
}

#[test]
fn what_is_meant_as_one_value_is_taken() {
    for (lines, values) in [
        ("lr: ['0.1, 0.01']", &["0.1, 0.01"][..]),
        ("lr: ['1-5']", &["1-5"]),
        ("lr: 1e-3", &["1e-3"]),
        ("lr: [1-5, 6-10]", &["1-5", "6-10"]),
        ("lr: [1,2,3]", &["1", "2", "3"]),
        ("lr: [--size 1, --size 2]", &["--size 1", "--size 2"]),
        ("lr:\n  - '64,128'\n  - a,b", &["64,128", "a,b"]),
        ("- {lr: '1 2', label: small}\n- {lr: 3, label: very large}", &["1 2", "3"]),
    ] {
        let workflow = read(with_matrix(lines));
        let taken: Vec<&str> = workflow.jobs.iter().map(|job| &*job.cell.as_ref().unwrap().matrix["lr"]).collect();
        assert_eq!((&taken[..], workflow.warnings.len()), (values, 0));
    }
    assert_eq!(read(with_matrix("timeout: [1, 2]").replace("matrix.lr", "matrix.timeout")).jobs.len(), 2);
}

#[test]
fn cells_that_do_the_same_work_get_a_warning() {
    warned(with_matrix("lr: [1, 2]").replace("matrix.lr", "params.lr"), "in place of ${{ params.lr }}");
    warned(with_matrix("lr: [1, 2]\nseed: [1, 2]"), "job \"j\" never uses `seed`");
    warned(with_matrix("- {lr: 1, seed: 1}\n- {lr: 2, seed: 1}\n- {lr: 2, seed: 2}"), "never uses `seed`");
    let follows_cells = "  k: {needs: j, matrix: {lr: [1, 2]}, roles: [{name: r, image: i}]}\n";
    assert_eq!(warnings(with_matrix("lr: [1, 2]\nseed: 1") + follows_cells), [""; 0]);
}

#[test]
fn another_tools_expression_gets_a_warning() {
    let with_word = |word: &str| with_matrix("lr: [1, 2]").replace("[x,", &format!("['{word}',"));
    for word in ["--lr={{ matrix.lr }}", "${matrix.lr}", "$(matrix.lr)", "$ {{matrix.lr}}"] {
        warned(with_word(word), "write ${{ matrix.lr }}");
    }
    warned(with_word("{{ jobs.a.values.loss }}"), "write ${{ jobs.a.values.loss }}");
    for word in ["$${{ matrix.lr }}", "matrix.py", "f\"{matrix.shape}\"", "$(jobs.sh)"] {
        assert_eq!(warnings(with_word(word)), [""; 0]);
    }
}

#[test]
fn a_slip_in_a_flag_is_named() {
    let text = || source(with_matrix("lr: [1]\nseed: [1]")).unwrap();
    for (values, expected) in [
        (&["0.1", "seed=2"][..], "--matrix lr=... --matrix seed=2"),
        (&["range(1", "3)"][..], "list each value"),
        (&["1", "...", "5"][..], "list each value"),
        (&["0.1 0.01"], "with commas between"),
        (&["1..5"], "list each value"),
    ] {
        let values = values.iter().map(|value| value.to_string()).collect();
        let matrix = vec![MatrixKey { name: "lr".to_owned(), values }];
        let problems = load(text(), &Options { matrix, ..options(&[]) }).err().unwrap();
        assert!(problems.to_string().contains(expected), "{problems}");
    }
    let problems = load(text(), &options(&[("seed", "2")])).err().unwrap();
    assert!(problems.to_string().contains("write --matrix seed="), "{problems}");
}
