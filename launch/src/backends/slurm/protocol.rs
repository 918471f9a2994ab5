//! The messages between a caller and the login node. Both run the same release, so they need no version of their own.
//!
//! Any request may be sent twice, since a connection may be cut before its answer. Only those of a stream are not.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use tokio_util::codec::LengthDelimitedCodec;

use super::ledger::RankTable;
use crate::backend::BatchJob;
use crate::bundle::Bundle;
use crate::error::Error;
use crate::exec::TerminalSize;
use crate::rank::{Millis, RankId};
use crate::retention::SweepOptions;
use crate::stored::{decode_submission, decode_submission_status};
use crate::submission::SubmissionRecord;

/// Begins the line with which the server starts. Its release and its root follow.
pub(super) const GREETING: &str = "podwright-serves";
pub(super) const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// A server that hears nothing for several of these ends, so that none outlives a caller that has vanished.
pub(super) const PING_EVERY: std::time::Duration = std::time::Duration::from_secs(20);
/// For each direction of a stream, and so the most that one round trip carries.
pub(super) const STREAM_BUFFER_BYTES: usize = 1 << 20;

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
    /// `PathBuf`: the Podwright that the nodes run.
    Program,
    /// `()`.
    Open {
        stream: StreamId,
        target: StreamTarget,
    },
    Stream {
        stream: StreamId,
        request: StreamRequest,
    },
    Submissions(SubmissionsRequest),
    /// About the submission with this name and id.
    Submission {
        name: String,
        id: String,
        request: SubmissionRequest,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum ContentRequest {
    /// `Parts`.
    Missing { id: String, bundle: Bundle, setup: Vec<String> },
    /// `()`. The last piece of an upload is sent once the others are answered.
    WriteLayer { digest: String, upload: u64, offset: u64, bytes: Raw, is_last: bool },
    /// `()`.
    Finish { id: String, bundle: Bundle, setup: Vec<String> },
    /// `Option<Bundle>`.
    Load { id: String },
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

#[derive(Serialize, Deserialize)]
pub(super) enum SubmissionsRequest {
    /// `Vec<StoredSubmission>`.
    List { workflow: Option<String> },
    /// `Option<StoredSubmission>`.
    Load { name: String },
    /// `bool`: false if another has the name.
    Insert { record: StoredSubmission, work: Raw },
}

#[derive(Serialize, Deserialize)]
pub(super) enum SubmissionRequest {
    /// `Raw`.
    Work,
    /// `bool`.
    SwapStatus(Raw),
    /// `()`.
    Remove,
    /// `SupervisorJob`.
    StartSupervisor { variables: BTreeMap<String, String> },
    /// `bool`.
    IsSupervised,
    /// `BTreeMap<String, String>`: the variables.
    BeginSupervising { job: u64 },
}

#[derive(Serialize, Deserialize)]
pub(super) struct StoredSubmission {
    pub name: String,
    pub submission: Raw,
    pub status: Raw,
}

impl StoredSubmission {
    pub(super) fn decode(&self) -> Result<SubmissionRecord, Error> {
        let submission = Arc::new(decode_submission(&self.name, &self.submission.0)?);
        Ok(SubmissionRecord { submission, status: decode_submission_status(&self.name, &self.status.0)? })
    }
}

#[derive(Serialize, Deserialize)]
pub(super) enum SupervisorJob {
    Live(u64),
    /// By another caller, or with no reply yet.
    BeingSubmitted,
    /// The submission has ended.
    NotNeeded,
}

/// The caller chooses it at random.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct StreamId(pub u64);

#[derive(Serialize, Deserialize)]
pub(super) enum StreamTarget {
    /// A storage's server.
    Folder(PathBuf),
    /// Of the run with this name and id.
    Rank { name: String, id: String, rank: RankId, access: Access },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Access {
    Command { words: Vec<String>, terminal: Option<Terminal> },
    Port(u16),
}

#[derive(Serialize, Deserialize)]
pub(super) struct Terminal {
    /// The caller's `TERM`.
    pub name: Option<String>,
    pub size: TerminalSize,
}

/// Of each kind, the next is sent once the last is answered.
#[derive(Serialize, Deserialize)]
pub(super) enum StreamRequest {
    /// `bool`: false if nothing reads the input any more.
    Write(Raw),
    /// `()`.
    EndInput,
    /// `Raw`, as soon as there is any. It is empty at the end.
    Read(Output),
    /// `()`.
    Resize(TerminalSize),
    /// `i32`: the exit code.
    Wait,
    /// `()`. A process that still runs is killed.
    Close,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Output {
    Stdout,
    Stderr,
}

/// From the login node to a step on a rank's node. They are answered as a caller's are.
#[derive(Serialize, Deserialize)]
pub(super) enum NodeRequest {
    Ping,
    Open { stream: StreamId, rank: RankProcess, access: Access },
    Stream { stream: StreamId, request: StreamRequest },
}

/// A rank as its node knows it.
#[derive(Serialize, Deserialize)]
pub(super) struct RankProcess {
    pub pid: u32,
    /// Its keeper's.
    pub folder: PathBuf,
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
