//! The ports and GPUs of one attempt. They are chosen once, by whichever supervisor comes first.

use std::fs;
use std::net::TcpListener;
use std::path::Path;

use podwright_spec::Framework;
use serde::{Deserialize, Serialize};

use super::state::StateFolder;
use crate::error::Error;
use crate::record::Run;
use crate::stored::to_json;

const ALLOCATION_FILE: &str = "plan.json";

#[derive(Serialize, Deserialize)]
pub(crate) struct Allocation {
    pub attempt: u32,
    /// The leader's, then with TensorFlow one for each rank.
    pub ports: Vec<u16>,
    /// For each rank, its devices. Empty if the job asks for none.
    pub gpus: Vec<Vec<String>>,
}

impl Allocation {
    pub(super) fn new(run: &Run, attempt: u32, gpus: Vec<Vec<String>>) -> Result<Self, Error> {
        let gang = run.gang();
        let count = if gang.policy.framework == Framework::Tensorflow { 1 + gang.ranks.len() } else { 1 };
        Ok(Self { attempt, ports: choose_ports(count)?, gpus })
    }

    pub(super) fn load(state: &StateFolder, run: &Run, attempt: u32) -> Option<Self> {
        serde_json::from_slice(&fs::read(state.attempt_folder(run, attempt).join(ALLOCATION_FILE)).ok()?).ok()
    }

    pub(super) fn save(&self, attempt_folder: &Path) -> Result<(), Error> {
        fs::write(attempt_folder.join(ALLOCATION_FILE), to_json(self)).map_err(Error::io("write to", attempt_folder))
    }
}

/// From below the range of outgoing connections, one of which could take a port before the rank does.
pub(crate) fn choose_ports(count: usize) -> Result<Vec<u16>, Error> {
    let mut ports = Vec::new();
    // Kept open until all are chosen, so that none is chosen twice.
    let mut listeners = Vec::new();
    for _ in 0..count * 100 {
        let port = fastrand::u16(15_000..30_000);
        if let Ok(listener) = TcpListener::bind(("127.0.0.1", port)) {
            listeners.push(listener);
            ports.push(port);
        }
        if ports.len() == count {
            return Ok(ports);
        }
    }
    Err(Error::new("no port is free on 127.0.0.1", "run fewer ranks on this machine"))
}
