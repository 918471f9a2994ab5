//! The messages between `dev` and an agent. Each frame begins with its length, so a cut stream cannot pass for a whole one.

use std::collections::BTreeMap;
use std::io;
use std::marker::PhantomData;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio_util::codec::{Decoder, Encoder, LengthDelimitedCodec};

use super::code::{ImagePath, Item};
use crate::rank::Millis;

/// Load balancers cut a stream that is silent for a minute.
pub(super) const HEARTBEAT: Duration = Duration::from_secs(5);
/// After this much silence, a stream counts as cut.
pub(super) const PATIENCE: Duration = Duration::from_secs(20);
/// A welcome lists every path that has changed since the rank began.
const LARGEST_FRAME: usize = 256 << 20;

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// `session` is when this `dev` began. The latest has the rank.
    Hello {
        session: Millis,
    },
    /// Ends the program and all that it started, before the next request is read.
    Stop,
    Remove {
        path: ImagePath,
        was_folder: bool,
    },
    /// A file's contents follow as data frames, and then `EndOfFile`.
    Put {
        path: ImagePath,
        item: Item,
    },
    EndOfFile,
    /// Ends an update. The reply is `Ready` or `Rejected`.
    Commit,
    Define(Program),
    Start {
        attempt: u32,
    },
    Input(Vec<u8>),
    Resize {
        rows: u16,
        columns: u16,
    },
    Heartbeat,
    /// Needs no `Hello`.
    AskVariables,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Welcome(Welcome),
    TakenOver,
    Ready,
    Rejected(Rejection),
    /// The program has ended by itself.
    Exited {
        attempt: u32,
        code: i32,
    },
    /// From the program's terminal.
    Output(Vec<u8>),
    Heartbeat,
    Variables(BTreeMap<String, String>),
}

/// Not `Debug`, since variables may be secret.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Program {
    pub command: Vec<String>,
    /// On top of the agent's own.
    pub variables: BTreeMap<String, String>,
    pub stop_grace_seconds: u64,
    pub has_terminal: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Welcome {
    /// The last that it started, or 0.
    pub attempt: u32,
    pub state: ProgramState,
    /// What it has at each path that an update has touched.
    pub changes: Vec<(ImagePath, Option<Item>)>,
    /// Its pod's.
    pub address: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum ProgramState {
    Stopped,
    Running,
    Exited(i32),
}

/// The first part of an update that failed. The rank still has what it had there.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Rejection {
    pub path: ImagePath,
    pub reason: RejectionReason,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum RejectionReason {
    /// The contents that came are not those that were announced.
    Outdated,
    NotWritable,
    Other(String),
}

pub(super) enum Frame<Message> {
    Message(Message),
    Data(Bytes),
}

const MESSAGE_TAG: u8 = 0;
const DATA_TAG: u8 = 1;

pub(super) struct Codec<Message> {
    frames: LengthDelimitedCodec,
    message: PhantomData<fn() -> Message>,
}

impl<Message> Codec<Message> {
    pub(super) fn new() -> Self {
        Self {
            frames: LengthDelimitedCodec::builder().max_frame_length(LARGEST_FRAME).new_codec(),
            message: PhantomData,
        }
    }
}

impl<Message: Serialize> Encoder<Frame<Message>> for Codec<Message> {
    type Error = io::Error;

    fn encode(&mut self, frame: Frame<Message>, out: &mut BytesMut) -> io::Result<()> {
        let bytes = match frame {
            Frame::Message(message) => postcard::to_extend(&message, vec![MESSAGE_TAG]).map_err(io::Error::other)?,
            Frame::Data(data) => [&[DATA_TAG], &data[..]].concat(),
        };
        self.frames.encode(Bytes::from(bytes), out)
    }
}

impl<Message: DeserializeOwned> Decoder for Codec<Message> {
    type Item = Frame<Message>;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Frame<Message>>> {
        let Some(mut bytes) = self.frames.decode(input)? else { return Ok(None) };
        match bytes.try_get_u8() {
            Ok(MESSAGE_TAG) => Ok(Some(Frame::Message(postcard::from_bytes(&bytes).map_err(io::Error::other)?))),
            Ok(DATA_TAG) => Ok(Some(Frame::Data(bytes.freeze()))),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}
