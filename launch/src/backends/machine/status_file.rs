//! A run's `status.json`. It can be changed on a full disk too, so that a gang can always be stopped.
//!
//! While the run is live, the file ends in spaces that reserve room. If no new file can be written, the status is
//! written over the old one.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use super::disk::{open_lock_file, write_atomically};
use crate::error::Error;
use crate::record::RunStatus;
use crate::stored::{decode_status, encode_status};

const STATUS_FILE: &str = "status.json";
const LOCK_FILE: &str = "status.lock";
const RESERVED_BYTES: usize = 4096;
const RESERVED_BYTES_PER_RANK: usize = 80;

/// Must be held from reading a status to writing the next.
pub(super) fn lock(run_folder: &Path) -> Result<File, Error> {
    let path = run_folder.join(LOCK_FILE);
    let file = open_lock_file(&path)?;
    file.lock().map_err(Error::io("lock", &path))?;
    Ok(file)
}

pub(super) fn read(run_folder: &Path, name: &str) -> Result<RunStatus, Error> {
    read_locked(run_folder, name).or_else(|error| {
        // The file may have been read while it was written over.
        let _lock = lock(run_folder).map_err(|_| error)?;
        read_locked(run_folder, name)
    })
}

/// For a caller that holds the lock.
pub(super) fn read_locked(run_folder: &Path, name: &str) -> Result<RunStatus, Error> {
    let path = run_folder.join(STATUS_FILE);
    let text = fs::read_to_string(&path).map_err(Error::io("read", &path))?;
    let end = text.rfind('}').map_or(text.len(), |brace| brace + 1);
    decode_status(name, &text.as_bytes()[..end])
}

pub(super) fn write(run_folder: &Path, status: &RunStatus, ranks: usize) -> Result<(), Error> {
    let path = run_folder.join(STATUS_FILE);
    let mut bytes = encode_status(status);
    if !status.is_finished() {
        bytes.resize(bytes.len() + RESERVED_BYTES + RESERVED_BYTES_PER_RANK * ranks, b' ');
    }
    write_atomically(&path, &bytes).or_else(|error| overwrite(&path, status).map_err(|_| error))
}

fn overwrite(path: &Path, status: &RunStatus) -> std::io::Result<()> {
    let mut file = File::options().write(true).open(path)?;
    let room = file.metadata()?.len() as usize;
    let mut bytes = encode_status(status);
    if bytes.len() > room {
        let mut shorter = status.clone();
        for cause in &mut shorter.causes {
            cause.last_lines.clear();
        }
        for restart in shorter.helper_restarts.values_mut() {
            restart.cause.last_lines.clear();
        }
        bytes = encode_status(&shorter);
    }
    if bytes.len() > room {
        return Err(std::io::ErrorKind::StorageFull.into());
    }
    bytes.resize(room, b' ');
    file.write_all(&bytes)?;
    file.sync_data()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rank::Fault;
    use crate::record::{Cause, Phase, RankResult, RunState};

    #[test]
    fn the_end_of_a_large_gang_fits_the_room_that_its_start_reserved() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join(STATUS_FILE);
        write(folder.path(), &RunStatus::new(0), 500).unwrap();
        let room = path.metadata().unwrap().len();

        let mut status = RunStatus { phase: Phase::Finished(RunState::Failed), ..RunStatus::new(0) };
        for rank in 0..500 {
            status.ranks.insert(rank, RankResult { node: None, exit_code: Some(143), succeeded: false });
        }
        status.causes.push(Cause {
            attempt: 1,
            fault: Fault::Exit,
            at: None,
            rank: Some(0),
            node: None,
            exit_code: Some(1),
            detail: String::new(),
            last_lines: vec!["x".repeat(100_000)],
        });
        overwrite(&path, &status).unwrap();

        status.causes[0].last_lines.clear();
        assert_eq!(read(folder.path(), "run").unwrap(), status);
        assert_eq!(path.metadata().unwrap().len(), room);
    }
}
