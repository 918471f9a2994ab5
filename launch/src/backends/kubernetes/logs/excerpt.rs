//! Quick looks at the start or the end of a log. Each gives `None` if the log cannot be read in a moment.

use std::time::Duration;

use futures::AsyncReadExt;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::api::LogParams;
use tokio::time::timeout;

use super::cursor::{Cursor, time_of_line, without_stamps};
use crate::backends::kubernetes::api::Cluster;
use crate::backends::kubernetes::objects::MAIN_CONTAINER;
use crate::backends::kubernetes::pod_facts::PodFacts;
use crate::rank::Millis;

const TIME_LIMIT: Duration = Duration::from_secs(3);
/// Enough for a traceback that a launcher has followed with pages of its own.
const TAIL_LINES: i64 = 1000;

pub(crate) enum LastLine {
    At(Millis),
    LogIsEmpty,
}

pub(super) fn params(container: &str) -> LogParams {
    LogParams { container: Some(container.to_owned()), timestamps: true, ..LogParams::default() }
}

pub(super) fn to_millis(time: Timestamp) -> Millis {
    time.as_millisecond().try_into().unwrap_or(0)
}

async fn fetch(cluster: &Cluster, pod: &str, params: LogParams) -> Option<Vec<u8>> {
    let read = async {
        let mut bytes = Vec::new();
        let stream = cluster.api::<Pod>().log_stream(pod, &params).await.ok()?;
        std::pin::pin!(stream).read_to_end(&mut bytes).await.ok()?;
        Some(bytes)
    };
    timeout(TIME_LIMIT, read).await.ok()?
}

/// With their stamps.
pub(super) async fn last_lines(cluster: &Cluster, pod: &str, count: usize) -> Option<Vec<u8>> {
    fetch(cluster, pod, LogParams { tail_lines: count.try_into().ok(), ..params(MAIN_CONTAINER) }).await
}

/// Of the node's newest file.
pub(super) async fn first_line_time(cluster: &Cluster, pod: &str) -> Option<Timestamp> {
    time_of_line(&fetch(cluster, pod, LogParams { limit_bytes: Some(64), ..params(MAIN_CONTAINER) }).await?)
}

pub(crate) async fn last_line(cluster: &Cluster, pod: &str) -> Option<LastLine> {
    let line = fetch(cluster, pod, LogParams { tail_lines: Some(1), ..params(MAIN_CONTAINER) }).await?;
    if line.is_empty() { Some(LastLine::LogIsEmpty) } else { Some(LastLine::At(to_millis(time_of_line(&line)?))) }
}

/// Of `main`, or of the init container that keeps it from starting.
pub(super) async fn tail(cluster: &Cluster, name: &str) -> Option<Vec<u8>> {
    let tail_of = |container: &str| LogParams { tail_lines: Some(TAIL_LINES), ..params(container) };
    let bytes = match fetch(cluster, name, tail_of(MAIN_CONTAINER)).await {
        Some(bytes) => bytes,
        None => {
            let pod = PodFacts::from(timeout(TIME_LIMIT, cluster.api::<Pod>().get(name)).await.ok()?.ok()?);
            fetch(cluster, name, tail_of(&pod.blocking_init_container()?.name)).await?
        }
    };
    Some(without_stamps(&Cursor::default().feed(&bytes)))
}
