//! `dev`: reads the workflow and the keyboard for the warm loop.

use std::sync::Arc;

use podwright_engine::Failure;
use podwright_launch::{RankTerminal, capabilities};
use podwright_spec::{Job, RunLocation, Workflow};
use podwright_stages::{DevHost, DevOptions, Goal, Launching, Request, Session, develop};

use super::request::launch_request;
use crate::arguments::{BuildFlags, DevFlags, RunFlags};
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::summary::Summary;
use crate::terminal::{RawMode, follow_size, typed_input};

struct Host<'a> {
    invocation: &'a Invocation,
    flags: &'a DevFlags,
    /// As `dev` began with it.
    first: Request,
    launching: Arc<Launching>,
}

pub(super) async fn dev(invocation: &Invocation, flags: DevFlags, summary: &mut Summary) -> Result<(), Fatal> {
    let build = BuildFlags { jobs: Vec::from_iter(flags.job.clone()), locked: flags.locked, ..BuildFlags::default() };
    let run_flags = RunFlags {
        build,
        resume: flags.resume.clone(),
        from: flags.from.clone(),
        arguments: flags.arguments.clone(),
        ..RunFlags::default()
    };
    let mut request = launch_request(invocation, run_flags, summary).await?;
    let Goal::Launch(launching) = request.goal.clone() else { return Err(Failure::internal("no backend").into()) };
    request.jobs = select_jobs(&request.workflow, &flags, &launching)?;

    let mut terminal = None;
    let mut raw_mode = None;
    if let Some(rank) = flags.stdin {
        // It would draw over a prompt.
        invocation.terminal.remove_live_view();
        let output = Arc::clone(&invocation.terminal);
        terminal =
            Some(RankTerminal { rank, size: follow_size(), show: Arc::new(move |bytes| output.show_raw(bytes)) });
        raw_mode = Some(RawMode::enter_for_keys());
    }
    let options = DevOptions { launching: Arc::clone(&launching), idle: flags.idle, terminal, input: typed_input() };
    let host = Host { invocation, flags: &flags, first: request.clone(), launching: Arc::clone(&launching) };
    let mut developing = std::pin::pin!(develop(Session::open(&request)?, request, options, &host));
    let early = invocation.interrupt.run_until_cancelled(&mut developing).await;
    // Now, since a second Ctrl-C ends the process at once.
    drop(raw_mode);
    let outcome = match early {
        Some(outcome) => outcome,
        None => developing.await,
    };
    if let Some(record) = &outcome.record {
        summary.describe_run(record, &*launching.backend);
    }
    if outcome.failures.is_empty() { Ok(()) } else { Err(Fatal::Failures(outcome.failures)) }
}

/// The job to develop, after those that it needs.
fn select_jobs(workflow: &Workflow, flags: &DevFlags, launching: &Launching) -> Result<Vec<Job>, Fatal> {
    let named = workflow.named(flags.job.as_slice())?;
    let [job] = named[..] else {
        let first = named.first().map_or("JOB", |job| &job.name);
        let hint = format!("name one, as in `podwright dev '{first}'`");
        return Err(Failure::misuse(format!("`dev` takes one job or cell, and there are {}", named.len()), hint).into());
    };
    if let Some(rank) = flags.stdin.filter(|rank| *rank >= job.ranks.len()) {
        let hint = format!("give --stdin a rank from 0 to {}", job.ranks.len() - 1);
        return Err(Failure::misuse(format!("job {} has no rank {rank}", job.name), hint).into());
    }
    let is_replaced = |name: &str| name != job.name && launching.stand_ins.contains_key(name);
    Ok(workflow.with_needs(&[job], is_replaced).into_iter().cloned().collect())
}

impl Host<'_> {
    fn read_request(&self) -> Result<Request, Fatal> {
        let mut workflow = self.invocation.workflow()?;
        workflow.append_arguments(&mut Vec::from_iter(self.flags.job.clone()), &self.flags.arguments)?;
        let jobs = select_jobs(&workflow, self.flags, &self.launching)?;
        workflow.check_for(capabilities(self.launching.kind).with(&workflow).needs(), &jobs)?;

        let (old, new) = (&self.first.workflow, &workflow);
        let is_same_place = self.invocation.named_backend(&RunLocation::of(old))?
            == self.invocation.named_backend(&RunLocation::of(new))?
            && (&old.kubernetes.context, &old.kubernetes.namespace)
                == (&new.kubernetes.context, &new.kubernetes.namespace)
            && (&old.slurm.host, &old.slurm.root) == (&new.slurm.host, &new.slurm.root)
            && self.first.registry == self.invocation.registry(new)?;
        let is_same_job =
            old.name == new.name && self.first.jobs.last().map(|job| &job.name) == jobs.last().map(|job| &job.name);
        if !is_same_place || !is_same_job {
            let message =
                "`dev` cannot follow a change of the backend, cluster, registry, or the workflow's or job's name";
            return Err(Failure::misuse(message, "undo it, or press Ctrl-C and start `dev` again").into());
        }
        Ok(Request { workflow, jobs, ..self.first.clone() })
    }
}

impl DevHost for Host<'_> {
    fn reload(&self) -> Option<Request> {
        self.read_request().inspect_err(|fatal| self.invocation.terminal.fatal(fatal)).ok()
    }

    fn show(&self, failures: Vec<Failure>) {
        self.invocation.terminal.fatal(&Fatal::Failures(failures));
    }
}
