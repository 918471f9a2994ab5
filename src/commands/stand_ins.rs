//! `--from`: finished runs that take the place of needed jobs. A job that is stood in for is neither built nor launched,
//! so where no fitting run is found that is an error.

use std::collections::{BTreeMap, HashMap, HashSet};

use podwright_engine::Failure;
use podwright_launch::{Backend, RunFilter, RunRecord, RunState, capabilities};
use podwright_spec::{Job, Workflow, declared_name};
use podwright_stages::{Explain, shown_params};

use super::latest::Latest;
use super::takeover;
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::terminal::counted;

/// The jobs that are left to launch, and the runs that stand in for the others.
pub(super) struct Selection {
    /// Each after those that it needs.
    pub jobs: Vec<Job>,
    /// By job or cell.
    pub stand_ins: BTreeMap<String, RunRecord>,
}

/// One `--from JOB` or `--from JOB=RUN`.
struct FromFlag<'a> {
    job: &'a str,
    run: Option<&'a str>,
}

impl<'a> FromFlag<'a> {
    fn parse(text: &'a str) -> Self {
        let text = text.trim();
        // A cell's name holds `=` too, and a run's name holds no `]`.
        match text.rsplit_once('=').filter(|_| !text.ends_with(']')) {
            Some((job, run)) => Self { job: job.trim_end(), run: Some(run.trim_start()) },
            None => Self { job: text, run: None },
        }
    }
}

/// `names` are the jobs on the command line, and `from` the values of `--from`.
pub(super) async fn select(
    workflow: &Workflow,
    names: &[String],
    from: &[String],
    backend: &dyn Backend,
    invocation: &Invocation,
) -> Result<Selection, Fatal> {
    let terminal = &invocation.terminal;
    let submissions = backend.submissions().list(Some(&workflow.name)).await.explained()?;
    let order = Latest::read(invocation, &workflow.name, &submissions);
    // The run that was named for a job or cell; `None` for its latest success.
    let mut choices: HashMap<&str, Option<&str>> = HashMap::new();
    let mut replaced_by_flag = Vec::new();
    let mut records: HashMap<&str, Vec<RunRecord>> = HashMap::new();
    for flag in from.iter().map(|text| FromFlag::parse(text)) {
        if workflow.named(&[flag.job.to_owned()]).is_err()
            && let Ok(Some(RunRecord { run, .. })) = backend.load(flag.job).await
        {
            let hint = format!("name its job too: --from {}={}", run.plan.declared_name(), run.name);
            return Err(Failure::misuse(format!("--from takes a job, and {} is a run", run.name), hint).into());
        }
        let mut replaced = workflow.named(&[flag.job.to_owned()])?;
        let job = declared_name(flag.job);
        if !records.contains_key(job) {
            let filter = RunFilter { workflow: Some(&workflow.name), job: Some(job) };
            records.insert(job, backend.list(filter).await.explained()?);
        }
        if let Some(run) = flag.run {
            let record = named_run(workflow, job, run, &records[job])?;
            replaced = vec![cell_for_run(&replaced, record)?];
        }
        for job in &replaced {
            choose(&mut choices, job, flag.run)?;
        }
        replaced_by_flag.push((flag, replaced));
    }

    let targets = targets(workflow, names, &choices)?;
    let jobs = workflow.with_needs(&targets, |job| choices.contains_key(job));
    let needed: HashSet<&str> = jobs.iter().flat_map(|job| &job.needs).map(String::as_str).collect();
    let mut stand_ins = BTreeMap::new();
    for (flag, mut replaced) in replaced_by_flag {
        replaced.retain(|job| needed.contains(job.name.as_str()));
        if replaced.is_empty() {
            let message = format!("--from {}: no job that is launched has it in its `needs`", flag.job);
            return Err(Failure::misuse(message, "name a job that needs it, or leave this --from out").into());
        }
        let runs = &records[declared_name(flag.job)];
        let mut warned = HashSet::new();
        for job in &replaced {
            let record = match choices[job.name.as_str()] {
                Some(run) => named_run(workflow, job.declared_name(), run, runs)?,
                None => latest_success(job, runs, &order)?,
            };
            check_usable(workflow, job, record, runs, backend)?;
            let state = record.status.state();
            if state != RunState::Succeeded {
                terminal.warning(&format!(
                    "run {} stands in for {}, although it {}",
                    record.run.name,
                    job.name,
                    ending(state)
                ));
            }
            for (name, recorded) in other_params(workflow, job, record) {
                if warned.insert(name) {
                    terminal.warning(&format!(
                        "run {} stands in for {}, although it had {name}={recorded:?}, and this command has another value",
                        record.run.name, job.name
                    ));
                }
            }
            stand_ins.insert(job.name.clone(), record.clone());
        }
        terminal.progress(&match &replaced[..] {
            [job] => format!("run {} stands in for {}", stand_ins[&job.name].run.name, job.name),
            cells => format!("earlier runs stand in for {} of {}", counted(cells.len(), "cell"), flag.job),
        });
    }
    Ok(Selection { jobs: jobs.into_iter().cloned().collect(), stand_ins })
}

