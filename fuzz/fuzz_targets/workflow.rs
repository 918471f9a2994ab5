//! Any bytes give problems that point into the file, or a workflow whose jobs and cells can be launched in their order.
#![no_main]

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use podwright_spec::{
    MatrixKey, Options, Problem, Source, Workflow, import_kubeflow, load, names_job, parse_duration, parse_quantity,
};

fn check_places(source: &Source, problems: &[Problem]) {
    for span in problems.iter().filter_map(|problem| problem.span) {
        assert!(source.text.get(span.start..span.end).is_some(), "{span:?} is not a part of the file");
    }
}

fn check_jobs(workflow: &Workflow) {
    let mut earlier = HashSet::new();
    for job in &workflow.jobs {
        assert!(job.needs.iter().all(|need| earlier.contains(need)), "{} comes before a job that it needs", job.name);
        assert!(earlier.insert(&job.name), "two jobs have the name {}", job.name);
        assert!(names_job(job.declared_name(), &job.name));
        assert!(job.ranks.iter().any(|rank| !rank.helper));
        assert!(job.cell.as_ref().is_none_or(|cell| !cell.matrix.is_empty() && cell.max_parallel != Some(0)));
    }
}

/// A line `#--matrix KEY=VALUE,VALUE` stands for that flag.
fn matrix_flags(text: &str) -> Vec<MatrixKey> {
    let mut keys = Vec::new();
    for (name, list) in text.lines().filter_map(|line| line.strip_prefix("#--matrix ")?.split_once('=')) {
        let values: BTreeSet<&str> = list.split(',').collect();
        keys.push(MatrixKey { name: name.to_owned(), values: values.into_iter().map(str::to_owned).collect() });
    }
    keys
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(source) = Source::decode(Path::new("podwright.yaml"), bytes) else { return };
    for value in source.text.lines().filter_map(|line| line.rsplit(' ').next()) {
        parse_duration(value);
        assert!(parse_quantity(value).is_none_or(|quantity| quantity >= 0.0));
    }
    if let Err(problems) = import_kubeflow(&source) {
        check_places(&source, &problems.list);
    }
    let matrix = matrix_flags(&source.text);
    let options = Options { params: Vec::new(), matrix, check_image: |_| Ok(()), check_repository: |_| Ok(()) };
    match load(source.clone(), &options) {
        Ok(workflow) => {
            check_places(&source, &workflow.warnings);
            check_jobs(&workflow);
        }
        Err(problems) => check_places(&source, &problems.list),
    }
});
