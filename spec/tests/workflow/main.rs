//! The workflow file, through the library.

mod expressions;
mod images;
mod import;
mod import_train_job;
mod launchers;
mod limits;
mod matrices;
mod matrix_slips;
mod merging;
mod refusals;
mod slips;
mod typing;

use std::path::Path;

use podwright_spec::{Job, Options, Problems, Settings, Shape, Source, Template, Workflow, load};

/// The file stands in this crate's folder, so `src` and `tests` serve as workspaces.
fn source(bytes: impl AsRef<[u8]>) -> Result<Source, Problems> {
    Source::decode(&Path::new(env!("CARGO_MANIFEST_DIR")).join("podwright.yaml"), bytes.as_ref())
}

fn options(params: &[(&str, &str)]) -> Options {
    let params = params.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    Options { params, matrix: Vec::new(), check_image: |_| Ok(()), check_repository: |_| Ok(()) }
}

fn read_with(bytes: impl AsRef<[u8]>, params: &[(&str, &str)]) -> Result<Workflow, Problems> {
    load(source(bytes)?, &options(params))
}

#[track_caller]
fn read(bytes: impl AsRef<[u8]>) -> Workflow {
    read_with(bytes, &[]).unwrap_or_else(|problems| panic!("{problems}"))
}

/// A workflow whose one job has these unindented keys. The first of them is on line 7.
fn with_job(keys: &str) -> String {
    let keys: String = keys.trim_matches('\n').lines().map(|line| format!("    {line}\n")).collect();
    let workspaces = "{a: {path: src}, b: {path: tests, dest: /opt/b}}";
    format!("version: 1\nname: w\nparams: {{n: 2, lr: 0.10}}\nworkspaces: {workspaces}\njobs:\n  j:\n{keys}")
}

#[track_caller]
fn job(keys: &str) -> Job {
    read(with_job(keys)).jobs.remove(0)
}

/// Expects one fault, and that its line, message and hint hold `expected`.
#[track_caller]
fn refused(bytes: impl AsRef<[u8]>, expected: &str) {
    let Err(problems) = read_with(bytes, &[]) else { panic!("accepted, and not refused with {expected:?}") };
    assert!(problems.to_string().contains(expected), "no {expected:?} in: {problems}");
    assert_eq!(problems.list.len(), 1, "{problems}");
}

fn warnings(text: String) -> Vec<String> {
    read(text).warnings.iter().map(|warning| format!("{} ({})", warning.message, warning.hint)).collect()
}

#[track_caller]
fn warned(text: String, expected: &str) {
    let warnings = warnings(text);
    assert!(warnings.len() == 1 && warnings[0].contains(expected), "no {expected:?} in {warnings:?}");
}

fn shape(job: &Job, rank: usize) -> &Shape {
    &job.shapes[job.ranks[rank].shape]
}

fn shown(template: &Template) -> String {
    template.fill(|variable| format!("<{variable:?}>"))
}

fn command(settings: &Settings) -> Vec<String> {
    settings.command.iter().flatten().map(shown).collect()
}

fn env(settings: &Settings) -> Vec<String> {
    settings.env.iter().map(|(name, value)| format!("{name}={}", shown(value))).collect()
}
