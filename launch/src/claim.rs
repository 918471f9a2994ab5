//! Decides whether a launch is a new run or one that exists. Names are claimed atomically, so two callers get one run.

use std::sync::Arc;

use crate::backend::{Backend, Filter, Observer};
use crate::error::{Error, Kind};
use crate::names;
use crate::record::{Gang, Git, Phase, Record, Run, State, Status, VERSION, now};

const MOST_COLLISIONS: u32 = 100;

pub struct Request {
    pub workflow: String,
    pub job: String,
    pub key: String,
    pub gang: Gang,
    pub git: Option<Git>,
    /// The output folder to take over.
    pub output: Option<String>,
    /// Whether a run with this key that has succeeded will do.
    pub reuse_finished: bool,
    /// Whether one that is still going will.
    pub reuse_live: bool,
}

pub enum Claim {
    Created(Record),
    Existing(Record),
}

impl Request {
    /// The run as `render` shows it: the first of its key, with nothing random in it.
    pub fn preview(&self) -> Run {
        self.run(1, "0".to_owned())
    }

    fn run(&self, number: u32, id: String) -> Run {
        let name = names::run(&self.workflow, &self.job, &self.key, number);
        Run {
            version: VERSION,
            output: self.output.clone().unwrap_or_else(|| format!("{name}-{id}")),
            name,
            id,
            workflow: self.workflow.clone(),
            job: self.job.clone(),
            key: self.key.clone(),
            number,
            created: now(),
            git: self.git.clone(),
            gang: self.gang.clone(),
        }
    }

    /// The newest run with this key.
    pub async fn latest(&self, backend: &dyn Backend) -> Result<Option<Record>, Error> {
        let records = backend.list(Filter { job: Some((&self.workflow, &self.job)), key: Some(&self.key) }).await?;
        Ok(records.into_iter().max_by_key(|record| record.run.number))
    }
}

/// Whether `record`, which has the request's key, serves in place of a new run.
pub fn reusable(backend: &dyn Backend, request: &Request, record: &Record) -> bool {
    request.output.as_ref().is_none_or(|output| *output == record.run.output)
        && match record.status.phase {
            Phase::Finished(State::Succeeded) => request.reuse_finished && backend.has_output(&record.run),
            Phase::Finished(_) | Phase::Stopping(Some(State::Cancelled)) => false,
            _ => request.reuse_live,
        }
}

/// `latest` is the newest run with the request's key.
pub async fn claim(
    backend: &dyn Backend,
    request: &Request,
    latest: Option<Record>,
    observer: &dyn Observer,
) -> Result<Claim, Error> {
    let first = match latest {
        Some(record) if reusable(backend, request, &record) => return Ok(Claim::Existing(record)),
        other => other.map_or(1, |record| record.run.number + 1),
    };
    let id: String = std::iter::repeat_with(|| fastrand::digit(36)).take(6).collect();
    backend.check(&request.run(first, id.clone())).await?.into_iter().for_each(|warning| observer.warn(warning));
    for number in first..first + MOST_COLLISIONS {
        let run = Arc::new(request.run(number, id.clone()));
        let record = Record { status: Status::new(run.created), run };
        if backend.insert(&record).await? {
            return Ok(Claim::Created(record));
        }
        match backend.load(&record.run.name).await {
            // A request that was sent twice meets its own first try.
            Ok(Some(other)) if other.run.id == id => return Ok(Claim::Created(other)),
            // Someone else launched it a moment ago, so even if it has already ended, that is this launch's result.
            Ok(Some(other)) if other.run.key == request.key && request.reuse_live && request.output.is_none() => {
                return Ok(Claim::Existing(other));
            }
            Err(error) if error.kind == Kind::Passing => return Err(error),
            _ => {}
        }
    }
    Err(Error::new(format!("no name is free for a run of job {}", request.job), "remove old runs with `podwright gc`"))
}
