//! The summary that `--json` prints. Programs rely on it: fields may be added, never changed or removed.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use podwright_engine::{Outcome, Report};
use podwright_launch::{
    Backend, Cause, Delivery, Fault, FaultKind, JobPlan, Manifests, Phase, RunRecord, RunState, RunStatus, Values,
    capabilities,
};
use podwright_spec::{Job, Matrix, Rank};
use serde::{Serialize, Serializer};
use serde_json::Value;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Summary {
    pub version: u32,
    pub workflow: Option<String>,
    #[serde(serialize_with = "as_word")]
    pub status: RunState,
    pub uploaded_bytes: u64,
    pub stages: Vec<StageSummary>,
    pub jobs: BTreeMap<String, JobSummary>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Of the command that `exec` ran, and so of Podwright.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    /// Of `render`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub objects: Option<RenderedObjects>,
    /// What single commands add.
    #[serde(flatten)]
    pub more: BTreeMap<&'static str, Value>,
    /// Whether it also goes to a CI system's summary page.
    #[serde(skip)]
    pub is_worth_a_page: bool,
}

impl Default for Summary {
    fn default() -> Self {
        Self {
            version: 1,
            workflow: None,
            status: RunState::Succeeded,
            uploaded_bytes: 0,
            stages: Vec::new(),
            jobs: BTreeMap::new(),
            error: None,
            exit_code: None,
            objects: None,
            more: BTreeMap::new(),
            is_worth_a_page: false,
        }
    }
}

#[derive(Serialize)]
pub(crate) struct StageSummary {
    pub id: String,
    pub kind: &'static str,
    pub result: Outcome,
    pub reason: String,
    pub seconds: f64,
}

#[derive(Default, Serialize)]
pub(crate) struct JobSummary {
    pub run: Option<String>,
    #[serde(serialize_with = "as_word")]
    pub state: RunState,
    pub attempts: u32,
    pub output: Option<String>,
    pub git: Option<GitSummary>,
    pub params: BTreeMap<String, String>,
    /// That of rank 0.
    pub command: Option<Vec<String>>,
    pub created: Option<String>,
    pub started: Option<String>,
    pub finished: Option<String>,
    #[serde(rename = "restarting", skip_serializing_if = "std::ops::Not::not")]
    pub is_restarting: bool,
    /// Why a submitted job failed, where no run says.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(rename = "slurmJob", skip_serializing_if = "Option::is_none")]
    pub slurm_job: Option<u64>,
    /// Slurm's reason, while the job is in its queue.
    #[serde(rename = "waitsFor", skip_serializing_if = "Option::is_none")]
    pub waits_for: Option<String>,
    #[serde(skip)]
    pub is_on_cluster: bool,
    /// Why the run failed.
    pub cause: Option<CauseSummary>,
    /// One for each attempt that ended badly.
    pub causes: Vec<CauseSummary>,
    pub ranks: Vec<RankSummary>,
    /// Of a cell.
    #[serde(skip_serializing_if = "Matrix::is_empty")]
    pub matrix: Matrix,
    pub values: Values,
    /// From its first rank's start to its end.
    pub seconds: Option<f64>,
    /// Whether `--from` chose this run in place of the job.
    #[serde(rename = "stoodIn", skip_serializing_if = "std::ops::Not::not")]
    pub stood_in: bool,
    /// The runs that stood in for jobs upstream, by job.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub from: BTreeMap<String, String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RankSummary {
    pub rank: usize,
    pub role: String,
    pub index: u32,
    pub image: Option<String>,
    pub node: Option<String>,
    pub exit_code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    /// Where it is written otherwise than rank 0's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<Vec<String>>,
    /// Of a helper that has restarted alone in this attempt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarts: Option<u32>,
    /// From `status`, for a rank that is running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub silent_seconds: Option<u64>,
}

#[derive(Serialize)]
pub(crate) struct GitSummary {
    pub commit: String,
    pub dirty: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CauseSummary {
    attempt: u32,
    kind: &'static str,
    fault: &'static str,
    /// Like `fault`, but it tells the kinds of eviction apart.
    reason: &'static str,
    rank: Option<usize>,
    node: Option<String>,
    exit_code: Option<i32>,
    detail: String,
    last_lines: Vec<String>,
}

/// Each object is made as it is written, since all together may not fit the memory.
pub(crate) struct RenderedObjects(pub Vec<Box<dyn Manifests>>);

impl Serialize for RenderedObjects {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().flat_map(|manifests| manifests.objects()))
    }
}

fn as_word<S: Serializer>(state: &RunState, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(state)
}

/// In UTC, as RFC 3339 has it.
pub(crate) fn timestamp(millis: u64) -> String {
    // The format ends with the year 9999.
    const LATEST_MILLIS: u64 = 253_402_300_799_000;
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(millis.min(LATEST_MILLIS));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// An attempt has ended badly, and the ranks of the next do not exist yet.
pub(crate) fn is_restarting(status: &RunStatus) -> bool {
    status.phase == Phase::Restarting || (status.phase == Phase::Creating && status.attempt > 1)
}

fn fault_word(fault: Fault) -> &'static str {
    match fault {
        Fault::Exit => "exit",
        Fault::InvalidValues => "invalidValues",
        Fault::OutOfMemory => "outOfMemory",
        Fault::StorageLimit => "storageLimit",
        Fault::Stalled => "stalled",
        Fault::Evicted => "evicted",
        Fault::Preempted => "preempted",
        Fault::Rejected => "rejected",
        Fault::Deleted => "deleted",
        Fault::NodeLost => "nodeLost",
        Fault::CannotStart => "cannotStart",
        Fault::Refused => "refused",
        Fault::StartTimeout => "startTimeout",
        Fault::Timeout => "timeout",
    }
}

