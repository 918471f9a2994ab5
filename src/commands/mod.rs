//! The commands. Each fills in the summary as it goes, so that one is there after a failure too.

mod dev;
mod download;
mod exec;
mod find;
mod forward;
mod gc;
mod init;
mod latest;
mod left_out_cells;
mod logs;
mod pipeline;
mod request;
mod runs;
mod stand_ins;
mod status;
mod submissions;
mod takeover;

use std::path::Path;

use clap::CommandFactory;
use podwright_launch::capabilities;
use podwright_spec::{RunLocation, Source, import_kubeflow, json_schema};
use serde_json::json;

use crate::arguments::{Arguments, Command};
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::summary::{JobSummary, Summary};
use crate::terminal::counted;

pub(crate) async fn dispatch(command: Command, invocation: &Invocation, summary: &mut Summary) -> Result<(), Fatal> {
    let cleans_up = matches!(
        command,
        Command::Run(_)
            | Command::Dev(_)
            | Command::Submit(_)
            | Command::Build(_)
            | Command::Render(_)
            | Command::Rerun(_)
            | Command::Wait(_)
            | Command::Download(_)
    );
    let work = perform(command, invocation, summary);
    if cleans_up { work.await } else { invocation.interrupt.run_until_cancelled(work).await.unwrap_or(Ok(())) }
}

async fn perform(command: Command, invocation: &Invocation, summary: &mut Summary) -> Result<(), Fatal> {
    match command {
        Command::Run(flags) => pipeline::run(invocation, flags, summary).await?,
        Command::Dev(flags) => dev::dev(invocation, flags, summary).await?,
        Command::Submit(flags) => pipeline::submit(invocation, flags, summary).await?,
        Command::Build(flags) => pipeline::build(invocation, flags, summary).await?,
        Command::Render(flags) => pipeline::render(invocation, flags, summary).await?,
        Command::Plan(flags) => pipeline::plan(invocation, flags, summary).await?,
        Command::Graph { flags, format } => pipeline::graph(invocation, flags, format, summary).await?,
        Command::Lock { update } => pipeline::lock(invocation, update, summary).await?,
        Command::Status { run: None, filter } => status::list(invocation, &filter, summary).await?,
        Command::Status { run: Some(name), .. } => runs::status(invocation, &name, summary).await?,
        Command::Logs(flags) => logs::logs(invocation, flags, summary).await?,
        Command::Wait(name) => runs::wait(invocation, &name.run, summary).await?,
        Command::Cancel(name) => runs::cancel(invocation, &name.run, summary).await?,
        Command::Rerun(name) => runs::rerun(invocation, &name.run, summary).await?,
        Command::Exec(flags) => exec::exec(invocation, flags, summary).await?,
        Command::Forward(flags) => forward::forward(invocation, flags, summary).await?,
        Command::Download(flags) => download::download(invocation, flags, summary).await?,
        Command::Gc(flags) => gc::gc(invocation, &flags, summary).await?,
        Command::Init => init::init(invocation)?,
        Command::Validate => validate(invocation, summary)?,
        Command::Import { manifest } => import(invocation, &manifest, summary)?,
        Command::Schema => show(invocation, summary, format!("{:#}\n", json_schema())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "podwright", &mut script);
            show(invocation, summary, String::from_utf8_lossy(&script).into_owned());
        }
    }
    Ok(())
}

/// Prints what a command is for. With `--json` that goes into the summary, which has stdout to itself.
fn show(invocation: &Invocation, summary: &mut Summary, text: String) {
    if invocation.json {
        summary.more.insert("text", json!(text));
    } else {
        invocation.terminal.print(&text);
    }
}

fn validate(invocation: &Invocation, summary: &mut Summary) -> Result<(), Fatal> {
    let workflow = invocation.workflow()?;
    summary.workflow = Some(workflow.name.clone());
    invocation.registry(&workflow)?;
    if let Some(backend) = invocation.named_backend(&RunLocation::of(&workflow))? {
        workflow.check_for(capabilities(backend).with(&workflow).needs(), &workflow.jobs)?;
        if !capabilities(backend).has_pods {
            invocation.terminal.warnings(&workflow.commands_in_pods(&workflow.jobs));
        }
    }
    summary.jobs.extend(workflow.jobs.iter().map(|job| (job.name.clone(), JobSummary::unlaunched(job, &[]))));
    let mut jobs = Vec::new();
    for group in workflow.jobs.chunk_by(|a, b| a.declared_name() == b.declared_name()) {
        let job = &group[0];
        let size = if job.cell.is_some() { counted(group.len(), "cell") } else { counted(job.ranks.len(), "rank") };
        jobs.push(format!("{} ({size})", job.declared_name()));
    }
    invocation.terminal.progress(&format!("{} is valid: {}", workflow.source.path.display(), jobs.join(", ")));
    Ok(())
}

fn import(invocation: &Invocation, manifest: &Path, summary: &mut Summary) -> Result<(), Fatal> {
    let imported = import_kubeflow(&Source::read(if manifest == "-" { Path::new("/dev/stdin") } else { manifest })?)?;
    invocation.terminal.warnings(&imported.notes);
    show(invocation, summary, imported.workflow.clone());
    // What the manifest has may still be more than a workflow allows, which is better said now than at the first run.
    let source = Source::decode(Path::new("the converted workflow"), imported.workflow.as_bytes())?;
    podwright_spec::load(source, &Invocation::load_options(Vec::new()))?;
    Ok(())
}
