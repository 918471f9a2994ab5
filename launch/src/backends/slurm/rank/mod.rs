//! A rank's keeper: the one task of its step. It reports on its standard output, and lets no process outlive the rank.

mod apptainer;
mod plain;
mod volume;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, kill_process_group};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout};

pub(super) use self::apptainer::is_passed_by_apptainer;
pub(super) use self::volume::Volume;
use super::entrance::Entrance;
use super::ledger::Placement;
use super::root::{Draft, Root, io_error, removed};
use super::{scheduler, uses_apptainer};
use crate::backends::machine::log_times::TimesWriter;
use crate::bundle::Bundle;
use crate::error::Error;
use crate::framework::{Process, Processes};
use crate::processes::kill_own_children;
use crate::rank::{Millis, RankId};
use crate::record::{Run, now};
use crate::stored::to_json;
use crate::values::{InvalidValues, Values, read_values};

pub(super) const HEARTBEAT: Duration = Duration::from_secs(2);
pub(super) const STOP_LINE: &str = "stop\n";
const LOOK_AT_LOG_EVERY: Duration = Duration::from_millis(200);
/// Slurm signals a step's processes one by one, so the rank may have ended just before its keeper is told.
const SIGNAL_FOLLOWS_WITHIN: Duration = Duration::from_millis(20);
const KILL_ORPHANS_WITHIN: Duration = Duration::from_secs(5);
const GPU_VARIABLES: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];

/// The first line of the keeper's input. It holds credentials, so it cannot be printed.
#[derive(Serialize, Deserialize)]
pub(super) struct RankTask {
    pub run: String,
    pub id: RankId,
    pub placement: Placement,
    pub gpus: GpuShare,
    pub variables: BTreeMap<String, String>,
}

/// A rank's part of the GPUs that its job has on the node.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct GpuShare {
    pub first: u64,
    pub count: u64,
    /// What the `resources` of all ranks there add up to.
    pub on_node: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Alive,
    Started {
        pid: u32,
        /// On the node. It has the rank's entrance.
        folder: PathBuf,
    },
    /// Slurm has sent SIGTERM to all of the step's processes.
    Signalled,
    Ended(Ending),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Ending {
    /// `None` if the rank could not be started.
    pub code: Option<i32>,
    pub at: Millis,
    pub detail: String,
    pub values: Result<Values, InvalidValues>,
}

/// All that a runtime makes a rank's command from.
struct Setting<'a> {
    root: &'a Root,
    run: &'a Run,
    id: RankId,
    bundle: Bundle,
    process: Process,
    /// On the node's own disk, and removed when the rank ends.
    scratch: &'a Path,
}

struct Prepared {
    command: Command,
    /// The rank's `$PODWRIGHT_VALUES`, as the keeper sees it.
    values: PathBuf,
    entrance: Entrance,
}

fn report(report: &Report) {
    _ = io::stdout().write_all(&[&to_json(report)[..], b"\n"].concat());
}

pub(super) async fn keep(root: &Root) -> Result<(), Error> {
    // Daemons that the rank leaves behind become this process's children.
    #[cfg(target_os = "linux")]
    let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
    // A thread of its own, so that a slow file system is not taken for a dead node.
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(HEARTBEAT);
            report(&Report::Alive);
        }
    });
    let ending = run_rank(root).await.unwrap_or_else(|error| Ending {
        code: None,
        at: now(),
        detail: format!("{error} ({})", error.hint),
        values: Ok(Values::new()),
    });
    report(&Report::Ended(ending));
    Ok(())
}

async fn run_rank(root: &Root) -> Result<Ending, Error> {
    let sigterm = signal(SignalKind::terminate()).map_err(io_error("start in", root.path()))?;
    let mut input = BufReader::new(tokio::io::stdin()).lines();
    let line = input.next_line().await.ok().flatten().unwrap_or_default();
    let task: RankTask =
        serde_json::from_str(&line).map_err(|_| Error::new("its task did not arrive", "report this"))?;
    let run = root.read_run(&task.run)?.ok_or_else(|| removed(&task.run))?;
    let scratch = tempfile::Builder::new().prefix("podwright-").tempdir().map_err(|error| {
        Error::new(format!("cannot make a folder on the node: {error}"), "set TMPDIR in `slurm.setup`")
    })?;
    let scratch = Draft(scratch.keep());
    let Prepared { mut command, values, entrance } = prepare(root, &run, &task, &scratch.0)?;
    entrance.write(&scratch.0)?;

    let log_path = root.rank_log(&run.name, task.id);
    let times = TimesWriter::create(&log_path).ok();
    let open_log = || File::options().create(true).append(true).open(&log_path).map_err(io_error("write", &log_path));
    command.stdin(Stdio::null()).stdout(open_log()?).stderr(open_log()?).process_group(0);
    let first = Pid::from_child(&command.spawn().map_err(|error| cannot_run(&run, &command, &error))?);
    report(&Report::Started { pid: first.as_raw_nonzero().get().unsigned_abs(), folder: scratch.0.clone() });

    let log = open_log()?;
    std::thread::spawn(move || note_growth(&log, times));
    let grace = Duration::from_secs(run.gang().policy.stop_grace_seconds);
    // The end of the input means that the supervisor is gone.
    let (status, at) = wait(first, grace, sigterm, async { _ = input.next_line().await }).await;
    _ = open_log().map(|log| log.sync_data());
    let signal = status.and_then(WaitStatus::terminating_signal);
    Ok(Ending {
        code: signal.map(|signal| 128 + signal).or(status.and_then(WaitStatus::exit_status)).or(Some(137)),
        at,
        detail: signal.map_or_else(String::new, |signal| format!("killed by signal {signal}")),
        values: if task.id.rank == 0 { read_values(&values) } else { Ok(Values::new()) },
    })
}

