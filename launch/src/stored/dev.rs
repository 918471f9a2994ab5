//! The stored form of a warm gang's settings.

use serde::{Deserialize, Serialize};

use crate::plan::{Dev, DevShape};

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct StoredDev {
    idle_seconds: u64,
    shapes: Vec<StoredDevShape>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredDevShape {
    program: Vec<String>,
    folders: Vec<String>,
    needs_copies: bool,
}

impl StoredDev {
    pub(super) fn new(dev: &Dev) -> Self {
        let shape = |DevShape { program, folders, needs_copies }| StoredDevShape { program, folders, needs_copies };
        Self { idle_seconds: dev.idle_seconds, shapes: dev.shapes.iter().cloned().map(shape).collect() }
    }

    pub(super) fn into_dev(self, shapes: usize) -> Result<Dev, String> {
        if self.shapes.len() != shapes {
            return Err(format!("it has {shapes} shapes, and agents for {}", self.shapes.len()));
        }
        let shape = |StoredDevShape { program, folders, needs_copies }| DevShape { program, folders, needs_copies };
        Ok(Dev { idle_seconds: self.idle_seconds, shapes: self.shapes.into_iter().map(shape).collect() })
    }
}