impl From<&Cause> for CauseSummary {
    fn from(cause: &Cause) -> Self {
        let Cause { attempt, fault, rank, node, exit_code, detail, last_lines, .. } = cause.clone();
        let kind = match fault.kind() {
            FaultKind::Failure => "failure",
            FaultKind::Disruption => "disruption",
            FaultKind::Stall => "stall",
        };
        let reason = fault_word(fault);
        Self { attempt, kind, fault: fault_word(fault.broadly()), reason, rank, node, exit_code, detail, last_lines }
    }
}

impl Summary {
    /// Makes this the summary of one run.
    pub(crate) fn describe_run(&mut self, record: &RunRecord, backend: &dyn Backend) {
        self.workflow = Some(record.run.plan.workflow.clone());
        self.status = record.status.state();
        self.jobs.insert(record.run.plan.job.clone(), JobSummary::of_run(record, backend));
    }

    /// Makes this the summary of one run of each of several jobs or cells.
    pub(crate) fn describe_runs(&mut self, records: &[RunRecord], backend: &dyn Backend) {
        for record in records {
            self.describe_run(record, backend);
        }
        let most_telling_first = [RunState::Running, RunState::Pending, RunState::Failed, RunState::Cancelled];
        let has = |state: &RunState| records.iter().any(|record| record.status.state() == *state);
        self.status = most_telling_first.into_iter().find(has).unwrap_or(RunState::Succeeded);
    }
}

impl From<&Report> for StageSummary {
    fn from(report: &Report) -> Self {
        let seconds = (report.elapsed.as_secs_f64() * 1000.0).round() / 1000.0;
        Self {
            id: report.id.clone(),
            kind: report.kind,
            result: report.outcome,
            reason: report.reason.clone(),
            seconds,
        }
    }
}

fn ranks(ranks: &[Rank], image: impl Fn(usize) -> Option<String>) -> Vec<RankSummary> {
    let summary = |(number, rank): (usize, &Rank)| RankSummary {
        rank: number,
        role: rank.role.clone(),
        index: rank.index,
        image: image(rank.shape),
        node: None,
        exit_code: None,
        pod: None,
        container: None,
        command: None,
        restarts: None,
        silent_seconds: None,
    };
    ranks.iter().enumerate().map(summary).collect()
}

impl JobSummary {
    /// `images` has one for each of the job's shapes, or none at all.
    pub(crate) fn unlaunched(job: &Job, images: &[Option<String>]) -> Self {
        Self {
            ranks: ranks(&job.ranks, |shape| images.get(shape).cloned().flatten()),
            matrix: job.cell.as_ref().map(|cell| cell.matrix.clone()).unwrap_or_default(),
            ..Self::default()
        }
    }

    /// For a submitted job that has no run.
    pub(crate) fn of_plan(plan: &JobPlan) -> Self {
        let ranks = ranks(&plan.gang.ranks, |shape| plan.gang.shapes[shape].payload.image().map(str::to_owned));
        let matrix = plan.cell.as_ref().map(|cell| cell.matrix.clone()).unwrap_or_default();
        Self { ranks, matrix, params: plan.params.clone(), ..Self::default() }
    }

    pub(crate) fn of_run(RunRecord { run, status }: &RunRecord, backend: &dyn Backend) -> Self {
        let mut ranks = ranks(&run.gang().ranks, |shape| run.gang().shapes[shape].payload.image().map(str::to_owned));
        let gang = run.gang();
        let capabilities = capabilities(gang.backend);
        let output = backend.output_folder(run);
        for rank in &mut ranks {
            let name = || run.instance_name(status.rank_id(rank.rank));
            rank.pod = capabilities.has_pods.then(name);
            rank.container = (capabilities.delivery == Delivery::LoadedImage).then(name);
            if gang.shape(rank.rank).settings.command != gang.shape(0).settings.command {
                rank.command = run.command(rank.rank, output.as_deref());
            }
            rank.restarts = status.helper_restarts.get(&rank.rank).map(|restart| restart.count);
            if let Some(result) = status.ranks.get(&rank.rank) {
                rank.node = result.node.clone();
                rank.exit_code = result.exit_code;
            }
        }
        let batch_job = backend.batch_job(run);
        let stand_ins = run.upstream.iter().filter(|(_, upstream)| upstream.stood_in);
        Self {
            matrix: run.plan.cell.as_ref().map(|cell| cell.matrix.clone()).unwrap_or_default(),
            values: status.values.clone(),
            seconds: status.started.zip(status.finished).map(|(from, to)| to.saturating_sub(from) as f64 / 1000.0),
            stood_in: false,
            from: stand_ins.map(|(job, upstream)| (job.clone(), upstream.name.clone())).collect(),
            run: Some(run.name.clone()),
            state: status.state(),
            attempts: status.attempt,
            params: run.plan.params.clone(),
            command: run.command(0, output.as_deref()),
            created: Some(timestamp(run.created)),
            started: status.started.map(timestamp),
            finished: status.finished.map(timestamp),
            is_restarting: is_restarting(status),
            error: None,
            slurm_job: batch_job.as_ref().map(|job| job.id),
            waits_for: batch_job.and_then(|job| job.waits_for),
            is_on_cluster: capabilities.is_cluster,
            output,
            git: run.git.clone().map(|git| GitSummary { commit: git.commit, dirty: git.dirty }),
            cause: status.causes.last().filter(|_| status.state() == RunState::Failed).map(CauseSummary::from),
            causes: status.causes.iter().map(CauseSummary::from).collect(),
            ranks,
        }
    }
}
