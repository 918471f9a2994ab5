//! The summary that `--json` prints. Programs rely on it: fields may be added, never changed or removed.

use std::collections::BTreeMap;

use podwright_engine::{Outcome, Report};
use podwright_launch::{Backend, Cause, Git, Record, State};
use podwright_spec::{Job, Rank};
use serde::Serialize;
use serde_json::Value;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Summary {
    pub version: u32,
    pub workflow: Option<String>,
    pub status: State,
    pub uploaded_bytes: u64,
    pub stages: Vec<StageSummary>,
    pub jobs: BTreeMap<String, JobSummary>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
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
            status: State::Succeeded,
            uploaded_bytes: 0,
            stages: Vec::new(),
            jobs: BTreeMap::new(),
            error: None,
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
    pub state: State,
    pub attempts: u32,
    pub output: Option<String>,
    pub git: Option<Git>,
    /// Why the run failed.
    pub cause: Option<Cause>,
    pub ranks: Vec<RankSummary>,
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
}

impl Summary {
    pub(crate) fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }

    /// Makes this the summary of one run.
    pub(crate) fn describe_run(&mut self, record: &Record, backend: &dyn Backend) {
        (self.workflow, self.status) = (Some(record.run.workflow.clone()), record.status.state());
        self.jobs.insert(record.run.job.clone(), JobSummary::of_run(record, backend));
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
    };
    ranks.iter().enumerate().map(summary).collect()
}

impl JobSummary {
    /// `images` has one for each of the job's shapes, or none at all.
    pub(crate) fn unlaunched(job: &Job, images: &[Option<String>]) -> Self {
        Self { ranks: ranks(&job.ranks, |shape| images.get(shape).cloned().flatten()), ..Self::default() }
    }

    pub(crate) fn of_run(Record { run, status }: &Record, backend: &dyn Backend) -> Self {
        let mut ranks = ranks(&run.gang.ranks, |shape| run.gang.shapes[shape].image.clone());
        for rank in &mut ranks {
            if let Some(result) = status.ranks.get(&rank.rank) {
                (rank.node, rank.exit_code) = (result.node.clone(), result.exit_code);
            }
        }
        Self {
            run: Some(run.name.clone()),
            state: status.state(),
            attempts: status.attempt,
            output: backend.output_folder(run),
            git: run.git.clone(),
            cause: status.causes.last().filter(|_| status.state() == State::Failed).cloned(),
            ranks,
        }
    }
}
