//! One rank's `srun`. Its input and output join the supervisor to the rank's keeper, so that neither waits for a
//! shared file system, and no value of `passEnv` is on a command line.

use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::backends::slurm::rank::{Ending, RankTask, Report, STOP_LINE};
use crate::backends::slurm::scheduler;
use crate::last_lines::last_lines;
use crate::rank::RankId;
use crate::stored::to_json;

/// What srun exits with when the step's memory limit has killed a process.
const OUT_OF_MEMORY: i32 = 253;
const NODE_ANSWERS_WITHIN: Duration = Duration::from_secs(10);

pub(super) enum StepEvent {
    /// Never `Report::Ended`.
    Reported(Report),
    Ended {
        ending: Ending,
        is_out_of_memory: bool,
    },
    /// srun has ended, and the keeper never said how the rank did.
    Vanished {
        is_node_up: bool,
        is_out_of_memory: bool,
        said: String,
    },
}

pub(super) type Events = mpsc::UnboundedSender<(RankId, StepEvent)>;

/// Dropping it kills srun.
pub(super) struct Step {
    stop: CancellationToken,
    _task: JoinSet<()>,
}

impl Step {
    /// `probe` is another step on the same node, without its command.
    pub(super) fn start(mut srun: Command, probe: Command, task: &RankTask, events: Events) -> std::io::Result<Self> {
        let child = srun.stdin(Stdio::piped()).spawn()?;
        let stop = CancellationToken::new();
        let follow = follow(child, probe, task.id, [to_json(task), b"\n".to_vec()].concat(), stop.clone(), events);
        Ok(Self { stop, _task: JoinSet::from_iter([follow]) })
    }

    pub(super) fn ask_to_stop(&self) {
        self.stop.cancel();
    }
}

async fn follow(
    mut child: Child,
    mut probe: Command,
    id: RankId,
    task: Vec<u8>,
    stop: CancellationToken,
    events: Events,
) {
    let (Some(mut input), Some(output), Some(mut errors)) =
        (child.stdin.take(), child.stdout.take(), child.stderr.take())
    else {
        return;
    };
    // The input stays open: its end tells the keeper that the supervisor is gone.
    let _telling = JoinSet::from_iter([async move {
        _ = input.write_all(&task).await;
        stop.cancelled().await;
        _ = input.write_all(STOP_LINE.as_bytes()).await;
        std::future::pending::<()>().await;
    }]);
    let mut ending = None;
    let listen = async {
        let mut lines = BufReader::new(output).split(b'\n');
        while let Ok(Some(line)) = lines.next_segment().await {
            // A site's task prolog may print lines of its own.
            match serde_json::from_slice(&line) {
                Ok(Report::Ended(reported)) => ending = Some(reported),
                Ok(report) => _ = events.send((id, StepEvent::Reported(report))),
                Err(_) => {}
            }
        }
    };
    let mut said = Vec::new();
    let ((), _, status) = tokio::join!(listen, errors.read_to_end(&mut said), child.wait());
    let is_out_of_memory = status.is_ok_and(|status| status.code() == Some(OUT_OF_MEMORY));
    let event = match ending {
        Some(ending) => StepEvent::Ended { ending, is_out_of_memory },
        None => {
            let answer = tokio::time::timeout(NODE_ANSWERS_WITHIN, scheduler::output_of(probe.arg("true"), None)).await;
            let said = last_lines(&said).join("; ");
            StepEvent::Vanished { is_node_up: matches!(answer, Ok(Ok(_))), is_out_of_memory, said }
        }
    };
    _ = events.send((id, event));
}
