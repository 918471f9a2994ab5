//! Slurm's own commands. Only this file reads what they print.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use super::components::Options;
use crate::error::Error;

/// Slurm's commands retry for a while by themselves.
const ANSWER_WITHIN: Duration = Duration::from_secs(90);
/// Each in `NAME:|` is printed in full, and followed by a `|`.
const FIELDS: &str = "JobID:|,HetJobID:|,State:|,RestartCnt:|,PreemptTime:|,TimeLeft:|,Reason:";
/// Defaults that sites and users set in their profiles, with the option that each would overrule.
const KEPT_DEFAULTS: [(&str, &str); 4] = [
    ("SBATCH_ACCOUNT", "account"),
    ("SBATCH_PARTITION", "partition"),
    ("SBATCH_QOS", "qos"),
    ("SBATCH_RESERVATION", "reservation"),
];
/// After these, the job may be in the queue all the same.
const LOST_REPLIES: [&str; 5] = [
    "Socket timed out",
    "Unable to contact slurm controller",
    "Zero Bytes were transmitted",
    "Resource temporarily unavailable",
    "temporarily unable to accept job",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum JobState {
    Pending,
    /// Or in any state that is not known to be an end.
    Running,
    /// Its processes are being ended, and it may be requeued afterwards.
    Completing,
    Ended(JobEnd),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum JobEnd {
    Exited,
    Cancelled,
    Preempted,
    NodeFailed,
    TimeLimit,
    OutOfMemory,
    /// Slurm forgets a job some minutes after its end.
    Forgotten,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Job {
    pub id: u64,
    pub state: JobState,
    pub requeues: u32,
    pub is_preempted: bool,
    /// `None` without a limit.
    pub time_left: Option<Duration>,
    pub reason: String,
}

impl Job {
    pub(super) fn new(id: u64, state: JobState) -> Self {
        Self { id, state, requeues: 0, is_preempted: false, time_left: None, reason: String::new() }
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(self.state, JobState::Ended(_))
    }

    /// Whether it would stay in the queue until someone changes it.
    pub(super) fn can_never_start(&self) -> bool {
        const REASONS: [&str; 8] = [
            "PartitionConfig",
            "PartitionNodeLimit",
            "PartitionTimeLimit",
            "BadConstraints",
            "InvalidAccount",
            "InvalidQOS",
            "DependencyNeverSatisfied",
            "launch failed requeued held",
        ];
        let reason = self.reason.as_str();
        let is_limit_of_one_job = reason.contains("Max") && (reason.contains("PerJob") || reason.contains("PerNode"));
        self.state == JobState::Pending && (REASONS.contains(&reason) || is_limit_of_one_job)
    }

    pub(super) fn has_lost_a_node(&self) -> bool {
        self.reason == "NodeDown" || self.state == JobState::Ended(JobEnd::NodeFailed)
    }

    pub(super) fn is_past_time_limit(&self) -> bool {
        self.reason == "TimeLimit" || self.state == JobState::Ended(JobEnd::TimeLimit)
    }
}

/// Whether the variable speaks of a job, or changes what Slurm's commands do.
pub(super) fn is_slurms_own(name: &OsString) -> bool {
    let name = name.to_string_lossy();
    let prefixes = ["SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SQUEUE_", "SCANCEL_", "SINFO_", "PMI_", "PMIX_"];
    prefixes.iter().any(|prefix| name.starts_with(prefix)) && !name.starts_with("SLURM_CONF")
}

/// It sees nothing of a job that this process may be in, and no Ctrl-C.
pub(super) fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os().filter(|(name, _)| is_slurms_own(name)) {
        command.env_remove(name);
    }
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).kill_on_drop(true);
    command
}

/// A failure is transient, unless the program is missing.
pub(super) async fn output_of(command: &mut Command, input: Option<&str>) -> Result<String, Error> {
    let program = command.as_std().get_program().to_string_lossy().into_owned();
    let run = async {
        let mut child = command.stdin(if input.is_some() { Stdio::piped() } else { Stdio::null() }).spawn()?;
        if let (Some(input), Some(mut stdin)) = (input, child.stdin.take()) {
            // If it has ended already, its own message says why.
            _ = stdin.write_all(input.as_bytes()).await;
        }
        child.wait_with_output().await
    };
    let hint = "check the cluster with `sinfo`";
    match tokio::time::timeout(ANSWER_WITHIN, run).await {
        Ok(Ok(output)) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        Ok(Ok(output)) if output.status.code().is_some() => {
            let said = String::from_utf8_lossy(&output.stderr);
            let lines: Vec<&str> = said.lines().map(|line| line.rsplit("error: ").next().unwrap_or(line)).collect();
            Err(Error::transient(format!("{program} failed: {}", lines.join("; ")), hint))
        }
        Ok(Err(error)) if error.kind() == io::ErrorKind::NotFound => Err(Error::misuse(
            format!("there is no {program} on the PATH of {}", host_name()),
            "set `slurm.host` to the cluster's login node, or load Slurm in your shell's profile there",
        )),
        Ok(Err(error)) => Err(Error::new(format!("cannot run {program}: {error}"), hint)),
        Ok(Ok(_)) | Err(_) => Err(Error::transient(format!("{program} gave no answer"), hint)),
    }
}

pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// After a transient error, the job may have been queued.
pub(super) async fn submit(script: &str, options: &Options, arguments: &[&str]) -> Result<Option<u64>, Error> {
    let mut sbatch = command("sbatch");
    for (variable, _) in KEPT_DEFAULTS.iter().filter(|(_, option)| !options.contains_key(*option)) {
        sbatch.envs(std::env::var_os(variable).map(|value| (variable, value)));
    }
    match output_of(sbatch.arg("--parsable").args(arguments), Some(script)).await {
        Ok(printed) => Ok(printed.lines().last().and_then(|line| line.split(';').next()?.trim().parse().ok())),
        Err(error) if error.message.starts_with("sbatch failed") && !is_lost_reply(&error.message) => {
            Err(Error::new(error.message, "check `slurm.options` and the roles' `resources` against `sinfo`"))
        }
        Err(error) => Err(error),
    }
}

fn is_lost_reply(message: &str) -> bool {
    LOST_REPLIES.iter().any(|words| message.contains(words))
}

/// By id. `filter` is an option of squeue.
pub(super) async fn jobs(filter: &str) -> Result<HashMap<u64, Job>, Error> {
    let arguments = ["--noheader", "--all", "--states=all", filter, "--Format", FIELDS];
    Ok(parse_jobs(&output_of(command("squeue").args(arguments), None).await?))
}

pub(super) async fn job(id: u64) -> Result<Job, Error> {
    let mut jobs = jobs(&format!("--jobs={id}")).await?;
    Ok(jobs.remove(&id).unwrap_or(Job::new(id, JobState::Ended(JobEnd::Forgotten))))
}

/// The user's job with this name that has not ended.
pub(super) async fn live_job_named(name: &str) -> Result<Option<u64>, Error> {
    let arguments = ["--noheader", "--all", "--me", &format!("--name={name}"), "--Format", FIELDS];
    let jobs = parse_jobs(&output_of(command("squeue").args(arguments), None).await?);
    Ok(jobs.values().filter(|job| matches!(job.state, JobState::Pending | JobState::Running)).map(|job| job.id).min())
}

pub(super) async fn cancel(id: u64) -> Result<(), Error> {
    output_of(command("scancel").args(["--quiet", &id.to_string()]), None).await.map(drop)
}

pub(super) async fn cancel_if_pending(id: u64) -> Result<(), Error> {
    output_of(command("scancel").args(["--quiet", "--state=PENDING", &id.to_string()]), None).await.map(drop)
}

pub(super) async fn requeue(id: u64) -> Result<(), Error> {
    output_of(command("scontrol").args(["requeue", &id.to_string()]), None).await.map(drop)
}

/// Expands a list such as `node[1-3]`.
pub(super) async fn host_names(list: &str) -> Result<Vec<String>, Error> {
    if !list.contains('[') {
        return Ok(list.split(',').map(str::to_owned).collect());
    }
    let printed = output_of(command("scontrol").args(["show", "hostnames", list]), None).await?;
    Ok(printed.lines().map(str::to_owned).collect())
}

/// How many nodes the cluster has, in any state.
pub(super) async fn node_count() -> Result<usize, Error> {
    let printed = output_of(command("sinfo").args(["--noheader", "--all", "--Node", "--format=%N"]), None).await?;
    Ok(printed.lines().collect::<std::collections::HashSet<_>>().len())
}

/// A heterogeneous job has a line for each component. They are merged under the first one's id.
fn parse_jobs(text: &str) -> HashMap<u64, Job> {
    let mut components: Vec<(u64, Job)> = text.lines().filter_map(parse_line).collect();
    components.sort_by_key(|(own_id, _)| *own_id);
    let mut jobs: HashMap<u64, Job> = HashMap::new();
    for (_, component) in components {
        let job = jobs.entry(component.id).or_insert_with(|| component.clone());
        job.is_preempted |= component.is_preempted;
        job.time_left = job.time_left.into_iter().chain(component.time_left).min();
        if job.reason.is_empty() || component.can_never_start() {
            job.reason = component.reason;
        }
    }
    jobs
}

fn parse_line(line: &str) -> Option<(u64, Job)> {
    let fields: Vec<&str> = line.splitn(7, '|').map(str::trim).collect();
    let [own_id, first_id, state, requeues, preempted_at, time_left, reason] = fields[..] else { return None };
    let own_id = own_id.parse().ok()?;
    let state = match state {
        "PENDING" | "REQUEUED" | "REQUEUE_HOLD" | "RESV_DEL_HOLD" | "SPECIAL_EXIT" => JobState::Pending,
        "COMPLETING" => JobState::Completing,
        "COMPLETED" | "FAILED" | "DEADLINE" => JobState::Ended(JobEnd::Exited),
        "CANCELLED" => JobState::Ended(JobEnd::Cancelled),
        "PREEMPTED" => JobState::Ended(JobEnd::Preempted),
        "NODE_FAIL" | "BOOT_FAIL" => JobState::Ended(JobEnd::NodeFailed),
        "TIMEOUT" => JobState::Ended(JobEnd::TimeLimit),
        "OUT_OF_MEMORY" => JobState::Ended(JobEnd::OutOfMemory),
        _ => JobState::Running,
    };
    let job = Job {
        id: first_id.parse().ok().filter(|id| *id != 0).unwrap_or(own_id),
        state,
        requeues: requeues.parse().unwrap_or(0),
        is_preempted: state == JobState::Ended(JobEnd::Preempted)
            || preempted_at.starts_with(|c: char| c.is_ascii_digit()),
        time_left: parse_time(time_left),
        reason: if reason == "None" { String::new() } else { reason.to_owned() },
    };
    Some((own_id, job))
}

/// `[DAYS-][HOURS:]MINUTES:SECONDS`.
fn parse_time(text: &str) -> Option<Duration> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let mut seconds = 0;
    for part in clock.split(':') {
        seconds = seconds * 60 + part.parse::<u64>().ok()?;
    }
    Some(Duration::from_secs(days.parse::<u64>().ok()? * 86_400 + seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn components_merge_and_an_unknown_state_is_no_end() {
        let jobs = parse_jobs(
            "8|7|PENDING|0|N/A|1-02:03:04|PartitionTimeLimit\n7|7|PENDING|0|N/A|UNLIMITED|Priority\n\
             9|N/A|EXPEDITING|2|2026-01-02T03:04:05|4:05|None\nCLUSTER: test\n\
             10|N/A|PENDING|0|N/A|NOT_SET|ReqNodeNotAvail, UnavailableNodes:a|b\n",
        );
        assert_eq!(jobs.len(), 3);
        assert!(jobs[&7].can_never_start() && !jobs[&10].can_never_start());
        assert_eq!(jobs[&7].time_left, Some(Duration::from_secs(93_784)));
        let expected = Job { requeues: 2, is_preempted: true, ..Job::new(9, JobState::Running) };
        assert_eq!(jobs[&9], Job { time_left: Some(Duration::from_secs(245)), ..expected });
        assert_eq!(jobs[&10].reason, "ReqNodeNotAvail, UnavailableNodes:a|b");
    }
}
