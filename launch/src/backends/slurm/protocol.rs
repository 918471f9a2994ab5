//! The messages between a caller and the login node. Both run the same release, so they need no version of their own.
//!
//! Any request may be sent twice, since a connection may be cut before its answer.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tokio_util::codec::LengthDelimitedCodec;

use super::ledger::RankTable;
use crate::backend::BatchJob;
use crate::bundle::Bundle;
use crate::error::Error;
use crate::rank::{Millis, RankId};
use crate::retention::SweepOptions;

/// Begins the line with which the server starts. Its release and its root follow.
pub(super) const GREETING: &str = "podwright-serves";
pub(super) const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// A server that hears nothing for several of these ends, so that none outlives a caller that has vanished.
pub(super) const PING_EVERY: std::time::Duration = std::time::Duration::from_secs(20);

/// Each says what it is answered with.
#[derive(Serialize, Deserialize)]
#[allow(clippy::large_enum_variant, reason = "few exist at a time")]
pub(super) enum Request {
    /// `()`.
    Ping,
    Content(ContentRequest),
    Runs(RunsRequest),
    /// About the run with this name and id.
    Run {
        name: String,
        id: String,
        request: RunRequest,
    },
    /// `Swept`.
    Sweep(SweepOptions),
}

#[derive(Serialize, Deserialize)]
pub(super) enum ContentRequest {
    /// `Parts`.
    Missing { id: String, bundle: Bundle, setup: Vec<String> },
    /// `()`. The last piece of an upload is sent once the others are answered.
    WriteLayer { digest: String, upload: u64, offset: u64, bytes: Raw, is_last: bool },
    /// `()`.
    Finish { id: String, bundle: Bundle, setup: Vec<String> },
}

#[derive(Serialize, Deserialize)]
pub(super) enum RunsRequest {
    /// `Vec<StoredRecord>`.
    List { prefix: String },
    /// `Option<StoredRecord>`.
    Load { name: String },
    /// `()`.
    Check { name: String, run: Raw, asks_slurm: bool },
    /// `bool`: false if the name is taken.
    Insert { name: String, run: Raw, status: Raw },
    /// `Option<String>`.
    Owner { output: String },
    /// `bool`.
    SwapOwner { output: String, expected: Option<String>, owner: String },
}

#[derive(Serialize, Deserialize)]
pub(super) enum RunRequest {
    /// `Snapshot`: at once, or within a second once its digest differs from this one.
    Watch { unless: Option<u64> },
    /// `Snapshot`.
    Store { status: Raw },
    /// `()`.
    PassVariables(BTreeMap<String, String>),
    /// `Snapshot`. Does nothing while the run has a live job.
    Submit,
    /// `Snapshot`.
    CancelJob,
    /// `()`.
    Remove,
    /// `LogPiece`. With `waits`, an empty one comes only after a while.
    ReadLog { rank: RankId, from: LogStart, with_times: bool, waits: bool },
    /// `Raw`.
    LogTail(RankId),
    /// `BTreeMap<RankId, LastWrite>`.
    LastWrites(Vec<RankId>),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum LogStart {
    Offset(u64),
    LastLines(usize),
}

#[derive(Serialize, Deserialize)]
pub(super) struct LogPiece {
    /// Each with the time at which it was written, if that was asked for.
    pub parts: Vec<(Option<Millis>, Raw)>,
    pub end: u64,
    /// Of the whole log.
    pub size: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredRecord {
    pub name: String,
    pub run: Raw,
    pub status: Raw,
    pub has_output: bool,
    pub job: Option<u64>,
}

/// A run as the login node sees it.
#[derive(Serialize, Deserialize)]
pub(super) struct Snapshot {
    pub status: Raw,
    /// Ranks whose supervisor is gone have ended here.
    pub table: RankTable,
    pub job: Option<BatchJob>,
    pub outlook: Outlook,
}

/// What will become of the ranks that have not been started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Outlook {
    /// They need a job.
    NoJob,
    Queued,
    OverLimit,
    /// The job runs, and its supervisor has yet to say so.
    Starting,
    Supervised,
    /// Someone has cancelled the job with Slurm's own commands.
    Cancelled,
    /// The job ended before its supervisor started, for this reason.
    Broken(String),
}

/// Bytes that are written as a block. serde would take a `Vec<u8>` one by one.
#[derive(Clone, Default)]
pub(super) struct Raw(pub Vec<u8>);

impl Serialize for Raw {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(|bytes| Self(bytes.to_vec()))
    }
}

/// A request or its answer, which has the same number.
#[derive(Serialize, Deserialize)]
pub(super) struct Numbered<T> {
    pub number: u64,
    pub message: T,
}

pub(super) type Answer = Result<Raw, Error>;

pub(super) fn codec() -> LengthDelimitedCodec {
    LengthDelimitedCodec::builder().max_frame_length(1 << 30).new_codec()
}

pub(super) fn pack(value: &impl Serialize) -> Raw {
    // Only a sequence of unknown length would fail, and these messages have none.
    Raw(postcard::to_stdvec(value).unwrap_or_default())
}

pub(super) fn unpack<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    postcard::from_bytes(bytes).map_err(|error| {
        let message = format!("cannot read a message between this machine and the login node: {error}");
        Error::new(message, "the Podwright for Linux must be of the same build as this one")
    })
}

impl Snapshot {
    pub(super) fn digest(&self) -> u64 {
        use sha2::Digest;
        let digest = sha2::Sha256::digest(pack(self).0);
        digest.iter().take(8).fold(0, |number, byte| number << 8 | u64::from(*byte))
    }
}