/// The run's value of each param that the job reads, where that differs from the workflow's.
fn other_params<'a>(workflow: &Workflow, job: &Job, record: &'a RunRecord) -> BTreeMap<&'a String, &'a String> {
    let current = shown_params(&workflow.params);
    let is_read = |name: &String| workflow.params_by_job.get(job.declared_name()).is_some_and(|it| it.contains(name));
    record.run.plan.params.iter().filter(|(name, value)| is_read(name) && current.get(*name) != Some(value)).collect()
}

fn ending(state: RunState) -> &'static str {
    if state == RunState::Cancelled { "was cancelled" } else { "failed" }
}

/// A run that is named wins over the latest success, so one cell of a sweep can be set apart.
fn choose<'a>(
    choices: &mut HashMap<&'a str, Option<&'a str>>,
    job: &'a Job,
    run: Option<&'a str>,
) -> Result<(), Failure> {
    let choice = choices.entry(&job.name).or_default();
    if let (Some(earlier), Some(run)) = (*choice, run)
        && earlier != run
    {
        return Err(Failure::misuse(format!("--from names both {earlier} and {run} for {}", job.name), "keep one"));
    }
    *choice = run.or(*choice);
    Ok(())
}

/// The named jobs. If none is named, those that no other needs: what only a replaced job needs must not run either.
fn targets<'a>(
    workflow: &'a Workflow,
    names: &[String],
    choices: &HashMap<&str, Option<&str>>,
) -> Result<Vec<&'a Job>, Fatal> {
    let mut targets = workflow.named(names)?;
    if names.is_empty() {
        let needed: HashSet<&String> = workflow.jobs.iter().flat_map(|job| &job.needs).collect();
        targets.retain(|job| !needed.contains(&job.name));
    } else if let Some(job) = targets.iter().find(|job| choices.contains_key(job.name.as_str())) {
        let message = format!("{} is named both to be launched and in --from", job.name);
        return Err(Failure::misuse(message, "name only the jobs that need it").into());
    }
    Ok(targets)
}

fn named_run<'a>(workflow: &Workflow, job: &str, run: &str, runs: &'a [RunRecord]) -> Result<&'a RunRecord, Failure> {
    runs.iter().find(|record| record.run.name == run).ok_or_else(|| {
        let message = format!("--from: job {job} of workflow {} has no run {run:?} on this backend", workflow.name);
        Failure::misuse(message, format!("`podwright status` lists runs, and `--from {job}` takes the latest success"))
    })
}

/// Of several cells, a run stands in for its own.
fn cell_for_run<'a>(candidates: &[&'a Job], record: &RunRecord) -> Result<&'a Job, Failure> {
    if let [only] = candidates {
        return Ok(only);
    }
    let run = &record.run;
    candidates.iter().copied().find(|cell| cell.name == run.plan.job).ok_or_else(|| {
        let message = format!("--from: {} is a run of {}, which is not a cell of the matrix", run.name, run.plan.job);
        Failure::misuse(
            message,
            format!("name the cell that it stands in for: --from '{}={}'", candidates[0].name, run.name),
        )
    })
}

fn latest_success<'a>(job: &Job, runs: &'a [RunRecord], order: &Latest) -> Result<&'a RunRecord, Failure> {
    let successes = runs.iter().filter(|it| it.run.plan.job == job.name && it.status.state() == RunState::Succeeded);
    successes.max_by_key(|record| order.time_of(record)).ok_or_else(|| {
        let or_narrow = if job.cell.is_some() { ", or leave its values out with --matrix" } else { "" };
        let message = format!("--from: {} has no run that succeeded on this backend", job.name);
        Failure::misuse(message, format!("run it first{or_narrow}"))
    })
}

fn check_usable(
    workflow: &Workflow,
    job: &Job,
    RunRecord { run, status }: &RunRecord,
    runs: &[RunRecord],
    backend: &dyn Backend,
) -> Result<(), Failure> {
    let has_folder = backend.output_folder(run).is_some();
    let successor = takeover::successor(run, runs);
    let reads_storage = capabilities(run.gang().backend).has_pods && workflow.storage.is_some();
    let (fault, hint) = if !status.is_finished() {
        ("it is still running".to_owned(), "`podwright wait` waits for it")
    } else if has_folder && !backend.has_output(run) {
        ("its output folder has been removed".to_owned(), "name another run, or run the job again")
    } else if let Some(successor) = successor {
        (format!("run {} has taken over its output folder", successor.name), "give --from that run instead")
    } else if reads_storage && run.gang().storage != workflow.storage {
        ("its output is not on this workflow's `storage`".to_owned(), "set `storage` back to what that run had")
    } else {
        return Ok(());
    };
    Err(Failure::misuse(format!("run {} cannot stand in for {}: {fault}", run.name, job.name), hint))
}
