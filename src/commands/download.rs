//! Copies from a run's output folder, or the code that it ran.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use bytesize::ByteSize;
use podwright_engine::Failure;
use podwright_launch::{
    Backend, Destination, Download, Entry, EntryKind, RunRecord, Storage, StorageOptions, capabilities,
};
use podwright_stages::{Explain, Transfer, push_own_program, unpack_code};
use serde_json::json;

use super::find::find;
use super::takeover;
use crate::arguments::DownloadFlags;
use crate::fatal::Fatal;
use crate::invocation::Invocation;
use crate::summary::Summary;
use crate::terminal::counted;

const FAILURES_SHOWN: usize = 10;

/// What is copied from: a folder of a storage.
struct Origin<'a> {
    storage: &'a mut Storage,
    folder: &'a Path,
    /// As messages name it.
    name: String,
}

pub(super) async fn download(
    invocation: &Invocation,
    flags: DownloadFlags,
    summary: &mut Summary,
) -> Result<(), Fatal> {
    let mut storage = None;
    let result = invocation.interrupt.run_until_cancelled(perform(invocation, &flags, &mut storage, summary)).await;
    if let Some(storage) = &mut storage {
        storage.close().await;
    }
    result.unwrap_or(Ok(()))
}

/// Leaves the storage in `opened`, so that it is closed after an interrupt too.
async fn perform(
    invocation: &Invocation,
    flags: &DownloadFlags,
    opened: &mut Option<Storage>,
    summary: &mut Summary,
) -> Result<(), Fatal> {
    let (backend, record) = find(invocation, &flags.name.run).await?;
    summary.describe_run(&record, &*backend);
    let run = &record.run;
    let top = if flags.code { Some("/".to_owned()) } else { backend.output_folder(run) };
    let path = relative_path(flags.path.as_deref().unwrap_or(Path::new("")), top.as_deref())?;
    let code;
    let mut origin = if flags.code {
        if run.gang().dev.is_some() {
            invocation.terminal.warning("this is the code that `dev` launched the ranks with, without later edits");
        }
        code = unpack_code(&invocation.bare_request(run)?, &*backend, run).await?;
        let storage = opened.insert(Storage::of_folder(code.path().to_owned()));
        Origin { storage, folder: Path::new(""), name: format!("the code of run {}", run.name) }
    } else {
        takeover::warn_if_taken_over(&record, &*backend, &invocation.terminal).await?;
        let storage = opened.insert(open_storage(invocation, &*backend, &record).await?);
        Origin { storage, folder: Path::new(&run.output), name: format!("the output of run {}", run.name) }
    };
    let source: PathBuf = origin.folder.components().chain(path.components()).collect();
    let Some(entries) = origin.storage.list(&source).await.explained()? else {
        if path.as_os_str().is_empty() {
            let hint = "it has been removed, or no rank has started";
            return Err(Failure::new(format!("{} is not there", origin.name), hint).into());
        }
        return Err(Failure::new(format!("{} has no {path:?}", origin.name), "--list shows what it has").into());
    };
    if path.as_os_str().is_empty() && !flags.code && entries.len() <= 1 {
        let message = format!("{} is empty; it holds what the ranks write to $PODWRIGHT_OUTPUT", origin.name);
        invocation.terminal.warning(&message);
    }
    if flags.list {
        list(invocation, &path, &entries, summary);
        return Ok(());
    }
    // As with `cp`, what is named lands in the folder under its own name.
    let target = Path::new(path.file_name().unwrap_or_default());
    let default = if path.as_os_str().is_empty() { run.name.as_str() } else { "." };
    let to = flags.to.as_deref().unwrap_or(Path::new(default));
    Ok(copy(invocation, &mut origin, &source, &entries, to, target, summary).await?)
}

/// `top` is the folder's own path, with which one that is copied from a log begins.
fn relative_path(typed: &Path, top: Option<&str>) -> Result<PathBuf, Failure> {
    let below_top = top.and_then(|top| typed.strip_prefix(top).ok()).unwrap_or(typed);
    let parts = below_top.components().filter(|part| *part != Component::CurDir);
    if parts.clone().all(|part| matches!(part, Component::Normal(_))) {
        return Ok(parts.collect());
    }
    Err(Failure::misuse(format!("{typed:?} is not a path inside the run's folder"), "write it as --list shows it"))
}

