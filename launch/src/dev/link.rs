//! The stream to one agent. It is opened again whenever it is cut.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use futures::{SinkExt, StreamExt};
use rustix::fs::OFlags;
use tokio::io::AsyncReadExt;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, FramedWrite};

use super::protocol::{Codec, Frame, HEARTBEAT, PATIENCE, Reply, Request, Welcome};
use crate::backend::Backend;
use crate::error::Error;
use crate::exec::{ByteReader, ByteWriter, ExecRequest, ExecSession, TerminalSize};
use crate::observer::Observer;
use crate::rank::{Millis, RankId};
use crate::record::Run;

const CHUNK: usize = 1 << 17;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const WARN_AFTER: Duration = Duration::from_secs(10);

/// The caller's terminal, as one rank's.
#[derive(Clone)]
pub struct RankTerminal {
    pub rank: usize,
    pub size: watch::Receiver<TerminalSize>,
    /// May block.
    pub show: Arc<dyn Fn(Vec<u8>) + Send + Sync>,
}

pub(super) enum Outgoing {
    Request(Request),
    Contents { source: PathBuf, size: u64 },
}

pub(super) enum LinkEvent {
    /// Dropping `outgoing` cuts the stream, and a new welcome follows.
    Connected {
        welcome: Welcome,
        outgoing: mpsc::UnboundedSender<Outgoing>,
    },
    Replied(Reply),
    Cut,
    /// Trying again would not help.
    Refused(Error),
}

pub(super) struct Link {
    pub backend: Arc<dyn Backend>,
    pub run: Arc<Run>,
    pub id: RankId,
    pub session: Millis,
    pub terminal: Option<RankTerminal>,
    pub observer: Arc<dyn Observer>,
    pub events: mpsc::UnboundedSender<(RankId, LinkEvent)>,
}

impl Link {
    fn tell(&self, event: LinkEvent) {
        _ = self.events.send((self.id, event));
    }

    pub(super) async fn keep_open(self) {
        let mut pause = FIRST_PAUSE;
        let mut unreachable_since = Instant::now();
        let mut has_warned = false;
        loop {
            match self.open().await {
                Ok(()) => {
                    self.tell(LinkEvent::Cut);
                    pause = FIRST_PAUSE;
                    unreachable_since = Instant::now();
                    has_warned = false;
                }
                Err(error) if error.is_misuse() => return self.tell(LinkEvent::Refused(error)),
                Err(error) if !has_warned && unreachable_since.elapsed() > WARN_AFTER => {
                    let label = self.run.gang().label(self.id.rank);
                    self.observer.warn(format!("cannot reach {label}: {error}; Podwright keeps trying"));
                    has_warned = true;
                }
                Err(_) => {}
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Returns when the stream is cut. Fails if the agent never answered.
    async fn open(&self) -> Result<(), Error> {
        let gang = self.run.gang();
        let dev = gang.dev.as_ref().ok_or_else(|| Error::misuse("this is no run of `dev`", ""))?;
        let command = dev.stream_command(gang.ranks[self.id.rank].shape);
        let opening = self.backend.exec(&self.run, self.id, ExecRequest { as_root: true, ..ExecRequest::new(command) });
        let no_answer = |detail: &str| Error::transient(format!("its agent does not answer{detail}"), "");
        let ExecSession { stdin, stdout, stderr, exit: _kept_open } =
            timeout(PATIENCE * 3, opening).await.map_err(|_| no_answer(""))??;

        let (outgoing, to_send) = mpsc::unbounded_channel();
        _ = outgoing.send(Outgoing::Request(Request::Hello { session: self.session }));
        let mut outgoing = Some(outgoing);
        let heartbeat = HEARTBEAT.min(Duration::from_secs(dev.idle_seconds) / 4);
        tokio::select! {
            _ = send(stdin, to_send, heartbeat) => {}
            () = self.receive(stdout, &mut outgoing) => {}
        }
        if outgoing.is_none() {
            return Ok(());
        }
        let mut said = Vec::new();
        _ = timeout(Duration::from_secs(1), stderr.take(1000).read_to_end(&mut said)).await;
        Err(no_answer(format!(": {}", String::from_utf8_lossy(&said)).trim_end_matches([':', ' ', '\n'])))
    }

    /// Hands `outgoing` over with the welcome.
    async fn receive(&self, stream: ByteReader, outgoing: &mut Option<mpsc::UnboundedSender<Outgoing>>) {
        let mut frames = FramedRead::new(stream, Codec::<Reply>::new());
        while let Ok(Some(Ok(Frame::Message(reply)))) = timeout(PATIENCE, frames.next()).await {
            match reply {
                Reply::Heartbeat => {}
                Reply::Welcome(welcome) => {
                    let Some(outgoing) = outgoing.take() else { return };
                    self.tell(LinkEvent::Connected { welcome, outgoing });
                }
                Reply::Output(bytes) => {
                    if let Some(RankTerminal { show, .. }) = self.terminal.clone() {
                        _ = tokio::task::spawn_blocking(move || show(bytes)).await;
                    }
                }
                other => self.tell(LinkEvent::Replied(other)),
            }
        }
    }
}

type Frames = FramedWrite<ByteWriter, Codec<Request>>;

async fn send(stream: ByteWriter, mut queue: mpsc::UnboundedReceiver<Outgoing>, heartbeat: Duration) -> io::Result<()> {
    let mut frames = FramedWrite::new(stream, Codec::new());
    while let Some(next) = timeout(heartbeat, queue.recv()).await.unwrap_or(Some(Outgoing::Request(Request::Heartbeat)))
    {
        match next {
            Outgoing::Request(request) => frames.feed(Frame::Message(request)).await?,
            Outgoing::Contents { source, size } => send_contents(&mut frames, source, size).await?,
        }
        if queue.is_empty() {
            frames.flush().await?;
        }
    }
    Ok(())
}

/// A file that has changed or gone since it was hashed is sent as it is: the agent notices, and keeps the old one.
async fn send_contents(frames: &mut Frames, source: PathBuf, size: u64) -> io::Result<()> {
    // If a pipe has taken the file's place, a plain open would wait for ever.
    let opened = tokio::fs::File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(source).await;
    if let Ok(file) = opened {
        let mut file = file.take(size);
        while file.limit() > 0 {
            let mut chunk = BytesMut::with_capacity(file.limit().min(CHUNK as u64) as usize);
            let Ok(1..) = file.read_buf(&mut chunk).await else { break };
            frames.feed(Frame::Data(chunk.freeze())).await?;
        }
    }
    frames.feed(Frame::Message(Request::EndOfFile)).await
}