fn prepare(root: &Root, run: &Run, task: &RankTask, scratch: &Path) -> Result<Prepared, Error> {
    let id = run.gang().shape(task.id.rank).payload.bundle_id();
    let gone = || Error::new("its code is gone from the cluster", "launch it from its workflow with `podwright run`");
    let bundle = root.read_bundle(id)?.ok_or_else(gone)?;
    let mut process = Processes::new(run, &task.placement.addresses(root, run)).of_rank(task.id.rank);
    process.env.extend(task.variables.clone());
    for name in GPU_VARIABLES {
        if let Ok(visible) = std::env::var(name) {
            process.env.entry(name.to_owned()).or_insert(task.gpus.of(&visible)?);
        }
    }
    let setting = Setting { root, run, id: task.id, bundle, process, scratch };
    if uses_apptainer(run.gang()) { apptainer::prepare(setting) } else { plain::prepare(setting) }
}

fn cannot_run(run: &Run, command: &Command, error: &io::Error) -> Error {
    let (program, node) = (command.get_program(), scheduler::host_name());
    let message = match error.kind() {
        io::ErrorKind::NotFound => format!("there is no program {program:?} on its PATH on {node}"),
        _ => format!("cannot run {program:?}: {error}"),
    };
    if uses_apptainer(run.gang()) {
        return Error::new(message, "load Apptainer in `slurm.setup`");
    }
    Error::new(message, "check the role's `command`; `slurm.setup` can load the site's programs")
}

impl GpuShare {
    /// `visible` lists the step's devices. If no rank on the node counts its GPUs, an option has asked for them.
    fn of(self, visible: &str) -> Result<String, Error> {
        if self.on_node == 0 {
            return Ok(visible.to_owned());
        }
        let devices: Vec<&str> = visible.split(',').collect();
        let own = devices.get(self.first as usize..(self.first + self.count) as usize).ok_or_else(|| {
            let message =
                format!("the ranks on its node need {} GPUs, and the job has {} there", self.on_node, devices.len());
            Error::new(message, "make the `slurm` options agree with `resources`")
        })?;
        Ok(own.join(","))
    }
}

/// Also makes a network file system show the lines to other nodes.
fn note_growth(log: &File, mut times: Option<TimesWriter>) {
    let mut synced_size = 0;
    loop {
        std::thread::sleep(LOOK_AT_LOG_EVERY);
        if let Some(times) = &mut times {
            times.note(log);
        }
        let size = log.metadata().map_or(synced_size, |metadata| metadata.len());
        if size != synced_size && log.sync_data().is_ok() {
            synced_size = size;
        }
    }
}

/// Returns how and when the first process ended, once none is left.
async fn wait(
    first: Pid,
    grace: Duration,
    mut sigterm: tokio::signal::unix::Signal,
    stop: impl Future<Output = ()>,
) -> (Option<WaitStatus>, Millis) {
    // Closed once there are no children.
    let (sender, mut ended) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        loop {
            match rustix::process::wait(WaitOptions::empty()) {
                Ok(Some((pid, status))) if pid == first => _ = sender.send(status),
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(_) => return,
            }
        }
    });
    let mut status = None;
    let mut is_signalled = false;
    tokio::select! {
        ended = ended.recv() => status = ended,
        _ = sigterm.recv() => is_signalled = true,
        // As in a pod, only the first process is told.
        () = stop => kill_process(first, Signal::TERM).unwrap_or_default(),
    }
    let mut at = now();
    let deadline = Instant::now() + grace;
    if status.is_some() {
        is_signalled = timeout(SIGNAL_FOLLOWS_WITHIN, sigterm.recv()).await.is_ok();
    }
    if is_signalled {
        report(&Report::Signalled);
    }
    // After Slurm's signal a shell or a launcher has ended at once, and the program that it ran may be saving its work.
    while (status.is_none() || is_signalled)
        && let Ok(Some(first_status)) = tokio::time::timeout_at(deadline, ended.recv()).await
    {
        (status, at) = (Some(first_status), now());
    }
    if status.is_none() {
        at = now();
    }
    _ = kill_process_group(first, Signal::KILL);
    let give_up_at = Instant::now() + KILL_ORPHANS_WITHIN;
    while Instant::now() < give_up_at {
        match timeout(Duration::from_millis(5), ended.recv()).await {
            Ok(Some(first_status)) => status = Some(first_status),
            Ok(None) => break,
            Err(_) => kill_own_children(),
        }
    }
    (status, at)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_on_one_node_get_gpus_of_their_own() {
        let share =
            |first, count, on_node| GpuShare { first, count, on_node }.of("4,5,7").map_err(|error| error.message);
        assert_eq!(share(0, 1, 3).unwrap(), "4");
        assert_eq!(share(1, 2, 3).unwrap(), "5,7");
        assert_eq!(share(3, 0, 3).unwrap(), "");
        assert_eq!(share(0, 0, 0).unwrap(), "4,5,7");
        assert!(share(2, 2, 4).unwrap_err().contains("need 4 GPUs"));
    }
}