async fn open_storage(invocation: &Invocation, backend: &dyn Backend, record: &RunRecord) -> Result<Storage, Fatal> {
    let run = &record.run;
    let mut image = None;
    if capabilities(run.gang().backend).needs_supervisor_image && backend.output_folder(run).is_some() {
        image = Some(invocation.own_image(run).await?);
    } else if backend.has_private_output(run) {
        image = Some(push_own_program(invocation.bare_request(run)?, run).await?);
    }
    let options = StorageOptions { image, is_writable: false, observer: Arc::clone(&invocation.terminal) as _ };
    Ok(backend.storage(run, options).explained()?)
}

/// A name with control characters is quoted, so that it cannot disturb the terminal.
fn shown(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.contains(char::is_control) { format!("{path:?}") } else { text.into_owned() }
}

fn list(invocation: &Invocation, top: &Path, entries: &[Entry], summary: &mut Summary) {
    let mut text = String::new();
    let mut listed = Vec::new();
    for entry in entries {
        let path: PathBuf = top.components().chain(entry.path.as_path().components()).collect();
        if path.as_os_str().is_empty() {
            continue;
        }
        let (kind, size, ending) = match &entry.kind {
            EntryKind::Folder => ("folder", String::new(), "/".to_owned()),
            EntryKind::File { size } => ("file", ByteSize(*size).to_string(), String::new()),
            EntryKind::Link { target } => ("link", String::new(), format!(" -> {}", shown(target.as_path()))),
            EntryKind::Special => ("special", String::new(), String::new()),
            EntryKind::Unreadable { reason } => ("unreadable", String::new(), format!(" ({})", reason.escape_debug())),
        };
        let modified = humantime::format_rfc3339_seconds(entry.modified).to_string();
        text += &format!("{size:>10}  {modified}  {}{ending}\n", shown(&path));
        listed.push(json!({"path": path.to_string_lossy(), "kind": kind, "size": entry.size(), "modified": modified}));
    }
    invocation.terminal.close();
    if invocation.json {
        summary.more.insert("entries", listed.into());
    } else {
        invocation.terminal.print(&text);
    }
}

async fn copy(
    invocation: &Invocation,
    origin: &mut Origin<'_>,
    source: &Path,
    entries: &[Entry],
    to: &Path,
    target: &Path,
    summary: &mut Summary,
) -> Result<(), Failure> {
    let terminal = &invocation.terminal;
    let destination = Destination::create(to)
        .map_err(|error| Failure::new(format!("cannot create {}: {error}", to.display()), "choose another --to"))?;
    let size = entries.iter().map(Entry::size).fold(0, u64::saturating_add);
    let transfer = Arc::new(Transfer { label: origin.name.clone(), size, done: 0.into() });
    let warn = |message: String| terminal.warning(&message);
    let download =
        Download { source, entries, destination: &destination, target, progress: &transfer.done, warn: &warn };
    let result = terminal.with_progress(&transfer, download.run(origin.storage)).await.explained()?;
    terminal.close();

    let counts =
        json!({"files": result.files, "unchangedFiles": result.unchanged_files, "bytes": result.received_bytes});
    summary.more.insert("download", counts);
    let unchanged = match result.unchanged_files {
        0 => String::new(),
        count => format!("; {count} more were up to date"),
    };
    let replaced = match result.replaced_files {
        0 => String::new(),
        count => format!(", and replaced {} that differed", counted(count, "file")),
    };
    terminal.progress(&format!(
        "copied {} ({}) to {}{replaced}{unchanged}",
        counted(result.files - result.unchanged_files, "file"),
        ByteSize(result.received_bytes),
        to.components().chain(target.components()).collect::<PathBuf>().display(),
    ));
    if result.failures.is_empty() {
        return Ok(());
    }
    let first = result.failures[..result.failures.len().min(FAILURES_SHOWN)].join("\n  ");
    let message = format!("cannot copy {} of {}:\n  {first}", counted(result.failures.len(), "path"), origin.name);
    Err(Failure::new(message, "the same command again copies only what is missing"))
}
