//! Which of a job's runs is its latest. A run that a command reuses counts from then, since its user has just been shown
//! that one. A submission's record tells which runs it took. `run` changes no record, so it leaves a note on this machine.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use podwright_engine::Failure;
use podwright_launch::{RunRecord, SubmissionRecord, now};
use podwright_spec::Backend as BackendKind;
use serde::{Deserialize, Serialize};

use crate::invocation::Invocation;

const FOLDER: &str = "latest-v1";

/// By the backend's name, and then by job or cell.
type Notes = BTreeMap<String, BTreeMap<String, Note>>;

#[derive(Serialize, Deserialize)]
struct Note {
    run: String,
    time: u64,
}

fn path_of_notes(invocation: &Invocation, workflow: &str) -> Result<PathBuf, Failure> {
    Ok(invocation.state_dir()?.join(FOLDER).join(format!("{workflow}.json")))
}

fn read_notes(file: &mut File) -> io::Result<Notes> {
    let mut bytes = Vec::new();
    file.lock()?;
    file.read_to_end(&mut bytes)?;
    Ok(serde_json::from_slice(&bytes).unwrap_or_default())
}

fn add_notes(path: &Path, records: &[&RunRecord]) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    let mut file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    let mut notes = read_notes(&mut file)?;
    let time = now();
    for RunRecord { run, .. } in records {
        let of_backend = notes.entry(run.gang().backend.to_string()).or_default();
        of_backend.insert(run.plan.job.clone(), Note { run: run.name.clone(), time });
    }
    file.set_len(0)?;
    file.rewind()?;
    file.write_all(&serde_json::to_vec(&notes)?)
}

/// For the runs that `run` has launched, joined or reused.
pub(super) fn note(invocation: &Invocation, records: &[&RunRecord]) {
    // A machine with no state folder can still launch on a cluster, and each command says which run it took.
    if let Some(first) = records.first()
        && let Ok(path) = path_of_notes(invocation, &first.run.plan.workflow)
    {
        _ = add_notes(&path, records);
    }
}

/// Orders the runs of one workflow.
pub(super) struct Latest {
    notes: Notes,
    /// When a command last took each run.
    times: HashMap<String, u64>,
}

impl Latest {
    pub(super) fn read(invocation: &Invocation, workflow: &str, submissions: &[SubmissionRecord]) -> Self {
        let file = path_of_notes(invocation, workflow).ok().and_then(|path| File::open(path).ok());
        let notes = file.and_then(|mut file| read_notes(&mut file).ok()).unwrap_or_default();
        let mut times: HashMap<String, u64> = HashMap::new();
        let mut add = |run: &String, time: u64| {
            let latest = times.entry(run.clone()).or_default();
            *latest = time.max(*latest);
        };
        for note in notes.values().flat_map(BTreeMap::values) {
            add(&note.run, note.time);
        }
        for record in submissions {
            for run in record.status.jobs.values().filter_map(|job| job.run.as_ref()) {
                add(run, record.submission.created);
            }
        }
        Self { notes, times }
    }

    pub(super) fn time_of(&self, RunRecord { run, .. }: &RunRecord) -> u64 {
        self.times.get(&run.name).map_or(run.created, |time| run.created.max(*time))
    }

    /// The backend on which this machine has run the same job since.
    pub(super) fn later_backend(&self, record: &RunRecord) -> Option<BackendKind> {
        let notes = self.notes.iter().filter_map(|(backend, notes)| Some((backend, notes.get(&record.run.plan.job)?)));
        let (backend, note) = notes.max_by_key(|(_, note)| note.time)?;
        BackendKind::from_word(backend)
            .filter(|kind| *kind != record.run.gang().backend && note.time > self.time_of(record))
    }
}
